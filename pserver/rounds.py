"""Coordination, as a state machine with no sockets, threads or clock.

Whatever the trainers do together is a round: a step, an assignment, a sum or a note. It completes
when every trainer that has not left has arrived, and a trainer is in at most one round at a time.
Steps and assignments go to every server and give the weights a new version, so servers at one
version hold parts of one model.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

Payload = TypeVar("Payload")


@dataclass(frozen=True)
class Call:
    """What a trainer believes the round to be. All must believe the same."""

    number: int
    description: str
    step: int | None  # None in async mode, where they need not agree on it.
    kind: str
    needs_all: bool = False

    @property
    def changes_weights(self) -> bool:
        return self.kind in ("end_of_push", "assign")

    def __str__(self) -> str:
        when = "" if self.step is None else f" at step {self.step}"
        return f"call {self.number}, {self.description}{when}"


@dataclass(frozen=True)
class Failure:
    reason: str
    culprit: int | None = None  # The trainer that is to blame, if one is.
    recoverable: bool = False  # Something was lost, and a new generation will not miss it.


def went_away(trainer: int) -> Failure:
    return Failure(f"trainer {trainer} went away without finishing", trainer, recoverable=True)


class Rounds(Generic[Payload]):
    """A method that completes a round returns that round's payloads, by rising rank."""

    def __init__(self, trainers: int, generation: int = 0) -> None:
        self.trainers, self.generation = trainers, generation
        self.version = 0
        self.limit: int | None = None  # A version that the weights may not go beyond.
        self.joined: set[int] = set()
        self.exiting: set[int] = set()
        self.left: set[int] = set()
        self.call: Call | None = None  # That of the round which is filling.
        self.failure: Failure | None = None  # The first; after it, nothing completes.
        self._arrived: dict[int, Payload] = {}
        self._heard: dict[int, int] = {}  # The last message of each trainer. Its join is 0.

    @property
    def finished(self) -> bool:
        return len(self.left) == self.trainers and not self._arrived

    @property
    def is_held(self) -> bool:
        return self.limit is not None and self.version >= self.limit

    def state_of(self, trainer: int) -> str:
        states = {
            "waiting": self._arrived.keys(),
            "finished": self.left,
            "exiting": self.exiting,
            "working": self.joined,
        }
        return next((state for state in states if trainer in states[state]), "starting")

    def waiting_for(self) -> list[int]:
        """The trainers without which no round can complete."""
        return [t for t in range(self.trainers) if t not in self._arrived and t not in self.left]

    def may_proceed(self, trainer: int) -> bool:
        """Whether the parameters will stay as they are until this trainer next acts."""
        return self.finished if trainer in self.left else trainer not in self._arrived

    def join(self, trainer: int, generation: int) -> bool:
        """False for another generation, or if there is no such trainer or its place is taken."""
        free = 0 <= trainer < self.trainers and self.state_of(trainer) == "starting"
        if free and generation == self.generation:
            self.joined.add(trainer)
            self._heard[trainer] = 0
            return True
        return False

    def hears(self, trainer: int, generation: int, sequence: int) -> bool:
        """Whether to act on a message. A stale or repeated one is ignored; a gap is a loss."""
        if generation != self.generation or sequence <= self._heard.get(trainer, sequence):
            return False
        if sequence > self._heard[trainer] + 1:
            self.fail(Failure(f"a message of trainer {trainer} was lost", trainer, True))
            return False
        self._heard[trainer] = sequence
        return True

    def arrive(self, trainer: int, call: Call, payload: Payload) -> dict[int, Payload] | None:
        if (state := self.state_of(trainer)) != "working":
            self.fail(Failure(f"trainer {trainer} made {call} while it was {state}"))
        elif self.call is not None and call != self.call:
            calls = sorted([(min(self._arrived), str(self.call)), (trainer, str(call))])
            listed = ", but ".join(f"trainer {t} is in {c}" for t, c in calls)
            self.fail(Failure(f"the trainers disagree: {listed}"))
        else:
            self.call, self._arrived[trainer] = call, payload
        return self._complete()

    def leave(self, trainer: int) -> dict[int, Payload] | None:
        """The others go on without it. What it has already brought to this round still counts."""
        self.left.add(trainer)
        return self._complete()

    def lose(self, trainer: int) -> None:
        if trainer not in self.left | self.exiting:
            self.fail(went_away(trainer))

    def hold(self) -> int:
        """Stay at this version, which it returns, until `allow` says otherwise."""
        self.limit = self.version
        return self.version

    def allow(self, limit: int | None) -> dict[int, Payload] | None:
        self.limit = limit
        return self._complete()

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure

    def _complete(self) -> dict[int, Payload] | None:
        if self.call is None:
            return None
        if self.call.needs_all and (gone := self.left - self._arrived.keys()):
            reason = f"trainer {min(gone)} has finished, but {self.call} needs every trainer"
            self.fail(Failure(reason))
        held = self.call.changes_weights and self.is_held
        if self.failure or held or len(self._arrived.keys() | self.left) < self.trainers:
            return None
        self.version += self.call.changes_weights
        self._completed(self.call)
        arrived, self._arrived, self.call = self._arrived, {}, None
        return dict(sorted(arrived.items()))

    def _completed(self, call: Call) -> None:
        """For a subclass to take note of."""
