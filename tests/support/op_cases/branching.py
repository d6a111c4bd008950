"""Conditionals and printing."""

from functools import partial

import numpy as np

from headrace import layers as L

from support.op_cases.case import (
    Composed,
    X,
    Y,
)


def branches(x, y):
    is_long = L.shape(x)[0] > 2
    return [
        L.cond(chosen, lambda: x * x, lambda: L.tanh(y))
        for chosen in (is_long, L.logical_not(is_long))
    ]


# fmt: off
CASES = [
    Composed("vacant", branches, lambda x, y: (x * x, np.tanh(y)), X, Y[:2]),
    Composed("print", partial(L.Print, first_n=1), np.copy, X),
]
# fmt: on
