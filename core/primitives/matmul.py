"""The matrix product, which each back end hands to its BLAS."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, Node, emit
from headrace.core.graph.values import Dim, Value, shape_of, tensor
from headrace.core.primitives.basic import compatible, floats, require, same_dtype


@dataclass(eq=False)
class MatMul(Node):
    transpose_a: bool
    transpose_b: bool

    @property
    def depth(self) -> Dim:
        """The size that is summed over."""
        return self.inputs[0].dims[0 if self.transpose_a else 1]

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
