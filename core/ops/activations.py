"""Activations that have settings."""

import math

from headrace.core.errors import RuleError
from headrace.core.graph.values import Value
from headrace.core.ops.registry import op
from headrace.core.ops.traced import axis_of, sharing_lod
from headrace.core.primitives import reduce
from headrace.core.primitives.basic import matrix, view
from headrace.core.primitives.elementwise import apply, clamp, less, where
from headrace.core.primitives.layout import moved
from headrace.core.primitives.shares import mixing


@op("X -> Out")
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    axis = axis_of(x, axis)
    if x.dims[axis] == 0:
        raise RuleError(f"axis {axis} of {x} is empty")
    rows = moved(mixing(x, [axis]), axis, -1)
    result = view(reduce.log_softmax(matrix(rows, -1)), *rows.dims)
    return sharing_lod(moved(result, -1, axis), x)


@op("X -> Out")
def softmax(x: Value, *, axis: int = -1) -> Value:
    return sharing_lod(apply("exp", log_softmax(x, axis=axis)), x)


@op("X -> Out")
def leaky_relu(x: Value, *, alpha: float = 0.02) -> Value:
    return sharing_lod(where(less(0, x), x, x * alpha), x)


@op("X Alpha -> Out")
def prelu(x: Value, alpha: Value) -> Value:
    """The axes of `alpha` line up with the first of `x`. Any further ones have size 1."""
    alpha = view(alpha, *(alpha.dims + (1,) * len(x.dims))[: len(x.dims)])
    return sharing_lod(where(less(0, x), x, x * alpha), x)


@op("X -> Out")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    below = apply("exp", apply("minimum", 0, x)) - 1  # Clamped, so that its gradient is finite.
    return sharing_lod(where(less(0, x), x, below * alpha), x)


@op("X -> Out")
def selu(
    x: Value, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772
) -> Value:
    return sharing_lod(elu(x, alpha=alpha) * scale, x)


@op("X -> Out")
def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:
        curve = apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = apply("erf", x * math.sqrt(0.5))
    return sharing_lod(x * 0.5 * (1 + curve), x)


@op("X -> Out")
def swish(x: Value, *, beta: float = 1.0) -> Value:
    return sharing_lod(x * apply("sigmoid", x * beta), x)


@op("X -> Out")
def mish(x: Value, *, threshold: float = 20.0) -> Value:
    return sharing_lod(x * apply("tanh", where(less(threshold, x), x, apply("softplus", x))), x)


@op("X -> Out")
def relu6(x: Value, *, threshold: float = 6.0) -> Value:
    return sharing_lod(clamp(x, 0, threshold), x)


@op("X -> Out")
def brelu(x: Value, *, t_min: float = 0.0, t_max: float = 24.0) -> Value:
    return sharing_lod(clamp(x, t_min, t_max), x)


@op("X -> Out")
def soft_relu(x: Value, *, threshold: float = 40.0) -> Value:
    return sharing_lod(apply("softplus", clamp(x, -threshold, threshold)), x)


@op("X -> Out")
def stanh(x: Value, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Value:
    return sharing_lod(apply("tanh", x * scale_a) * scale_b, x)


@op("X -> Out")
def hard_sigmoid(x: Value, *, slope: float = 0.2, offset: float = 0.5) -> Value:
    return sharing_lod(clamp(x * slope + offset, 0, 1), x)


@op("X -> Out")
def hard_swish(
    x: Value, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Value:
    return sharing_lod(x * clamp(x + offset, 0, threshold) / scale, x)


@op("X -> Out")
def hard_shrink(x: Value, *, threshold: float = 0.5) -> Value:
    return sharing_lod(where(apply("less_equal", apply("abs", x), threshold), 0, x), x)


@op("X -> Out")
def softshrink(x: Value, *, alpha: float = 0.5) -> Value:
    return sharing_lod(apply("relu", x - alpha) - apply("relu", -alpha - x), x)


@op("X -> Out")
def thresholded_relu(x: Value, *, threshold: float = 1.0) -> Value:
    return sharing_lod(where(apply("less_equal", x, threshold), 0, x), x)
