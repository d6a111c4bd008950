"""CSV, TSV and their kin: finding a file's separator and header, and splitting its rows."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace.trainer.data.cells import Cells, Records, folded
from headrace.trainer.data.errors import BadRows, DataError
from headrace.trainer.data.kernels import BLANK, LOOSE, find_records
from headrace.trainer.data.layouts import NOT_UTF8, Layout, single, strings, text_of
from headrace.trainer.data.spelling import Notation, notation_of

_SEPARATORS = "\t,;|"
_ROWS_TRIED = 200
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Delimited(Layout):
    separator: str  # Empty if each line is one cell.
    notation: Notation = field(default_factory=Notation)

    @property
    def tabs(self) -> int:
        return len(self.names) - 1 if self.separator == "\t" else 0

    def decode(self, records: Records, wanted: Mapping[str, int]) -> Cells:
        if pc.max(records["kind"]).as_py() != LOOSE:
            with suppress(pa.ArrowInvalid):
                table = self._parse(records, sorted(set(wanted.values())))
                if len(table) == len(records):
                    columns = {name: single(table[str(k)]) for name, k in wanted.items()}
                    return Cells(columns, len(records), self.notation)
        return Cells(strings(self._row_by_row(records, wanted)), len(records), self.notation)

    def _parse(self, records: Records, places: Sequence[int]) -> Records:
        text, chosen = text_of(records), list(map(str, places))
        names = list(map(str, range(len(self.names))))
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator or "\x1f", quote_char=bool(self.separator) and '"'
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(chosen, pa.string()), include_columns=chosen
            ),
        )

    def _row_by_row(self, records: Records, wanted: Mapping[str, int]) -> dict[str, list[str]]:
        """For rows that Arrow refuses or would misread. It reads all others as Arrow does."""
        rows, problems, width = [], {}, len(self.names)
        least = len(_without_trailing_blanks(self.names))
        for number, record in enumerate(records["text"].to_pylist()):
            cells, stray = _split(record, self.separator)
            rows.append(cells)
            if stray and self.separator != "\t":
                problems[number] = "a quotation mark opens a cell, but none closes it"
            elif len(cells) < least or len(_without_trailing_blanks(cells)) > width:
                problems[number] = f"it has {len(cells)} cells, but there are {least} columns"
                if len(cells) > width:
                    problems[number] += f"; a cell that holds {self.separator!r} needs quotes"
            elif _UNDECODED.search("".join(cells[k] for k in wanted.values())):
                problems[number] = NOT_UTF8
        if problems:
            raise BadRows(problems)
        return {name: [cells[k] for cells in rows] for name, k in wanted.items()}


@dataclass(frozen=True)
class Start:
    """Where the rows of a text file begin."""

    offset: int = 0
    line: int = 0
    header: bytes = b""


def find_layout(
    head: bytes,
    whole: bool,
    names: Sequence[str] | None,
    separator: str | None,
    decimal: str | None,
) -> tuple[Delimited, Start]:
    """From the first bytes of a file, which are all of it if `whole`."""
    guesses = [_guess(head, whole, names, each) for each in separator or _SEPARATORS]
    score, layout, start, rows = max(guesses, key=lambda guess: guess[0])
    if not score[0] and not separator:  # A single column: commas are the likeliest to be meant.
        _, layout, start, rows = guesses[_SEPARATORS.index(",")]
    if _UNDECODED.search("".join(layout.names)):
        raise DataError(f"cannot be read: {NOT_UTF8}")
    cells = [cell for row in rows for cell in row if "," in cell or "." in cell]
    notation = Notation(decimal, certain=True) if decimal else notation_of(cells, layout.separator)
    return replace(layout, notation=notation), start


def _guess(
    head: bytes, whole: bool, names: Sequence[str] | None, separator: str
) -> tuple[tuple[float, ...], Delimited, Start, list[list[str]]]:
    """How well `separator` fits, and the file as it would then be."""
    rows, starts, begin = [], [], 0
    for end, line, kind in find_records(head, separator, 0, whole)[:_ROWS_TRIED].tolist():
        record, begin = head[begin:end], end
        if kind != BLANK:
            rows.append([cell.strip() for cell in _split(record, separator)[0]])
            starts.append(Start(end, line, record.rstrip(b"\r\n")))
    if not rows:
        return (0,), Delimited(tuple(names or ()), separator), Start(), rows
    given = set(map(folded, names or ()))
    if names is None or (
        len(rows[0]) >= min(2, len(given)) and given.issuperset(map(folded, rows[0]))
    ):
        first = 0 if given else _header_among(rows)
        names, start, rows = rows[first], starts[first], rows[first + 1 :]
    else:
        start = Start()
    width = len(_without_trailing_blanks(names))
    fitting = sum(len(_without_trailing_blanks(row)) <= width <= len(row) for row in rows)
    share = fitting / len(rows) if rows else 0.5
    score = width > 1, share >= 0.5, -start.line, share, width
    return score, Delimited(tuple(names), separator), start, rows


def _header_among(rows: Sequence[Sequence[str]]) -> int:
    """Titles and comments may come first. They have few cells, or are not as wide as the table."""
    [(width, _)] = Counter(map(len, reversed(rows))).most_common(1)
    for number, row in enumerate(rows):
        filled = sum(map(bool, row))
        comment = row[0].startswith(("#", "sep=")) and len(row) != width
        if not comment and (2 * filled > width or (len(row) == 2 == width and row[1])):
            return number
    return 0


def _split(record: bytes, separator: str) -> tuple[list[str], bool]:
    """The cells, and whether one starts with a quotation mark that is not closed."""
    text = record.decode(errors="surrogateescape").rstrip("\r\n")
    if not separator or '"' not in text:
        return text.split(separator or "\n"), False
    mark, gap = re.escape(separator), "" if separator == " " else " *"
    pattern = rf'{mark}(?:{gap}"((?:[^"]|"")*+)"{gap}(?={mark}|\Z)|([^{mark}]*))'
    found = re.findall(pattern, separator + text)
    cells = [bare or quoted.replace('""', '"') for quoted, bare in found]
    return cells, any(bare.lstrip(" ").startswith('"') for _, bare in found)


def _without_trailing_blanks(cells: Sequence[str]) -> Sequence[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
