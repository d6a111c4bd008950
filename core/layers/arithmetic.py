"""Elementwise layers and products."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Protocol

import numpy as np

from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import activated, call, variable


class _Unary(Protocol):
    def __call__(self, x: Variable, name: str | None = None) -> Variable: ...


class _Binary(Protocol):
    def __call__(
        self,
        x: Variable,
        y: Variable,
        axis: int = -1,
        act: str | None = None,
        name: str | None = None,
    ) -> Variable: ...


class _Comparison(Protocol):
    def __call__(self, x: Variable, y: Variable, cond: Variable | None = None) -> Variable: ...


class _Logical(Protocol):
    def __call__(
        self, x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
    ) -> Variable: ...


def _unary(op_type: str) -> _Unary:
    def layer(x: Variable, name: str | None = None) -> Variable:
        return call(op_type, x, name=name)

    return layer


def _binary(op_type: str) -> _Binary:
    def layer(
        x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Variable:
        return activated(call(op_type, x, y, axis=axis, name=name), act)

    return layer


def _comparison(op_type: str) -> _Comparison:
    def layer(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
        return call(op_type, x, y, out=cond)

    return layer


def _logical(op_type: str) -> _Logical:
    def layer(
        x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
    ) -> Variable:
        return call(op_type, x, y, out=out, name=name)

    return layer


relu, sigmoid, tanh, softplus = map(_unary, ("relu", "sigmoid", "tanh", "softplus"))
exp, log, sqrt, abs, square = map(_unary, ("exp", "log", "sqrt", "abs", "square"))
sin, cos, asin, acos, atan = map(_unary, ("sin", "cos", "asin", "acos", "atan"))
floor, ceil, round, sign = map(_unary, ("floor", "ceil", "round", "sign"))
log1p, erf, reciprocal, rsqrt = map(_unary, ("log1p", "erf", "reciprocal", "rsqrt"))
logsigmoid, softsign, tanh_shrink = map(_unary, ("logsigmoid", "softsign", "tanh_shrink"))
elementwise_mod, elementwise_pow = map(_binary, ("elementwise_mod", "elementwise_pow"))
elementwise_floordiv = _binary("elementwise_floordiv")
elementwise_add, elementwise_sub = map(_binary, ("elementwise_add", "elementwise_sub"))
elementwise_mul, elementwise_div = map(_binary, ("elementwise_mul", "elementwise_div"))
elementwise_max, elementwise_min = map(_binary, ("elementwise_max", "elementwise_min"))
less_equal = _comparison("less_equal")
greater_than, greater_equal = map(_comparison, ("greater_than", "greater_equal"))
equal, not_equal = map(_comparison, ("equal", "not_equal"))
logical_and, logical_or, logical_xor = map(_logical, ("logical_and", "logical_or", "logical_xor"))


def less_than(
    x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None
) -> Variable:
    if isinstance(force_cpu, Variable):
        raise TypeError("the third argument of less_than is force_cpu; write cond=")
    return call("less_than", x, y, out=cond)


def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    return call("logical_not", x, out=out, name=name)


def pow(x: Variable, factor: float | Variable = 1.0, name: str | None = None) -> Variable:
    if isinstance(factor, Variable):
        return elementwise_pow(x, factor, name=name)
    return call("pow", x, factor=factor, name=name)


def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    return call("clip", x, min=min, max=max, name=name)


def clamp(
    input: Variable,
    min: float | None = None,
    max: float | None = None,
    output: Variable | None = None,
    name: str | None = None,
) -> Variable:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return call("clip", input, min=low, max=high, out=output, name=name)


def scale(
    x: Variable,
    scale: float | Variable = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """scale * x + bias, or scale * (x + bias) if not `bias_after_scale`."""
    if isinstance(scale, Variable):
        return activated(x * scale + bias if bias_after_scale else (x + bias) * scale, act)
    scaled = call("scale", x, scale=scale, bias=bias, bias_after_scale=bias_after_scale, name=name)
    return activated(scaled, act)


def sums(input: Sequence[Variable], out: Variable | None = None) -> Variable:
    """The elementwise sum of a list of tensors."""
    return call("sum", list(input), out=out)


def sum(x: Variable | Sequence[Variable]) -> Variable:
    """Of several tensors, element by element. `reduce_sum` adds up the elements of one."""
    return sums([x] if isinstance(x, Variable) else x)


def mul(
    x: Variable,
    y: Variable,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    name: str | None = None,
) -> Variable:
    """The matrix product of `x` and `y`, each flattened to a matrix at the given axis."""
    return call(
        "mul", x, y, x_num_col_dims=x_num_col_dims, y_num_col_dims=y_num_col_dims, name=name
    )


def matmul(
    x: Variable,
    y: Variable,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Variable:
    """The matrix product over the last two axes. The other axes broadcast."""
    return call(
        "matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y, alpha=alpha, name=name
    )


def bmm(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """The product of each pair of matrices in two stacks."""
    return matmul(x, y, name=name)


def dot(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """Over the last axis, which stays as size 1."""
    return call("reduce_sum", x * y, dim=[-1], keep_dim=True, name=name)


def cos_sim(X: Variable, Y: Variable) -> Variable:
    """The cosine between each row of `X` and the same row of `Y`, or its only row."""
    return call("cos_sim", X, Y)


def binary(op_type: str, x: object, y: object) -> Variable:
    """Python's operators on variables. One side may be a number."""
    if op_type == "elementwise_pow" and isinstance(y, Real):
        return call("pow", x, factor=y)
    for number, other in ((x, y), (y, x)):
        if isinstance(number, Real) and isinstance(other, Variable):
            if op_type == "elementwise_mul":
                return call("scale", other, scale=number)
            constant = call("fill_constant", shape=[1], dtype=other.dtype.name, value=number)
            x, y = (constant, y) if number is x else (x, constant)
    left, right = variable(x, op_type), variable(y, op_type)
    # Fluid gives the right side the left's dtype. Doing so to a float would drop its fraction.
    if left.dtype != right.dtype and (
        left.dtype.kind == "f" or np.can_cast(right.dtype, left.dtype)
    ):
        right = right.astype(left.dtype)
    return call(op_type, left, right)
