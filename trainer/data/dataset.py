"""`Dataset`: a table and the fields that turn its rows into feeds."""

import dataclasses
import json
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np

from headrace.core.errors import ProgramError
from headrace.core.feeding import column, feed_site
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.ir.variable import Variable
from headrace.core.job import RANK
from headrace.core.notices import say
from headrace.core.primitives.indices import Index, lengths, offsets_of
from headrace.core.tensors import LoDTensor, converted
from headrace.trainer.data.cells import Cells
from headrace.trainer.data.errors import DataError
from headrace.trainer.data.fields import KINDS, Field
from headrace.trainer.data.notes import remembered
from headrace.trainer.data.passes import Pass, prefetched
from headrace.trainer.data.predictions import write_parquet
from headrace.trainer.data.table import Table, read
from headrace.trainer.sources import FIELD, Batch, Batches, Source

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]
Feed = dict[str, LoDTensor]

_WIDEST_GAP = 3  # A batch that is decoded alone costs about as much as this many in bulk.
_GRACE = 16  # Batches, so that an uneven start does not count as a wide gap.


class Dataset(Source):
    """`table` is a `Table`, or what `read` takes. `fields` are named after the data layers.

    `transform` is given a trainer's part of each batch, as a dict with an array or a `LoDTensor`
    for each field, and returns such a dict. It must work row by row.
    """

    def __init__(
        self, table: Any, fields: Mapping[str, Field], transform: Transform | None = None
    ) -> None:
        if not isinstance(fields, Mapping):
            raise TypeError("fields are a dict by data layer, such as {'label': Label('clicked')}")
        for name, field in fields.items():
            if type(field) not in KINDS.values():
                raise TypeError(f"field {name!r} must be one of {', '.join(KINDS)}, not {field!r}")
        self.table = table if isinstance(table, Table) else read(table)
        self.fields, self.transform = dict(fields), transform
        self.skipped_rows = 0  # By the last call that was given this data set.
        self._bad_rows: dict[str, list[int]] = {}

    def __repr__(self) -> str:
        return f"<Dataset of {', '.join(self.fields)} on {self.table!r}>"

    def bind(self, layers: Sequence[Variable]) -> Batches:
        needed = [layer.name for layer in layers]
        if self.transform:  # It may use any field, but rows that are only scored have no targets.
            spare = [n for n, f in self.fields.items() if f.is_target and n not in needed]
            absent = [name for name in spare if not self.table.has(self.fields[name].columns[0])]
            needed = [name for name in self.fields if name not in absent]
        if missing := [name for name in needed if name not in self.fields]:
            raise ProgramError(
                f"no field is named after the data layer {missing[0]!r}, only {list(self.fields)}"
            )
        fields = {name: self.fields[name] for name in needed}
        for layer in () if self.transform else layers:
            with on_behalf_of(feed_site(layer)):
                fields[layer.name].check_suits(layer)
        self.table.places(_columns(fields))
        bad = self._find_bad_rows(fields) if self.table.skip_bad_rows else []
        self.skipped_rows = len(bad)
        return _Feeds(
            self.table.without(bad) if bad else self.table, fields, self.transform, layers
        )

    def mapping(self) -> Any:
        return {
            "read": dataclasses.asdict(self.table.options),
            "fields": json.loads(_described(self.fields)),
            "transform": _name_of(self.transform),
        }

    def _find_bad_rows(self, fields: Mapping[str, Field]) -> list[int]:
        """They are found before the first step, so that every topology skips the same ones."""
        table, key = self.table, _described(fields)
        if key not in self._bad_rows:
            identity = table.checksum, table.bytes, table.skip_bad_rows, key
            bad, first = remembered(identity, table.bytes, lambda: _check(table, fields))
            self._bad_rows[key] = bad
            if bad and os.environ.get(RANK, "0") == "0":
                say(f"skipping {len(bad):,} bad rows of {len(table):,}; the first is {first}")
        return self._bad_rows[key]


