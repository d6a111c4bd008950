"""The host's work on ids and offsets, again in ONNX.

Each takes what its original does, with flat tensors for arrays and numbers, and is found by name.
"""

from collections.abc import Callable
from typing import TypeVar

from headrace.core.onnx.builder import (
    Operand,
    Tensor,
    counting,
    filled,
    integer,
    joined,
    op,
    ops,
    unless,
    vector,
    where,
)

Results = tuple[Tensor, ...]
Twin = TypeVar("Twin", bound=Callable[..., Tensor | Results])
HOST: dict[str, Callable[..., Tensor | Results]] = {}


def _twin_of(module: str) -> Callable[[Twin], Twin]:
    def register(function: Twin) -> Twin:
        HOST[f"headrace.core.{module}.{function.__name__}"] = function
        return function

    return register


@_twin_of("primitives.indices")
def checked(what: str, limit: Operand, skip: int | None, ids: Tensor) -> Tensor:
    wrong = (ids < 0) | (ids >= limit)
    if skip is not None:
        wrong, ids = wrong & ~ids.equals(skip), where(ids.equals(skip), integer(-1), ids)
    return unless(wrong, ids, f"each {what} must be within its range")


@_twin_of("primitives.indices")
def lengths(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def _offsets_of(sizes: Tensor) -> Tensor:
    return op("CumSum", joined([vector(0), sizes]), integer(0))


@_twin_of("primitives.indices")
def segment_numbers(offsets: Tensor) -> Tensor:
    """A row's segment is the number of segments that end at or before it."""
    ends, zeros = offsets[1:], filled(0, "int64", offsets[-1] + 1)
    marks = _scattered(zeros, ends, filled(1, "int64", ends.size()), "add")
    return op("CumSum", marks, integer(0))[:-1]


@_twin_of("primitives.indices")
def contents(offsets: Tensor, segments: Tensor) -> Results:
    return _runs(offsets[segments], offsets[segments + 1] - offsets[segments])


def _runs(starts: Tensor, sizes: Tensor) -> Results:
    """(count, offsets, rows) of runs of rows, laid end to end."""
    chosen = _offsets_of(sizes)
    shifts = (starts - chosen[:-1])[segment_numbers(chosen)]
    return chosen[-1], chosen, shifts + counting(chosen[-1])


@_twin_of("primitives.indices")
def joined_offsets(*offsets: Tensor) -> Results:
    sizes = joined(list(map(lengths, offsets)))
    return sizes.size(), _offsets_of(sizes)


@_twin_of("primitives.indices")
def grouped(index: Tensor, rows: Tensor) -> Results:
    sizes = _scattered(filled(0, "int64", rows + 1), index, filled(1, "int64", index.size()), "add")
    keys = where(index < 0, rows, index)  # Of equal keys, TopK puts the earlier first.
    order = ops("TopK", [keys, vector(keys.size())], ["int64"] * 2, largest=0)[1]
    return _offsets_of(sizes[:-1]), where(index[order] < 0, integer(-1), order)


def _scattered(start: Tensor, places: Tensor, values: Tensor, reduction: str) -> Tensor:
    return op("ScatterElements", start, places, values, reduction=reduction)


@_twin_of("primitives.packing")
def first_rows(offsets: Tensor) -> Tensor:
    return where(lengths(offsets) > 0, offsets[:-1], -1)


@_twin_of("primitives.packing")
def last_rows(offsets: Tensor) -> Tensor:
    return where(lengths(offsets) > 0, offsets[1:] - 1, -1)


@_twin_of("primitives.packing")
def if_same_lengths(offsets: Tensor, expected: Tensor, result: Tensor) -> Tensor:
    return unless(~offsets.equals(expected), result, "the sequences must have equal lengths")


@_twin_of("primitives.segments")
def reversed_rows(offsets: Tensor) -> Tensor:
    return (offsets[:-1] + offsets[1:] - 1)[segment_numbers(offsets)] - counting(offsets[-1])


@_twin_of("primitives.segments")
def windows(offsets: Tensor, start: Tensor, size: Tensor) -> Tensor:
    sequence = segment_numbers(offsets).column()
    rows = counting(offsets[-1]).column() + (counting(size) + start)
    return where((rows >= offsets[sequence]) & (rows < offsets[sequence + 1]), rows, -1)


@_twin_of("primitives.segments")
def repeats(offsets: Tensor, count: Tensor) -> Tensor:
    wrong = ~offsets.size().equals(count + 1)
    return unless(wrong, segment_numbers(offsets), "each sequence must have one item to repeat")


@_twin_of("primitives.segments")
def interleaved(*offsets: Tensor) -> Results:
    sizes = joined(list(map(lengths, offsets)))
    count, _, items = contents(_offsets_of(sizes), transposed(len(offsets), offsets[0].size() - 1))
    return count, sum(offsets[1:], offsets[0]), items


@_twin_of("primitives.segments")
def sliced(offsets: Tensor, starts: Tensor, sizes: Tensor) -> Results:
    wrong = (starts < 0) | (sizes < 0) | (starts + sizes > lengths(offsets))
    return _runs(offsets[:-1] + starts, unless(wrong, sizes, "a slice must be within its sequence"))


@_twin_of("primitives.segments")
def longest(sizes: Tensor) -> Tensor:
    return joined([vector(0), sizes]).reduced("Max", 0)


@_twin_of("primitives.segments")
def padded(offsets: Tensor, width: Tensor) -> Tensor:
    sizes, places = lengths(offsets), counting(width)
    rows = where(places < sizes.column(), offsets[:-1].column() + places, -1)
    return unless(sizes > width, rows, "no sequence may be longer than maxlen")


@_twin_of("primitives.segments")
def unpadded(sizes: Tensor, count: Tensor, width: Tensor) -> Results:
    return sliced(even_offsets(count, width), filled(0, "int64", count), sizes)


@_twin_of("primitives.segments")
def even_offsets(count: Tensor, length: Tensor) -> Tensor:
    return counting(count + 1) * length


@_twin_of("primitives.segments")
def transposed(height: Operand, width: Tensor) -> Tensor:
    return counting(width * height).shaped(height, width).transposed(1, 0).flat()


@_twin_of("primitives.segments")
def rescaled(offsets: Tensor, old_width: Tensor, new_width: Tensor) -> Results:
    scaled = offsets * old_width / new_width
    wrong = ~(scaled * new_width).equals(offsets * old_width)
    scaled = unless(wrong, scaled, "each sequence must make whole rows")
    return scaled[-1], scaled


@_twin_of("primitives.segments")
def cells(offsets: Tensor, columns: Tensor, height: Tensor, width: Tensor) -> Tensor:
    return repeats(offsets, height) * width + checked("index", width, None, columns)


@_twin_of("primitives.segments")
def as_offsets(given: Tensor, rows: Tensor) -> Results:
    wrong = joined([~given[:1].equals(0), ~given[-1:].equals(rows), lengths(given) < 0])
    given = unless(wrong, given, "offsets must rise from 0 to the number of rows")
    return given.size() - 1, given


@_twin_of("primitives.segments")
def not_negative(size: Tensor) -> Tensor:
    return unless(size < 0, size, "maxlen must not be negative")


@_twin_of("ops.branching")
def _no_sequences() -> Tensor:
    return vector(0)


@_twin_of("ops.branching")
def _chosen(flags: Tensor, holds: Tensor) -> Results:
    found = op("NonZero", flags.to("int64").equals(holds), dtype="int64").flat()
    return found.size(), found


@_twin_of("ops.branching")
def _sources(flags: Tensor, trues: Tensor, falses: Tensor) -> Tensor:
    true, false = (_offsets_of(x.to("int64")) for x in (flags, ~flags))
    wrong = ~true[-1:].equals(trues) | ~false[-1:].equals(falses)
    places = where(flags, true[:-1], false[:-1] + trues)
    return unless(wrong, places, "each block's output must have the rows of its input")


@_twin_of("ops.sized")
def _only(values: Tensor) -> Tensor:
    return values.to("int64")


@_twin_of("ops.sized")
def _size(size: Tensor) -> Tensor:
    return unless(size < 0, size, "a size must not be negative")


@_twin_of("ops.sized")
def _count(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    return op("Range", start, end, step).size()


@_twin_of("ops.shaping")
def quotient(divisor: Operand, elements: Tensor) -> Tensor:
    return elements / integer(divisor).maximum(1)


@_twin_of("ops.reductions")
def _at_least(width: Tensor, k: Tensor) -> Tensor:
    return unless(width < k, width, "k must be at most the size of the axis")


@_twin_of("ops.indexing")
def _span(start: Tensor, stop: Tensor, step: Tensor, size: Tensor) -> Results:
    chosen = op("Slice", counting(size), *(vector(x) for x in (start, stop, 0, step)))
    return joined([chosen, vector(0)])[0], chosen.size()


@_twin_of("ops.indexing")
def _stepping(first: Tensor, count: Tensor, step: Tensor) -> Tensor:
    return counting(count) * step + first


@_twin_of("ops.indexing")
def _below(index: Tensor, limit: Tensor) -> Tensor:
    return checked("index", limit, None, index)


@_twin_of("ops.indexing")
def _places(flags: Tensor, *shape: Tensor) -> Results:
    found = op("NonZero", flags.shaped(*shape), dtype="int64").transposed(1, 0)
    return found.size(0), found


@_twin_of("ops.indexing")
def _last_places(index: Tensor, height: Tensor) -> Tensor:
    return _scattered(filled(-1, "int64", height), index, counting(index.size()), "max")


@_twin_of("ops.losses")
def _climb(classes: int, depth: int, labels: Tensor) -> Results:
    places = (labels.column() + classes) / vector(*(1 << k for k in range(depth)))
    return places / 2 - 1, places - places / 2 * 2
