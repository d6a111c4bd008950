"""Layers on sequences. Unless one says otherwise, it works on the innermost level of the LoD."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from headrace.core.errors import Origin, Site
from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import (
    activated,
    call,
    call_all,
    dtype_name,
    parameter,
    variable,
)
from headrace.core.layers.tensor import assign, fill_constant
from headrace.core.param_attr import ParamAttrLike

__all__ = [
    "lod_reset",
    "row_conv",
    "sequence_concat",
    "sequence_conv",
    "sequence_enumerate",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_mask",
    "sequence_pad",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_scatter",
    "sequence_slice",
    "sequence_softmax",
    "sequence_unpad",
]


def sequence_conv(
    input: Variable,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: ParamAttrLike = None,
    param_attr: ParamAttrLike = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """An fc of each row's window, which starts `padding_start` rows after it: by default
    -(filter_size // 2). Rows outside the sequence count as zeros, whatever `padding` says."""
    site, width = row_width("sequence_conv", input)
    if filter_stride != 1 or filter_size < 1:
        raise site.error(
            "filter_stride must be 1 and filter_size at least 1, "
            f"not {filter_stride} and {filter_size}"
        )
    stem = name or unique_name.generate("sequence_conv")
    weight = parameter(param_attr, stem, [filter_size * width, num_filters], input.dtype)
    start = -(filter_size // 2) if padding_start is None else padding_start
    out = call("sequence_conv", input, weight, start=start, length=filter_size, name=stem)
    if bias_attr is not False:
        bias = parameter(bias_attr, stem, [num_filters], input.dtype, is_bias=True)
        out = call("elementwise_add", out, bias, name=stem)
    return activated(out, act)


def row_conv(
    input: Variable,
    future_context_size: int,
    param_attr: ParamAttrLike = None,
    act: str | None = None,
) -> Variable:
    """Each column's weighted sum over a row and the `future_context_size` rows after it."""
    shape = [future_context_size + 1, row_width("row_conv", input)[1]]
    weight = parameter(param_attr, unique_name.generate("row_conv"), shape, input.dtype)
    return activated(call("row_conv", input, weight), act)


def sequence_softmax(input: Variable, use_cudnn: bool = False, name: str | None = None) -> Variable:
    """The softmax over the rows of each sequence."""
    return call("sequence_softmax", input, name=name)


def sequence_expand(
    x: Variable, y: Variable, ref_level: int = -1, name: str | None = None
) -> Variable:
    """Repeat the k-th row of `x`, or its k-th sequence if it has a LoD, once for each item in the
    k-th sequence of level `ref_level` of `y`. The result has as many levels as `x`."""
    return call("sequence_expand", x, y, ref_level=ref_level, name=name)


def sequence_expand_as(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """Repeat the k-th row of `x` to the length of the k-th sequence of `y`, whose LoD it takes."""
    return call("sequence_expand_as", x, y, name=name)


def sequence_concat(input: Sequence[Variable], name: str | None = None) -> Variable:
    """Join the inputs' k-th outermost sequences end to end, for each k."""
    return call("sequence_concat", list(input), name=name)


def sequence_reverse(x: Variable, name: str | None = None) -> Variable:
    """Each sequence from its last row to its first."""
    return call("sequence_reverse", x, name=name)


def sequence_slice(
    input: Variable, offset: Variable, length: Variable, name: str | None = None
) -> Variable:
    """`length[k]` rows of sequence k, from its row `offset[k]` on."""
    return call("sequence_slice", input, offset, length, name=name)


def sequence_pad(
    x: Variable, pad_value: Variable | float, maxlen: int | None = None, name: str | None = None
) -> tuple[Variable, Variable]:
    """The sequences as one tensor [sequences, maxlen, ...], and their lengths as int64.

    `pad_value` is one number or one row. Without `maxlen`, the batch's longest sequence sets it.
    """
    if not isinstance(pad_value, Variable):
        pad_value = fill_constant([1], variable(x, "sequence_pad").dtype, pad_value)
    out, length = call_all("sequence_pad", x, pad_value, maxlen=maxlen, name=name)
    return out, length


def sequence_unpad(x: Variable, length: Variable, name: str | None = None) -> Variable:
    """Sequence k is the first `length[k]` rows of `x[k]`."""
    return call("sequence_unpad", x, length, name=name)


def sequence_mask(
    x: Variable,
    maxlen: int | Variable | None = None,
    dtype: DTypeLike = "int64",
    name: str | None = None,
) -> Variable:
    """`mask[..., j] = j < x[...]`, for j below `maxlen`: by default the largest length in `x`."""
    limit, maxlen = (maxlen, None) if isinstance(maxlen, Variable) else (None, maxlen)
    return call("sequence_mask", x, limit, maxlen=maxlen, dtype=dtype_name(dtype), name=name)


def sequence_reshape(input: Variable, new_dim: int) -> Variable:
    """The elements of each sequence, in rows of `new_dim`."""
    return call("sequence_reshape", input, new_dim=new_dim)


def sequence_enumerate(
    input: Variable, win_size: int, pad_value: int = 0, name: str | None = None
) -> Variable:
    """For each id, the `win_size` ids from it on, with `pad_value` past the sequence's end."""
    return call("sequence_enumerate", input, win_size=win_size, pad_value=pad_value, name=name)


def sequence_scatter(
    input: Variable, index: Variable, updates: Variable, name: str | None = None
) -> Variable:
    """`input`, with sequence k of `updates` added to row k at the columns that `index` lists."""
    return call("sequence_scatter", input, index, updates, name=name)


def lod_reset(
    x: Variable, y: Variable | None = None, target_lod: Sequence[int] | None = None
) -> Variable:
    """`x` with the LoD of `y`. A `y` without one holds offsets, as `target_lod` does: [0, 2, 5]."""
    if y is None:
        if target_lod is None:
            site = Site("lod_reset", (variable(x, "lod_reset").name,), Origin.of_caller())
            raise site.error("it needs y or target_lod")
        y = assign(np.array(target_lod))
    return call("lod_reset", x, y)


def row_width(layer: str, x: Variable, sequences: bool = True) -> tuple[Site, int]:
    """The known width of a float matrix that a layer sizes its parameters by."""
    site = Site(layer, (variable(x, layer).name,), Origin.of_caller())
    shape = x.shape or ()
    if len(shape) != 2 or shape[1] < 1 or x.dtype.kind != "f":
        raise site.error(f"it takes float rows of a known width, not {x.describe()}")
    if sequences and not x.lod_level:
        raise site.error(f"it needs sequences, but {x.name!r} has no LoD; see layers.data")
    return site, shape[1]
