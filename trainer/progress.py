"""Showing how an epoch is going, on standard error."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta

_BAR_WIDTH = 24
_REDRAW_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Progress:
    """A line that is redrawn on a terminal or in a notebook, and now and then repeated in a log."""

    def __init__(
        self, title: str, samples: int, samples_after: int, visible: bool, done: int = 0
    ) -> None:
        """`samples_after` are those of later epochs, which the time left includes."""
        self._title, self._visible = title, visible
        self._total, self._after = samples, samples_after
        self._redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._started = self._shown = time.monotonic()
        self._done = self._done_before = done  # An earlier run did those.

    @property
    def samples_per_second(self) -> float:
        return (self._done - self._done_before) / max(time.monotonic() - self._started, 1e-9)

    def reach(self, done: int, loss: float) -> None:
        self._done = done
        due = time.monotonic() - self._shown > (_REDRAW_SECONDS if self._redraws else _LOG_SECONDS)
        if due and self._done < self._total:
            self._show(loss, end="" if self._redraws else "\n")

    def finish(self, done: int, loss: float) -> None:
        self._done = done
        self._show(loss, end="\n")

    def report(self, scores: Mapping[str, float]) -> None:
        if self._visible and scores:
            listed = "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
            print(f"{self._title}  {listed}", file=sys.stderr, flush=True)

    def _show(self, loss: float, end: str) -> None:
        self._shown = time.monotonic()
        filled = _BAR_WIDTH * self._done // self._total
        left = timedelta(
            seconds=round((self._total - self._done + self._after) / self.samples_per_second)
        )
        line = (
            f"{self._title} [{'#' * filled:<{_BAR_WIDTH}}] {100 * self._done // self._total:3d}%  "
            f"loss {loss:.4f}  {self.samples_per_second:,.0f} samples/s  {left} left"
        )
        if self._visible:
            print(f"\r{line}   " if self._redraws else line, end=end, file=sys.stderr, flush=True)
