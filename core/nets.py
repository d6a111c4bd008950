"""Common combinations of layers."""

from headrace.core import layers
from headrace.core.errors import Origin, Site
from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import variable
from headrace.core.param_attr import ParamAttrLike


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
