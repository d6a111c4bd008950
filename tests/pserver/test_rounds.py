"""The coordination state machine, by script and in a seeded simulation of whole jobs."""

import random
from collections import deque

import pytest

from headrace.pserver.rounds import Call, Rounds


def step(number):
    return Call(number, "step", number, "end_of_push")


def joined(trainers, generation=0):
    rounds = Rounds(trainers, generation)
    assert all(rounds.join(trainer, generation) for trainer in range(trainers))
    return rounds


def test_a_round_completes_in_rank_order_whatever_the_order_of_arrival():
    rounds = joined(3)
    assert rounds.arrive(2, step(0), "c") is rounds.arrive(0, step(0), "a") is None
    assert rounds.waiting_for() == [1]
    assert list(rounds.arrive(1, step(0), "b").values()) == ["a", "b", "c"]


def test_a_trainer_that_is_exiting_is_awaited_and_is_no_loss():
    rounds = joined(2)
    rounds.exiting.add(1)
    rounds.lose(1)
    assert rounds.arrive(0, step(0), "a") is rounds.failure is None
    assert rounds.leave(1) == {0: "a"}


def test_a_place_is_taken_once_and_only_in_this_generation():
    rounds = Rounds(2, generation=3)
    joins = [(0, 2), (0, 3), (0, 3), (2, 3)]
    assert [rounds.join(*join) for join in joins] == [False, True, False, False]


class Simulation:
    """Each link is in order, but slow at random. A shard is the list of the rounds it applied."""

    def __init__(self, rng, trainers, servers):
        self.rng, self.servers = rng, range(servers)
        self.lengths = [rng.randint(3, 6) for _ in range(trainers)]
        self.links = {(t, s): deque() for t in range(trainers) for s in self.servers}
        self.saved, self.generation, self.faults = [], -1, rng.randint(2, 6)
        self.checkpoints = 0
        self.restart()

    def restart(self):
        """What was on the wire stays there, and reaches the new servers."""
        self.generation += 1
        self.rounds = [joined(len(self.lengths), self.generation) for _ in self.servers]
        self.shards = [list(self.saved) for _ in self.servers]
        self.sent = [0] * len(self.lengths)
        self.first_step, self.unheld, self.versions, self.unsaved = len(self.saved), [], [], []

    def run(self):
        for _ in range(10_000):
            if all(rounds.finished for rounds in self.rounds):
                return self.shards
            moves = [(self.deliver, *key) for key, link in self.links.items() if link]
            moves += [(self.act, t) for t in range(len(self.lengths)) if self.may_act(t)]
            moves += [(self.coordinate,)] * (1 + len(moves) // 8)
            for move, *arguments in self.rng.sample(moves, self.rng.randint(1, len(moves))):
                move(*arguments)
            if failure := next((r.failure for r in self.rounds if r.failure), None):
                assert failure.recoverable, failure
                self.restart()
            elif self.faults and self.rng.random() < 0.02:
                self.faults -= 1
                self.restart()  # A server has died.
        pytest.fail("the job hangs")

    def may_act(self, trainer):
        """As a pull does, it waits until every server has dealt with its last message."""
        steps = max(self.lengths[trainer] - self.first_step, 0)
        return self.sent[trainer] <= steps and all(
            not self.links[trainer, s] and self.rounds[s].may_proceed(trainer) for s in self.servers
        )

    def act(self, trainer):
        """A marker has no reply. The next pull goes to every server before it waits for any."""
        number, sequence = self.first_step + self.sent[trainer], 2 * self.sent[trainer] + 1
        self.sent[trainer] += 1
        bodies = [step(number), "pull"] if number < self.lengths[trainer] else ["leave"]
        for server in self.servers:
            self.links[trainer, server].extend(
                (self.generation, *message) for message in enumerate(bodies, sequence)
            )

    def deliver(self, trainer, server):
        link, rounds, luck = self.links[trainer, server], self.rounds[server], self.rng.random()
        generation, sequence, body = link[0] if luck < 0.1 else link.popleft()  # Twice, or once,
        if self.faults and luck > 1 - 0.3 / len(self.links):  # or never.
            self.faults -= 1
            if not link:
                rounds.lose(trainer)  # No later message shows the gap, so its lease runs out.
        elif rounds.hears(trainer, generation, sequence) and body != "pull":
            leaves = body == "leave"
            self.apply(
                server, rounds.leave(trainer) if leaves else rounds.arrive(trainer, body, body.step)
            )

    def apply(self, server, arrived):
        if arrived:
            self.shards[server].append(list(arrived.items()))

    def coordinate(self):
        """One message of a checkpoint: hold a server, or have one save once it has caught up."""
        if self.unheld:
            self.versions.append(self.rounds[self.unheld.pop()].hold())
        elif self.unsaved:
            server, version = self.rng.choice(self.unsaved), max(self.versions)
            rounds = self.rounds[server]
            self.apply(server, rounds.allow(version))
            if rounds.version == version:
                self.snapshots.append(list(self.shards[server]))
                self.unsaved.remove(server)
                self.apply(server, rounds.allow(None))
            if not self.unsaved:
                assert all(snapshot == self.snapshots[0] for snapshot in self.snapshots)
                self.saved = self.snapshots[0]
                self.checkpoints += 1
        elif self.rng.random() < 0.3:
            self.unheld = self.rng.sample(self.servers, len(self.servers))
            self.unsaved, self.versions, self.snapshots = list(self.servers), [], []


@pytest.mark.parametrize(
    ("trainers", "servers", "seeds"), [(1, 1, 30), (2, 3, 200), (7, 2, 60), (16, 8, 6), (64, 16, 2)]
)
def test_delays_repeats_drops_and_restarts_leave_each_step_applied_once_on_each_shard(
    trainers, servers, seeds
):
    restarts = checkpoints = 0
    for seed in range(seeds):
        job = Simulation(random.Random(seed), trainers, servers)
        expected = [
            [(trainer, number) for trainer, length in enumerate(job.lengths) if number < length]
            for number in range(max(job.lengths))
        ]
        assert job.run() == [expected] * servers, seed
        restarts, checkpoints = restarts + job.generation, checkpoints + job.checkpoints
    assert min(restarts, checkpoints) >= seeds / 2
