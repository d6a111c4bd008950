"""Layers that declare and fill tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from headrace.core.backends.base import HostArray
from headrace.core.errors import Origin, RuleError, Site
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.initializer import Constant, Initializer
from headrace.core.ir import unique_name
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.variable import Parameter, Variable, as_shape
from headrace.core.layers.helper import (
    Numbers,
    call,
    call_sized,
    current_block,
    dtype_name,
    has_variables,
    parameter,
    random_stream,
)
from headrace.core.param_attr import ParamAttrLike

__all__ = [
    "assign",
    "cast",
    "create_global_var",
    "create_parameter",
    "create_tensor",
    "data",
    "eye",
    "fill_constant",
    "fill_constant_batch_size_like",
    "gaussian_random",
    "linspace",
    "ones",
    "ones_like",
    "range",
    "uniform_random",
    "zeros",
    "zeros_like",
]


def data(
    name: str,
    shape: Iterable[int | None],
    append_batch_size: bool = True,
    dtype: DTypeLike = "float32",
    lod_level: int = 0,
    *,
    stop_gradient: bool = True,
) -> Variable:
    """An input. The batch is put in front of `shape`, unless that has an unknown size already."""
    with on_behalf_of(Site("data", (name,), Origin.of_caller())):
        if append_batch_size not in (True, False):
            raise RuleError(
                f"its third argument is append_batch_size; write dtype={append_batch_size!r}"
            )
        sizes = list(as_shape(shape))
        if append_batch_size and -1 not in sizes:
            sizes.insert(0, -1)
        if not sizes:
            raise RuleError("it needs at least one axis; a single number has the shape [1]")
        if lod_level < 0 or (lod_level and sizes[:1] != [-1]):
            raise RuleError(
                f"lod_level {lod_level} must be positive, with rows of unknown number, not {sizes}"
            )
    block = default_main_program().global_block()
    return block.create_var(
        name, sizes, dtype, lod_level=lod_level, is_data=True, stop_gradient=stop_gradient
    )


def create_parameter(
    shape: Iterable[int],
    dtype: DTypeLike,
    name: str | None = None,
    attr: ParamAttrLike = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    """A parameter of your own, to compute with as with any variable."""
    stem = unique_name.generate("create_parameter")
    return parameter(attr or name, stem, shape, dtype, default_initializer, is_bias)


def create_global_var(
    shape: Iterable[int],
    value: float,
    dtype: DTypeLike,
    persistable: bool = True,
    force_cpu: bool = False,
    name: str | None = None,
) -> Variable:
    """State that is not trained, such as a counter. It always persists."""
    return current_block().create_state(name, shape, dtype, Constant(value))


def fill_constant(
    shape: Numbers,
    dtype: DTypeLike,
    value: float,
    force_cpu: bool = False,
    out: Variable | None = None,
) -> Variable:
    """A tensor of `value`, written to `out` if that is given."""
    filling: dict[str, Any] = {"dtype": dtype_name(dtype), "value": value, "out": out}
    if has_variables(shape):
        return call_sized("fill_sized", numbers=shape, **filling)
    return call("fill_constant", shape=shape, **filling)


def zeros(shape: Numbers, dtype: DTypeLike, force_cpu: bool = False) -> Variable:
    return fill_constant(shape, dtype, 0)


def ones(shape: Numbers, dtype: DTypeLike, force_cpu: bool = False) -> Variable:
    return fill_constant(shape, dtype, 1)


def zeros_like(x: Variable, out: Variable | None = None) -> Variable:
    return call("fill_any_like", x, value=0, out=out)


def ones_like(x: Variable, out: Variable | None = None) -> Variable:
    return call("fill_any_like", x, value=1, out=out)


def fill_constant_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    dtype: DTypeLike,
    value: float,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    force_cpu: bool = False,
) -> Variable:
    """`fill_constant`, with axis `output_dim_idx` as long as the input's `input_dim_idx`."""
    axes: dict[str, Any] = {"input_dim_idx": input_dim_idx, "output_dim_idx": output_dim_idx}
    return call(
        "fill_constant_batch_size_like",
        input,
        shape=shape,
        dtype=dtype_name(dtype),
        value=value,
        **axes,
    )


def uniform_random(
    shape: Sequence[int],
    dtype: DTypeLike = "float32",
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
) -> Variable:
    """Uniform numbers: new ones in each run, and the same on every trainer."""
    return call(
        "uniform_random",
        stream=random_stream(),
        shape=shape,
        dtype=dtype_name(dtype),
        min=min,
        max=max,
        seed=seed,
    )


def gaussian_random(
    shape: Sequence[int],
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: DTypeLike = "float32",
) -> Variable:
    """Normal numbers: new ones in each run, and the same on every trainer."""
    return call(
        "gaussian_random",
        stream=random_stream(),
        shape=shape,
        dtype=dtype_name(dtype),
        mean=mean,
        std=std,
        seed=seed,
    )


def range(start: Any, end: Any, step: Any, dtype: DTypeLike) -> Variable:
    """If a variable is among the three, all must be integers."""
    if has_variables([start, end, step]):
        return call_sized("range_sized", numbers=[start, end, step], dtype=dtype_name(dtype))
    return call("range", start=start, end=end, step=step, dtype=dtype_name(dtype))


def linspace(start: float, stop: float, num: int, dtype: DTypeLike) -> Variable:
    """`num` evenly spaced numbers, from `start` to `stop` inclusive."""
    return assign(np.linspace(start, stop, num, dtype=dtype))


def eye(
    num_rows: int,
    num_columns: int | None = None,
    batch_shape: Sequence[int] | None = None,
    dtype: DTypeLike = "float32",
) -> Variable:
    """The identity matrix, repeated over `batch_shape`."""
    return assign(np.tile(np.eye(num_rows, num_columns, dtype=dtype), [*(batch_shape or ()), 1, 1]))


def create_tensor(dtype: DTypeLike, name: str | None = None, persistable: bool = False) -> Variable:
    """A variable for `assign` to write."""
    if persistable:
        raise ValueError("state needs a shape and a first value; use create_global_var")
    return current_block().create_var(name, dtype=dtype)


def assign(input: Variable | HostArray, output: Variable | None = None) -> Variable:
    """A copy of a variable or of a NumPy array, written to `output` if that is given."""
    if isinstance(input, np.ndarray):
        return call("assign_value", values=input, out=output)
    return call("assign", input, out=output)


def cast(x: Variable, dtype: DTypeLike) -> Variable:
    """Floats become integers by rounding towards 0, and bool by `x != 0`."""
    return call("cast", x, dtype=dtype_name(dtype))
