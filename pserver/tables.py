"""A server's buckets of a hash table, and the checks on what trainers ask of them."""

from dataclasses import dataclass

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.primitives.indices import Index, checked, distinct
from headrace.core.tables.slots import buckets_of
from headrace.core.tables.stored import Column
from headrace.proto.frames import ProtocolError
from headrace.proto.service_pb2 import Pull

MOST_BYTES = 2 << 30  # Of rows of hash tables, in one message.


@dataclass(frozen=True)
class HeldTable:
    column: Column
    buckets: range
    is_trained: bool

    def read(self, wanted: Index | None, view: int) -> HostArray:
        column, table = self.column, self.column.table
        if wanted is None:
            raise ProtocolError(f"{column.name!r} is a hash table, which is never read whole")
        if view in (Pull.KEYS, Pull.SIZES):
            checked(f"{column.name!r} bucket", table.limits.buckets, None, wanted)
            return column.keys_in(wanted) if view == Pull.KEYS else column.sizes()[wanted]
        if len(wanted) * column.dims[1] * column.dtype.itemsize > MOST_BYTES:
            raise ProtocolError(f"more than {MOST_BYTES >> 30} GiB are wanted of {column.name!r}")
        return table.read(column.name, wanted, self.is_trained and view == Pull.TRAINING)

    def assign(self, keys: Index | None, values: HostArray) -> None:
        column, keys = self.column, self.own(keys)
        fits = (values.dtype, len(values)) == (column.dtype, len(keys) * column.dims[1])
        if not fits or distinct(None, keys)[0] < len(keys):
            raise ProtocolError(f"an assignment to {column.name!r} needs one row for each key")
        column.assign(keys, values)

    def own(self, keys: Index | None) -> Index:
        """A row on the wrong server would never be read, and would be lost by a restart."""
        if keys is not None and keys.dtype == np.int64:
            found = buckets_of(keys, self.column.table.limits.buckets)
            if (found % self.buckets.step == self.buckets.start).all():
                return keys
        raise ProtocolError(f"the keys sent for {self.column.name!r} are not this server's")
