"""Which server holds which of the rows that a trainer wants or sends."""

from typing import cast

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.primitives.indices import Index, composed, grouped, inverted
from headrace.core.primitives.pooling import MOST_BYTES, Pooling
from headrace.core.tables.slots import buckets_of
from headrace.core.transpiler.plan import Placement

# For one server: its rows by its own numbers or by key (None for all), and their places in all.
Part = tuple[Index | None, Index | slice]


def split(placement: Placement, rows: Index | None) -> dict[int, Part]:
    """Rows that come server by server have slices for places, and so need no copy."""
    if rows is None:
        return {k: (None, slice(r.start, r.stop, r.step)) for k, r in placement.rows.items()}
    owners, local = _locate(placement, rows)
    bounds, order = grouped(owners, len(placement.rows))
    in_order = not (owners[1:] < owners[:-1]).any()
    parts: dict[int, Part] = {}
    for server, start, stop in zip(
        placement.rows, bounds.tolist(), bounds[1:].tolist(), strict=False
    ):
        places = slice(start, stop, 1) if in_order else order[start:stop]
        parts[server] = local[places], places
    return parts


def by_server(placement: Placement, rows: Index, places: Index) -> tuple[Index, Index]:
    """The same rows server by server, and `places` among them as they then are."""
    if len(placement.rows) == 1:
        return rows, places
    _, order = grouped(_locate(placement, rows)[0], len(placement.rows))
    return rows[order], composed(inverted(order, len(rows)), places)


def rows_at(placement: Placement, flat: HostArray, places: Index | slice) -> HostArray:
    matrix = flat.reshape(-1, placement.width)
    return (matrix[places] if isinstance(places, slice) else matrix.take(places, axis=0)).ravel()


def pays(placement: Placement, parts: dict[int, Part], rows: int, sums: int, picks: int) -> bool:
    """Whether a few vectors for each server and a recipe are much smaller than the rows."""
    whole, instead = rows * placement.row_bytes, len(parts) * sums * placement.row_bytes
    in_order = all(isinstance(places, slice) for _, places in parts.values())
    return in_order and 2 * (instead + 8 * picks) < whole <= MOST_BYTES


class Request:
    """Rows of one parameter, which several servers' replies fill in."""

    def __init__(self, placement: Placement, rows: Index | None, result: HostArray) -> None:
        self.placement, self.rows, self.result = placement, rows, result
        self.parts = split(placement, rows)

    def recipe(self, server: int) -> Pooling | None:
        """The sums that the server is to send in place of its rows."""
        return None

    def value(self) -> HostArray:
        return self.result

    def window(self, server: int) -> HostArray | None:
        """The stretch of the result that a server's reply can be read straight into, if any."""
        places, width = self.parts[server][1], self.placement.width
        if isinstance(places, slice) and places.step == 1:
            return self.result[places.start * width : places.stop * width]
        return None

    def fill(self, server: int, reply: HostArray) -> None:
        if self.window(server) is None:
            width = self.placement.width
            self.result.reshape(-1, width)[self.parts[server][1]] = reply.reshape(-1, width)


class PooledRequest(Request):
    """Sums of rows. Where it pays, each server sends its part of them."""

    def __init__(self, placement: Placement, rows: Index, pooling: Pooling) -> None:
        super().__init__(placement, rows, np.empty(0))
        self._pooling = pooling
        self._remote = pays(placement, self.parts, len(rows), pooling.sums, len(pooling.picks))
        make, height = (np.zeros, pooling.sums) if self._remote else (np.empty, len(rows))
        self.result = make(height * placement.width, placement.dtype)

    def recipe(self, server: int) -> Pooling | None:
        places = self.parts[server][1]
        return self._pooling.only_rows(cast(slice, places)) if self._remote else None

    def window(self, server: int) -> HostArray | None:
        return None if self._remote else super().window(server)

    def fill(self, server: int, reply: HostArray) -> None:
        if self._remote:
            self.result += reply
        else:
            super().fill(server, reply)

    def value(self) -> HostArray:
        return self.result if self._remote else self._pooling.of(self.result, self.placement.width)


def _locate(placement: Placement, rows: Index) -> tuple[Index, Index]:
    """For each row, which of the placement's servers has it, and what that server calls it."""
    held = list(placement.rows.values())
    if placement.buckets:
        return buckets_of(rows, placement.buckets) % held[0].step, rows
    if (step := held[0].step) > 1:
        local = rows // step
        return rows - local * step, local
    starts = np.array([stretch.start for stretch in held])
    owners = np.searchsorted(starts, rows, "right") - 1
    return owners, rows - starts[owners]
