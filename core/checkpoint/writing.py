"""Writing one process's rows as parts of a checkpoint.

A large table is cut into stretches. A stretch in which few rows have changed is a hard link to an
earlier checkpoint's file and a patch, so each checkpoint's folder is whole by itself. Odd and even
checkpoints keep separate files, so that no damaged file can harm two in a row.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.numpy

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.manifest import JOURNAL, key_of
from headrace.core.checkpoint.reading import Held
from headrace.core.checkpoint.stretches import Stretch, row_stretches
from headrace.core.checkpoint.tables import table_stretches
from headrace.core.errors import CheckpointError
from headrace.core.files import write_whole
from headrace.core.tables.stored import Column
from headrace.proto import checkpoint_pb2 as pb

PART_BYTES = 16 << 20
BUFFERED_PARTS = 16  # Training waits for the disk only while more than these are unwritten.
_SMALLEST_PATCHED = 1 << 20

Later = Callable[[], pb.Part]


@dataclass(frozen=True)
class _Base:
    """A stretch as it was last written in full."""

    mark: Any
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
        self._last: list[Future[Later]] = []  # The newest write, which all others come before.

    def snapshot(
        self, draft: Path, journal: bytes | None, background: bool = True
    ) -> Callable[[], list[pb.Part]]:
        """Once this returns the tensors may change. What it returns waits for the files."""
        names = (f"shard-{self._shard}-{k}.safetensors" for k in count())
        write = self._write_later if background else _write_now
        old, new, parts, shared = self._bases.pop(0), dict[str, _Base](), [], _Bundle()
        self._bases.append({})

        with self._writing(draft):
            for stretch in self._stretches():
                piece, key = stretch.piece, key_of(stretch.piece)
                if stretch.bytes < _SMALLEST_PATCHED:
                    arrays = stretch.whole()
                else:
                    path, base = draft / next(names), old.get(key)
                    patch = stretch.patch(base.mark) if base and base.path.exists() else None
                    if base and patch is not None:
                        os.link(base.path, path)
                        mark, part = base.mark, _renamed(base.part(), path.name)
                    else:
                        mark = stretch.mark()
                        part = write(path, _Bundle().add(piece, stretch.whole()))
                    new[key] = _Base(mark, part, draft.with_suffix("") / path.name)
                    parts.append(part)
                    if not patch:
                        continue
                    piece.is_patch, arrays = True, patch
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
            with self._writing(draft):
                return [part() for part in parts]

        return finish

    @contextmanager
    def _writing(self, draft: Path) -> Iterator[None]:
        """A failure waits for the other writes, or they would refill a draft that is discarded."""
        try:
            with writing_to(draft):
                yield
        except Exception:
            wait(self._last)
            raise

    def _stretches(self) -> Iterator[Stretch]:
        for name, held in self._held.items():
            if not isinstance(held.tensor, Column):
                yield from row_stretches(name, held.tensor, held.rows, held.is_table, PART_BYTES)
            elif name == held.tensor.table.name:  # Its optimizer's state goes with it.
                yield from table_stretches(name, held.tensor.table, held.rows, PART_BYTES)

    def _write_later(self, path: Path, content: _Bundle | bytes) -> Later:
        self._room.acquire()
        written: Future[Later] = self._disk.submit(_write_now, path, content)
        written.add_done_callback(lambda _: self._room.release())
        self._last = [written]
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


def _size(arrays: Mapping[str, HostArray]) -> int:
    return sum(array.nbytes for array in arrays.values())
