"""What `fit` calls between epochs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace.trainer.metrics.base import Goal

if TYPE_CHECKING:
    from headrace.trainer.trainer import Trainer

__all__ = ["Callback", "EarlyStopping", "Pause"]

History = list[dict[str, float]]


@dataclass
class Pause:
    """What a callback is given. If any rank stops or keeps the weights, all do."""

    trainer: Trainer
    history: History  # The last entry is this pause's, and a callback may add numbers to it.
    stopping: bool = False
    keeping: bool = False

    def stop(self) -> None:
        """End this fit, once the other callbacks have been called."""
        self.stopping = True

    def keep_weights(self) -> None:
        """Have this fit end with the weights as they are now, unless later ones are kept."""
        self.keeping = True


class Callback(ABC):
    """A callback with a memory. One without can be any function of a `Pause`."""

    state: Any = None  # JSON data. It is saved with the job, and is put back after a restart.

    def start(self, goals: Mapping[str, Goal | None]) -> None:  # noqa: B027
        """Called before any training, with the history's keys and which way each is better."""

    @abstractmethod
    def __call__(self, pause: Pause) -> None: ...


class EarlyStopping(Callback):
    """Stops once `monitor` has not been better by more than `min_delta` for `patience` pauses.

    By default it watches the first validation metric, or else the training loss. With
    `restore_best`, the fit ends with the best weights, whether or not it stops early.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 2,
        *,
        min_delta: float = 0.0,
        goal: Goal | None = None,
        restore_best: bool = False,
    ) -> None:
        if goal not in (None, "min", "max"):
            raise ValueError(f"the goal is 'min' or 'max', not {goal!r}")
        if not (patience >= 1 and min_delta >= 0):
            raise ValueError("patience must be at least 1, and min_delta at least 0")
        self._asked, self._patience, self._min_delta = (monitor, goal), patience, min_delta
        self._restore_best = restore_best

    def start(self, goals: Mapping[str, Goal | None]) -> None:
        monitor, goal = self._asked
        self._monitor = monitor or next((key for key in goals if key != "loss"), "loss")
        if goal is None and self._monitor not in goals:
            raise self._unknown(goals)
        if (goal := goal or goals[self._monitor]) is None:
            raise ValueError(
                f"EarlyStopping cannot tell which way {self._monitor!r} is better; "
                "give it goal='min' or goal='max'"
            )
        self._sign = 1 if goal == "min" else -1

    def __call__(self, pause: Pause) -> None:
        if self._monitor not in pause.history[-1]:
            raise self._unknown(pause.history[-1])
        best, waited = math.inf, 0
        for entry in pause.history:
            waited += 1
            if (value := self._sign * entry.get(self._monitor, math.nan)) < best - self._min_delta:
                best, waited = value, 0
        if self._restore_best and not waited:
            pause.keep_weights()
        if waited >= self._patience:
            pause.stop()

    def _unknown(self, keys: Mapping[str, object]) -> ValueError:
        return ValueError(f"EarlyStopping watches {self._monitor!r}, but fit has only {list(keys)}")
