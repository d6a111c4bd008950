"""One model's training on one server: the state machine and the shard, shared between threads."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.journal import Journal, described, why_skipped
from headrace.core.errors import JobError, PeerLost
from headrace.core.job import Control
from headrace.proto.frames import DATA, Message, ProtocolError
from headrace.proto.journal_pb2 import Share
from headrace.proto.service_pb2 import EndOfPush, Frame, Reply
from headrace.pserver.rounds import Call, Failure, Rounds
from headrace.pserver.shard import Shard
from headrace.pserver.sums import ShardSums

log = logging.getLogger(__name__)


class Session:
    def __init__(
        self, shard: Shard, journal: Journal | None, control: Control, digest: str, digest_from: str
    ) -> None:
        """Only server 0 has a journal."""
        self.rounds: Rounds[Message] = Rounds(control.trainers, control.generation)
        self.shard, self.journal = shard, journal
        self.connected: set[int] = set()
        self.last_round = time.monotonic()
        self.noted_at = 0  # The step of the last note.
        self.busy = False  # At work on the shard, so trainers may be waiting for this server.
        self._digest, self._digest_from = digest, digest_from
        self.sums: ShardSums | None = None  # Its server sets this.
        self._sum = np.empty(0)
        self._stepping = False  # A step is under way in a thread of its own; see `_finish`.
        self._changed = threading.Condition()

    @property
    def has_ended(self) -> bool:
        return self.rounds.finished or self.rounds.failure is not None

    @property
    def is_over(self) -> bool:
        return self.has_ended and not self.connected

    def waiting_for(self) -> list[int]:
        return self.rounds.waiting_for()

    def join(self, header: Frame) -> None:
        trainer = header.trainer
        with self._changed:
            if not self.rounds.join(trainer, header.generation):
                raise ProtocolError(f"the place of trainer {trainer} is taken, or does not exist")
            self.connected.add(trainer)
            if header.join.description.digest != self._digest:
                whose = self._digest_from
                self.fail(
                    Failure(f"trainer {trainer} has another model, optimizer or seed than {whose}")
                )

    def hears(self, header: Frame) -> bool:
        with self._changed:
            if heard := self.rounds.hears(header.trainer, header.generation, header.sequence):
                return heard
            self._changed.notify_all()
            self.raise_failure()
            return False

    def wait_for_turn(self, trainer: int) -> None:
        """Returns once the shard will stay as it is until this trainer's next message."""
        with self._changed:
            self._wait(lambda: self.rounds.may_proceed(trainer) or trainer not in self.connected)
            self.raise_failure()
            if trainer not in self.connected:
                raise PeerLost("the stream is closed")

    def steadily(self, frames: Iterator[bytes]) -> Iterable[bytes]:
        """`frames` read the shard, which cannot change while a trainer is outside any round."""
        return frames

    def welcome(self, trainer: int) -> tuple[Reply, bytes]:
        """The answer to a join, and the journal if a checkpoint's may be out of date."""
        return Reply(), b""

    def turn(self, header: Frame) -> Reply:
        raise ProtocolError("turns are for server 0 of an async job")

    def give_back(self, trainer: int) -> None:
        raise ProtocolError("turns are for server 0 of an async job")

    def arrive(self, message: Message) -> None:
        """Checks what it can first, so that a bad message is blamed on its sender."""
        header, kind = message.header, message.header.WhichOneof("body") or ""
        if kind == "end_of_push":
            self.shard.check_push(message)
        elif kind != "assign" and self.journal is None:
            raise ProtocolError(f"a {kind} is for server 0")
        with self._changed:
            self._enter(message, kind)
        self.wait_for_turn(header.trainer)

    def _enter(self, message: Message, kind: str) -> None:
        header = message.header
        self._finish(self.rounds.arrive(header.trainer, call_of(header, header.step), message))

    def sum(self, message: Message) -> HostArray:
        self.arrive(message)
        return self._sum

    def leave(self, trainer: int, exiting: bool = False) -> None:
        with self._changed:
            if exiting:
                self.rounds.exiting.add(trainer)
            else:
                self._finish(self.rounds.leave(trainer))

    def disconnect(self, trainer: int) -> None:
        with self._changed:
            self.connected.discard(trainer)
            self.rounds.lose(trainer)
            self._changed.notify_all()

    def is_replaceable(self, trainer: int) -> bool:
        """Whether a new process may take the place of a dead one, while all else goes on."""
        return False

    def fail(self, failure: Failure) -> None:
        log.error(failure.reason)
        with self._changed:
            self.rounds.fail(failure)
            self._changed.notify_all()

    def hold(self) -> tuple[int, int]:
        """The version and the step that it stays at."""
        with self._changed:
            return self.rounds.hold(), self.shard.step + self._stepping

    def release(self, held_seconds: float) -> None:
        """The time that it was held for is no stall."""
        with self._changed:
            self.last_round = min(self.last_round + held_seconds, time.monotonic())
            self._finish(self.rounds.allow(None))

    @contextmanager
    def at(self, version: int, keep_holding: bool) -> Iterator[None]:
        """Catch up with `version`. Inside the block nothing else touches the shard."""
        with self._changed:
            self._finish(self.rounds.allow(version))
            self._catch_up(version)
            try:
                if self.rounds.version != version or self._stepping:
                    raise PeerLost("the shards are not at one step")
                self.busy = True
                yield
            finally:
                self.busy = False
                self._finish(self.rounds.allow(version if keep_holding else None))

    def wait_for_step(self, step: int, seconds: float) -> None:
        with self._changed:
            self._wait(lambda: self.shard.step >= step, seconds if 0 < seconds < 60 else 0)

    def wait_until_over(self) -> None:
        with self._changed:
            self._wait(lambda: self.is_over)
            self.raise_failure()

    def _catch_up(self, version: int) -> None:
        self._wait(lambda: self.rounds.version >= version)

    def _wait(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        self._changed.wait_for(
            lambda: self.rounds.failure or (not self._stepping and condition()), seconds
        )

    def raise_failure(self) -> None:
        if failure := self.rounds.failure:
            raise (PeerLost if failure.recoverable else JobError)(failure.reason)

    def _finish(self, arrived: dict[int, Message] | None) -> None:
        """Do the work of a round that has just completed, if one has.

        A step that waits for other servers must not hold up the caller, whom they may be awaiting.
        """
        if arrived and self.shard.sums_norms and _is_step(arrived):
            self._stepping = True
            threading.Thread(target=self._step_apart, args=[arrived], daemon=True).start()
        else:
            self._complete(arrived)

    def _step_apart(self, arrived: dict[int, Message]) -> None:
        with self._changed:
            self._complete(arrived)
            self._stepping = False
            self._finish(None)

    def all_sum(self, part: HostArray) -> HostArray:
        """For the shard's program, which has changed nothing yet. The lock is free meanwhile."""
        assert self.sums is not None
        self._changed.release()
        try:
            return self.sums.all_sum(part)
        finally:
            self._changed.acquire()

    def _complete(self, arrived: dict[int, Message] | None) -> None:
        step = self.shard.step
        try:
            if arrived:
                self.busy = True
                self._perform(arrived)
                self.last_round = time.monotonic()
        except JobError as error:
            if self._stepping and self.shard.step == step:  # It was not taken after all.
                self.rounds.version -= 1
            self.fail(Failure(str(error), recoverable=isinstance(error, PeerLost)))
        except Exception as error:  # Whatever it is, the waiting trainers must hear of it.
            self.rounds.version = -1  # It is unlike the other shards now, and must not be saved.
            self.fail(Failure(f"server {self.shard.server} cannot complete the round: {error}"))
        self.busy = self.busy and not arrived
        self._changed.notify_all()

    def _perform(self, arrived: dict[int, Message]) -> None:
        header, shard = next(iter(arrived.values())).header, self.shard
        self._check_step(header)
        match header.WhichOneof("body"):
            case "end_of_push":
                shares = {k: message.header.end_of_push.share for k, message in arrived.items()}
                if blame := why_skipped(shares):
                    log.warning("skipping step %d, since %s", shard.step, blame)
                else:
                    shard.apply(arrived, self)
                shard.step += 1
                if self.journal:
                    self._record_step(self.journal, header.end_of_push, shares)
            case "assign":
                if 0 not in arrived:
                    raise ProtocolError(
                        "an assignment takes trainer 0's value, but it has finished"
                    )
                shard.write(header.assign.parameter, arrived[0].tensors)
                if self.journal:
                    self.journal.add_assignment(header.assign.call)
            case "sum":
                parts = [message.tensors["", DATA] for message in arrived.values()]
                are_bytes = parts[0].dtype == np.uint8
                self._sum = np.concatenate(parts) if are_bytes else np.sum(parts, axis=0)
            case _:
                assert self.journal is not None
                self.journal.add_note(header.note.call, header.note.json, header.note.finished)
                self.noted_at = shard.step

    def _check_step(self, header: Frame) -> None:
        if header.step != (step := self.shard.step):
            raise ProtocolError(f"the trainers are at step {header.step}, and it is at {step}")

    def _record_step(self, journal: Journal, marker: EndOfPush, shares: dict[int, Share]) -> None:
        journal.add_step(marker.call, shares, self.rounds.trainers)


def call_of(header: Frame, step: int | None) -> Call:
    kind = header.WhichOneof("body") or ""
    sent = getattr(header, kind).call
    return Call(sent.number, described(sent), step, kind, sent.needs_all)


def _is_step(arrived: dict[int, Message]) -> bool:
    return next(iter(arrived.values())).header.HasField("end_of_push")
