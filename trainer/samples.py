"""A data set in memory, as one column for each data layer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.core.errors import ProgramError
from headrace.core.feeding import DataFeeder, column
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Variable
from headrace.core.primitives.indices import Index
from headrace.core.tensors import LoDTensor
from headrace.trainer.batches import checksum


class Samples:
    """It is converted and checked once, so a batch is a few array operations."""

    def __init__(self, source: Any, program: Program, fetches: Sequence[str]) -> None:
        """`source` is tuples in the order of the data layers, a dict of columns or a DataFrame."""
        block = program.global_block()
        layers = [variable for variable in block.vars.values() if variable.is_data]
        read = {*fetches, *(name for op in block.ops for name in op.input_arg_names)}
        needed = [variable for variable in layers if variable.name in read]
        if hasattr(source, "keys"):
            self._columns = {variable.name: _named_column(variable, source) for variable in needed}
        else:
            rows = list(source() if callable(source) else source)
            fields = len(rows[0]) if rows and hasattr(rows[0], "__len__") else None
            self._columns = DataFeeder(layers if fields == len(layers) else needed).feed(rows)
        sizes = {name: len(values) for name, values in self._columns.items()}
        if len(set(sizes.values())) > 1:
            raise ProgramError(f"the columns must have one length, but have {sizes}")
        self._size = max(sizes.values(), default=0)
        if not self._size:
            raise ProgramError("there are no samples")

    def __len__(self) -> int:
        return self._size

    def checksum(self) -> int:
        return checksum(self._columns)

    def shares(
        self, order: Index, batch_size: int, rank: int, trainers: int
    ) -> Iterator[tuple[int, int, dict[str, LoDTensor]]]:
        """For each batch: its size, the size of this trainer's share, and that share's feed."""
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            mine = batch[rank::trainers]
            yield (
                len(batch),
                len(mine),
                {name: values.take(mine) for name, values in self._columns.items()},
            )


def _named_column(variable: Variable, source: Mapping[str, Any]) -> LoDTensor:
    if variable.name not in source:
        raise ProgramError(
            f"the samples have no column {variable.name!r}, only {list(source.keys())}"
        )
    values = source[variable.name]
    if isinstance(values, LoDTensor):
        values.check()
        return values
    plain = isinstance(values, np.ndarray) and values.dtype != object
    return column(variable, values if plain else list(values))
