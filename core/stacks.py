"""Having a launched process write down its Python stacks, even while it holds the interpreter."""

import faulthandler
import os
import signal
from contextlib import suppress
from pathlib import Path

from headrace.core.job import JOB_DIR, RANK, ROLE, JobFolder

SIGNAL = signal.SIGURG  # It is ignored by default, so a process that is not ready is unharmed.


def offer_stacks() -> None:
    if {ROLE, RANK, JOB_DIR} <= os.environ.keys():
        path = JobFolder(Path(os.environ[JOB_DIR])).stacks_file(
            os.environ[ROLE], int(os.environ[RANK])
        )
        faulthandler.register(SIGNAL, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))


def written_after(path: Path, start: int, lines: int = 60) -> str:
    """The last lines of a log or of a file of stacks, since it had `start` bytes."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - 300 * lines))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    return ""
