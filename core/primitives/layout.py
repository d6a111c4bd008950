"""Joining, splitting and transposing. All fuse: they only move where a kernel loads and stores."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, Node, emit, record
from headrace.core.graph.values import Dim, Value, as_value, like, tensor
from headrace.core.primitives.basic import (
    Allocate,
    calculate,
    compatible,
    matrix,
    product,
    require,
    same_dtype,
    view,
)
from headrace.core.primitives.elementwise import full
from headrace.core.primitives.pointwise import Pointwise, StoreColumns, Writer


class Concat(Node):
    """Matrices side by side."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        return zip(self.inputs, split(grads[0], [x.dims[1] for x in self.inputs], 1), strict=True)

    def expand(self) -> Sequence[Value]:
        starts = _starts([x.dims[1] for x in self.inputs[:-1]])
        joined = emit(Allocate([], [like(self.output)]))
        for piece, start in zip(self.inputs, starts, strict=True):
            record(StoreColumns([joined, piece, as_value(start)], []))
        return [joined]

    def is_row_wise(self, rows: Value) -> bool:
        return self.output.dims[0] is rows


class Split(Node):
    """The inverse of `Concat`."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        pieces = [g or full(0, y.dtype, *y.dims) for g, y in zip(grads, self.outputs, strict=True)]
        yield self.inputs[0], emit(Concat(pieces, [like(self.inputs[0])]))

    def expand(self) -> Sequence[Value]:
        starts = _starts([y.dims[1] for y in self.outputs[:-1]])
        return [
            emit(Columns([self.inputs[0], as_value(start)], [like(piece)]))
            for piece, start in zip(self.outputs, starts, strict=True)
        ]

    def is_row_wise(self, rows: Value) -> bool:
        return self.output.dims[0] is rows


class Columns(Pointwise):
    """A matrix's columns, from the second input on."""

    uses_rows = True

    def formula(self, writer: Writer) -> str:
        source, first = self.inputs
        start = writer.per_row(f"i * {writer.number(source.dims[1])} + {writer.number(first)}")
        return f"{writer.array(source)}[{start} + j]"


@dataclass(eq=False)
class Transpose(Pointwise):
    """Axis k of the output is axis `order[k]` of the input."""

    order: tuple[int, ...]

    @property
    def row_axes(self) -> int:
        """Trailing axes that were neighbours in the input are walked as one."""
        order = self.order
        return max(k for k in range(1, len(order)) if order[k] != order[k - 1] + 1)

    def formula(self, writer: Writer) -> str:
        [x] = self.inputs
        return writer.strided(x, [product(x.dims[axis + 1 :]) for axis in self.order])

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        yield self.inputs[0], transpose(grads[0], *map(self.order.index, range(len(self.order))))

    def is_row_wise(self, rows: Value) -> bool:
        return self.order[0] == 0


def transpose(x: Value, *order: int) -> Value:
    dims, long = [x.dims[axis] for axis in order], [axis for axis in order if x.dims[axis] != 1]
    if long == sorted(long):
        return view(x, *dims)
    return emit(Transpose([x], [tensor(x.dtype, *dims)], order))


def moved(x: Value, source: int, target: int) -> Value:
    """`x` with one axis in another place."""
    order = [axis for axis in range(len(x.dims)) if axis != source % len(x.dims)]
    order.insert(target % len(x.dims), source % len(x.dims))
    return transpose(x, *order)


def concat(pieces: Sequence[Value], axis: int) -> Value:
    dtype, first = same_dtype(*pieces), pieces[0]
    before, after = first.dims[:axis], first.dims[axis + 1 :]
    if not all(
        compatible(x.shape, (*first.shape[:axis], -1, *first.shape[axis + 1 :])) for x in pieces
    ):
        shapes = " and ".join(str(list(x.shape)) for x in pieces)
        raise RuleError(f"shapes {shapes} must agree on every axis but {axis}")
    if len(pieces) == 1:
        return first
    length = _starts([x.dims[axis] for x in pieces])[-1]
    rows = product(before)
    pieces = [require(x, *before, x.dims[axis], *after) for x in pieces]
    matrices = [view(x, rows, product(x.dims[axis:])) for x in pieces]
    joined = emit(Concat(matrices, [tensor(dtype, rows, product((length, *after)))]))
    return view(joined, *before, length, *after)


def split(x: Value, lengths: Sequence[Dim], axis: int) -> list[Value]:
    """Cut `x` along `axis`. The caller has made sure that `lengths` add up to its size."""
    before, after = x.dims[:axis], x.dims[axis + 1 :]
    whole = matrix(x, axis)
    outputs = [tensor(x.dtype, whole.dims[0], product((n, *after))) for n in lengths]
    pieces = record(Split([whole], outputs))
    return [view(piece, *before, n, *after) for piece, n in zip(pieces, lengths, strict=True)]


def _starts(lengths: Sequence[Dim]) -> list[Dim]:
    zero: Dim = 0
    return list(accumulate(lengths, lambda a, b: calculate(a, "+", b), initial=zero))
