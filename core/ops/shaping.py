"""Ops that rearrange elements, and the embedding lookup."""

import math
from collections.abc import Sequence

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import emit
from headrace.core.graph.values import Dim, Value, as_value, like, number, offsets
from headrace.core.ops.registry import op
from headrace.core.ops.traced import axis_of, sharing_lod
from headrace.core.primitives import indices, layout
from headrace.core.primitives.basic import (
    Host,
    RowWiseHost,
    floats,
    host,
    matrix,
    product,
    require,
    view,
    with_lod,
)
from headrace.core.primitives.elementwise import broadcast, cast, full
from headrace.core.primitives.rows import gather
from headrace.core.primitives.shares import on_share


@op("X -> Out")
def assign(x: Value) -> Value:
    return x


@op("X -> Out")
def concat(xs: list[Value], *, axis: int = 0) -> Value:
    axis = axis_of(xs[0], axis)
    joined = layout.concat(xs, axis)
    return sharing_lod(joined, *xs) if axis else with_lod(joined, _joined_lod(xs))


def _joined_lod(xs: list[Value]) -> list[Value]:
    """All of the inputs' sequences, one batch after another."""
    if len({len(x.lod) for x in xs}) > 1:
        raise RuleError(f"its inputs must have one lod_level, not {[len(x.lod) for x in xs]}")
    lod = []
    for level in zip(*(x.lod for x in xs), strict=True):
        count = number()
        lod.append(host(indices.joined_offsets, level, count, offsets(count)))
    return lod


@op("X -> Out")
def split(x: Value, *, sections: list[int], axis: int = -1) -> list[Value]:
    axis = axis_of(x, axis)
    if sections.count(-1) == 1:
        sections = [x.shape[axis] - sum(sections) - 1 if n == -1 else n for n in sections]
    if not sections or min(sections) < 0 or sum(sections) != x.dims[axis]:
        raise RuleError(f"sections {sections} do not add up to axis {axis} of {x}")
    return [with_lod(piece, x.lod if axis else ()) for piece in layout.split(x, sections, axis)]


@op("X -> Out")
def reshape(x: Value, *, shape: list[int]) -> Value:
    """In `shape`, 0 keeps the input's size at that place, and one -1 takes what is left."""
    result = _reshaped(x, shape)
    return with_lod(result, x.lod if result.dims[:1] == x.dims[:1] else ())


