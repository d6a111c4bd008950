"""Making hash tables, and looking ids up in them."""

from typing import Any

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import emit
from headrace.core.graph.values import HASHED, Value, tensor
from headrace.core.ir.variable import as_dtype
from headrace.core.ops.creation import random_source
from headrace.core.ops.registry import op
from headrace.core.ops.shaping import id_dims, integers
from headrace.core.ops.traced import RandomKey
from headrace.core.primitives import rows
from headrace.core.primitives.basic import floats, view, with_lod
from headrace.core.primitives.indices import Index
from headrace.core.primitives.tables import Create, NewColumn
from headrace.core.tables import kernels
from headrace.core.tables.limits import Limits
from headrace.core.tables.table import Fill, HashTable

TABLE_OPS = ("create_hash_table", "create_hash_column", "hash_lookup")


@op("-> Out")
def create_hash_table(
    *,
    key: RandomKey,
    shape: list[int],
    dtype: str,
    fill: str,
    stream: int = 0,
    seed: int = 0,
    value: float = 0.0,
    min: float = -1.0,
    max: float = 1.0,
    mean: float = 0.0,
    std: float = 1.0,
    admit_after: int = 1,
    evict_after: int | None = None,
    max_rows: int | None = None,
    max_pending: int | None = None,
) -> Value:
    """An empty table. `fill` names the op whose distribution, and attributes, new rows have."""
    fills = {
        "fill_constant": (kernels.CONSTANT, value, 0.0),
        "uniform_random": (kernels.UNIFORM, min, max - min),
        "gaussian_random": (kernels.NORMAL, mean, std),
        "truncated_gaussian_random": (kernels.TRUNCATED, mean, std),
    }
    if fill not in fills:
        raise RuleError(f"a hash table's rows can start as {', '.join(fills)}, but not {fill}")
    floats(column := _column(shape, dtype))
    options = Limits(admit_after, evict_after, max_rows, max_pending), *fills[fill]
    return emit(Create([random_source(key, stream, seed)], [column], _new_table, options))


def _new_table(limits: Limits, kind: int, shift: float, scale: float, seed: Index) -> NewColumn:
    return NewColumn(HashTable(limits), Fill(kind, shift, scale, int(seed[0])))


@op("Table -> Out")
def create_hash_column(table: Value, *, shape: list[int], dtype: str, value: float) -> Value:
    """State for each row of `table`, which comes and goes with that row."""
    _check_hashed(table)
    return emit(Create([table], [_column(shape, dtype)], _new_column, (value,)))


def _new_column(value: float, owner: Any) -> NewColumn:
    return NewColumn(owner.table, Fill(kernels.CONSTANT, value))


@op("W Ids -> Out")
def hash_lookup(table: Value, ids: Value, *, padding_idx: int | None = None) -> Value:
    """Like `lookup_table`, for any int64. An id with no row reads as zeros, except in a run that
    trains the table and will admit it."""
    _check_hashed(table)
    keys = integers("id", ids)
    if padding_idx is None:
        found = rows.gather(table, keys, sparse=True)
    else:
        keys, places = rows.distinct(keys, HASHED, padding_idx)
        found = rows.gather(rows.gather(table, keys, sparse=True), places, optional=True)
    return with_lod(view(found, *id_dims(ids), table.dims[1]), ids.lod)


def _column(shape: list[int], dtype: str) -> Value:
    if len(shape) != 2 or shape[0] != HASHED or shape[1] < 1:
        raise RuleError(f"a hash table's shape is [-1, width], not {shape}")
    return tensor(as_dtype(dtype).name, *shape)


def _check_hashed(table: Value) -> None:
    if not table.is_hashed:
        raise RuleError(f"{table} is no hash table")
