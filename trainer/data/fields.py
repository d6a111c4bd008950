"""Fields: how columns become the value of a data layer. They are plain data, to be exported."""

import hashlib
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.ir.variable import Variable
from headrace.core.primitives.indices import Index, lengths, offsets_of
from headrace.core.tensors import LoDTensor
from headrace.trainer.data.cells import (
    Cells,
    Column,
    as_text,
    as_typed,
    bytes_of,
    flattened,
    folded,
    is_ascii,
    is_list,
    listed,
    parse_numbers,
    tidy,
)
from headrace.trainer.data.kernels import hash_cells
from headrace.trainer.data.spelling import Notation

# What stands alone in running text: punctuation, an emoji, a Chinese or Japanese character.
_SIGN = r"(?:[^\pL\pN\pM_\s]|[\x{3041}-\x{9fff}])\pM*"


@dataclass(frozen=True)
class Field(ABC):
    columns: Sequence[str]  # Or one name.

    takes_many = False  # Columns.
    can_refuse = True  # A cell.
    is_target = False
    is_sequence = False

    def __post_init__(self) -> None:
        for option, value in vars(self).items():
            if isinstance(value, set | frozenset):  # Each process would number it its own way.
                raise TypeError(f"{option} must be in a fixed order, which a set has not; sort it")
        names = tuple(listed(self.columns))
        object.__setattr__(self, "columns", names)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{type(self).__name__} takes the names of columns, not {names!r}")
        if len(names) > 1 and not self.takes_many:
            raise ValueError(f"{type(self).__name__} takes one column, not {names!r}")
        for option in ("buckets", "first", "last"):
            count = getattr(self, option, None)
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{option} must be a whole number from 1 up, not {count!r}")

    @abstractmethod
    def convert(self, cells: Cells) -> LoDTensor:
        """Each row's value depends on that row alone. It may raise `BadRows`."""

    def check_suits(self, layer: Variable) -> None:
        if layer.lod_level != self.is_sequence:
            raise RuleError(
                f"it has lod_level={layer.lod_level}, but its field, {type(self).__name__}, gives "
                + ("sequences" if self.is_sequence else "no sequences; IdList and Tokens do")
            )


@dataclass(frozen=True)
class Label(Field):
    """A number; or with `classes`, the place of the cell among them. `classes=3` is 0, 1 and 2."""

    classes: Sequence[object] | int | None = None

    is_target = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.classes, str):
            raise TypeError(f"classes is a list of them, or their number, not {self.classes!r}")

    def convert(self, cells: Cells) -> LoDTensor:
        if self.classes is None:
            values = cells.numbers(self.columns)
            cells.refuse(np.isnan(values), self.columns, lambda _: "but every row needs a label")
            return LoDTensor(values.T.copy())
        found, places = self.found(cells)
        numbers = np.array([self._numbers.get(name, -1) for name in found], np.int64)[places]
        why = f"which is not among the classes {list(self._numbers)!r:.200}"
        cells.refuse(numbers < 0, self.columns, lambda _: why)
        return LoDTensor(numbers[:, None])

    def found(self, cells: Cells) -> tuple[list[str], Index]:
        """The class names in some rows, and each row's place among them."""
        coded = cells.text(self.columns).dictionary_encode()
        names, places = _class_names(coded.dictionary, cells.notation), coded.indices.to_numpy()
        missing = np.array([not name for name in names])[places]
        cells.refuse(missing, self.columns, lambda _: "but every row needs a label")
        return names, places

    @cached_property
    def _numbers(self) -> dict[str, int]:
        given = range(self.classes) if isinstance(self.classes, int) else self.classes or ()
        names = _class_names(tidy(pa.array(map(str, given), pa.string())), Notation())
        if len(set(names)) < len(names):
            raise ValueError(f"the classes {given!r:.200} must differ in more than spelling")
        return {name: number for number, name in enumerate(names)}


def _class_names(text: Column, notation: Notation) -> list[str]:
    """`Good` and `good` are one class, and so are `1`, `1.0` and `true`."""
    words = list(map(folded, as_typed(text).to_pylist()))
    values = parse_numbers(text, notation).tolist()
    return [
        f"{value + 0.0:.15g}" if abs(value) < 1e15 and word not in ("yes", "no") else word
        for word, value in zip(words, values, strict=True)
    ]


@dataclass(frozen=True)
class Weight(Field):
    """How much a row counts: a number from 0 up."""

    is_target = True

    def convert(self, cells: Cells) -> LoDTensor:
        values = cells.numbers(self.columns)
        cells.refuse(~(values >= 0), self.columns, lambda _: "but a weight is a number from 0 up")
        return LoDTensor(values.T.copy())


