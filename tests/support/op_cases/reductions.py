"""Products and reductions."""

from functools import partial

import numpy as np
from scipy import special

from headrace import layers as L

from support.checking import Fixed, normal
from support.op_cases.case import (
    CUBE,
    OTHER,
    Case,
    Composed,
    X,
    Y,
)

SORTS = (np.sort, -1), (np.argsort, 1)


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


# fmt: off
CASES = [
    Case("mul", L.mul, np.matmul, X, Fixed(normal(4, 2))),
    Case("mul flattened", partial(L.mul, x_num_col_dims=2), np.matmul, CUBE, Fixed(normal(4, 2))),
    Case("softmax", L.softmax, partial(special.softmax, axis=-1), CUBE),
    Case("log_softmax", L.log_softmax, partial(special.log_softmax, axis=-1), X + 500),
    Case("mean", L.mean, lambda x: x.mean().reshape(1), X),
    Case("reduce_mean", lambda x: L.reduce_mean(x, 1, True), lambda x: x.mean(1)[:, None], CUBE),
    Case("reduce_sum", lambda x: L.reduce_sum(x, [0, -1]), lambda x: x.sum((0, 2)), CUBE),
    Composed("matmul", lambda x, y: L.matmul(x, y, False, True, 2), lambda x, y: 2 * x @ y.T, CUBE,
             Y),
    Case("matmul stacked", L.matmul, np.matmul, normal(2, 3, 5), normal(2, 5, 2)),
    Composed("matmul broadcast", partial(L.matmul, transpose_x=True, transpose_y=True),
             lambda x, y: x.swapaxes(2, 3) @ y.swapaxes(1, 2), CUBE[:, None],
             Fixed(normal(2, 1, 3))),
    Composed("matmul vectors", lambda x, v: (x @ v, v @ v),
             lambda x, v: (x @ v, (v @ v)[None]), CUBE, Fixed(Y[0])),
    Composed("cos_sim", L.cos_sim, lambda x, y: (unit(x) * unit(y)).sum(1, keepdims=True), X, Y),
    Composed("reduce_sum of integers", L.reduce_sum, lambda x: x.sum()[None],
             np.array([2**60, -5, -2**60])),
    Case("reduce_max", lambda x: L.reduce_max(x, [0, 2]), lambda x: x.max((0, 2)), CUBE),
    Case("reduce_min", lambda x: L.reduce_min(x, 1), lambda x: x.min(1), OTHER),
    Case("reduce_prod", lambda x: L.reduce_prod(x, 1), lambda x: x.prod(1), np.triu(X)),
    Composed("reduce_any", lambda x: L.reduce_any(x > 1, 0), lambda x: (x > 1).any(0), X),
    Composed("reduce_all", lambda x: L.reduce_all(x < 1, 0), lambda x: (x < 1).all(0), X),
    Case("cumsum", lambda x: (L.cumsum(x), L.cumsum(x, 1, True, True)),
         lambda x: (x.cumsum(2), x.sum(1, keepdims=True) - x.cumsum(1)), CUBE),
    Case("top_k", partial(L.topk, k=4), lambda x: tuple(f(-x)[:, :4] * s for f, s in SORTS),
         normal(2, 11)),
    Composed("top_k as a sort", partial(L.argsort, axis=0),
             lambda x: (np.sort(x, 0), np.argsort(x, 0, "stable")), np.int64(2 * normal(9, 3))),
    Composed("arg_max", lambda x: (L.argmax(x, 1), L.argmin(x)),
             lambda x: (x.argmax(1), x.argmin(0)), CUBE),
]
# fmt: on
