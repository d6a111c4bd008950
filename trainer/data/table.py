"""`read` and `Table`: the rows of some files, as one table that is never whole in memory."""

import codecs
import copy
import errno
import glob
import os
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from headrace.core.backends.base import HostArray
from headrace.core.primitives.indices import Index, lengths, offsets_of
from headrace.trainer.data.cells import Records, listed, place_of
from headrace.trainer.data.errors import DataError
from headrace.trainer.data.files import File, InMemory, Options, open_file
from headrace.trainer.data.layouts import Layout

Choice = Callable[[int, int], HostArray]  # Which rows to keep, of those from one place to another.

_SPLIT_GROUP = 4096


def read(
    source: Any,
    *,
    names: Sequence[str] | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: int = 0,
) -> "Table":
    """Open CSV, TSV, JSON Lines or Parquet files, plain or compressed.

    `source` is a file, a folder, a glob pattern or a list of those; or else a DataFrame, an Arrow
    table, a dict of columns or a list of dicts. `names` are the columns of files with no header.
    `separator=""` reads each line as a cell of the column `text`.
    """
    if separator and (len(separator.encode()) > 1 or separator in '"\r\n'):
        raise ValueError(f"the separator must be one ASCII character, not {separator!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    if not isinstance(skip_bad_rows, int) or isinstance(skip_bad_rows, bool) or skip_bad_rows < 0:
        raise ValueError(f"skip_bad_rows is the most rows to skip, not {skip_bad_rows!r}")
    if encoding and codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
        encoding = None
    options = Options(None if names is None else tuple(listed(names)), separator, decimal, encoding)
    given = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        return Table([InMemory(_arrow_table(source))], "the table", options, skip_bad_rows)
    paths = [path for each in given for path in _files_at(each)]
    total = sum(path.stat().st_size for path in paths)
    name = str(given[0]) if len(given) == 1 else f"the list of {len(paths)} files"
    return Table([open_file(p, options, total) for p in paths], name, options, skip_bad_rows)


class Table:
    """Make one with `read`."""

    def __init__(self, parts: Sequence[File], name: str, options: Options, budget: int) -> None:
        self.name, self.options, self.skip_bad_rows = name, options, budget
        self.files = [file for file in parts if file.blocks]
        if not self.files:
            raise DataError(f"{name} has no rows")
        self.blocks = [(file, block) for file in self.files for block in file.blocks]
        self.starts = offsets_of(np.array([block.rows for _, block in self.blocks]))
        self.bytes = sum(block.size for _, block in self.blocks)
        facts = [(block.rows, block.checksum) for _, block in self.blocks]
        described = repr([options, *(file.layout.names for file in self.files)])
        self.checksum = zlib.crc32(np.array(facts).tobytes() + described.encode())
        self._choices: list[tuple[Index, Choice]] = []

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __repr__(self) -> str:
        return f"<Table of {len(self):,} rows from {self.name}: {', '.join(self.columns)}>"

    @property
    def columns(self) -> list[str]:
        """Those of the first file."""
        return [name for name in self.files[0].layout.names if name]

    def column(self, name: str) -> str:
        """`name` as the first file spells it."""
        return self.files[0].layout.names[_places([name], self.files[0])[name]]

    def split(self, share: float, *, seed: int | None = 0) -> tuple[Self, Self]:
        """The rest of the rows, and `share` of them. With `seed=None` those are the last ones."""
        size = len(self)
        if not 0 < round(share * size) < size:
            raise DataError(f"a share of {share} of the {size:,} rows leaves one side with none")

        def held(start: int, end: int) -> HostArray:
            if seed is None:
                return np.arange(start, end) >= size - round(share * size)
            groups = []
            for first in range(start - start % _SPLIT_GROUP, end, _SPLIT_GROUP):
                last = min(first + _SPLIT_GROUP, size)
                ranks = np.random.default_rng([seed, first]).permutation(last - first)
                groups.append(ranks < round(share * last) - round(share * first))
            return np.concatenate(groups)[start % _SPLIT_GROUP :][: end - start]

        rest = self._subset(lambda start, end: ~held(start, end), ("rest", share, seed))
        return rest, self._subset(held, ("held", share, seed))

    def without(self, rows: Sequence[int]) -> Self:
        """`rows` are numbered from 0."""
        dropped = np.unique(np.array(rows, np.int64))

        def kept(start: int, end: int) -> HostArray:
            mask = np.ones(end - start, bool)
            mask[dropped[slice(*np.searchsorted(dropped, [start, end]))] - start] = False
            return mask

        return self._subset(kept, zlib.crc32(dropped.data))

    def has(self, column: str) -> bool:
        return all(place_of(column, file.layout.names) is not None for file in self.files)

    def places(self, columns: Collection[str]) -> dict[Layout, dict[str, int]]:
        """Where each layout has each of `columns`."""
        by_layout = {file.layout: file for file in reversed(self.files)}
        return {layout: _places(columns, file) for layout, file in by_layout.items()}

    def chosen(self, number: int, records: Records, lines: Index) -> tuple[Records, Index]:
        """Those rows of a block that are this table's."""
        for starts, choose in self._choices:
            mask = choose(*starts[number : number + 2].tolist())
            records, lines = records.filter(mask), lines[mask]
        return records, lines

    def _subset(self, choose: Choice, identity: object) -> Self:
        spans = zip(self.starts[:-1].tolist(), lengths(self.starts).tolist(), strict=True)
        counts = [choose(start, start + rows).sum() if rows else 0 for start, rows in spans]
        subset = copy.copy(self)
        subset.starts = offsets_of(np.array(counts))
        subset.checksum = zlib.crc32(repr(identity).encode(), self.checksum)
        subset._choices = [*self._choices, (self.starts, choose)]
        return subset


def _places(columns: Collection[str], file: File) -> dict[str, int]:
    places, names = {}, file.layout.names
    for column in listed(columns):
        try:
            place = place_of(column, names)
        except DataError as error:
            raise DataError(f"{file.name} {error}") from None
        if place is None:
            hint = "; if that is not its header, pass names= or separator=" * (file.unit == "line")
            raise DataError(
                f"{file.name} has no column {column!r}, only {list(names)!r:.600}{hint}"
            )
        places[column] = place
    return places


def _files_at(given: str | os.PathLike[str]) -> list[Path]:
    path = Path(given).expanduser()
    found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
    paths = {file for each in found for file in (_inside(each) if each.is_dir() else [each])}
    if not paths:
        raise FileNotFoundError(errno.ENOENT, "No data file is at", str(given))
    if odd := [file for file in paths if not file.is_file()]:
        raise DataError(f"{odd[0]} must be a regular file, since it is read more than once")
    return sorted(paths, key=_natural)


def _inside(folder: Path) -> list[Path]:
    """Names such as `_SUCCESS` and `.DS_Store` are bookkeeping."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "_"))]
    return [file for entry in entries for file in (_inside(entry) if entry.is_dir() else [entry])]


def _natural(path: Path) -> tuple[list[Any], str]:
    """So that day_2 comes before day_10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if k % 2 else part for k, part in enumerate(parts)], str(path)


def _arrow_table(source: Any) -> Records:
    for name, values in source.items() if isinstance(source, Mapping) else ():
        if np.isscalar(values):  # Arrow would make a row of each character.
            raise DataError(f"the column {name!r} is a single value; give one row as [row]")
    try:
        if isinstance(source, list | tuple):
            return pa.Table.from_struct_array(pa.array(source, from_pandas=True))
        return pa.table(dict(source) if isinstance(source, Mapping) else source)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"this {type(source).__name__} is no table: {error}") from None
