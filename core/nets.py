"""Common combinations of layers."""

from collections.abc import Sequence
from typing import Any

from headrace.core import layers
from headrace.core.errors import Origin, Site
from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import variable
from headrace.core.param_attr import ParamAttrLike

__all__ = [
    "glu",
    "img_conv_group",
    "scaled_dot_product_attention",
    "sequence_conv_pool",
    "simple_img_conv_pool",
]


def sequence_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int,
    param_attr: ParamAttrLike = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: ParamAttrLike = None,
) -> Variable:
    """`sequence_conv`, and then `sequence_pool`: one row for each sequence."""
    features = layers.sequence_conv(
        input, num_filters, filter_size, bias_attr=bias_attr, param_attr=param_attr, act=act
    )
    return layers.sequence_pool(features, pool_type)


def glu(input: Variable, dim: int = -1) -> Variable:
    """The first half of axis `dim`, times the sigmoid of the second."""
    value, gate = layers.split(input, 2, dim)
    return value * layers.sigmoid(gate)


def scaled_dot_product_attention(
    queries: Variable,
    keys: Variable,
    values: Variable,
    num_heads: int = 1,
    dropout_rate: float = 0.0,
) -> Variable:
    """softmax(queries @ keys^T / √width) @ values, for tensors [batch, length, width].

    With several heads each input first goes through an `fc` of its own width, of which every head
    takes a share. The heads' results are laid side by side.
    """
    layer = "scaled_dot_product_attention"
    inputs = [variable(x, layer) for x in (queries, keys, values)]
    widths = [x.shape[2] if x.shape and len(x.shape) == 3 else -1 for x in inputs]
    if num_heads < 1 or widths[0] != widths[1] or any(n < 1 or n % num_heads for n in widths):
        raise Site(layer, tuple(x.name for x in inputs), Origin.of_caller()).error(
            f"it takes tensors [batch, length, width] whose widths divide into {num_heads} heads, "
            f"with queries as wide as keys, not {', '.join(x.describe() for x in inputs)}"
        )

    def heads(x: Variable, width: int) -> Variable:
        x = layers.fc(x, width, num_flatten_dims=2) if num_heads > 1 else x
        return layers.transpose(layers.reshape(x, [0, 0, num_heads, -1]), [0, 2, 1, 3])

    queries, keys, values = map(heads, inputs, widths)
    scaled = queries * (widths[0] // num_heads) ** -0.5
    weights = layers.softmax(layers.matmul(scaled, keys, transpose_y=True))
    if dropout_rate:
        weights = layers.dropout(weights, dropout_rate)
    mixed = layers.transpose(layers.matmul(weights, values), [0, 2, 1, 3])
    return layers.reshape(mixed, [0, 0, widths[2]])


def simple_img_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int | Sequence[int],
    pool_size: int | Sequence[int],
    pool_stride: int | Sequence[int],
    pool_padding: int | Sequence[int] = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: int | Sequence[int] = 1,
    conv_padding: int | Sequence[int] = 0,
    conv_dilation: int | Sequence[int] = 1,
    conv_groups: int = 1,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Variable:
    """`conv2d` and then `pool2d`."""
    geometry = filter_size, conv_stride, conv_padding, conv_dilation, conv_groups
    x = layers.conv2d(input, num_filters, *geometry, param_attr, bias_attr, act=act)
    return layers.pool2d(x, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def img_conv_group(
    input: Variable,
    conv_num_filter: Sequence[int],
    pool_size: int | Sequence[int],
    conv_padding: int | Sequence[int] = 1,
    conv_filter_size: int | Sequence[int] = 3,
    conv_act: str | None = None,
    param_attr: ParamAttrLike | Sequence[ParamAttrLike] = None,
    conv_with_batchnorm: bool | Sequence[bool] = False,
    conv_batchnorm_drop_rate: float | Sequence[float] = 0.0,
    pool_stride: int | Sequence[int] = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Variable:
    """Convolutions, each with batch norm and dropout if asked, and then one pooling.

    A setting of the convolutions is one value for all, or a list with one for each.
    """
    x, count = input, len(conv_num_filter)
    given = (
        conv_padding,
        conv_filter_size,
        param_attr,
        conv_with_batchnorm,
        conv_batchnorm_drop_rate,
    )
    lists: list[Any] = [s if isinstance(s, list | tuple) else [s] * count for s in given]
    if any(len(settings) != count for settings in lists):
        raise ValueError(f"each list of settings needs {count} entries, one for each convolution")
    for filters, padding, size, attr, normed, drop_rate in zip(
        conv_num_filter, *lists, strict=True
    ):
        act = None if normed else conv_act
        x = layers.conv2d(x, filters, size, padding=padding, param_attr=attr, act=act)
        if normed:
            x = layers.dropout(layers.batch_norm(x, conv_act), drop_rate)
    return layers.pool2d(x, pool_size, pool_type, pool_stride)
