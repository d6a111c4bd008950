"""Work along each row in its order: ranking, picking columns, and running sums."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from headrace.core.graph.nodes import Contributions, Node, emit
from headrace.core.graph.values import Dim, Value, like, tensor
from headrace.core.kernels.dialect import Array, kernel
from headrace.core.primitives.basic import launch
from headrace.core.primitives.pointwise import Pointwise, Writer


@kernel
def rank_rows(i: int, lane: int, lanes: int, x: Array, width: int, k: int, out: Array) -> None:
    """A heap of the best k columns, with the worst on top. Each step sinks one item into it.

    The steps up to k build the heap, those up to `width` offer it the other columns, and the
    rest sort it.
    """
    row, heap = i * width, i * k
    for step in range(width + k):
        place, size, item = 0, k, step
        if step < k:
            place, item = k - 1 - step, k - 1 - step
        elif step >= width:
            size = width + k - 1 - step
            item = out[heap + size]
            out[heap + size] = out[heap]
        elif x[row + item] <= x[row + out[heap]]:
            continue
        while 2 * place + 1 < size:
            child = 2 * place + 1
            worst = out[heap + child]
            other = out[heap + child + 1] if child + 1 < size else worst
            a, b = x[row + other], x[row + worst]
            if a < b or (a == b and other > worst):
                child, worst, b = child + 1, other, a
            if x[row + item] < b or (x[row + item] == b and item > worst):
                break
            out[heap + place] = worst
            place = child
        out[heap + place] = item


class Ranking(Node):
    """The columns of each row's largest elements, best first. Ties go to the earlier column."""

    differentiable = False

    def expand(self) -> Sequence[Value]:
        (rows, width), k = self.inputs[0].dims, self.output.dims[1]
        return launch(rank_rows, rows, [*self.inputs, width, k], self.output)


def ranking(x: Value, k: Dim) -> Value:
    """`x` holds no NaN, and `k` is at most its width, and 0 only if that is."""
    return emit(Ranking([x], [tensor("int64", x.dims[0], k)]))


class TakeColumns(Pointwise):
    """For each row of a matrix, the columns that the same row of the second input lists."""

    uses_rows = True

    def aligned(self) -> Sequence[Value]:
        return self.inputs[1:]

    def formula(self, writer: Writer) -> str:
        x, columns = self.inputs
        return f"{writer.array(x)}[i * {writer.number(x.dims[1])} + {writer.element(columns)}]"

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        x, columns = self.inputs
        assert grads[0] is not None
        yield x, emit(_PutColumns([grads[0], columns], [like(x)]))


def take_columns(x: Value, columns: Value) -> Value:
    return emit(TakeColumns([x, columns], [tensor(x.dtype, *columns.dims)]))


@kernel
def add_to_columns(
    i: int, lane: int, lanes: int, x: Array, columns: Array, k: int, width: int, out: Array
) -> None:
    for j in range(width):
        out[i * width + j] = 0
    for j in range(k):
        out[i * width + columns[i * k + j]] += x[i * k + j]


class _PutColumns(Node):
    def expand(self) -> Sequence[Value]:
        (rows, k), width = self.inputs[0].dims, self.output.dims[1]
        return launch(add_to_columns, rows, [*self.inputs, k, width], self.output)


@kernel
def accumulate(
    i: int,
    lane: int,
    lanes: int,
    x: Array,
    length: int,
    width: int,
    exclusive: int,
    backwards: int,
    out: Array,
) -> None:
    step = -width if backwards != 0 else width
    first = (i * length + backwards * (length - 1)) * width
    for k in range(length):
        for j in range(lane, width, lanes):
            at = first + k * step + j
            if k == 0:
                out[at] = 0 if exclusive != 0 else x[at]
            else:
                out[at] = out[at - step] + x[at - exclusive * step]


@dataclass(eq=False)
class RunningSum(Node):
    """Along the middle of three axes."""

    exclusive: bool
    backwards: bool

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        yield self.inputs[0], running_sum(grads[0], self.exclusive, not self.backwards)

    def expand(self) -> Sequence[Value]:
        outer, *sizes = self.output.dims
        arguments = [*self.inputs, *sizes, int(self.exclusive), int(self.backwards)]
        return launch(accumulate, outer, arguments, self.output)


def running_sum(x: Value, exclusive: bool, backwards: bool) -> Value:
    return emit(RunningSum([x], [like(x)], exclusive, backwards))
