"""The record of a model's training in the job's folder, as JSON Lines and for TensorBoard.

A line sums up the steps since the line before. The first hundred steps get one each, and later ones
share theirs, so a short job has a curve and a fast one is not slowed. A thread writes the files.
"""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.core.board import Board, scalars
from headrace.core.checkpoint.journal import Journal, merge_weights
from headrace.core.files import write_whole
from headrace.core.notices import say
from headrace.proto.events_pb2 import Event
from headrace.proto.journal_pb2 import Record, Share

Line = dict[str, Any]
_LINE_SECONDS, _SPEED_SECONDS = 1.0, 5.0
_STEPS_PER_LINE = 1 / 100  # Of the steps so far, at the most.
_MOST_POINTS = 1000
_PLOTTED = ("loss", "learning_rate", "samples_per_second", "epoch")


class MetricsLog:
    def __init__(
        self, job_dir: Path, model: int, journal: Journal, rate: Callable[[], float | None]
    ) -> None:
        self._files, self._journal, self._rate = _Files(job_dir, model), journal, rate
        self.curve: list[tuple[int, float]] = []  # Steps and losses, thinned out as they grow.
        self.latest: Line = {}
        self.shares: Mapping[int, Share] = {}  # Each trainer's last.
        self._epoch = self._steps = self._samples = self._samples_ever = 0
        self._loss = self._weight = 0.0
        self._marks = deque([(time.monotonic(), 0)], maxlen=1000)  # Times, and samples until then.
        self._unwritten: deque[Line] = deque()
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._scored = {_key(x) for record in journal.message.records for x in _evaluations(record)}
        for line in self._files.roll_back(journal.step, self._scored):
            self._remember(line)
        journal.watcher = self
        threading.Thread(target=self._keep_writing, daemon=True).start()

    @property
    def loss(self) -> float | None:
        """The mean over the latest steps."""
        loss, weight = self._loss, self._weight
        return loss / weight if weight else self.latest.get("loss")

    @property
    def epoch(self) -> int | None:
        return (self._epoch or None) if self.shares else self.latest.get("epoch")

    @property
    def samples_per_second(self) -> float:
        now, marks = time.monotonic(), list(self._marks)
        then, samples = max((m for m in marks if now - m[0] > _SPEED_SECONDS), default=marks[0])
        return (self._samples_ever - samples) / (now - then)

    def stepped(self, shares: Mapping[int, Share], skipped: bool) -> None:
        self.shares, samples = (
            {**self.shares, **shares},
            sum(share.samples for share in shares.values()),
        )
        self._epoch = max(share.epoch for share in shares.values())
        self._steps += 1
        self._samples += samples
        self._samples_ever += samples
        if not skipped:
            loss = sum(w * shares[k].merged_loss for k, w in merge_weights(shares).items() if w)
            self._loss, self._weight = self._loss + samples * loss, self._weight + samples
        taken = self._journal.step - self._journal.message.first_step
        late = time.monotonic() - self._marks[-1][0] > _LINE_SECONDS
        if late or self._steps >= taken * _STEPS_PER_LINE:
            self.end_line()

    def noted(self, record: Record) -> None:
        self.end_line()
        for line in _evaluations(record):
            if _key(line) not in self._scored:
                self._scored.add(_key(line))
                self._unwritten.append(line | {"time": time.time()})

    def end_line(self) -> None:
        """No line may span a checkpoint. As with the two above, no step may run meanwhile."""
        if self._steps:
            now = time.monotonic()
            line = {
                "step": self._journal.step,
                "epoch": self.epoch,
                "loss": _finite(self._loss / self._weight) if self._weight else None,
                "learning_rate": _finite(self._rate()),
                "samples_per_second": self._samples / max(now - self._marks[-1][0], 1e-9),
                "steps": self._steps,
                "samples": self._samples,
                "skipped_steps": self._journal.tally.skipped,
                "time": time.time(),
            }
            self._remember(line)
            self._unwritten.append(line)
            self._marks.append((now, self._samples_ever))
            self._steps, self._samples, self._weight, self._loss = 0, 0, 0.0, 0.0

    def write(self) -> None:
        with self._writing:
            if lines := [self._unwritten.popleft() for _ in range(len(self._unwritten))]:
                self._files.append(lines)

    def close(self) -> None:
        self.end_line()
        self._closed.set()
        self.write()

    def _remember(self, line: Line) -> None:
        self.latest = line
        if line.get("loss") is not None:
            self.curve.append((line["step"], line["loss"]))
        if len(self.curve) > _MOST_POINTS:
            width = (self.curve[-1][0] - self.curve[0][0]) * 2 // _MOST_POINTS + 1
            self.curve = list({point[0] // width: point for point in self.curve}.values())

    def _keep_writing(self) -> None:
        while not self._closed.wait(_LINE_SECONDS):
            self.write()


class _Files:
    """Trouble with these costs their content, and never the job."""

    def __init__(self, job_dir: Path, model: int) -> None:
        ending = f"-{model}.jsonl" if model else ".jsonl"
        self._steps, self._scores = job_dir / f"metrics{ending}", job_dir / f"evaluations{ending}"
        self._board_dir = job_dir.absolute() / "tensorboard" / f"model-{model}"
        self._board: Board | None = None
        self._first_step, self._warned = 0, False

    def roll_back(self, step: int, scored: Container[tuple[int, int]]) -> list[Line]:
        """Drop what the job is about to do again. Returns the lines of the steps that stay."""
        self._first_step = step + 1
        self._keep(self._scores, lambda line: _key(line) in scored)
        return self._keep(self._steps, lambda line: line["step"] <= step)

    def append(self, lines: list[Line]) -> None:
        try:
            for path, are_scores in ((self._steps, False), (self._scores, True)):
                if chosen := [line for line in lines if ("scores" in line) == are_scores]:
                    with path.open("a") as file:
                        file.write(_text(chosen))
            self._board = self._board or Board(self._board_dir, self._first_step)
            self._board.append(map(_event, lines))
        except OSError as error:
            self._warn(error)

    def _keep(self, path: Path, stays: Callable[[Line], bool]) -> list[Line]:
        kept: list[Line] = []
        try:
            if path.exists():
                kept = list(filter(stays, _lines(path)))
                write_whole(path, _text(kept))
        except OSError as error:
            self._warn(error)
        return kept

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            say(f"WARNING: the metrics log will have a gap: {error}")


def _evaluations(record: Record) -> Iterator[Line]:
    """The result of `evaluate`, or what `fit` has added to its history at each pause."""
    if record.note and record.call.name in ("evaluate", "fit"):
        note = json.loads(record.note) or {}  # In async mode a call begins with a null.
        for entry in note.get("history", ()) if record.call.name == "fit" else [note]:
            own = ("epoch", "step", "loss") if record.call.name == "fit" else ()
            numbers = {k: x for k, x in entry.items() if isinstance(x, int | float)}
            if scores := {k: _finite(x) for k, x in numbers.items() if k not in own}:
                step = int(numbers.get("step", record.step)) if own else record.step
                yield {"step": step, "call": record.call.number, "scores": scores}


def _key(line: Line) -> tuple[int, int]:
    return line.get("call", -1), line["step"]


def _event(line: Line) -> Event:
    values = {name: line.get(name) for name in _PLOTTED}
    values |= {f"evaluation/{name}": score for name, score in line.get("scores", {}).items()}
    return scalars(line["time"], line["step"], values)


def _lines(path: Path) -> Iterator[Line]:
    """Without any that a crash or a full disk has torn."""
    for text in path.read_bytes().splitlines():
        with suppress(ValueError):
            if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                yield line


def _text(lines: list[Line]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def _finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
