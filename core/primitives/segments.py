"""Host work on sequence offsets: which row goes where when sequences are rearranged."""

import numpy as np

from headrace.core.errors import RuleError
from headrace.core.primitives.indices import (
    Index,
    checked,
    contents,
    lengths,
    offsets_of,
    segment_numbers,
)


def reversed_rows(offsets: Index) -> Index:
    mirrors: Index = np.repeat(offsets[:-1] + offsets[1:] - 1, lengths(offsets))
    return mirrors - np.arange(len(mirrors))


def windows(offsets: Index, start: int, size: int) -> Index:
    """For each row, the `size` rows from `start` places after it; -1 outside its sequence."""
    sequence = segment_numbers(offsets)[:, None]
    rows = np.arange(len(sequence))[:, None] + np.arange(start, start + size)
    return np.where((rows >= offsets[sequence]) & (rows < offsets[sequence + 1]), rows, -1).ravel()


def repeats(offsets: Index, count: int) -> Index:
    """Each of `count` items, as many times as its sequence is long."""
    _check_one_each(count, len(offsets) - 1, "rows or sequences to repeat")
    return segment_numbers(offsets)


def interleaved(*offsets: Index) -> tuple[int, Index, Index]:
    """(count, offsets, items) that join the k-th sequences of batches that lie end to end."""
    sizes = [lengths(part) for part in offsets]
    for part in sizes:
        _check_one_each(len(part), len(sizes[0]), "sequences in one input")
    order = np.arange(len(sizes) * len(sizes[0])).reshape(len(sizes), -1).T.ravel()
    count, _, items = contents(offsets_of(np.concatenate(sizes)), order)
    return count, np.sum(offsets, axis=0), items


def sliced(offsets: Index, starts: Index, sizes: Index) -> tuple[int, Index, Index]:
    """(count, offsets, rows) of a stretch of each sequence."""
    available = lengths(offsets)
    _check_one_each(len(starts), len(available), "offsets")
    _check_one_each(len(sizes), len(available), "lengths")
    for k in np.flatnonzero((starts < 0) | (sizes < 0) | (sizes > available - starts.clip(0))):
        raise RuleError(
            f"sequence {k} has {available[k]} rows, so not {sizes[k]} from row {starts[k]} on"
        )
    edges = np.stack([offsets[:-1] + starts, offsets[:-1] + starts + sizes], 1).ravel()
    return contents(edges, np.arange(0, len(edges), 2))


def longest(sizes: Index) -> int:
    return int(sizes.max(initial=0))


def padded(offsets: Index, width: int) -> Index:
    """The row at each of the `width` places of each sequence; -1 past its end."""
    sizes, places = lengths(offsets), np.arange(width)
    if longest(sizes) > width:
        raise RuleError(f"a sequence has {longest(sizes)} rows, more than maxlen {width}")
    return np.where(places < sizes[:, None], offsets[:-1, None] + places, -1).ravel()


def unpadded(sizes: Index, count: int, width: int) -> tuple[int, Index, Index]:
    """(count, offsets, rows) of the first `sizes` places of sequences that all have `width`."""
    return sliced(even_offsets(count, width), np.zeros(count, np.int64), sizes)


def even_offsets(count: int, length: int) -> Index:
    return np.arange(count + 1) * length


def transposed(height: int, width: int) -> Index:
    """The cells of a grid, column by column."""
    return np.arange(height * width).reshape(height, width).T.ravel()


def rescaled(offsets: Index, old_width: int, new_width: int) -> tuple[int, Index]:
    for k in np.flatnonzero(lengths(offsets) * old_width % new_width):
        elements = lengths(offsets)[k] * old_width
        raise RuleError(f"the {elements} elements of sequence {k} make no rows of {new_width}")
    return int(offsets[-1]) * old_width // new_width, offsets * old_width // new_width


def cells(offsets: Index, columns: Index, height: int, width: int) -> Index:
    """The places in a flat matrix of `columns`, whose k-th sequence belongs to row k."""
    _check_one_each(height, len(offsets) - 1, "rows")
    return segment_numbers(offsets) * width + checked("index", width, None, columns)


def as_offsets(given: Index, rows: int) -> tuple[int, Index]:
    """(sequences, offsets). Kernels check no bounds, so a user's offsets all pass here."""
    if not len(given) or given[0] != 0 or given[-1] != rows or (given[1:] < given[:-1]).any():
        listed = np.array2string(given, threshold=16)
        raise RuleError(f"a LoD must be offsets that rise from 0 to the {rows} rows, not {listed}")
    return len(given) - 1, given.copy()


def not_negative(size: int) -> int:
    if size < 0:
        raise RuleError(f"maxlen {size} is negative")
    return size


def _check_one_each(count: int, sequences: int, what: str) -> None:
    if count != sequences:
        raise RuleError(f"there are {count} {what} for a batch of {sequences} sequences")
