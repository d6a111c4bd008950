"""The dialect's functions on the CPU.

libm's exp and tanh are calls, which stop a loop from vectorising. For float32 they are
polynomials here, within 4 ulp; float64 keeps libm.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import overload
from numpy import float32

from headrace.core.backends.cpu.intrinsics import extreme, identity, multiply_add, power_of_two
from headrace.core.kernels import dialect
from headrace.core.kernels.dialect import Scalar

_OPTIONS: dict[str, Any] = {
    "forceinline": True,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "fastmath": False,  # A summing kernel would otherwise pass `reassoc` down to these.
}
_inlined: Callable[[Callable[..., Scalar]], Callable[..., Scalar]] = numba.njit(**_OPTIONS)

_LOG2_E = float32(1 / math.log(2))
_LN2_HIGH = float32(0.693359375)  # Nine bits, so that its multiples are exact.
_LN2_LOW = float32(math.log(2) - 0.693359375)


@_inlined
def _reduce(x: Scalar) -> Scalar:
    """Return (n, p) with exp(x) = 2**n * (1 + p)."""
    n = np.rint(x * _LOG2_E)
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    series = multiply_add(r, float32(1 / 5040), float32(1 / 720))
    series = multiply_add(r, series, float32(1 / 120))
    series = multiply_add(r, series, float32(1 / 24))
    series = multiply_add(r, series, float32(1 / 6))
    series = multiply_add(r, series, float32(1 / 2))
    return n, multiply_add(r * r, series, r)


@_inlined
def _clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    x = float32(low) if x < float32(low) else x
    return float32(high) if x > float32(high) else x


def _exp32(x: Scalar) -> Scalar:
    n, p = _reduce(_clamp(x, -104.0, 89.0))
    half = np.rint(n * float32(0.5))  # Two factors reach both infinity and zero.
    return (float32(1) + p) * power_of_two(half) * power_of_two(n - half)


def _sigmoid32(x: Scalar) -> Scalar:
    n, p = _reduce(_clamp(-x, -87.0, 88.5))  # At the top, 2**n is infinite and the result 0.
    return float32(1) / multiply_add(float32(1) + p, power_of_two(n), float32(1))


def _tanh32(x: Scalar) -> Scalar:
    n, p = _reduce(_clamp(x + x, -20.0, 20.0))
    scale = power_of_two(n)
    expm1 = multiply_add(scale, p, scale - float32(1))
    return expm1 / (expm1 + float32(2))


def _by_type(single: Callable[[Scalar], Scalar], double: Callable[[Scalar], Scalar]) -> Any:
    def function(x: Scalar) -> Scalar:
        return double(x)

    def choose(x: Scalar) -> Scalar:
        return single if x == types.float32 else double

    overload(function, jit_options=_OPTIONS, strict=False)(choose)
    return function


_TYPES = "float32", "float64", "int32", "int64", "uint64"
_LIBM = "log", "log1p", "sqrt", "cos", "sin", "asin", "acos", "atan", "floor", "ceil", "pow", "fabs"
DIALECT = {
    **{name: getattr(dialect, name) for name in (*_TYPES, *_LIBM)},
    "erf": math.erf,
    "mix": _inlined(dialect.mix),
    "lane_sum": identity,
    "lane_max": identity,
    "maximum": extreme(">"),
    "running_maximum": extreme(">", "llvm.maximum"),
    "minimum": extreme("<"),
    "exp": _by_type(_exp32, lambda x: math.exp(x)),
    "tanh": _by_type(_tanh32, lambda x: math.tanh(x)),
    "sigmoid": _by_type(_sigmoid32, lambda x: 1 / (1 + math.exp(-x))),
}
