"""What a script saw between its calls: parameters that it read, and errors that it caught.

A script that starts again must see the same, though the weights have moved on. These are no
collective calls, so each trainer keeps its own, in a file for each place between two calls.
"""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.writing import writing_to
from headrace.core.files import write_whole

MOST_BYTES = 1 << 30  # For each trainer. A script may read its whole model after every step.
_SMALLEST_FILE = 4096
_ERRORS = "@errors"


class Seen:
    """With no folder it keeps nothing."""

    def __init__(self, folder: Path | None, rank: int, calls: int) -> None:
        """`calls` is the number that the checkpoint covers."""
        self._shared, self._rank = folder, rank
        self._sizes: dict[int, int] = {}  # Of the files, oldest first,
        self._stored = self._pending = 0  # their total, and that of the values that have none yet.
        # With no room left, reads between steps are dropped: there may be one at every step. Those
        # after a fit or an evaluation push out the oldest, as they may be the best weights so far.
        self.between_steps = False
        self._values: dict[str, HostArray] = {}
        self._errors: list[str] = []
        for call, path in sorted(self._files().items()):
            self._count(call, path.stat().st_size)
        self.forget_from(calls)

    def read(self, name: str, value: HostArray) -> None:
        needed = max(self._pending + value.nbytes, _SMALLEST_FILE)
        room = MOST_BYTES - self._stored * self.between_steps
        if self._shared and name not in self._values and needed <= room:
            self._values[name] = value
            self._pending += value.nbytes

    def caught(self, error: str) -> None:
        self._errors.append(error)

    def keep(self, call: int) -> None:
        """Before a call. What the script sees after its last one is never needed again."""
        if self._shared and (self._values or self._errors):
            errors = np.frombuffer(json.dumps(self._errors).encode(), np.uint8)
            path = self._path(self._shared, call, self._rank)
            with writing_to(self._shared):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(path, safetensors.numpy.save(self._values | {_ERRORS: errors}))
                self._count(call, self._pending)
                while self._stored > MOST_BYTES:
                    self._forget(next(iter(self._sizes)))

    def move_on(self) -> None:
        self._values, self._errors, self._pending = {}, [], 0

    def forget_from(self, call: int) -> None:
        for number in [number for number in self._sizes if number >= call]:
            self._forget(number)

    def value(self, call: int, name: str) -> HostArray | None:
        """A rank that is new to the job sees what rank 0 saw."""
        own = self._load(call, self._rank, name)
        return self._load(call, 0, name) if own is None else own

    def errors(self, call: int) -> list[str]:
        found = self._load(call, self._rank, _ERRORS) if call in self._sizes else None
        return [] if found is None else list(json.loads(found.tobytes()))

    def _count(self, call: int, size: int) -> None:
        self._stored -= self._sizes.get(call, 0)
        self._sizes[call] = max(size, _SMALLEST_FILE)
        self._stored += self._sizes[call]

    def _forget(self, call: int) -> None:
        assert self._shared is not None
        self._stored -= self._sizes.pop(call)
        self._path(self._shared, call, self._rank).unlink(missing_ok=True)

    def _load(self, call: int, rank: int, name: str) -> HostArray | None:
        if self._shared:
            path = self._path(self._shared, call, rank)
            with (
                suppress(FileNotFoundError, safetensors.SafetensorError),
                safetensors.safe_open(path, "numpy") as file,
            ):
                value: HostArray = file.get_tensor(name)
                return value
        return None

    def _files(self) -> dict[int, Path]:
        found = self._shared.glob(f"trainer-{self._rank}/*.safetensors") if self._shared else ()
        return {int(path.stem): path for path in found if path.stem.isdecimal()}

    @staticmethod
    def _path(shared: Path, call: int, rank: int) -> Path:
        return shared / f"trainer-{rank}" / f"{call}.safetensors"