def restore(mapping: Mapping[str, Any], rows: Any, transform: Transform | None = None) -> Dataset:
    """The `Dataset` that `mapping` describes, on other rows: a `Table`, or what `read` takes."""
    if mapping["transform"] and transform is None:
        raise DataError(
            f"the model's rows went through the function {mapping['transform']}, and code is "
            "never exported; pass that function as transform="
        )
    fields = {
        name: KINDS[options["kind"]](**{k: v for k, v in options.items() if k != "kind"})
        for name, options in mapping["fields"].items()
    }
    table = rows if isinstance(rows, Table) else read(rows, **mapping["read"])
    return Dataset(table, fields, transform)


def _check(table: Table, fields: Mapping[str, Field]) -> tuple[list[int], str]:
    """The numbers of the bad rows, and what is wrong with the first."""
    bad, first = [], (len(table), "")

    def skip(row: int, problem: str) -> None:
        nonlocal first
        bad.append(row)
        first = min(first, (row, problem))
        if len(bad) > table.skip_bad_rows or len(bad) == len(table):
            limit = f"more than skip_bad_rows={table.skip_bad_rows}"
            count = "all" if len(bad) == len(table) else limit
            raise DataError(f"{count} rows are bad; the first is {first[1]}")

    strict = [field for field in fields.values() if field.can_refuse]
    for _ in Pass(table, _columns(fields)).scan(lambda x, _: [f.convert(x) for f in strict], skip):
        pass
    return bad, first[1]


