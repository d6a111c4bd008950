"""A scope's stand-in for a tensor that is kept elsewhere."""

from collections.abc import Callable

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.ir.variable import Variable
from headrace.core.primitives.indices import Index
from headrace.core.scope import Stored
from headrace.core.tables.stored import Keyed, View

Read = Callable[..., HostArray]
Write = Callable[..., None]


def forwarded(variable: Variable, read: Read, write: Write) -> Stored:
    """`read` and `write` do the work. They take what a `Group`'s `read` and `assign` do."""
    return (_Table if variable.is_hashed else _Matrix)(variable, read, write)


class _Forwarded(Stored):
    def __init__(self, variable: Variable, read: Read, write: Write) -> None:
        super().__init__(variable.name, variable.shape or (), variable.dtype)
        self._read, self._write = read, write


class _Table(_Forwarded, Keyed):
    def look(self, wanted: Index, view: View = View.ROWS) -> HostArray:
        return self._read(self.name, wanted, view)

    def assign(self, keys: Index, values: HostArray) -> None:
        self._write(self.name, values, keys)

    def clear(self) -> None:
        self._write(self.name, np.empty(0, self.dtype))


class _Matrix(_Forwarded):
    def read(self) -> HostArray:
        return self._read(self.name)

    def write(self, values: HostArray) -> None:
        self._write(self.name, values)

    def read_rows(self, rows: range) -> HostArray:
        return self._read(self.name, rows)

    def write_rows(self, rows: range, values: HostArray) -> None:
        self._write(self.name, values, rows)
