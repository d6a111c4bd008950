"""Reductions over axes, and ranking along one."""

import math
from collections.abc import Callable
from functools import partial

from headrace.core.errors import RuleError
from headrace.core.graph.values import Dim, Value, number
from headrace.core.ops.math import UNARY, truncated
from headrace.core.ops.registry import op
from headrace.core.ops.traced import axis_of
from headrace.core.primitives.basic import host, matrix, product, view, with_lod
from headrace.core.primitives.elementwise import cast, equal, full, where
from headrace.core.primitives.layout import moved, transpose
from headrace.core.primitives.ordering import ranking, running_sum, take_columns
from headrace.core.primitives.reduce import mean_over, row_max, row_product, sum_over
from headrace.core.primitives.shares import mixing

Over = Callable[[Value, set[int]], Value]  # Leaves the axes that it reduces as size 1.


def _sum(x: Value, axes: set[int]) -> Value:
    """Integers are summed as floats, in two halves that float64 holds exactly."""
    if x.is_float:
        return sum_over(x, axes)
    whole = cast(x, "int64")
    high = truncated(whole, full(2**26, "int64"))
    upper, lower = (
        cast(sum_over(cast(half, "float64"), axes), "int64")
        for half in (high, whole - high * 2**26)
    )
    return cast(upper * 2**26 + lower, "int64" if x.dtype == "bool" else x.dtype)


def _mean(x: Value, axes: set[int]) -> Value:
    if x.dtype.startswith("int"):
        return cast(mean_over(cast(x, "float64"), axes), x.dtype)
    return mean_over(x, axes)


def _by_rows(reduction: Callable[[Value], Value], x: Value, axes: set[int]) -> Value:
    if x.dtype == "bool":
        raise RuleError("it takes numbers, not bool; see reduce_all and reduce_any")
    kept = [axis for axis in range(len(x.dims)) if axis not in axes]
    rows = matrix(transpose(mixing(x, axes), *kept, *sorted(axes)), len(kept))
    return view(reduction(rows), *(1 if k in axes else size for k, size in enumerate(x.dims)))


def _reversed(x: Value) -> Value:
    """Turns the order of the values round, and is its own inverse."""
    return -x if x.is_float else -1 - x


def _any(x: Value, axes: set[int]) -> Value:
    if x.dtype != "bool":
        raise RuleError(f"it takes bool, not {x}")
    return cast(sum_over(cast(x, "float32"), axes), "bool")


def _reduced(over: Over, x: Value, dim: list[int] | None, keep_dim: bool) -> Value:
    axes = {axis_of(x, axis) for axis in dim} if dim else set(range(len(x.dims)))
    result = over(x, axes)
    if not keep_dim:
        result = view(result, *([size for k, size in enumerate(x.dims) if k not in axes] or [1]))
    return with_lod(result, () if 0 in axes else x.lod)


def _register(name: str, over: Over) -> None:
    @op("X -> Out", name)
    def reduction(x: Value, *, dim: list[int] | None = None, keep_dim: bool = False) -> Value:
        return _reduced(over, x, dim, keep_dim)


_register("reduce_sum", _sum)
_register("reduce_mean", _mean)
_register("reduce_max", partial(_by_rows, row_max))
_register("reduce_min", partial(_by_rows, lambda x: _reversed(row_max(_reversed(x)))))
_register("reduce_prod", partial(_by_rows, row_product))
_register("reduce_any", _any)
_register("reduce_all", lambda x, axes: equal(_any(UNARY["logical_not"](x), axes), 0))


@op("X -> Out")
def mean(x: Value) -> Value:
    return _reduced(_mean, x, None, False)


@op("X -> Out")
def cumsum(x: Value, *, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Value:
    if x.dtype == "bool":
        raise RuleError("there is no arithmetic on bool; use layers.cast")
    axis = axis_of(x, axis)
    sizes = product(x.dims[:axis]), x.dims[axis], product(x.dims[axis + 1 :])
    sums = running_sum(view(mixing(x, [axis]), *sizes), exclusive, reverse)
    return with_lod(view(sums, *x.dims), x.lod)


@op("X -> Out Indices")
def top_k(
    x: Value, *, k: int | None = None, axis: int = -1, largest: bool = True
) -> tuple[Value, Value]:
    """With no `k`, all of the axis. Ties keep their order, and NaN counts as infinity."""
    axis = axis_of(x, axis)
    last = moved(mixing(x, [axis]), axis, -1)
    rows, width = matrix(last, -1), x.dims[axis]
    count: Dim = width if k is None else k
    if k is not None and isinstance(width, int):
        _at_least(width, k)
    elif k is not None:  # The check stays in the graph by giving the width.
        rows = view(rows, rows.dims[0], host(_at_least, [width, k], number()))
    keys = where(equal(rows, rows), rows, math.inf) if x.is_float else cast(rows, "int64")
    columns = ranking(keys if largest else _reversed(keys), count)

    def shaped(result: Value) -> Value:
        return with_lod(
            moved(view(result, *last.dims[:-1], count), -1, axis), x.lod if axis else ()
        )

    return shaped(take_columns(rows, columns)), shaped(columns)


def _at_least(width: int, k: int) -> int:
    if not 1 <= k <= width:
        raise RuleError(f"k must be from 1 to the size of the axis, {width}, not {k}")
    return width


@op("X -> Out")
def arg_max(x: Value, *, axis: int = 0, largest: bool = True) -> Value:
    axis, (_, best) = axis_of(x, axis), top_k(x, k=1, axis=axis, largest=largest)
    return with_lod(view(best, *(x.dims[:axis] + x.dims[axis + 1 :] or (1,))), best.lod)
