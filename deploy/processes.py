"""Child processes that cannot outlive their parent, and whose output is logged."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

# Its standard input closes when the launcher ends, however that happens, and it then kills the
# process group that it leads: every child, and whatever they started.
_KEEPER = """
import os, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.write(1, b'.')
os.read(0, 1)
os.killpg(0, signal.SIGKILL)
"""
_LAST_OUTPUT_SECONDS = 3
_Recipe = tuple[Sequence[str], Mapping[str, str], Path, bool]


@dataclass(eq=False)
class Child:
    role: str
    rank: int
    process: "subprocess.Popen[bytes]"
    log_start: int  # Where this run's output begins in its log.
    copiers: list[threading.Thread] = field(default_factory=list)

    _stopped_since: float | None = None

    def stopped_seconds(self) -> float:
        """How long it has been suspended, as by SIGSTOP."""
        with suppress(psutil.Error):
            if psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED:
                self._stopped_since = self._stopped_since or time.monotonic()
                return time.monotonic() - self._stopped_since
        self._stopped_since = None
        return 0

    def memory(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self.process.pid).memory_info().rss
        return 0


class Family:
    def __init__(self, on_exit: Callable[[], None]) -> None:
        pipe = subprocess.PIPE
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KEEPER], stdin=pipe, stdout=pipe, process_group=0
        )
        assert self._keeper.stdout is not None
        self._keeper.stdout.read(1)  # From now on it survives the SIGTERM that stops the others.
        self.children: list[Child] = []
        self._on_exit = on_exit
        self._recipes: dict[tuple[str, int], _Recipe] = {}

    def start(
        self,
        role: str,
        rank: int,
        command: Sequence[str],
        env: Mapping[str, str],
        log: Path,
        echo: bool = False,
    ) -> Child:
        """With `echo`, its standard output and error also pass through to this process's."""
        self._recipes[role, rank] = command, env, log, echo
        with log.open("ab") as file:
            start, output = file.tell(), subprocess.PIPE if echo else file
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=self._keeper.pid,
            )
        child = Child(role, rank, process, start)
        if echo:
            for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
                child.copiers.append(
                    threading.Thread(target=_copy, args=(source, target.fileno(), log), daemon=True)
                )
        for thread in (
            *child.copiers,
            threading.Thread(target=self._watch, args=(child,), daemon=True),
        ):
            thread.start()
        self.children.append(child)
        return child

    def replace(self, child: Child, more_env: Mapping[str, str]) -> None:
        """Start it again, as it was started before."""
        self._end(child)
        self.children.remove(child)
        command, env, log, echo = self._recipes[child.role, child.rank]
        self.start(child.role, child.rank, command, {**env, **more_env}, log, echo)

    def stop(self, grace: float) -> None:
        """Leave no member running. Trainers get `grace` seconds, and servers outlast them."""
        try:
            os.killpg(self._keeper.pid, signal.SIGTERM)
            deadline = time.monotonic() + grace
            for child in (child for child in self.children if child.role == "trainer"):
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(deadline - time.monotonic(), 0))
        finally:
            os.killpg(self._keeper.pid, signal.SIGKILL)
            self._keeper.communicate()
        for child in self.children:
            self._end(child)  # In case it has moved to a group of its own.

    def _end(self, child: Child) -> None:
        child.process.kill()
        child.process.wait()
        for copier in child.copiers:
            copier.join(_LAST_OUTPUT_SECONDS)

    def _watch(self, child: Child) -> None:
        child.process.wait()
        self._on_exit()


def _copy(source: IO[bytes], target: int, log: Path) -> None:
    with source, log.open("ab", buffering=0) as file:
        while data := os.read(source.fileno(), 1 << 16):
            # Neither a full disk nor a reader that has gone, such as `head`, may block the job.
            with suppress(OSError):
                file.write(data)
            with suppress(OSError):
                while data:
                    data = data[os.write(target, data) :]
