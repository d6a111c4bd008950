"""A real server, on loopback, and callers that lack its credentials or send it nonsense."""

import importlib
import itertools
import pkgutil
import random
import threading
import weakref
from contextlib import suppress

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

import headrace as hr
from headrace import proto
from headrace.core.credentials import Credentials
from headrace.core.errors import PeerLost
from headrace.core.executor import Executor
from headrace.core.ir import serde
from headrace.core.transpiler.plan import place
from headrace.core.transpiler.server_side import server_program
from headrace.proto import service_pb2 as pb
from headrace.proto.frames import DATA, ROWS
from headrace.pserver.queries import descriptor
from headrace.pserver.server import Server
from headrace.pserver.shard import Shard

from support.mutation import mutate_message, mutated
from support.rig import Rig, frame, send_step, take_step

pytestmark = pytest.mark.usefixtures("interpreted")
CLEAN = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED, grpc.StatusCode.DATA_LOSS)
CLEAN += (grpc.StatusCode.FAILED_PRECONDITION,)


def push(rows=(1, 3), table=4, w=6, dtype="float32", weight=1, more=None):
    tensors = {("table", ROWS): np.array(rows), ("table", DATA): np.ones(table, dtype)}
    tensors |= {("w", DATA): np.ones(w, "float32")} if w else {}
    return frame(pb.Frame(end_of_push={"share": {"weight": weight}}), tensors | (more or {}))


@pytest.fixture
def rig(tmp_path, request):
    with Rig(tmp_path, getattr(request, "param", 1)) as rig:
        yield rig


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer guess"),)])
def test_every_method_refuses_a_call_without_the_jobs_token(rig, metadata):
    names = [name for _, name, _ in pkgutil.iter_modules(proto.__path__) if name.endswith("_pb2")]
    modules = [importlib.import_module(f"headrace.proto.{name}") for name in names]
    files = [x.DESCRIPTOR for x in (*modules, health_pb2, reflection_pb2)] + [descriptor().file]
    methods = [m for file in files for s in file.services_by_name.values() for m in s.methods]
    assert {"Exchange", "Follow", "TrainerLost", "SetLr", "Check"} <= {m.name for m in methods}
    for method in methods:
        call = rig.channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        with pytest.raises(grpc.RpcError) as refusal:
            list(call(iter([rig.hello(0)]), 60, metadata))
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED, method.name
    assert not rig.server.models


def test_a_closed_stream_is_not_left_for_the_interpreters_end_to_finalise(rig):
    """There it can wait for ever on a lock of a daemon thread, and the job with it."""
    client = rig.client()
    stream = weakref.ref(client._connections[0]._replies)
    take_step(client)
    client.leave()
    client.disconnect()
    assert stream() is None


def test_a_second_server_cannot_share_a_port(rig):
    with pytest.raises(OSError, match="the port is in use"):
        Server(0, rig.control).start(rig.endpoint, rig.credentials)


def test_a_trainer_of_another_job_generation_or_shard_is_turned_away(rig, tmp_path):
    with pytest.raises(PeerLost, match="generation 1 is shut out"):
        rig.client(generation=1)
    with pytest.raises(hr.JobError, match="expects server 0 for 3 trainers"):
        rig.client(trainers=3)
    hello = frame(pb.Frame(join={"server": 1, "trainers": 1}), {}, 0)
    assert "this is server 0" in rig.exchange([hello]).details()
    rig.credentials = Credentials(tmp_path / "other", tls=False)
    rig.credentials.create()
    with pytest.raises(hr.JobError, match="refused the token"):
        rig.client()


@pytest.mark.parametrize("rig", [2], indirect=True)
def test_a_push_that_comes_while_the_last_is_being_applied_loses_no_rows(rig, monkeypatch):
    """No trainer pulls, so all of its pushes are sent before the first has been applied."""
    sent, apply = threading.Event(), Shard.apply
    monkeypatch.setattr(Shard, "apply", lambda *args: sent.wait(60) and apply(*args))
    monkeypatch.setattr("headrace.pserver.stream.FRAME_BYTES", 0)  # So that buffers are reused.
    clients = [rig.client(rank, model=0) for rank in range(2)]
    before = rig.weights(0)
    for row, client in itertools.product(range(5), clients):
        send_step(client, row)
    sent.set()
    clients[0].catch_up()
    np.testing.assert_allclose(np.subtract(before[0], rig.weights(0)[0]), 1, atol=1e-5)


@pytest.mark.parametrize("rig", [2], indirect=True)
def test_a_trainer_that_gives_up_waits_for_its_last_step(rig):
    clients = [rig.client(rank, model=0) for rank in range(2)]
    send_step(clients[0])
    threading.Timer(0.3, send_step, [clients[1]]).start()
    clients[0].abandon("it raised", patience=50)
    session = rig.server.models[0].session
    assert (session.shard.step, session.rounds.failure.culprit) == (1, 0)


