"""A file as a list of blocks, each of which has a known number of rows and can be read alone."""

import codecs
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from headrace.core.primitives.indices import Index
from headrace.trainer.data.cells import Records
from headrace.trainer.data.delimited import Delimited, Start, find_layout
from headrace.trainer.data.errors import DataError
from headrace.trainer.data.json_lines import JsonLines
from headrace.trainer.data.kernels import BLANK, LONGEST_ROW, find_records
from headrace.trainer.data.layouts import Layout, Typed, without_structs
from headrace.trainer.data.notes import remembered
from headrace.trainer.data.streams import Stream

BLOCK_BYTES = 512 << 10
_MOST_TYPED_ROWS = 4096  # In a block. Parquet does not say how large its rows are once decoded.
_GZIP_MARKS, _USUAL_COMPRESSION = 128, 4
_PARTS = 8  # The places that a shuffle reads a table at, if it is compressed with no marks.
_NOT_TABLES = {
    b"PK\3\4": "is a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is a workbook; save it as CSV",
    b"ARROW1": "is an Arrow file; save it as Parquet",
}


@dataclass(frozen=True)
class Options:
    names: tuple[str, ...] | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None


class Block(NamedTuple):
    rows: int
    size: int  # In bytes.
    offset: int  # In bytes of text, or else in rows of its run.
    line: int  # The lines or rows before it.
    checksum: int
    run: int  # The blocks of a run are cheap to read only in their order.


class File(ABC):
    name: str
    layout: Layout
    blocks: list[Block]
    path: Path | None = None
    unit = "row"
    runs_at_once = 64

    @abstractmethod
    def read(
        self, block: Block, columns: Collection[str], readers: dict[Any, Any]
    ) -> tuple[Records, Index]:
        """Its records and their lines. `readers` is for what stays open until the run's end."""

    def changed(self) -> DataError:
        return DataError(f"{self.name} has changed since it was opened")


def open_file(path: Path, options: Options, total: int) -> File:
    """`total` is the size on disk of all the table's files."""
    with path.open("rb") as file:
        start = file.read(8)
    for magic, problem in _NOT_TABLES.items():
        if start.startswith(magic):
            raise DataError(f"{path} {problem}")
    return ParquetFile(path) if start.startswith(b"PAR1") else TextFile(path, options, total)


def _version(path: Path) -> tuple[object, ...]:
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


