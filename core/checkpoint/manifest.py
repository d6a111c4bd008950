"""The manifest, which makes a folder of parts a checkpoint. Nothing in one is taken on trust."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format

from headrace.core.errors import CheckpointError
from headrace.core.files import write_whole
from headrace.core.graph.values import HASHED
from headrace.core.ir.variable import DTYPES
from headrace.proto import checkpoint_pb2 as pb

FORMAT = 1
MANIFEST, JOURNAL = "manifest.json", "journal.pb"
_MOST_BYTES = 256 << 20


class Damaged(CheckpointError):
    def __init__(self, folder: Path, problem: object) -> None:
        super().__init__(f"the checkpoint {folder} is damaged: {problem}")


def write_manifest(folder: Path, manifest: pb.Manifest) -> None:
    content = json_format.MessageToDict(manifest, preserving_proto_field_name=True)
    envelope = {"format": FORMAT, "sha256": _checksum(content), "checkpoint": content}
    write_whole(folder / MANIFEST, json.dumps(envelope, indent=1), synced=True)


def read_manifest(folder: Path) -> pb.Manifest:
    try:
        if (folder / MANIFEST).stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        envelope = json.loads((folder / MANIFEST).read_bytes())
        if envelope["format"] > FORMAT:
            raise CheckpointError(
                f"the checkpoint {folder} has format {envelope['format']}, and this Headrace "
                f"reads up to {FORMAT}; upgrade it"
            )
        if envelope["sha256"] != _checksum(envelope["checkpoint"]):
            raise ValueError("its checksum does not match")
        manifest = json_format.ParseDict(envelope["checkpoint"], pb.Manifest())
        _check(manifest)
    except FileNotFoundError:
        raise Damaged(folder, f"{MANIFEST} is missing") from None
    except (ValueError, LookupError, TypeError, RecursionError, json_format.Error) as error:
        raise Damaged(folder, f"{MANIFEST}: {error}") from None
    return manifest


def rows_of(piece: pb.Piece) -> range:
    return range(piece.start, piece.stop, piece.step)


def key_of(piece: pb.Piece) -> str:
    kind = f".{pb.Piece.Kind.Name(piece.kind).lower()}-{piece.first_slot}" if piece.kind else ""
    return f"{piece.tensor}[{piece.start}:{piece.stop}:{piece.step}]{kind}"


def saved_rows(manifest: pb.Manifest, table: str) -> int:
    """How many a hash table has."""
    return sum(x.rows for part in manifest.parts for x in part.pieces if x.tensor == table)


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _check(manifest: pb.Manifest) -> None:
    tensors = {tensor.name: tensor for tensor in manifest.model.tensors}
    for tensor in tensors.values():
        hashed = len(tensor.shape) == 2 and tensor.shape[0] == HASHED
        if tensor.dtype not in DTYPES or min(tensor.shape[hashed:], default=0) < 1:
            raise ValueError(f"{tensor.name!r} is {tensor.dtype}{list(tensor.shape)}")
    heights = {name: t.buckets or max(t.shape[0], 0) for name, t in tensors.items()}
    matrices = [tensor for tensor in tensors.values() if tensor.shape[0] != HASHED]
    needed = sum(math.prod(t.shape) * np.dtype(t.dtype).itemsize for t in matrices)
    if needed > min(sum(part.bytes for part in manifest.parts), 1 << 62):
        raise ValueError("its parts are too small for its tensors")

    found = dict.fromkeys(tensors, 0)
    for part in manifest.parts:
        if not re.fullmatch(r"\w[\w.-]{0,99}", part.file, re.ASCII):
            raise ValueError(f"{part.file!r} is not the name of a file in its folder")
        for piece in part.pieces:
            height = heights.get(piece.tensor, 0)
            inside = piece.start < piece.stop <= height and 0 < piece.step < 1 << 32
            if not inside or bool(piece.kind) != (tensors[piece.tensor].shape[0] == HASHED):
                raise ValueError(f"{key_of(piece)} is no part of any of its tensors")
            if piece.kind in (pb.Piece.MATRIX, pb.Piece.SUMMARY) and not piece.is_patch:
                found[piece.tensor] += len(rows_of(piece))
    for name, rows in found.items():
        if rows != heights[name]:
            unit = "buckets" if tensors[name].buckets else "rows"
            raise ValueError(f"it has {rows} of the {heights[name]} {unit} of {name!r}")
    if JOURNAL not in (part.file for part in manifest.parts):
        raise ValueError("it lists no journal")
