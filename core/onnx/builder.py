"""An ONNX graph as it is built, and tensors that add to it when they are computed with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

PREFIX = "@"  # Of the names that are made up here, which users' names are kept apart from.
END = 2**63 - 1


class Builder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.known: dict[object, Tensor] = {}
        self._numbers = count()

    def fresh(self, dtype: str) -> Tensor:
        return Tensor(f"{PREFIX}{next(self._numbers)}", dtype)

    @contextmanager
    def subgraph(self) -> Iterator[list[NodeProto]]:
        """The nodes that are made inside, which nothing outside can read."""
        outside = self.nodes, self.known
        self.nodes, self.known = [], dict(self.known)
        yield self.nodes
        self.nodes, self.known = outside


current: ContextVar[Builder] = ContextVar("builder")


def _operator(kind: str, result: str | None = None) -> Callable[[Tensor, Operand], Tensor]:
    return lambda a, b: op(kind, a, a.like(b), dtype=result)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str

    __add__, __sub__, __mul__ = _operator("Add"), _operator("Sub"), _operator("Mul")
    __truediv__ = _operator("Div")  # Of integers, it rounds towards 0.
    __lt__, __le__ = _operator("Less", "bool"), _operator("LessOrEqual", "bool")
    __gt__, __ge__ = _operator("Greater", "bool"), _operator("GreaterOrEqual", "bool")
    __and__, __or__ = _operator("And"), _operator("Or")
    equals, maximum, minimum = _operator("Equal", "bool"), _operator("Max"), _operator("Min")

    def __neg__(self) -> Tensor:
        return op("Neg", self)

    def __invert__(self) -> Tensor:
        return op("Not", self)

    def __getitem__(self, rows: Operand | slice) -> Tensor:
        if isinstance(rows, slice):
            stop = END if rows.stop is None else rows.stop
            return op("Slice", self, vector(rows.start or 0), vector(stop))
        return op("Gather", self, integer(rows))

    def like(self, other: Operand) -> Tensor:
        return other if isinstance(other, Tensor) else constant(other, self.dtype)

    def to(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else op("Cast", self, dtype=dtype, to=code_of(dtype))

    def shaped(self, *sizes: Operand) -> Tensor:
        return op("Reshape", self, vector(*sizes), allowzero=1)

    def flat(self) -> Tensor:
        return self.shaped(-1)

    def column(self) -> Tensor:
        return op("Unsqueeze", self, vector(-1))

    def size(self, axis: int | None = None) -> Tensor:
        if axis is None:
            return op("Size", self, dtype="int64")
        return op("Shape", self, dtype="int64")[axis]

    def expanded(self, *sizes: Operand) -> Tensor:
        return op("Expand", self, vector(*sizes))

    def transposed(self, *order: int) -> Tensor:
        return op("Transpose", self, perm=order)

    def reduced(self, kind: str, *axes: int) -> Tensor:
        """The axes stay, as size 1."""
        return op(f"Reduce{kind}", self, vector(*axes))


Operand: TypeAlias = Tensor | float


def ops(kind: str, inputs: Sequence[Tensor], dtypes: Sequence[str], **attrs: Any) -> list[Tensor]:
    """Equal nodes are made once."""
    builder = current.get()
    names = [x.name for x in inputs]
    keys = [(kind, *names, repr(attrs), k) for k in range(len(dtypes))]
    if keys[0] not in builder.known:
        for key, dtype in zip(keys, dtypes, strict=True):
            builder.known[key] = builder.fresh(dtype)
        outputs = [builder.known[key].name for key in keys]
        builder.nodes.append(helper.make_node(kind, names, outputs, **attrs))
    return [builder.known[key] for key in keys]


def op(kind: str, *inputs: Tensor, dtype: str | None = None, **attrs: Any) -> Tensor:
    return ops(kind, inputs, [dtype or inputs[0].dtype], **attrs)[0]


def constant(values: ArrayLike, dtype: str) -> Tensor:
    builder, array = current.get(), np.asarray(values).astype(dtype)
    if (key := (dtype, array.shape, array.tobytes())) not in builder.known:
        made = builder.known[key] = builder.fresh(dtype)
        builder.constants.append(numpy_helper.from_array(array, made.name))
    return builder.known[key]


def integer(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else constant(x, "int64")


def vector(*items: Operand) -> Tensor:
    known = [x for x in items if not isinstance(x, Tensor)]
    if len(known) == len(items):
        return constant(known, "int64")
    return joined([x.shaped(1) if isinstance(x, Tensor) else vector(x) for x in items])


def joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=axis)


def counting(count: Operand) -> Tensor:
    return op("Range", integer(0), integer(count), integer(1))


def filled(value: float, dtype: str, *sizes: Operand) -> Tensor:
    return constant(value, dtype).expanded(*sizes)


def where(condition: Tensor, a: Tensor, b: Operand) -> Tensor:
    if a.dtype == "bool":  # onnxruntime has no Where for these.
        return (condition & a) | (~condition & b)
    return op("Where", condition, a, a.like(b), dtype=a.dtype)


def unless(wrong: Tensor, x: Tensor, problem: str) -> Tensor:
    """The integers `x`. ONNX has no assertion, so any `wrong` reads past the end of a tensor."""
    faults = wrong.flat().to("int64").reduced("Sum", 0).shaped()
    return x + op("Gather", vector(0), faults, name=f"{problem} ({faults.name})")


def needed(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that the outputs depend on, and all that they read."""
    read, kept = set(outputs), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.output):
            kept.append(node)
            read.update(node.input)
            for body in (attribute.g for attribute in node.attribute):
                read |= needed(body.node, (info.name for info in body.output))[1]
    return kept[::-1], read


def code_of(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
