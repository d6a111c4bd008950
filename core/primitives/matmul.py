"""The matrix product, which each back end hands to its BLAS, and a stack of small ones."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, Node, emit
from headrace.core.graph.values import Dim, Value, shape_of, tensor
from headrace.core.kernels.dialect import Array, kernel, real
from headrace.core.primitives.basic import (
    compatible,
    floats,
    launch,
    product,
    require,
    same_dtype,
    view,
)
from headrace.core.primitives.layout import transpose

_NEAR_ELEMENTS = 8192


@dataclass(eq=False)
class MatMul(Node):
    transpose_a: bool
    transpose_b: bool

    @property
    def depth(self) -> Dim:
        """The size that is summed over."""
        return self.inputs[0].dims[0 if self.transpose_a else 1]

    @property
    def is_thin(self) -> bool:
        """Whether a matrix that stays in the nearest cache takes part in all of the work."""
        a, b = self.inputs
        kept = [b] if self.transpose_b else [a, b, self.output]
        return any(-1 not in x.shape and math.prod(x.shape) <= _NEAR_ELEMENTS for x in kept)

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        [g], (a, b), flip_a, flip_b = grads, self.inputs, self.transpose_a, self.transpose_b
        assert g is not None
        yield b, matmul(g, a, True, flip_a) if flip_b else matmul(a, g, not flip_a, False)
        yield a, matmul(b, g, flip_b, True) if flip_a else matmul(g, b, False, not flip_b)

    def is_row_wise(self, rows: Value) -> bool:
        return self.output.dims[0] is rows and rows not in (self.depth, *self.inputs[1].dims)


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    floats(a, b)
    rows, depth = reversed(a.dims) if transpose_a else a.dims
    inner, columns = reversed(b.dims) if transpose_b else b.dims
    if not compatible(shape_of([depth]), shape_of([inner])):
        raise RuleError(f"cannot multiply {a} by {b}: the inner sizes differ")
    b = require(b, columns, depth) if transpose_b else require(b, depth, columns)
    return emit(MatMul([a, b], [tensor(same_dtype(a, b), rows, columns)], transpose_a, transpose_b))


@kernel
def multiply_stacks(
    i: int, lane: int, lanes: int, a: Array, b: Array, rows: int, depth: int, width: int, out: Array
) -> None:
    """One row of one product. It takes four terms at a time, to load and store the row less."""
    left, right, whole = i * depth, i // rows * depth * width, depth // 4 * 4
    for j in range(lane, width, lanes):
        out[i * width + j] = real(0)
    for k in range(0, whole, 4):
        a0, a1, a2, a3 = a[left + k], a[left + k + 1], a[left + k + 2], a[left + k + 3]
        for j in range(lane, width, lanes):
            at = right + k * width + j
            first, second = a0 * b[at] + a1 * b[at + width], a2 * b[at + 2 * width]
            out[i * width + j] += first + (second + a3 * b[at + 3 * width])
    for k in range(whole, depth):
        for j in range(lane, width, lanes):
            out[i * width + j] += a[left + k] * b[right + k * width + j]


class StackedMatMul(Node):
    """[count, rows, depth] by [count, depth, columns]."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        [g], (a, b) = grads, self.inputs
        assert g is not None
        yield a, stacked_matmul(g, transpose(b, 0, 2, 1))
        yield b, stacked_matmul(transpose(a, 0, 2, 1), g)

    def expand(self) -> Sequence[Value]:
        (count, rows, depth), width = self.inputs[0].dims, self.output.dims[2]
        arguments = [*self.inputs, rows, depth, width]
        return launch(multiply_stacks, product((count, rows)), arguments, self.output)


def stacked_matmul(a: Value, b: Value) -> Value:
    floats(a, b)
    (count, rows, depth), columns = a.dims, b.dims[2]
    b = require(b, count, depth, columns)
    if count == 1:
        return view(matmul(view(a, rows, depth), view(b, depth, columns)), 1, rows, columns)
    return emit(StackedMatMul([a, b], [tensor(same_dtype(a, b), count, rows, columns)]))
