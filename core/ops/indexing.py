"""Ops that choose elements by their place."""

import math

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import record
from headrace.core.graph.values import Dim, Value, as_value, number, offsets, tensor
from headrace.core.ir.variable import as_dtype
from headrace.core.ops.registry import op
from headrace.core.ops.shaping import checked_ids, id_dims, integers
from headrace.core.ops.traced import axis_of, sharing_lod
from headrace.core.primitives import indices, layout, rows
from headrace.core.primitives.basic import (
    Host,
    calculate,
    floats,
    host,
    ids,
    matrix,
    product,
    require,
    view,
    with_lod,
)
from headrace.core.primitives.elementwise import cast, equal, less, where
from headrace.core.primitives.indices import Index
from headrace.core.primitives.ordering import take_columns
from headrace.core.primitives.pointwise import position, serial
from headrace.core.primitives.shares import mixing


@op("X -> Out")
def slice(
    x: Value,
    *,
    axes: list[int],
    starts: list[int],
    ends: list[int],
    strides: list[int] | None = None,
) -> Value:
    """As Python slices a list: negative places count from the end, and any may lie beyond it."""
    strides = strides or [1] * len(axes)
    if not len(axes) == len(starts) == len(ends) == len(strides) or 0 in strides:
        raise RuleError("each axis needs one start, one end, and one stride other than 0")
    axes = [axis_of(x, axis) for axis in axes]
    result = mixing(x, axes)
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        result = sliced(result, axis, *bounds)
    return with_lod(result, () if 0 in axes else x.lod)


def sliced(x: Value, axis: int, start: Dim, stop: Dim, step: int) -> Value:
    size = x.dims[axis]
    first: Dim
    count: Dim
    if isinstance(size, int) and isinstance(start, int) and isinstance(stop, int):
        first, count = _span(start, stop, step, size)
    else:
        bounds = list(map(as_value, (start, stop, step, size)))
        first, count = record(Host(bounds, [number(), number()], _span))
    if step == 1:
        rest = calculate(calculate(size, "-", first), "-", count)
        return layout.split(x, [first, count, rest], axis)[1]
    return _taken(x, axis, host(_stepping, [first, count, step], ids(count)))


def _span(start: int, stop: int, step: int, size: int) -> tuple[int, int]:
    chosen = range(size)[start:stop:step]
    return chosen.start, len(chosen)


def _stepping(first: int, count: int, step: int) -> Index:
    return first + step * np.arange(count, dtype=np.int64)


def _taken(x: Value, axis: int, index: Value) -> Value:
    return layout.moved(rows.gather(layout.moved(x, axis, 0), index), 0, axis)


def _checked(index: Value, limit: Dim) -> Value:
    """As a vector of int64."""
    flat = integers("index", index)
    return host(_below, [flat, limit], ids(*flat.dims))


def _below(index: Index, limit: int) -> Index:
    return indices.checked("index", limit, None, index)


def _row_numbers(x: Value, index: Value, axis: int = 0) -> Value:
    if index.dims[1:] not in ((), (1,)):
        raise RuleError(f"the index must be a vector or one column, not {index}")
    return _checked(index, x.dims[axis])


@op("X Index -> Out")
def gather(x: Value, index: Value, *, axis: int = 0) -> Value:
    axis = axis_of(x, axis)
    found = _taken(mixing(x, [axis]), axis, _row_numbers(x, index, axis))
    return with_lod(found, x.lod if axis else index.lod)


@op("X Index -> Out")
def gather_nd(x: Value, index: Value) -> Value:
    """The last axis of `index` holds places along the first axes of `x`."""
    depth = index.shape[-1]
    if not 1 <= depth <= len(x.dims):
        raise RuleError(f"the last axis of {index} must have a size from 1 to {len(x.dims)}")
    flat, *others = map(_checked, layout.split(matrix(index, -1), [1] * depth, 1), x.dims)
    for places, size in zip(others, x.dims[1:], strict=False):
        flat = flat * size + places
    found = rows.gather(matrix(mixing(x, range(depth)), depth), flat)
    return view(found, *(index.dims[:-1] + x.dims[depth:] or (1,)))


@op("X Index -> Out")
def index_sample(x: Value, index: Value) -> Value:
    """For each row of a matrix, the columns that the same row of `index` lists."""
    if not len(x.dims) == len(index.dims) == 2:
        raise RuleError(f"it takes two matrices, not {x} and {index}")
    columns = require(view(_checked(index, x.dims[1]), *index.dims), x.dims[0], index.dims[1])
    return sharing_lod(take_columns(x, columns), x, index)


@op("X Index Updates -> Out")
def scatter(x: Value, index: Value, updates: Value, *, overwrite: bool = True) -> Value:
    """`x` with some rows replaced: by the last update for each, or else by their sum."""
    floats(x)
    index, height = _row_numbers(x, index), x.dims[0]
    updates = matrix(require(updates, *index.dims, *x.dims[1:]))
    last = host(_last_places, [index, height], ids(height))
    if overwrite:
        new = rows.gather(updates, last, optional=True)
    else:
        new = added_up(updates, index, height)
    result = where(less(view(last, height, 1), 0), matrix(mixing(x, [0])), new)
    return with_lod(view(result, *x.dims), x.lod)


def added_up(terms: Value, index: Value, height: Dim) -> Value:
    """`rows.dense`, in two steps so that it has a gradient."""
    groups = [offsets(height), ids(*index.dims)]
    bounds, order = record(Host([index, as_value(height)], groups, indices.grouped))
    return rows.segment_sum(rows.gather(terms, order), bounds)


def _last_places(index: Index, height: int) -> Index:
    places = np.full(height, -1, np.int64)
    np.maximum.at(places, index, np.arange(len(index)))
    return places


@op("X -> Out")
def one_hot(x: Value, *, depth: int, allow_out_of_range: bool = False) -> Value:
    """A last axis of size 1 is dropped from the ids' shape."""
    if depth < 1:
        raise RuleError(f"depth must be at least 1, not {depth}")
    dims = id_dims(x)
    column = view(x, product(dims), 1)
    if not allow_out_of_range or x.is_float:
        column = checked_ids("id", column, depth, None)
    hot = equal(position(1, column.dims[0], depth), cast(column, "int64"))
    return with_lod(view(cast(hot, "float32"), *dims, depth), x.lod)


@op("Condition -> Out")
def where_index(condition: Value) -> Value:
    """A row for each element that is not 0, with its place along each axis."""
    count, inputs = number(), [cast(condition, "bool"), *condition.dims]
    return host(_places, inputs, count, tensor("int64", count, len(condition.dims)))


def _places(flags: HostArray, *shape: int) -> tuple[int, Index]:
    found = np.argwhere(flags.reshape(shape)).astype(np.int64)
    return len(found), found.ravel()


@op("-> Out", "range")
def arange(*, start: float, end: float, step: float, dtype: str) -> Value:
    if not step or not math.isfinite(count := (end - start) / step):
        raise RuleError(f"steps of {step} do not lead from {start} to {end}")
    wide = "float64" if as_dtype(dtype).kind == "f" else "int64"
    numbers = cast(serial(max(math.ceil(count), 0)), wide) * step + start
    return cast(numbers, as_dtype(dtype).name)


@op("X -> Out")
def tril_triu(x: Value, *, lower: bool, diagonal: int = 0) -> Value:
    if len(x.dims) < 2:
        raise RuleError(f"it takes two axes or more, not {x}")
    above = position(1, *x.dims[-2:]) - position(0, *x.dims[-2:])
    return sharing_lod(where(less(diagonal, above) if lower else less(above, diagonal), 0, x), x)
