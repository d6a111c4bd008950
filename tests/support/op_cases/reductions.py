"""Products and reductions."""

from functools import partial

import numpy as np
from scipy import special

from headrace import layers as L

from support.checking import Fixed, normal
from support.op_cases.case import (
    CUBE,
    Case,
    X,
)

# fmt: off
CASES = [
    Case("mul", L.mul, np.matmul, X, Fixed(normal(4, 2))),
    Case("mul flattened", partial(L.mul, x_num_col_dims=2), np.matmul, CUBE, Fixed(normal(4, 2))),
    Case("softmax", L.softmax, partial(special.softmax, axis=-1), CUBE),
    Case("log_softmax", L.log_softmax, partial(special.log_softmax, axis=-1), X + 500),
    Case("mean", L.mean, lambda x: x.mean().reshape(1), X),
    Case("reduce_mean", lambda x: L.reduce_mean(x, 1, True), lambda x: x.mean(1)[:, None], CUBE),
    Case("reduce_sum", lambda x: L.reduce_sum(x, [0, -1]), lambda x: x.sum((0, 2)), CUBE),
]
# fmt: on
