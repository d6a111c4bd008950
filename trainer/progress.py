"""Showing how an epoch is going, on standard error."""

import sys
import time
from datetime import timedelta

_BAR_WIDTH = 24
_REDRAW_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Progress:
    """A line that is redrawn on a terminal or in a notebook, and now and then repeated in a log."""

    def __init__(self, title: str, samples: int, samples_after: int, visible: bool) -> None:
        """`samples_after` are those of later epochs, which the time left includes."""
        self._title, self._total, self._after, self._visible = (
            title,
            samples,
            samples_after,
            visible,
        )
        self._redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._started = self._shown = time.monotonic()
        self._done = 0

    @property
    def samples_per_second(self) -> float:
        return self._done / max(time.monotonic() - self._started, 1e-9)

    def advance(self, samples: int, loss: float) -> None:
        self._done += samples
        due = time.monotonic() - self._shown > (_REDRAW_SECONDS if self._redraws else _LOG_SECONDS)
        if due and self._done < self._total:
            self._show(loss, end="" if self._redraws else "\n")

    def finish(self, loss: float) -> None:
        self._show(loss, end="\n")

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
