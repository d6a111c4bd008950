"""The table itself. Local mode holds all of one, and each server the ids of some buckets."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.primitives.indices import Index
from headrace.core.tables import kernels
from headrace.core.tables.limits import Limits
from headrace.core.tables.slots import Slots

STEPS = "@steps"  # The column that counts the steps of an id which has no row yet.


@dataclass(frozen=True)
class Fill:
    """What a column of a new row starts as; see `kernels.first_rows`."""

    kind: int = kernels.CONSTANT
    shift: float = 0.0
    scale: float = 0.0
    seed: int = 0


class HashTable:
    """Its columns are the weights and each tensor of their optimizer's state. Arrays are flat.

    Reading changes nothing. Rows are made and evicted by `apply`, which is one step of its clock.
    Threads take turns at its methods, since a change may move all of its memory.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self.clock = limits, 1
        self.edits = 0  # Counts the changes that were no steps.
        self.rows, self.pending = self._no_slots()
        self._fills: dict[str, Fill] = {}
        self._turn = threading.Lock()

    @property
    def name(self) -> str:
        """That of its weights."""
        return next(iter(self._fills))

    def counts(self) -> dict[str, int]:
        """It waits for nobody, so they may be of different steps."""
        rows, pending = self.rows, self.pending
        return {
            "rows": rows.count,
            "bytes": rows.bytes + pending.bytes,
            "evicted": int(rows.evicted.sum()),
            "pending": pending.count,
            "forgotten": int(pending.evicted.sum()),
        }

    def squares(self) -> float:
        """The sum of those of the weights. Steps may come between its runs of rows."""
        total, held = 0.0, self.rows
        runs = held.runs()
        while True:
            with self._turn:
                if (slots := next(runs, None)) is None:
                    return total
                values = held.take(self.name, slots)
            total += np.einsum("i,i", values, values, dtype=np.float64)

    def add_column(self, name: str, dtype: str, width: int, fill: Fill) -> None:
        self._fills[name] = fill
        self.rows.add_column(name, dtype, width)
        for slots in self.rows.runs():
            self._start(name, self.rows.keys.flat[slots], slots)

    def read(self, name: str, keys: Index, training: bool = False) -> HostArray:
        """A key with no row reads as zeros, unless it is for a step that will give it one."""
        with self._turn:
            slots = self.rows.find(keys)
            values = self.rows.take(name, slots)
            if training and len(absent := np.flatnonzero(slots < 0)):
                if self.limits.admit_after > 1:
                    absent = absent[self._steps(keys[absent])[1] >= self.limits.admit_after]
                self._fill(name, keys, absent, values)
        return values

    def apply(self, keys: Index, columns: Mapping[str, HostArray]) -> None:
        """Take a step's new values for its distinct keys. Those of keys that stay out are lost."""
        with self._turn:
            slots = self.rows.find(keys)
            absent = np.flatnonzero(slots < 0)
            self.rows.reserve(len(absent))
            if self.limits.admit_after > 1:
                absent = absent[self._admit(keys[absent])]
            self._write(keys, slots, absent, columns)
            self.clock += 1
            self.rows.use(slots[slots >= 0], self.clock)

    def assign(
        self, keys: Index, columns: Mapping[str, HostArray], used: HostArray | None = None
    ) -> None:
        """Give distinct keys these values, and rows if need be. The next step enforces the cap."""
        with self._turn:
            self.edits += 1
            slots = self.rows.find(keys)
            self._write(keys, slots, np.flatnonzero(slots < 0), columns)
            self.rows.stamp(slots, self.clock if used is None else used)
            if self.pending.count:
                waiting = self.pending.find(keys)
                self.pending.remove(waiting[waiting >= 0])

    def assign_pending(self, keys: Index, steps: HostArray, used: HostArray) -> None:
        """Go on counting the steps of distinct keys that have no rows."""
        with self._turn:
            self.edits += 1
            slots = self.pending.find(keys)
            slots[slots < 0] = self.pending.add(keys[slots < 0])
            self.pending.put(STEPS, slots, steps)
            self.pending.stamp(slots, used)

    def clear(self) -> None:
        with self._turn:
            self.edits += 1
            rows, pending = self._no_slots()
            for name, column in self.rows.columns.items():
                rows.add_column(name, column.dtype.name, column.width)
            self.rows, self.pending = rows, pending

    def keys_in(self, buckets: Index) -> Index:
        with self._turn:
            return self.rows.keys.flat[self.rows.in_buckets(buckets)]

    def flagged(self, name: str) -> Index:
        """The keys, in rising order, at which a column of one flag is true."""
        with self._turn:
            slots = np.flatnonzero(self.rows.columns[name].flat[: self.rows.end])
            return np.sort(self.rows.keys.flat[slots[self.rows.used.flat[slots] > 0]])

    def _no_slots(self) -> tuple[Slots, Slots]:
        limits = self.limits
        pending = Slots(limits.buckets, limits.pending_cap, limits.evict_after)
        pending.add_column(STEPS, "int64", 1)
        return Slots(limits.buckets, limits.max_rows, limits.evict_after), pending

    def _steps(self, keys: Index) -> tuple[Index, HostArray]:
        """Each key's slot among the pending, and its count of steps if this one uses it."""
        slots = self.pending.find(keys)
        return slots, self.pending.take(STEPS, slots) + 1

    def _admit(self, keys: Index) -> HostArray:
        """Count this step for keys that have no row. Returns which of them now get one."""
        slots, steps = self._steps(keys)
        admitted = steps >= self.limits.admit_after
        new = slots < 0
        slots[new] = self.pending.add(keys[new])
        self.pending.put(STEPS, slots, steps)
        self.pending.remove(slots[admitted])
        self.pending.use(slots[~admitted], self.clock + 1)
        return admitted

    def _write(
        self, keys: Index, slots: Index, new: Index, columns: Mapping[str, HostArray]
    ) -> None:
        """The keys at the places `new` get slots first."""
        if len(new):
            slots[new] = self.rows.add(keys[new])
            for name in self._fills.keys() - columns.keys():
                self._start(name, keys[new], slots[new])
        for name, values in columns.items():
            self.rows.put(name, slots, values)

    def _start(self, name: str, keys: Index, slots: Index) -> None:
        column = self.rows.columns[name]
        values = np.zeros(len(keys) * column.width, column.dtype)
        self._fill(name, keys, np.arange(len(keys)), values)
        self.rows.put(name, slots, values)

    def _fill(self, name: str, keys: Index, places: Index, zeros: HostArray) -> None:
        fill, width = self._fills[name], self.rows.columns[name].width
        if fill.shift or fill.scale:
            numbers = fill.kind, fill.seed, float(fill.shift), float(fill.scale)
            kernels.first_rows(keys, places, *numbers, width, zeros)
