"""Reading a checkpoint a part at a time, into shards of any layout."""

import hashlib
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.manifest import JOURNAL, Damaged, key_of, read_manifest, rows_of
from headrace.core.errors import CheckpointError
from headrace.core.scope import DeviceTensor
from headrace.proto import checkpoint_pb2 as pb
from headrace.proto.journal_pb2 import Journal


@dataclass(frozen=True)
class Held:
    """The rows of a whole tensor that one process has."""

    tensor: DeviceTensor
    rows: range
    is_table: bool = False


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, read_manifest(path)
        self.tensors = {tensor.name: tensor for tensor in self.manifest.model.tensors}

    def verify(self) -> None:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda part: len(self._read(part)), self.manifest.parts))

    def journal(self) -> Journal:
        part = next(part for part in self.manifest.parts if part.file == JOURNAL)
        try:
            return Journal.FromString(self._read(part))
        except DecodeError as error:
            raise Damaged(self.path, f"{JOURNAL}: {error}") from None

    def load(self, targets: Mapping[str, Held], names: Mapping[str, str] | None = None) -> None:
        """Fill the targets, or those of `names` from the tensors that it maps them to.

        Rows that are beyond the end of a saved tensor stay as they are.
        """
        names = {name: name for name in targets} if names is None else names
        wanted = {names[name]: held for name, held in targets.items() if name in names}
        matrices = {name: self._matrix(name, held.tensor) for name, held in wanted.items()}
        for patches in (False, True):
            for part in self.manifest.parts:
                pieces = [
                    piece
                    for piece in part.pieces
                    if piece.is_patch == patches
                    and piece.tensor in wanted
                    and _may_overlap(rows_of(piece), wanted[piece.tensor].rows)
                ]
                arrays = self._arrays(part) if pieces else {}
                for piece in pieces:
                    rows, data = self._piece(piece, arrays)
                    _copy_rows(rows, data, wanted[piece.tensor].rows, matrices[piece.tensor])
        for name, held in wanted.items():
            if not isinstance(held.tensor.array, np.ndarray):
                held.tensor.write(matrices[name].ravel())

    def _matrix(self, name: str, target: DeviceTensor) -> HostArray:
        """The target's own memory if that is on the host, so that a shard is never there twice."""
        saved = self.tensors.get(name)
        if not saved or (saved.dtype, *saved.shape[1:]) != (target.dtype.name, *target.dims[1:]):
            raise CheckpointError(f"{self.path} has no {name!r} that fits {target.name!r}")
        flat: HostArray = target.array if isinstance(target.array, np.ndarray) else target.read()
        return flat.reshape(target.dims)

    def _piece(
        self, piece: pb.Piece, arrays: Mapping[str, HostArray]
    ) -> tuple[range | HostArray, HostArray]:
        key, saved = key_of(piece), self.tensors[piece.tensor]
        rows: range | HostArray = rows_of(piece)
        try:
            data = arrays[f"{key}.rows" if piece.is_patch else key]
            if piece.is_patch:
                rows = np.arange(piece.start, piece.stop, piece.step)[arrays[f"{key}.places"]]
            if (data.dtype.name, *data.shape) == (saved.dtype, len(rows), *saved.shape[1:]):
                return rows, data
        except (LookupError, TypeError):
            pass
        raise Damaged(self.path, f"{key} is not what the manifest says")

    def _arrays(self, part: pb.Part) -> dict[str, HostArray]:
        try:
            return safetensors.numpy.load(self._read(part))
        except (safetensors.SafetensorError, KeyError) as error:
            raise Damaged(self.path, f"{part.file}: {error}") from None

    def _read(self, part: pb.Part) -> bytes:
        path = self.path / part.file
        try:
            if (size := path.stat().st_size) != part.bytes:
                raise Damaged(self.path, f"{part.file} has {size} bytes, not {part.bytes}")
            content = path.read_bytes()
        except (FileNotFoundError, IsADirectoryError):
            raise Damaged(self.path, f"{part.file} is missing") from None
        if hashlib.sha256(content).hexdigest() != part.sha256:
            raise Damaged(self.path, f"{part.file} does not match its checksum")
        return content


def _may_overlap(a: range, b: range) -> bool:
    in_phase = (a.start - b.start) % math.gcd(a.step, b.step) == 0
    return a.start < b.stop and b.start < a.stop and in_phase


def _copy_rows(rows: range | HostArray, data: HostArray, held: range, target: HostArray) -> None:
    if isinstance(rows, range):
        if rows.step == held.step and rows[0] in held and rows[-1] in held:
            target[held.index(rows[0]) :][: len(rows)] = data
            return
        rows = np.arange(rows.start, rows.stop, rows.step)
    places, remainders = np.divmod(rows - held.start, held.step)
    mine = (remainders == 0) & (places >= 0) & (places < len(held))
    target[places[mine]] = data[mine]
