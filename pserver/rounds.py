"""Coordination, as a state machine with no sockets, threads or clock.

Whatever the trainers do together is a round: a step, an assignment or a sum. It completes when
every trainer that has not left has arrived, and a trainer is in at most one round at a time.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

Payload = TypeVar("Payload")


@dataclass(frozen=True)
class Call:
    """What a trainer believes the round to be. All must believe the same."""

    number: int
    description: str
    step: int
    kind: str
    needs_all: bool = False

    def __str__(self) -> str:
        return f"call {self.number}, {self.description} at step {self.step}"


@dataclass(frozen=True)
class Failure:
    reason: str
    culprit: int | None = None  # The trainer that was lost, if that is the reason.


class Rounds(Generic[Payload]):
    """`arrive` and `leave` return the payloads, by rising rank, of a round that they complete."""

    def __init__(self, trainers: int) -> None:
        self.trainers = trainers
        self.joined: set[int] = set()
        self.left: set[int] = set()
        self.call: Call | None = None  # That of the round which is filling.
        self.failure: Failure | None = None  # The first; after it, nothing completes.
        self._arrived: dict[int, Payload] = {}

    @property
    def finished(self) -> bool:
        return len(self.left) == self.trainers

    def state_of(self, trainer: int) -> str:
        if trainer in self._arrived:
            return "waiting"
        return (
            "finished"
            if trainer in self.left
            else "working"
            if trainer in self.joined
            else "starting"
        )

    def waiting_for(self) -> list[int]:
        absent = (t for t in range(self.trainers) if t not in self._arrived and t not in self.left)
        return list(absent) if self._arrived else []

    def may_proceed(self, trainer: int) -> bool:
        """Whether the parameters will stay as they are until this trainer next acts."""
        return self.finished if trainer in self.left else trainer not in self._arrived

    def join(self, trainer: int) -> bool:
        """False if there is no such trainer, or its place is taken."""
        free = 0 <= trainer < self.trainers and self.state_of(trainer) == "starting"
        if free:
            self.joined.add(trainer)
        return free

    def arrive(self, trainer: int, call: Call, payload: Payload) -> dict[int, Payload] | None:
        if self.state_of(trainer) != "working":
            self.fail(f"trainer {trainer} made {call} while it was {self.state_of(trainer)}")
        elif self.call is not None and call != self.call:
            calls = sorted([(min(self._arrived), str(self.call)), (trainer, str(call))])
            self.fail(
                "the trainers disagree: "
                + ", but ".join(f"trainer {t} is in {c}" for t, c in calls)
            )
        else:
            self.call, self._arrived[trainer] = call, payload
        return self._complete()

    def leave(self, trainer: int) -> dict[int, Payload] | None:
        """The others go on without it. What it has already brought to this round still counts."""
        self.left.add(trainer)
        return self._complete()

    def lose(self, trainer: int) -> None:
        if trainer not in self.left:
            self.fail(f"trainer {trainer} went away without finishing", trainer)

    def fail(self, reason: str, culprit: int | None = None) -> None:
        self.failure = self.failure or Failure(reason, culprit)

    def _complete(self) -> dict[int, Payload] | None:
        gone = self.left - self._arrived.keys()
        if self.call and self.call.needs_all and gone:
            self.fail(f"trainer {min(gone)} has finished, but {self.call} needs every trainer")
        if self.failure or not self._arrived or self.waiting_for():
            return None
        arrived, self._arrived, self.call = self._arrived, {}, None
        return dict(sorted(arrived.items()))
