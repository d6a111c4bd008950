"""A hash table as `Parameters` gives it."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from headrace.core.backends.base import HostArray
from headrace.core.errors import Origin, RuleError, Site
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.primitives.indices import Index, distinct
from headrace.core.tables.slots import NOTHING
from headrace.core.tables.stored import Keyed
from headrace.core.tensors import converted

_BYTES_AT_ONCE = 64 << 20


class RowsById:
    """The table itself and not a copy, since that might fit in no process.

    `table[ids]` has a row for each id, of zeros if the table has none. `table[ids] = rows` makes
    any that are missing, and `len(table)` counts them.
    """

    def __init__(self, table: Keyed) -> None:
        self._table, self.width, self.dtype = table, table.dims[1], table.dtype
        self._most = max(_BYTES_AT_ONCE // (8 + self.width * self.dtype.itemsize), 1)

    def __len__(self) -> int:
        return self._table.count()

    def __getitem__(self, ids: ArrayLike) -> HostArray:
        with on_behalf_of(self._site("read")):
            keys = _as_keys(ids)
        parts = [self._table.look(keys.ravel()[run]) for run in self._runs(keys.size)]
        rows = np.concatenate(parts).reshape(*keys.shape, self.width)
        rows.flags.writeable = False  # Changing the copy would silently change nothing.
        return rows

    def __setitem__(self, ids: ArrayLike, rows: ArrayLike) -> None:
        with on_behalf_of(self._site("set")):
            keys, values = _as_keys(ids), converted(rows, self.dtype).reshape(np.shape(rows))
            shape = (*keys.shape, self.width)
            if values.shape not in (shape, shape[-1:], ()):
                raise RuleError(f"these ids need rows of {list(shape)}, not {list(values.shape)}")
            if distinct(None, keys.ravel())[0] < keys.size:
                raise RuleError("an id is listed twice")
        matrix = np.broadcast_to(values, shape).reshape(-1, self.width)
        for run in self._runs(keys.size):
            self._table.assign(keys.ravel()[run], np.array(matrix[run]).ravel())

    def ids(self) -> Index:
        """All that have a row, in rising order."""
        return np.sort(np.concatenate([NOTHING, *self._table.runs(self._most)]))

    def batches(self) -> Iterator[tuple[Index, HostArray]]:
        """(ids, rows) in pieces of bounded size, which together are the whole table."""
        return ((keys, self[keys]) for keys in self._table.runs(self._most))

    def clear(self) -> None:
        """Drop every row, with its optimizer's state."""
        self._table.clear()

    def __iter__(self) -> NoReturn:
        """Python would otherwise count up from id 0 for ever."""
        raise TypeError(f"{self._table.name!r} is a hash table; use its ids() or batches()")

    def __array__(self, *args: Any, **options: Any) -> HostArray:
        return self._table.read()

    def __repr__(self) -> str:
        return f"<hash table {self._table.name!r} of {self.dtype}[{self.width}]>"

    def _runs(self, count: int) -> Iterator[slice]:
        return (slice(top, top + self._most) for top in range(0, max(count, 1), self._most))

    def _site(self, verb: str) -> Site:
        return Site(verb, (self._table.name,), Origin.of_caller())


def _as_keys(ids: ArrayLike) -> Index:
    if isinstance(ids, slice | tuple) or np.asarray(ids).dtype == bool:
        raise RuleError("a hash table takes an id or an array of ids, and no slice or mask")
    return converted(ids, np.dtype("int64")).reshape(np.shape(ids))
