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
    return f"{piece.tensor}[{piece.start}:{piece.stop}:{piece.step}]"


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _check(manifest: pb.Manifest) -> None:
    tensors = {tensor.name: tensor for tensor in manifest.model.tensors}
    for tensor in tensors.values():
        if tensor.dtype not in DTYPES or not tensor.shape or 0 in tensor.shape:
            raise ValueError(f"{tensor.name!r} is {tensor.dtype}{list(tensor.shape)}")
    needed = sum(math.prod(t.shape) * np.dtype(t.dtype).itemsize for t in tensors.values())
    if needed > min(sum(part.bytes for part in manifest.parts), 1 << 62):
        raise ValueError("its parts are too small for its tensors")

    found = dict.fromkeys(tensors, 0)
    for part in manifest.parts:
        if not re.fullmatch(r"\w[\w.-]{0,99}", part.file, re.ASCII):
            raise ValueError(f"{part.file!r} is not the name of a file in its folder")
        for piece in part.pieces:
            height = tensors[piece.tensor].shape[0] if piece.tensor in tensors else 0
            if not (piece.start < piece.stop <= height and 0 < piece.step < 1 << 32):
                raise ValueError(f"{key_of(piece)} is no part of any of its tensors")
            found[piece.tensor] += 0 if piece.is_patch else len(rows_of(piece))
    for name, rows in found.items():
        if rows != tensors[name].shape[0]:
            raise ValueError(f"it has {rows} of the {tensors[name].shape[0]} rows of {name!r}")
    if JOURNAL not in (part.file for part in manifest.parts):
        raise ValueError("it lists no journal")
