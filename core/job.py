"""A job's folder and environment: how its processes find each other, and what they agree on."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from headrace.core.credentials import Credentials, user_credentials
from headrace.core.errors import JobError
from headrace.core.files import write_whole

ROLE, RANK, JOB_DIR = "HEADRACE_ROLE", "HEADRACE_RANK", "HEADRACE_JOB_DIR"
GENERATION = "HEADRACE_GENERATION"
RETURNING = "HEADRACE_RETURNING"  # Set for a trainer that replaces one while the others go on.
MOST_TRAINERS = 1024
LEASE_SECONDS = 20.0
KEEP_CHECKPOINTS = 2
STALENESS_PER_TRAINER = 8  # The default bound, so a trainer may be about this many times slower.
RESTART_ME = os.EX_TEMPFAIL  # The exit code of a trainer that has lost one of its peers.


@dataclass(frozen=True)
class Control:
    """The job's settings, and what must not roll back with a checkpoint."""

    trainers: int
    pservers: int
    most_staleness: int | None = None  # None in sync mode.
    threads: int = 1  # Each trainer's. They decide how sums are rounded.
    lease_seconds: float = LEASE_SECONDS
    checkpoint_seconds: float | None = None
    keep_checkpoints: int = KEEP_CHECKPOINTS
    profile: bool = False
    tls: bool = False
    token_file: str = "token"  # The other credentials are beside it.
    launch: str = ""  # Tells the hosts that they share this folder.
    generation: int = 0  # Counts the job's starts. Processes of an earlier one are shut out.
    restarts: int = 0  # Those that followed a failure,
    recovering: bool = False  # as this one did.

    @property
    def is_async(self) -> bool:
        return self.most_staleness is not None

    @property
    def shares(self) -> int:
        """How many trainers' gradients make one step."""
        return 1 if self.is_async else self.trainers


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def credentials(self) -> Credentials:
        control = self.control()
        return Credentials(self.path / control.token_file, control.tls)

    @property
    def has_run(self) -> bool:
        return (self.path / "job.json").exists()

    @property
    def is_supervised(self) -> bool:
        """A launcher that was killed cannot say that it has gone."""
        return (self.path / "running").exists()

    @contextmanager
    def supervised(self) -> Iterator[None]:
        """For the launcher, which forgets the servers when it ends."""
        with self.writing():
            (self.path / "running").touch()
        try:
            yield
        finally:
            with suppress(OSError):  # A read-only folder must not hide how the job has ended.
                (self.path / "running").unlink(missing_ok=True)
                self.forget_servers()

    def control(self) -> Control:
        try:
            return Control(**json.loads((self.path / "job.json").read_text()))
        except (OSError, ValueError, TypeError):
            raise JobError(
                f"{self.path} is not a job's folder: it has no readable job.json"
            ) from None

    def write_control(self, control: Control) -> None:
        with self.writing():
            write_whole(self.path / "job.json", json.dumps(asdict(control), indent=2), synced=True)

    def log_file(self, role: str, rank: int) -> Path:
        return self.path / "logs" / f"{role}-{rank}.log"

    def stacks_file(self, role: str, rank: int) -> Path:
        return self.log_file(role, rank).with_suffix(".stacks")

    def program_file(self, model: int) -> Path:
        """The trainers' program, as text."""
        return self.path / "logs" / f"program-{model}.txt"

    @property
    def traces(self) -> Path:
        """Where each process of a profiled job records, until the launcher merges their files."""
        return self.path / "logs" / "traces"

    def checkpoints(self, model: int) -> Path:
        """A script may train several models. They are numbered as their Trainers are made."""
        return self.path / "checkpoints" / f"model-{model}"

    def models(self) -> list[Path]:
        found = self.path.glob("checkpoints/model-*")
        return sorted(found, key=lambda path: (len(path.name), path.name))

    def announce(self, server: int, generation: int, endpoint: str) -> None:
        with self.writing():
            write_whole(self._announcement(server, generation), endpoint)

    def endpoint(self, server: int, generation: int) -> str | None:
        """None until that server is listening."""
        with suppress(FileNotFoundError):
            return self._announcement(server, generation).read_text()
        return None

    def forget_servers(self) -> None:
        for announcement in self.path.glob("pserver-*.endpoint"):
            announcement.unlink(missing_ok=True)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep any other job out of it."""
        with self.writing():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (self.path / "lock").open("w")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JobError(
                    f"another job is running in {self.path}; stop it or close its Trainer, "
                    "or use another folder"
                ) from None
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JobError(
                f"cannot write to the job folder {self.path}: {error.strerror}"
            ) from None

    def _announcement(self, server: int, generation: int) -> Path:
        return self.path / f"pserver-{server}.generation-{generation}.endpoint"


def own_control(folder: JobFolder) -> Control:
    """A process that has slept through a restart keeps its generation, and so is shut out."""
    control = folder.control()
    return replace(control, generation=int(os.environ.get(GENERATION, control.generation)))


def own_credentials() -> Credentials:
    """Those of the job that this process belongs to, or else the user's."""
    if ROLE in os.environ:
        return JobFolder(Path(os.environ[JOB_DIR])).credentials
    return user_credentials()
