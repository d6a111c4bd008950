"""How far a script has come, and the answers to the calls that a checkpoint covers.

A script that starts again runs from its first line. Until it has caught up with the checkpoint,
each call returns what it returned before and changes nothing.
"""

import math
from collections import deque
from collections.abc import Sequence

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.journal import Journal, described
from headrace.core.checkpoint.model import START_AFRESH
from headrace.core.errors import CheckpointError, ProgramError
from headrace.core.notices import say
from headrace.proto.journal_pb2 import Call, Record, Share
from headrace.trainer.group import Group
from headrace.trainer.lost_reads import LostReads
from headrace.trainer.seen import MOST_BYTES, Seen

_MEANINGS = {"samples": "the number of samples", "data": "the data set's checksum"}


class Replay:
    def __init__(self, group: Group) -> None:
        past, self._group = group.start.past, group
        self.number = 0  # That of the script's next call.
        self.step, self.skipped = past.first_step, 0  # So far in the script.
        self._ahead = deque(past.records)  # The calls that the script has yet to catch up with,
        self._changes_ahead = sum(r.changed_weights for r in self._ahead)  # and those that train.
        self._turns = 0  # Its async calls of `step`, which take no number,
        self._turns_ahead: deque[int] = deque()  # and its entries in the next record of such.
        covered = _end(past.records[-1]) if past.records else 0
        covered += sum(len(self._own_turns(record)) for record in past.records)
        self.seen = Seen(group.store.folder / "seen" if group.store else None, group.rank, covered)
        self._errors: list[str] | None = None  # Those that the script has yet to meet here.
        self._lost = LostReads()
        self._warned: set[str] = set()
        self._reach_next_record()

    @property
    def is_outdated(self) -> bool:
        """Whether the weights are ahead of the script, which has started again."""
        return self._changes_ahead > 0

    @property
    def place(self) -> int:
        """How far this trainer's script has come."""
        return self.number + self._turns

    def recorded(self, call: Call) -> Record | None:
        """The call's record, if it has one. One that is not finished is the last that counts."""
        self.seen.between_steps = call.name in ("step", "assign")
        while self._turns_ahead and call.name != "step":  # Its loop has ended sooner this time.
            self._turns += len(self._turns_ahead)
            self._drop(self._ahead[0])
        if not self._ahead:
            return None
        self._meet_errors()
        record = self._ahead[0]
        is_last_change = self._changes_ahead == record.changed_weights
        if (record.call.name, record.call.arguments) != (call.name, call.arguments):
            if not self._changes_ahead:
                return self._catch_up(None)
            if not (is_last_change and _has_more_epochs(call, record.call)):
                raise self._refusal(_difference(record.call, call))
            record.finished = False
        if record.finished:
            return record
        others_went_on = self._group.start.under_way and record is not self._ahead[-1]
        if others_went_on or not is_last_change:  # The script caught its error, and went on.
            self.pass_over(record)
            self._meet_errors()
            raise ProgramError(f"{described(call)} was cut short at step {record.step}, as before")
        return self._catch_up(record)

    def recorded_loss(self, record: Record, share: Share) -> float:
        """What the next call of `step` returned."""
        return (self._loss_of_turn if record.ranks else self._loss_of_share)(record, share)

    def recorded_read(self, name: str, label: str) -> HostArray | None:
        """What an outdated script read here before."""
        if (value := self.seen.value(self.place, label)) is None:
            self._lost.lose(name, self.step)
            self._warn_once(
                "reads",
                f"the script reads {name!r} at step {self.step}, and gets its value at step "
                f"{Journal(self._group.start.past).step}: it did not read it there before, or it "
                f"has read more than the {MOST_BYTES >> 30} GiB that are kept for a restart",
            )
        else:
            self._lost.got(name, value)
        return value

    def keep_read(self, name: str, label: str, value: HostArray) -> None:
        self.seen.read(label, value)
        self._lost.got(name, value)

    def check_assignment(self, name: str, values: HostArray) -> None:
        if self.is_outdated:
            self._lost.spend(name, self.step)
        elif self._group.rank == 0 and (step := self._lost.behind(name, values)) is not None:
            raise self._refusal(
                f"the script assigns {name!r}, but what it read of that at step {step} was not kept"
            )

    def look_again(self) -> None:
        """Have the calls from here on made afresh, if the weights are still those that they saw
        and no other trainer has gone past them."""
        if self._ahead and not (self._changes_ahead or self._group.start.under_way):
            self._catch_up(None)

    def pass_over(self, record: Record) -> None:
        self.move_on()
        self._drop(record)

    def move_on(self, is_turn: bool = False) -> None:
        self._turns += is_turn
        self.number, self._errors = self.number + (not is_turn), None
        self.seen.move_on()

    def stop(self) -> None:
        self._changes_ahead = 0
        self._ahead.clear()
        self._turns_ahead.clear()

    def _meet_errors(self) -> None:
        if self._errors is None:
            self._errors = self.seen.errors(self.place)
        if self._errors:
            self.seen.caught(self._errors[0])
            raise ProgramError.from_text(self._errors.pop(0))

    def _catch_up(self, unfinished: Record | None) -> Record | None:
        self._ahead.clear()
        self._changes_ahead = 0
        self.seen.forget_from(self.place + bool(unfinished))
        return unfinished

    def _loss_of_share(self, record: Record, share: Share) -> float:
        """With another number of trainers the shares are others too, so each gets the mean."""
        index, trainers = self.number - record.call.number, record.trainers
        losses = record.losses[index * trainers : (index + 1) * trainers]
        if trainers == self._group.size:
            mine = index * trainers + self._group.rank
            self._check_share(record.samples[mine], record.checksums[mine], share)
            losses = losses[self._group.rank :][:1]
        if index + 1 < record.steps:
            self.step, self.skipped = record.step - record.steps + index + 1, record.tally.skipped
            self.move_on()
        else:
            self.pass_over(record)
        known = [loss for loss in losses if not math.isnan(loss)]
        return sum(known) / len(known) if known else math.nan

    def _loss_of_turn(self, record: Record, share: Share) -> float:
        entry = self._turns_ahead.popleft()
        if record.trainers == self._group.size:
            self._check_share(record.samples[entry], record.checksums[entry], share)
        self.step = record.step - len(record.ranks) + entry - record.staleness[entry] + 1
        self.move_on(is_turn=True)
        if not self._turns_ahead:
            self._drop(record)
        return record.losses[entry]

    def _own_turns(self, record: Record) -> Sequence[int]:
        """With another number of trainers, each is taken to have made equally many."""
        rank, size = self._group.rank, self._group.size
        if record.trainers != size:
            return range(rank, len(record.ranks), size)
        return [entry for entry, whose in enumerate(record.ranks) if whose == rank]

    def _check_share(self, samples: int, crc: int, share: Share) -> None:
        if samples != share.samples:
            change = f"the batch size of step {self.step} was {samples} and is now {share.samples}"
        elif crc and share.checksum and crc != share.checksum:
            change = f"the data of step {self.step} is not what it was"
        else:
            return
        if not self._group.recovering:
            raise self._refusal(change)
        self._warn_once("data", "the script's batches differ from run to run; give them a seed")

    def _drop(self, record: Record) -> None:
        """In async mode a trainer sees the global step only as of its own last turn."""
        self._ahead.popleft()
        self._changes_ahead -= record.changed_weights
        self.skipped = record.tally.skipped
        if not (record.ranks and self._group.is_async and record.trainers == self._group.size):
            self.step = record.step
        self._reach_next_record()

    def _reach_next_record(self) -> None:
        record = self._ahead[0] if self._ahead else Record()
        self._turns_ahead = deque(self._own_turns(record))
        if record.ranks and not self._turns_ahead:
            self._drop(record)

    def _refusal(self, change: str) -> CheckpointError:
        source = self._group.start.checkpoint
        return CheckpointError(
            f"cannot resume from {source and source.path}: {change}. {START_AFRESH}"
        )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            say(f"WARNING: {text}")


def _end(record: Record) -> int:
    return record.call.number + (0 if record.ranks else max(record.steps, 1))


def _has_more_epochs(call: Call, before: Call) -> bool:
    """Epochs do not depend on how many follow, so a job's last fit can be given more."""
    now, then = dict(call.arguments), dict(before.arguments)
    return int(now.pop("epochs", 0)) > int(then.pop("epochs", 0)) and now == then


def _difference(before: Call, call: Call) -> str:
    if before.name != call.name:
        return f"the script called {described(before)} where it now calls {described(call)}"
    changes = [
        f"{_MEANINGS.get(name, name)} was {before.arguments.get(name)} and is now {value}"
        for name in sorted({*before.arguments, *call.arguments})
        if before.arguments.get(name) != (value := call.arguments.get(name))
    ]
    return f"in {call.name}, {'; '.join(changes)}"
