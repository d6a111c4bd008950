"""Metrics for `Trainer.evaluate`. Each reduces to sums, so it merges exactly across trainers."""

from abc import ABC, abstractmethod

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import ProgramError
from headrace.core.ir.variable import Variable

__all__ = ["AUC", "Accuracy", "Mean", "Metric"]


class Metric(ABC):
    def __init__(self, *inputs: Variable) -> None:
        if not all(isinstance(x, Variable) for x in inputs):
            raise TypeError(f"{type(self).__name__} takes Variables")
        self.inputs = inputs

    @abstractmethod
    def measure(self, samples: int, *values: HostArray) -> HostArray:
        """A vector of sums over a batch, which may be empty, given the inputs' values."""

    @abstractmethod
    def result(self, sums: HostArray) -> float: ...


class Mean(Metric):
    """The mean of a variable's elements. One that is already a batch's mean counts per sample."""

    def __init__(self, x: Variable) -> None:
        super().__init__(x)
        self._per_batch = (x.shape or ())[:1] != (-1,)

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        total, count = values[0].sum(dtype=np.float64), values[0].size
        return np.array([total * samples, count * samples] if self._per_batch else [total, count])

    def result(self, sums: HostArray) -> float:
        return float(sums[0] / sums[1]) if sums[1] else float("nan")


class Accuracy(Metric):
    """How often the highest score is the label's. A single column is the probability of class 1."""

    def __init__(self, scores: Variable, label: Variable) -> None:
        super().__init__(scores, label)

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        scores, labels = _rows(values[0]), _labels(values, max(values[0].shape[-1], 2))
        predicted = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0.5
        right = (predicted == labels) & ~np.isnan(scores).any(1)
        return np.array([right.sum(), len(labels)], np.float64)

    result = Mean.result


class AUC(Metric):
    """The area under the ROC curve, for probabilities whose last column is that of class 1.

    Scores are counted in bins that are even in log odds, so rare positives are told apart too.
    """

    _BINS, _LIMIT = 1 << 16, 16.0

    def __init__(self, probabilities: Variable, label: Variable) -> None:
        super().__init__(probabilities, label)

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        p, labels = _rows(values[0])[:, -1].astype(np.float64), _labels(values, 2)
        if not ((p >= 0) & (p <= 1)).all():
            raise ProgramError(
                f"AUC takes probabilities, but {self.inputs[0].name!r} is outside 0 to 1"
            )
        with np.errstate(divide="ignore"):
            odds = np.clip(np.log(p) - np.log1p(-p), -self._LIMIT, self._LIMIT)
        bins = ((odds / self._LIMIT + 1) / 2 * (self._BINS - 1)).astype(np.int64)
        return np.bincount(labels * self._BINS + bins, minlength=2 * self._BINS).astype(np.float64)

    def result(self, sums: HostArray) -> float:
        negatives, positives = sums.reshape(2, -1)
        pairs = negatives.sum() * positives.sum()
        in_order = (positives * (np.cumsum(negatives) - negatives / 2)).sum()
        return float(in_order / pairs) if pairs else float("nan")


def _rows(scores: HostArray) -> HostArray:
    return scores.reshape(-1, scores.shape[-1] if scores.ndim > 1 else 1)


def _labels(values: tuple[HostArray, ...], classes: int) -> HostArray:
    scores, labels = _rows(values[0]), values[1].ravel()
    if len(labels) != len(scores):
        raise ProgramError(f"there are {len(labels)} labels for {len(scores)} rows of scores")
    if len(wrong := labels[(labels < 0) | (labels >= classes) | (labels % 1 != 0)]):
        raise ProgramError(f"label {wrong[0]} is not a class from 0 to {classes - 1}")
    return labels.astype(np.int64)
