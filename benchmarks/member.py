"""A measured process's place among the others of its job."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

TRAINERS = SERVERS = 2
THREADS = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))
# A distributed job has a network namespace to itself, so these ports are free.
SERVER_ADDRESSES = [f"127.0.0.1:{7101 + k}" for k in range(SERVERS)]
TRAINER_ADDRESSES = [f"127.0.0.1:{7201 + k}" for k in range(TRAINERS)]


@dataclass(frozen=True)
class Member:
    mode: str = "local"  # Or sync, or async.
    serving: bool = False
    rank: int = 0
    folder: str = ""  # Where the trainers of a distributed job meet.

    @property
    def trainers(self):
        return 1 if self.mode == "local" else TRAINERS

    def meet(self, occasion):
        """Wait for the other trainers. Returns when the last of them arrived."""
        arrived = time.time()
        if self.mode == "local":
            return arrived
        paths = [Path(self.folder, f"{occasion}-{rank}") for rank in range(TRAINERS)]
        draft = Path(self.folder, f"draft-{self.rank}")
        draft.write_text(repr(arrived))
        draft.rename(paths[self.rank])
        while not all(path.exists() for path in paths):
            time.sleep(0.001)
        return max(float(path.read_text()) for path in paths)
