"""Host work on sequence offsets: ranking by length, and laying items out step by step."""

import itertools
from typing import Any, TypeVar

import numpy as np

from headrace.core.errors import RuleError
from headrace.core.primitives.arrays import Held, entries_of
from headrace.core.primitives.indices import Index, inverted, lengths, offsets_of, segment_numbers

T = TypeVar("T")


def first_rows(offsets: Index) -> Index:
    return np.where(lengths(offsets) > 0, offsets[:-1], -1)


def last_rows(offsets: Index) -> Index:
    return np.where(lengths(offsets) > 0, offsets[1:] - 1, -1)


def rank(offsets: Index) -> tuple[int, Index, Index, Index, Index]:
    """The number of steps, then the fields of a `RankTable`. Equal lengths keep their order."""
    sizes = lengths(offsets)
    order = np.argsort(-sizes, kind="stable")
    running = len(sizes) - np.cumsum(np.bincount(sizes))[:-1]
    starts, sequence = offsets_of(running), segment_numbers(offsets)
    step = np.arange(len(sequence)) - offsets[sequence]
    unpacking = starts[step] + inverted(order, len(order))[sequence]
    return len(running), order, starts, inverted(unpacking, len(unpacking)), unpacking


def still_running(starts: Index, step: int, available: int) -> tuple[int, Index]:
    if step < 0:
        raise RuleError(f"step {step} is negative")
    count = int(starts[step + 1] - starts[step]) if step < len(starts) - 1 else 0
    if count > available:
        raise RuleError(f"step {step} has {count} sequences, but the memory has only {available}")
    return count, np.arange(count)


def first(index: Index, count: int) -> Index:
    return index[:count]


def if_same_lengths(offsets: Index, expected: Index, result: T) -> T:
    if not np.array_equal(offsets, expected):
        found, needed = (np.array2string(lengths(x), threshold=16) for x in (offsets, expected))
        raise RuleError(f"its inputs must have equal sequence lengths, not {needed} and {found}")
    return result


def if_one_each(count: int, order: Index) -> Index:
    if count != len(order):
        raise RuleError(f"an input has {count} rows or sequences for a batch of {len(order)}")
    return order


def step_layouts(starts: Index, levels: int, *rest: Any) -> tuple[list[tuple[Any, ...]], Index]:
    """Each step's `extras`, and its offset in rows. `rest` is the packed LoD and a row's shape."""
    edges, lods = starts, []
    for offsets in rest[:levels]:
        lods.append([offsets[a : b + 1] - offsets[a] for a, b in itertools.pairwise(edges)])
        edges = offsets[edges]
    layouts = [
        (rows, *rest[levels:], *(len(offsets) - 1 for offsets in lod), *lod)
        for rows, *lod in zip(lengths(edges).tolist(), *lods, strict=True)
    ]
    return layouts, edges


def joined_layout(dims: int, levels: int, array: Held, starts: Index) -> Any:
    """For an array's entries end to end: the inner levels' sizes, the LoD, and each one's rows."""
    entries, layouts = entries_of(array), []
    for step, expected in enumerate(lengths(starts).tolist()):
        if step not in entries:
            raise RuleError(
                f"the sequences have {len(starts) - 1} steps, but entry {step} is missing"
            )
        layouts.append(entries[step].extras)
        if (found := layouts[-1][dims if levels else 0]) != expected:
            raise RuleError(f"step {step} has {expected} sequences, but its entry has {found}")
    nothing = np.empty(0, np.int64)
    lod = [
        offsets_of(np.concatenate([nothing, *(lengths(x[dims + levels + level]) for x in layouts)]))
        for level in range(levels)
    ]
    bounds = offsets_of(np.array([layout[0] for layout in layouts], np.int64))
    return (*(int(offsets[-1]) for offsets in lod), *lod, bounds) if levels else bounds
