"""Arithmetic, activations and reductions."""

from collections.abc import Callable
from functools import partial, reduce

from headrace.core.errors import RuleError
from headrace.core.graph.values import Value
from headrace.core.ir.variable import as_dtype
from headrace.core.ops.registry import op
from headrace.core.ops.traced import axis_of, sharing_lod
from headrace.core.primitives import elementwise
from headrace.core.primitives import reduce as reductions
from headrace.core.primitives.basic import matrix, require, view, with_lod
from headrace.core.primitives.elementwise import apply, less, where
from headrace.core.primitives.matmul import matmul

BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "elementwise_add": partial(apply, "add"),
    "elementwise_sub": partial(apply, "sub"),
    "elementwise_mul": partial(apply, "mul"),
    "elementwise_div": partial(apply, "div"),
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
}
UNARY: dict[str, Callable[[Value], Value]] = {
    **{
        f: partial(apply, f)
        for f in ("relu", "sigmoid", "tanh", "softplus", "exp", "log", "sqrt", "abs")
    },
    "square": lambda x: x * x,
    "logical_not": lambda x: apply("equal", _truth(x), 0),
}


def _register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @op("X Y -> Out", name)
    def binary(x: Value, y: Value, *, axis: int = -1) -> Value:
        """`axis` is where the dims of `y` begin among those of `x`; -1 aligns them at the end."""
        if axis != -1:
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
def leaky_relu(x: Value, *, alpha: float = 0.02) -> Value:
    return sharing_lod(where(less(0, x), x, x * alpha), x)


@op("X -> Out")
def scale(
    x: Value, *, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> Value:
    if not bias:
        return sharing_lod(x * scale, x)
    return sharing_lod(x * scale + bias if bias_after_scale else (x + bias) * scale, x)


@op("X -> Out")
def increment(x: Value, *, step: float = 1.0) -> Value:
    return sharing_lod(x + step, x)


@op("X -> Out")
def cast(x: Value, *, dtype: str) -> Value:
    return sharing_lod(elementwise.cast(x, as_dtype(dtype).name), x)


@op("X -> Out", "sum")
def sum_all(xs: list[Value]) -> Value:
    return sharing_lod(reduce(lambda total, x: total + require(x, *total.dims), xs), *xs)


@op("X Y -> Out")
def mul(x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Value:
    """The product of `x` and `y`, each flattened to a matrix at the given axis."""
    for operand, axis in ((x, x_num_col_dims), (y, y_num_col_dims)):
        if not 0 < axis < len(operand.dims):
            raise RuleError(f"{operand} cannot be made a matrix at axis {axis}")
    product = matmul(matrix(x, x_num_col_dims), matrix(y, y_num_col_dims))
    return with_lod(view(product, *x.dims[:x_num_col_dims], *y.dims[y_num_col_dims:]), x.lod)


@op("X -> Out")
def log_softmax(x: Value) -> Value:
    """Over the last axis."""
    if not x.dims or x.shape[-1] < 1:
        raise RuleError(f"the last axis of {x} must have a known size of at least 1")
    return sharing_lod(view(reductions.log_softmax(matrix(x, -1)), *x.dims), x)


@op("X -> Out")
def softmax(x: Value) -> Value:
    return sharing_lod(apply("exp", log_softmax(x)), x)


@op("X -> Out")
def mean(x: Value) -> Value:
    return reduce_mean(x)


@op("X -> Out")
def reduce_mean(x: Value, *, dim: list[int] | None = None, keep_dim: bool = False) -> Value:
    return _reduced(x, dim, keep_dim, reductions.mean_over)


@op("X -> Out")
def reduce_sum(x: Value, *, dim: list[int] | None = None, keep_dim: bool = False) -> Value:
    return _reduced(x, dim, keep_dim, reductions.sum_over)


def _reduced(
    x: Value, dim: list[int] | None, keep_dim: bool, over: Callable[[Value, set[int]], Value]
) -> Value:
    axes = {axis_of(x, axis) for axis in dim} if dim else set(range(len(x.dims)))
    result = over(x, axes)
    if not keep_dim:
        result = view(result, *([size for k, size in enumerate(x.dims) if k not in axes] or [1]))
    return with_lod(result, () if 0 in axes else x.lod)
