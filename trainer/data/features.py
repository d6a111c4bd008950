"""Choosing fields for a table that the script's author has never seen."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.core.backends.base import HostArray
from headrace.trainer.data.cells import Cells, Column, is_list, listed
from headrace.trainer.data.errors import DataError
from headrace.trainer.data.fields import Bins, Field, IdList, Ids, Numbers, Tokens
from headrace.trainer.data.reports import quantiles, scan, standardized
from headrace.trainer.data.spelling import needs_notation
from headrace.trainer.data.table import Table

_SAMPLE = 1 << 14
_BINS = 16
_LONGEST_SEQUENCE = 256


def features(
    table: Table,
    *,
    ignore: Sequence[str] = (),
    numeric: Sequence[str] = (),
    categorical: Sequence[str] = (),
) -> dict[str, Field]:
    """Fields for the columns that are not in `ignore`, by what a sample of the rows holds.

    They are `numbers` and `bins` for numbers, `ids` for categories, and `sequence_0` and so on for
    each list or running text. A field that would have no column is left out.
    """
    stated = {table.column(name): ["numbers"] for name in listed(numeric)}
    stated |= {table.column(name): ["ids"] for name in listed(categorical)}
    stated |= {table.column(name): [] for name in listed(ignore)}
    guessed = _guesses(table, [name for name in table.columns if name not in stated])
    columns, sequences = defaultdict[str, list[str]](list), []
    for name in table.columns:
        if isinstance(use := (stated | guessed)[name], Field):
            sequences.append(use)
        for kind in () if isinstance(use, Field) else use:
            columns[kind].append(name)
    fields: dict[str, Field] = {"ids": Ids(columns["ids"])} if columns["ids"] else {}
    if numbers := columns["numbers"]:
        fields["bins"] = Bins(numbers, quantiles(table, numbers, _BINS))
        fields["numbers"] = standardized(table, Numbers(numbers, log=True))
    if not fields and not sequences:
        raise DataError(f"{table.name} has no column to learn from")
    return fields | {f"sequence_{k}": field for k, field in enumerate(sequences)}


def _guesses(table: Table, names: Sequence[str]) -> dict[str, Field | list[str]]:
    """For each column, a field of its own or the names of those that it is part of."""
    found: dict[str, Field | list[str]] = {}
    samples = defaultdict[str, list[tuple[Column, HostArray]]](list)

    def look(cells: Cells) -> None:
        for name, column in cells.columns.items():
            if not pa.types.is_nested(column.type):
                samples[name].append((cells.text([name]), cells.parsed([name])[0]))
            elif is_list(column.type) and not pa.types.is_nested(column.type.value_type):
                found[name] = IdList(name, last=_LONGEST_SEQUENCE)
            else:
                found[name] = []

    for _ in scan(table, names, look, _SAMPLE) if names else ():
        pass
    for name, parts in samples.items():
        text, values = zip(*parts, strict=True)
        guess = _guess(name, pa.concat_arrays(text), np.concatenate(values), len(table) <= _SAMPLE)
        found.setdefault(name, guess)
    return found


def _guess(name: str, text: Column, values: HostArray, is_whole_table: bool) -> Field | list[str]:
    filled = text.filter(pc.not_equal(text, ""))
    distinct = len(filled.unique())
    repeats = not is_whole_table or distinct <= max(len(filled) / 2, _BINS)
    numbers, words = values[np.isfinite(values)], text.filter(np.isinf(values))
    whole = (numbers % 1 == 0).all()
    # A few words among numbers are mistakes, which reading the column as numbers will name.
    # Codes such as 00e51234 may look like numbers more often than not.
    if len(words) <= min(len(numbers) / 10, 2 if whole else math.inf):
        return ["numbers", "ids"] if whole and distinct > _BINS and repeats else ["numbers"]
    if all(map(needs_notation, words.unique().to_pylist())):
        return ["numbers"]
    for separator in ",|;":
        if _is_list(filled, separator):
            return IdList(name, separator=separator, last=_LONGEST_SEQUENCE)
    if distinct > _BINS and pc.mean(pc.count_substring(filled, " ")).as_py() >= 2:
        return Tokens(name, first=_LONGEST_SEQUENCE)
    return ["ids"] if repeats else []


def _is_list(text: Column, separator: str) -> bool:
    """Its items are short, and are fewer than the ways in which they are combined."""
    items = pc.split_pattern(text, separator).flatten()
    is_short = pc.mean(pc.count_substring(pc.ascii_trim_whitespace(items), " ")).as_py() < 1
    is_long = len(items) > 2 * len(text)
    return bool(is_short and (is_long or len(items.unique()) < len(text.unique()) / 2))
