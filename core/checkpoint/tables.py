"""Hash tables in a checkpoint.

A shard saves a summary, and its slots in stretches. Each slot says when it was last used, so a
stretch's patch is found without reading its rows: it is those used since, and which others remain.
Loading goes by key, so the slots mean nothing to a reader, which may hold any buckets.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.manifest import key_of
from headrace.core.checkpoint.stretches import MOST_CHANGED, Arrays, Stretch
from headrace.core.primitives.indices import Index, distinct
from headrace.core.tables.slots import Slots, are_in
from headrace.core.tables.table import STEPS, HashTable
from headrace.proto.checkpoint_pb2 import Model, Piece

_KEYS, _USED, _KEPT, _EVICTED = "@keys", "@used", "@kept", "@evicted"


class _Summary(Stretch):
    def __init__(self, piece: Piece, table: HashTable) -> None:
        piece.kind, piece.clock, piece.rows = Piece.SUMMARY, table.clock, table.rows.count
        self.piece, self._table = piece, table

    def whole(self) -> Arrays:
        counts = np.stack([self._table.rows.evicted, self._table.pending.evicted])
        return _labelled(self.piece, {_EVICTED: counts})


class _Slots(Stretch):
    def __init__(self, piece: Piece, table: HashTable, slots: Slots, span: range) -> None:
        self.piece, self._table, self._slots, self._span = piece, table, slots, span
        self.bytes = len(span) * slots.row_bytes

    def whole(self) -> Arrays:
        return _labelled(self.piece, self._copied(np.arange(self._span.start, self._span.stop)))

    def mark(self) -> tuple[int, int]:
        return self._table.clock, self._table.edits

    def patch(self, mark: tuple[int, int]) -> Arrays | None:
        if mark == self.mark():
            return {}
        used = self._slots.used.flat[self._span.start : self._span.stop].copy()
        changed = self._span.start + np.flatnonzero(used > mark[0])
        if mark[1] != self._table.edits or len(changed) > MOST_CHANGED * len(used):
            return None
        kept = np.packbits((used > 0) & (used <= mark[0]))
        return _labelled(self.piece, self._copied(changed) | {_KEPT: kept}, ".patch")

    def _copied(self, slots: Index) -> Arrays:
        held = self._slots
        columns = {
            name: held.take(name, slots).reshape(len(slots), column.width)
            for name, column in held.columns.items()
        }
        return columns | {_KEYS: held.keys.flat[slots], _USED: held.used.flat[slots]}


def table_stretches(name: str, table: HashTable, buckets: range, size: int) -> Iterator[Stretch]:
    """Each has about `size` bytes at most."""
    piece = partial(Piece, tensor=name, start=buckets[0], stop=buckets[-1] + 1, step=buckets.step)
    yield _Summary(piece(), table)
    for kind, slots in ((Piece.SLOTS, table.rows), (Piece.PENDING, table.pending)):
        height, every = max(size // slots.row_bytes, 1), range(slots.end)
        for top in every[::height]:
            yield _Slots(piece(kind=kind, first_slot=top), table, slots, every[top : top + height])


@dataclass(frozen=True)
class TableLoader:
    """Takes saved pieces into some buckets of a table. A piece that is amiss is a ValueError."""

    table: HashTable
    buckets: range
    columns: Mapping[str, Model.Tensor]  # What each column that is loaded was saved as.
    resuming: bool

    def load(self, piece: Piece, arrays: Arrays, patch: Arrays) -> None:
        """A table's summaries come before its slots."""
        if piece.kind == Piece.SUMMARY:
            self._load_summary(piece, _unlabelled(piece, arrays)[_EVICTED])
            return
        base, later = _unlabelled(piece, arrays), _unlabelled(piece, patch, ".patch")
        if later:
            kept = np.unpackbits(later[_KEPT], count=len(base[_USED]))
            base[_USED] = base[_USED] * kept
        for found in filter(None, (base, later)):
            if piece.kind == Piece.SLOTS:
                keys, used, mine = self._own(found)
                columns = {
                    name: _rows(found[saved.name], saved.dtype, saved.shape[1], mine)
                    for name, saved in self.columns.items()
                }
                self.table.assign(keys, columns, used)
            elif self.table.limits.admit_after > 1:
                keys, used, mine = self._own(found)
                self.table.assign_pending(keys, _rows(found[STEPS], "int64", 1, mine), used)

    def load_matrix(self, name: str, rows: Index, values: HostArray) -> None:
        """Rows of a table of fixed height, whose numbers become their keys."""
        mine = self._are_mine(rows)
        self.table.assign(rows[mine], {name: values[mine].ravel()})

    def _load_summary(self, piece: Piece, evicted: HostArray) -> None:
        self.table.clock = max(self.table.clock, piece.clock)
        if self.resuming:
            mine = np.array(self.buckets)
            for slots, counts in zip((self.table.rows, self.table.pending), evicted, strict=True):
                slots.evicted[mine] += counts[mine]

    def _own(self, found: Arrays) -> tuple[Index, HostArray, HostArray]:
        """The keys of these buckets, when each was last used, and which rows they are."""
        keys, used = found[_KEYS], found[_USED]
        fits = (keys.dtype.name, used.dtype.name, *keys.shape) == ("int64", "uint32", used.size)
        if not fits or used.max(initial=0) > self.table.clock:
            raise ValueError
        mine = (used > 0) & self._are_mine(keys)
        if distinct(None, keys[mine])[0] < mine.sum():
            raise ValueError
        return keys[mine], used[mine], mine

    def _are_mine(self, keys: Index) -> HostArray:
        return are_in(keys, self.buckets, self.table.limits.buckets)


def _rows(matrix: HostArray, dtype: str, width: int, chosen: HostArray) -> HostArray:
    if (matrix.dtype.name, matrix.shape) != (dtype, (len(chosen), width)):
        raise ValueError
    return (matrix if chosen.all() else matrix.compress(chosen, axis=0)).ravel()


def _labelled(piece: Piece, arrays: Arrays, suffix: str = "") -> Arrays:
    return {f"{key_of(piece)}{suffix}/{name}": array for name, array in arrays.items()}


def _unlabelled(piece: Piece, arrays: Arrays, suffix: str = "") -> Arrays:
    prefix = f"{key_of(piece)}{suffix}/"
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}
