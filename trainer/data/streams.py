"""The text of a file as UTF-8 bytes, at any offset, however it is compressed."""

import copy
import lzma
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.trainer.data.errors import DataError

_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"\xfd7zXZ\0": "xz",
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
}
_GZIP_HEADER = 16 + zlib.MAX_WBITS
_PACKED_READ, _SKIPPED_READ = 32 << 10, 1 << 20


class Stream:
    """Compressed text can only be decoded forwards, from a mark. Most formats have just one, the
    start. For gzip, a copy of the decoder is kept as a mark every `spacing` bytes.
    """

    def __init__(self, path: Path, encoding: str | None, spacing: int) -> None:
        self.path, self._spacing, self._marks = path, spacing, dict[int, _Inflater]()
        with path.open("rb") as file:
            start = file.read(8)
        self._codec = next((name for key, name in _MAGIC.items() if start.startswith(key)), None)
        self._encoding = None
        wide = self.read(0, 2, {}) in (b"\xff\xfe", b"\xfe\xff")
        self._encoding = encoding or ("utf-16" if wide else None)

    def run_of(self, offset: int, size: int, parts: int) -> int:
        """Text of `size` with no marks is still cut into `parts`, each reached from the start."""
        if self._encoding or self._codec not in (None, "gzip"):
            return offset * parts // size
        return offset // self._spacing if self._codec else offset

    def read(self, offset: int, size: int, readers: dict[int, Any]) -> bytes:
        """`readers` keeps the caller's open decoders, by offset, between calls."""
        try:
            if self._codec or self._encoding:
                return self._decode(offset, size, readers)
            with self.path.open("rb") as file:
                return os.pread(file.fileno(), size, offset)
        except UnicodeError as error:
            raise DataError(f"{self.path} is not {self._encoding} text: {error}") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
            raise DataError(f"{self.path} is cut short, damaged or gone: {error}") from None

    def _decode(self, offset: int, size: int, readers: dict[int, Any]) -> bytes:
        mark = max((mark for mark in list(self._marks) if mark <= offset), default=0)
        position = max((place for place in readers if mark <= place <= offset), default=mark)
        reader = readers.pop(position, None) or self._open(mark)
        while position < offset:
            position += len(skipped := reader.read(min(offset - position, _SKIPPED_READ)))
            if not skipped:
                return b""
        data: bytes = reader.read(size)
        readers[position + len(data)] = reader
        return data

    def _open(self, mark: int) -> Any:
        if mark:
            return self._marks[mark].copy()
        if self._codec == "gzip" and not self._encoding:
            return _Inflater(self.path, self._spacing, self._marks)
        if self._codec == "xz":
            stream = pa.input_stream(lzma.LZMAFile(self.path))  # noqa: SIM115
        else:
            stream = pa.input_stream(self.path, compression=self._codec)
        return pa.transcoding_input_stream(stream, self._encoding or "utf-8", "utf-8")


class _Inflater:
    """Reads gzip, and unlike `GzipFile` can be copied."""

    def __init__(self, path: Path, spacing: int, marks: dict[int, "_Inflater"]) -> None:
        self._path, self._spacing, self._marks = path, spacing, marks
        self._decoder = zlib.decompressobj(_GZIP_HEADER)
        self._packed_offset = self._offset = 0

    def copy(self) -> "_Inflater":
        twin = copy.copy(self)
        twin._decoder = self._decoder.copy()
        return twin

    def read(self, size: int) -> bytes:
        parts, end = [], self._offset + size
        with self._path.open("rb") as file, suppress(StopIteration):
            while self._offset < end:
                to_mark = self._spacing - self._offset % self._spacing
                parts.append(self._some(file.fileno(), min(end - self._offset, to_mark)))
                self._offset += len(parts[-1])
                if len(parts[-1]) == to_mark and self._offset not in self._marks:
                    self._marks[self._offset] = self.copy()
        return b"".join(parts)

    def _some(self, file: int, most: int) -> bytes:
        packed = os.pread(file, _PACKED_READ, self._packed_offset)
        if self._decoder.eof:  # Several gzip files may be joined, and padded with zeros.
            if not packed.strip(b"\0"):
                raise StopIteration
            self._decoder = zlib.decompressobj(_GZIP_HEADER)
        data = self._decoder.decompress(packed, most)
        if not packed and not data:
            raise EOFError("it ends in the middle of its compressed data")
        unused = self._decoder.unused_data if self._decoder.eof else self._decoder.unconsumed_tail
        self._packed_offset += len(packed) - len(unused)
        return data
