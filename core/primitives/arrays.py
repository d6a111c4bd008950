"""Tensor arrays: values that hold a tensor for each step of a loop.

Writing gives a new array and leaves the old one as it was. An array's gradient is an array too,
whose entries hold terms that are only added up when they are read.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from headrace.core.backends.base import Backend
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, emit, record
from headrace.core.graph.values import Dim, Kind, Value, as_value, like, opaque
from headrace.core.kernels.dialect import Array, kernel, real
from headrace.core.primitives.basic import Host, product
from headrace.core.primitives.indices import Index

_FARTHEST = 8


class Entry(NamedTuple):
    terms: tuple[Array, ...] = ()  # Flat tensors that add up to the entry's value.
    extras: tuple[Any, ...] = ()  # What travels with it and has no gradient: sizes and offsets.


class Versioned:
    """A dict whose every version stays readable, at constant cost when only the newest is used.

    One version owns the dict. Each other one holds its difference from a neighbour. A version that
    is far from the owner takes a copy, so two arrays that began as one do not undo each other.
    """

    __slots__ = ("_state",)

    def __init__(self, entries: dict[int, Entry]) -> None:
        self._state: dict[int, Entry] | tuple[int, Entry | None, Versioned] = entries

    def entries(self) -> dict[int, Entry]:
        """This version's entries, valid until another version of the same array is used."""
        path, owner = [], self
        while isinstance(owner._state, tuple):
            path.append((owner, *owner._state[:2]))
            owner = owner._state[2]
        entries = owner._state
        if len(path) > _FARTHEST:
            self._state = entries = entries.copy()
            for _, index, entry in reversed(path):
                _put(entries, index, entry)
            return entries
        for version, index, entry in reversed(path):
            owner._state = index, entries.get(index), version
            _put(entries, index, entry)
            version._state, owner = entries, version
        return entries

    def with_entry(self, index: int, entry: Entry) -> "Versioned":
        entries = self.entries()
        newer = Versioned(entries)
        self._state = index, entries.get(index), newer
        entries[index] = entry
        return newer


def _put(entries: dict[int, Entry], index: int, entry: Entry | None) -> None:
    if entry is None:
        entries.pop(index, None)
    else:
        entries[index] = entry


Held: TypeAlias = Versioned | int  # The empty array is the constant 0.


def entries_of(array: Held) -> dict[int, Entry]:
    return array.entries() if isinstance(array, Versioned) else {}


def length(array: Held) -> int:
    return max(entries_of(array), default=-1) + 1


def with_each_term(change: Callable[[Array], Array], array: Held) -> Held:
    entries = entries_of(array).items()
    return Versioned(
        {k: Entry(tuple(map(change, terms)), extras) for k, (terms, extras) in entries}
    )


def empty_array(dtype: str) -> Value:
    return Value(Kind.OBJECT, dtype, constant=0)


class ArrayNode(Host):
    """Its function gets the back end first, and tensors wherever they happen to be."""

    differentiable = True


class Write(ArrayNode):
    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        [g], (array, index, x, *_) = grads, self.inputs
        assert g is not None
        yield x, emit(ArrayNode([g, index, _size(x)], [like(x)], _total, (x.dtype,)))
        yield array, write(g, index, None)


def write(array: Value, index: Dim, x: Value | None, extras: Sequence[Dim] = ()) -> Value:
    terms = [x] if x else []
    inputs = [array, as_value(index), *terms, *map(as_value, extras)]
    return emit(Write(inputs, [like(array)], _write, (len(terms),)))


def _write(terms: int, backend: Backend, array: Held, index: int, *items: Any) -> Versioned:
    if index < 0:
        raise RuleError(f"index {index} is negative")
    current = array if isinstance(array, Versioned) else Versioned({})
    return current.with_entry(index, Entry(items[:terms], items[terms:]))


class Read(ArrayNode):
    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        array, index = self.inputs
        yield array, write(empty_array(array.dtype), index, grads[0])


