"""`headrace admin top`: the status and the loss curve, redrawn every second."""

import time
from contextlib import suppress
from typing import Any

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.text import Text

from headrace.core.errors import PeerLost
from headrace.deploy import tables
from headrace.deploy.admin import RESTART_SECONDS, Admin

_REDRAW_SECONDS = 1.0
_HEIGHT, _MARGIN = 10, 11
_BRAILLE = 0x2800
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])  # The bit of each dot of one character.


def watch(job: Admin, once: bool) -> None:
    console = Console()
    if not once:
        job.wait_for_server()
    view = _look(job, console.width)
    if once or not console.is_terminal:
        print(view)
        return
    heard = time.monotonic()
    with Live(_line_by_line(view), console=console) as live, suppress(KeyboardInterrupt):
        while True:
            time.sleep(_REDRAW_SECONDS)
            try:
                view = _look(job, console.width)
                heard, news = time.monotonic(), ""
            except PeerLost as silence:
                if time.monotonic() - heard > (RESTART_SECONDS if job.may_be_running() else 0):
                    return
                news = f"\n{silence}"
            live.update(_line_by_line(view + news))


def curve(losses: list[dict[str, Any]], width: int) -> str:
    """In Braille dots. A column shows the mean of its losses, and is joined to the one before."""
    if len(losses) < 2:
        return "the loss curve begins after two steps"
    steps, values = (np.array([point[key] for point in losses], float) for key in ("step", "loss"))
    columns, rows = 2 * max(width - _MARGIN - 1, 10), 4 * _HEIGHT
    at = np.rint((steps - steps[0]) / (steps[-1] - steps[0]) * (columns - 1)).astype(int)
    used, counts = np.unique(at, return_counts=True)
    line = np.interp(np.arange(columns), used, np.bincount(at, values)[used] / counts)
    low, high = line.min(), line.max()
    depths = np.rint((high - line) / ((high - low) or 1) * (rows - 1)).astype(int)
    before, grid = np.r_[depths[0], depths[:-1]], np.arange(rows)[:, None]
    dots = (grid >= np.minimum(depths, before)) & (grid <= np.maximum(depths, before))
    codes = np.einsum("rics,is->rc", dots.reshape(_HEIGHT, 4, -1, 2).astype(int), _DOTS)
    labels = {0: f"{high:.4g}", _HEIGHT // 2: "loss", _HEIGHT - 1: f"{low:.4g}"}
    lines = [
        f"{labels.get(k, ''):>{_MARGIN - 1}} " + "".join(chr(_BRAILLE + code) for code in row)
        for k, row in enumerate(codes)
    ]
    first, last = f"step {steps[0]:,.0f}", f"{steps[-1]:,.0f}"
    return "\n".join([*lines, " " * _MARGIN + first + last.rjust(columns // 2 - len(first))])


def _look(job: Admin, width: int) -> str:
    status = job.status()
    losses = [] if status["model"] is None else job.losses()
    summary, processes = tables.summary(status), tables.processes(status)
    return f"{summary}\n\n{curve(losses, width)}\n\n{processes}"


def _line_by_line(view: str) -> Text:
    return Text(view, no_wrap=True, overflow="crop")
