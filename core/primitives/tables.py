"""Hash tables in a graph. A column of one is a matrix whose height is HASHED.

Its rows are gathered and updated like any table's, but by key: every int64 is one, so -1 does not
mean "no row". No kernel may see such a matrix, since at run time it is a `tables.stored.Local`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import emit, record
from headrace.core.graph.values import Rows, Value, as_value, tensor
from headrace.core.primitives.basic import Host
from headrace.core.primitives.indices import Index
from headrace.core.tables.stored import Column, Local, View
from headrace.core.tables.table import Fill, HashTable


class TableCall(Host):
    """A host call that may be given columns."""


class Create(TableCall):
    effect = True  # Two tables that are made alike are still two.


class Apply(TableCall):
    effect = True


@dataclass(frozen=True)
class NewColumn:
    table: HashTable
    fill: Fill


def read(column: Value, keys: Value, training: bool) -> Value:
    rows = tensor(column.dtype, keys.dims[0], column.dims[1])
    view = View.TRAINING if training else View.ROWS
    return emit(TableCall([column, keys], [rows], _read, (view,)))


def _read(view: View, column: Local, keys: Index) -> HostArray:
    return column.look(keys, view)


def store_columns(written: Mapping[Value, Value | Rows], only_if: Value | None) -> None:
    """Store what a run has written to the columns of one table."""
    updates = {column: rows for column, rows in written.items() if isinstance(rows, Rows)}
    for column, new in written.items():
        if isinstance(new, Value):
            if not isinstance(new.producer, Create):
                raise RuleError("a hash table cannot be written whole")
            record(Create([column, new], [], _create))
    if updates:
        keys, *others = {rows.index for rows in updates.values()}
        if others:
            raise RuleError("a run can update a hash table only once")
        data = [rows.data for rows in updates.values()]
        record(Apply([only_if or as_value(1), keys, *updates, *data], [], _apply))


def _create(column: Column, new: NewColumn) -> None:
    column.join(new.table, new.fill)


def _apply(wanted: HostArray | int, keys: Index, *rest: Any) -> None:
    columns, data = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    if np.all(wanted):
        columns[0].table.apply(keys, {x.name: new for x, new in zip(columns, data, strict=True)})
