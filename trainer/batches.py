"""Feeds as data: their checksums, and the files that bad ones are kept in."""

import os
import tempfile
import zlib
from collections.abc import Mapping, Sized
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from headrace.core.backends.base import HostArray
from headrace.core.executor import Feed
from headrace.core.files import write_whole
from headrace.core.notices import say
from headrace.core.tensors import LoDTensor

_MOST_SAVED = 100
_LEVEL = "@level"


class BadBatches:
    def __init__(self, job_dir: Path | None, rank: int) -> None:
        self._folder, self._rank, self._saved = job_dir and job_dir / "bad-batches", rank, 0

    def save(self, feed: Feed, step: int) -> None:
        self._saved += 1
        if self._saved <= _MOST_SAVED:
            try:
                self._folder = self._folder or Path(tempfile.mkdtemp(prefix="headrace-batches-"))
                self._folder.mkdir(exist_ok=True)
                path = self._folder / f"step-{step}-trainer-{self._rank}.safetensors"
                write_whole(path, to_bytes(feed))
                say(f"the batch of step {step} is saved as {path}; load_batch reads it")
            except OSError as error:
                say(f"the batch of step {step} cannot be saved: {error}")


def load_batch(path: str | os.PathLike[str]) -> dict[str, LoDTensor]:
    """The feed of a step that was skipped, as it was saved."""
    return from_bytes(Path(path).read_bytes())


def to_bytes(feed: Feed) -> bytes:
    return safetensors.numpy.save(_arrays(feed))


def from_bytes(content: bytes) -> dict[str, LoDTensor]:
    arrays = safetensors.numpy.load(content)
    return {
        name: LoDTensor(data, [arrays[k] for k in sorted(arrays) if k.startswith(name + _LEVEL)])
        for name, data in arrays.items()
        if _LEVEL not in name
    }


def checksum(feed: Feed) -> int:
    """Never 0, which in the journal stands for no checksum."""
    total = 0
    for _, array in sorted(_arrays(feed).items()):
        total = zlib.crc32(array.data, total)
    return total or 1


def size_of(feed: Feed) -> int:
    first = next(iter(feed.values()), None) if isinstance(feed, Mapping) else None
    with suppress(TypeError):  # An array with no axes has a length that raises.
        return len(first) if isinstance(first, Sized) else 0
    return 0


def _arrays(feed: Feed) -> dict[str, HostArray]:
    """It leaves out what is no array of numbers: saying so is the executor's job."""
    arrays = {}
    for name, value in feed.items() if isinstance(feed, Mapping) else ():
        with suppress(ValueError):
            if (data := np.ascontiguousarray(value)).dtype.kind in "biuf":
                arrays[str(name)] = data
        for depth, level in enumerate(value.levels if isinstance(value, LoDTensor) else ()):
            arrays[f"{name}{_LEVEL}{depth:02d}"] = level
    return arrays
