"""Reading a checkpoint a part at a time, into shards of any layout."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.manifest import JOURNAL, Damaged, key_of, read_manifest, rows_of
from headrace.core.checkpoint.tables import TableLoader
from headrace.core.errors import CheckpointError
from headrace.core.graph.values import HASHED
from headrace.core.scope import DeviceTensor, Stored
from headrace.core.tables.stored import Column
from headrace.core.tables.table import HashTable
from headrace.proto import checkpoint_pb2 as pb
from headrace.proto.journal_pb2 import Journal


@dataclass(frozen=True)
class Held:
    """The rows of a whole tensor that one process has."""

    tensor: DeviceTensor | Column
    rows: range  # Or the buckets of a hash table.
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
        resuming = names is None
        names = {name: name for name in targets} if names is None else names
        matrices: dict[str, tuple[DeviceTensor, range]] = {}
        tables: defaultdict[tuple[HashTable, range], dict[str, pb.Model.Tensor]] = defaultdict(dict)
        for name in filter(names.__contains__, targets):
            target, rows = targets[name].tensor, targets[name].rows
            saved = self._fitting(names[name], target)
            if isinstance(target, Column):
                tables[target.table, rows][name] = saved
            else:
                matrices[saved.name] = target, rows
        self._load_matrices(matrices)
        for (table, buckets), columns in tables.items():
            self._load_table(TableLoader(table, buckets, columns, resuming))

    def _fitting(self, name: str, target: Stored) -> pb.Model.Tensor:
        saved = self.tensors.get(name)
        if (
            not saved
            or (saved.dtype, *saved.shape[1:]) != (target.dtype.name, *target.dims[1:])
            or saved.shape[0] == HASHED != target.dims[0]
        ):
            raise CheckpointError(f"{self.path} has no {name!r} that fits {target.name!r}")
        return saved

    def _load_matrices(self, wanted: Mapping[str, tuple[DeviceTensor, range]]) -> None:
        """Into a target's own memory if that is on the host, so that it is never there twice."""
        matrices = {
            name: (x.array if isinstance(x.array, np.ndarray) else x.read()).reshape(x.dims)
            for name, (x, _) in wanted.items()
        }
        held = {name: rows for name, (_, rows) in wanted.items()}
        for name, rows, data in self._saved_rows(held):
            _copy_rows(rows, data, held[name], matrices[name])
        for name, (target, _) in wanted.items():
            if not isinstance(target.array, np.ndarray):
                target.write(matrices[name].ravel())

    def _saved_rows(
        self, wanted: Mapping[str, range]
    ) -> Iterator[tuple[str, range | HostArray, HostArray]]:
        """The pieces that may have some of the wanted rows. Later ones replace earlier ones."""
        for patches in (False, True):
            for part in self.manifest.parts:
                pieces = [
                    piece
                    for piece in part.pieces
                    if piece.is_patch == patches
                    and piece.tensor in wanted
                    and _may_overlap(rows_of(piece), wanted[piece.tensor])
                ]
                arrays = self._arrays(part) if pieces else {}
                for piece in pieces:
                    yield piece.tensor, *self._piece(piece, arrays)

    def _load_table(self, loader: TableLoader) -> None:
        saved = loader.columns[loader.table.name]
        if saved.shape[0] != HASHED:
            names = {source.name: name for name, source in loader.columns.items()}
            every = dict.fromkeys(names, range(saved.shape[0]))
            for source, rows, data in self._saved_rows(every):
                loader.load_matrix(names[source], np.array(rows), data)
            return
        rehashed = saved.buckets != loader.table.limits.buckets
        pieces = [
            (piece, k)
            for k, part in enumerate(self.manifest.parts)
            for piece in part.pieces
            if piece.tensor == saved.name
            and (rehashed or _may_overlap(rows_of(piece), loader.buckets))
        ]
        patches = {key_of(piece): k for piece, k in pieces if piece.is_patch}
        # One file has a stretch, and the other its patch along with those of the next ones.
        arrays = lru_cache(2)(lambda k: self._arrays(self.manifest.parts[k]))
        for piece, k in sorted(pieces, key=lambda found: found[0].kind):
            if not piece.is_patch:
                key = key_of(piece)
                try:
                    loader.load(piece, arrays(k), arrays(patches[key]) if key in patches else {})
                except (ValueError, LookupError, TypeError):
                    raise Damaged(self.path, f"{key} is not what the manifest says") from None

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
