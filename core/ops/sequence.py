"""Ops on sequences: pooling, softmax and convolution, and taking them apart step by step."""

import numpy as np

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import record
from headrace.core.graph.values import Dim, Value, as_value, number, offsets, opaque, tensor
from headrace.core.ops.registry import op
from headrace.core.ops.traced import RankTable, TensorArray
from headrace.core.primitives import arrays, indices, packing, segments
from headrace.core.primitives.basic import (
    Host,
    floats,
    host,
    ids,
    matrix,
    product,
    require,
    stop_gradient,
    view,
    with_lod,
)
from headrace.core.primitives.elementwise import apply, cast, full, less, where
from headrace.core.primitives.matmul import matmul
from headrace.core.primitives.reduce import sum_over
from headrace.core.primitives.rows import gather, segment_max, segment_sum, spread

POOL_TYPES = ("AVERAGE", "SUM", "SQRT", "MAX", "LAST", "FIRST")


@op("X -> Out")
def sequence_pool(x: Value, *, pooltype: str = "AVERAGE", pad_value: float = 0.0) -> Value:
    """Pools the innermost level. An empty sequence gives `pad_value`, and no gradient."""
    if pooltype not in POOL_TYPES:
        raise RuleError(f"pool type {pooltype!r} is not one of {', '.join(POOL_TYPES)}")
    *outer, bounds = levels(x)
    rows, count = matrix(x), bounds.dims[0]
    lengths = host(indices.lengths, [bounds], tensor("int64", count, 1))
    if pooltype in ("LAST", "FIRST"):
        choose = packing.last_rows if pooltype == "LAST" else packing.first_rows
        pooled = gather(rows, host(choose, [bounds], ids(count)), optional=True)
    else:
        floats(x)
        pooled = segment_max(rows, bounds) if pooltype == "MAX" else segment_sum(rows, bounds)
        divisor = apply("maximum", cast(lengths, x.dtype), 1)
        if pooltype in ("AVERAGE", "SQRT"):
            pooled /= divisor if pooltype == "AVERAGE" else apply("sqrt", divisor)
    if pad_value:
        pooled = where(less(0, lengths), pooled, pad_value)
    return with_lod(view(pooled, count, *x.dims[1:]), outer)


@op("X -> Out")
def sequence_softmax(x: Value) -> Value:
    """Over the rows of each innermost sequence, column by column."""
    floats(x)
    rows, bounds = matrix(x), levels(x)[-1]
    largest = segment_max(stop_gradient(rows), bounds)
    powers = apply("exp", rows - spread(largest, bounds, x.dims[0]))
    shares = powers / spread(segment_sum(powers, bounds), bounds, x.dims[0])
    return with_lod(view(shares, *x.dims), x.lod)


@op("X Filter -> Out")
def sequence_conv(x: Value, weight: Value, *, start: int, length: int) -> Value:
    """Each row's window, with zeros outside its sequence, laid side by side and multiplied."""
    if len(weight.dims) != 2:
        raise RuleError(f"the filter must be a matrix, not {weight}")
    return with_lod(matmul(matrix(_context(x, start, length)), weight), x.lod)


@op("X Filter -> Out")
def row_conv(x: Value, weight: Value) -> Value:
    """Each column's weighted sum over a row and those that follow it."""
    if len(weight.dims) != 2 or -1 in weight.shape:
        raise RuleError(f"the filter must be a matrix of known shape, not {weight}")
    context = require(_context(x, 0, weight.shape[0]), x.dims[0], *weight.dims)
    return with_lod(view(sum_over(context * weight, [1]), *x.dims), x.lod)


def _context(x: Value, start: int, length: int) -> Value:
    rows = gather(matrix(x), windows(x, start, length), optional=True)
    return view(rows, x.dims[0], length, rows.dims[1])


def windows(x: Value, start: int, length: int) -> Value:
    if length < 1:
        raise RuleError(f"a window must have at least 1 row, not {length}")
    index = ids(product((x.dims[0], length)))
    return host(segments.windows, [levels(x)[-1], start, length], index)


@op("X -> Out")
def lod_rank_table(x: Value, *, level: int = 0) -> RankTable:
    if not 0 <= level < len(levels(x)):
        raise RuleError(f"there is no level {level} in a LoD of {len(x.lod)}")
    bounds, items, steps = x.lod[level], item_count(x, level + 1), number()
    outputs = [ids(bounds.dims[0]), offsets(steps), ids(items), ids(items)]
    record(Host([bounds], [steps, *outputs], packing.rank))
    return RankTable(x.lod[: level + 1], *outputs)


