"""A data set in memory, as one column for each data layer."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from headrace.core.errors import ProgramError
from headrace.core.feeding import DataFeeder, column
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Variable
from headrace.core.primitives.indices import Index
from headrace.core.tensors import LoDTensor
from headrace.trainer.batches import checksum
from headrace.trainer.sources import Batch, Batches, Source


class Reading(NamedTuple):
    """How raw rows become feeds: as those that the model was trained on did."""

    mapping: Any = None
    transform: Callable[..., Any] | None = None

    def of(self, samples: Any) -> "Reading":
        """That of `samples`, if they have one of their own."""
        return (
            Reading(samples.mapping(), samples.transform) if isinstance(samples, Source) else self
        )

    def batches(self, samples: Any, program: Program, inputs: Sequence[str]) -> Batches:
        """`samples` in any of the forms that users have, as feeds of the data layers `inputs`."""
        block = program.global_block()
        needed = list(map(block.var, inputs))
        if self._is_raw(samples, inputs):
            from headrace.trainer.data.dataset import restore  # It loads pyarrow.

            samples = restore(self.mapping, samples, self.transform)
        if isinstance(samples, Source):
            return samples.bind(needed)
        if isinstance(samples, str | os.PathLike) or not (
            isinstance(samples, Iterable) or callable(samples) or hasattr(samples, "__getitem__")
        ):
            raise TypeError(
                f"{samples!r} is no samples; to say how a file's columns become the data layers "
                f"{list(inputs)}, pass headrace.data.Dataset(rows, fields)"
            )
        return Samples(samples, needed, [x for x in block.vars.values() if x.is_data])

    def _is_raw(self, samples: Any, inputs: Sequence[str]) -> bool:
        """Tuples are feeds, and so are the data layers' columns if they cannot be raw ones."""
        if self.mapping is None or isinstance(samples, Source):
            return False
        if hasattr(samples, "keys") and all(name in samples for name in inputs):
            fields = filter(None, map(self.mapping["fields"].get, inputs))
            raw = {column.casefold() for field in fields for column in field["columns"]}
            if any(isinstance(samples[name], LoDTensor) for name in inputs):
                return False
            return bool(raw) and raw <= {str(name).casefold() for name in samples}
        first = samples[0] if isinstance(samples, list | tuple) and samples else None
        return not (
            isinstance(first, list | tuple) or isinstance(samples, Iterator) or callable(samples)
        )


def check_positive(**counts: int) -> None:
    for name, value in counts.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")


class Samples(Batches):
    """It is converted and checked once, so a batch is a few array operations."""

    def __init__(self, source: Any, needed: Sequence[Variable], layers: Sequence[Variable]) -> None:
        """`source` is a dict of columns, a DataFrame, or tuples for `needed` or all `layers`."""
        if hasattr(source, "keys"):
            self._columns = {variable.name: _named_column(variable, source) for variable in needed}
        else:
            rows = list(source() if callable(source) else source)
            fields = len(rows[0]) if rows and hasattr(rows[0], "__len__") else None
            fed = layers if fields == len(layers) != len(needed) else needed
            columns = DataFeeder(fed).feed(rows)
            self._columns = {variable.name: columns[variable.name] for variable in needed}
        sizes = {name: len(values) for name, values in self._columns.items()}
        if len(set(sizes.values())) > 1:
            raise ProgramError(f"the columns must have one length, but have {sizes}")
        self.size = max(sizes.values(), default=0)
        if not self.size:
            raise ProgramError("there are no samples")

    def identity(self) -> dict[str, object]:
        return {"samples": self.size, "data": f"{checksum(self._columns):08x}"}

    def epoch(
        self,
        batch_size: int,
        rank: int = 0,
        trainers: int = 1,
        seed: Sequence[int] | None = None,
        skip: int = 0,
    ) -> Iterator[Batch]:
        for places in self._places(batch_size, count(skip), seed):
            yield self._batch(len(places), places[rank::trainers])

    def pick(
        self, batch_size: int, numbers: Iterable[int], seed: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        for places in self._places(batch_size, numbers, seed):
            yield self._batch(len(places), places)

    def _places(
        self, batch_size: int, numbers: Iterable[int], seed: Sequence[int] | None
    ) -> Iterator[Index]:
        order = np.arange(self.size)
        if seed is not None:
            np.random.default_rng(seed).shuffle(order)
        for number in numbers:
            if number * batch_size >= self.size:
                return
            yield order[number * batch_size :][:batch_size]

    def _batch(self, size: int, places: Index) -> Batch:
        return Batch(size, len(places), {name: x.take(places) for name, x in self._columns.items()})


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
