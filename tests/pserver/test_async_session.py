"""An async server, and trainers that go away at awkward moments."""

import threading
import time
from concurrent.futures import wait

import pytest

from headrace.pserver import server
from headrace.pserver.rounds import Failure

from support.jobs import until
from support.rig import Rig, send_step
from support.threaded import started

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.fixture
def rig(tmp_path, request):
    with Rig(tmp_path, 2, most_staleness=4, lease_seconds=getattr(request, "param", 20)) as rig:
        yield rig


def test_a_trainer_that_is_replaced_during_a_pause_hears_of_its_last_push(rig):
    """Or its script would take that step again."""
    first = rig.client(0, model=0)
    rig.server.coordinator.set_paused(True)
    first.turn()
    send_step(first)
    until(lambda: rig.server.models[0].session.rounds.state_of(0) == "waiting")
    first.disconnect()
    assert rig.server.may_replace(0)
    joining = started(rig.client, 0, 0)
    wait([joining], 0.3)
    rig.server.coordinator.set_paused(False)
    assert [list(record.ranks) for record in joining.result(60).past.records] == [[0]]


def test_a_trainer_that_leaves_gives_back_its_batch(rig):
    """Reading it has raised, so no step began, and the script has caught that."""
    first, second = (rig.client(rank, model=0) for rank in range(2))
    assert first.turn(1) == 0
    first.leave()
    assert started(second.turn, 1).result(60) == 0


@pytest.mark.long
@pytest.mark.parametrize("rig", [2], indirect=True)
def test_a_broken_stream_is_a_failure_unless_the_launcher_replaces_its_trainer(rig):
    """One that lives on may be waiting for another server, which waits for this one."""
    for client in [rig.client(rank, model=0) for rank in range(2)]:
        client.disconnect()
        if client.rank == 0:
            assert rig.server.may_replace(0)
    failure = until(lambda: rig.server.models[0].session.rounds.failure)
    assert failure == Failure("trainer 1 went away without finishing", 1, recoverable=True)


def test_a_trainer_that_dies_while_its_model_is_set_up_keeps_no_place(rig, monkeypatch):
    begun, ready, set_up = threading.Event(), threading.Event(), server.set_up
    monkeypatch.setattr(server, "set_up", lambda *a: begun.set() or (ready.wait() and set_up(*a)))
    monkeypatch.setattr(server.log, "info", lambda *_: time.sleep(0.3))  # Just after a join.
    first = rig.stranger(0)
    started(rig.join, first, 0)
    assert begun.wait(60)
    first.disconnect()
    assert rig.server.may_replace(0)
    joining = started(rig.client, 0, 0)
    wait([joining], 0.3)
    ready.set()
    assert joining.result(60).turn() == 0
