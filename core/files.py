"""Files that only their owner can read, and that no reader ever sees half written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_whole(path: Path, content: str | bytes, synced: bool = False) -> None:
    """With `synced`, the file survives a power cut once this has returned."""
    with _draft(path, content, synced) as draft:
        draft.replace(path)
    if synced:
        sync(path.parent)


def write_once(path: Path, content: str | bytes, synced: bool = False) -> None:
    """If several processes try at once, the first one's file stays."""
    if not path.exists():
        with _draft(path, content, synced) as draft, suppress(FileExistsError):
            os.link(draft, path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _draft(path: Path, content: str | bytes, synced: bool) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(prefix=".", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        if synced:
            sync(Path(name))
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
