"""Fluid's later forms of three layers, which add no batch axis and drop no axis of size 1."""

from collections.abc import Iterable, Sequence

from numpy.typing import DTypeLike

from headrace.core import layers
from headrace.core.ir.variable import Variable
from headrace.core.param_attr import ParamAttrLike


def data(
    name: str, shape: Iterable[int | None], dtype: DTypeLike = "float32", lod_level: int = 0
) -> Variable:
    """An input. `shape` includes the batch, as None or -1."""
    return layers.data(name, shape, False, dtype, lod_level)


def embedding(
    input: Variable,
    size: Sequence[int | None],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: ParamAttrLike = None,
    dtype: DTypeLike = "float32",
    **limits: int | None,
) -> Variable:
    """`layers.embedding`, whose result has the ids' whole shape and one more axis."""
    ids = layers.unsqueeze(input, -1, name=input.name)
    return layers.embedding(
        ids, size, is_sparse, is_distributed, padding_idx, param_attr, dtype, **limits
    )


def one_hot(input: Variable, depth: int, allow_out_of_range: bool = False) -> Variable:
    """`layers.one_hot`, whose result has the ids' whole shape and one more axis."""
    return layers.one_hot(layers.unsqueeze(input, -1, name=input.name), depth, allow_out_of_range)
