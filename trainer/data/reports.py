"""Looking at a table, to choose its fields. Every process gets the same answers."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from headrace.core.primitives.indices import Index
from headrace.trainer.data.cells import Cells, Records
from headrace.trainer.data.errors import DataError
from headrace.trainer.data.fields import Label, Numbers, Tokens
from headrace.trainer.data.layouts import Layout
from headrace.trainer.data.passes import Pass
from headrace.trainer.data.table import Table

T = TypeVar("T")

_SAMPLE = 1 << 16


def load(table: Table, columns: Sequence[str] | None = None) -> Records:
    """All rows, as an Arrow table in memory. The cells of text files are strings."""
    return rows_at(Pass(table, columns or table.columns), np.arange(len(table)))


def rows_at(order: Pass, places: Index) -> Records:
    def as_saved(cells: Cells, layout: Layout) -> Records:
        return pa.table({name: layout.as_saved(column) for name, column in cells.columns.items()})

    found, parts = zip(*order.convert(places, as_saved), strict=True)
    joined = pa.concat_tables(part.cast(parts[0].schema) for part in parts)
    return joined.take(np.argsort(np.concatenate(found)))


def classes(table: Table, column: str) -> dict[str, int]:
    """Each class in a column of labels, in sorted order, and its number of rows."""
    counts = Counter[str]()
    for names, places in scan(table, [column], Label(column).found):
        for name, count in zip(names, np.bincount(places).tolist(), strict=True):
            counts[name] += count
    numeric = all(name.lstrip("-").isdecimal() for name in counts)
    return {name: counts[name] for name in sorted(counts, key=int if numeric else str)}


def vocabulary(
    table: Table, tokens: Tokens, size: int, reserved: Sequence[str] = ("<unk>",)
) -> list[str]:
    """`reserved`, then the commonest tokens: `size` in all, at most."""
    counts = Counter[str]()
    for found in scan(table, tokens.columns, lambda cells: tokens.found(cells)[0].value_counts()):
        counts.update(dict(zip(*(part.to_pylist() for part in found.flatten()), strict=True)))
    ranked = sorted(counts, key=lambda token: (-counts[token], token))
    common = (unicodedata.normalize("NFC", token) for token in ranked[:size])
    return list(dict.fromkeys([*reserved, *common]))[:size]


def standardized(table: Table, field: Numbers) -> Numbers:
    """`field`, with the mean and the deviation that a sample of rows has."""
    sample = np.concatenate(list(scan(table, field.columns, field.unscaled, _SAMPLE)))
    filled = [np.sort(column[~np.isnan(column)]) for column in sample.T]
    means = [float(column.mean()) if len(column) else 0.0 for column in filled]
    varying = [len(column) and column[0] < column[-1] for column in filled]
    deviations = [
        float(x.std()) if varies else 1.0 for x, varies in zip(filled, varying, strict=True)
    ]
    return replace(field, mean=means, deviation=deviations)


def quantiles(table: Table, columns: Sequence[str], bins: int) -> list[list[float]]:
    """Edges for `Bins` that cut a sample of each column into at most `bins` even parts."""
    sample = np.concatenate(list(scan(table, columns, Numbers(columns).unscaled, _SAMPLE)))
    filled = [np.sort(column[~np.isnan(column)]) for column in sample.T]
    return [
        np.unique(x[np.arange(1, bins) * len(x) // bins] if len(x) else x).tolist() for x in filled
    ]


def scan(
    table: Table, columns: Sequence[str], function: Callable[[Cells], T], sample: int | None = None
) -> Iterator[T]:
    """Bad rows are passed over if there is a budget for them. `Dataset` holds them to it."""
    problems: list[str] = []

    def skip(row: int, problem: str) -> None:
        problems.append(problem)
        if len(problems) > table.skip_bad_rows or len(problems) == len(table):
            raise DataError(f"too many rows are bad, such as {problems[0]}")

    order = Pass(table, columns, [0] if sample and sample < len(table) else None)
    return order.scan(
        lambda cells, _: function(cells), skip if table.skip_bad_rows else None, sample
    )
