"""Nodes that compute each element on its own, so that any run of them can be one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from headrace.core.graph.nodes import Node, emit, record
from headrace.core.graph.values import Dim, Value, tensor


class Writer(Protocol):
    """The kernel being generated. Its current element is in row `i` and column `j`."""

    def element(self, value: Value) -> str:
        """The current element of a tensor, broadcast if need be."""

    def number(self, value: Dim) -> str: ...

    def array(self, value: Value) -> str:
        """A whole tensor, to be indexed by hand."""

    def window(self, value: Value) -> str:
        """Like `array`, for a part of the tensor that nothing else in the kernel touches."""

    def strided(self, value: Value, strides: Sequence[Dim]) -> str:
        """The element of a tensor that moves by `strides[k]` along axis k of the domain."""

    def prefetch(self, source: Value, index: Value) -> None:
        """Say that row `i` reads the row `index[i]` of `source`."""

    def per_row(self, expression: str) -> str:
        """A name for an expression that does not depend on `j`."""


class Pointwise(Node):
    uses_rows: ClassVar[bool] = False  # Its domain is a matrix, whose rows must be the kernel's.

    @property
    def domain(self) -> tuple[Dim, ...]:
        return self.output.dims

    @property
    def row_axes(self) -> int:
        """How many of the domain's leading axes, at least, the kernel must count rows by."""
        return 0

    def aligned(self) -> Sequence[Value]:
        """The inputs that it reads only through `Writer.element`."""
        return ()

    def formula(self, writer: Writer) -> str:
        """An expression for the output's current element."""
        raise NotImplementedError


@dataclass(eq=False)
class Position(Pointwise):
    """The row or column number of each element."""

    axis: int

    uses_rows = True

    def formula(self, writer: Writer) -> str:
        return f"int64({'ij'[self.axis]})"


def position(axis: int, rows: Dim, width: Dim) -> Value:
    return emit(Position([], [tensor("int64", rows, width)], axis))


class Serial(Pointwise):
    """The place of each element in the flat tensor."""

    def formula(self, writer: Writer) -> str:
        return "int64(i * width + j)"


def serial(*dims: Dim) -> Value:
    return emit(Serial([], [tensor("int64", *dims)]))


class Store(Pointwise):
    """Overwrites its first input with its second: the one way in which a tensor ever changes."""

    effect = True

    @property
    def domain(self) -> tuple[Dim, ...]:
        return self.inputs[1].dims

    def aligned(self) -> Sequence[Value]:
        return self.inputs[1:2]

    def formula(self, writer: Writer) -> str:
        """The element that is assigned to."""
        return f"{writer.array(self.inputs[0])}[i * width + j]"


class StoreRows(Store):
    """Overwrites the rows that its third input lists, each at most once."""

    uses_rows = True

    def formula(self, writer: Writer) -> str:
        target, _, index = self.inputs
        start = writer.per_row(f"{writer.array(index)}[i] * width")
        return f"{writer.array(target)}[{start} + j]"


class StoreColumns(Store):
    """Overwrites the columns from its third input on."""

    uses_rows = True

    def formula(self, writer: Writer) -> str:
        target, _, first = self.inputs
        start = writer.per_row(f"i * {writer.number(target.dims[1])} + {writer.number(first)}")
        return f"{writer.window(target)}[{start} + j]"


def store(target: Value, value: Value) -> None:
    record(Store([target, value], []))
