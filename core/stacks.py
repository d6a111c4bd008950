"""Having a launched process write down its Python stacks, even while it holds the interpreter."""

import faulthandler
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from headrace.core.job import JOB_DIR, RANK, ROLE, JobFolder

SIGNAL = signal.SIGURG  # It is ignored by default, so a process that is not ready is unharmed.
MOST_LINES = 3000  # Of one process's stacks.
_PLUMBING = re.compile(r'File ".*/(threading\.py|concurrent/futures/\w+\.py|grpc/\w+\.py)"')


def offer_stacks() -> None:
    if {ROLE, RANK, JOB_DIR} <= os.environ.keys():
        path = JobFolder(Path(os.environ[JOB_DIR])).stacks_file(
            os.environ[ROLE], int(os.environ[RANK])
        )
        faulthandler.register(SIGNAL, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))


def at_work(stacks: str) -> str:
    """One process's stacks, the main thread's first. Those that are alike stand once, and the
    frames of thread pools and gRPC are left out, with the threads that have no others."""
    threads = re.split(r"(?m)^(?:Current thread|Thread) 0x.*$", stacks)
    kept = (
        "\n".join(line for line in thread.splitlines() if line and not _PLUMBING.search(line))
        for thread in reversed(threads)
    )
    return "\n\n".join(dict.fromkeys(text for text in kept if "File" in text))


def written_after(path: Path, start: int, lines: int = 60) -> str:
    """The last lines of a log or of a file of stacks, since it had `start` bytes."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - 300 * lines))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    return ""
