"""Activations that are composed of others."""

from functools import partial

import numpy as np
from scipy import special

from headrace import layers as L

from support.checking import Fixed, normal
from support.op_cases.case import (
    CUBE,
    Composed,
    X,
    raw,
)

WIDE = 4 * X


def row(name, reference, **settings):
    return Composed(name, partial(getattr(L, name.split()[0]), **settings), reference, WIDE)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


# fmt: off
CASES = [
    row("logsigmoid", special.log_expit),
    row("softsign", lambda x: x / (1 + abs(x))),
    row("tanh_shrink", lambda x: x - np.tanh(x)),
    row("elu", lambda x: elu(x, 0.5), alpha=0.5),
    row("selu", lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    row("gelu", lambda x: x * special.ndtr(x)),
    row("swish", lambda x: x * special.expit(2 * x), beta=2),
    row("mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
    row("relu6", lambda x: x.clip(0, 2), threshold=2),
    row("brelu", lambda x: x.clip(-1, 24), t_min=-1),
    row("soft_relu", lambda x: np.logaddexp(x.clip(-3, 3), 0), threshold=3),
    row("stanh", lambda x: 1.7159 * np.tanh(0.67 * x)),
    row("hard_sigmoid", lambda x: (0.2 * x + 0.5).clip(0, 1)),
    row("hard_swish", lambda x: x * (x + 3).clip(0, 6) / 6),
    row("hard_shrink", lambda x: x * (abs(x) > 2), threshold=2),
    row("softshrink", lambda x: x - x.clip(-2, 2), alpha=2),
    row("thresholded_relu", lambda x: x * (x > 1)),
    Composed("prelu", raw("prelu"), lambda x, a: np.where(x > 0, x, x * a[..., 0]),
             CUBE, Fixed(normal(1, 3, 1, 1))),
    Composed("softmax of a middle axis", partial(L.softmax, axis=1),
             partial(special.softmax, axis=1), CUBE),
]
# fmt: on
