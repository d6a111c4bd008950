"""An exported model: a folder with a manifest, a program and parts of bounded size.

Files are named by their content and the manifest is replaced last, so the folder holds one whole
model at every moment. Nothing in it depends on when, where or by how many processes it was made.
"""

import fcntl
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from headrace.core.backends.base import HostArray
from headrace.core.graph.values import HASHED
from headrace.core.ir.program import Program
from headrace.core.ir.variable import DTYPES
from headrace.core.primitives.indices import Index
from headrace.core.saving import saved
from headrace.core.saving.inference import Inference
from headrace.core.saving.saved import (
    DRAFT,
    IDS,
    ModelFileError,
    Saved,
    Stretch,
    TensorType,
    blaming,
    checked_ids,
    read_run,
    replacing,
    runs_of,
)
from headrace.core.scope import Stored
from headrace.core.tables.mapped import Mapped
from headrace.core.tables.slots import hashes_of

FORMAT = 1
MANIFEST = "headrace.json"
_PART = re.compile(r"program-[0-9a-f]{32}\.pb|weights-[0-9a-f]{32}\.safetensors")
_MOST_MANIFEST_BYTES = 256 << 20
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def write_model(
    folder: Path, model: Inference, tensors: Sequence[Stored], mapping: Any = None
) -> None:
    """Other files in the folder are left alone."""
    from headrace.core.ir.serde import anonymous  # Protobuf is slow to import.

    with blaming(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder, fcntl.LOCK_EX, "write"):
        kept = {path.name for path in folder.iterdir() if _PART.fullmatch(path.name)}
        manifest, text, heights = folder / MANIFEST, None, Counter[str]()
        try:
            program = _write_part(folder, "program-{}.pb", anonymous(model.program))
            parts = [_write_weights(folder, bundle, heights) for bundle in _bundles(tensors)]
            content = {
                "program": program,
                "inputs": model.inputs,
                "outputs": model.outputs,
                "mapping": mapping,
                "tensors": [_entry(x, heights[x.name]) for x in tensors],
                "parts": parts,
            }
            envelope = {"format": FORMAT, "sha256": _checksum(content), "model": content}
            text = json.dumps(envelope, indent=1).encode()
            with replacing(manifest) as file:
                file.write(text)
        finally:  # An error may come before the manifest is replaced, or just after.
            if manifest.is_file() and manifest.read_bytes() == text:
                kept = {part["file"] for part in (program, *parts)}
            for path in folder.iterdir():
                if path.name not in kept and _is_ours(path.name):
                    path.unlink()


def _is_ours(name: str) -> bool:
    return bool(_PART.fullmatch(name)) or name.startswith(DRAFT)


def _entry(tensor: Stored, height: int) -> dict[str, Any]:
    kind = TensorType.of(tensor)
    shape, label = [height, *kind.shape[1:]], "hashed" if kind.is_hashed else "dense"
    return {"name": tensor.name, "kind": label, "dtype": kind.dtype, "shape": shape}


def _bundles(tensors: Iterable[Stored]) -> Iterator[dict[Stored, range | Index]]:
    """The stretches that share each part."""
    bundle: dict[Stored, range | Index] = {}
    size = 0
    for tensor in tensors:
        for rows in runs_of(tensor):
            needed = TensorType.of(tensor).row_bytes * len(rows)
            if tensor in bundle or (bundle and size + needed > saved.STRETCH_BYTES):
                yield bundle
                bundle, size = {}, 0
            bundle[tensor] = rows
            size += needed
    if bundle:
        yield bundle


def _write_weights(
    folder: Path, bundle: Mapping[Stored, range | Index], written: Counter[str]
) -> dict[str, Any]:
    """`written` counts the rows of each tensor."""
    arrays, spans = {}, {}
    for x, rows in bundle.items():
        arrays[x.name] = read_run(x, rows).reshape(-1, *x.dims[1:])
        if not isinstance(rows, range):
            arrays[x.name + IDS] = rows
        spans[x.name] = [written[x.name], written[x.name] + len(rows)]
        written[x.name] += len(rows)
    part = _write_part(folder, "weights-{}.safetensors", safetensors.numpy.save(arrays))
    return part | {"rows": spans}


def _write_part(folder: Path, pattern: str, content: bytes) -> dict[str, Any]:
    digest = hashlib.sha256(content).hexdigest()
    with replacing(folder / pattern.format(digest[:32])) as file:
        file.write(content)
    return {"file": pattern.format(digest[:32]), "bytes": len(content), "sha256": digest}


