"""What a metric is, and the checks of its inputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import ProgramError
from headrace.core.ir.variable import Variable

Goal = Literal["min", "max"]


class Metric(ABC):
    """The base of all metrics: summarise each batch, merge the summaries, and read the result."""

    goal: Goal | None = None  # Which way is better, for early stopping.

    def __init__(self, *inputs: Variable) -> None:
        if not all(isinstance(x, Variable) for x in inputs):
            raise TypeError(f"{type(self).__name__} takes Variables")
        self.inputs = inputs

    @abstractmethod
    def measure(self, samples: int, *values: HostArray) -> HostArray:
        """The summary of a batch, which may be empty, given the inputs' values."""

    def merge(self, summaries: Sequence[HostArray]) -> HostArray:
        """One summary in place of several. By default they are sums, and are added up."""
        total: HostArray = np.sum(summaries, axis=0)
        return total

    @abstractmethod
    def result(self, summary: HostArray) -> float:
        """The metric's value, from the summary of all batches."""


class OfScores(Metric):
    """Its inputs are rows of scores, a label for each row, and then any weights."""

    def __init__(self, scores: Variable, label: Variable, weight: Variable | None = None) -> None:
        super().__init__(scores, label, *([] if weight is None else [weight]))
        self._weighted = weight is not None

    def _scores(self, values: Sequence[HostArray]) -> HostArray:
        scores = values[0].astype(np.float64)
        return scores.reshape(-1, scores.shape[-1] if scores.ndim > 1 else 1)

    def _probabilities(self, values: Sequence[HostArray]) -> HostArray:
        scores = self._scores(values)
        if len(wrong := scores[(scores < 0) | (scores > 1)]):
            raise ProgramError(
                f"{type(self).__name__} takes probabilities, but {self.inputs[0].name!r} holds "
                f"{wrong[0]:g}; apply sigmoid or softmax"
            )
        return scores

    def _of_class_1(self, values: Sequence[HostArray]) -> HostArray:
        if (classes := (scores := self._probabilities(values)).shape[1]) > 2:
            raise ProgramError(f"{type(self).__name__} is for two classes, not {classes}")
        return scores[:, -1]

    def _column(self, values: Sequence[HostArray], place: int, what: str) -> HostArray:
        column, rows = values[place].ravel(), math.prod(values[0].shape[:-1] or values[0].shape)
        if len(column) != rows:
            raise ProgramError(f"there are {len(column)} {what} for {rows} rows of scores")
        return column

    def _labels(self, values: Sequence[HostArray], classes: int = 2) -> HostArray:
        labels = self._column(values, 1, "labels")
        if len(wrong := labels[(labels < 0) | (labels >= classes) | (labels % 1 != 0)]):
            raise ProgramError(f"label {wrong[0]} is not a class from 0 to {classes - 1}")
        return labels.astype(np.int64)

    def _weights(self, values: Sequence[HostArray]) -> HostArray:
        if not self._weighted:
            return np.ones(len(self._scores(values)))
        weights = self._column(values, 2, "weights").astype(np.float64)
        if len(wrong := weights[~((weights >= 0) & (weights < math.inf))]):
            raise ProgramError(f"a weight must be finite and not negative, but one is {wrong[0]}")
        return weights


def ratio(sums: HostArray) -> float:
    return float(sums[0] / sums[1]) if sums[1] else math.nan
