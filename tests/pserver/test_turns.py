"""Async coordination under seeded simulation: any timing, and trainers that die at any moment."""

import random
from collections import deque

import pytest

from headrace.core.checkpoint.journal import Journal, unapplied
from headrace.proto import journal_pb2 as pb
from headrace.pserver.rounds import Call
from headrace.pserver.turns import AsyncRounds, Dealer

FIT = pb.Call(name="fit")


class Simulation:
    """Each stream keeps its order, and nothing else does."""

    def __init__(self, trainers, servers, batches, bound, seed):
        self.rng, self.batches, self.trainers = random.Random(seed), batches, trainers
        self.dealer, self.journal = Dealer(servers, bound), Journal(pb.Journal())
        self.shards = [AsyncRounds(trainers, 0, k == 0) for k in range(servers)]
        self.applied = [[] for _ in self.shards]
        self.streams, self.busy, self.most_pushes = {}, set(), 0
        for shard in self.shards:
            assert all(shard.join(trainer, 0) for trainer in range(trainers))

    def run(self, deaths):
        while min(map(len, self.applied)) < self.batches:
            if self.rng.random() < deaths:
                self.die(self.rng.randrange(self.trainers))
            elif self.rng.random() < 0.3:
                # The first trainers ask far more often than the last.
                self.ask(int(self.rng.random() ** 3 * self.trainers))
            elif waiting := [stream for stream in self.streams.values() if stream]:
                action, *args = self.rng.choice(waiting).popleft()
                action(*args)

    def ask(self, trainer):
        batch = self.dealer.free_batch(unapplied(self.journal.tally_of(FIT), self.batches))
        caught_up = all(shard.may_proceed(trainer) for shard in self.shards)
        free = caught_up and not self.dealer.has_turn(trainer)
        if free and batch is not None and self.dealer.has_room:
            ticket = self.dealer.begin(trainer, batch)
            for server in range(len(self.shards)):
                self.send(("push", trainer, server), self.push, server, trainer, ticket, batch)

    def push(self, server, trainer, ticket, batch):
        if any(turn == trainer for turn in self.unapplied_on(server)):  # It has yet to catch up.
            self.streams["push", trainer, server].appendleft(
                (self.push, server, trainer, ticket, batch)
            )
            return
        self.shards[server].stage(trainer, ticket, (ticket, batch))
        self.send(("held", server), self.held, ticket, server)

    def unapplied_on(self, server):
        return [args[3] for args in self.streams.get(("order", server), ())]

    def held(self, ticket, server):
        if self.dealer.held(ticket, server):
            trainer = self.dealer.turns[ticket].trainer
            self.order(0, ticket, trainer)
            for other in range(1, len(self.shards)):
                self.send(("order", other), self.order, other, ticket, trainer)

    def order(self, server, ticket, trainer):
        self.shards[server].order(ticket)
        [(_, batch)] = self.shards[server].next_push().values()
        self.applied[server].append(batch)
        if server == 0:
            turn = self.dealer.applied(ticket)
            self.journal.add_turn(FIT, {trainer: pb.Share()}, self.trainers, batch, turn.staleness)

    def die(self, trainer):
        self.dealer.take_back(trainer)
        for server, shard in enumerate(self.shards):
            self.streams.pop(("push", trainer, server), None)
            shard.lose(trainer)
            assert shard.join(trainer, 0)

    def send(self, stream, *message):
        self.streams.setdefault(stream, deque()).append(message)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("trainers", "servers", "bound"), [(1, 1, 8), (2, 3, 0), (3, 2, 2), (8, 4, 5), (64, 16, 512)]
)
def test_every_batch_is_applied_once_on_each_shard_within_the_bound(trainers, servers, bound, seed):
    job = Simulation(trainers, servers, 60, bound, seed)
    job.run(deaths=0.02)

    assert sorted(job.applied[0]) == list(range(60))
    assert all(order == job.applied[0] for order in job.applied)
    assert not any(shard.failure for shard in job.shards)
    tally = job.journal.tally
    assert (tally.steps, list(tally.gaps)) == (60, [])
    assert tally.staleness.most <= bound


def test_a_hundred_steps_cannot_overtake_a_slow_one():
    dealer = Dealer(servers=1, most_staleness=5)
    slow = dealer.begin(0, None)
    while dealer.has_room:
        dealer.applied(dealer.begin(1, None))
    assert dealer.applied(slow).staleness == 5
    assert dealer.has_room


def test_a_trainer_that_dies_in_the_middle_of_a_call_is_not_replaced_alone():
    rounds = AsyncRounds(2, 0, has_journal=True)
    assert all(rounds.join(trainer, 0) for trainer in range(2))
    for kind, replaceable in (("sum", False), ("note", True), ("sum", False)):
        for trainer in range(2):
            rounds.arrive(trainer, Call(0, "evaluate", None, kind), None)
        assert rounds.is_replaceable(1) == replaceable
    rounds.lose(1)
    assert rounds.failure.recoverable
