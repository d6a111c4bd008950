"""A job's folder and environment: how its processes find, and prove themselves to, each other."""

import json
import os
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from headrace.core.errors import JobError
from headrace.core.files import write_once, write_whole

ROLE, RANK, JOB_DIR = "HEADRACE_ROLE", "HEADRACE_RANK", "HEADRACE_JOB_DIR"
MOST_TRAINERS = 1024


@dataclass(frozen=True)
class Topology:
    trainers: int
    pservers: int
    generation: int = 0  # Counts the job's starts. Messages of an earlier one are refused.


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def token_file(self) -> Path:
        return self.path / "token"

    def log_file(self, role: str, rank: int) -> Path:
        return self.path / "logs" / f"{role}-{rank}.log"

    def begin(self, trainers: int, pservers: int) -> Topology:
        """Start a new generation, with a new token and no servers yet."""
        (self.path / "logs").mkdir(exist_ok=True)
        self.forget_servers()
        started_before = (self.path / "job.json").exists()
        topology = Topology(
            trainers, pservers, self.topology().generation + 1 if started_before else 0
        )
        write_whole(self.token_file, secrets.token_hex(32))
        write_whole(self.path / "job.json", json.dumps(asdict(topology)))
        return topology

    def topology(self) -> Topology:
        try:
            return Topology(**json.loads((self.path / "job.json").read_text()))
        except (OSError, ValueError, TypeError):
            raise JobError(
                f"{self.path} is not a job's folder: it has no readable job.json"
            ) from None

    def token(self) -> str:
        return self.token_file.read_text().strip()

    def announce(self, server: int, endpoint: str) -> None:
        write_whole(self.path / f"pserver-{server}.endpoint", endpoint)

    def forget_servers(self) -> None:
        for announcement in self.path.glob("pserver-*.endpoint"):
            announcement.unlink()

    def endpoint(self, server: int) -> str | None:
        """None until that server is listening."""
        with suppress(FileNotFoundError):
            return (self.path / f"pserver-{server}.endpoint").read_text()
        return None


def own_token() -> str:
    """The token of processes that are started by hand: the job's, or else one for this user."""
    if JOB_DIR in os.environ:
        return JobFolder(Path(os.environ[JOB_DIR])).token()
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "headrace", "token")
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_once(path, secrets.token_hex(32))
    return path.read_text().strip()
