"""An exported hash table that stays in its files, so that it may be larger than memory."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import ProgramError
from headrace.core.graph.values import HASHED
from headrace.core.primitives.indices import Index
from headrace.core.tables import kernels
from headrace.core.tables.slots import hashes_of
from headrace.core.tables.stored import Local, View


class Mapped(Local):
    """Its parts are (keys, rows) by rising hash, and each serves as a bucket."""

    def __init__(
        self, name: str, width: int, dtype: np.dtype[Any], parts: Sequence[tuple[Index, HostArray]]
    ) -> None:
        super().__init__(name, (HASHED, width), dtype)
        self._parts = parts
        self._bounds = hashes_of(np.array([keys[0] for keys, _ in parts[1:]], np.int64))

    def look(self, wanted: Index, view: View = View.ROWS) -> HostArray:
        if view is View.SIZES:
            return np.array([len(keys) for keys, _ in self._parts])
        if view is View.KEYS:
            return np.concatenate([self._parts[k][0] for k in wanted])
        hashes, width = hashes_of(wanted), self.dims[1]
        order = np.argsort(hashes)
        hashes, slots = hashes[order], np.empty_like(wanted)
        found = np.zeros(len(wanted) * width, self.dtype)  # An empty table has no part to do it.
        ends = [*np.searchsorted(hashes, self._bounds), len(wanted)]
        for (keys, rows), start, end in zip(self._parts, [0, *ends], ends, strict=False):
            if start < end:
                kernels.search(hashes[start:end], keys, slots[start:end])
                kernels.take(rows, width, slots[start:end], found[start * width :])
        result = np.empty((len(wanted), width), self.dtype)
        result[order] = found.reshape(-1, width)
        return result.ravel()

    def _refuse_change(self, *args: Any, **options: Any) -> NoReturn:
        raise ProgramError(f"{self.name!r} is read from its export's files, and cannot be changed")

    assign = clear = _refuse_change
