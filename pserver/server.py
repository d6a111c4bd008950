"""A parameter server process: the trainers' streams, and the sessions that they join."""

import logging
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import grpc
import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import JobError
from headrace.core.executor import Executor
from headrace.core.ir.program import Program
from headrace.core.scope import Scope
from headrace.proto import transport
from headrace.proto.frames import (
    DATA,
    FRAME_BYTES,
    Encoder,
    Key,
    Message,
    ProtocolError,
    read_message,
)
from headrace.proto.service_pb2 import Frame, Reply
from headrace.pserver.admin import admin_service
from headrace.pserver.session import Session
from headrace.pserver.shard import Shard

log = logging.getLogger(__name__)


class Server:
    """It is generic: its programs arrive with the first trainer, and it imports no user code."""

    def __init__(self, index: int, trainers: int, generation: int = 0) -> None:
        self.index, self.trainers, self.generation = index, trainers, generation
        self.sessions = {0: Session(trainers)}  # A script may train several models in turn.
        self._exited: set[int] = set()
        self._lock = threading.Lock()

    @property
    def latest(self) -> Session:
        with self._lock:
            return self.sessions[max(self.sessions)]

    def start(self, endpoint: str, token: str) -> str:
        """Returns the endpoint that it listens on."""
        service, method = transport.EXCHANGE.strip("/").split("/")
        exchange: dict[str, Any] = {method: grpc.stream_stream_rpc_method_handler(self._exchange)}
        handlers = [grpc.method_handlers_generic_handler(service, exchange), admin_service(self)]
        self._grpc, endpoint = transport.start_server(endpoint, token, handlers)
        log.info("server %d is listening on %s", self.index, endpoint)
        return endpoint

    def stop(self) -> None:
        self._grpc.stop(grace=1).wait()

    def trainer_exited(self, trainer: int) -> None:
        """It ended well, so any session that it never joined goes on without it."""
        with self._lock:
            self._exited.add(trainer)
            sessions = list(self.sessions.values())
        for session in sessions:
            if trainer not in session.rounds.joined:
                session.leave(trainer)

    def _session(self, model: int) -> Session:
        with self._lock:
            if model not in self.sessions:
                self.sessions = {k: old for k, old in self.sessions.items() if not old.is_over}
                self.sessions[model] = Session(self.trainers)
                for trainer in self._exited:
                    self.sessions[model].leave(trainer)
            return self.sessions[model]

    def _exchange(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            hello = read_message(frames, lambda *_: None)
            if hello is None:
                return
            session, trainer = self._admit(hello), hello.header.trainer
        except (ValueError, MemoryError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

        if not context.add_callback(lambda: session.disconnect(trainer)):
            session.disconnect(trainer)
        try:
            yield from _Stream(session, trainer, self.generation).serve(frames)
        except JobError as error:
            context.abort(grpc.StatusCode.ABORTED, str(error)[:2000])
        except (ValueError, MemoryError) as error:
            session.fail(f"trainer {trainer} sent a bad message: {error}", trainer)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:2000])

    def _admit(self, hello: Message) -> Session:
        header, join = hello.header, hello.header.join
        found = join.server, join.trainers, header.generation
        if not header.HasField("join") or found != (self.index, self.trainers, self.generation):
            raise ProtocolError(
                f"this is server {self.index} for {self.trainers} trainers "
                f"in generation {self.generation}, "
                "but the caller expects server {} for {} trainers in generation {}".format(*found)
            )
        session = self._session(join.model)
        session.join(header.trainer, join, lambda: _make_shard(hello))
        log.info("trainer %d has joined", header.trainer)
        return session


def _make_shard(hello: Message) -> Shard:
    if ("main", DATA) not in hello.tensors:
        raise ProtocolError("it was started without a program, and the trainer sent none")
    main, startup = (
        Program.parse_from_string(hello.tensors[name, DATA].tobytes())
        for name in ("main", "startup")
    )
    scope = Scope()
    Executor().run(startup, scope=scope)
    return Shard(main, scope)


class _Stream:
    """One trainer's messages, in order. None is read until the one before has taken effect, so
    a fast trainer cannot disturb the round that is being applied, and queues stay bounded."""

    def __init__(self, session: Session, trainer: int, generation: int) -> None:
        self._session, self._trainer, self._generation = session, trainer, generation
        self._staging: dict[Key, HostArray] = {}

    def serve(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        session, trainer = self._session, self._trainer
        shard = session.wait_for_turn(trainer)
        yield from self._reply(shard, [])
        while message := read_message(frames, self._stage):
            header = message.header
            if (header.generation, header.trainer) != (self._generation, trainer):
                raise ProtocolError(
                    f"it is stamped for trainer {header.trainer} in generation {header.generation}"
                )
            match header.WhichOneof("body"):
                case "pull":
                    session.wait_for_turn(trainer)  # A trainer that has left waits for the rest.
                    wanted = list(enumerate(header.pull.parameters))
                    values = (
                        ((name, k), shard.read(name, message.tensors.get((name, k))))
                        for k, name in wanted
                    )
                    yield from self._reply(shard, values)
                case "end_of_push" | "assign":
                    session.arrive(trainer, message)
                    session.wait_for_turn(trainer)
                case "sum":
                    session.arrive(trainer, message)
                    yield from self._reply(shard, [(("", DATA), session.sum_for(trainer))])
                case "leave":
                    session.leave(trainer)
                    yield from self._reply(shard, [])
                case other:
                    raise ProtocolError(f"{other} is not for a server to receive")

    def _reply(self, shard: Shard, tensors: Iterable[tuple[Key, HostArray]]) -> Iterator[bytes]:
        encoder = Encoder(self._generation, shard.step, self._trainer)
        for key, tensor in tensors:
            yield from encoder.add(key, tensor)
        yield encoder.finish(Frame(reply=Reply()))

    def _stage(self, key: Key, dtype: np.dtype[Any], size: int) -> HostArray | None:
        """Large gradients land in the same memory each step, which saves faulting in new pages."""
        if size * dtype.itemsize < FRAME_BYTES:
            return None
        staged = self._staging.get(key)
        if staged is None or staged.dtype != dtype or len(staged) < size:
            staged = self._staging[key] = np.empty(size, dtype)
        return staged[:size]


def serve_program(program: Program, scope: Scope, token: str) -> None:
    """Run a transpiled server program until all of its trainers have finished."""
    [op] = program.global_block().ops
    shard = Shard(program, scope)
    server = Server(shard.server, shard.trainers)
    session = server.sessions[0] = Session(shard.trainers, shard, op.attr("digest"))
    server.start(op.attr("endpoint"), token)
    try:
        session.wait_until_over()
    finally:
        server.stop()