@dataclass(frozen=True)
class Numbers(Field):
    """Dense features: (x - mean) / deviation, where `log` first makes x sign(x) * log(1 + |x|).

    An empty cell gives `missing`.
    """

    _: KW_ONLY
    log: bool = False
    mean: float | Sequence[float] = 0.0
    deviation: float | Sequence[float] = 1.0
    missing: float = 0.0

    takes_many = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("mean", "deviation"):
            values = np.asarray(getattr(self, option), float)
            if values.shape not in ((), (1,), (len(self.columns),)):
                raise ValueError(f"{option} is one number, or one for each of {self.columns}")
            if not np.isfinite(values).all() or (option == "deviation" and (values <= 0).any()):
                raise ValueError(f"{option} cannot be {values}; `standardized` finds it")

    def convert(self, cells: Cells) -> LoDTensor:
        values = (self.unscaled(cells) - self.mean) / self.deviation
        return LoDTensor(np.ascontiguousarray(np.where(np.isnan(values), self.missing, values)))

    def unscaled(self, cells: Cells) -> HostArray:
        values = cells.numbers(self.columns).T
        return np.copysign(np.log1p(abs(values)), values) if self.log else values


@dataclass(frozen=True)
class Integers(Field):
    """Ids that are numbered already, as they are. An empty cell gives `missing`, if that is set."""

    _: KW_ONLY
    missing: int | None = None

    takes_many = True

    def convert(self, cells: Cells) -> LoDTensor:
        text = pc.replace_substring_regex(cells.text(self.columns), r"^\+?(.+?)(\.0+)?$", r"\1")
        if self.missing is not None:
            text = pc.if_else(pc.equal(text, ""), str(self.missing), text)
        digits = pc.match_substring_regex(text, r"^-?\d{1,19}$")
        wide = pc.if_else(digits, text, None).cast(pa.decimal128(19))
        limits = pa.array([-(2**63), 2**63 - 1]).cast(wide.type)
        fits = pc.and_(pc.greater_equal(wide, limits[0]), pc.less_equal(wide, limits[1]))
        wrong = ~np.asarray(fits.fill_null(False))
        cells.refuse(wrong, self.columns, lambda _: "which is not a whole number that int64 holds")
        return _by_row(text.cast(pa.int64()).to_numpy(), self)


@dataclass(frozen=True)
class _Hashed(Field):
    """Equal text in one `space` gives equal ids. Unless it is set, each column is its own space.

    Ids are from 0 to 2**63 - 1, or below `buckets` for a table of a fixed size.
    """

    _: KW_ONLY
    space: str | None = None
    buckets: int | None = None

    can_refuse = False

    def check_suits(self, layer: Variable) -> None:
        super().check_suits(layer)
        if layer.dtype.kind == "f":
            raise RuleError(
                f"it is {layer.dtype}, but its field, {type(self).__name__}, gives ids; declare it "
                "with dtype='int64' for an embedding, or read it with Numbers"
            )
        lookups = (op for op in layer.block.ops if op.type == "lookup_table")
        if not self.is_bounded and any(layer.name in op.input_arg_names for op in lookups):
            raise RuleError(
                f"its field, {type(self).__name__}, gives hashes of 63 bits, but its embedding has "
                "a fixed height; make that None, or give the field buckets= of that height"
            )

    @property
    def is_bounded(self) -> bool:
        return self.buckets is not None

    def hashed(self, text: Column) -> Index:
        return self.bucketed(hash_cells(*bytes_of(as_typed(text)), self._seeds))

    def bucketed(self, ids: Index) -> Index:
        return ids % self.buckets if self.buckets else ids

    @cached_property
    def _seeds(self) -> Index:
        spaces = [folded(self.space or column).encode() for column in self.columns]
        digests = [hashlib.sha256(space).digest()[:8] for space in spaces]
        return np.frombuffer(b"".join(digests), "<i8")


@dataclass(frozen=True)
class Ids(_Hashed):
    """An id for each column. An empty cell is a value like any other."""

    takes_many = True

    def convert(self, cells: Cells) -> LoDTensor:
        return _by_row(self.hashed(cells.text(self.columns)), self)


@dataclass(frozen=True)
class Bins(_Hashed):
    """An id for each column of numbers: that of the range between two of its `edges`."""

    edges: Sequence[Sequence[float]]

    takes_many = can_refuse = True

    def __post_init__(self) -> None:
        super().__post_init__()
        rising = (np.ndim(x) == 1 and (np.diff([-np.inf, *x]) >= 0).all() for x in self.edges)
        if len(self.edges) != len(self.columns) or not all(rising):
            raise ValueError(
                f"edges is a list of rising numbers for each of {self.columns}, "
                f"not {self.edges!r:.200}"
            )

    def convert(self, cells: Cells) -> LoDTensor:
        columns = zip(cells.numbers(self.columns), self.edges, self._ids, strict=True)
        found = [ids[np.searchsorted([*edges, np.inf], x)] for x, edges, ids in columns]
        return LoDTensor(np.stack(found, 1))

    @cached_property
    def _ids(self) -> Index:
        """NaN sorts after infinity, so an empty cell has a bin of its own."""
        names = [f"bin {k}" for k in range(max(map(len, self.edges)) + 2)]
        return self.hashed(pa.array(names * len(self.columns))).reshape(len(self.columns), -1)


