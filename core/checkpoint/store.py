"""The folder of one model's checkpoints.

A checkpoint is written as `NNNNNN.partial` and renamed when it is whole, and is renamed back before
it is deleted. So a folder with a plain number as its name is whole, or has been damaged since.
"""

import shutil
from pathlib import Path

from headrace.core.checkpoint.manifest import MANIFEST, Damaged, write_manifest
from headrace.core.checkpoint.reading import Checkpoint
from headrace.core.checkpoint.writing import writing_to
from headrace.core.errors import CheckpointError
from headrace.core.files import sync
from headrace.core.job import JobFolder
from headrace.core.notices import say
from headrace.proto import checkpoint_pb2 as pb


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._serial = 0  # That of the last draft that this process began.

    def path(self, serial: int) -> Path:
        return self.folder / f"{serial:06d}"

    def draft(self, serial: int) -> Path:
        return self.path(serial).with_suffix(".partial")

    def starting_point(self, generation: int) -> Path:
        """A link to the checkpoint of `init_from`. Servers take no path from a message."""
        return self.folder / f"start-{generation}"

    def whole(self) -> list[Path]:
        """Oldest first."""
        return [path for path in self._numbered() if not path.suffix]

    def newest_sound(self) -> tuple[Checkpoint | None, list[Path]]:
        """The newest checkpoint that verifies, and the damaged ones after it."""
        damaged: dict[Path, Damaged] = {}
        for path in reversed(self.whole()):
            try:
                checkpoint = Checkpoint(path)
                checkpoint.verify()
            except Damaged as damage:
                damaged[path] = damage
            else:
                for found in damaged.values():
                    say(f"WARNING: {found}; falling back to step {checkpoint.manifest.step}")
                return checkpoint, list(damaged)
        if damaged:
            raise CheckpointError(
                "\n".join([*map(str, damaged.values()), "there is no sound one to fall back to"])
            )
        return None, []

    def settle(self) -> None:
        """Before a job starts: see to it that the newest checkpoint is one that can be loaded."""
        for path in self.newest_sound()[1]:
            path.rename(path.with_suffix(".damaged"))
        self._clear_drafts()

    def create(self) -> None:
        with writing_to(self.path(0)):
            self.folder.parent.mkdir(mode=0o700, exist_ok=True)
            self.folder.mkdir(exist_ok=True)

    def begin(self) -> int:
        """Make the draft of a new checkpoint, and return its serial number.

        A failed draft's number is not used again: writers would take the new files for their old.
        """
        self.create()
        self._serial = 1 + max([self._serial, *(int(path.stem) for path in self._numbered())])
        with writing_to(self.draft(self._serial)):
            self.draft(self._serial).mkdir()
        return self._serial

    def commit(self, serial: int, manifest: pb.Manifest, keep: int) -> None:
        with writing_to(self.draft(serial)):
            write_manifest(self.draft(serial), manifest)
            self.draft(serial).rename(self.path(serial))
            for folder in (self.folder, *self.folder.parents[:2]):
                sync(folder)
            for path in self.whole()[:-keep]:
                path.rename(path.with_suffix(".partial"))
        self._clear_drafts()

    def discard(self, serial: int) -> None:
        shutil.rmtree(self.draft(serial), ignore_errors=True)

    def _clear_drafts(self) -> None:
        for path in self._numbered():
            if path.suffix == ".partial":
                self.discard(int(path.stem))

    def _numbered(self) -> list[Path]:
        found = [path for path in self.folder.glob("*") if path.stem.isdecimal()]
        return sorted(found, key=lambda path: int(path.stem))


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or any(path.glob("shard-*.safetensors"))


def stores_in(path: Path) -> list[Store]:
    """Those of a job's folder, or the one that `path` is."""
    if not path.is_dir():
        raise CheckpointError(f"there is no folder {path}")
    stores = [store for store in map(Store, JobFolder(path).models() or [path]) if store.whole()]
    if not stores:
        raise CheckpointError(
            f"{path} holds no checkpoint. A Trainer with a job_dir saves one when it is closed; "
            "an exported model is for trainer.parameters.load"
        )
    return stores


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint that `path` is, or the newest sound one of the job that it is."""
    if is_checkpoint(path):
        return Checkpoint(path)
    store, *others = stores_in(path)
    if others:
        listed = ", ".join(str(one.folder) for one in (store, *others))
        raise CheckpointError(f"the job in {path} trained several models; name one of {listed}")
    checkpoint, _ = store.newest_sound()
    assert checkpoint is not None
    return checkpoint
