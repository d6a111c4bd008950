"""Elementwise layers and reductions."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Protocol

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
    def __call__(self, x: Variable, y: Variable, *, cond: Variable | None = None) -> Variable: ...


class _Logical(Protocol):
    def __call__(self, x: Variable, y: Variable, out: Variable | None = None) -> Variable: ...


class _Reduction(Protocol):
    def __call__(
        self,
        input: Variable,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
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
    def layer(x: Variable, y: Variable, *, cond: Variable | None = None) -> Variable:
        return call(op_type, x, y, out=cond)

    return layer


def _logical(op_type: str) -> _Logical:
    def layer(x: Variable, y: Variable, out: Variable | None = None) -> Variable:
        return call(op_type, x, y, out=out)

    return layer


def _reduction(op_type: str) -> _Reduction:
    def layer(
        input: Variable,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
    ) -> Variable:
        axes = [dim] if isinstance(dim, Integral) else dim
        return call(op_type, input, dim=axes, keep_dim=keep_dim, name=name)

    return layer


relu, sigmoid, tanh, softplus = map(_unary, ("relu", "sigmoid", "tanh", "softplus"))
exp, log, sqrt, abs, square = map(_unary, ("exp", "log", "sqrt", "abs", "square"))
log_softmax, mean = map(_unary, ("log_softmax", "mean"))
elementwise_add, elementwise_sub = map(_binary, ("elementwise_add", "elementwise_sub"))
elementwise_mul, elementwise_div = map(_binary, ("elementwise_mul", "elementwise_div"))
elementwise_max, elementwise_min = map(_binary, ("elementwise_max", "elementwise_min"))
less_than, less_equal = map(_comparison, ("less_than", "less_equal"))
greater_than, greater_equal = map(_comparison, ("greater_than", "greater_equal"))
equal, not_equal = map(_comparison, ("equal", "not_equal"))
logical_and, logical_or = map(_logical, ("logical_and", "logical_or"))
reduce_sum, reduce_mean = map(_reduction, ("reduce_sum", "reduce_mean"))


def logical_not(x: Variable, out: Variable | None = None) -> Variable:
    return call("logical_not", x, out=out)


def softmax(input: Variable, *, name: str | None = None) -> Variable:
    """Over the last axis."""
    return call("softmax", input, name=name)


def leaky_relu(x: Variable, alpha: float = 0.02, name: str | None = None) -> Variable:
    return call("leaky_relu", x, alpha=alpha, name=name)


def scale(
    x: Variable,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    scaled = call("scale", x, scale=scale, bias=bias, bias_after_scale=bias_after_scale, name=name)
    return activated(scaled, act)


def sums(input: Sequence[Variable], out: Variable | None = None) -> Variable:
    return call("sum", list(input), out=out)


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


def binary(op_type: str, x: object, y: object) -> Variable:
    """Python's operators on variables. One side may be a number."""
    for number, other in ((x, y), (y, x)):
        if isinstance(number, Real) and isinstance(other, Variable):
            if op_type == "elementwise_mul":
                return call("scale", other, scale=number)
            constant = call("fill_constant", shape=[1], dtype=other.dtype.name, value=number)
            x, y = (constant, y) if number is x else (x, constant)
    return call(op_type, variable(x, op_type), variable(y, op_type))