@dataclass(frozen=True)
class IdList(_Hashed):
    """A sequence of ids, from a list or from text such as `7,12,3`. `last` keeps so many."""

    _: KW_ONLY
    separator: str = ","
    last: int | None = None

    is_sequence = True

    def convert(self, cells: Cells) -> LoDTensor:
        items, offsets = cells.items(self.columns[0], self.separator)
        starts = offsets[:-1] if self.last is None else offsets[1:] - self.last
        return _cut(self.hashed(items), np.maximum(starts, offsets[:-1]), offsets[1:])


@dataclass(frozen=True)
class Tokens(_Hashed):
    """A sequence of ids, from text or from a list of tokens.

    An id is a place in `vocabulary`, where 0 stands for any other token. With no vocabulary,
    tokens are hashed. `first` keeps so many, and `start` and `end` are tokens put round them.
    """

    vocabulary: Sequence[str] | None = None
    _: KW_ONLY
    split: Literal["words", "spaces"] = "words"
    lower: bool = True
    first: int | None = None
    start: str | None = None
    end: str | None = None

    is_sequence = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split not in ("words", "spaces"):
            raise ValueError(f"split must be 'words' or 'spaces', not {self.split!r}")
        if isinstance(self.vocabulary, str | Mapping):
            raise TypeError("a vocabulary is a list of tokens, each at the place that is its id")
        for token in (self.start, self.end):
            if token and self.vocabulary is not None and token not in self.vocabulary:
                raise ValueError(f"the vocabulary lacks {token!r}")

    @property
    def is_bounded(self) -> bool:
        return super().is_bounded or self.vocabulary is not None

    def convert(self, cells: Cells) -> LoDTensor:
        tokens, offsets = self.found(cells)
        ends = offsets[1:] if self.first is None else offsets[:-1] + self.first
        cut = _cut(self._ids(tokens), offsets[:-1], np.minimum(ends, offsets[1:]))
        ids, [offsets] = cut.data, cut.levels
        for token, side in ((self.start, slice(-1)), (self.end, slice(1, None))):
            if token:
                ids = np.insert(ids, offsets[side], self._ids(self._plain(pa.array([token]))), 0)
                offsets = offsets + np.arange(len(offsets))
        return LoDTensor(ids, [offsets])

    def found(self, cells: Cells) -> tuple[Column, Index]:
        """The tokens of some rows, and each row's offset among them."""
        if is_list((lists := cells.columns[self.columns[0]]).type):
            return flattened(lists, lambda tokens: self._plain(tidy(as_text(tokens))))
        text = self._plain(cells.text(self.columns))
        if self.split == "words":
            text = pc.replace_substring_regex(text, "[\"']", " ")
            text = pc.replace_substring_regex(text, _SIGN, r" \0 ")
        return flattened(pc.utf8_split_whitespace(text), as_text)

    def _plain(self, text: Column) -> Column:
        if not is_ascii(text):
            text = as_typed(pc.utf8_normalize(text, "NFKD"))
        return pc.utf8_lower(text) if self.lower else text

    def _ids(self, tokens: Column) -> Index:
        if self.vocabulary is None:
            return self.hashed(tokens)
        return np.asarray(pc.index_in(tokens, self._known).fill_null(0), np.int64)

    @cached_property
    def _known(self) -> Column:
        return self._plain(pa.array(self.vocabulary, pa.string()))


@dataclass(frozen=True)
class Text(Field):
    """The cells as Python strings, for a per-batch function to work on."""

    can_refuse = False

    def convert(self, cells: Cells) -> LoDTensor:
        texts = [unicodedata.normalize("NFC", x) for x in cells.text(self.columns).to_pylist()]
        return LoDTensor(np.array(texts, object))


KINDS: dict[str, type[Field]] = {
    kind.__name__: kind
    for kind in (Label, Weight, Numbers, Integers, Ids, Bins, IdList, Tokens, Text)
}


def _by_row(values: Index, field: Field) -> LoDTensor:
    return LoDTensor(np.ascontiguousarray(values.reshape(len(field.columns), -1).T))


def _cut(ids: Index, starts: Index, ends: Index) -> LoDTensor:
    offsets = offsets_of(ends - starts)
    if offsets[-1] < len(ids):
        ids = ids[np.repeat(starts - offsets[:-1], lengths(offsets)) + np.arange(offsets[-1])]
    return LoDTensor(ids[:, None], [offsets])
