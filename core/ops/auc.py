"""The two halves of `layers.auc`: counting scores into bins, and the area that the counts give."""

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.values import Value, number, tensor
from headrace.core.ops.registry import op
from headrace.core.primitives.basic import floats, host, product, require, view
from headrace.core.primitives.elementwise import cast
from headrace.core.primitives.layout import split
from headrace.core.primitives.reduce import sum_over


@op("Predict Label -> Out")
def count_scores(scores: Value, label: Value, *, bins: int) -> Value:
    """A row for the negatives and one for the positives, of the last column's probabilities."""
    floats(scores)
    if len(scores.dims) != 2 or scores.shape[1] not in (1, 2) or bins < 2:
        raise RuleError(f"it takes one or two columns and two bins or more, not {scores}, {bins}")
    last = split(scores, [scores.shape[1] - 1, 1], 1)[1]
    label = require(view(label, product(label.dims)), scores.dims[0])
    # An axis of unknown size makes the sum one over the batch, to which all trainers add.
    one = number()
    counts = host(_counted, [last, label, bins], one, tensor("float64", one, 2, bins))
    return cast(view(sum_over(counts, [0]), 2, bins), "int64")


def _counted(scores: HostArray, label: HostArray, bins: int) -> tuple[int, HostArray]:
    if (wrong := (scores < 0) | (scores > 1)).any():
        raise RuleError(f"it takes probabilities, not {scores[wrong][0]}")
    real = ~np.isnan(scores)  # A step that has diverged is reported by its gradients.
    places = (scores[real] * scores.dtype.type(bins - 1)).astype(np.int64)
    return 1, np.bincount(places + bins * (label[real] > 0), minlength=2 * bins).astype(np.float64)


@op("Negatives Positives -> Out")
def roc_area(negatives: Value, positives: Value) -> Value:
    """Of counts by rising score, in any number of rows. It is 0 while a class is missing."""
    inputs = [negatives, require(positives, *negatives.dims), negatives.dims[-1]]
    return host(_area, inputs, tensor("float64", 1))


def _area(negatives: HostArray, positives: HostArray, bins: int) -> HostArray:
    negatives, positives = (x.reshape(-1, bins).sum(0, np.float64) for x in (negatives, positives))
    beaten = (positives * (negatives.cumsum() - negatives / 2)).sum()
    return np.array([beaten / max(negatives.sum() * positives.sum(), 1)])