@pytest.mark.long
@pytest.mark.parametrize("rig", [40], indirect=True)
def test_many_trainers_may_come_in_any_order(rig):
    """They are more than gRPC's usual pool has threads, and all wait for the last to come."""

    def train(rank):
        client = rig.client(rank, model=0)
        for _ in range(3):
            take_step(client)
        client.leave()

    threads = [threading.Thread(target=train, args=(rank,)) for rank in range(39, 0, -1)]
    for thread in threads:
        thread.start()
    while 0 not in rig.server.models or rig.server.models[0].session.rounds.waiting_for() != [0]:
        threading.Event().wait(0.02)
    before = rig.weights(0)
    train(0)
    for thread in threads:
        thread.join()
    moved = [np.subtract(a, b) for a, b in zip(before, rig.weights(0), strict=True)]
    np.testing.assert_allclose(moved[0], [0, 0, 3, 3, 0, 0, 0, 0, 0, 0], atol=1e-5)
    np.testing.assert_allclose(moved[1], 3, atol=1e-5)


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (push(rows=(1, 5)), "row 5 is outside"),
        (push(rows=(1, -1)), "row -1 is outside"),
        (push(rows=(1.0, 2.5)), "cannot hold"),
        (push(table=5), "not float32[4]"),
        (push(dtype="int64"), "is int64[4]"),
        (push(w=0), "lacks the gradient of 'w'"),
        (push(weight=float("nan")), "has the weight nan"),
        (push(more={("stranger", DATA): np.ones(1)}), "holds no part of 'stranger'"),
        (frame(pb.Frame(pull={"parameters": ["table"]}), {("table", 0): np.array([9])}), "row 9"),
        (frame(pb.Frame(pull={"parameters": ["../token"]}), {}), "holds no part"),
        (frame(pb.Frame(assign={"parameter": "w"}), {("w", DATA): np.ones(5)}), "size 5"),
        (frame(pb.Frame(sum={}), {}), "no float64 tensor"),
        (frame(pb.Frame(reply={}), {}), "not for a server"),
        (frame(pb.Frame(pull={}), {}, sequence=5), "was lost"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_message_is_refused_and_changes_no_weight(rig, message, complaint):
    assert rig.exchange([rig.hello(0)]) is None
    before = rig.weights(0)
    error = rig.exchange([rig.hello(1), message])
    assert (error.code() in CLEAN, complaint in error.details()) == (True, True), error.details()
    assert rig.weights(1) == before


@pytest.mark.parametrize("tries", [15, pytest.param(120, marks=pytest.mark.long)])
def test_mutated_frames_get_a_clean_error_and_disturb_no_other_model(rig, tries):
    rng, bystander, refused = random.Random(0), rig.client(), 0
    before = rig.weights(0)
    for model in range(1, tries):
        if error := rig.exchange([rig.hello(model), mutated(push(), rng, 90)]):
            assert error.code() in CLEAN, error.details()
            assert rig.weights(model) == before
            refused += 1
    assert refused > tries / 2
    assert rig.weights(0) == before
    take_step(bystander)
    bystander.catch_up()
    assert rig.weights(0) != before


@pytest.mark.parametrize("tries", [40, pytest.param(400, marks=pytest.mark.long)])
def test_mutated_programs_get_a_clean_error_and_disturb_no_other_model(rig, tries):
    rng, bystander, refused = random.Random(0), rig.client(), 0
    before = rig.weights(0)
    for model in range(1, tries):
        which, program = rng.choice([("main", rig.program), ("startup", rig.program.startup)])
        message = serde.to_proto(program)
        mutate_message(message, rng)
        data = mutated(message.SerializeToString(), rng) if model % 5 == 0 else None
        data = data or message.SerializeToString() or b"\xff"
        with suppress(hr.ProgramError):
            hr.Program.parse_from_string(data)
        if error := rig.exchange([rig.hello(model, **{which: data}), push()]):
            assert error.code() in CLEAN, error.details()
            refused += 1
    assert refused > tries / 2
    assert rig.weights(0) == before
    take_step(bystander)
    bystander.catch_up()


def test_programs_past_the_limits_are_refused(rig):
    huge, deep, looping = rig.program.startup.clone(), hr.Program(), rig.program.clone()
    block = huge.global_block()
    attrs = {"shape": [1 << 40], "dtype": "float32", "value": 0}
    block.append_op("fill_constant", {}, {"Out": block.create_var("huge")}, attrs)
    for _ in range(40):
        deep.create_block(deep.blocks[-1])
    looping.block(1).append_op("while", {}, {})
    for programs, complaint in [
        ({"startup": huge}, "use more servers"),
        ({"main": deep}, "nested more than 32 deep"),
        ({"main": looping}, "servers do not run it"),
    ]:
        assert complaint in rig.exchange([rig.hello(0, **programs)]).details()


def test_no_string_of_a_program_reaches_generated_source():
    marked = "marked'\n); raise SystemExit #"
    x = hr.layers.data(marked, [2])
    with hr.unique_name.guard(marked):
        loss = hr.layers.mean(hr.layers.fc(x, 2, param_attr=marked + "w", name=marked))
        hr.optimizer.Adam().minimize(loss)
    program = hr.default_main_program()
    server = server_program(program, place(program, 1), 0, 2)
    for each in (program, program.startup, server, server.startup):
        assert "marked" not in Executor().compile(each).source
