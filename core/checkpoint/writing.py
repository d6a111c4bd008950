"""Writing one process's rows as parts of a checkpoint.

A large table is cut into stretches. A stretch in which few rows have changed is a hard link to an
earlier checkpoint's file and a patch, so each checkpoint's folder is whole by itself. Odd and even
checkpoints keep separate files, so that no damaged file can harm two in a row.
"""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
import safetensors.numpy

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.manifest import JOURNAL, key_of
from headrace.core.checkpoint.reading import Held
from headrace.core.errors import CheckpointError
from headrace.core.files import write_whole
from headrace.proto import checkpoint_pb2 as pb

PART_BYTES = 16 << 20
BUFFERED_PARTS = 16  # Training waits for the disk only while more than these are unwritten.
_SMALLEST_PATCHED = 1 << 20
_MOST_CHANGED = 1 / 3  # With more of its rows in the patch, a stretch is written afresh.

Later = Callable[[], pb.Part]


@dataclass(frozen=True)
class _Base:
    """A stretch as it was last written in full."""

    hashes: HostArray  # One for each row.
    part: Later
    path: Path


@dataclass
class _Bundle:
    """Pieces that will share a file."""

    pieces: list[pb.Piece] = field(default_factory=list)
    arrays: dict[str, HostArray] = field(default_factory=dict)
    size: int = 0

    def add(self, piece: pb.Piece, arrays: Mapping[str, HostArray]) -> "_Bundle":
        self.pieces.append(piece)
        self.arrays |= arrays
        self.size += _size(arrays)
        return self


class ShardWriter:
    def __init__(self, shard: int, held: Mapping[str, Held]) -> None:
        self._shard, self._held = shard, held
        self._bases: list[dict[str, _Base]] = [{}, {}]  # For the next checkpoint, and the next.
        self._disk = ThreadPoolExecutor(1, "checkpoint")
        self._room = threading.Semaphore(BUFFERED_PARTS)

    def snapshot(
        self, draft: Path, journal: bytes | None, background: bool = True
    ) -> Callable[[], list[pb.Part]]:
        """Once this returns the tensors may change. What it returns waits for the files."""
        names = (f"shard-{self._shard}-{k}.safetensors" for k in count())
        write = self._write_later if background else _write_now
        old, new, parts, shared = self._bases.pop(0), dict[str, _Base](), [], _Bundle()
        self._bases.append({})

        with writing_to(draft):
            for piece, data, patchable in self._stretches():
                key = key_of(piece)
                arrays = {key: data}
                if patchable:
                    path, hashes = draft / next(names), _row_hashes(data)
                    patch = _patch(old.get(key), hashes)
                    if patch is None:
                        part = write(path, _Bundle().add(piece, arrays))
                    else:
                        os.link(old[key].path, path)
                        hashes, part = old[key].hashes, _renamed(old[key].part(), path.name)
                    new[key] = _Base(hashes, part, draft.with_suffix("") / path.name)
                    parts.append(part)
                    if patch is None or not len(patch):
                        continue
                    piece.is_patch = True
                    arrays = {f"{key}.places": patch, f"{key}.rows": data[patch]}
                if shared.pieces and shared.size + _size(arrays) > PART_BYTES:
                    parts.append(write(draft / next(names), shared))
                    shared = _Bundle()
                shared.add(piece, arrays)
            if shared.pieces:
                parts.append(write(draft / next(names), shared))
            if journal is not None:
                parts.append(write(draft / JOURNAL, journal))
        self._bases[-1] = new

        def finish() -> list[pb.Part]:
            with writing_to(draft):
                return [part() for part in parts]

        return finish

    def _stretches(self) -> Iterator[tuple[pb.Piece, HostArray, bool]]:
        """A copy of each, and whether it is worth saving by its changed rows."""
        for name, held in self._held.items():
            tensor, width = held.tensor, math.prod(held.tensor.dims[1:])
            height = max(PART_BYTES // (width * tensor.dtype.itemsize), 1)
            for top in range(0, len(held.rows), height):
                rows = held.rows[top : top + height]
                data = tensor.backend.download(tensor.array[top * width :][: len(rows) * width])
                piece = pb.Piece(tensor=name, start=rows[0], stop=rows[-1] + 1, step=rows.step)
                patchable = held.is_table and data.nbytes >= _SMALLEST_PATCHED
                yield piece, data.reshape(len(rows), *tensor.dims[1:]), patchable

    def _write_later(self, path: Path, content: _Bundle | bytes) -> Later:
        self._room.acquire()
        written: Future[Later] = self._disk.submit(_write_now, path, content)
        written.add_done_callback(lambda _: self._room.release())
        return lambda: written.result()()


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"cannot write a checkpoint in {folder.parent}: {error.strerror}; "
            "earlier checkpoints are unharmed"
        ) from None


def _write_now(path: Path, content: _Bundle | bytes) -> Later:
    pieces = content.pieces if isinstance(content, _Bundle) else []
    data = safetensors.numpy.save(content.arrays) if isinstance(content, _Bundle) else content
    write_whole(path, data, synced=True)
    digest = hashlib.sha256(data).hexdigest()
    return partial(pb.Part, file=path.name, bytes=len(data), sha256=digest, pieces=pieces)


def _renamed(part: pb.Part, file: str) -> Later:
    return partial(pb.Part, file=file, bytes=part.bytes, sha256=part.sha256, pieces=part.pieces)


def _patch(base: _Base | None, hashes: HostArray) -> HostArray | None:
    """The rows that differ from the base, unless a patch is no use."""
    if base is None or not base.path.exists():
        return None
    changed = np.flatnonzero(base.hashes != hashes)
    return changed if len(changed) <= _MOST_CHANGED * len(hashes) else None


def _row_hashes(data: HostArray) -> HostArray:
    """Comparing these finds changed rows whatever changed them, and costs a step nothing."""
    words = data.reshape(len(data), -1).view(np.uint32)
    hashes: HostArray = np.einsum("ij,j->i", words, _multipliers(words.shape[1]))
    return hashes


@cache
def _multipliers(count: int) -> HostArray:
    return np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64) | np.uint64(1)


def _size(arrays: Mapping[str, HostArray]) -> int:
    return sum(array.nbytes for array in arrays.values())
