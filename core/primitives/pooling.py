"""Sums of rows as a recipe, so that either end of a connection can work them out."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from headrace.core.backends import CPUPlace, backend_for
from headrace.core.backends.base import HostArray
from headrace.core.backends.host import host_kernel
from headrace.core.errors import RuleError
from headrace.core.kernels.dialect import Array
from headrace.core.primitives.indices import Index, lengths
from headrace.core.primitives.rows import sum_segments

MOST_BYTES = 256 << 20  # Of the sums that a server works out from one recipe.


class Pooling(NamedTuple):
    """Sum k is of the rows `picks[bounds[k]:bounds[k + 1]]`, among which -1 is no row."""

    bounds: Index
    picks: Index

    @property
    def sums(self) -> int:
        return len(self.bounds) - 1

    def of(self, flat: HostArray, width: int) -> HostArray:
        out = np.empty(self.sums * width, flat.dtype)
        _kernel(flat.dtype.name)(self.sums, flat, self.bounds, self.picks, 1, width, out)
        return out

    def only_sums(self, wanted: slice) -> "Pooling":
        bounds = self.bounds[wanted.start : wanted.stop + 1]
        return Pooling(bounds - bounds[0], self.picks[bounds[0] : bounds[-1]])

    def only_rows(self, held: slice) -> "Pooling":
        """The part of each sum that comes from these rows, which it counts from 0."""
        bounds, picks = np.zeros_like(self.bounds), np.empty(len(self.picks) + 1, np.int64)
        _keep(self.bounds, self.picks, self.sums, held.start, held.stop, bounds, picks)
        return Pooling(bounds, picks[: bounds[-1]])

    def check(self, rows: int, row_bytes: int) -> None:
        """For one that has come over the wire. Kernels check no bounds."""
        bounds, picks = self
        if not (bounds.dtype == picks.dtype == np.int64 and len(bounds)):
            raise RuleError("sums of rows need int64 bounds and picks")
        if bounds.min() < 0 or bounds.max() > len(picks) or (lengths(bounds) < 0).any():
            raise RuleError("the bounds of the sums fall, or lie outside their picks")
        if len(picks) and not -1 <= picks.min() <= picks.max() < rows:
            raise RuleError(f"a sum picks a row that is not among its {rows}")
        if self.sums * row_bytes > MOST_BYTES:
            raise RuleError(f"the sums would take more than {MOST_BYTES >> 20} MiB")


@cache
def _kernel(dtype: str) -> Any:
    signature = f"{dtype}[]", "int64[]", "int64[]", "int64", "int64", f"{dtype}[]"
    return backend_for(CPUPlace()).kernel(sum_segments, signature)


@host_kernel
def _keep(
    bounds: Array, picks: Array, sums: int, start: int, stop: int, ends: Array, kept: Array
) -> None:
    count = 0
    for segment in range(sums):
        for k in range(bounds[segment], bounds[segment + 1]):
            kept[count] = picks[k] - start
            count += (start <= picks[k]) & (picks[k] < stop)
        ends[segment + 1] = count
