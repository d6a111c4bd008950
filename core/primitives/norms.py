"""The sum of a tensor's squares, in one pass, and in float64 so that no float32 overflows it."""

from collections.abc import Collection, Sequence

from headrace.core.graph.nodes import Contributions, Node, emit
from headrace.core.graph.values import Value, tensor
from headrace.core.kernels.dialect import Array, float64, kernel, lane_sum, minimum
from headrace.core.primitives.basic import calculate, floats, launch, product
from headrace.core.primitives.elementwise import cast
from headrace.core.primitives.reduce import sum_elements

_CHUNK = 4096


@kernel
def sum_squares(
    i: int, lane: int, lanes: int, x: Array, length: int, chunk: int, out: Array
) -> None:
    total = float64(0)
    for j in range(lane, minimum(chunk, length - i * chunk), lanes):
        value = float64(x[i * chunk + j])
        total += value * value
    total = lane_sum(total)
    if lane == 0:
        out[i] = total


class SquaredNorm(Node):
    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        [x], [g] = self.inputs, grads
        assert g is not None
        yield x, x * cast(g * 2, x.dtype)

    def expand(self) -> Sequence[Value]:
        [x] = self.inputs
        length = product(x.dims)
        chunks = calculate(calculate(length, "+", _CHUNK - 1), "//", _CHUNK)
        sums = launch(sum_squares, chunks, [x, length, _CHUNK], tensor("float64", chunks))
        if chunks == 1:
            return sums
        return launch(sum_elements, 1, [*sums, chunks, chunks, 1], self.output)


def squared_norm(x: Value) -> Value:
    floats(x)
    return emit(SquaredNorm([x], [tensor("float64", 1)]))
