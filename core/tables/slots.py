"""A set of keys, each with a slot in some arrays, that forgets those used longest ago."""

from collections.abc import Iterator

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.primitives.indices import Index
from headrace.core.tables import kernels
from headrace.core.tables.memory import Growing

MOST_SLOTS = (1 << 31) - 1024  # Slots are kept as int32.
MOST_OVERHEAD = 34  # Bytes for a slot: 8 of key, 4 of time, 8 of links and up to 14 of index.
_MOST_LOAD = 0.6  # Of the index.
_AT_ONCE = 1 << 16  # Work on all slots goes in runs of this many, to need no memory of its own.
NOTHING = np.empty(0, np.int64)


def hashes_of(keys: Index) -> HostArray:
    """Buckets are ranges of these."""
    found = np.empty(len(keys), np.uint64)
    kernels.hash_keys(keys, found)
    return found


def buckets_of(keys: Index, buckets: int) -> Index:
    found = np.empty_like(keys)
    kernels.hash_to_buckets(keys, buckets, found)
    return found


def are_in(keys: Index, chosen: range, buckets: int) -> HostArray:
    """Whether each key is in a server's buckets, which are every so many."""
    inside: HostArray = buckets_of(keys, buckets) % chosen.step == chosen.start
    return inside


class Slots:
    """Which slot a key gets depends on its past, so no result may depend on that.

    Keys leave each bucket in the order of (last use, key).
    """

    def __init__(self, buckets: int, cap: int | None, most_idle: int | None) -> None:
        self.count = 0
        self.end = 0  # No slot from here on has ever been used.
        self.sizes = np.zeros(buckets, np.int64)
        self.evicted = np.zeros(buckets, np.int64)
        self.keys = Growing("int64")
        self.used = Growing("uint32")  # When each was last used, from 1 up; 0 for a free slot.
        self.columns: dict[str, Growing] = {}
        self._free = Growing("int32")  # The first `end - count` are the free slots.
        self._index, self._mask = Growing("int32", rows=1024), 1023
        self._shares = ((cap or 1 << 62) + np.arange(buckets)) // buckets
        self._most_idle = most_idle
        self._links = Growing("int32", 2, buckets) if cap or most_idle else None
        self._in_order = False

    @property
    def row_bytes(self) -> int:
        return sum(array.row_bytes for array in (self.keys, self.used, *self.columns.values()))

    @property
    def bytes(self) -> int:
        per_slot = self.row_bytes + (self._links.row_bytes if self._links else 0)
        return self.end * per_slot + 4 * (self._mask + 1 + self.end - self.count)

    def add_column(self, name: str, dtype: str, width: int) -> None:
        self.columns[name] = Growing(dtype, width, self.end)

    def find(self, keys: Index) -> Index:
        slots = np.empty_like(keys)
        kernels.find(keys, self._index.flat, self._mask, self.keys.flat, slots)
        return slots

    def take(self, name: str, slots: Index) -> HostArray:
        """Flat. Where a slot is -1 it is zeros."""
        column = self.columns[name]
        values = np.empty(len(slots) * column.width, column.dtype)
        kernels.take(column.flat, column.width, slots, values)
        return values

    def put(self, name: str, slots: Index, values: HostArray) -> None:
        column = self.columns[name]
        kernels.put(column.flat, column.width, slots, values)

    def reserve(self, more: int) -> None:
        """Make room for so many new keys. If there is no memory for that, nothing has changed."""
        needed = self.count + more
        if needed > MOST_SLOTS:
            raise MemoryError(f"one process holds at most {MOST_SLOTS:,} rows of a hash table")
        for array in (self.keys, self.used, self._free, *self.columns.values()):
            array.reserve(needed)
        if self._links:
            self._links.reserve(len(self.sizes) + needed)
        if needed > _MOST_LOAD * (self._mask + 1):
            size = 1 << int(needed / _MOST_LOAD).bit_length()
            # The old index is gone before any page of the new one is written.
            self._index, self._mask = Growing("int32", rows=size), size - 1
            for slots in self.runs():
                kernels.enter(slots, self._index.flat, self._mask, self.keys.flat)

    def add(self, keys: Index) -> Index:
        """Slots for keys that are distinct and new. The caller fills and stamps them."""
        self.reserve(len(keys))
        free = self.end - self.count
        reused = min(free, len(keys))
        fresh = np.arange(self.end, self.end + len(keys) - reused)
        slots = np.concatenate([self._free.flat[free - reused : free], fresh])
        self.count, self.end = self.count + len(keys), self.end + len(fresh)
        self.keys.flat[slots] = keys
        kernels.enter(slots, self._index.flat, self._mask, self.keys.flat)
        self.sizes += self._tally(slots)
        if self._links:
            self._links.flat[2 * (slots + len(self.sizes))] = -1
        return slots

    def remove(self, slots: Index) -> None:
        kernels.strike(slots, self._index.flat, self._mask, self.keys.flat)
        if self._links and self._in_order:
            kernels.relink(slots + len(self.sizes), NOTHING, self._links.flat)
        self._free.flat[self.end - self.count :][: len(slots)] = slots
        self.used.flat[slots] = 0
        self.count -= len(slots)
        self.sizes -= self._tally(slots)

    def stamp(self, slots: Index, times: HostArray | int) -> None:
        """Say when slots were last used, at any times and in any order."""
        self.used.flat[slots] = times
        self._in_order = False

    def use(self, slots: Index, now: int) -> None:
        """Stamp all that is used at a time later than any before, and evict what is then due."""
        self.used.flat[slots] = now
        if self._links is None:
            return
        if self._in_order:
            self._append(self._links, slots[np.argsort(self.keys.flat[slots])])
        else:
            self._sort(self._links)
        stale = now - self._most_idle if self._most_idle else 0
        doomed = np.empty(_AT_ONCE, np.int64)
        while count := kernels.find_doomed(
            self._links.flat, self.sizes - self._shares, self.used.flat, stale, doomed
        ):
            self.evicted += self._tally(doomed[:count])
            self.remove(doomed[:count])

    def runs(self) -> Iterator[Index]:
        """All slots that are in use."""
        for first in range(0, self.end, _AT_ONCE):
            yield first + np.flatnonzero(self.used.flat[first : self.end][:_AT_ONCE])

    def in_buckets(self, buckets: Index) -> Index:
        chosen = np.zeros(len(self.sizes), bool)
        chosen[buckets] = True
        slots = np.empty(self.sizes[chosen].sum() + 1, np.int64)
        return slots[: kernels.select(self.keys.flat, self.used.flat, chosen, self.end, slots)]

    def _sort(self, links: Growing) -> None:
        """A sixteenth at a time, since a sort needs more memory than its keys."""
        buckets = np.arange(len(self.sizes))
        links.flat[: 2 * len(buckets)] = buckets.repeat(2)
        for group in np.array_split(buckets, 16 if self.count > _AT_ONCE else 1):
            slots = self.in_buckets(group)
            links.flat[2 * (slots + len(buckets))] = -1
            self._append(links, slots[np.lexsort([self.keys.flat[slots], self.used.flat[slots]])])
        self._in_order = True

    def _append(self, links: Growing, slots: Index) -> None:
        kernels.relink(slots + len(self.sizes), self._buckets(slots), links.flat)

    def _buckets(self, slots: Index) -> Index:
        return buckets_of(self.keys.flat[slots], len(self.sizes))

    def _tally(self, slots: Index) -> Index:
        return np.bincount(self._buckets(slots), minlength=len(self.sizes))
