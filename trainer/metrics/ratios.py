"""Metrics that are one weighted sum over another."""

import math
from collections.abc import Sequence

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import ProgramError
from headrace.core.ir.variable import Variable
from headrace.trainer.metrics.base import OfScores, ratio


class _Ratio(OfScores):
    def result(self, summary: HostArray) -> float:
        return ratio(summary)

    def _sums(
        self, values: Sequence[HostArray], above: HostArray, below: HostArray | float = 1.0
    ) -> HostArray:
        """A row of weight 0 is left out, whatever it holds."""
        weights = self._weights(values)
        return np.array([(np.where(weights > 0, x, 0) * weights).sum() for x in (above, below)])


class Accuracy(_Ratio):
    """How often the label is among the `k` best scores. One column is the probability of class 1.

    Of equal scores, the earlier class is the better.
    """

    goal = "max"

    def __init__(
        self, scores: Variable, label: Variable, weight: Variable | None = None, *, k: int = 1
    ) -> None:
        super().__init__(scores, label, weight)
        if not isinstance(k, int) or k < 1:
            raise ValueError(f"k must be a whole number from 1 up, not {k!r}")
        self._k = k

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        scores = self._scores(values)
        if scores.shape[1] == 1:
            scores = np.hstack([1 - self._probabilities(values), scores])
        labels = self._labels(values, scores.shape[1])[:, None]
        own = np.take_along_axis(scores, labels, 1)
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < labels))
        return self._sums(values, (ahead.sum(1) < self._k) & ~np.isnan(scores).any(1))


class LogLoss(_Ratio):
    """The mean of -log(the label's probability). One column is the probability of class 1.

    A probability counts as at least its dtype's epsilon, below which 1 - p cannot be told from 0.
    """

    goal = "min"

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        p = self._probabilities(values)
        p = np.hstack([1 - p, p]) if p.shape[1] == 1 else p
        own = np.take_along_axis(p, self._labels(values, p.shape[1])[:, None], 1)[:, 0]
        least = np.finfo(np.float32 if values[0].dtype == np.float32 else np.float64).eps
        return self._sums(values, -np.log(np.maximum(own, least)))


class Calibration(_Ratio):
    """The positives that the probabilities predict, over those that there are. 1 is best."""

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        return self._sums(values, self._of_class_1(values), self._labels(values))


class RMSE(_Ratio):
    """The root of the mean squared difference between the scores and the labels."""

    goal = "min"

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        if values[0].size != values[1].size:
            shapes = [list(x.shape) for x in values[:2]]
            raise ProgramError(f"the scores have shape {shapes[0]}, but the labels {shapes[1]}")
        scores = self._scores(values)
        return self._sums(values, np.square(scores - values[1].reshape(scores.shape)).mean(1))

    def result(self, summary: HostArray) -> float:
        return math.sqrt(ratio(summary))
