"""Cells as text and as numbers, so that a value means the same in every format."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.core.backends.base import HostArray
from headrace.core.primitives.indices import Index, offsets_of
from headrace.trainer.data.errors import BadRows, DataError
from headrace.trainer.data.spelling import Notation, needs_notation, number

Column: TypeAlias = Any  # An Arrow array.
Records: TypeAlias = Any  # An Arrow table.

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0} | dict.fromkeys(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?"], np.nan
)
_PADDING = " \t\n\v\f\r\0"
_TYPOGRAPHY = {
    r"\p{Zs}": " ",
    r"[\x{2018}-\x{201b}]": "'",
    r"[\x{201c}-\x{201f}]": '"',
    r"[\x{2010}-\x{2015}]": "-",
}
_LARGEST = float(np.finfo(np.float32).max)


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def listed(names: Iterable[str]) -> list[str]:
    """One name serves for a list of them."""
    return [names] if isinstance(names, str) else list(names)


def place_of(name: str, names: Sequence[str]) -> int | None:
    """Case and spaces count only where two columns differ in nothing else."""
    places = [k for k, other in enumerate(names) if folded(other) == folded(name)]
    exact = [k for k in places if names[k] == name]
    if len(exact or places) > 1:
        raise DataError(f"has {len(places)} columns named {name!r}; rename all but one")
    return next(iter(exact or places), None)


@dataclass(frozen=True)
class Cells:
    """Some rows of a table. A method that takes several columns lays them end to end."""

    columns: Mapping[str, Column]
    size: int
    notation: Notation = field(default_factory=Notation)
    _numbers: dict[tuple[str, ...], HostArray] = field(default_factory=dict)  # Fields share them.

    def text(self, names: Sequence[str]) -> Column:
        return tidy(pa.concat_arrays([as_text(self._single(name)) for name in names]))

    def numbers(self, names: Sequence[str]) -> HostArray:
        """Of shape [columns, rows], with NaN for what is missing."""
        if (key := tuple(names)) not in self._numbers:
            self._numbers[key] = self.parsed(names)
            self.refuse(abs(self._numbers[key]) > _LARGEST, names, _why_no_number)
        return self._numbers[key]

    def parsed(self, names: Sequence[str]) -> HostArray:
        """The same, with infinity for what is no number."""
        values = np.empty((len(names), self.size))
        written = [k for k, name in enumerate(names) if not _is_numeric(self.columns[name].type)]
        for k in set(range(len(names))).difference(written):
            values[k] = _floats(self.columns[names[k]])
        if written:
            text = self.text([names[k] for k in written])
            parsed = parse_numbers(text, self.notation)
            if (odd := np.isinf(parsed)).any():
                coded, parsed = text.filter(odd).dictionary_encode(), parsed.copy()
                each = [number(cell, self.notation) for cell in coded.dictionary.to_pylist()]
                parsed[odd] = np.take(each, coded.indices)
            values[written] = parsed.reshape(len(written), -1)
        return values

    def items(self, name: str, separator: str) -> tuple[Column, Index]:
        """The items of lists, or of text that `separator` divides, and their offsets."""
        lists = self.columns[name]
        if not is_list(lists.type):
            lists = pc.split_pattern(pc.utf8_trim(self.text([name]), "[]"), separator)
            return flattened(lists, lambda text: pc.utf8_trim(tidy(text), "'\""))
        return flattened(lists, lambda values: tidy(as_text(values)))

    def refuse(self, wrong: HostArray, names: Sequence[str], why: Callable[[str], str]) -> None:
        """Blames each row that has a cell marked in `wrong`. `why` is given that cell's text."""
        if wrong.any():
            places = np.flatnonzero(wrong)[::-1]
            texts = self.text(names).take(places).to_pylist()
            raise BadRows(
                {
                    place % self.size: f"{names[place // self.size]} is {_shown(text)}, {why(text)}"
                    for place, text in zip(places.tolist(), texts, strict=True)
                }
            )

    def _single(self, name: str) -> Column:
        if pa.types.is_nested((column := self.columns[name]).type):
            raise DataError(f"has {column.type} in {name!r}, where a single value is needed")
        return column


def _why_no_number(text: str) -> str:
    if needs_notation(text):
        return "whose marks are ambiguous; pass decimal='.' or decimal=',' to name its fraction's"
    return "which is not a finite number that float32 can hold"


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def as_text(column: Column) -> Column:
    """What is missing is empty, and a whole number is its digits, even if it is held as a float."""
    if pa.types.is_floating(column.type):
        values = _floats(column)
        whole = (values == np.floor(values)) & (abs(values) < 2.0**63)
        digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
        column = pc.if_else(np.isnan(values), "", pc.if_else(whole, digits, column.cast("string")))
    column = column if column.type == pa.string() else column.cast(pa.string())
    return column.fill_null("") if column.null_count else column


def tidy(text: Column) -> Column:
    """With no padding round it, and with one spelling for each accented letter."""
    if not is_ascii(text):
        text = pc.utf8_trim_whitespace(pc.utf8_normalize(text, "NFD"))
    return pc.ascii_trim(text, _PADDING)


def as_typed(text: Column) -> Column:
    """With the spaces, quotation marks and dashes that a word processor has replaced."""
    for pattern, typed in () if is_ascii(text) else _TYPOGRAPHY.items():
        text = pc.replace_substring_regex(text, pattern, typed)
    return text


def is_ascii(text: Column) -> bool:
    return bool(bytes_of(text)[0].max(initial=0) < 128)


def bytes_of(text: Column) -> tuple[HostArray, HostArray]:
    """The bytes of an array of strings, and each string's offset in them."""
    _, offsets, data = text.buffers()
    places = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return np.frombuffer(data or b"", np.uint8)[: places[-1]], places


def flattened(lists: Column, to_text: Callable[[Column], Column]) -> tuple[Column, Index]:
    """The items that are not empty, and each list's offset among them."""
    items = to_text(lists.flatten())
    filled = pc.binary_length(items).to_numpy() > 0
    offsets = offsets_of(pc.list_value_length(lists).fill_null(0).to_numpy())
    return items.filter(filled), offsets_of(filled.astype(np.int64))[offsets]


def parse_numbers(text: Column, notation: Notation) -> HostArray:
    """NaN for what is missing, and infinity for what is no plain number."""
    if notation.decimal == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "x"), ",", ".")
    try:
        return _floats(pc.if_else(pc.not_equal(text, ""), text, None))
    except pa.ArrowInvalid:
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        plain = pc.match_substring_regex(text, _NUMBER)
        words = pc.index_in(pc.ascii_lower(text), pa.array(_WORDS)).fill_null(len(_WORDS))
        meanings = np.array([*_WORDS.values(), np.inf])[words.to_numpy()]
        return np.where(plain, _floats(pc.if_else(plain, text, None)), meanings)


def _floats(column: Column) -> HostArray:
    values: HostArray = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values


def _is_numeric(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _shown(text: str) -> str:
    return f"{unicodedata.normalize('NFC', text)!r:.60}" if text else "empty"
