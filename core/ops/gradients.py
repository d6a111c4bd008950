"""What is done to a gradient before its update. A sparse one stays so if that changes nothing."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import record
from headrace.core.graph.values import HASHED, Rows, Value, number
from headrace.core.ops.math import sign
from headrace.core.ops.registry import op
from headrace.core.primitives import rows
from headrace.core.primitives.basic import ids, require
from headrace.core.primitives.elementwise import apply, broadcast, cast, full, where
from headrace.core.primitives.indices import Index
from headrace.core.primitives.layout import concat, split
from headrace.core.primitives.norms import squared_norm
from headrace.core.primitives.tables import TableCall


def on_rows(
    formula: Callable[..., list[Value]], grad: Value | Rows, states: list[Value], listed_only: bool
) -> list[Value | Rows]:
    """`formula(gradient, *states)`, which treats each row on its own.

    Rows that a sparse gradient omits have gradient 0, unless just those `listed_only` are wanted.
    A hash table has no end of rows, so there it is always those.
    """
    if isinstance(grad, Value):
        dims = (states or [grad])[0].dims
        return [*formula(*(require(x, *dims) for x in (grad, *states)))]
    for state in states:
        if (grad.height, *grad.data.dims[1:]) != state.dims:
            raise RuleError(
                f"a gradient of {grad.height} rows like {grad.data} does not fit {state}"
            )
    grad = rows.merged(grad)
    if not listed_only and grad.height != HASHED:
        return [*formula(rows.dense(grad), *states)]
    results = formula(grad.data, *(rows.gather(state, grad.index) for state in states))
    return [replace(grad, data=data) for data in results]


@op("Param Grad -> Out")
def l1_decay(
    param: Value, grad: Value | Rows, *, coeff: float, lazy_mode: bool = False
) -> Value | Rows:
    sparse = lazy_mode or not coeff
    return on_rows(lambda g, p: [g + coeff * sign(p)], grad, [param], sparse)[0]


@op("Param Grad -> Out")
def l2_decay(
    param: Value, grad: Value | Rows, *, coeff: float, lazy_mode: bool = False
) -> Value | Rows:
    return on_rows(lambda g, p: [g + coeff * p], grad, [param], lazy_mode or not coeff)[0]


@op("X -> Out")
def clip_gradient(
    grad: Value | Rows, *, min: float, max: float, lazy_mode: bool = False
) -> Value | Rows:
    def formula(g: Value) -> list[Value]:
        return [apply("minimum", apply("maximum", g, min), max)]

    return on_rows(formula, grad, [], lazy_mode or min <= 0 <= max)[0]


@op("X -> Out")
def squared_norms(grads: list[Value | Rows], *, groups: list[int], count: int) -> Value:
    """For each of `count` groups, the sum of the squares of the gradients that are in it."""
    if len(groups) != len(grads) or not set(groups) <= set(range(count)):
        raise RuleError(f"{groups} does not put {len(grads)} gradients into {count} groups")
    sums: list[list[Value]] = [[] for _ in range(count)]
    for grad, group in zip(grads, groups, strict=True):
        data = grad if isinstance(grad, Value) else rows.merged(grad).data
        sums[group].append(squared_norm(data))
    return concat([reduce(Value.__add__, s) if s else full(0, "float64", 1) for s in sums], 0)


@op("X SquaredNorms -> Out")
def limit_norm(grad: Value | Rows, squares: Value, *, group: int, max_norm: float) -> Value | Rows:
    """`grad` times what brings the norm of its group down to `max_norm`."""
    if len(squares.dims) != 1 or not 0 <= group < squares.shape[0]:
        raise RuleError(f"{squares} has no entry {group}")
    norm = apply("sqrt", split(squares, [group, 1, squares.shape[0] - group - 1], 0)[1])
    factor = max_norm / apply("maximum", norm, max_norm)
    return on_rows(lambda g: [g * cast(factor, g.dtype)], grad, [], listed_only=True)[0]


@op("Grad Due Sum Listed -> Out SumOut ListedOut")
def accumulate(
    grad: Value | Rows, due: Value, total: Value, listed: Value | None = None, *, scale: float
) -> tuple[Value | Rows, Value | Rows, Rows | None]:
    """`scale` times the sum of the gradients so far. That starts again after it was due.

    With a flag for each row in Listed, a sparse gradient stays sparse: the result has this step's
    rows or, when it is due, all that any step has listed.
    """
    due = require(due, 1)

    def added(g: Value, before: Value) -> tuple[Value, Value]:
        after = before + require(g, *before.dims)
        return after * scale, where(due, 0, after)

    if isinstance(grad, Value) or listed is None:
        return *added(grad if isinstance(grad, Value) else rows.dense(grad), total), None
    grad, count = rows.merged(grad), number()
    inputs = [grad.index, due, require(listed, grad.height, 1)]
    _, index, places = record(TableCall(inputs, [count, ids(count), ids(count)], _rows_to_sum))
    out, rest = added(rows.gather(grad.data, places, optional=True), rows.gather(total, index))
    flags = broadcast(apply("equal", due, 0), count, 1)
    sparse = Rows(index, out, grad.height, distinct=True)
    return sparse, replace(sparse, data=rest), replace(sparse, data=flags)


def _rows_to_sum(index: Index, due: HostArray, listed: Any) -> tuple[int, Index, Index]:
    """(count, the rows, and the place of each in `index` or -1)."""
    earlier = index[:0]
    if due[0]:
        is_array = isinstance(listed, np.ndarray)
        earlier = np.flatnonzero(listed) if is_array else listed.table.flagged(listed.name)
    found = np.concatenate([index, np.setdiff1d(earlier, index, assume_unique=True)])
    places = np.arange(len(found))
    places[len(index) :] = -1
    return len(found), found, places
