"""Ops that rearrange sequences. The host works out an index from the offsets, and rows are
gathered by it, so none needs a kernel or a gradient of its own."""

from headrace.core.errors import RuleError
from headrace.core.graph.values import Dim, Value, number, offsets
from headrace.core.ir.variable import as_dtype
from headrace.core.ops import shaping
from headrace.core.ops.indexing import added_up
from headrace.core.ops.registry import op
from headrace.core.ops.sequence import as_index, item_count, levels, take, windows
from headrace.core.ops.shaping import integers
from headrace.core.ops.traced import sharing_lod
from headrace.core.primitives import indices, segments
from headrace.core.primitives.basic import host, ids, matrix, product, require, view, with_lod
from headrace.core.primitives.elementwise import cast, less, where
from headrace.core.primitives.pointwise import position
from headrace.core.primitives.rows import gather
from headrace.core.primitives.shares import on_share


@op("X -> Y")
def sequence_reverse(x: Value) -> Value:
    order = host(segments.reversed_rows, [levels(x)[-1]], ids(x.dims[0]))
    return with_lod(gather(x, order), x.lod)


@op("X Y -> Out")
def sequence_expand(x: Value, y: Value, *, ref_level: int = -1) -> Value:
    """Repeats the k-th row of `x`, or its k-th sequence, once for each item of the k-th of `y`."""
    if not -len(levels(y)) <= ref_level < len(y.lod):
        raise RuleError(f"there is no level {ref_level} in a LoD of {len(y.lod)}")
    level = ref_level % len(y.lod)
    inputs = [y.lod[level], item_count(x, 0)]
    return take(x, x.lod, host(segments.repeats, inputs, ids(item_count(y, level + 1))))


@op("X Y -> Out")
def sequence_expand_as(x: Value, y: Value) -> Value:
    """Repeats the k-th row of `x` to make a sequence like the k-th innermost one of `y`."""
    return with_lod(sequence_expand(with_lod(x, ()), y), y.lod)


@op("X -> Out")
def sequence_concat(xs: list[Value]) -> Value:
    """Sequence k is the k-th outermost sequence of each input, end to end."""
    outermost, joined = [levels(x)[0] for x in xs], shaping.concat(xs, axis=0)
    count, bounds = number(), offsets(outermost[0].dims[0])
    items = take(
        joined, joined.lod[1:], host(segments.interleaved, outermost, count, bounds, ids(count))
    )
    return with_lod(items, (bounds, *items.lod))


@op("X Offset Length -> Out")
def sequence_slice(x: Value, offset: Value, length: Value) -> Value:
    *outer, bounds = levels(x)
    inputs = [bounds, integers("offset", offset), integers("length", length)]
    count, cut = number(), offsets(bounds.dims[0])
    rows = host(segments.sliced, inputs, count, cut, ids(count))
    return with_lod(gather(x, rows), (*outer, cut))


@op("X PadValue -> Out Length")
def sequence_pad(x: Value, pad_value: Value, *, maxlen: int | None = None) -> tuple[Value, Value]:
    """[sequences, maxlen, ...] and the lengths. `pad_value` is one number, or one row."""
    *outer, bounds = levels(x)
    count, row = bounds.dims[0], x.dims[1:]
    sizes = host(indices.lengths, [bounds], ids(count))
    width = _width(sizes, maxlen)
    index = host(segments.padded, [bounds, width], ids(product((count, width))))
    rows = gather(matrix(x), index, optional=True)
    if set(pad_value.shape) <= {1}:
        fill = view(pad_value, 1)
    elif pad_value.shape in (x.shape[1:], (1, *x.shape[1:])):
        fill = view(pad_value, product(pad_value.dims))
    else:
        raise RuleError(f"pad_value must be one number or one row of {x}, not {pad_value}")
    filled = where(less(view(index, *index.dims, 1), 0), fill, rows)
    return with_lod(view(filled, count, width, *row), outer), sizes


@op("X Length -> Out")
def sequence_unpad(x: Value, length: Value) -> Value:
    """The inverse of `sequence_pad`."""
    count, width, row = _grid(x)
    total, bounds = number(), offsets(count)
    inputs = [integers("length", length), count, width]
    index = host(segments.unpadded, inputs, total, bounds, ids(total))
    return with_lod(
        gather(view(x, product((count, width)), *(row or [1])), index), (*x.lod, bounds)
    )