class _Feeds(Batches):
    size: int

    def __init__(
        self,
        table: Table,
        fields: Mapping[str, Field],
        transform: Transform | None,
        layers: Sequence[Variable],
    ) -> None:
        self._table, self._fields, self._transform, self._layers = table, fields, transform, layers
        self.size = len(table)

    def identity(self) -> dict[str, object]:
        return {
            "samples": self.size,
            "data": f"{self._table.checksum:08x}",
            **{
                FIELD + name: f"{zlib.crc32(_described({name: field}).encode()):08x}"
                for name, field in self._fields.items()
            },
            "transform": _name_of(self._transform),
        }

    def epoch(
        self,
        batch_size: int,
        rank: int = 0,
        trainers: int = 1,
        seed: Sequence[int] | None = None,
        skip: int = 0,
    ) -> Iterator[Batch]:
        numbers = range(skip, -(-self.size // batch_size))
        return self._ahead(numbers, batch_size, seed, slice(rank, None, trainers))

    def pick(
        self, batch_size: int, numbers: Iterable[int], seed: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        count, whole = -(-self.size // batch_size), slice(0, None, 1)
        if isinstance(numbers, range) and numbers.step > 0:
            known = range(numbers.start, min(numbers.stop, count), numbers.step)
            yield from self._ahead(known, batch_size, seed, whole)
            return
        numbers = takewhile(lambda number: number < count, numbers)
        if (first := next(numbers, None)) is None:
            return
        # Nobody knows which numbers will come. While most do, decoding all batches ahead and in
        # bulk is cheaper than decoding each when it is asked for.
        order, position = Pass(self._table, _columns(self._fields), seed), first
        with closing(self._ahead(range(first, count), batch_size, seed, whole)) as every:
            for taken, number in enumerate(chain([first], numbers)):
                if number - first > _WIDEST_GAP * (taken + _GRACE):
                    every.close()
                    position = count
                if number < position:
                    yield from self._batches(order, [number], batch_size, whole)
                else:
                    yield next(islice(every, number - position, None))
                    position = number + 1

    def write_predictions(
        self, path: str | os.PathLike[str], keep: Sequence[str], batches: Iterator[Feed]
    ) -> None:
        write_parquet(path, self._table, keep, batches)

    def _ahead(
        self, numbers: range, batch_size: int, seed: Sequence[int] | None, share: slice
    ) -> Generator[Batch]:
        order = Pass(self._table, _columns(self._fields), seed)
        step = max(1, order.piece_rows * share.step // batch_size)
        pieces = (numbers[k : k + step] for k in range(0, len(numbers), step))
        for batches in prefetched(self._batches(order, p, batch_size, share) for p in pieces):
            yield from batches

    def _batches(
        self, order: Pass, numbers: Sequence[int], batch_size: int, share: slice
    ) -> list[Batch]:
        wholes = [np.arange(n * batch_size, min((n + 1) * batch_size, self.size)) for n in numbers]
        shares = [whole[share] for whole in wholes]
        values = _joined(list(order.convert(np.concatenate(shares), self._convert)))
        starts = offsets_of(np.array(list(map(len, shares)))).tolist()
        if values and not self._transform:  # Once for all, since this holds the GIL.
            values = {layer.name: self._fed(layer, values, starts[-1]) for layer in self._layers}
        return [
            Batch(len(whole), end - start, self._feed(values, start, end))
            for whole, start, end in zip(wholes, starts, starts[1:], strict=False)
        ]

    def _convert(self, cells: Cells, _: object) -> Feed:
        return {name: field.convert(cells) for name, field in self._fields.items()}

    def _feed(self, values: Feed, start: int, end: int) -> Feed:
        if start == end:
            return {layer.name: column(layer, []) for layer in self._layers}
        feed = {name: _sliced(x, start, end) for name, x in values.items()}
        if not self._transform:
            return feed
        made = self._transform({name: x if x.levels else x.data for name, x in feed.items()})
        return {layer.name: self._fed(layer, made, end - start) for layer in self._layers}

    def _fed(self, layer: Variable, feed: Mapping[str, Any], rows: int) -> LoDTensor:
        function = _name_of(self._transform)
        if function and (not isinstance(feed, Mapping) or layer.name not in feed):
            raise ProgramError(f"{function} must return a dict that has {layer.name!r}")
        value = feed[layer.name]
        value = value if isinstance(value, LoDTensor) else column(layer, value)
        if len(value) != rows:
            raise ProgramError(f"{function} made {len(value)} rows of {layer.name!r} from {rows}")
        with on_behalf_of(feed_site(layer)):
            return LoDTensor(converted(value.data, layer.dtype), value.levels)


def _joined(parts: Sequence[tuple[Index, Feed]]) -> Feed:
    """The values of all parts, in the order of their places."""
    if len(parts) < 2:
        return parts[0][1] if parts else {}
    order, joined = np.argsort(np.concatenate([places for places, _ in parts])), {}
    for name in parts[0][1]:
        tensors = [feed[name] for _, feed in parts]
        levels = zip(*(tensor.levels for tensor in tensors), strict=True)
        lod = [offsets_of(np.concatenate(list(map(lengths, level)))) for level in levels]
        joined[name] = LoDTensor(np.concatenate([x.data for x in tensors]), lod).take(order)
    return joined


def _sliced(tensor: LoDTensor, start: int, end: int) -> LoDTensor:
    lod = []
    for level in tensor.levels:
        lod.append(level[start : end + 1] - level[start])
        start, end = level[start], level[end]
    return LoDTensor(tensor.data[start:end], lod)


def _columns(fields: Mapping[str, Field]) -> list[str]:
    return list(dict.fromkeys(name for field in fields.values() for name in field.columns))


def _described(fields: Mapping[str, Field]) -> str:
    plain = {
        name: {"kind": type(field).__name__}
        | {option.name: getattr(field, option.name) for option in dataclasses.fields(field)}
        for name, field in fields.items()
    }
    return json.dumps(plain, default=lambda x: x.tolist() if hasattr(x, "tolist") else list(x))


def _name_of(transform: Transform | None) -> str:
    return "" if transform is None else getattr(transform, "__name__", type(transform).__name__)
