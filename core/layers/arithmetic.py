"""Elementwise layers and products."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Protocol

import numpy as np

from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import activated, call, named, variable

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "bmm",
    "ceil",
    "clamp",
    "clip",
    "cos",
    "cos_sim",
    "dot",
    "elementwise_add",
    "elementwise_div",
    "elementwise_floordiv",
    "elementwise_max",
    "elementwise_min",
    "elementwise_mod",
    "elementwise_mul",
    "elementwise_pow",
    "elementwise_sub",
    "equal",
    "erf",
    "exp",
    "floor",
    "greater_equal",
    "greater_than",
    "less_equal",
    "less_than",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsigmoid",
    "matmul",
    "mul",
    "not_equal",
    "pow",
    "reciprocal",
    "relu",
    "round",
    "rsqrt",
    "scale",
    "sigmoid",
    "sign",
    "sin",
    "softplus",
    "softsign",
    "sqrt",
    "square",
    "sum",
    "sums",
    "tanh",
    "tanh_shrink",
]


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


def _unary(op_type: str, doc: str = "") -> _Unary:
    def layer(x: Variable, name: str | None = None) -> Variable:
        return call(op_type, x, name=name)

    return named(layer, op_type, doc)


def _binary(op_type: str, doc: str) -> _Binary:
    def layer(
        x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Variable:
        return activated(call(op_type, x, y, axis=axis, name=name), act)

    return named(layer, op_type, doc)


def _comparison(op_type: str, formula: str) -> _Comparison:
    def layer(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
        return call(op_type, x, y, out=cond)

    return named(layer, op_type, f"{formula}, as bool. It is written to `cond` if that is given.")


def _logical(op_type: str) -> _Logical:
    def layer(
        x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
    ) -> Variable:
        return call(op_type, x, y, out=out, name=name)

    return named(layer, op_type)


exp, log, sqrt, abs, square = map(_unary, ("exp", "log", "sqrt", "abs", "square"))
sin, cos, asin, acos, atan = map(_unary, ("sin", "cos", "asin", "acos", "atan"))
tanh, erf, floor, ceil = map(_unary, ("tanh", "erf", "floor", "ceil"))
relu = _unary("relu", "max(x, 0).")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
logsigmoid = _unary("logsigmoid", "log(sigmoid(x)), with no underflow.")
softplus = _unary("softplus", "log(1 + exp(x)), with no overflow.")
softsign = _unary("softsign", "x / (1 + abs(x)).")
tanh_shrink = _unary("tanh_shrink", "x - tanh(x).")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
reciprocal = _unary("reciprocal", "1 / x.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
round = _unary("round", "The nearest whole number. Halves go away from 0.")
sign = _unary("sign", "-1, 0 or 1.")
elementwise_add = _binary(
    "elementwise_add", "x + y. In all of these, `axis` is where the axes of `y` begin among x's."
)
elementwise_sub = _binary("elementwise_sub", "x - y.")
elementwise_mul = _binary("elementwise_mul", "x * y.")
elementwise_div = _binary("elementwise_div", "x / y. Of integers: towards 0, and 0 if y is.")
elementwise_floordiv = _binary("elementwise_floordiv", "x / y, rounded towards 0 as in Fluid.")
elementwise_mod = _binary("elementwise_mod", "x - floor(x / y) * y, which has the sign of y.")
elementwise_pow = _binary("elementwise_pow", "x ** y.")
elementwise_max = _binary("elementwise_max", "The larger. At a tie `y` gets the gradient.")
elementwise_min = _binary("elementwise_min", "The smaller. At a tie `y` gets the gradient.")
less_equal = _comparison("less_equal", "x <= y")
greater_than = _comparison("greater_than", "x > y")
greater_equal = _comparison("greater_equal", "x >= y")
equal = _comparison("equal", "x == y")
not_equal = _comparison("not_equal", "x != y")
logical_and, logical_or, logical_xor = map(_logical, ("logical_and", "logical_or", "logical_xor"))


def less_than(
    x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None
) -> Variable:
    """x < y, as bool. It is written to `cond` if that is given."""
    if isinstance(force_cpu, Variable):
        raise TypeError("the third argument of less_than is force_cpu; write cond=")
    return call("less_than", x, y, out=cond)


def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    return call("logical_not", x, out=out, name=name)


def pow(x: Variable, factor: float | Variable = 1.0, name: str | None = None) -> Variable:
    """x ** factor."""
    if isinstance(factor, Variable):
        return elementwise_pow(x, factor, name=name)
    return call("pow", x, factor=factor, name=name)


def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    """x, kept from `min` to `max`. At a bound and beyond it, no gradient flows."""
    return call("clip", x, min=min, max=max, name=name)


def clamp(
    input: Variable,
    min: float | None = None,
    max: float | None = None,
    output: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """`clip`, where either bound may be left out."""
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
