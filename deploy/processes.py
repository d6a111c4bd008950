"""Child processes that cannot outlive their parent, and whose output is logged."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

# Its standard input closes when the launcher ends, however that happens, and it then kills the
# process group that it leads: every child, and whatever they started.
_KEEPER = """
import os, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.write(1, b'.')
os.read(0, 1)
os.killpg(0, signal.SIGKILL)
"""
_GRACE_SECONDS = 3


@dataclass(eq=False)
class Child:
    role: str
    rank: int
    process: "subprocess.Popen[bytes]"
    log: Path
    log_start: int  # Where this run's output begins.
    copiers: list[threading.Thread] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.role} {self.rank}"

    def last_output(self, lines: int = 60) -> str:
        with self.log.open("rb") as log:
            log.seek(max(self.log_start, self.log.stat().st_size - 20_000))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-lines:])


class Family:
    """On leaving its `with` block, no member is left running."""

    def __enter__(self) -> Self:
        pipe = subprocess.PIPE
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KEEPER], stdin=pipe, stdout=pipe, process_group=0
        )
        assert self._keeper.stdout is not None
        self._keeper.stdout.read(1)  # From now on it survives the SIGTERM that stops the others.
        self.children: list[Child] = []
        self.exits: queue.SimpleQueue[Child] = queue.SimpleQueue()
        return self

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
        child = Child(role, rank, process, log, start)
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

    def __exit__(self, *error: object) -> None:
        try:
            os.killpg(self._keeper.pid, signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_SECONDS
            for child in self.children:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(deadline - time.monotonic(), 0))
        finally:
            os.killpg(self._keeper.pid, signal.SIGKILL)
            self._keeper.communicate()
        for child in self.children:
            child.process.kill()  # In case it has moved to a group of its own.
            child.process.wait()
            for copier in child.copiers:
                copier.join(_GRACE_SECONDS)

    def _watch(self, child: Child) -> None:
        child.process.wait()
        self.exits.put(child)


def _copy(source: IO[bytes], target: int, log: Path) -> None:
    with source, log.open("ab", buffering=0) as file:
        while data := os.read(source.fileno(), 1 << 16):
            file.write(data)
            with suppress(
                OSError
            ):  # A reader that has gone, such as `head`, must not stop the job.
                while data:
                    data = data[os.write(target, data) :]
