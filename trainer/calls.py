"""Numbering a script's collective calls, and answering those that a checkpoint covers.

A script that starts again runs from its first line. Until it has caught up with the checkpoint,
each call returns what it returned before and changes nothing.
"""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.journal import described
from headrace.core.checkpoint.model import START_AFRESH
from headrace.core.errors import CheckpointError, ProgramError
from headrace.core.executor import Feed
from headrace.core.notices import say
from headrace.core.tables.stored import RowChoice, View
from headrace.proto.journal_pb2 import Call, Record, Share, Tally
from headrace.trainer.batches import checksum, size_of
from headrace.trainer.group import Group
from headrace.trainer.seen import MOST_BYTES, Seen

_CHECKSUM_EVERY = 64  # Calls of `step`. Often enough to notice other data, and it costs nothing.
_MEANINGS = {"samples": "the number of samples", "data": "the data set's checksum"}


class Calls:
    def __init__(self, group: Group) -> None:
        past = group.start.past
        self._group, self._number, self.step = group, 0, past.first_step
        self._ahead = deque(past.records)  # The calls that the script has yet to catch up with,
        self._changes_ahead = sum(r.changed_weights for r in self._ahead)  # and those that train.
        self._skipped = 0
        self._turns = 0  # Its async calls of `step`, which take no number,
        self._turns_ahead: deque[int] = deque()  # and its entries in the next record of such.
        covered = _end(past.records[-1]) if past.records else 0
        covered += sum(len(self._own_turns(record)) for record in past.records)
        self._seen = Seen(group.store.folder / "seen" if group.store else None, group.rank, covered)
        self._errors: list[str] | None = None  # Those that the script has yet to meet here.
        self._warned: set[str] = set()
        self._inside = self._stopped = self._pausing = False
        self._current = Call()
        self._reach_next_record()

    @property
    def is_outdated(self) -> bool:
        """Whether the weights are ahead of the script, which has started again."""
        return self._changes_ahead > 0

    @property
    def skipped(self) -> int:
        return self._skipped if self._changes_ahead else self._group.tally().skipped

    def take_step(self, feed: Feed) -> float:
        call, share = Call(number=self._number, name="step"), Share(samples=size_of(feed))
        if self._place % _CHECKSUM_EVERY == 0 and (self._group.store or self._group.size > 1):
            share.checksum = checksum(feed)
        if record := self._recorded(call):
            return (self._recorded_turn if record.ranks else self._recorded_loss)(record, share)
        with self._making(call):
            if self._group.is_async:
                self.turn()
            self.run_step(feed, share)
            self._group.wait()
        return share.loss

    def turn(self, batches: int = 0) -> int | None:
        """In async mode, before each step. Returns which of `batches` to take, if one is left."""
        self.step, batch = self._group.turn(batches)
        return batch

    def run_step(self, feed: Feed, share: Share) -> None:
        """One step of the call in progress."""
        with self._group.uninterrupted():
            self._group.step(feed, self.step, share)
            self.step += 1

    def make(
        self, name: str, arguments: dict[str, object], work: Callable[[Any, Tally], Any]
    ) -> Any:
        """The result of `work(note, tally)`, which is given the last `note` that it left in an
        earlier run, if any, and the tally of the steps that it took after that."""
        call = self._call(name, arguments, needs_all=True)
        begun = self._recorded(call)
        record = begun or Record(step=self.step)
        note = json.loads(record.note or "null")
        if record.finished:
            self._pass(record)
            return note
        self.step = record.step
        with self._making(call, resumed=record.changed_weights):
            if self._group.is_async and not begun:
                self.step = self._group.meet()
            result = work(note, record.tally)
            self._group.note(json.dumps(result), finished=True)
        return result

    def look(
        self, name: str, arguments: dict[str, object], work: Callable[[], Any], again: bool = False
    ) -> Any:
        """A call that changes no weights, which fit's callbacks may make too. With `again`, it is
        not answered from the journal if the weights are still those that it saw."""
        if self._pausing:
            inner = described(self._call(name, arguments))
            self._group.begin(self._call("fit", {"calling": inner}, needs_all=True))
            try:
                return work()
            finally:
                self._group.begin(self._current)
        if again and self._ahead and not (self._changes_ahead or self._group.start.under_way):
            self._catch_up(None)
        return self.make(name, arguments, lambda note, tally: work())

    @contextmanager
    def pausing(self) -> Iterator[None]:
        self._pausing = True
        try:
            yield
        finally:
            self._pausing = False

    def file(self) -> Path | None:
        """Where the next call keeps arrays that a restart would need. A callback is not replayed,
        so its calls keep none."""
        if self._group.store is None or self._pausing:
            return None
        return self._group.store.folder / "results" / f"{self._number}.safetensors"

    def note(self, state: object) -> None:
        self._group.note(json.dumps(state), finished=False)

    def assign(self, name: str, values: HostArray, rows: RowChoice = None) -> None:
        call = self._call("assign", {"parameter": name})
        if self._group.is_async:
            self.make(
                "assign", {"parameter": name}, lambda *_: self._group.assign(name, values, rows)
            )
        elif record := self._recorded(call):
            self._pass(record)
        else:
            with self._making(call):
                self._group.assign(name, values, rows)

    def read(self, name: str, rows: RowChoice = None, view: View = View.ROWS) -> HostArray:
        asked = b"" if rows is None else np.asarray(rows).tobytes()
        label = name if rows is None else f"{name}@{view}@{sha256(asked).hexdigest()}"
        if self._changes_ahead:
            if (value := self._seen.value(self._place, label)) is not None:
                return value
            self._warn_once(
                "reads",
                f"the script reads {name!r} at step {self.step}, and gets its value at "
                f"step {self._group.start.step}: it did not read it there before, or it has read "
                f"more than the {MOST_BYTES >> 30} GiB that are kept for a restart",
            )
        value = self._group.read(name, rows, view)
        if not (self._inside or self._stopped or self._changes_ahead):
            self._seen.read(label, value)
        return value

    def stop(self) -> None:
        """From now on a read gives the final weights."""
        self._changes_ahead, self._stopped = 0, True
        self._ahead.clear()
        self._turns_ahead.clear()

    @property
    def _place(self) -> int:
        """How far this trainer's script has come."""
        return self._number + self._turns

    def _call(self, name: str, arguments: dict[str, object], needs_all: bool = False) -> Call:
        shown = {key: str(value) for key, value in arguments.items()}
        return Call(number=self._number, name=name, arguments=shown, needs_all=needs_all)

    @contextmanager
    def _making(self, call: Call, resumed: bool = False) -> Iterator[None]:
        """A call that raises before any step keeps its number, so it can be made again."""
        if self._stopped and (self._group.store or self._group.link):
            raise RuntimeError("this Trainer is closed; keep the call inside its `with` block")
        if self._inside:
            raise RuntimeError(
                f"{call.name} cannot be called while {self._current.name} is in progress; "
                "a callback may evaluate, predict, export and read, but not change the weights"
            )
        if not resumed:
            self._seen.keep(self._place)
        self._current = call
        self._group.begin(call)
        first_step, self._inside, done = self.step, True, False
        try:
            yield
            done = True
        except ProgramError as error:
            self._seen.caught(error.as_text())
            raise
        finally:
            self._inside = False
            if self._group.is_async:  # Its step says nothing of whether this call has had effect.
                if done or call.needs_all:
                    self._move_on(is_turn=call.name == "step")
            elif done or resumed or self.step != first_step:
                self._move_on()

    def _recorded(self, call: Call) -> Record | None:
        """The call's record, if it has one. One that is not finished is the last that counts."""
        self._seen.between_steps = call.name in ("step", "assign")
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
        if not is_last_change:  # The script caught its error, and went on.
            self._pass(record)
            raise ProgramError(f"{described(call)} was cut short at step {record.step}, as before")
        return self._catch_up(record)

    def _meet_errors(self) -> None:
        if self._errors is None:
            self._errors = self._seen.errors(self._place)
        if self._errors:
            self._seen.caught(self._errors[0])
            raise ProgramError.from_text(self._errors.pop(0))

    def _catch_up(self, unfinished: Record | None) -> Record | None:
        self._ahead.clear()
        self._changes_ahead = 0
        self._seen.forget_from(self._place + bool(unfinished))
        return unfinished

    def _recorded_loss(self, record: Record, share: Share) -> float:
        """With another number of trainers the shares are others too, so each gets the mean."""
        index, trainers = self._number - record.call.number, record.trainers
        losses = record.losses[index * trainers : (index + 1) * trainers]
        if trainers == self._group.size:
            mine = index * trainers + self._group.rank
            self._check_share(record.samples[mine], record.checksums[mine], share)
            losses = losses[self._group.rank :][:1]
        if index + 1 < record.steps:
            self.step, self._skipped = self.step + 1, record.tally.skipped
            self._move_on()
        else:
            self._pass(record)
        known = [loss for loss in losses if not math.isnan(loss)]
        return sum(known) / len(known) if known else math.nan

    def _recorded_turn(self, record: Record, share: Share) -> float:
        entry = self._turns_ahead.popleft()
        if record.trainers == self._group.size:
            self._check_share(record.samples[entry], record.checksums[entry], share)
        self.step = record.step - len(record.ranks) + entry + 1
        self._move_on(is_turn=True)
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

    def _pass(self, record: Record) -> None:
        self._move_on()
        self._drop(record)

    def _drop(self, record: Record) -> None:
        self._ahead.popleft()
        self._changes_ahead -= record.changed_weights
        self.step, self._skipped = record.step, record.tally.skipped
        self._reach_next_record()

    def _reach_next_record(self) -> None:
        record = self._ahead[0] if self._ahead else Record()
        self._turns_ahead = deque(self._own_turns(record))
        if record.ranks and not self._turns_ahead:
            self._drop(record)

    def _move_on(self, is_turn: bool = False) -> None:
        self._turns += is_turn
        self._number, self._errors = self._number + (not is_turn), None
        self._seen.move_on()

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
        for name, value in sorted(call.arguments.items())
        if before.arguments.get(name) != value
    ]
    return f"in {call.name}, {'; '.join(changes)}"