@op("X MaxLenTensor -> Y")
def sequence_mask(
    x: Value, limit: Value | None = None, *, maxlen: int | None = None, dtype: str = "int64"
) -> Value:
    """A new last axis of `maxlen`, which is 1 at the places below each length in `x`."""
    column = view(x, product(x.dims), 1)
    if limit is not None:
        width: Dim = host(segments.not_negative, [as_index(limit)], number())
    else:
        width = _width(x, maxlen)
    inside = less(cast(position(1, column.dims[0], width), x.dtype), column)
    return view(cast(inside, as_dtype(dtype).name), *x.dims, width)


@op("X -> Out")
def sequence_reshape(x: Value, *, new_dim: int) -> Value:
    """Each sequence's elements, in rows of `new_dim`."""
    *outer, bounds = levels(x)
    if new_dim < 1:
        raise RuleError(f"new_dim must be at least 1, not {new_dim}")
    count, scaled = number(), offsets(bounds.dims[0])
    host(segments.rescaled, [bounds, product(x.dims[1:]), new_dim], count, scaled)
    return with_lod(view(x, count, new_dim), (*outer, scaled))


@op("X -> Out")
def sequence_enumerate(x: Value, *, win_size: int, pad_value: int = 0) -> Value:
    """Each id with those that follow it in its sequence."""
    index = windows(x, 0, win_size)
    column = view(require(matrix(x), x.dims[0], 1), x.dims[0])
    found = where(less(index, 0), pad_value, gather(column, index, optional=True))
    return with_lod(view(found, x.dims[0], win_size), x.lod)


@op("X Ids Updates -> Out")
def sequence_scatter(x: Value, index: Value, updates: Value) -> Value:
    """Adds the k-th sequence of `updates` to row k of `x`, at the columns that `index` lists."""
    rows, size = matrix(x), product(x.dims)
    count = index.dims[0]
    terms = require(matrix(sharing_lod(updates, updates, index)), count, 1)
    columns = require(integers("index", index), count)
    cells = host(segments.cells, [levels(index)[-1], columns, *rows.dims], ids(count))
    return with_lod(x + view(added_up(terms, cells, size), *x.dims), x.lod)


@op("X Y -> Out")
def lod_reset(x: Value, y: Value) -> Value:
    """`x` with the LoD of `y` or, if that has none, with its elements as offsets."""
    if y.lod:
        return with_lod(require(x, y.dims[0], *x.dims[1:]), y.lod)
    count = number()
    inputs = [integers("offset", y), x.dims[0]]
    return with_lod(x, [host(segments.as_offsets, inputs, count, offsets(count))])


@op("X -> Out")
def time_major_to_sequences(x: Value) -> Value:
    """[steps, batch, ...] as `batch` sequences of one length."""
    steps, count, row = _grid(x)
    total = product((steps, count))
    order = host(segments.transposed, [steps, count], ids(total))
    bounds = host(segments.even_offsets, [count, steps], offsets(count))
    return with_lod(gather(view(x, total, *row), order), [bounds])


@op("X Like -> Out")
def sequences_to_time_major(x: Value, like: Value) -> Value:
    """The inverse of `time_major_to_sequences(like)`, for rows of any shape."""
    steps, count, _ = _grid(like)
    total = product((steps, count))
    order = host(segments.transposed, [count, steps], ids(total))
    return view(gather(require(x, total, *x.dims[1:]), order), steps, count, *x.dims[1:])


def _grid(x: Value) -> tuple[Dim, Dim, tuple[Dim, ...]]:
    if len(x.dims) < 2:
        raise RuleError(f"it needs an axis for the sequences and one for their steps, not {x}")
    return x.dims[0], x.dims[1], x.dims[2:]


def _width(sizes: Value, maxlen: int | None) -> Dim:
    """Without `maxlen`, a sample's padding depends on the others that its trainer was given."""
    if maxlen is None or maxlen == -1:
        return host(segments.longest, [on_share(integers("length", sizes))], number())
    return segments.not_negative(maxlen)
