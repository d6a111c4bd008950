"""Layers that choose elements by their place."""

import builtins
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import Numbers, call, call_sized, entries, has_variables
from headrace.core.layers.shaping import squeeze, unsqueeze

__all__ = [
    "gather",
    "gather_nd",
    "index_sample",
    "index_select",
    "one_hot",
    "reverse",
    "scatter",
    "slice",
    "strided_slice",
    "tril",
    "triu",
    "where",
]

_FAR = 2**62  # Beyond either end of any axis.


def slice(input: Variable, axes: Sequence[int], starts: Numbers, ends: Numbers) -> Variable:
    """As Python slices a list: negative places count from the end, and any may lie beyond it."""
    if has_variables(starts) or has_variables(ends):
        return strided_slice(input, axes, starts, ends, [1] * len(axes))
    return call("slice", input, axes=axes, starts=starts, ends=ends)


def strided_slice(
    input: Variable,
    axes: Sequence[int],
    starts: Numbers,
    ends: Numbers,
    strides: Sequence[int],
) -> Variable:
    """`slice`, with a step for each axis that may be negative."""
    if has_variables(starts) or has_variables(ends):
        for axis, *bounds, step in zip(axes, entries(starts), entries(ends), strides, strict=True):
            if has_variables(bounds):
                input = call_sized("slice_sized", input, numbers=bounds, axis=axis, step=step)
            else:
                input = strided_slice(input, [axis], bounds[:1], bounds[1:], [step])
        return input
    return call("slice", input, axes=axes, starts=starts, ends=ends, strides=strides)


def reverse(x: Variable, axis: int | Sequence[int]) -> Variable:
    """With the order turned round along each of the axes."""
    axes = axis if isinstance(axis, Iterable) else [axis]
    return strided_slice(x, axes, *([bound] * len(axes) for bound in (_FAR, -_FAR, -1)))


def gather(input: Variable, index: Variable, overwrite: bool = True) -> Variable:
    """The rows that `index` lists. The gradients of a row that it repeats are always added."""
    return call("gather", input, index)


def index_select(input: Variable, index: Variable, dim: int = 0) -> Variable:
    """The places along axis `dim` that the vector `index` lists."""
    return call("gather", input, index, axis=dim)


def gather_nd(input: Variable, index: Variable, name: str | None = None) -> Variable:
    """The last axis of `index` holds places along the first axes of the input."""
    return call("gather_nd", input, index, name=name)


def index_sample(x: Variable, index: Variable) -> Variable:
    """For each row of a matrix, the columns that the same row of `index` lists."""
    return call("index_sample", x, index)


def scatter(
    input: Variable,
    index: Variable,
    updates: Variable,
    name: str | None = None,
    overwrite: bool = True,
) -> Variable:
    """`input` with the listed rows replaced: by the last update for each, or else by their sum."""
    return call("scatter", input, index, updates, overwrite=overwrite, name=name)


def one_hot(input: Variable, depth: int, allow_out_of_range: bool = False) -> Variable:
    """Replaces a last axis of size 1 by one of `depth`."""
    return call("one_hot", input, depth=depth, allow_out_of_range=allow_out_of_range)


def where(condition: Variable, x: Variable | None = None, y: Variable | None = None) -> Variable:
    """`x` where the condition holds and `y` elsewhere; with neither, the places where it holds."""
    if x is None and y is None:
        return call("where_index", condition)
    return call("select", condition, x, y)


def tril(input: Variable, diagonal: int = 0, name: str | None = None) -> Variable:
    """Of the last two axes: 0 where column - row > `diagonal`."""
    return call("tril_triu", input, lower=True, diagonal=diagonal, name=name)


def triu(input: Variable, diagonal: int = 0, name: str | None = None) -> Variable:
    """Of the last two axes: 0 where column - row < `diagonal`."""
    return call("tril_triu", input, lower=False, diagonal=diagonal, name=name)


def item(x: Variable, key: Any) -> Variable:
    """`x[key]`, for numbers, slices, `...`, None, and variables that hold one integer."""
    parts, rank = list(key) if isinstance(key, tuple) else [key], len(x.shape or ())
    spare = rank - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or parts.count(...) > 1:
        raise IndexError(f"{key!r} has too many indices for {x!r}")
    if ... in parts:
        parts[parts.index(...) : parts.index(...) + 1] = [builtins.slice(None)] * spare
    dropped = []
    for axis, part in enumerate(parts):
        if isinstance(part, builtins.slice):
            x = _range_of(x, axis, part)
        elif part is None:
            x = unsqueeze(x, axis)
        else:
            x = _one(x, axis, part)
            dropped.append(axis)
    return squeeze(x, dropped) if dropped else x


def _range_of(x: Variable, axis: int, part: builtins.slice) -> Variable:
    if part.start is part.stop is part.step is None:
        return x
    step = 1 if part.step is None else part.step
    far = _FAR if step > 0 else -_FAR
    start, stop = (
        -far if part.start is None else part.start,
        far if part.stop is None else part.stop,
    )
    return strided_slice(x, [axis], [start], [stop], [step])


def _one(x: Variable, axis: int, part: Any) -> Variable:
    if isinstance(part, Variable):
        if set(part.shape or ()) != {1}:
            raise IndexError(f"an index must hold one integer, unlike {part!r}; see layers.gather")
        return index_select(x, part, axis)
    place, size = operator.index(part), (x.shape or ())[axis]
    if size >= 0 and not -size <= place < size:
        raise IndexError(f"index {place} is outside axis {axis} of {x!r}")
    return slice(x, [axis], [place], [place + 1 or _FAR])
