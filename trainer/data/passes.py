"""One pass over a table, in an order that depends only on the table and a seed.

The blocks are put in a random order, and cut into windows that fit in memory. The rows of each
window are shuffled. The index says which window any place in the pass lies in, so seeking reads
only that one. A window holds undecoded records, and a trainer decodes only those that it takes.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from headrace.core.primitives.indices import Index, lengths, offsets_of
from headrace.trainer.data.cells import Cells, Records
from headrace.trainer.data.errors import BadRows, DataError
from headrace.trainer.data.files import Block, File
from headrace.trainer.data.layouts import Layout
from headrace.trainer.data.table import Table

T = TypeVar("T")
Skip = Callable[[int, str], None]  # Is told a bad row's place in the pass, and what is wrong.

WINDOW_BYTES = 32 << 20
PIECE_BYTES = 1 << 20  # Decoding about this much at once makes Arrow's cost per call negligible.
_ROW_OVERHEAD = 48  # The bytes that a window spends on each row, besides its record.
_AHEAD = 8


@dataclass(frozen=True)
class _Window:
    number: int
    records: dict[Layout, Records]
    order: Index
    # For each row: its block, its line, its layout's number, and its place in those records.
    blocks: Index
    lines: Index
    layouts: Index
    places: Index


class Pass:
    def __init__(
        self, table: Table, columns: Collection[str], seed: Sequence[int] | None = None
    ) -> None:
        self._table, self._seed, self._wanted = table, seed, table.places(columns)
        weights = np.array([b.size + _ROW_OVERHEAD * b.rows for _, b in table.blocks])
        self.piece_rows = max(
            1, PIECE_BYTES * sum(b.rows for _, b in table.blocks) // weights.sum()
        )
        rows = lengths(table.starts)
        order = np.arange(len(rows)) if seed is None else _shuffled_blocks(table, seed)
        order = order[rows[order] > 0]
        # Windows of equal size, so that the last is mixed as well as the others.
        filled = offsets_of(weights[order])
        count = 1 + filled[-1] // (WINDOW_BYTES if seed is not None else WINDOW_BYTES // 8)
        cuts = np.flatnonzero(np.diff(filled[:-1] * count // filled[-1])) + 1
        self._windows = [np.sort(blocks) for blocks in np.split(order, cuts)]
        self._starts = offsets_of(np.array([rows[blocks].sum() for blocks in self._windows]))
        self._last_of_run = {self._run(file, block): block for file, block in table.blocks}
        self._readers: dict[tuple[File, int], dict[Any, Any]] = {}
        self._window: _Window | None = None

    def convert(
        self, places: Index, function: Callable[[Cells, Layout], T], skip: Skip | None = None
    ) -> Iterator[tuple[Index, T]]:
        """`function` of the rows at `places`. It goes by parts, each with its places."""
        for number in np.unique(windows := np.searchsorted(self._starts, places, "right") - 1):
            yield from self._convert_in(int(number), places[windows == number], function, skip)

    def scan(
        self, function: Callable[[Cells, Layout], T], skip: Skip | None, most: int | None = None
    ) -> Iterator[T]:
        end = min(len(self._table), most or len(self._table))
        for start in range(0, end, self.piece_rows):
            places = np.arange(start, min(start + self.piece_rows, end))
            yield from (result for _, result in self.convert(places, function, skip))

    def _convert_in(
        self, number: int, places: Index, function: Callable[[Cells, Layout], T], skip: Skip | None
    ) -> Iterator[tuple[Index, T]]:
        if self._window is None or self._window.number != number:
            self._window = None  # So that two are never in memory together.
            self._window = self._load(number)
        window = self._window
        taken = window.order[places - self._starts[number]]
        for kind, (layout, records) in enumerate(window.records.items()):
            mine = np.flatnonzero(window.layouts[taken] == kind)
            while len(mine):
                rows = taken[mine]
                try:
                    cells = layout.decode(records.take(window.places[rows]), self._wanted[layout])
                    result = function(cells, layout)
                except BadRows as bad:
                    for k in sorted(bad.problems, key=rows.__getitem__):
                        file, line = self._file(window, rows[k]), window.lines[rows[k]]
                        problem = f"{file.name}, {file.unit} {line}: {bad.problems[k]}"
                        if skip is None:
                            raise DataError(problem) from None
                        skip(int(places[mine[k]]), problem)
                    mine = np.delete(mine, list(bad.problems))
                except DataError as error:
                    raise DataError(f"{self._file(window, rows[0]).name} {error}") from None
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                    raise DataError(f"{self._file(window, rows[0]).name}: {error}") from None
                else:
                    yield places[mine], result
                    break

    def _file(self, window: _Window, row: int) -> File:
        return self._table.blocks[int(window.blocks[row])][0]

    def _load(self, number: int) -> _Window:
        parts, facts = defaultdict[Layout, list[Records]](list), []
        filled = defaultdict[Layout, int](int)
        for block in self._windows[number].tolist():
            layout, (records, lines) = self._table.blocks[block][0].layout, self._read(block)
            parts[layout].append(records)
            places = filled[layout] + np.arange(len(lines))
            facts.append(np.broadcast_arrays(block, lines, list(parts).index(layout), places))
            filled[layout] += len(lines)
        joined = {layout: pa.concat_tables(each).combine_chunks() for layout, each in parts.items()}
        order = np.arange(sum(filled.values()))
        if self._seed is not None:
            np.random.default_rng([*self._seed, number + 1]).shuffle(order)
        return _Window(number, joined, order, *map(np.concatenate, zip(*facts, strict=True)))

    def _read(self, number: int) -> tuple[Records, Index]:
        file, block = self._table.blocks[number]
        columns = dict.fromkeys(file.layout.names[k] for k in self._wanted[file.layout].values())
        run = self._run(file, block)
        records, lines = file.read(block, columns, self._readers.setdefault(run, {}))
        if self._last_of_run[run] is block:
            del self._readers[run]
        return self._table.chosen(number, records, lines)

    def _run(self, file: File, block: Block) -> tuple[File, int]:
        """Unshuffled, one decoder goes through the whole file."""
        return file, 0 if self._seed is None else block.run


def _shuffled_blocks(table: Table, seed: Sequence[int]) -> Index:
    """Runs are dealt to lanes, which advance together and end together, so a window draws on
    many parts of the table while few decoders are open.
    """
    by_run = defaultdict[tuple[File, int], list[int]](list)
    for number, (file, block) in enumerate(table.blocks):
        by_run[file, block.run].append(number)
    random, runs = np.random.default_rng([*seed, 0]), list(by_run.values())
    order, lanes = random.permutation(len(runs)), min(file.runs_at_once for file in table.files)
    times = np.empty(len(table.blocks))
    for lane in range(min(lanes, len(runs))):
        blocks = [number for run in order[lane::lanes] for number in runs[run]]
        times[blocks] = (np.arange(len(blocks)) + random.random()) / len(blocks)
    return np.argsort(times, kind="stable")


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """The same items, made ahead on a thread that ends when this generator is closed."""
    pool = ThreadPoolExecutor(1, "headrace-data")
    try:
        coming = deque(pool.submit(next, items, None) for _ in range(_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
