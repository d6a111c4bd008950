"""The area under the ROC curve.

A summary has a row for each distinct score of each group, so no fixed bins hide the order of the
small probabilities that rare positives have.
"""

import math
from collections.abc import Sequence

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import ProgramError
from headrace.core.ir.variable import Variable
from headrace.trainer.metrics.base import OfScores

MOST_SCORES = 1 << 20
# A key is an integer that sorts as its score does, without its last `dropped` bits.
_ROW = np.dtype(
    [("group", "i8"), ("key", "u8"), ("negative", "f8"), ("positive", "f8"), ("dropped", "u1")]
)
_NOT_A_NUMBER = 0  # No number has this key, which dropping bits leaves as it is.


class AUC(OfScores):
    """The share of pairs of a positive and a negative that are in order. A tie counts as half.

    `scores` is one column of any scores, or the probabilities of classes 0 and 1. With `group`,
    an integer such as a user's id, it is the mean AUC of the groups that have both classes, each
    counting by the weight of its samples.
    """

    goal = "max"

    def __init__(
        self,
        scores: Variable,
        label: Variable,
        weight: Variable | None = None,
        *,
        group: Variable | None = None,
    ) -> None:
        super().__init__(scores, label, weight)
        self._grouped = group is not None
        if group is not None:
            if not isinstance(group, Variable) or group.dtype.kind != "i":
                raise ProgramError(f"a group must be a Variable of integers, not {group!r}")
            self.inputs += (group,)

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        scores = self._scores(values)
        scores = scores[:, 0] if scores.shape[1] == 1 else self._of_class_1(values)
        labels, weights = self._labels(values), self._weights(values)
        rows = np.zeros(len(scores), _ROW)
        rows["group"] = self._column(values, -1, "groups") if self._grouped else 0
        rows["key"] = _keys(scores)
        rows["negative"], rows["positive"] = weights * (1 - labels), weights * labels
        return rows[weights > 0]

    def merge(self, summaries: Sequence[HostArray]) -> HostArray:
        """Without groups, as few bits are dropped as leave `MOST_SCORES` rows. Some of the samples
        never need more dropped than all do, so the order of merging does not matter."""
        rows = np.concatenate(summaries)
        rows = _without_bits(rows, rows["dropped"].max(initial=0))
        rows = _added_up(rows[np.lexsort((rows["key"], rows["group"]))])
        if len(rows) > MOST_SCORES and not self._grouped:
            gaps = rows["key"][1:] ^ rows["key"][:-1]
            closed = np.partition(gaps, -MOST_SCORES)[-MOST_SCORES]
            rows = _added_up(_without_bits(rows, int(closed).bit_length()))
        return rows

    def result(self, summary: HostArray) -> float:
        if not len(summary) or (summary["key"] == _NOT_A_NUMBER).any():
            return math.nan
        negative, positive = summary["negative"], summary["positive"]
        starts = _starts(summary["group"])
        below = np.cumsum(negative) - negative
        below -= np.repeat(below[starts], np.diff(starts, append=len(summary)))
        in_order, negatives, positives = (
            np.add.reduceat(x, starts)
            for x in (positive * (below + negative / 2), negative, positive)
        )
        if not (both := (negatives > 0) & (positives > 0)).any():
            return math.nan
        areas = in_order[both] / (negatives * positives)[both]
        return float(np.average(areas, weights=(negatives + positives)[both]))


def _keys(scores: HostArray) -> HostArray:
    bits = (scores + 0.0).view(np.uint64)  # The sum turns -0 into 0.
    keys = np.where(scores < 0, ~bits, bits | np.uint64(1 << 63))
    return np.where(np.isnan(scores), np.uint64(_NOT_A_NUMBER), keys)


def _without_bits(rows: HostArray, count: int) -> HostArray:
    rows["key"] = rows["key"] >> np.uint64(count) << np.uint64(count)
    rows["dropped"] = count
    return rows


def _added_up(rows: HostArray) -> HostArray:
    """Sorted rows, with each run of one group and key as one row."""
    starts = _starts(rows["group"], rows["key"])
    merged = rows[starts]
    for field in ("negative", "positive"):
        merged[field] = np.add.reduceat(rows[field], starts)
    return merged


def _starts(*columns: HostArray) -> HostArray:
    """Where any of the columns differs from the row before."""
    is_new = np.ones(len(columns[0]), bool)
    is_new[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(is_new)
