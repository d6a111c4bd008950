"""Matrix products and similarities."""

from headrace.core.errors import RuleError
from headrace.core.graph.values import Value, shape_of
from headrace.core.ops.registry import op
from headrace.core.ops.traced import sharing_lod
from headrace.core.primitives import matmul as products
from headrace.core.primitives.basic import compatible, matrix, product, require, view, with_lod
from headrace.core.primitives.elementwise import apply, broadcast, broadcast_dims, equal, where
from headrace.core.primitives.layout import moved
from headrace.core.primitives.reduce import sum_over
from headrace.core.primitives.shares import mixing


@op("X Y -> Out")
def mul(x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Value:
    """The product of `x` and `y`, each flattened to a matrix at the given axis."""
    for operand, axis in ((x, x_num_col_dims), (y, y_num_col_dims)):
        if not 0 < axis < len(operand.dims):
            raise RuleError(f"{operand} cannot be made a matrix at axis {axis}")
    result = products.matmul(matrix(x, x_num_col_dims), mixing(matrix(y, y_num_col_dims), [0, 1]))
    return with_lod(view(result, *x.dims[:x_num_col_dims], *y.dims[y_num_col_dims:]), x.lod)


@op("X Y -> Out")
def matmul(
    x: Value, y: Value, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0
) -> Value:
    """Over the last two axes; the others broadcast. A vector `x` is a row, and `y` a column."""
    a = view(x, 1, *x.dims) if len(x.dims) == 1 else x
    b = view(y, *y.dims, 1) if len(y.dims) == 1 else y
    a = moved(a, -1, -2) if transpose_x else a
    inner, columns = reversed(b.dims[-2:]) if transpose_y else b.dims[-2:]
    if not compatible(a.shape[-1:], shape_of([inner])):
        raise RuleError(f"cannot multiply {x} by {y}: the inner sizes differ")
    if len(b.dims) == 2:
        result = products.matmul(matrix(a, -1), mixing(b, [0, 1]), False, transpose_y)
        dims = [*a.dims[:-1], columns]
    else:
        b = moved(b, -1, -2) if transpose_y else b
        stack = broadcast_dims(a.dims[:-2], b.dims[:-2])
        a, b = (
            view(broadcast(z, *stack, *z.dims[-2:]), product(stack), *z.dims[-2:]) for z in (a, b)
        )
        result, dims = products.stacked_matmul(a, b), [*stack, a.dims[1], columns]
    if len(x.dims) == 1 and not transpose_x:
        del dims[-2]
    if len(y.dims) == 1 and not transpose_y:
        del dims[-1]
    result = view(result if alpha == 1 else result * alpha, *dims or [1])
    return with_lod(result, x.lod if result.dims[0] is x.dims[0] else ())


@op("X Y -> Out")
def cos_sim(x: Value, y: Value) -> Value:
    """Of each row of `x` with the same row of `y`, or with its only one. With zeros it is 0."""
    a, b = matrix(x), matrix(y)
    b = require(b, 1 if b.dims[0] == 1 else a.dims[0], a.dims[1])
    return sharing_lod(sum_over(a * b, [1]) / (_length(a) * _length(b)), x, y)


def _length(rows: Value) -> Value:
    squares = sum_over(rows * rows, [1])
    return apply("sqrt", where(equal(squares, 0), 1, squares))
