"""A real server in this process, on loopback, and clients that a test drives by hand."""

import itertools
from dataclasses import replace

import grpc
import numpy as np

import headrace as hr
from headrace.core.job import Control, JobFolder
from headrace.core.transpiler.plan import place
from headrace.core.transpiler.server_side import server_program
from headrace.proto import service_pb2 as pb
from headrace.proto import transport
from headrace.proto.frames import DATA, Encoder
from headrace.pserver.server import Server
from headrace.trainer.client import Client
from headrace.trainer.connection import Connection


class Rig:
    """Server 0 of 1, in this process. Each of its models has a table and a matrix."""

    def __init__(self, path, trainers=1, **control):
        self.folder = JobFolder(path)
        self.control = Control(trainers, 1, generation=2, keep_checkpoints=0, **control)
        self.folder.write_control(self.control)
        self.credentials = self.folder.credentials
        self.credentials.create()
        self.server = Server(0, self.control, self.folder)
        self.endpoint = self.server.start("127.0.0.1:0", self.credentials)
        self.folder.announce(0, 2, self.endpoint)
        self.channel = transport.open_channel(self.endpoint, self.credentials, 20)
        self.models = itertools.count()

        ids = hr.layers.data("ids", [1], dtype="int64")
        rows = hr.layers.embedding(ids, [5, 2], True, param_attr="table")
        hr.optimizer.SGD(1.0).minimize(hr.layers.mean(hr.layers.fc(rows, 3, 1, "w", False)))
        self.plan = place(hr.default_main_program(), 1)
        self.program = server_program(hr.default_main_program(), self.plan, 0, self.control.shares)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.channel.close()
        self.server.stop()

    def client(self, rank=0, model=None, **control):
        client = self.stranger(rank, **control)
        model = next(self.models) if model is None else model
        client.past = self.join(client, model, control.get("trainers"))
        return client

    def stranger(self, rank, **control):
        """A client that has yet to join."""
        control = replace(self.control, **control)
        connection = Connection(0, self.endpoint, self.credentials, control, rank)
        return Client(self.plan, rank, [connection])

    def join(self, client, model, trainers=None):
        request = pb.Join(model=model, trainers=trainers or self.control.trainers)
        return client.join(request, [self.program])

    def hello(self, model, main=None, startup=None):
        programs = {"main": main or self.program, "startup": startup or self.program.startup}
        data = {
            k: v if isinstance(v, bytes) else v.serialize_to_string() for k, v in programs.items()
        }
        tensors = {(name, DATA): np.frombuffer(value, np.uint8) for name, value in data.items()}
        return frame(pb.Frame(join={"model": model, "trainers": 1}), tensors, 0)

    def exchange(self, frames):
        """The error that ends the stream, if one does."""
        call = self.channel.stream_stream(transport.EXCHANGE)
        try:
            list(call(iter(frames), 60, transport.metadata(self.credentials)))
        except grpc.RpcError as error:
            return error
        return None

    def weights(self, model):
        shard = self.server.models[model].session.shard
        return [shard.read(name, None).tolist() for name in ("table", "w")]


def frame(body, tensors, sequence=1):
    encoder = Encoder(2, 0, 0, sequence)
    assert not [full for key, tensor in tensors.items() for full in encoder.add(key, tensor)]
    return encoder.finish(body)


def take_step(client):
    client.pull([("w", None)])
    send_step(client)


def send_step(client, row=1):
    with client.stepping(pb.EndOfPush().share):
        client.push("table", np.array([row]), np.ones(2, "float32"))
        client.push("w", None, np.ones(6, "float32"))
        client.end_push(1, False, 0, [])
