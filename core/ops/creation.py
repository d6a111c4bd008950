"""Ops that make tensors from nothing: constants and random numbers.

`rows` is [start, stop, step] and asks for just those rows of the whole, which is how each server
initialises its shard with the values that one process would have had.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.values import Dim, Value, tensor
from headrace.core.ir.variable import as_dtype
from headrace.core.ops.registry import op
from headrace.core.ops.traced import RandomKey, RankTable, axis_of
from headrace.core.primitives.basic import floats, host, view, with_lod
from headrace.core.primitives.elementwise import apply, cast, full
from headrace.core.primitives.pointwise import position

# A least-squares fit of sqrt(2) * erfinv(x) / x in powers of -log(1 - x * x), good to 3e-6 for
# results from -2 to 2.
_QUANTILE = (1.2533144, 0.32810807, 0.016381476, -0.003393067, -0.00011151165, 4.8384248e-05)


@op("-> Out")
def fill_constant(
    *, shape: list[int], dtype: str, value: float, rows: list[int] | None = None
) -> Value:
    return _filled(value, dtype, _part(shape, rows)[1])


@op("Input -> Out")
def fill_constant_batch_size_like(
    x: Value | RankTable,
    *,
    shape: list[int],
    dtype: str,
    value: float,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Value:
    source = x.order if isinstance(x, RankTable) else x
    if not 0 <= output_dim_idx < len(shape):
        raise RuleError(f"shape {shape} has no axis {output_dim_idx}")
    dims: list[Dim] = [*_part([*shape[:output_dim_idx], 1, *shape[output_dim_idx + 1 :]], None)[1]]
    dims[output_dim_idx] = source.dims[axis_of(source, input_dim_idx)]
    return _filled(value, dtype, dims)


@op("X -> Out")
def fill_any_like(x: Value, *, value: float) -> Value:
    return with_lod(full(value, x.dtype, *x.dims), x.lod)


def _filled(value: float, dtype: str, dims: Sequence[Dim]) -> Value:
    return full(value, as_dtype(dtype).name, *dims)


@dataclass(frozen=True, eq=False)
class _Literal:
    values: HostArray

    def read(self) -> HostArray:
        return self.values


@op("-> Out")
def assign_value(*, values: np.ndarray[Any, Any], rows: list[int] | None = None) -> Value:
    chosen, shape = _part(list(values.shape), rows)
    literal = _Literal(values[chosen.start : chosen.stop : chosen.step].ravel())
    return host(literal.read, [], tensor(as_dtype(values.dtype).name, *shape))


@op("-> Out")
def uniform_random(
    *,
    key: RandomKey,
    stream: int,
    shape: list[int],
    dtype: str = "float32",
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    rows: list[int] | None = None,
) -> Value:
    hashes = _hashes(key, stream, seed, shape, rows)
    return view(_unit(hashes, dtype) * (max - min) + min, *_part(shape, rows)[1])


@op("-> Out")
def gaussian_random(
    *,
    key: RandomKey,
    stream: int,
    shape: list[int],
    dtype: str = "float32",
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    rows: list[int] | None = None,
) -> Value:
    """By the Box-Muller transform."""
    hashes = _hashes(key, stream, seed, shape, rows)
    radius = apply("sqrt", apply("log", 1 - _unit(hashes, dtype)) * -2)
    turn = apply("cos", _unit(apply("mix", hashes, 0), dtype) * math.tau)
    return view(radius * turn * std + mean, *_part(shape, rows)[1])


@op("-> Out")
def truncated_gaussian_random(
    *,
    key: RandomKey,
    stream: int,
    shape: list[int],
    dtype: str = "float32",
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    rows: list[int] | None = None,
) -> Value:
    """Within two deviations of the mean, by inverting the distribution function."""
    x = (_unit(_hashes(key, stream, seed, shape, rows), dtype) * 2 - 1) * math.erf(math.sqrt(2))
    w = -apply("log", 1 - x * x)
    series = reduce(
        lambda total, c: total * w + c, _QUANTILE[-3::-1], w * _QUANTILE[-1] + _QUANTILE[-2]
    )
    normal = apply("minimum", apply("maximum", x * series, -2), 2)
    return view(normal * std + mean, *_part(shape, rows)[1])


def random_source(key: RandomKey, stream: int, seed: int) -> Value:
    """What one op hashes its numbers from at this step. Its own seed replaces the program's."""
    if seed:
        return apply("mix", key.moment, seed)
    return apply("mix", apply("mix", key.moment, key.seed), stream)


def _hashes(
    key: RandomKey, stream: int, seed: int, shape: list[int], rows: list[int] | None
) -> Value:
    """A hash of each element's place in the whole."""
    source = random_source(key, stream, seed)
    chosen, width = _part(shape, rows)[0], math.prod(shape[1:])
    row = position(0, len(chosen), width) * chosen.step + chosen.start
    return apply("mix", source, row * width + position(1, len(chosen), width))


def _unit(hashes: Value, dtype: str) -> Value:
    result = cast(apply("unit", hashes), as_dtype(dtype).name)
    floats(result)
    return result


def _part(shape: list[int], rows: list[int] | None) -> tuple[range, list[int]]:
    if not shape or min(shape) < 0:
        raise RuleError(f"every size must be known, but the shape is {shape}")
    if rows is not None and not (
        len(rows) == 3 and rows[0] >= 0 and rows[1] <= shape[0] and rows[2] > 0
    ):
        raise RuleError(f"{rows} is not a [start, stop, step] within {shape[0]} rows")
    chosen = range(*rows or [shape[0]])
    return chosen, [len(chosen), *shape[1:]]
