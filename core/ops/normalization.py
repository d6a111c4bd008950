"""Ops that bring values to a standard mean, variance or length."""

from headrace.core.errors import RuleError
from headrace.core.graph.values import Dim, Value
from headrace.core.ops.registry import op
from headrace.core.ops.traced import axis_of, sharing_lod
from headrace.core.primitives.basic import floats, product, require, view
from headrace.core.primitives.elementwise import apply, full, less, where
from headrace.core.primitives.reduce import SumOfShare, mean_over, sum_over
from headrace.core.primitives.shares import on_share


@op("X Scale Bias -> Y")
def layer_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    axis = axis_of(x, begin_norm_axis)
    normal = _standardised(x, axis, epsilon)
    return sharing_lod(_affine(normal, scale, bias, *x.dims[axis:]), x)


@op("X Scale Bias -> Y")
def group_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
) -> Value:
    """The channels are axis 1."""
    channels = x.shape[axis_of(x, 1)]
    if groups < 1 or channels < 1 or channels % groups:
        raise RuleError(f"the channels of {x} do not divide into {groups} groups")
    grouped = view(x, x.dims[0], groups, product((channels // groups, *x.dims[2:])))
    normal = view(_standardised(grouped, 2, epsilon), *x.dims)
    return sharing_lod(_affine(normal, scale, bias, *_per_channel(x, 1)), x)


@op("X Mean Variance Scale Bias -> MeanOut VarianceOut Y")
def batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    is_test: bool = False,
    channel_axis: int = 1,
) -> tuple[Value | None, Value | None, Value]:
    """In training it uses the statistics of this trainer's share, and moves the running ones."""
    floats(x)
    axis = axis_of(x, channel_axis)
    dims = _per_channel(x, axis)

    def finished(centred: Value, spread: Value) -> Value:
        factor = _affine(1 / apply("sqrt", spread + epsilon), scale, None, *dims)
        return sharing_lod(_affine(centred * factor, None, bias, *dims), x)

    if is_test:
        return None, None, finished(x - _shaped(mean, *dims), _shaped(variance, *dims))

    others = [k for k in range(len(x.dims)) if k != axis]
    count = full(product(x.dims[k] for k in others), x.dtype)

    def average(values: Value) -> Value:
        return view(sum_over(values, others, SumOfShare) / apply("maximum", count, 1), *dims)

    def running(old: Value, new: Value) -> Value:
        new = require(view(new, dims[0]), *old.dims)
        return where(less(0, count), old * momentum + new * (1 - momentum), old)

    centre = average(on_share(x))
    centred = x - centre
    spread = average(centred * centred)
    return running(mean, centre), running(variance, spread), finished(centred, spread)


@op("X -> Out")
def l2_normalize(x: Value, *, axis: int, epsilon: float = 1e-12) -> Value:
    squares = sum_over(x * x, [axis_of(x, axis)])
    return sharing_lod(x / apply("sqrt", squares + epsilon), x)


def _standardised(x: Value, axis: int, epsilon: float) -> Value:
    """Over all axes from `axis` on."""
    axes = range(axis, len(x.dims))
    centred = x - mean_over(x, axes)
    return centred * (1 / apply("sqrt", mean_over(centred * centred, axes) + epsilon))


def _affine(x: Value, scale: Value | None, bias: Value | None, *dims: Dim) -> Value:
    x = x if scale is None else x * _shaped(scale, *dims)
    return x if bias is None else x + _shaped(bias, *dims)


def _per_channel(x: Value, axis: int) -> tuple[Dim, ...]:
    return x.dims[axis], *(1 for _ in x.dims[axis + 1 :])


def _shaped(vector: Value, *dims: Dim) -> Value:
    return view(require(vector, product(dims)), *dims)
