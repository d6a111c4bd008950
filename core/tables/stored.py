"""A hash table as a scope holds it."""

from abc import abstractmethod
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import ProgramError
from headrace.core.graph.values import HASHED
from headrace.core.primitives.indices import Index
from headrace.core.scope import Stored
from headrace.core.tables.slots import NOTHING, hashes_of
from headrace.core.tables.table import Fill, HashTable

RowChoice = range | Index | None  # A run of a matrix's rows, a hash table's keys, or all.
_KEYS_AT_ONCE = 1 << 21  # Each request for keys is a pass over the whole table.


class View(IntEnum):
    """What is wanted of a table. The protocol's `Pull.View` has the same members."""

    ROWS = 0  # The rows of some keys, or zeros.
    TRAINING = 1  # The same for a step, which sees the first value of each row that it will make.
    KEYS = 2  # The keys in some buckets, in any order.
    SIZES = 3  # The number of rows in every bucket.


class Keyed(Stored):
    """Rows by key, wherever they are kept. Values are flat."""

    @abstractmethod
    def look(self, wanted: Index, view: View = View.ROWS) -> HostArray: ...

    @abstractmethod
    def assign(self, keys: Index, values: HostArray) -> None:
        """The keys are distinct."""

    @abstractmethod
    def clear(self) -> None:
        """Drop every row of the table, with its optimizer's state."""

    def count(self) -> int:
        return int(self.look(NOTHING, View.SIZES).sum())

    def runs(self, most: int) -> Iterator[Index]:
        """All keys, by rising hash. The runs depend on the keys and the limits alone."""
        sizes = self.look(NOTHING, View.SIZES)
        groups = np.cumsum(sizes) // _KEYS_AT_ONCE
        for group in np.unique(groups[sizes > 0]):
            keys = self.look(np.flatnonzero(groups == group), View.KEYS)
            keys = keys[np.argsort(hashes_of(keys))]
            yield from (keys[top : top + most] for top in range(0, len(keys), most))

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise ProgramError(
            f"{self.name!r} is a hash table, which is read and assigned by id and never whole; "
            "use parameters[name][ids]"
        )

    read = write = read_rows = write_rows = set = _refuse


class Local(Keyed):
    """One that compiled programs can use."""

    @property
    def array(self) -> "Local":
        """What they are given in place of a tensor's memory."""
        return self


class Column(Local):
    """The weights of a table in this process, or one tensor of their optimizer's state."""

    def __init__(self, name: str, width: int, dtype: np.dtype[Any]) -> None:
        super().__init__(name, (HASHED, width), dtype)

    def join(self, table: HashTable, fill: Fill) -> None:
        """The startup program does this."""
        self.table = table
        table.add_column(self.name, self.dtype.name, self.dims[1], fill)

    def look(self, wanted: Index, view: View = View.ROWS) -> HostArray:
        if view is View.SIZES:
            return self.table.rows.sizes.copy()
        if view is View.KEYS:
            return self.table.keys_in(wanted)
        return self.table.read(self.name, wanted, view is View.TRAINING)

    def assign(self, keys: Index, values: HostArray) -> None:
        self.table.assign(keys, {self.name: values})

    def clear(self) -> None:
        self.table.clear()
