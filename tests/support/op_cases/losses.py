"""Losses and accuracy."""

from functools import partial

import numpy as np
from scipy import special

from headrace import layers as L

from support.op_cases.case import (
    POSITIVE,
    PROBABILITIES,
    SMALL,
    Case,
    Composed,
    X,
    Y,
    raw,
)

LABELS, SKIPPED = np.array([[3], [0], [2]]), np.array([[3], [-100], [2]])


def picked(log_p, labels):
    return np.where(labels < 0, 0, -np.take_along_axis(log_p, np.maximum(labels, 0), 1))


def bpr(x, labels):
    return (np.logaddexp(0, x + picked(x, labels)).sum(1, keepdims=True) - np.log(2)) / 3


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
    Composed("count_scores", raw("count_scores", bins=3),
             lambda p, y: np.array([[1, 0, 1], [1, 2, 0]]),
             np.array([[0], [0.49], [0.5], [0.9], [1]]), np.array([[0], [1], [1], [1], [0]])),
    Composed("roc_area", raw("roc_area"), lambda *_: np.array([(0.5 + 2 * 1) / 6]),
             np.array([[1, 0, 1]]), np.array([[1, 2, 0]])),
    Composed("log_loss", partial(L.log_loss, epsilon=0.1),
             lambda p, y: -y * np.log(p + 0.1) - (1 - y) * np.log(1.1 - p), PROBABILITIES, Y),
    Composed("huber_loss", partial(L.huber_loss, delta=0.8),
             lambda x, y: special.huber(0.8, x - y), X, Y),
    Composed("kldiv_loss", partial(L.kldiv_loss, reduction="none"),
             lambda x, y: special.rel_entr(y, np.exp(x)), X, POSITIVE),
    Composed("margin_rank_loss", L.margin_rank_loss,
             lambda y, a, b: np.maximum(0, 0.1 - y * (a - b)), np.sign(X * Y), X, Y),
    Composed("bpr_loss", L.bpr_loss, bpr, X, LABELS),
    Composed("weigh", lambda x, y, w: L.square_error_cost(x, y, sample_weight=w),
             lambda x, y, w: (x - y) ** 2 * w[:, None], X[:, :1], Y[:, :1], Y[:, 1]),
    Composed("tree_path", raw("tree_path", num_classes=3),
             lambda y: (np.array([[0, -1], [1, 0], [1, 0]]), np.array([[1, 1], [0, 0], [1, 0]])),
             SMALL.T - 1),
]
# fmt: on
