"""Dense layers, embeddings, dropout and the pooling of sequences."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from headrace.core.errors import Origin, Site
from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers.hashed import given, hashed_embedding
from headrace.core.layers.helper import activated, call, parameter, random_stream, variable
from headrace.core.param_attr import ParamAttrLike

__all__ = [
    "dropout",
    "embedding",
    "fc",
    "sequence_first_step",
    "sequence_last_step",
    "sequence_pool",
]


def fc(
    input: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: ParamAttrLike | list[ParamAttrLike] = None,
    bias_attr: ParamAttrLike = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """act(sum of input @ weight over the inputs + bias). `bias_attr=False` leaves the bias out."""
    inputs = [variable(x, "fc") for x in (input if isinstance(input, list | tuple) else [input])]
    attrs = param_attr if isinstance(param_attr, list) else [param_attr] * len(inputs)
    site = Site("fc", tuple(x.name for x in inputs), Origin.of_caller())
    if not inputs or len(attrs) != len(inputs):
        raise site.error(f"it has {len(inputs)} inputs and {len(attrs)} param_attr")
    stem, products = name or unique_name.generate("fc"), []
    for x, attr in zip(inputs, attrs, strict=True):
        features = (x.shape or ())[num_flatten_dims:]
        if not features or -1 in features:
            raise site.error(
                f"the sizes of {x.describe()} must be known from axis {num_flatten_dims} on"
            )
        if x.dtype.kind != "f":
            raise site.error(f"it takes float32 or float64, not {x.describe()}; ids need embedding")
        weight = parameter(attr, stem, [math.prod(features), size], x.dtype)
        split = num_flatten_dims % len(x.shape or ())
        products.append(call("mul", x, weight, x_num_col_dims=split, name=stem))
    out = products[0] if len(products) == 1 else call("sum", products, name=stem)
    if bias_attr is not False:
        bias = parameter(bias_attr, stem, [size], out.dtype, is_bias=True)
        out = call("elementwise_add", out, bias, name=stem)
    return activated(out, act)


def embedding(
    input: Variable,
    size: Sequence[Any],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: ParamAttrLike = None,
    dtype: DTypeLike = "float32",
    *,
    admit_after: int | None = None,
    evict_after: int | None = None,
    max_rows: int | None = None,
    max_pending: int | None = None,
) -> Variable:
    """A row of a table of `size` for each id. `padding_idx` gives zeros, and no gradient.

    With `is_sparse` (or `is_distributed`, which means the same) only the rows in use are updated
    and sent. That changes the cost, never the result.

    A `size` of [None, width] is a hash table, which takes any int64. An id gets a row once
    `admit_after` steps have used it, and loses it after `evict_after` steps that have not, or to
    keep the table within `max_rows`. At most `max_pending` ids wait for admission.
    """
    stem = unique_name.generate("embedding")
    limits = given(
        admit_after=admit_after, evict_after=evict_after, max_rows=max_rows, max_pending=max_pending
    )
    if limits or (len(size) and size[0] in (None, -1)):
        return hashed_embedding(input, size, padding_idx, param_attr, dtype, stem, limits)
    table = parameter(param_attr, stem, size, dtype)
    if padding_idx is not None and -size[0] <= padding_idx < 0:
        padding_idx += size[0]
    sparse = is_sparse or is_distributed
    return call("lookup_table", table, input, is_sparse=sparse, padding_idx=padding_idx, name=stem)


def dropout(
    x: Variable,
    dropout_prob: float,
    is_test: bool = False,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Variable:
    """Zeroes elements in training, and scales by 1 - `dropout_prob` in a test.

    With "upscale_in_train" it divides by that in training, and a test leaves `x` alone.
    """
    return call(
        "dropout",
        x,
        stream=random_stream(),
        dropout_prob=dropout_prob,
        is_test=is_test,
        seed=seed,
        dropout_implementation=dropout_implementation,
        name=name,
    )


def sequence_pool(
    input: Variable, pool_type: str, is_test: bool = False, pad_value: float = 0.0
) -> Variable:
    """For each innermost sequence: its average, sum, sqrt (sum / √n), max, last or first."""
    return call("sequence_pool", input, pooltype=pool_type.upper(), pad_value=pad_value)


def sequence_first_step(input: Variable) -> Variable:
    """The first row of each innermost sequence, or zeros for an empty one."""
    return sequence_pool(input, "first")


def sequence_last_step(input: Variable) -> Variable:
    """The last row of each innermost sequence, or zeros for an empty one."""
    return sequence_pool(input, "last")
