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


def by_rows(x):
    choice = L.IfElse(x[:, :1] > 0)
    with choice.true_block():
        choice.output(L.log(choice.input(x)[:, :1]))
    with choice.false_block():
        choice.output(choice.input(x)[:, 1:2] * 2)
    return choice()


SIGNED = np.array([[0.5, 1], [-1, 2], [-3, 3], [2, 4]])

# fmt: off
CASES = [
    Composed("vacant", branches, lambda x, y: (x * x, np.tanh(y)), X, Y[:2]),
    *(Composed(op, by_rows, lambda x: np.where(x[:, :1] > 0, np.log(abs(x[:, :1])), x[:, 1:] * 2),
               SIGNED) for op in ("rows_where", "merge_rows")),
    Composed("print", partial(L.Print, first_n=1), np.copy, X),
]
# fmt: on
