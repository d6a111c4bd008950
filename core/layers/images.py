"""Convolution and pooling."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from headrace.core.errors import Origin, Site
from headrace.core.initializer import Normal
from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import activated, call, parameter, variable
from headrace.core.layers.shaping import transpose
from headrace.core.param_attr import ParamAttrLike

__all__ = ["adaptive_pool2d", "conv2d", "conv2d_transpose", "pool2d"]

_Pair: TypeAlias = int | Sequence[int]  # Down and across.
_Padding: TypeAlias = _Pair | str | Sequence[Sequence[int]]


def conv2d(
    input: Variable,
    num_filters: int,
    filter_size: _Pair,
    stride: _Pair = 1,
    padding: _Padding = 0,
    dilation: _Pair = 1,
    groups: int | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """`padding` is one size, two, [top, bottom, left, right], "SAME" or "VALID".

    As in Fluid, "SAME" takes the dilation to be 1.
    """
    images, groups = _Images("conv2d", input, data_format), groups or 1
    stem, size = name or unique_name.generate("conv2d"), _pair(filter_size)
    spread = Normal(0.0, math.sqrt(2 / max(images.channels * math.prod(size), 1)))
    shape = [num_filters, images.channels // groups, *size]
    filters = parameter(param_attr, stem, shape, input.dtype, spread)
    steps = {"strides": _pair(stride), "dilations": _pair(dilation), **images.padded(padding)}
    out = call("conv2d", images.x, filters, groups=groups, name=stem, **steps)
    return activated(images.restored(_biased(out, bias_attr, stem, num_filters)), act)


def conv2d_transpose(
    input: Variable,
    num_filters: int,
    output_size: _Pair | None = None,
    filter_size: _Pair | None = None,
    padding: _Padding = 0,
    stride: _Pair = 1,
    dilation: _Pair = 1,
    groups: int | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """Give `filter_size`, `output_size`, or both."""
    images, groups = _Images("conv2d_transpose", input, data_format), groups or 1
    steps = {"strides": _pair(stride), "dilations": _pair(dilation), **images.padded(padding)}
    if steps.pop("same") or num_filters % groups:
        raise images.site.error("it needs its padding as sizes, and equal groups of filters")
    # The output's size if the filters were a single pixel.
    least = (np.array(images.plane) - 1) * stride + 1 - np.reshape(steps["paddings"], (2, 2)).sum(1)
    if filter_size is not None:
        size = np.array(_pair(filter_size))
    elif output_size is not None:
        size = (np.array(output_size) - least) // dilation + 1
    else:
        raise images.site.error("it needs a filter_size or an output_size")
    steps["output_size"] = _pair(output_size or least + (size - 1) * dilation)
    stem = name or unique_name.generate("conv2d_transpose")
    shape = [images.channels, num_filters // groups, *size]
    filters = parameter(param_attr, stem, shape, input.dtype)
    out = call("conv2d_transpose", images.x, filters, groups=groups, name=stem, **steps)
    return activated(images.restored(_biased(out, bias_attr, stem, num_filters)), act)


def pool2d(
    input: Variable,
    pool_size: _Pair = -1,
    pool_type: str = "max",
    pool_stride: _Pair = 1,
    pool_padding: _Padding = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    """The "max" or "avg" of each window. Unless `exclusive`, an average counts the padding."""
    images = _Images("pool2d", input, data_format)
    if global_pooling:
        pool_size, pool_padding, ceil_mode = images.plane, 0, False
    out = call(
        "pool2d",
        images.x,
        pooling_type=pool_type,
        ksize=_pair(pool_size),
        strides=_pair(pool_stride),
        ceil_mode=ceil_mode and not isinstance(pool_padding, str),
        exclusive=exclusive,
        name=name,
        **images.padded(pool_padding),
    )
    return images.restored(out)


def adaptive_pool2d(
    input: Variable, pool_size: _Pair, pool_type: str = "max", *, name: str | None = None
) -> Variable:
    """Pools to images of `pool_size`."""
    size = _pair(pool_size)
    return call("adaptive_pool2d", input, pooling_type=pool_type, output_size=size, name=name)


class _Images:
    """A layer's input with its channels first, which is how the ops take it."""

    def __init__(self, layer: str, x: Variable, data_format: str) -> None:
        self.site = Site(layer, (variable(x, layer).name,), Origin.of_caller())
        if data_format not in ("NCHW", "NHWC"):
            raise self.site.error(f"data_format is 'NCHW' or 'NHWC', not {data_format!r}")
        if len(x.shape or ()) != 4 or -1 in (x.shape or ())[1:]:
            raise self.site.error(
                f"it takes a batch of images of known size, as {data_format}, not {x.describe()}"
            )
        self._last = data_format == "NHWC"
        self.x = transpose(x, [0, 3, 1, 2]) if self._last else x
        _, self.channels, *self.plane = self.x.shape or ()

    def restored(self, y: Variable) -> Variable:
        return transpose(y, [0, 2, 3, 1]) if self._last else y

    def padded(self, padding: _Padding) -> dict[str, Any]:
        if isinstance(padding, str):
            if padding.upper() not in ("SAME", "VALID"):
                raise self.site.error(f"the padding is 'SAME', 'VALID' or sizes, not {padding!r}")
            return {"paddings": [0] * 4, "same": padding.upper() == "SAME"}
        sizes = np.array(padding)
        if sizes.shape == (4, 2):  # A pair for each axis.
            if sizes[[0, 3 if self._last else 1]].any():
                raise self.site.error(f"{padding} pads the batch or the channels")
            sizes = sizes[1:3] if self._last else sizes[2:]
        return {"paddings": sizes.repeat(max(4 // max(sizes.size, 1), 1)).tolist(), "same": False}


def _pair(sizes: _Pair) -> list[int]:
    return list(sizes) if isinstance(sizes, Iterable) else [sizes, sizes]


def _biased(x: Variable, attr: ParamAttrLike, stem: str, channels: int) -> Variable:
    if attr is False:
        return x
    bias = parameter(attr, stem, [channels], x.dtype, is_bias=True)
    return call("elementwise_add", x, bias, axis=1, name=stem)
