"""What `headrace launch` was asked to do on this host."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.core.credentials import Credentials
from headrace.core.job import KEEP_CHECKPOINTS, LEASE_SECONDS, STALENESS_PER_TRAINER, JobFolder
from headrace.proto.endpoints import LOOPBACK, check_host, is_loopback, is_wildcard, parsed

MAX_RESTARTS = 10
JOIN_SECONDS = 600.0


@dataclass(frozen=True)
class Settings:
    """Those of the job as a whole are taken from node 0."""

    script: Sequence[str]
    folder: JobFolder
    trainers: int = 1
    pservers: int = 1
    is_async: bool = False
    max_staleness: int | None = None
    nodes: int = 1
    node: int = 0
    master: str | None = None
    host: str | None = None  # Where others reach this host's servers.
    insecure: bool = False
    credentials_dir: Path | None = None
    checkpoint_seconds: float | None = None
    keep_checkpoints: int = KEEP_CHECKPOINTS
    max_restarts: int = MAX_RESTARTS
    lease_seconds: float = LEASE_SECONDS
    stall_timeout: float | None = None
    join_seconds: float = JOIN_SECONDS
    metrics_port: int | None = None
    profile: bool = False
    job_id: str | None = None
    probe_port: int | None = None

    def __post_init__(self) -> None:
        if self.max_staleness is not None and not self.is_async:
            raise ValueError("--max-staleness is for --mode async")
        if self.master and not parsed(self.master)[1]:
            raise ValueError("--master needs a port that the other hosts know, so not 0")
        if self.host:
            check_host(self.host)
        if is_wildcard(self.host or self.master_host):
            raise ValueError(
                f"no host can be reached at {self.host or self.master_host}; "
                "give --master and --host names or addresses that the others can use"
            )
        if self.host and is_loopback(self.host) and not is_loopback(self.master_host):
            raise ValueError(f"--host {self.host} is on loopback, but --master is not")

    def most_staleness(self, trainers: int) -> int | None:
        if self.is_async and self.max_staleness is None:
            return STALENESS_PER_TRAINER * trainers
        return self.max_staleness

    @property
    def master_host(self) -> str:
        return parsed(self.master)[0] if self.master else LOOPBACK

    @property
    def credentials(self) -> Credentials:
        on_loopback = all(map(is_loopback, (self.master_host, self.host or LOOPBACK)))
        token_file = (self.credentials_dir or self.folder.path) / "token"
        return Credentials(token_file, tls=not (on_loopback or self.insecure))
