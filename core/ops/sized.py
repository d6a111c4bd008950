"""Ops whose sizes or places are known only as the program runs, such as `shape(x)[0]`.

Each takes its numbers as `known`, a list in which the entries at `places` give way to Numbers.
"""

import math

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import emit, record
from headrace.core.graph.values import Dim, Value, as_value, number
from headrace.core.ir.variable import as_dtype
from headrace.core.ops.indexing import sliced
from headrace.core.ops.registry import op
from headrace.core.ops.shaping import quotient, tiled
from headrace.core.ops.traced import axis_of
from headrace.core.primitives.basic import Host, host, product, require, view, with_lod
from headrace.core.primitives.elementwise import cast, full
from headrace.core.primitives.pointwise import serial
from headrace.core.primitives.shares import AsSize, mixing


@op("Numbers -> Out")
def fill_sized(
    numbers: list[Value], *, known: list[int], places: list[int], dtype: str, value: float
) -> Value:
    return full(value, as_dtype(dtype).name, *_sizes(numbers, known, places))


@op("X Numbers -> Out")
def reshape_sized(x: Value, numbers: list[Value], *, known: list[int], places: list[int]) -> Value:
    """A known 0 or -1 means what it does in `reshape`. Numbers are sizes as they stand."""
    if known.count(-1) > 1 or 0 in known[len(x.dims) :]:
        raise RuleError(f"it takes one -1 at most, and a 0 only for an axis that {x} has")
    sizes = _sizes(numbers, [1 if size == -1 else size for size in known], places)
    dims = [x.dims[k] if size == 0 else size for k, size in enumerate(sizes)]
    if -1 in known:
        dims[known.index(-1)] = host(quotient, [product(dims), product(x.dims)], number())
    return view(require(view(x, product(x.dims)), product(dims)), *dims)


@op("X Numbers -> Out")
def expand_sized(x: Value, numbers: list[Value], *, known: list[int], places: list[int]) -> Value:
    if len(known) != len(x.dims):
        raise RuleError(f"each axis of {x} needs a count, but there are {len(known)}")
    return tiled(x, _sizes(numbers, known, places))


@op("X Numbers -> Out")
def slice_sized(
    x: Value, numbers: list[Value], *, known: list[int], places: list[int], axis: int, step: int
) -> Value:
    """The numbers are the start and the end."""
    axis, (start, stop) = axis_of(x, axis), _numbers(numbers, known, places)
    if not step:
        raise RuleError("the stride must not be 0")
    return with_lod(sliced(mixing(x, [axis]), axis, start, stop, step), x.lod if axis else ())


@op("Numbers -> Out")
def range_sized(numbers: list[Value], *, known: list[int], places: list[int], dtype: str) -> Value:
    """The numbers are the start, the end and the step."""
    start, end, step = map(as_value, _numbers(numbers, known, places))
    [count] = record(Host([start, end, step], [number()], _count))
    return cast(cast(serial(count), "int64") * step + start, as_dtype(dtype).name)


def _count(start: int, end: int, step: int) -> int:
    if not step:
        raise RuleError(f"steps of 0 do not lead from {start} to {end}")
    return len(range(start, end, step))


def _numbers(numbers: list[Value], known: list[int], places: list[int]) -> list[Dim]:
    if len(places) != len(numbers) or not all(0 <= place < len(known) for place in places):
        raise RuleError(f"{places} must give each of Numbers a place among {len(known)}")
    merged: list[Dim] = [*known]
    for place, x in zip(places, numbers, strict=True):
        if not x.dtype.startswith("int") or math.prod(x.shape) != 1 or -1 in x.shape:
            raise RuleError(f"a size or a place must be one integer, not {x}")
        merged[place] = emit(AsSize([x], [number()], _only))
    return merged


def _only(values: HostArray) -> int:
    return int(values[0])


def _sizes(numbers: list[Value], known: list[int], places: list[int]) -> list[Dim]:
    return [
        _size(size) if isinstance(size, int) else host(_size, [size], number())
        for size in _numbers(numbers, known, places)
    ]


def _size(size: int) -> int:
    if size < 0:
        raise RuleError(f"a size cannot be {size}")
    return size
