"""Work on ids and row numbers. It is done on the host, where they arrive and sizes are needed.

In an index, -1 means "no row".
"""

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.core.backends import CPUPlace, backend_for
from headrace.core.errors import RuleError
from headrace.core.kernels.dialect import Array, Kernel, int64, kernel, uint64

Index: TypeAlias = NDArray[np.int64]


def checked(what: str, limit: int, skip: int | None, ids: Index) -> Index:
    """`ids`, with `skip` turned into -1. Kernels check no bounds, so every id passes here."""
    if skip is not None and (skipped := ids == skip).any():
        checked(what, limit, None, ids[~skipped])
        return np.where(skipped, -1, ids)
    if len(ids) and int(ids.view(np.uint64).max()) >= limit:  # Negative ids become huge.
        bad = ids[(ids < 0) | (ids >= limit)]
        others = f", as are {len(bad) - 1} more" if len(bad) > 1 else ""
        raise RuleError(f"{what} {bad[0]} is outside the range 0 to {limit - 1}{others}")
    return ids


def distinct(skip: int | None, ids: Index) -> tuple[int, Index, Index]:
    """(count, the distinct ids in order of first appearance, each id's place among them).

    `skip` is left out, and its place is -1.
    """
    bits = (2 * len(ids)).bit_length()
    slots = np.full(1 << bits, -1, np.int32)
    found, places = np.empty(len(ids) + 1, np.int64), np.empty_like(ids)
    signature = "int64[] int64 int64 int64 int32[] int64 int64[] int64[]"
    skipped = int(skip is not None), skip or 0
    _compiled(_hash_ids, signature)(1, ids, len(ids), *skipped, slots, bits, found, places)
    count = int(found[-1])
    return count, found[:count], places


@kernel
def _hash_ids(
    i: int,
    lane: int,
    lanes: int,
    ids: Array,
    length: int,
    skips: int,
    skip: int,
    slots: Array,
    bits: int,
    found: Array,
    places: Array,
) -> None:
    count = 0
    for k in range(length):
        place = -1
        if skips == 0 or ids[k] != skip:
            slot = int64((uint64(ids[k]) * uint64(0x9E3779B97F4A7C15)) >> uint64(64 - bits))
            while slots[slot] >= 0 and found[slots[slot]] != ids[k]:
                slot = (slot + 1) & ((1 << bits) - 1)
            if slots[slot] < 0:
                slots[slot] = count
                found[count] = ids[k]
                count += 1
            place = slots[slot]
        places[k] = place
    found[length] = count


def grouped(index: Index, rows: int) -> tuple[Index, Index]:
    """(offsets, positions): which positions of `index` point at each row, in rising order."""
    bounds, positions = np.zeros(rows + 2, np.int64), np.full(len(index), -1, np.int64)
    signature = "int64[] int64 int64 int64[] int64[]"
    _compiled(_counting_sort, signature)(1, index, len(index), rows, bounds, positions)
    return bounds[:-1], positions


@kernel
def _counting_sort(
    i: int,
    lane: int,
    lanes: int,
    index: Array,
    length: int,
    rows: int,
    bounds: Array,
    positions: Array,
) -> None:
    for k in range(length):
        if index[k] >= 0:
            bounds[index[k] + 2] += 1
    for row in range(rows):
        bounds[row + 2] += bounds[row + 1]
    for k in range(length):
        if index[k] >= 0:
            positions[bounds[index[k] + 1]] = k
            bounds[index[k] + 1] += 1


def inverted(index: Index, rows: int) -> Index:
    """For each row, its place in `index`, which lists no row twice and holds no -1."""
    places = np.full(rows, -1, np.int64)
    places[index] = np.arange(len(index))
    return places


def composed(inner: Index, outer: Index) -> Index:
    """The index that does what gathering by `inner` and then by `outer` does."""
    return np.append(inner, -1)[outer]


def joined(*indices: Index) -> Index:
    return np.concatenate(indices)


def joined_offsets(*offsets: Index) -> tuple[int, Index]:
    sizes = np.concatenate([lengths(part) for part in offsets])
    return len(sizes), offsets_of(sizes)


def segment_numbers(offsets: Index) -> Index:
    """For each row, the segment that holds it."""
    return np.repeat(np.arange(len(offsets) - 1), lengths(offsets))


def lengths(offsets: Index) -> Index:
    return offsets[1:] - offsets[:-1]


def offsets_of(lengths: Index) -> Index:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def contents(offsets: Index, segments: Index) -> tuple[int, Index, Index]:
    """(count, new offsets, rows) of the chosen segments, laid end to end."""
    starts = offsets[segments]
    sizes = offsets[segments + 1] - starts
    chosen = offsets_of(sizes)
    count = int(chosen[-1])
    return count, chosen, np.repeat(starts - chosen[:-1], sizes) + np.arange(count)


@cache
def _compiled(code: Kernel, signature: str) -> Callable[..., None]:
    return backend_for(CPUPlace()).kernel(code, tuple(signature.split()))
