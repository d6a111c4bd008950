"""What a server says of itself and its job, while it or a trainer is held up."""

import threading
import time

import pytest

from headrace import Admin
from headrace.proto.admin_pb2 import Sighting
from headrace.pserver import server
from headrace.pserver.shard import Shard

from support.jobs import until
from support.rig import Rig, take_step
from support.threaded import started

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


def awaited(rig):
    return [f"{who.role} {who.rank}" for who in rig.server.monitor.brief().awaited]


@pytest.mark.parametrize(("owner", "name"), [(server, "set_up"), (Shard, "apply")])
def test_it_names_itself_while_it_sets_up_or_updates_a_model(rig, monkeypatch, owner, name):
    begun, ready, work = threading.Event(), threading.Event(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: begun.set() or (ready.wait() and work(*a)))
    assert awaited(rig) == ["trainer 0"]
    joining = started(rig.client)
    started(lambda: take_step(joining.result()))
    assert begun.wait(60)
    assert awaited(rig) == ["pserver 0"]
    ready.set()
    until(lambda: rig.server.monitor.brief().step == 1 and awaited(rig) == ["trainer 0"])


def test_it_names_another_server_that_the_launcher_has_found_busy(rig):
    rig.server.monitor.hear([Sighting(process={"role": "pserver", "rank": 1}, times={}, busy=True)])
    assert awaited(rig) == ["pserver 1"]


def test_it_waits_for_a_finished_trainer_until_that_has_exited(rig):
    rig.client().leave()
    assert awaited(rig) == ["trainer 0"]
    rig.server.trainer_exited(0)
    assert awaited(rig) == []


def test_it_answers_when_a_trainer_goes_while_its_shard_is_being_saved(rig):
    client = rig.client()
    with rig.server.models[0].session.at(0, keep_holding=False):
        client.disconnect()
        time.sleep(0.2)
        assert Admin(rig.folder.path, endpoint=rig.endpoint).status()["step"] == 0
