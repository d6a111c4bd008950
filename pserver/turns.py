"""Async coordination, as state machines with no sockets, threads or clock.

A trainer asks server 0 for a turn, and pushes its gradients under that turn's ticket. Once every
server holds the push, server 0 gives it a place in one order, which all shards follow. So a push is
applied on every shard or on none, whenever its trainer dies, and servers at one version still hold
parts of one model. All else that trainers do together remains a round.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from headrace.pserver.rounds import Call, Failure, Payload, Rounds


@dataclass
class Turn:
    trainer: int
    batch: int | None  # In `fit`.
    staleness: int = 0  # The pushes that have been applied since it began.
    holders: set[int] = field(default_factory=set)  # The servers that have its push.


class Dealer:
    """Server 0's part: who may begin a step and on which batch, and when a push is whole."""

    def __init__(self, servers: int, most_staleness: int) -> None:
        self._servers, self._most_staleness = servers, most_staleness
        self.turns: dict[int, Turn] = {}  # By ticket, until they have been applied.
        self._issued = 0

    @property
    def has_room(self) -> bool:
        """Whether the stalest turn stays within the bound, should a new one and all others pass it.
        So it is a step's start that waits, and no gradient is ever thrown away."""
        stalest = max((turn.staleness for turn in self.turns.values()), default=0)
        return stalest + len(self.turns) <= self._most_staleness

    def has_turn(self, trainer: int) -> bool:
        return any(turn.trainer == trainer for turn in self.turns.values())

    def free_batch(self, unapplied: Iterable[int]) -> int | None:
        taken = {turn.batch for turn in self.turns.values()}
        return next((batch for batch in unapplied if batch not in taken), None)

    def begin(self, trainer: int, batch: int | None) -> int:
        """Returns the ticket."""
        self._issued += 1
        self.turns[self._issued] = Turn(trainer, batch)
        return self._issued

    def held(self, ticket: int, server: int) -> bool:
        """True once for each push: when the last server has come to hold it."""
        turn = self.turns.get(ticket)
        if turn is None or server in turn.holders:
            return False
        turn.holders.add(server)
        return len(turn.holders) == self._servers

    def applied(self, ticket: int) -> Turn:
        turn = self.turns.pop(ticket)
        for other in self.turns.values():
            other.staleness += 1
        return turn

    def take_back(self, trainer: int) -> None:
        """Its batch is free again, unless its push already has a place."""
        self.turns = {
            ticket: turn
            for ticket, turn in self.turns.items()
            if turn.trainer != trainer or len(turn.holders) == self._servers
        }


class AsyncRounds(Rounds[Payload]):
    """Every server's part: it keeps a push for each trainer until the order reaches it."""

    def __init__(self, trainers: int, generation: int, has_journal: bool) -> None:
        super().__init__(trainers, generation)
        self._has_journal = has_journal  # Only that server can tell whether a loss matters.
        self.jammed = False  # A push could not be applied, so none may follow it.
        self._pushes: dict[int, tuple[int, Payload]] = {}  # Each one's trainer and content.
        self._pushing: dict[int, int] = {}  # The ticket that each trainer is waiting on.
        self._order: deque[int] = deque()
        self._midway = False  # Through work that the journal has no note of.

    @property
    def finished(self) -> bool:
        return super().finished and not self._order

    def state_of(self, trainer: int) -> str:
        return "waiting" if trainer in self._pushing else super().state_of(trainer)

    def may_proceed(self, trainer: int) -> bool:
        return trainer not in self._pushing and super().may_proceed(trainer)

    def stage(self, trainer: int, ticket: int, payload: Payload) -> None:
        """A push that its trainer left behind, with no place in the order, makes way."""
        if (state := self.state_of(trainer)) != "working":
            self.fail(Failure(f"trainer {trainer} pushed while it was {state}"))
            return
        self._pushes = {
            k: push for k, push in self._pushes.items() if push[0] != trainer or k in self._order
        }
        self._pushes[ticket], self._pushing[trainer] = (trainer, payload), ticket

    def order(self, ticket: int) -> None:
        if ticket in self._pushes and ticket not in self._order:
            self._order.append(ticket)
        else:
            self.jammed = True
            self.fail(Failure(f"push {ticket} was given a place, but a server does not hold it"))

    def next_push(self) -> dict[int, Payload] | None:
        """What has a place is applied even after a failure, so that all shards stop together."""
        if not self._order or self.jammed or self.is_held:
            return None
        ticket = self._order.popleft()
        trainer, payload = self._pushes.pop(ticket)
        if self._pushing.get(trainer) == ticket:
            del self._pushing[trainer]
        self.version += 1
        return {trainer: payload}

    def is_replaceable(self, trainer: int) -> bool:
        """Whether a new process could catch up with the others from the journal alone."""
        return not (self._midway or self.failure or trainer in self.left | self.exiting)

    def lose(self, trainer: int) -> None:
        if not self.is_replaceable(trainer):
            super().lose(trainer)
            return
        self.joined.discard(trainer)
        self._heard.pop(trainer, None)
        self._pushing.pop(trainer, None)
        self._arrived.pop(trainer, None)
        self.call = self.call if self._arrived else None

    def _completed(self, call: Call) -> None:
        self._midway = self._has_journal and call.kind != "note"
