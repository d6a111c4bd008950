"""Initializers. Calling one on a variable appends the op that gives it its first value."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from headrace.core.errors import ProgramError
from headrace.core.ir.variable import Variable

__all__ = [
    "MSRA",
    "Bilinear",
    "BilinearInitializer",
    "Constant",
    "ConstantInitializer",
    "Initializer",
    "MSRAInitializer",
    "Normal",
    "NormalInitializer",
    "NumpyArrayInitializer",
    "TruncatedNormal",
    "TruncatedNormalInitializer",
    "Uniform",
    "UniformInitializer",
    "Xavier",
    "XavierInitializer",
]


class Initializer:
    """The base of all initializers."""

    def __call__(self, variable: Variable) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(Initializer):
    """`value` throughout."""

    value: float = 0.0
    force_cpu: bool = False  # Ignored: the compiler decides.

    def __call__(self, variable: Variable) -> None:
        _append(variable, "fill_constant", value=self.value)


@dataclass(frozen=True)
class Uniform(Initializer):
    """Uniform from `low` to `high`."""

    low: float = -1.0
    high: float = 1.0
    seed: int = 0

    def __call__(self, variable: Variable) -> None:
        _append_random(variable, "uniform_random", min=self.low, max=self.high, seed=self.seed)


@dataclass(frozen=True)
class Normal(Initializer):
    """Normal, with mean `loc` and standard deviation `scale`."""

    loc: float = 0.0
    scale: float = 1.0
    seed: int = 0

    def __call__(self, variable: Variable) -> None:
        _append_random(variable, "gaussian_random", mean=self.loc, std=self.scale, seed=self.seed)


@dataclass(frozen=True)
class TruncatedNormal(Initializer):
    """A normal distribution without what is more than two deviations from its mean."""

    loc: float = 0.0
    scale: float = 1.0
    seed: int = 0

    def __call__(self, variable: Variable) -> None:
        attrs = {"mean": self.loc, "std": self.scale, "seed": self.seed}
        _append_random(variable, "truncated_gaussian_random", **attrs)


@dataclass(frozen=True)
class Xavier(Initializer):
    """Variance 2 / (fan_in + fan_out)."""

    uniform: bool = True
    fan_in: int | None = None
    fan_out: int | None = None
    seed: int = 0

    def __call__(self, variable: Variable) -> None:
        fan_in, fan_out = _fans(variable)
        variance = 2 / ((self.fan_in or fan_in) + (self.fan_out or fan_out))
        _with_variance(variance, self.uniform, self.seed)(variable)


@dataclass(frozen=True)
class MSRA(Initializer):
    """Variance 2 / fan_in."""

    uniform: bool = True
    fan_in: int | None = None
    seed: int = 0

    def __call__(self, variable: Variable) -> None:
        _with_variance(2 / (self.fan_in or _fans(variable)[0]), self.uniform, self.seed)(variable)


@dataclass(frozen=True)
class NumpyArrayInitializer(Initializer):
    """The given array, which has the parameter's shape."""

    value: ArrayLike

    def __call__(self, variable: Variable) -> None:
        if variable.is_hashed:
            raise ProgramError(
                f"an array cannot initialise the hash table {variable.name!r}; "
                "assign its rows with parameters[name][ids] = rows"
            )
        values = np.asarray(self.value, variable.dtype)
        variable.block.append_op("assign_value", {}, {"Out": variable}, {"values": values})


@dataclass(frozen=True)
class Bilinear(Initializer):
    """Every window of a filter is the kernel that upsamples by bilinear interpolation."""

    def __call__(self, variable: Variable) -> None:
        shape = variable.shape or ()
        if len(shape) != 4 or shape[2] != shape[3]:
            raise ProgramError(f"Bilinear needs a filter with square windows, not {variable!r}")
        factor = math.ceil(shape[3] / 2)
        centre = (2 * factor - 1 - factor % 2) / (2 * factor)
        ramp = 1 - abs(np.arange(shape[3]) / factor - centre)
        NumpyArrayInitializer(np.broadcast_to(np.outer(ramp, ramp), shape))(variable)


ConstantInitializer, UniformInitializer, NormalInitializer = Constant, Uniform, Normal
XavierInitializer, MSRAInitializer = Xavier, MSRA
TruncatedNormalInitializer, BilinearInitializer = TruncatedNormal, Bilinear


def _with_variance(variance: float, uniform: bool, seed: int) -> Initializer:
    limit = math.sqrt(3 * variance)
    return Uniform(-limit, limit, seed) if uniform else Normal(0.0, math.sqrt(variance), seed)


def _fans(variable: Variable) -> tuple[int, int]:
    """A matrix is [in, out]; a convolution's filter is [out, in, *window]."""
    shape = variable.shape or (1,)
    if len(shape) <= 2:
        return abs(shape[0]), shape[-1]  # One row of a hash table feeds each output.
    return shape[1] * math.prod(shape[2:]), shape[0] * math.prod(shape[2:])


def _append_random(variable: Variable, op_type: str, **attrs: Any) -> None:
    _append(variable, op_type, stream=variable.block.program.next_random_stream(), **attrs)


def _append(variable: Variable, op_type: str, **attrs: Any) -> None:
    attrs |= {"shape": variable.shape, "dtype": variable.dtype.name}
    inputs = {}
    if variable.is_hashed and variable.rows_of:
        op_type, inputs = "create_hash_column", {"Table": variable.rows_of}
    elif variable.is_hashed:
        op_type, attrs = "create_hash_table", attrs | {"fill": op_type}
    variable.block.append_op(op_type, inputs, {"Out": variable}, attrs)
