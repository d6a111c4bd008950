"""Values: the typed edges of a graph."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, TypeAlias

from headrace.core.errors import RuleError

if TYPE_CHECKING:
    from headrace.core.graph.nodes import Node

HASHED = -1  # The height of a hash table, whose rows go by key; see `primitives.tables`.


class Kind(enum.Enum):
    TENSOR = enum.auto()  # A flat, contiguous array. Its shape exists only in the graph.
    NUMBER = enum.auto()  # A Python scalar: a size, a counter or a hyperparameter.
    OFFSETS = enum.auto()  # The dims[0] + 1 boundaries of dims[0] segments, as int64.
    OBJECT = enum.auto()  # Opaque to kernels: a tensor array, or the link to the servers.


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """Values are equal only to themselves, so two unknown sizes are never taken for one."""

    kind: Kind
    dtype: str
    dims: tuple[Dim, ...] = ()
    constant: float | None = None
    producer: Node | None = None
    # Offsets of each sequence level, outermost first. Only op definitions read this.
    lod: tuple[Value, ...] = field(default=())

    __array_ufunc__ = None  # Makes `np.float32(2) * x` come to `__rmul__`.

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.dims)

    @property
    def is_float(self) -> bool:
        return self.dtype in ("float32", "float64")

    @property
    def is_hashed(self) -> bool:
        return self.dims[:1] == (HASHED,)

    def sizes(self) -> Iterator[Value]:
        return (dim for dim in self.dims if isinstance(dim, Value))

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __add__(self, other: Operand) -> Value:
        return _apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return _apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return _apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return _apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _apply("div", other, self)

    def __neg__(self) -> Value:
        return _apply("neg", self)


Dim: TypeAlias = int | Value
Operand: TypeAlias = float | Value


@dataclass(frozen=True)
class Rows:
    """Some rows of a matrix: `data[k]` belongs to row `index[k]`, or to none if that is -1.

    If the height is HASHED, the index holds keys, of which -1 is one like any other.
    """

    index: Value
    data: Value
    height: Dim
    distinct: bool = False


def tensor(dtype: str, *dims: Dim) -> Value:
    return Value(Kind.TENSOR, dtype, dims)


def number(dtype: str = "int64") -> Value:
    return Value(Kind.NUMBER, dtype)


def offsets(segments: Dim) -> Value:
    return Value(Kind.OFFSETS, "int64", (segments,))


def opaque(dtype: str = "") -> Value:
    return Value(Kind.OBJECT, dtype)


def like(value: Value) -> Value:
    return Value(value.kind, value.dtype, value.dims)


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    if not isinstance(operand, Real):
        raise RuleError(f"it takes a tensor or one number here, not {type(operand).__name__}")
    # Generated source spells a constant out, so it must be one of Python's own.
    if isinstance(operand, Integral):
        return Value(Kind.NUMBER, "int64", constant=int(operand))
    return Value(Kind.NUMBER, "float64", constant=float(operand))


def shape_of(dims: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else -1 for dim in dims)


def _apply(function: str, *operands: Operand) -> Value:
    from headrace.core.primitives.elementwise import apply  # Primitives are built on values.

    return apply(function, *operands)
