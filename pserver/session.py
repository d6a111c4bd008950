"""One model's training on one server: the state machine and the shard, shared between threads."""

import logging
import threading
from collections.abc import Callable

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import JobError
from headrace.proto.frames import DATA, Message, ProtocolError
from headrace.proto.service_pb2 import Join
from headrace.pserver.rounds import Call, Rounds
from headrace.pserver.shard import Shard

log = logging.getLogger(__name__)


class Session:
    def __init__(self, trainers: int, shard: Shard | None = None, digest: str = "") -> None:
        self.rounds: Rounds[Message] = Rounds(trainers)
        self.shard = shard
        self.connected: set[int] = set()
        self._digest, self._model_from = digest, "this server"
        self._sum = np.empty(0)
        self._changed = threading.Condition()

    def join(self, trainer: int, request: Join, make_shard: Callable[[], Shard]) -> None:
        """The first trainer to come brings the model, and the others must have the same."""
        with self._changed:
            if not self.rounds.join(trainer):
                raise ProtocolError(f"the place of trainer {trainer} is taken, or does not exist")
            self.connected.add(trainer)
            if self.shard is None:
                try:
                    self.shard = make_shard()
                except Exception as error:
                    self._fail(f"the server cannot set up the model: {error}")
                self._digest, self._model_from = request.digest, f"trainer {trainer}"
            elif request.digest != self._digest:
                self._fail(
                    f"trainer {trainer} has another model, optimizer or seed "
                    f"than {self._model_from}"
                )

    def wait_for_turn(self, trainer: int) -> Shard:
        """Returns once the shard will stay as it is until this trainer's next message."""
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    self.rounds.failure
                    or self.rounds.may_proceed(trainer)
                    or trainer not in self.connected
                )
            )
            if self.rounds.failure or trainer not in self.connected:
                raise JobError(
                    self.rounds.failure.reason if self.rounds.failure else "the stream is closed"
                )
            assert self.shard is not None
            return self.shard

    def arrive(self, trainer: int, message: Message) -> None:
        kind = message.header.WhichOneof("body") or ""
        sent = getattr(message.header, kind).call
        call = Call(sent.number, sent.description, message.header.step, kind, sent.needs_all)
        with self._changed:
            self._finish(self.rounds.arrive(trainer, call, message))

    def sum_for(self, trainer: int) -> HostArray:
        self.wait_for_turn(trainer)
        return self._sum

    def leave(self, trainer: int) -> None:
        with self._changed:
            self._finish(self.rounds.leave(trainer))

    def disconnect(self, trainer: int) -> None:
        with self._changed:
            self.connected.discard(trainer)
            self.rounds.lose(trainer)
            self._changed.notify_all()

    def fail(self, reason: str, culprit: int) -> None:
        with self._changed:
            self._fail(reason, culprit)

    def wait_until_over(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.rounds.failure or self.is_over)
            if self.rounds.failure:
                raise JobError(self.rounds.failure.reason)

    @property
    def is_over(self) -> bool:
        return not self.connected and (self.rounds.finished or self.rounds.failure is not None)

    def _finish(self, arrived: dict[int, Message] | None) -> None:
        """Do the work of a round that has just completed, if one has."""
        try:
            if arrived:
                self._perform(arrived)
        except Exception as error:  # Whatever it is, the waiting trainers must hear of it.
            self._fail(f"the server cannot complete the round: {error}")
        self._changed.notify_all()

    def _perform(self, arrived: dict[int, Message]) -> None:
        assert self.shard is not None
        header = next(iter(arrived.values())).header
        if header.step != self.shard.step:
            raise ProtocolError(
                f"the trainers are at step {header.step}, and it is at {self.shard.step}"
            )
        if header.HasField("end_of_push"):
            self.shard.apply(arrived)
        elif header.HasField("sum"):
            self._sum = np.sum([message.tensors["", DATA] for message in arrived.values()], axis=0)
        elif 0 not in arrived:
            raise ProtocolError("an assignment takes the value of trainer 0, which has finished")
        elif (name := header.assign.parameter) in self.shard.plan.held_by(self.shard.server):
            self.shard.write(name, arrived[0].tensors[name, DATA])

    def _fail(self, reason: str, culprit: int | None = None) -> None:
        log.error(reason)
        self.rounds.fail(reason, culprit)
        self._changed.notify_all()
