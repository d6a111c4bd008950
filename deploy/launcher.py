"""`headrace launch`: starts a job's servers and trainers on this host, and sees them out."""

import fcntl
import os
import queue
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.core.errors import JobError
from headrace.core.job import JOB_DIR, RANK, ROLE, JobFolder
from headrace.deploy.admin import Admin
from headrace.deploy.processes import Child, Family

_CULPRIT_SECONDS = 5  # How long a trainer that broke the job gets to report why.


def launch(script: Sequence[str], trainers: int, pservers: int, job_dir: Path | None) -> int:
    """Run `python *script` as each trainer. Returns the exit code of the job."""
    folder = JobFolder((job_dir or _fresh_folder()).resolve())
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _only_job_in(folder), Family() as family:
        folder.begin(trainers, pservers)
        _say(f"starting {trainers} trainers and {pservers} servers in {folder.path}")
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        for rank in range(pservers):
            command = [
                sys.executable,
                "-P",
                "-m",
                "headrace",
                "pserver",
                "--job-dir",
                str(folder.path),
                "--rank",
                str(rank),
            ]
            family.start(
                "pserver",
                rank,
                command,
                _environment(folder, "pserver", rank, 1),
                folder.log_file("pserver", rank),
            )
        for rank in range(trainers):
            env = _environment(folder, "trainer", rank, max(cores // trainers, 1))
            family.start(
                "trainer",
                rank,
                [sys.executable, *script],
                env,
                folder.log_file("trainer", rank),
                echo=rank == 0,
            )
        failed = _supervise(family, folder)
    return _report(failed) if failed else 0


def _supervise(family: Family, folder: JobFolder) -> Child | None:
    """Wait for all trainers to succeed, or return the process that is the cause of failure."""
    running = {child.rank: child for child in family.children if child.role == "trainer"}
    trainers, untold = dict(running), set[tuple[int, int]]()
    while running:
        try:
            child = family.exits.get(timeout=0.1 if untold else None)
        except queue.Empty:
            pass
        else:
            if child.role == "pserver" or child.process.returncode:
                return _cause(child, family, folder, trainers)
            del running[child.rank]
            untold |= {(server, child.rank) for server in range(folder.topology().pservers)}
        for server, rank in sorted(untold) if running else ():
            with suppress(JobError):  # That server is still starting.
                Admin.of_job(folder, server).trainer_exited(rank)
                untold.remove((server, rank))
    return None


def _cause(first: Child, family: Family, folder: JobFolder, trainers: dict[int, Child]) -> Child:
    """A failure spreads faster than processes exit, so the first to exit may be a victim."""
    servers = [child for child in family.children if child.role == "pserver"]
    if first.role == "pserver":
        return first
    for server in servers:
        try:
            rank = Admin.of_job(folder, server.rank).status()["culprit"]
        except JobError:
            suspect = server if folder.endpoint(server.rank) else None
        else:
            suspect = trainers.get(rank) if server.rank == 0 else None
        with suppress(subprocess.TimeoutExpired):
            if suspect and suspect.process.wait(_CULPRIT_SECONDS):
                first = suspect
    return first


def _report(child: Child) -> int:
    code = child.process.returncode
    if not child.copiers and (output := child.last_output()):
        print(output, file=sys.stderr)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    _say(f"{child} {how}; its log is {child.log}")
    return 128 - code if code < 0 else code or 1


def _environment(folder: JobFolder, role: str, rank: int, threads: int) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        "PYTHONUNBUFFERED": "1",
        # Keep freed frames in the heap. Otherwise each one is unmapped and faulted in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    }
    return defaults | dict(os.environ) | {ROLE: role, RANK: str(rank), JOB_DIR: str(folder.path)}


def _fresh_folder() -> Path:
    parent = Path("headrace-jobs")
    parent.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))


@contextmanager
def _only_job_in(folder: JobFolder) -> Iterator[None]:
    with (folder.path / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"another job is running in {folder.path}") from None
        try:
            yield
        finally:
            folder.forget_servers()


def _say(text: str) -> None:
    print(f"headrace: {text}", file=sys.stderr, flush=True)
