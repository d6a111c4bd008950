"""Making a script's collective calls, one at a time, unless a checkpoint covers them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.journal import described
from headrace.core.errors import ProgramError
from headrace.core.executor import Feed
from headrace.core.tables.stored import RowChoice, View
from headrace.proto.journal_pb2 import Call, Record, Share, Tally
from headrace.trainer.batches import checksum, size_of
from headrace.trainer.group import Group
from headrace.trainer.replay import Replay

_CHECKSUM_EVERY = 64  # Calls of `step`. Often enough to notice other data, and it costs nothing.


class Calls:
    def __init__(self, group: Group) -> None:
        self._group, self._replay = group, Replay(group)
        self._inside = self._stopped = self._pausing = False
        self._current = Call()

    @property
    def step(self) -> int:
        return self._replay.step

    @property
    def is_outdated(self) -> bool:
        return self._replay.is_outdated

    @property
    def skipped(self) -> int:
        return self._replay.skipped if self.is_outdated else self._group.tally().skipped

    def take_step(self, feed: Feed) -> float:
        call, share = Call(number=self._replay.number, name="step"), Share(samples=size_of(feed))
        is_compared = self._group.store or self._group.size > 1
        if is_compared and self._replay.place % _CHECKSUM_EVERY == 0:
            share.checksum = checksum(feed)
        if record := self._replay.recorded(call):
            return self._replay.recorded_loss(record, share)
        with self._group.interruptible(), self._making(call):
            if self._group.is_async:
                self.turn()
            self.run_step(feed, share)
            self._group.wait()
        return share.loss

    def turn(self, batches: int = 0) -> int | None:
        """In async mode, before each step. Returns which of `batches` to take, if one is left."""
        self._replay.step, batch = self._group.turn(batches)
        return batch

    def run_step(self, feed: Feed, share: Share) -> None:
        """One step of the call in progress."""
        with self._group.uninterrupted():
            self._group.step(feed, self.step, share)
            self._replay.step += 1

    def make(
        self, name: str, arguments: dict[str, object], work: Callable[[Any, Tally], Any]
    ) -> Any:
        """The result of `work(note, tally)`, which is given the last `note` that it left in an
        earlier run, if any, and the tally of the steps that it took after that."""
        call = self._call(name, arguments, needs_all=True)
        begun = self._replay.recorded(call)
        record = begun or Record(step=self.step)
        note = json.loads(record.note or "null")
        if record.finished:
            self._replay.pass_over(record)
            return note
        self._replay.step = record.step
        with self._group.interruptible(), self._making(call, resumed=record.changed_weights):
            if self._group.is_async and not begun:
                self._replay.step = self._group.meet()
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
        if again:
            self._replay.look_again()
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
        return self._group.store.folder / "results" / f"{self._replay.number}.safetensors"

    def note(self, state: object) -> None:
        self._group.note(json.dumps(state), finished=False)

    def assign(self, name: str, values: HostArray, rows: RowChoice = None) -> None:
        call = self._call("assign", {"parameter": name})
        self._replay.check_assignment(name, values)
        if self._group.is_async:
            self.make(
                "assign", {"parameter": name}, lambda *_: self._group.assign(name, values, rows)
            )
        elif record := self._replay.recorded(call):
            self._replay.pass_over(record)
        else:
            with self._making(call):
                self._group.assign(name, values, rows)

    def read(self, name: str, rows: RowChoice = None, view: View = View.ROWS) -> HostArray:
        asked = b"" if rows is None else np.asarray(rows).tobytes()
        label = name if rows is None else f"{name}@{view}@{sha256(asked).hexdigest()}"
        if self.is_outdated and (value := self._replay.recorded_read(name, label)) is not None:
            return value
        value = self._group.read(name, rows, view)
        if not (self._inside or self._stopped or self.is_outdated):
            self._replay.keep_read(name, label, value)
        return value

    def stop(self) -> None:
        """From now on a read gives the final weights."""
        self._stopped = True
        self._replay.stop()

    def _call(self, name: str, arguments: dict[str, object], needs_all: bool = False) -> Call:
        shown = {key: str(value) for key, value in arguments.items()}
        return Call(number=self._replay.number, name=name, arguments=shown, needs_all=needs_all)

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
            self._replay.seen.keep(self._replay.place)
        self._current = call
        self._group.begin(call)
        first_step, self._inside, done, problem = self.step, True, False, ""
        try:
            yield
            done = True
        except ProgramError as error:
            problem = error.as_text()
            raise
        finally:
            self._inside = False
            if self._group.is_async:  # Its step says nothing of whether this call has had effect.
                if done or call.needs_all:
                    self._replay.move_on(is_turn=call.name == "step")
            elif done or resumed or self.step != first_step:
                self._replay.move_on()
            if problem:  # If the call has used its number, this is kept with the next.
                self._replay.seen.caught(problem)
