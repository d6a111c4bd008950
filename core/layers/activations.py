"""Activations that have settings. Each can also be named as a layer's `act`."""

from numpy.typing import DTypeLike

from headrace.core.initializer import Constant
from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import call, parameter, variable
from headrace.core.param_attr import ParamAttrLike

__all__ = [
    "brelu",
    "elu",
    "gelu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "log_softmax",
    "mish",
    "prelu",
    "relu6",
    "selu",
    "soft_relu",
    "softmax",
    "softshrink",
    "stanh",
    "swish",
    "thresholded_relu",
]


def softmax(
    input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1
) -> Variable:
    """exp(x) / sum(exp(x)) along `axis`."""
    if not isinstance(use_cudnn, bool):
        raise TypeError(f"the second argument of softmax is use_cudnn; write axis={use_cudnn!r}")
    return call("softmax", input, axis=axis, name=name)


def log_softmax(
    input: Variable,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Variable:
    """The logarithm of softmax, with no underflow."""
    return call(
        "log_softmax", input if dtype is None else input.astype(dtype), axis=axis, name=name
    )


def prelu(
    x: Variable, mode: str, param_attr: ParamAttrLike = None, name: str | None = None
) -> Variable:
    """A leaky ReLU whose slope is learnt: one for "all", or for each "channel" or "element"."""
    sizes = (variable(x, "prelu").shape or ())[1:]
    shapes = {"all": [1], "channel": [1, *sizes[:1], 1, 1], "element": [1, *sizes]}
    if mode not in shapes:
        raise ValueError(f"the mode of prelu is one of {list(shapes)}, not {mode!r}")
    stem = name or unique_name.generate("prelu")
    slope = parameter(param_attr, stem, shapes[mode], x.dtype, Constant(0.25))
    return call("prelu", x, slope, name=stem)


def leaky_relu(x: Variable, alpha: float = 0.02, name: str | None = None) -> Variable:
    """x above 0, and alpha * x below."""
    return call("leaky_relu", x, alpha=alpha, name=name)


def elu(x: Variable, alpha: float = 1.0, name: str | None = None) -> Variable:
    """x above 0, and alpha * (exp(x) - 1) below."""
    return call("elu", x, alpha=alpha, name=name)


def selu(
    x: Variable, scale: float | None = None, alpha: float | None = None, name: str | None = None
) -> Variable:
    """scale * elu(x, alpha), by default with the self-normalising constants."""
    return call("selu", x, scale=scale, alpha=alpha, name=name)


def gelu(x: Variable, approximate: bool = False, name: str | None = None) -> Variable:
    """x times the normal distribution function of x; `approximate` takes the tanh form."""
    return call("gelu", x, approximate=approximate, name=name)


def swish(x: Variable, beta: float = 1.0, name: str | None = None) -> Variable:
    """x * sigmoid(beta * x)."""
    return call("swish", x, beta=beta, name=name)


def mish(x: Variable, threshold: float = 20.0, name: str | None = None) -> Variable:
    """x * tanh(softplus(x)). Above `threshold`, softplus(x) is taken as x."""
    return call("mish", x, threshold=threshold, name=name)


def relu6(x: Variable, threshold: float = 6.0, name: str | None = None) -> Variable:
    """x, clipped to [0, threshold]."""
    return call("relu6", x, threshold=threshold, name=name)


def brelu(
    x: Variable, t_min: float = 0.0, t_max: float = 24.0, name: str | None = None
) -> Variable:
    """x, clipped to [t_min, t_max]."""
    return call("brelu", x, t_min=t_min, t_max=t_max, name=name)


def soft_relu(x: Variable, threshold: float = 40.0, name: str | None = None) -> Variable:
    """softplus of x, once that is clipped to [-threshold, threshold]."""
    return call("soft_relu", x, threshold=threshold, name=name)


def stanh(
    x: Variable, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None
) -> Variable:
    """scale_b * tanh(scale_a * x)."""
    return call("stanh", x, scale_a=scale_a, scale_b=scale_b, name=name)


def hard_sigmoid(
    x: Variable, slope: float = 0.2, offset: float = 0.5, name: str | None = None
) -> Variable:
    """slope * x + offset, clipped to [0, 1]."""
    return call("hard_sigmoid", x, slope=slope, offset=offset, name=name)


def hard_swish(
    x: Variable,
    threshold: float = 6.0,
    scale: float = 6.0,
    offset: float = 3.0,
    name: str | None = None,
) -> Variable:
    """x * clip(x + offset, 0, threshold) / scale."""
    return call("hard_swish", x, threshold=threshold, scale=scale, offset=offset, name=name)


def hard_shrink(x: Variable, threshold: float | None = None, name: str | None = None) -> Variable:
    """0 within `threshold` (by default 0.5) of 0, and x elsewhere."""
    return call("hard_shrink", x, threshold=threshold, name=name)


def softshrink(x: Variable, alpha: float | None = None, name: str | None = None) -> Variable:
    """x moved towards 0 by at most `alpha`, by default 0.5."""
    return call("softshrink", x, alpha=alpha, name=name)


def thresholded_relu(
    x: Variable, threshold: float | None = None, name: str | None = None
) -> Variable:
    """x above `threshold` (by default 1), and 0 elsewhere."""
    return call("thresholded_relu", x, threshold=threshold, name=name)
