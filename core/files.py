"""Small files that only their owner can read, and that no reader ever sees half written."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    _draft(path, text).replace(path)


def write_once(path: Path, text: str) -> None:
    """If several processes try at once, the first one's file stays."""
    if not path.exists():
        draft = _draft(path, text)
        with suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()


def _draft(path: Path, text: str) -> Path:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(text)
    return Path(draft.name)
