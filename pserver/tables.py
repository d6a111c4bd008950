"""A server's buckets of a hash table, and the checks on what trainers ask of them."""

from dataclasses import dataclass

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.primitives.indices import Index, checked, distinct
from headrace.core.tables.slots import are_in
from headrace.core.tables.stored import Column, View
from headrace.proto.frames import ProtocolError

MOST_BYTES = 2 << 30  # Of rows of hash tables, in one message.


@dataclass(frozen=True)
class HeldTable:
    column: Column
    buckets: range
    is_trained: bool

    def read(self, wanted: Index | None, asked: int) -> HostArray:
        if asked not in list(View):
            raise ProtocolError(f"a hash table has no view {asked}")
        column, view = self.column, View(asked)
        if wanted is None:
            raise ProtocolError(f"{column.name!r} is a hash table, which is never read whole")
        if view is View.KEYS:
            checked(f"{column.name!r} bucket", column.table.limits.buckets, None, wanted)
        if len(wanted) * column.dims[1] * column.dtype.itemsize > MOST_BYTES:
            raise ProtocolError(f"more than {MOST_BYTES >> 30} GiB are wanted of {column.name!r}")
        frozen = view is View.TRAINING and not self.is_trained
        return column.look(wanted, View.ROWS if frozen else view)

    def assign(self, keys: Index | None, values: HostArray) -> None:
        """With no keys and no values, it empties the table."""
        if keys is None and not len(values):
            self.column.clear()
            return
        column, keys = self.column, self.own(keys)
        fits = (values.dtype, len(values)) == (column.dtype, len(keys) * column.dims[1])
        if not fits or distinct(None, keys)[0] < len(keys):
            raise ProtocolError(f"an assignment to {column.name!r} needs one row for each key")
        column.assign(keys, values)

    def own(self, keys: Index | None) -> Index:
        """A row on the wrong server would never be read, and would be lost by a restart."""
        buckets = self.column.table.limits.buckets
        if (
            keys is not None
            and keys.dtype == np.int64
            and are_in(keys, self.buckets, buckets).all()
        ):
            return keys
        raise ProtocolError(f"the keys sent for {self.column.name!r} are not this server's")
