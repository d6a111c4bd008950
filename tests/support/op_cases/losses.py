"""Losses and accuracy."""

from functools import partial

import numpy as np
from scipy import special

from headrace import layers as L

from support.op_cases.case import (
    POSITIVE,
    PROBABILITIES,
    Case,
    X,
    Y,
)

LABELS, SKIPPED = np.array([[3], [0], [2]]), np.array([[3], [-100], [2]])


def picked(log_p, labels):
    return np.where(labels < 0, 0, -np.take_along_axis(log_p, np.maximum(labels, 0), 1))


# fmt: off
CASES = [
    Case("cross_entropy", L.cross_entropy, lambda p, y: picked(np.log(p), y), POSITIVE, SKIPPED),
    Case("cross_entropy soft", partial(L.cross_entropy, soft_label=True),
         lambda p, y: -(y * np.log(p)).sum(1, keepdims=True), POSITIVE, PROBABILITIES),
    Case("cross_entropy of softmax", lambda x, y: L.cross_entropy(L.softmax(x), y),
         lambda x, y: picked(special.log_softmax(x, 1), y), X, LABELS),
    Case("softmax_with_cross_entropy", L.softmax_with_cross_entropy,
         lambda x, y: picked(special.log_softmax(x, 1), y), X, SKIPPED),
    Case("sigmoid_cross_entropy_with_logits", L.sigmoid_cross_entropy_with_logits,
         lambda x, y: np.logaddexp(x, 0) - x * y, X, PROBABILITIES),
    Case("square_error_cost", L.square_error_cost, lambda x, y: (x - y) ** 2, X, Y),
    Case("accuracy", partial(L.accuracy, k=2), lambda x, y: np.array([0.75]),
         np.array([[1.0, 2, 3]] * 4), np.array([[0], [1], [2], [1]])),
]
# fmt: on
