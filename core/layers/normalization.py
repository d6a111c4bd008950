"""Layers that bring values to a standard mean, variance or length."""

import math

from headrace.core.errors import Origin, Site
from headrace.core.initializer import Constant
from headrace.core.ir import unique_name
from headrace.core.ir.variable import Parameter, Variable
from headrace.core.layers.arithmetic import clamp, sqrt, square
from headrace.core.layers.helper import (
    activated,
    call,
    current_block,
    parameter,
    temporary,
    variable,
)
from headrace.core.layers.reductions import reduce_sum
from headrace.core.layers.shaping import transpose
from headrace.core.param_attr import ParamAttr, ParamAttrLike

__all__ = [
    "batch_norm",
    "clip_by_norm",
    "group_norm",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
]


def batch_norm(
    input: Variable,
    act: str | None = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Variable:
    """Standardises each channel over the batch or, in a test, by running statistics.

    Under a launch each trainer standardises its own share, and the running statistics move by the
    mean of the trainers' ones.
    """
    axis = _channel_axis(data_layout)
    size, stem = _size("batch_norm", input, axis), name or unique_name.generate("batch_norm")
    scale, bias = _affine(stem, input, size, param_attr, bias_attr)
    mean, variance = (
        parameter(ParamAttr(name=own, trainable=False), stem, [size], input.dtype, Constant(start))
        for own, start in ((moving_mean_name, 0.0), (moving_variance_name, 1.0))
    )
    frozen, out = is_test or use_global_stats, temporary(stem)
    current_block().append_op(
        "batch_norm",
        {"X": input, "Scale": scale, "Bias": bias, "Mean": mean, "Variance": variance},
        {"Y": out} if frozen else {"Y": out, "MeanOut": mean, "VarianceOut": variance},
        {"momentum": momentum, "epsilon": epsilon, "is_test": frozen, "channel_axis": axis},
    )
    return activated(out, act)


def layer_norm(
    input: Variable,
    scale: bool = True,
    shift: bool = True,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """Standardises over all axes from `begin_norm_axis` on."""
    size = _size("layer_norm", input, begin_norm_axis, onwards=True)
    stem = name or unique_name.generate("layer_norm")
    affine = _affine(stem, input, size, scale and param_attr, shift and bias_attr)
    out = call(
        "layer_norm", input, *affine, begin_norm_axis=begin_norm_axis, epsilon=epsilon, name=stem
    )
    return activated(out, act)


def group_norm(
    input: Variable,
    groups: int,
    epsilon: float = 1e-5,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    act: str | None = None,
    data_layout: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Standardises each group of each sample's channels.

    As in Fluid, it has a scale only if `param_attr` is given, and a bias only if `bias_attr` is.
    """
    axis = _channel_axis(data_layout)
    size, stem = _size("group_norm", input, axis), name or unique_name.generate("group_norm")
    affine = _affine(stem, input, size, param_attr or False, bias_attr or False)
    last = len(input.shape or ()) - 1
    x = input if axis == 1 else transpose(input, [0, last, *range(1, last)])
    out = call("group_norm", x, *affine, groups=groups, epsilon=epsilon, name=stem)
    return activated(out if axis == 1 else transpose(out, [0, *range(2, last + 1), 1]), act)


def instance_norm(
    input: Variable,
    epsilon: float = 1e-5,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    name: str | None = None,
) -> Variable:
    """Normalises each channel of each sample by its own mean and variance."""
    channels, stem = _size("instance_norm", input, 1), name or unique_name.generate("instance_norm")
    affine = _affine(stem, input, channels, param_attr, bias_attr)
    return call("group_norm", input, *affine, groups=channels, epsilon=epsilon, name=stem)


def l2_normalize(
    x: Variable, axis: int, epsilon: float = 1e-12, name: str | None = None
) -> Variable:
    """x / sqrt(sum of x² along the axis + epsilon)."""
    return call("l2_normalize", x, axis=axis, epsilon=epsilon, name=name)


def clip_by_norm(x: Variable, max_norm: float, name: str | None = None) -> Variable:
    """`x`, scaled down if the root of the sum of all its squares is above `max_norm`."""
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}")
    return x * (max_norm / sqrt(clamp(reduce_sum(square(x)), max_norm**2), name))


def _channel_axis(data_layout: str) -> int:
    if data_layout not in ("NCHW", "NHWC"):
        raise ValueError(f"data_layout is 'NCHW' or 'NHWC', not {data_layout!r}")
    return 1 if data_layout == "NCHW" else -1


def _size(layer: str, x: Variable, axis: int, onwards: bool = False) -> int:
    """That of an axis, or of all axes from it on together."""
    sizes = (variable(x, layer).shape or ())[axis:][: None if onwards else 1]
    if not sizes or -1 in sizes or x.dtype.kind != "f":
        problem = f"it takes floats whose size at axis {axis} is known, not {x.describe()}"
        raise Site(layer, (x.name,), Origin.of_caller()).error(problem)
    return math.prod(sizes)


def _affine(
    stem: str, x: Variable, size: int, scale: ParamAttrLike, bias: ParamAttrLike
) -> tuple[Parameter | None, Parameter | None]:
    return (
        None if scale is False else parameter(scale, stem, [size], x.dtype, Constant(1.0)),
        None if bias is False else parameter(bias, stem, [size], x.dtype, is_bias=True),
    )
