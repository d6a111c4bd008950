"""Tensors in one safetensors file, in their own order and each with a checksum.

The library sorts tensors and needs them all in memory, so it only reads these files.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from headrace.core.backends.base import HostArray
from headrace.core.graph.values import HASHED
from headrace.core.primitives.indices import Index
from headrace.core.saving.saved import (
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
from headrace.core.tables.stored import Keyed

_CODES = {"float32": "F32", "float64": "F64", "int32": "I32", "int64": "I64", "bool": "BOOL"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()} | {"F16": "float16"}
_SHA256 = "sha256:"


def write_weights(
    path: Path, types: Mapping[str, TensorType], values: Callable[[str], Iterable[HostArray]]
) -> None:
    """`values` gives a tensor's elements, in as many arrays as it likes."""
    hashes = {name: hashlib.sha256() for name in types}
    with replacing(path) as file:
        file.write(_header(types, hashes))
        for name, hashed in hashes.items():
            for array in map(np.ascontiguousarray, values(name)):
                hashed.update(array.data)
                file.write(array.data)
        file.seek(0)
        file.write(_header(types, hashes))


def write_tensors(
    path: Path, tensors: Iterable[Stored], earlier: "WeightsFile | None" = None
) -> None:
    """After them come the other tensors of `earlier`."""
    named, types = {x.name: x for x in tensors}, {}
    for name, tensor in named.items():
        types[name] = kind = TensorType.of(tensor)
        if isinstance(tensor, Keyed):
            types[name] = TensorType(kind.dtype, (count := tensor.count(), kind.shape[1]))
            types[name + IDS] = TensorType("int64", (count,))
    for name, kind in earlier.layout.items() if earlier else ():
        if name.removesuffix(IDS) not in named:
            types[name] = kind

    def values(name: str) -> Iterable[HostArray]:
        if tensor := named.get(name):
            return (read_run(tensor, rows) for rows in runs_of(tensor))
        if tensor := named.get(name.removesuffix(IDS)):
            return map(np.asarray, runs_of(tensor))
        assert earlier is not None
        return earlier.values(name, earlier.readable(name).stretches())

    write_weights(path, types, values)


def _header(types: Mapping[str, TensorType], hashes: Mapping[str, Any]) -> bytes:
    fields: dict[str, object] = {
        "__metadata__": {_SHA256 + name: hashed.hexdigest() for name, hashed in hashes.items()}
    }
    codes, end = {dtype: code for code, dtype in _DTYPES.items()}, 0
    for name, kind in types.items():
        span = [end, end := end + kind.bytes]
        fields[name] = {"dtype": codes[kind.dtype], "shape": kind.shape, "data_offsets": span}
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class WeightsFile(Saved):
    """Any safetensors file. One from elsewhere has no checksums, so only its layout is checked."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path, self._file, self._metadata = path, file, file.metadata() or {}
        views = {name: file.get_slice(name) for name in file.offset_keys()}
        self.layout = {
            name: TensorType(
                _DTYPES.get(view.get_dtype(), view.get_dtype()), tuple(view.get_shape())
            )
            for name, view in views.items()
        }
        self.types = dict(self.layout)
        for name, (dtype, shape) in self.layout.items():
            if len(shape) == 2 and self.layout.get(name + IDS) == ("int64", shape[:1]):
                self.types[name] = TensorType(dtype, (HASHED, shape[1]))
                del self.types[name + IDS]

    def stretches(self, names: Collection[str]) -> Iterator[Stretch]:
        for name in filter(names.__contains__, self.types):
            runs = list(self.readable(name).stretches())
            rows: Iterable[range | Index] = runs
            if self.types[name].is_hashed:
                rows = self._ids(name, runs)
            for run, values in zip(rows, self.values(name, runs), strict=True):
                yield Stretch(name, run, values)

    def values(self, name: str, runs: Iterable[range]) -> Iterator[HostArray]:
        """The runs are all rows of a tensor of the layout, in order."""
        hashed = hashlib.sha256()
        for rows in runs:
            values = self._file.get_slice(name)[rows.start : rows.stop]
            hashed.update(values.data)
            yield values
        if self._metadata.get(_SHA256 + name) not in (None, hashed.hexdigest()):
            raise ModelFileError(f"{self.path} is damaged: {name!r} does not match its checksum")

    def _ids(self, name: str, runs: Iterable[range]) -> Iterator[Index]:
        for ids in self.values(name + IDS, runs):
            try:
                yield checked_ids(name, ids, len(ids))
            except ValueError as problem:
                raise ModelFileError(f"{self.path} is damaged: {problem}") from None

    def read(self, name: str) -> HostArray:
        self.readable(name)
        return super().read(name)

    def readable(self, name: str) -> TensorType:
        kind = self.layout[name]
        if kind.dtype not in _DTYPES.values() or not kind.shape:
            raise ModelFileError(f"cannot read {self.path}: no model holds the {kind} of {name!r}")
        return kind


@contextmanager
def open_weights(path: Path) -> Iterator[WeightsFile]:
    with blaming(path, "read"):
        path.open("rb").close()  # The library's own errors do not tell the causes apart.
        try:
            file = safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ModelFileError(
                f"{path} is truncated, damaged or no safetensors file: {error}"
            ) from None
    with file:
        yield WeightsFile(path, file)
