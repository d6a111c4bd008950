"""Sums over axes, and reductions of each row: its largest, its product and its softmax."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from headrace.core.graph.nodes import Contributions, Node, emit
from headrace.core.graph.values import Dim, Value, as_value, like, tensor
from headrace.core.kernels.dialect import (
    Array,
    exp,
    kernel,
    lane_max,
    lane_sum,
    log,
    maximum,
    minimum,
    real,
)
from headrace.core.primitives.basic import calculate, floats, launch, product, view
from headrace.core.primitives.elementwise import Map, apply, broadcast, cast, equal, where
from headrace.core.primitives.pointwise import position

# A long sum is taken in chunks and then over the chunks, whatever the device: that bounds the
# rounding error, and gives a GPU many blocks without atomic adds.
_CHUNK_ELEMENTS, _CHUNK_ROWS = 4096, 256


@kernel
def sum_elements(
    i: int, lane: int, lanes: int, x: Array, length: int, chunk: int, chunks: int, out: Array
) -> None:
    first = i % chunks * chunk
    start = i // chunks * length + first
    total = real(0)
    for j in range(lane, minimum(chunk, length - first), lanes):
        total += x[start + j]
    total = lane_sum(total)
    if lane == 0:
        out[i] = total


@kernel
def sum_rows(
    i: int,
    lane: int,
    lanes: int,
    x: Array,
    length: int,
    chunk: int,
    chunks: int,
    width: int,
    out: Array,
) -> None:
    first = i % chunks * chunk
    start = i // chunks * length + first
    for j in range(lane, width, lanes):
        out[i * width + j] = real(0)
    for row in range(start, start + minimum(chunk, length - first)):
        for j in range(lane, width, lanes):
            out[i * width + j] += x[row * width + j]


@dataclass(eq=False)
class Sum(Node):
    """Sums over the axes from `start` up to `stop`, which stay as size 1."""

    start: int
    stop: int

    @property
    def over_batch(self) -> bool:
        return batch_axis(self.inputs[0]) in range(self.start, self.stop)

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        yield self.inputs[0], broadcast(grads[0], *self.inputs[0].dims)

    def expand(self) -> Sequence[Value]:
        [x] = self.inputs
        outer, width = product(x.dims[: self.start]), product(x.dims[self.stop :])
        length = product(x.dims[self.start : self.stop])
        chunk = _CHUNK_ELEMENTS if width == 1 else _CHUNK_ROWS

        def stage(x: Value, length: Dim, chunk: Dim, chunks: Dim) -> Value:
            code, extra = (sum_elements, []) if width == 1 else (sum_rows, [width])
            out = tensor(x.dtype, outer, chunks, width)
            return launch(code, product((outer, chunks)), [x, length, chunk, chunks, *extra], out)[
                0
            ]

        if isinstance(length, Value) or length > chunk:
            chunks = calculate(calculate(length, "+", chunk - 1), "//", chunk)
            x, length = stage(x, length, chunk, chunks), chunks
        return [view(stage(x, length, length, 1), *self.output.dims)]

    def is_row_wise(self, rows: Value) -> bool:
        return self.start > 0


class SumOfShare(Sum):
    """A sum that other trainers do not add to, even if it is over the batch."""

    @property
    def over_batch(self) -> bool:
        return False


def batch_axis(x: Value) -> int | None:
    """The first axis of unknown size. A later one, such as a padded length, is within a sample."""
    return x.shape.index(-1) if -1 in x.shape else None


def sum_over(x: Value, axes: Iterable[int], kind: type[Sum] = Sum) -> Value:
    """The sum over `axes`, which stay as size 1."""
    floats(x)
    chosen = set(axes)
    for summed, run in groupby(reversed(range(len(x.dims))), key=chosen.__contains__):
        span = sorted(run)
        start, stop = span[0], span[-1] + 1
        if summed and any(dim != 1 for dim in x.dims[start:stop]):
            dims = (*x.dims[:start], *(1 for _ in span), *x.dims[stop:])
            x = emit(kind([x], [tensor(x.dtype, *dims)], start, stop))
    return x


def mean_over(x: Value, axes: Collection[int]) -> Value:
    """The mean over `axes`, which stay as size 1. The mean of nothing is 0."""
    count = as_value(product(x.dims[axis] for axis in axes))
    function = "batch_size" if batch_axis(x) in axes else "copy"
    total = sum_over(x, axes)
    return total / apply("maximum", emit(Map([count], [tensor(x.dtype)], function, x.dtype)), 1)


@kernel
def largest_of_rows(i: int, lane: int, lanes: int, x: Array, width: int, out: Array) -> None:
    largest = x[i * width] if width > 0 else 0
    for j in range(lane, width, lanes):
        largest = maximum(largest, x[i * width + j])
    largest = lane_max(largest)
    if lane == 0:
        out[i] = largest


class RowMax(Node):
    """The largest of each row, or 0 of an empty one. Each tie gets the whole gradient."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        yield self.inputs[0], where(equal(self.inputs[0], self.output), grads[0], 0)

    def expand(self) -> Sequence[Value]:
        rows, width = self.inputs[0].dims
        return launch(largest_of_rows, rows, [*self.inputs, width], self.output)


