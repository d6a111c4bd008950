"""Turning what users have into feeds, and checking feeds before any kernel sees them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import ProgramError, RuleError, Site
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.graph.values import HASHED
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Variable, VarType
from headrace.core.primitives.basic import compatible
from headrace.core.primitives.indices import checked, offsets_of
from headrace.core.tensors import LoDTensor, SelectedRows, converted


class DataFeeder:
    """Makes a feed of samples. Each is a tuple with one field for each variable of `feed_list`."""

    def __init__(
        self,
        feed_list: Iterable[Variable | str],
        place: object = None,
        program: Program | None = None,
    ) -> None:
        block = (program or default_main_program()).global_block()
        self.variables = [block.var(x) if isinstance(x, str) else x for x in feed_list]

    def feed(self, samples: Iterable[Sequence[Any]]) -> dict[str, LoDTensor]:
        """A feed from samples, each a tuple in the order of the feed list."""
        samples = list(samples)
        for number, sample in enumerate(samples):
            if not hasattr(sample, "__len__") or len(sample) != len(self.variables):
                names = ", ".join(variable.name for variable in self.variables)
                raise ProgramError(
                    f"sample {number} must have one field each for ({names}), but is {sample!r:.80}"
                )
        return {
            variable.name: column(variable, [sample[k] for sample in samples])
            for k, variable in enumerate(self.variables)
        }


def column(variable: Variable, samples: Sequence[Any] | HostArray) -> LoDTensor:
    """One field of many samples. Each LoD level is one level of nested lists, outermost first."""
    with on_behalf_of(feed_site(variable)):
        items, lod = samples, []
        for depth in range(variable.lod_level):
            try:
                lod.append(offsets_of(np.fromiter(map(len, items), np.int64, len(items))))
            except TypeError:
                raise RuleError(
                    f"with lod_level {variable.lod_level} a sample is lists nested that deep, "
                    f"but one is nested {depth} deep"
                ) from None
            items = _joined(items)
        rows, (_, *row_shape) = converted(items, variable.dtype), variable.shape or (-1,)
        if not len(rows):
            rows = rows.reshape(0, *(max(size, 0) for size in row_shape))
        elif rows.ndim - 1 != len(row_shape) and rows[0].size == np.prod(row_shape):
            rows = rows.reshape(-1, *row_shape)
        return LoDTensor(_shaped(variable, rows), lod)


def _joined(sequences: Iterable[Any]) -> Sequence[Any] | HostArray:
    filled = list(filter(len, sequences))
    if set(map(type, filled)) == {np.ndarray}:
        with suppress(ValueError):  # Their rows differ in shape, which the caller will say.
            return np.concatenate(filled)
    return list(chain.from_iterable(filled))


def feed_site(variable: Variable) -> Site:
    return Site("feed", (variable.name,), variable.origin)


def leaves(variable: Variable, fed: Any) -> list[Any]:
    """The fed value as the flat arrays and numbers that `placeholder` declares for it."""
    if variable.type is VarType.SELECTED_ROWS:
        return _sparse_leaves(variable, fed)
    levels = fed.levels if isinstance(fed, LoDTensor) else ()
    if len(levels) != variable.lod_level:
        raise RuleError(
            f"it has lod_level {variable.lod_level}, but the fed value has {len(levels)} levels; "
            "make it with DataFeeder or create_lod_tensor"
        )
    if levels:
        fed.check()
    data = _shaped(variable, converted(fed, variable.dtype))
    return [data.ravel(), *data.shape, *(len(level) - 1 for level in levels), *levels]


def _shaped(variable: Variable, data: HostArray) -> HostArray:
    shape = variable.shape or ()
    if data.ndim == len(shape) - 1 and shape[-1] == 1:
        data = data[..., None]
    if not compatible(data.shape, shape):
        raise RuleError(f"its shape is {list(shape)}, but the fed value's is {list(data.shape)}")
    return data


def _sparse_leaves(variable: Variable, fed: Any) -> list[Any]:
    if not isinstance(fed, SelectedRows):
        raise RuleError(f"it takes SelectedRows, not {type(fed).__name__}")
    height, *row_shape = variable.shape or (0,)
    rows = converted(fed.rows, np.dtype("int64")).ravel()
    if height != HASHED:
        checked("row", height, None, rows)
    data = converted(fed.value, variable.dtype)
    if data.shape != (len(rows), *row_shape):
        raise RuleError(
            f"{len(rows)} rows of shape {row_shape} came with values of shape {list(data.shape)}"
        )
    return [data.ravel(), len(rows), rows]
