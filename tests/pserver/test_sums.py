"""Norm clipping under a launch, where servers wait for each other in the middle of a step."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from headrace.core.errors import PeerLost
from headrace.pserver.sums import ShardSums

from support.combinations import Combination, assert_equal_to_rounding
from support.jobs import Job, run

SCRIPT = """
    import sys
    from support.combinations import Combination
    from support.jobs import report

    report({seed: Combination.draw(seed).train()[1] for seed in map(int, sys.argv[1:])})
"""
CLIPPED = """
    import headrace as hr
    from headrace.trainer.client import Client
    from support.combinations import Combination
    from support.jobs import pause, report
    from support.training_cases import samples

    def end_push(client, *marker, real=Client.end_push):
        if client.step == 10:  # It has pulled, and needs no answer to complete its push.
            pause(f"trainer {client.rank}")
        real(client, *marker)

    Client.end_push = end_push
    case = Combination("adam", None, "global norm", "l2", "warm-up", accumulate=3)
    feeder, loss = case.model()
    with hr.Trainer(loss, case.optimizer()) as trainer:
        for step in range(21):
            trainer.step(feeder.feed(samples(4, step)[trainer.rank :: trainer.world_size]))
        report(dict(trainer.parameters))
"""


def linked(count, ended=()):
    def connect(server):
        def call(method, serial, **_):
            return shards[server].answer(serial, lambda: server in ended)

        return SimpleNamespace(call=call)

    shards = [ShardSums(server, count, 0, 0, connect) for server in range(count)]
    return shards


def test_parts_are_added_in_the_order_of_the_servers_whichever_comes_first():
    shards, parts = linked(3), [1.0, 1e16, -1e16]  # Only this order gives 0.

    def sums(server):
        return [shards[server].all_sum(np.array([parts[server], k])).tolist() for k in range(50)]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(sums, [2, 1, 0])) == [[[0, 3 * k] for k in range(50)]] * 3


@pytest.mark.parametrize(("waiting", "failed"), [(0, 1), (1, 0)])
def test_a_wait_ends_when_the_other_servers_training_has_failed(waiting, failed):
    with pytest.raises(PeerLost, match=f"server {failed}"):
        linked(2, ended=[failed])[waiting].all_sum(np.ones(1))


@cache
def local(seed):
    return Combination.draw(seed).reference.train()[1]


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("trainers", "pservers"), [(2, 3), (3, 2), (1, 2)])
def test_any_combination_equals_one_process_under_a_launch(tmp_path, trainers, pservers):
    seeds = range(12 * trainers, 12 * trainers + 12)
    for result in run(tmp_path, SCRIPT, *seeds, trainers=trainers, pservers=pservers).results():
        for seed in seeds:
            assert_equal_to_rounding(result[seed], local(seed), Combination.draw(seed))


def launched(folder, victim=None):
    """Checkpoints are made all the time, so they meet servers that are waiting for a norm."""
    options = ["--checkpoint-seconds", "0.01"]
    with Job(folder, CLIPPED, trainers=2, pservers=2, options=options) as job:
        for rank in range(2):
            job.reach(f"trainer {rank}")
        if victim is not None:
            (server := job.process("pserver", victim)).suspend()
        for rank in range(2):
            job.resume(f"trainer {rank}")
        if victim is not None:
            time.sleep(0.5)  # For the pushes to reach the other server.
            server.kill()
        return job.wait().results()[0], job.stderr


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return launched(tmp_path_factory.mktemp("sums"))[0]


@pytest.mark.long
def test_a_launch_with_a_global_norm_equals_one_process(undisturbed, tmp_path):
    assert_equal_to_rounding(undisturbed, *run(tmp_path, CLIPPED).results())


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_a_server_that_dies_while_the_other_awaits_its_norm_costs_no_bit(
    undisturbed, tmp_path, victim
):
    found, log = launched(tmp_path, victim)
    assert f"server {victim}" in log
    np.testing.assert_equal(found, undisturbed)
