"""`--profile`: what a process does and when, in the Trace Event format that Perfetto opens."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.core.errors import Site
from headrace.core.files import write_whole

MOST_EVENTS = 100_000  # Of each process. After them it runs on, unrecorded.


class _Trace:
    """One event on each line, so that whatever a killed process has written can be used."""

    def __init__(self, path: Path, name: str, number: int) -> None:
        path.parent.mkdir(exist_ok=True)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        self._number, self._epoch = number, time.time() - time.perf_counter()
        self._written, self._lock = 0, threading.Lock()
        self._write([{"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}])
        self.spans: list[tuple[str, str, float, float, int, dict[str, Any]]] = []

    def add(self, name: str, category: str, began: float, details: dict[str, Any]) -> None:
        if self._written < MOST_EVENTS:
            ended, thread = time.perf_counter(), threading.get_native_id()
            self.spans.append((name, category, began, ended, thread, details))

    def flush(self) -> None:
        with self._lock:
            spans, self.spans = self.spans, []
            self._written += len(spans)
            self._write(
                {"ph": "X", "name": name, "cat": category, "pid": self._number, "tid": thread}
                | {"ts": self._micros(began), "dur": self._micros(ended) - self._micros(began)}
                | {"args": details}
                for name, category, began, ended, thread, details in spans
            )

    def _micros(self, moment: float) -> int:
        return round((self._epoch + moment) * 1e6)

    def _write(self, events: Iterable[dict[str, Any]]) -> None:
        with suppress(OSError):  # A full disk must not stop the job.
            os.write(self._file, "".join(json.dumps(event) + "\n" for event in events).encode())


_trace: _Trace | None = None


def start(folder: Path, role: str, rank: int) -> None:
    """Programs that are compiled from now on record their ops."""
    global _trace
    number = 2 * rank + 1 + (role == "pserver")  # Processes on two hosts may share a pid.
    _trace = _trace or _Trace(folder / f"{role}-{rank}.jsonl", f"{role} {rank}", number)


def record(name: str, category: str, began: float, **details: Any) -> None:
    """Something that `began`, by `perf_counter`, has just ended."""
    if _trace:
        _trace.add(name, category, began, details)


def flush() -> None:
    if _trace:
        _trace.flush()


def instrumented(namespace: dict[str, Any], sites: Sequence[Site | None]) -> dict[str, Any]:
    """The functions that a generated program calls. `sites` has the op of each of its lines."""

    def timed(routine: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began, site = time.perf_counter(), sites[sys._getframe(1).f_lineno - 1]
            result = function(*args)
            made_at = site and site.origin.file and f"{site.origin.file}:{site.origin.line}"
            record(site.op if site else routine, "op", began, routine=routine, made_at=made_at)
            return result

        return call

    if not _trace:
        return namespace
    return {
        name: function if name.startswith(("buffer", "empty")) else timed(name, function)
        for name, function in namespace.items()
    }


def merge(folder: Path, target: Path) -> None:
    """Move the events of every process into one file."""
    paths = sorted(folder.glob("*.jsonl"))
    events = [line for path in paths for line in path.read_text().split("\n")[:-1]]
    write_whole(target, '{"traceEvents": [\n' + ",\n".join(events) + "\n]}\n")
    for path in paths:
        path.unlink()
