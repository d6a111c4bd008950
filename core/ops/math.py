"""Elementwise arithmetic, comparisons and logic."""

import operator
from collections.abc import Callable
from functools import partial, reduce

from headrace.core.errors import RuleError
from headrace.core.graph.values import Value
from headrace.core.ir.variable import as_dtype
from headrace.core.ops.registry import op
from headrace.core.ops.traced import sharing_lod
from headrace.core.primitives import elementwise
from headrace.core.primitives.basic import require, same_dtype, view
from headrace.core.primitives.elementwise import apply, clamp, equal, full, less, where


def sign(x: Value) -> Value:
    return elementwise.cast(less(0, x), x.dtype) - elementwise.cast(less(x, 0), x.dtype)


def _abs(x: Value) -> Value:
    return apply("abs", x) if x.is_float else apply("maximum", x, -x)


def _floor_divided(x: Value, y: Value) -> Value:
    if x.is_float:
        return apply("floor", x / y)
    if x.dtype == "bool":
        raise RuleError("there is no arithmetic on bool; use layers.cast")
    return where(equal(y, 0), 0, apply("quotient", x, where(equal(y, 0), 1, y)))


def truncated(x: Value, y: Value) -> Value:
    """The quotient, rounded towards 0."""
    return _floor_divided(_abs(x), _abs(y)) * sign(x) * sign(y)


def _power(x: Value, y: Value) -> Value:
    if x.is_float:
        return apply("pow", x, y)
    same_dtype(x, y)
    exact = apply("pow", elementwise.cast(x, "float64"), elementwise.cast(y, "float64"))
    return elementwise.cast(where(less(y, 0), exact, _round(exact)), x.dtype)


def _round(x: Value) -> Value:
    """Halves go away from 0. Adding 0.5 first would itself round."""
    whole = apply("floor", size := apply("abs", x))
    return sign(x) * where(less(size - whole, 0.5), whole, whole + 1)


BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "elementwise_add": partial(apply, "add"),
    "elementwise_sub": partial(apply, "sub"),
    "elementwise_mul": partial(apply, "mul"),
    "elementwise_div": lambda x, y: x / y if x.is_float else truncated(x, y),
    "elementwise_floordiv": truncated,
    "elementwise_mod": lambda x, y: x - _floor_divided(x, y) * y,
    "elementwise_pow": _power,
    "elementwise_max": partial(apply, "maximum"),
    "elementwise_min": partial(apply, "minimum"),
    "less_than": less,
    "less_equal": partial(apply, "less_equal"),
    "greater_than": lambda x, y: less(y, x),
    "greater_equal": lambda x, y: apply("less_equal", y, x),
    "equal": partial(apply, "equal"),
    "not_equal": partial(apply, "not_equal"),
    "logical_and": lambda x, y: apply("and", _truth(x), _truth(y)),
    "logical_or": lambda x, y: apply("or", _truth(x), _truth(y)),
    "logical_xor": lambda x, y: apply("not_equal", _truth(x), _truth(y)),
}
UNARY: dict[str, Callable[[Value], Value]] = {
    **{f: partial(apply, f) for f in ("relu", "sigmoid", "tanh", "softplus", "erf", "floor")},
    **{f: partial(apply, f) for f in ("exp", "log", "log1p", "sqrt")},
    **{f: partial(apply, f) for f in ("sin", "cos", "asin", "acos", "atan")},
    "abs": _abs,
    "sign": sign,
    "ceil": lambda x: 0 - apply("floor", -x),
    "round": _round,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "logsigmoid": lambda x: -apply("softplus", -x),
    "softsign": lambda x: x / (1 + apply("abs", x)),
    "tanh_shrink": lambda x: x - apply("tanh", x),
    "square": lambda x: x * x,
    "logical_not": lambda x: apply("equal", _truth(x), 0),
}


def _register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @op("X Y -> Out", name)
    def binary(x: Value, y: Value, *, axis: int = -1) -> Value:
        """`axis` is where the dims of `y` begin among those of `x`; -1 aligns them at the end."""
        if axis != -1:
            while y.dims[-1:] == (1,) and axis + len(y.dims) > len(x.dims):
                y = view(y, *y.dims[:-1])
            if not 0 <= axis <= len(x.dims) - len(y.dims):
                raise RuleError(f"{y} does not fit into {x} at axis {axis}")
            y = view(y, *y.dims, *(1,) * (len(x.dims) - len(y.dims) - axis))
        return sharing_lod(function(x, y), x, y)


def _register_unary(name: str, function: Callable[[Value], Value]) -> None:
    @op("X -> Out", name)
    def unary(x: Value) -> Value:
        return sharing_lod(function(x), x)


for _name, _binary in BINARY.items():
    _register_binary(_name, _binary)
for _name, _unary in UNARY.items():
    _register_unary(_name, _unary)


def _truth(x: Value) -> Value:
    if x.dtype != "bool":
        raise RuleError(f"it takes bool, not {x}")
    return x


@op("X -> Out")
def scale(
    x: Value, *, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> Value:
    if not bias:
        return sharing_lod(x * scale, x)
    return sharing_lod(x * scale + bias if bias_after_scale else (x + bias) * scale, x)


@op("X -> Out", "pow")
def power(x: Value, *, factor: float = 1.0) -> Value:
    if factor in (1, 2, 3, 4):
        return sharing_lod(reduce(operator.mul, [x] * int(factor)), x)
    return sharing_lod(apply("sqrt", x) if factor == 0.5 else _power(x, full(factor, x.dtype)), x)


@op("X -> Out")
def clip(x: Value, *, min: float, max: float) -> Value:
    if not min <= max:
        raise RuleError(f"min {min} must not be above max {max}")
    return sharing_lod(clamp(x, min, max), x)


@op("Condition X Y -> Out")
def select(condition: Value, x: Value, y: Value) -> Value:
    return sharing_lod(where(_truth(condition), x, y), condition, x, y)


@op("X -> Out")
def increment(x: Value, *, step: float = 1.0) -> Value:
    return sharing_lod(x + step, x)


@op("X -> Out")
def cast(x: Value, *, dtype: str) -> Value:
    return sharing_lod(elementwise.cast(x, as_dtype(dtype).name), x)


@op("X -> Out", "sum")
def sum_all(xs: list[Value]) -> Value:
    return sharing_lod(reduce(lambda total, x: total + require(x, *total.dims), xs), *xs)
