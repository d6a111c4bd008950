"""Gradients and updates."""

from functools import partial

import numpy as np

import headrace as hr
from headrace import layers as L

from support.checking import Fixed
from support.op_cases.case import (
    OTHER,
    POSITIVE,
    SMALL,
    Case,
    X,
    Y,
    raw,
)

W, RATE = Fixed(X), Fixed(np.array([0.3]))
STATE = [Fixed(Y), Fixed(X / 2), Fixed(POSITIVE)]  # A gradient and two moments.


def momentum(p, g, v, rate, nesterov=False):
    v = 0.9 * v + g
    return p - rate * (g + 0.9 * v if nesterov else v), v


def adam(p, g, m, v, rate, power1, power2):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - rate * np.sqrt(1 - power2) / (1 - power1) * m / (np.sqrt(v) + 1e-3), m, v


def finite(*grads):
    block = hr.default_main_program().global_block()
    result = block.create_var("finite", [len(grads)], "bool")
    block.append_op("check_gradients", {"X": grads}, {"Finite": result})
    return result


# fmt: off
CASES = [
    Case("backward", lambda n: hr.gradients(L.square(x := L.cast(n, "float64")), x),
         lambda n: 2.0 * n, SMALL),
    Case("check_gradients", finite, lambda *grads: np.array([np.isfinite(g).all() for g in grads]),
         X, np.where(X > 0, X, np.inf), np.where(X > 0, X, np.nan)),
    Case("merge_gradients", lambda x, y, w: raw("merge_gradients")([x, y], w),
         lambda x, y, w: w[0] * x + w[1] * y, W, Fixed(Y), Fixed(np.array([0.25, 0.75]))),
    Case("merge_states", lambda x, y: raw("merge_states")([x, y], L.assign(np.array([0.0, 1.0]))),
         lambda x, y: y, Fixed(SMALL), Fixed(OTHER)),
    Case("sgd", raw("sgd"), lambda p, g, rate: p - rate * g, W, Fixed(Y), RATE),
    Case("momentum", raw("momentum", mu=0.9), momentum, W, *STATE[:2], RATE),
    Case("momentum nesterov", raw("momentum", mu=0.9, use_nesterov=True),
         partial(momentum, nesterov=True), W, *STATE[:2], RATE),
    Case("adagrad", raw("adagrad", epsilon=1e-3),
         lambda p, g, m, rate: (p - rate * g / (np.sqrt(m + g * g) + 1e-3), m + g * g),
         W, *STATE[::2], RATE),
    Case("adam", raw("adam", epsilon=1e-3), adam, W, *STATE, RATE, RATE, Fixed(np.array([0.8]))),
]
# fmt: on
