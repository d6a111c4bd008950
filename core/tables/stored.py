"""A hash table as a scope holds it."""

from abc import abstractmethod
from typing import Any, NoReturn

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import ProgramError
from headrace.core.graph.values import HASHED
from headrace.core.primitives.indices import Index
from headrace.core.scope import Stored
from headrace.core.tables.table import HashTable


class Keyed(Stored):
    """Rows by key, wherever they are kept. Values are flat."""

    @abstractmethod
    def lookup(self, keys: Index) -> HostArray:
        """Zeros for a key that has no row."""

    @abstractmethod
    def assign(self, keys: Index, values: HostArray) -> None:
        """The keys are distinct."""

    @abstractmethod
    def sizes(self) -> Index:
        """The number of rows in each bucket."""

    @abstractmethod
    def keys_in(self, buckets: Index) -> Index:
        """In rising order."""

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise ProgramError(
            f"{self.name!r} is a hash table, which is read and assigned by id and never whole; "
            "use parameters[name][ids]"
        )

    read = write = read_rows = write_rows = _refuse


class Column(Keyed):
    """The weights of a table in this process, or one tensor of their optimizer's state."""

    table: HashTable  # The startup program sets it.

    def __init__(self, name: str, width: int, dtype: np.dtype[Any]) -> None:
        super().__init__(name, (HASHED, width), dtype)

    @property
    def array(self) -> "Column":
        """What compiled programs are given in place of a tensor's memory."""
        return self

    def lookup(self, keys: Index) -> HostArray:
        return self.table.read(self.name, keys)

    def assign(self, keys: Index, values: HostArray) -> None:
        self.table.assign(keys, {self.name: values})

    def sizes(self) -> Index:
        return self.table.rows.sizes.copy()

    def keys_in(self, buckets: Index) -> Index:
        return self.table.keys_in(buckets)
