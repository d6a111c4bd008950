"""What a variable holds while its program is being traced."""

from dataclasses import dataclass
from typing import TypeAlias

from headrace.core.errors import RuleError
from headrace.core.graph.values import (
    Dim,
    Kind,
    Rows,
    Value,
    as_value,
    number,
    offsets,
    opaque,
    tensor,
)
from headrace.core.ir.variable import Variable, VarType
from headrace.core.primitives import packing
from headrace.core.primitives.basic import host, ids, require, view, with_lod


@dataclass(frozen=True)
class TensorArray:
    array: Value
    shape: tuple[int, ...] | None = None  # What all entries have in common, once there is one.
    lod_level: int = 0


@dataclass(frozen=True)
class RankTable:
    """The sequences of one LoD level by falling length, and their items packed step by step."""

    lod: tuple[Value, ...]  # That level's offsets come last, after the coarser ones.
    order: Value  # The sequence at each rank.
    starts: Value  # Where each step's items begin in packed order.
    packing: Value  # The item at each packed position,
    unpacking: Value  # and the packed position of each item.


@dataclass(frozen=True)
class RandomKey:
    """What random numbers are a hash of, besides the op and the element. They need no state."""

    seed: Value
    moment: Value  # A hash of the run's step, and the step of each enclosing loop.
    trainer: Value  # Its rank. Only numbers that are drawn for each sample depend on it.


Traced: TypeAlias = Value | Rows | TensorArray | RankTable


def unknown(dtype: str, shape: tuple[int, ...], lod_level: int) -> tuple[Value, list[Value]]:
    """A tensor that is yet to be defined, and the values that match its `extras`."""
    sizes = [number() for _ in shape]
    dims: list[Dim] = [n if known < 0 else known for n, known in zip(sizes, shape, strict=True)]
    counts = [number() for _ in range(lod_level)]
    lod = tuple(map(offsets, counts))
    return Value(Kind.TENSOR, dtype, tuple(dims), lod=lod), [*sizes, *counts, *lod]


def extras(x: Value) -> list[Value]:
    """What must travel with a flat tensor: its shape, and each level's length and offsets."""
    return [*map(as_value, (*x.dims, *(level.dims[0] for level in x.lod))), *x.lod]


def placeholder(variable: Variable) -> tuple[Traced, list[Value]]:
    """A value of the variable's declared type, and the graph values that it consists of."""
    dtype, shape = variable.dtype.name, variable.shape
    if variable.type is VarType.LOD_TENSOR_ARRAY:
        array = opaque(dtype)
        return TensorArray(array, shape, variable.lod_level), [array]
    if variable.type is VarType.LOD_RANK_TABLE:
        lod, items = unknown(dtype, (), variable.lod_level)[0].lod, number()
        return RankTable(lod, ids(lod[-1].dims[0]), offsets(number()), ids(items), ids(items)), []
    if shape is None:
        raise RuleError(f"{variable.name!r} is read before any op has written it")
    if variable.type is VarType.SELECTED_ROWS:
        count = number()
        rows = Rows(ids(count), tensor(dtype, count, *shape[1:]), shape[0])
        return rows, [rows.data, count, rows.index]
    if variable.is_hashed:
        column = tensor(dtype, *shape)
        return column, [column]
    x, rest = unknown(dtype, shape, variable.lod_level)
    return x, [x, *rest]


def sharing_lod(result: Value, *inputs: Value) -> Value:
    """`result`, whose rows are those of the inputs, with the LoD of the first that has one.

    The others' sequences must have the same lengths, or rows of different samples would meet.
    """
    lod, *others = [x.lod for x in inputs if x.lod and len(x.dims) >= len(result.dims)] or [()]
    rows = result.dims[:1]
    for other in others:
        if other[-1] is not lod[-1]:  # The check stays in the graph by giving the number of rows.
            rows = (host(packing.if_same_lengths, [other[-1], lod[-1], *rows], number()),)
    return with_lod(require(view(result, *rows, *result.dims[1:]), *result.dims), lod)


def common_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(m if m == n else -1 for m, n in zip(a, b, strict=True))


def axis_of(x: Value, axis: int) -> int:
    if not -len(x.dims) <= axis < len(x.dims):
        raise RuleError(f"{x} has no axis {axis}")
    return axis % len(x.dims)
