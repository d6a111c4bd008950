"""Moving and pooling the rows of matrices. Lookups, packing and sequence pooling are these."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, Node, emit, record
from headrace.core.graph.values import HASHED, Dim, Rows, Value, as_value, number, offsets, tensor
from headrace.core.kernels.dialect import Array, kernel, prefetch, real
from headrace.core.primitives import indices
from headrace.core.primitives.basic import Host, host, ids, launch, matrix, storage, view
from headrace.core.primitives.elementwise import equal, full, where
from headrace.core.primitives.layout import concat
from headrace.core.primitives.pointwise import Pointwise, Writer, position

NEVER_WHOLE = "it needs all of a hash table, whose rows can only be looked up by id"


@dataclass(eq=False)
class Gather(Pointwise):
    """Row `index[i]` of a matrix for each i."""

    optional: bool  # The index may hold -1, which gives a row of zeros.
    sparse: bool  # Leave the gradient as `Rows`.

    uses_rows = True

    def formula(self, writer: Writer) -> str:
        source, index = map(writer.array, self.inputs)
        if storage(self.inputs[0]).producer is None:  # A table, whose rows are seldom in cache.
            writer.prefetch(*self.inputs)
        row = writer.per_row(f"{index}[i]")
        load = f"{source}[{row} * width + j]"
        zero = "False" if self.output.dtype == "bool" else f"{self.output.dtype}(0)"
        return f"{load} if {row} >= 0 else {zero}" if self.optional else load

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        source, index = self.inputs
        assert grads[0] is not None
        rows = Rows(index, grads[0], source.dims[0])
        yield source, rows if self.sparse else dense(rows)

    def is_row_wise(self, rows: Value) -> bool:
        return rows not in self.inputs[0].dims


def gather(x: Value, index: Value, optional: bool = False, sparse: bool = False) -> Value:
    source = matrix(x)
    output = tensor(x.dtype, index.dims[0], source.dims[1])
    gathered = emit(Gather([source, index], [output], optional, sparse))
    return view(gathered, index.dims[0], *x.dims[1:])


@kernel
def sum_segments(
    i: int,
    lane: int,
    lanes: int,
    x: Array,
    bounds: Array,
    index: Array,
    indexed: int,
    width: int,
    out: Array,
) -> None:
    for j in range(lane, width, lanes):
        out[i * width + j] = real(0)
    for k in range(bounds[i], bounds[i + 1]):
        prefetch(x, width, index, k, bounds[i + 1] * indexed)
        row = index[k] if indexed != 0 else k
        if row >= 0:
            for j in range(lane, width, lanes):
                out[i * width + j] += x[row * width + j]


class SegmentSum(Node):
    """The sum of each segment's rows. With a third input, of the rows that it points at."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        x, bounds = self.inputs  # An index is only fused in once gradients have been taken.
        assert grads[0] is not None
        yield x, spread(grads[0], bounds, x.dims[0])

    def expand(self) -> Sequence[Value]:
        x, bounds, *index = self.inputs
        segments, width = self.output.dims
        arguments: list[Dim] = [x, bounds, index[0] if index else bounds, len(index), width]
        return launch(sum_segments, segments, arguments, self.output)


def segment_sum(x: Value, bounds: Value, *index: Value) -> Value:
    return emit(SegmentSum([x, bounds, *index], [tensor(x.dtype, bounds.dims[0], x.dims[1])]))


@kernel
def max_segments(
    i: int, lane: int, lanes: int, x: Array, bounds: Array, width: int, winner: Array, out: Array
) -> None:
    """The earliest of equal rows wins, and NaN beats any number."""
    for j in range(lane, width, lanes):
        out[i * width + j] = real(0)
        winner[i * width + j] = -1
    for row in range(bounds[i], bounds[i + 1]):
        first = row == bounds[i]
        for j in range(lane, width, lanes):
            value = x[row * width + j]
            wins = first | (value > out[i * width + j]) | (value != value)
            out[i * width + j] = value if wins else out[i * width + j]
            winner[i * width + j] = row if wins else winner[i * width + j]


class SegmentMax(Node):
    """Each segment's largest value in each column, after the row that it came from."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        (x, bounds), g = self.inputs, grads[1]
        assert g is not None
        won = equal(spread(self.outputs[0], bounds, x.dims[0]), position(0, *x.dims))
        yield x, where(won, spread(g, bounds, x.dims[0]), 0)

    def expand(self) -> Sequence[Value]:
        segments, width = self.output.dims
        return launch(max_segments, segments, [*self.inputs, width], *self.outputs)


def segment_max(x: Value, bounds: Value) -> Value:
    dims = bounds.dims[0], x.dims[1]
    return emit(SegmentMax([x, bounds], [tensor("int64", *dims), tensor(x.dtype, *dims)]))


def spread(per_segment: Value, bounds: Value, rows: Dim) -> Value:
    """For each row, the value of its segment."""
    return gather(per_segment, host(indices.segment_numbers, [bounds], ids(rows)))


def distinct(index: Value, height: Dim, padding: int | None = None) -> tuple[Value, Value]:
    """The distinct rows of an index, and each entry's place among them. `padding` is a key."""
    count, skip = number(), padding if height == HASHED else -1
    outputs = [count, ids(count), ids(index.dims[0])]
    _, found, places = record(Host([index], outputs, indices.distinct, (skip,)))
    return found, places


def is_distinct(index: Value) -> bool:
    node = index.producer
    return isinstance(node, Host) and node.function is indices.distinct and index is node.outputs[1]


def gather_distinct(node: Gather, fetch: Callable[[Value], Value]) -> Value:
    """The node's output, given a way to get rows that is too costly to use twice for one."""
    source, index = node.inputs
    if is_distinct(index):
        return fetch(index)
    found, places = distinct(index, source.dims[0])
    return gather(fetch(found), places, node.optional)


def dense(rows: Rows) -> Value:
    """The whole matrix. Repeated rows are grouped first, so no two sums write one element."""
    if rows.height == HASHED:
        raise RuleError(NEVER_WHOLE)
    if rows.distinct:
        places = host(indices.inverted, [rows.index, rows.height], ids(rows.height))
        return gather(rows.data, places, optional=True)
    groups = [offsets(rows.height), ids(rows.index.dims[0])]
    record(Host([rows.index, as_value(rows.height)], groups, indices.grouped))
    return segment_sum(rows.data, *groups)


def nothing_of(table: Value) -> Rows:
    return Rows(full(0, "int64", 0), full(0, table.dtype, 0, table.dims[1]), table.dims[0])


def merged(rows: Rows) -> Rows:
    """The same matrix with each row listed once."""
    if rows.distinct:
        return rows
    if is_distinct(rows.index):
        return replace(rows, distinct=True)
    found, places = distinct(rows.index, rows.height)
    return Rows(found, dense(Rows(places, rows.data, found.dims[0])), rows.height, distinct=True)


def added(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    data = concat([part.data for part in parts], 0)
    index = host(indices.joined, [part.index for part in parts], ids(data.dims[0]))
    return Rows(index, data, parts[0].height)