def _checksum(content: Any) -> str:
    """Of the content and not of its text, which an editor or git may have given other line ends."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class ModelFolder(Saved):
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / MANIFEST).exists():
            raise ModelFileError(
                f"{path} is no exported model: it has no {MANIFEST}. Trainer.export writes one; "
                "a job's checkpoints are for Trainer(init_from=)"
            )
        with self._reading(MANIFEST):
            content = self._manifest()
            self.checksum, self.mapping = _checksum(content), content["mapping"]
            self.types = {x["name"]: _type_of(x) for x in content["tensors"]}
            self._heights = {x["name"]: int(x["shape"][0]) for x in content["tensors"]}
            self._content, self._parts = content, content["parts"]
            self._check_parts()

    def model(self) -> Inference:
        content = self._content
        with self._reading(content["program"]["file"]):
            program = Program.parse_from_string(self._read(content["program"]))
            model = Inference(program, list(content["inputs"]), list(content["outputs"]))
            for name in (*model.inputs, *model.outputs):
                program.global_block().var(name)
        self.check_fits({x.name: TensorType.of(x) for x in model.weights})
        return model

    def stretches(self, names: Collection[str]) -> Iterator[Stretch]:
        for part in self._parts:
            if wanted := [name for name in part["rows"] if name in names]:
                with self._reading(part["file"]):
                    arrays = safetensors.numpy.load(self._read(part))
                    found = [self._stretch(x, range(*part["rows"][x]), arrays) for x in wanted]
                yield from found

    def bytes_of(self, name: str) -> int:
        return self._heights[name] * self.types[name].row_bytes

    def mapped(self, name: str) -> Mapped:
        """A hash table that is verified, and then left to the system to page in as it is used."""
        last = np.empty(0, np.uint64)
        for stretch in self.stretches([name]):
            hashes = np.concatenate([last, hashes_of(np.asarray(stretch.rows))])
            if (hashes[1:] <= hashes[:-1]).any():
                raise ModelFileError(f"{self.path} is damaged: {name + IDS!r} are out of order")
            last = hashes[-1:]
        dtype, (_, width) = self.types[name]
        files = [self.path / part["file"] for part in self._parts if name in part["rows"]]
        parts = [(x[name + IDS].view(np.int64), x[name].view(dtype)) for x in map(_mapped, files)]
        return Mapped(name, width, np.dtype(dtype), parts)

    def _stretch(self, name: str, rows: range, arrays: Mapping[str, HostArray]) -> Stretch:
        values, (dtype, (_, *row_shape)) = arrays[name], self.types[name]
        if (values.dtype.name, values.shape) != (dtype, (len(rows), *row_shape)):
            raise ValueError(f"its {name!r} is not what {MANIFEST} says")
        if self.types[name].is_hashed:
            return Stretch(name, checked_ids(name, arrays[name + IDS], len(rows)), values)
        return Stretch(name, rows, values)

    def _manifest(self) -> dict[str, Any]:
        if (self.path / MANIFEST).stat().st_size > _MOST_MANIFEST_BYTES:
            raise ValueError(f"it is larger than {_MOST_MANIFEST_BYTES >> 20} MiB")
        envelope = json.loads((self.path / MANIFEST).read_bytes())
        if envelope["format"] > FORMAT:
            raise ModelFileError(
                f"{self.path / MANIFEST} has format {envelope['format']}, and this Headrace "
                f"reads up to {FORMAT}; upgrade it"
            )
        if envelope["sha256"] != _checksum(envelope["model"]):
            raise ValueError("it does not match its checksum")
        return dict(envelope["model"])

    def _check_parts(self) -> None:
        """So that no tensor is allocated on the manifest's word alone, or is left partly filled."""
        for part in (self._content["program"], *self._parts):
            if not _PART.fullmatch(part["file"]):
                raise ValueError(f"{part['file']!r} is not the name of a part")
            with self._reading(part["file"]):
                if (size := (self.path / part["file"]).stat().st_size) != part["bytes"]:
                    raise ValueError(f"it has {size:,} bytes, not {part['bytes']:,}")
        if sum(map(self.bytes_of, self.types)) > sum(p["bytes"] for p in self._parts):
            raise ValueError("its parts are too small for its tensors")
        found = dict.fromkeys(self.types, 0)
        for name, (start, stop) in (item for part in self._parts for item in part["rows"].items()):
            if not found[name] == start < stop:
                raise ValueError(f"the rows of {name!r} are out of order")
            found[name] = stop
        for name, height in self._heights.items():
            if found[name] != height:
                raise ValueError(f"it lists {found[name]} of the {height} rows of {name!r}")

    def _read(self, part: dict[str, Any]) -> bytes:
        content: bytes = (self.path / part["file"]).read_bytes()
        if hashlib.sha256(content).hexdigest() != part["sha256"]:
            raise ValueError("it does not match its checksum")
        return content

    @contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        try:
            with blaming(self.path / file, "read"):
                yield
        except ModelFileError:
            raise
        except (*_MALFORMED, safetensors.SafetensorError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ModelFileError(f"{self.path / file} is truncated or damaged: {problem}") from None


def _type_of(entry: dict[str, Any]) -> TensorType:
    kind = TensorType(entry["dtype"], tuple(map(int, entry["shape"])))
    hashed = entry["kind"] == "hashed" and len(kind.shape) == 2 and kind.shape[0] >= 0
    known = (hashed or entry["kind"] == "dense") and kind.dtype in DTYPES
    if not known or min(kind.shape[hashed:], default=0) < 1:
        raise ValueError(f"{entry['name']!r} is a {entry['kind']} {kind}")
    return TensorType(kind.dtype, (HASHED, kind.shape[1])) if hashed else kind


def _mapped(path: Path) -> dict[str, HostArray]:
    """The bytes of each tensor in a sound safetensors file, whose library would copy them."""
    import pyarrow  # Python's own maps each keep a file open, and a table may have thousands.

    with blaming(path, "read"), pyarrow.memory_map(str(path)) as file:
        content = np.frombuffer(file.read_buffer(), np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    return {name: content[start:][slice(*x["data_offsets"])] for name, x in header.items()}


@contextmanager
def open_model(folder: Path) -> Iterator[ModelFolder]:
    with _locked(folder, fcntl.LOCK_SH, "read"):
        yield ModelFolder(folder)


@contextmanager
def _locked(folder: Path, mode: int, verb: str) -> Iterator[None]:
    """Keeps an export from deleting the parts that another process is reading or has just made."""
    with blaming(folder, verb):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