class TextFile(File):
    unit = "line"

    def __init__(self, path: Path, options: Options, total: int) -> None:
        self.name, self.path, size = str(path), path, path.stat().st_size
        spacing = BLOCK_BYTES * (1 + _USUAL_COMPRESSION * total // (_GZIP_MARKS * BLOCK_BYTES))
        self._stream = Stream(path, options.encoding, spacing)
        self.layout, self._start = self._find_layout(options)
        delimited = self.layout if isinstance(self.layout, Delimited) else Delimited((), "")
        self._marks = delimited.separator, delimited.tabs
        key = _version(path), options, BLOCK_BYTES
        found = remembered(key, size, lambda: list(self._index()))
        text = self._start.offset + sum(row[1] for row in found)
        parts = min(1 + text // (32 * BLOCK_BYTES), max(1, _PARTS * size // max(total, 1)))
        self.blocks = [Block._make([*r, self._stream.run_of(r[2], text, parts)]) for r in found]

    def read(
        self, block: Block, columns: Collection[str], readers: dict[Any, Any]
    ) -> tuple[Records, Index]:
        data = self._stream.read(block.offset, block.size, readers)
        if zlib.crc32(data) != block.checksum:
            raise self.changed()
        data += b"" if data.endswith((b"\n", b"\r")) else b"\n"
        found = find_records(data, *self._marks, final=True)
        text, is_row = self._rows(data, found)
        records = pa.table({"text": text, "kind": found[:, 2].astype(np.int8)})
        lines = block.line + 1 + np.append(0, found[:-1, 1])
        return records if is_row.all() else records.filter(is_row), lines[is_row]

    def _find_layout(self, options: Options) -> tuple[Layout, Start]:
        size = BLOCK_BYTES
        while (head := self._stream.read(0, size, {})).count(b"\n") + head.count(b"\r") < 8:
            if len(head) < size or size > LONGEST_ROW:
                break
            size *= 4
        whole, mark = len(head) < size, len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        head = head[mark:]
        if options.separator == "":
            return Delimited(options.names or ("text",), ""), Start(mark)
        if b"\0" in head[:8]:
            raise DataError(f"{self.name} is no table; if it is UTF-16, pass encoding='utf-16-le'")
        if re.match(rb"\s*+(?:(?:#|//|```).*+\s*+)*{", head):
            return self._json_layout(head), Start(mark)
        if re.match(rb"\s*\[\s*{", head):
            raise DataError(f"{self.name} is a JSON array; save one object on each line instead")
        try:
            layout, at = find_layout(head, whole, options.names, options.separator, options.decimal)
        except DataError as error:
            raise DataError(f"{self.name} {error}") from None
        return layout, Start(mark + at.offset, at.line, at.header)

    def _json_layout(self, head: bytes) -> Layout:
        if not (layout := JsonLines.of(head.splitlines())).names:
            raise DataError(f"{self.name} must have a whole JSON object, in UTF-8, on each line")
        return layout

    def _index(self) -> Iterator[list[int]]:
        """One pass over the file, which finds where records end but parses none."""
        offset, line, data, readers = self._start.offset, self._start.line, b"", dict[int, Any]()
        while True:
            # Reading a little past a round offset puts the next block just after a mark.
            position = offset + len(data)
            size = BLOCK_BYTES - (position - BLOCK_BYTES // 32) % BLOCK_BYTES
            data += (more := self._stream.read(position, size, readers))
            if len(found := find_records(data, *self._marks, final=not more)):
                end, lines, _ = found[-1].tolist()
                if rows := int(self._rows(data, found)[1].sum()):
                    yield [rows, end, offset, line, zlib.crc32(memoryview(data)[:end])]
                offset, line, data = offset + end, line + lines, data[end:]
            elif len(data) > 2 * LONGEST_ROW:
                raise DataError(f"{self.name}, line {line + 1}: it is over {LONGEST_ROW:,} bytes")
            if not more:
                return

    def _rows(self, data: bytes, found: Index) -> tuple[Any, Any]:
        """The records, and which are neither blank nor the header again, as in joined files."""
        buffers = [None, pa.py_buffer(np.append(0, found[:, 0])), pa.py_buffer(data)]
        text = pa.Array.from_buffers(pa.large_binary(), len(found), buffers)
        is_row, header = found[:, 2] != BLANK, self._start.header
        for again in (header, codecs.BOM_UTF8 + header) if header else ():
            for k in np.flatnonzero(pc.starts_with(text, again)):
                is_row[k] &= text[k].as_py().rstrip(b"\r\n") != again
        return text, is_row


class ParquetFile(File):
    path: Path
    runs_at_once = 4  # Each open row group holds a page of every column.

    def __init__(self, path: Path) -> None:
        self.name, self.path, self._version = str(path), path, _version(path)
        try:
            self._metadata = pq.read_metadata(path)
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{path} is cut short or damaged: {error}") from None
        self.layout = Typed.of(self._metadata.schema.to_arrow_schema())
        checksum = remembered(self._version, path.stat().st_size, self._checksum)
        self.blocks, line = [], 0
        for run in range(self._metadata.num_row_groups):
            rows, (step, row_bytes) = self._metadata.row_group(run).num_rows, self._sizes(run)
            for offset in range(0, rows, step):
                count = min(step, rows - offset)
                self.blocks.append(Block(count, count * row_bytes, offset, line, checksum, run))
                line += count

    def read(
        self, block: Block, columns: Collection[str], readers: dict[Any, Any]
    ) -> tuple[Records, Index]:
        if _version(self.path)[:3] != self._version[:3]:
            raise self.changed()
        try:
            offset, batches = readers.pop(block.run, (0, None))
            readers.clear()
            if batches is None or offset > block.offset:
                offset, batches = 0, self._batches(block.run, columns)
            while offset <= block.offset:
                offset += len(batch := next(batches))
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{self.name} is damaged: {error}") from None
        readers[block.run] = offset, batches
        records = without_structs(pa.table(batch)).select(list(columns))
        return records, block.line + 1 + np.arange(block.rows)

    def _batches(self, run: int, columns: Collection[str]) -> Any:
        file = pq.ParquetFile(
            self.path, metadata=self._metadata, buffer_size=64 << 10, pre_buffer=False
        )
        return file.iter_batches(self._sizes(run)[0], [run], list(columns), use_threads=False)

    def _sizes(self, run: int) -> tuple[int, int]:
        group = self._metadata.row_group(run)
        return _typed_sizes(group.total_byte_size, group.num_rows, group.num_columns)

    def _checksum(self) -> int:
        checksum = 0
        with self.path.open("rb") as file:
            while data := file.read(BLOCK_BYTES):
                checksum = zlib.crc32(data, checksum)
        return checksum


class InMemory(File):
    name = "the table"

    def __init__(self, table: Records) -> None:
        self.layout, self._table, self.blocks = Typed.of(table.schema), without_structs(table), []
        step, row_bytes = _typed_sizes(table.nbytes, len(table), table.num_columns)
        for offset in range(0, len(table), step):
            part = self._table.slice(offset, step).combine_chunks()
            checksum = zlib.crc32(part.to_batches()[0].serialize())
            self.blocks.append(
                Block(len(part), len(part) * row_bytes, offset, offset, checksum, offset)
            )

    def read(
        self, block: Block, columns: Collection[str], readers: dict[Any, Any]
    ) -> tuple[Records, Index]:
        records = self._table.slice(block.offset, block.rows).select(list(columns))
        return records, block.line + 1 + np.arange(block.rows)


def _typed_sizes(size: int, rows: int, columns: int) -> tuple[int, int]:
    """The rows of a block, and about the bytes of a row."""
    row_bytes = max(size // max(rows, 1), 8 * columns, 1)
    return min(max(BLOCK_BYTES // row_bytes, 1), _MOST_TYPED_ROWS), row_bytes
