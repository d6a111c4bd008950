"""Writing predictions to Parquet, beside chosen columns of the rows that they are for."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.core.saving.saved import replacing
from headrace.core.tensors import LoDTensor
from headrace.trainer.data.cells import Column, Records, listed
from headrace.trainer.data.errors import DataError
from headrace.trainer.data.passes import Pass
from headrace.trainer.data.reports import rows_at
from headrace.trainer.data.table import Table

_GROUP_ROWS, _GROUP_BYTES = 1 << 16, 16 << 20
_OTHER_FORMATS = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx"}


def write_parquet(
    path: str | os.PathLike[str],
    table: Table,
    keep: Sequence[str],
    batches: Iterator[Mapping[str, LoDTensor]],
) -> None:
    """`batches` follow the table's order. The file appears only when it is whole."""
    path, keep = Path(path).expanduser(), listed(keep)
    if path.exists() and any(file.path and path.samefile(file.path) for file in table.files):
        raise DataError(f"{path} is being read, so the predictions cannot replace it")
    if Path(path.name.lower().removesuffix(".gz")).suffix in _OTHER_FORMATS:
        raise DataError(f"predictions are written as Parquet, so {path.name} should be *.parquet")
    inputs, done, writer = Pass(table, keep), 0, None
    with replacing(path) as file, ExitStack() as stack:
        for outputs in _groups(batches, max(16 * inputs.piece_rows, 1)):
            if clash := set(keep).intersection(outputs.column_names):
                raise DataError(f"{min(clash)!r} names both an output and a kept column")
            kept = rows_at(inputs, np.arange(done, done + len(outputs))) if keep else outputs
            names, done = [*keep, *outputs.column_names], done + len(outputs)
            group = pa.table([*kept.columns[: len(keep)], *outputs.columns], names)
            writer = writer or stack.enter_context(pq.ParquetWriter(file, group.schema))
            writer.write_table(group.cast(writer.schema))
        if done != len(table):
            raise DataError(f"there are {done:,} predictions for {len(table):,} rows")


def _groups(batches: Iterator[Mapping[str, LoDTensor]], most_rows: int) -> Iterator[Records]:
    parts, rows, size = [], 0, 0
    for batch in batches:
        parts.append(pa.table({name: _column(value) for name, value in batch.items()}))
        rows, size = rows + len(parts[-1]), size + sum(x.data.nbytes for x in batch.values())
        if rows >= min(most_rows, _GROUP_ROWS) or size >= _GROUP_BYTES:
            yield pa.concat_tables(parts)
            parts, rows, size = [], 0, 0
    if parts:
        yield pa.concat_tables(parts)


def _column(value: LoDTensor) -> Column:
    """A row of one number is that number. Axes and sequences are lists."""
    column, shape = pa.array(value.data.ravel()), value.data.shape[1:]
    for size in () if shape == (1,) else reversed(shape):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    for level in reversed(value.levels):
        column = pa.ListArray.from_arrays(level.astype(np.int32), column)
    return column
