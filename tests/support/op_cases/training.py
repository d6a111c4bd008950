"""Gradients and updates."""

from functools import partial

import numpy as np

import headrace as hr
from headrace import layers as L
from headrace.core.ir.building import append_to
from headrace.core.ops.registry import OPS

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

COUNT, YES, NO = (Fixed(np.array([x])) for x in (3, True, False))
UNSET = Fixed(np.array([-1.0]))


def momentum(p, g, v, rate, nesterov=False):
    v = 0.9 * v + g
    return p - rate * (g + 0.9 * v if nesterov else v), v


def adam(p, g, m, v, rate, t, weight_decay=0):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    step = np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-3)
    return p - rate * (step + weight_decay * p), m, v


def adamax(p, g, m, u, rate, t):
    m, u = 0.9 * m + 0.1 * g, np.maximum(abs(g), 0.999 * u + 1e-3)
    return p - rate / (1 - 0.9**t) * m / u, m, u


def decayed_adagrad(p, g, m, rate):
    m = 0.95 * m + 0.05 * g * g
    return p - rate * g / (np.sqrt(m) + 1e-3), m


def centered_rmsprop(p, g, v, s, rate, a):
    s, a = 0.95 * s + 0.05 * g * g, 0.95 * a + 0.05 * g
    v = 0.5 * v + rate * g / np.sqrt(s - a * a + 1e-3)
    return p - v, v, s, a


def adadelta(p, g, s, u, rate):
    s = 0.95 * s + 0.05 * g * g
    d = g * np.sqrt((u + 1e-3) / (s + 1e-3))
    return p - rate * d, s, 0.95 * u + 0.05 * d * d


def ftrl(p, g, n, z, rate, k=0.5):
    grown = n + g * g
    z = z + g - p * (grown**k - n**k) / rate
    return np.where(abs(z) > 0.7, (0.7 * np.sign(z) - z) / (grown**k / rate + 0.4), 0), grown, z


def update(op_type, **attrs):
    """Like `raw`, without the optional inputs that are not given."""

    def build(*inputs):
        return raw(op_type, **attrs)(*inputs, *[None] * (len(OPS[op_type].inputs) - len(inputs)))

    return build


def accumulated(grad, due, total):
    block, inputs = grad.block, {"Grad": grad, "Due": due, "Sum": total}
    rest = block.create_var("rest")
    return append_to(block, "accumulate", inputs, {"scale": 0.5}, SumOut=rest), rest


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
    Case("sgd", update("sgd"), lambda p, g, rate: p - rate * g, W, Fixed(Y), RATE),
    Case("sgd not due", update("sgd"), lambda p, *_: p, W, Fixed(Y), RATE, NO),
    Case("momentum", update("momentum", mu=0.9), momentum, W, *STATE[:2], RATE),
    Case("momentum nesterov", update("momentum", mu=0.9, use_nesterov=True),
         partial(momentum, nesterov=True), W, *STATE[:2], RATE),
    Case("adagrad", update("adagrad", epsilon=1e-3),
         lambda p, g, m, rate: (p - rate * g / (np.sqrt(m + g * g) + 1e-3), m + g * g),
         W, *STATE[::2], RATE),
    Case("decayed_adagrad", update("decayed_adagrad", epsilon=1e-3), decayed_adagrad,
         W, *STATE[::2], RATE),
    Case("adam", update("adam", epsilon=1e-3), adam, W, *STATE, RATE, COUNT),
    Case("adam weight decay", update("adam", epsilon=1e-3, weight_decay=0.1),
         partial(adam, weight_decay=0.1), W, *STATE, RATE, COUNT),
    Case("adamax", update("adamax", epsilon=1e-3), adamax, W, *STATE, RATE, COUNT),
    Case("rmsprop centered", update("rmsprop", epsilon=1e-3, momentum=0.5), centered_rmsprop,
         W, *STATE, RATE, Fixed(Y / 9)),
    Case("adadelta", update("adadelta", epsilon=1e-3), adadelta,
         W, *STATE[::2], Fixed(abs(X)), RATE),
    Case("ftrl", update("ftrl", l1=0.7, l2=0.2), ftrl, W, *STATE[::2], STATE[1], RATE),
    Case("ftrl power", update("ftrl", l1=0.7, l2=0.2, lr_power=-0.3), partial(ftrl, k=0.3),
         W, *STATE[::2], STATE[1], RATE),
    Case("learning_rate", update("learning_rate"), lambda r, _: r.astype(float), RATE, UNSET),
    Case("count_step", raw("count_step", step=2), lambda n: n + 2, COUNT),
    Case("count_update", raw("count_update"), lambda n, due: n + due, COUNT, YES),
    Case("count_to", raw("count_to", steps=4), lambda n: (n == 3, n * 0), COUNT),
    Case("l1_decay", raw("l1_decay", coeff=0.1), lambda p, g: g + 0.1 * np.sign(p), W, Fixed(Y)),
    Case("l2_decay", raw("l2_decay", coeff=0.1), lambda p, g: g + 0.1 * p, W, Fixed(Y)),
    Case("clip_gradient", raw("clip_gradient", min=-0.2, max=0.5), lambda g: g.clip(-0.2, 0.5), W),
    Case("squared_norms", lambda *g: raw("squared_norms", groups=[2, 0, 2], count=3)(g),
         lambda a, b, c: np.array([(b * b).sum(), 0.0, (a * a + c * c).sum()]), W, *STATE[:2]),
    Case("limit_norm", raw("limit_norm", group=1, max_norm=1.5), lambda g, _: g / 2,
         W, Fixed(np.array([1.0, 9.0]))),
    Case("accumulate", accumulated, lambda g, _, s: ((g + s) / 2, g + s), W, NO, Fixed(Y)),
]
# fmt: on
