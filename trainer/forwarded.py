"""A scope's stand-in for a tensor that is kept elsewhere."""

from collections.abc import Callable

from headrace.core.backends.base import HostArray
from headrace.core.ir.variable import Variable
from headrace.core.scope import Stored


class Forwarded(Stored):
    """`read(name)` and `write(name, values)` do the work. A last argument is a range of rows."""

    def __init__(
        self,
        variable: Variable,
        read: Callable[..., HostArray],
        write: Callable[..., None],
    ) -> None:
        super().__init__(variable.name, variable.shape or (), variable.dtype)
        self._read, self._write = read, write

    def read(self) -> HostArray:
        return self._read(self.name)

    def write(self, values: HostArray) -> None:
        self._write(self.name, values)

    def read_rows(self, rows: range) -> HostArray:
        return self._read(self.name, rows)

    def write_rows(self, rows: range, values: HostArray) -> None:
        self._write(self.name, values, rows)