def _reshaped(x: Value, shape: list[int]) -> Value:
    if shape.count(-1) > 1 or min(shape, default=-2) < -1 or 0 in shape[len(x.dims) :]:
        raise RuleError(f"{shape} is no valid new shape for {x}")
    dims: list[Dim] = [x.dims[k] if size == 0 else size for k, size in enumerate(shape)]
    # Sizes that are kept cancel out; the others must account for the same number of elements.
    old = [dim for k, dim in enumerate(x.dims) if k >= len(shape) or shape[k] != 0]
    unknown = [dim for dim in old if isinstance(dim, Value)]
    known = math.prod(dim for dim in old if isinstance(dim, int))
    wanted = math.prod(size for size in shape if size > 0)
    if not unknown and (known % wanted if -1 in shape else known != wanted):
        raise RuleError(f"{x} cannot take the shape {shape}")
    if -1 not in shape:
        return view(require(view(x, product(x.dims)), product(dims)), *dims)
    if known % wanted:
        left: Dim = emit(Host([as_value(product(old))], [number()], quotient, (wanted,)))
    else:
        left = product([known // wanted, *unknown])
    dims[shape.index(-1)] = left
    return view(x, *dims)


def quotient(divisor: int, elements: int) -> int:
    if elements % divisor if divisor else elements:
        raise RuleError(f"{elements} elements do not divide into parts of {divisor}")
    return elements // (divisor or 1)


@op("X -> Out")
def transpose(x: Value, *, perm: list[int]) -> Value:
    if sorted(perm) != list(range(len(x.dims))):
        raise RuleError(f"{perm} does not list each axis of {x} once")
    return with_lod(layout.transpose(x, *perm), x.lod if perm[0] == 0 else ())


@op("X -> Out")
def squeeze(x: Value, *, axes: list[int]) -> Value:
    """With no `axes`, all of size 1. One of another known size stays, as in Fluid."""
    chosen = {axis_of(x, axis) for axis in axes}
    sizes = [1 if k in chosen and n < 0 else x.dims[k] for k, n in enumerate(x.shape)]
    dims = [n for k, n in enumerate(sizes) if n != 1 or (axes and k not in chosen)]
    return _viewed(require(x, *sizes), dims or [1])


@op("X -> Out")
def unsqueeze(x: Value, *, axes: list[int]) -> Value:
    """Each axis is counted in the result of those before it."""
    dims = list(x.dims)
    for axis in axes:
        if not -len(dims) - 1 <= axis <= len(dims):
            raise RuleError(f"{x} has no place for an axis {axis}")
        dims.insert(axis % (len(dims) + 1), 1)
    return _viewed(x, dims)


@op("X -> Out")
def flatten(x: Value, *, axis: int = 1) -> Value:
    if not 0 <= axis <= len(x.dims):
        raise RuleError(f"{x} cannot be made a matrix at axis {axis}")
    return _viewed(x, matrix(x, axis).dims)


def _viewed(x: Value, dims: Sequence[Dim]) -> Value:
    return with_lod(view(x, *dims), x.lod if dims[0] == x.dims[0] else ())


@op("X -> Out")
def stack(xs: list[Value], *, axis: int = 0) -> Value:
    layers = [unsqueeze(require(x, *xs[0].dims), axes=[axis]) for x in xs]
    axis = axis_of(layers[0], axis)
    return sharing_lod(layout.concat(layers, axis), *(xs if axis else ()))


@op("X -> Out")
def expand(x: Value, *, expand_times: list[int]) -> Value:
    if len(expand_times) != len(x.dims) or min(expand_times) < 1:
        raise RuleError(f"{expand_times} must give each axis of {x} a count of at least 1")
    return tiled(x, expand_times)


@op("X Target -> Out")
def expand_as(x: Value, target: Value) -> Value:
    if len(target.dims) != len(x.dims):
        raise RuleError(f"{x} and {target} must have the same number of axes")
    times: list[Dim] = []
    for own, wanted in zip(x.dims, target.dims, strict=True):
        if isinstance(own, int) and isinstance(wanted, int):
            times.append(quotient(own, wanted))
        else:
            times.append(wanted if own == 1 else host(quotient, [own, wanted], number()))
    return with_lod(view(tiled(x, times), *target.dims), target.lod)


def tiled(x: Value, times: Sequence[Dim]) -> Value:
    pairs = list(zip(times, x.dims, strict=True))
    spaced = view(x, *(size for dim in x.dims for size in (1, dim)))
    tiles = broadcast(spaced, *(size for pair in pairs for size in pair))
    return with_lod(view(tiles, *map(product, pairs)), x.lod if times[0] == 1 else ())


@op("X -> Out")
def pad(x: Value, *, paddings: list[int], pad_value: float = 0.0) -> Value:
    """`paddings` gives each axis how much goes before it, and then how much after."""
    if len(paddings) != 2 * len(x.dims) or min(paddings) < 0:
        raise RuleError(f"{paddings} must give each axis of {x} two sizes of at least 0")
    result = x
    for axis in range(len(x.dims)):
        before, after = (
            [full(pad_value, x.dtype, *result.dims[:axis], n, *x.dims[axis + 1 :])] if n else []
            for n in paddings[2 * axis : 2 * axis + 2]
        )
        result = layout.concat([*before, result, *after], axis)
    return with_lod(result, () if any(paddings[:2]) else x.lod)


@op("X -> Out")
def shape(x: Value) -> Value:
    sizes = layout.concat([full(dim, "int32", 1) for dim in x.dims], 0)
    return on_share(sizes) if -1 in x.shape else sizes


@op("W Ids -> Out")
def lookup_table(
    table: Value, ids: Value, *, is_sparse: bool = False, padding_idx: int | None = None
) -> Value:
    """A row of the table for each id. A last axis of size 1 is dropped from the ids' shape."""
    floats(table)
    if len(table.dims) != 2 or -1 in table.shape:
        raise RuleError(f"the table must be a matrix of known shape, not {table}")
    if padding_idx is not None and not 0 <= padding_idx < table.shape[0]:
        raise RuleError(f"padding_idx {padding_idx} is outside a table of {table.shape[0]} rows")
    dims = id_dims(ids)
    index = checked_ids("id", view(ids, product(dims)), table.shape[0], padding_idx)
    found = gather(table, index, optional=padding_idx is not None, sparse=is_sparse)
    return with_lod(view(found, *dims, table.dims[1]), ids.lod)


def checked_ids(what: str, ids: Value, limit: int, skip: int | None) -> Value:
    """`ids` as int64, known to be below `limit`, with `skip` turned into -1."""
    ids = _widened(what, ids)
    return emit(RowWiseHost([ids], [like(ids)], indices.checked, (what, limit, skip)))


def integers(what: str, x: Value) -> Value:
    """As a vector of int64."""
    return _widened(what, view(x, product(x.dims)))


def _widened(what: str, x: Value) -> Value:
    if x.dtype not in ("int32", "int64"):
        raise RuleError(f"each {what} must be int64 or int32, not {x.dtype}")
    return cast(x, "int64")


def id_dims(ids: Value) -> tuple[Dim, ...]:
    """As in Fluid, a last axis of size 1 does not count."""
    return ids.dims[:-1] if len(ids.dims) > 1 and ids.dims[-1] == 1 else ids.dims