def read(array: Value, index: Dim, items: Sequence[Value]) -> None:
    """Define `items` as the entry's tensor, if it has one, and then its extras."""
    record(Read([array, as_value(index)], list(items), read_entry))


def read_entry(backend: Backend, array: Held, index: int) -> Any:
    entries = entries_of(array)
    if index not in entries:
        raise RuleError(
            f"nothing was written at index {index} of this array of length {length(array)}"
        )
    items = (*entries[index].terms, *entries[index].extras)
    return items if len(items) > 1 else items[0]


def add_arrays(a: Value, b: Value) -> Value:
    return emit(ArrayNode([a, b], [like(a)], _add))


def _add(backend: Backend, a: Held, b: Held) -> Held:
    small, large = sorted((a, b), key=lambda array: len(entries_of(array)))
    for index, entry in list(entries_of(small).items()):
        terms = entries_of(large).get(index, Entry()).terms + entry.terms
        large = _write(len(terms), backend, large, index, *terms)
    return large


@dataclass(eq=False)
class Unpack(ArrayNode):
    """Cuts a tensor into entries at the given row offsets."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        x, bounds, *_ = self.inputs
        assert grads[0] is not None
        yield x, pack(grads[0], bounds, x.dims)


def unpack(x: Value, bounds: Value, extras: Value | None = None) -> Value:
    """`extras`, if given, is a list that holds each entry's."""
    inputs = [x, bounds, as_value(product(x.dims[1:])), *([extras] if extras else [])]
    return emit(Unpack(inputs, [opaque(x.dtype)], _unpack))


def _unpack(
    backend: Backend, x: Array, bounds: Index, width: int, extras: Sequence[tuple[Any, ...]] = ()
) -> Versioned:
    return Versioned(
        {k: Entry((part,), extras[k] if extras else ()) for k, part in _parts(x, bounds, width)}
    )


class Pack(ArrayNode):
    """The inverse of `Unpack`. The caller has made sure that the entries fit the offsets."""

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        yield self.inputs[0], unpack(grads[0], self.inputs[1])


def pack(array: Value, bounds: Value, dims: Sequence[Dim]) -> Value:
    packed = Value(Kind.TENSOR, array.dtype, tuple(dims))
    return emit(Pack([array, bounds, as_value(product(dims[1:]))], [packed], _pack, (array.dtype,)))


def _pack(dtype: str, backend: Backend, array: Held, bounds: Index, width: int) -> Array:
    packed, entries = backend.empty(int(bounds[-1]) * width, dtype), entries_of(array)
    for k, part in _parts(packed, bounds, width):
        _add_up(dtype, backend, entries.get(k, Entry()).terms, part)
    return packed


def _total(dtype: str, backend: Backend, array: Held, index: int, size: int) -> Array:
    terms = entries_of(array).get(index, Entry()).terms
    return (
        terms[0] if len(terms) == 1 else _add_up(dtype, backend, terms, backend.empty(size, dtype))
    )


@kernel
def accumulate(
    i: int, lane: int, lanes: int, term: Array, terms_so_far: int, width: int, total: Array
) -> None:
    """Add a term to the total. With -1 terms so far there is no term, and the total is 0."""
    for j in range(lane, width, lanes):
        if terms_so_far < 0:
            total[j] = real(0)
        elif terms_so_far == 0:
            total[j] = term[j]
        else:
            total[j] += term[j]


def _add_up(dtype: str, backend: Backend, terms: Sequence[Array], total: Array) -> Array:
    add = partial(backend.kernel(accumulate, (f"{dtype}[]", "int64", "int64", f"{dtype}[]")), 1)
    if not terms:
        add(total[:0], -1, len(total), total)
    for so_far, term in enumerate(terms):
        add(term, so_far, len(total), total)
    return total


def _parts(x: Array, bounds: Index, width: int) -> list[tuple[int, Array]]:
    edges = (bounds * width).tolist()
    return [(k, x[edges[k] : edges[k + 1]]) for k in range(len(edges) - 1)]


def _size(x: Value) -> Value:
    return as_value(product(x.dims))