@op("RankTable -> Out")
def max_sequence_len(table: RankTable) -> Value:
    return full(table.starts.dims[0], "int64", 1)


@op("X RankTable -> Out")
def reorder_lod_tensor_by_rank(x: Value, table: RankTable) -> Value:
    """The rows of `x`, or its sequences if it has any, in the table's order."""
    return take(x, x.lod, one_per_sequence(x, table))


@op("X I RankTable -> Out")
def shrink_rnn_memory(x: Value, step: Value, table: RankTable) -> Value:
    """The rows, or sequences, of `x` that belong to sequences longer than `step`."""
    count = number()
    live = host(
        packing.still_running, [table.starts, as_index(step), item_count(x, 0)], count, ids(count)
    )
    return take(x, x.lod, live)


@op("X RankTable -> Out")
def lod_tensor_to_array(x: Value, table: RankTable) -> TensorArray:
    """Entry t holds item t of each sequence that has one, in the table's order."""
    packed = pack(x, table)
    layout = [opaque(), offsets(table.starts.dims[0])]
    inputs = [table.starts, as_value(len(packed.lod)), *packed.lod, *map(as_value, x.dims[1:])]
    record(Host(inputs, layout, packing.step_layouts))
    return TensorArray(
        arrays.unpack(packed, layout[1], layout[0]), (-1, *x.shape[1:]), len(packed.lod)
    )


@op("X RankTable -> Out")
def array_to_lod_tensor(x: TensorArray, table: RankTable) -> Value:
    """The inverse of `lod_tensor_to_array`."""
    if not x.shape or -1 in x.shape[1:]:
        raise RuleError(f"the array's entries must have rows of one known shape, not {x.shape}")
    counts: list[Dim] = [table.packing.dims[0], *(number() for _ in range(x.lod_level))]
    lod, bounds = [offsets(count) for count in counts[:-1]], offsets(table.starts.dims[0])
    outputs = [*map(as_value, counts[1:]), *lod, bounds]
    record(
        Host([x.array, table.starts], outputs, packing.joined_layout, (len(x.shape), x.lod_level))
    )
    return unpack(with_lod(arrays.pack(x.array, bounds, (counts[-1], *x.shape[1:])), lod), table)


def pack(x: Value, table: RankTable) -> Value:
    """The items of `x` at the table's level, ordered by step. They keep any finer levels."""
    level = len(table.lod) - 1
    if len(x.lod) <= level:
        raise RuleError(f"the input needs a LoD of {level + 1} levels, but has {len(x.lod)}")
    order = table.packing
    if x.lod[level] is not table.lod[level]:
        order = host(
            packing.if_same_lengths, [x.lod[level], table.lod[level], order], ids(*order.dims)
        )
    return take(x, x.lod[level + 1 :], order)


def unpack(packed: Value, table: RankTable) -> Value:
    items = take(packed, packed.lod, table.unpacking)
    return with_lod(items, (*table.lod, *items.lod))


def take(x: Value, lod: tuple[Value, ...], items: Value) -> Value:
    """The chosen items of the outermost level of `lod`: sequences, or rows if there is no level."""
    chosen = []
    for bounds in lod:
        count = number()
        chosen.append(offsets(items.dims[0]))
        items = host(indices.contents, [bounds, items], count, chosen[-1], ids(count))
    return with_lod(gather(x, items), chosen)


def one_per_sequence(x: Value, table: RankTable) -> Value:
    """The table's order, once it is known that `x` has an item for each sequence in it."""
    if item_count(x, 0) is table.order.dims[0]:
        return table.order
    return host(packing.if_one_each, [item_count(x, 0), table.order], ids(*table.order.dims))


def as_index(x: Value) -> Value:
    """A tensor of one integer as a number."""
    if x.dtype not in ("int32", "int64") or set(x.shape) - {1}:
        raise RuleError(f"an index must be int64[1], not {x}")
    return host(np.ndarray.item, [x], number())


def item_count(x: Value, level: int) -> Dim:
    """How many sequences there are at a level; below the last one, how many rows."""
    return x.lod[level].dims[0] if level < len(x.lod) else x.dims[0]


def levels(x: Value) -> tuple[Value, ...]:
    if not x.lod:
        raise RuleError(f"it needs sequences, but {x} has no LoD; see lod_level in layers.data")
    return x.lod