def row_max(x: Value) -> Value:
    return emit(RowMax([x], [tensor(x.dtype, x.dims[0], 1)]))


@kernel
def product_of_rows(i: int, lane: int, lanes: int, x: Array, width: int, out: Array) -> None:
    out[i] = 1
    for j in range(width):
        out[i] = out[i] * x[i * width + j]


class RowProduct(Node):
    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        """The product of the other elements, which a division alone does not give at a zero."""
        [x], [g] = self.inputs, grads
        assert g is not None
        is_zero = cast(equal(x, 0), x.dtype)
        alone = equal(sum_over(is_zero, [1], SumOfShare), is_zero)
        yield x, where(alone, g * row_product(x + is_zero) / (x + is_zero), 0)

    def expand(self) -> Sequence[Value]:
        rows, width = self.inputs[0].dims
        return launch(product_of_rows, rows, [*self.inputs, width], self.output)


def row_product(x: Value) -> Value:
    return emit(RowProduct([x], [tensor(x.dtype, x.dims[0], 1)]))


@kernel
def log_softmax_rows(i: int, lane: int, lanes: int, x: Array, width: int, out: Array) -> None:
    largest = x[i * width] if width > 0 else real(0)
    for j in range(lane, width, lanes):
        largest = maximum(largest, x[i * width + j])
    largest = lane_max(largest)
    total = real(0)
    for j in range(lane, width, lanes):
        out[i * width + j] = x[i * width + j] - largest
        total += exp(out[i * width + j])
    normaliser = log(lane_sum(total))
    for j in range(lane, width, lanes):
        out[i * width + j] -= normaliser


class LogSoftmax(Node):
    """Over each row of a matrix."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        [g] = grads
        assert g is not None
        yield self.inputs[0], g - apply("exp", self.output) * sum_over(g, [1])

    def expand(self) -> Sequence[Value]:
        rows, width = self.output.dims
        return launch(log_softmax_rows, rows, [*self.inputs, width], self.output)

    def is_row_wise(self, rows: Value) -> bool:
        return True


def log_softmax(x: Value) -> Value:
    floats(x)
    return emit(LogSoftmax([x], [like(x)]))


@kernel
def pick_columns(
    i: int, lane: int, lanes: int, x: Array, column: Array, width: int, out: Array
) -> None:
    if lane == 0:
        out[i] = x[i * width + column[i]] if column[i] >= 0 else real(0)


class Pick(Node):
    """One element of each row, or 0 where the column is -1."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        x, column = self.inputs
        assert grads[0] is not None
        yield x, where(equal(position(1, *x.dims), column), grads[0], 0)

    def expand(self) -> Sequence[Value]:
        rows, width = self.inputs[0].dims
        return launch(pick_columns, rows, [*self.inputs, width], self.output)


def pick(x: Value, column: Value) -> Value:
    return emit(Pick([x, column], [tensor(x.dtype, x.dims[0], 1)]))
