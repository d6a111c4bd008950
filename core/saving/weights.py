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
from headrace.core.saving.saved import (
    ModelFileError,
    Saved,
    Stretch,
    TensorType,
    blaming,
    replacing,
)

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
        self.types = {
            name: TensorType(
                _DTYPES.get(view.get_dtype(), view.get_dtype()), tuple(view.get_shape())
            )
            for name, view in views.items()
        }

    def stretches(self, names: Collection[str]) -> Iterator[Stretch]:
        for name in filter(names.__contains__, self.types):
            hashed = hashlib.sha256()
            for rows in self._readable(name).stretches():
                values = self._file.get_slice(name)[rows.start : rows.stop]
                hashed.update(values.data)
                yield Stretch(name, rows, values)
            if self._metadata.get(_SHA256 + name) not in (None, hashed.hexdigest()):
                raise ModelFileError(
                    f"{self.path} is damaged: {name!r} does not match its checksum"
                )

    def read(self, name: str) -> HostArray:
        self._readable(name)
        return super().read(name)

    def _readable(self, name: str) -> TensorType:
        kind = self.types[name]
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
