"""Variables: the named, typed places that operators read and write."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from headrace.core.errors import Origin, RuleError

if TYPE_CHECKING:
    from headrace.core.ir.program import Block

DTYPES = ("float32", "float64", "int32", "int64", "bool")


class VarType(enum.Enum):
    """What a variable holds."""

    LOD_TENSOR = 0
    SELECTED_ROWS = 1  # Some rows of a matrix: a sparse gradient.
    LOD_TENSOR_ARRAY = 2
    LOD_RANK_TABLE = 3


def _operator(op_type: str, reflected: bool = False) -> Callable[[Variable, Any], Variable]:
    def method(self: Variable, other: Any) -> Variable:
        from headrace.core.layers.arithmetic import binary  # Layers are built on variables.

        return binary(op_type, other, self) if reflected else binary(op_type, self, other)

    return method


def _equality(op_type: str) -> Callable[[Variable, object], Any]:
    def method(self: Variable, other: object) -> Any:
        from headrace.core.layers.equality import Equality

        is_operand = issubclass(type(other), Variable) or isinstance(other, Real)
        return Equality(op_type, self, other) if is_operand else NotImplemented

    return method


@dataclass(eq=False, repr=False)
class Variable:
    """In a shape, -1 is a size that is known only when the program runs."""

    block: Block
    name: str
    shape: tuple[int, ...] | None = None  # Until an op writes it. For an array, its entries'.
    dtype: np.dtype[Any] = field(default=np.dtype("float32"))
    lod_level: int = 0
    type: VarType = VarType.LOD_TENSOR
    persistable: bool = False  # Kept in the scope from one run to the next.
    is_data: bool = False
    stop_gradient: bool = False
    rows_of: str = ""  # For optimizer state: the parameter that it is sharded along with.
    origin: Origin = field(default_factory=Origin.of_caller)

    __array_ufunc__ = None  # Makes `np.float32(2) * x` come to `__rmul__`.
    __add__, __radd__ = _operator("elementwise_add"), _operator("elementwise_add", True)
    __sub__, __rsub__ = _operator("elementwise_sub"), _operator("elementwise_sub", True)
    __mul__, __rmul__ = _operator("elementwise_mul"), _operator("elementwise_mul", True)
    __truediv__, __rtruediv__ = _operator("elementwise_div"), _operator("elementwise_div", True)
    __floordiv__ = _operator("elementwise_floordiv")
    __rfloordiv__ = _operator("elementwise_floordiv", True)
    __mod__, __rmod__ = _operator("elementwise_mod"), _operator("elementwise_mod", True)
    __pow__, __rpow__ = _operator("elementwise_pow"), _operator("elementwise_pow", True)
    __matmul__ = _operator("matmul")
    __iter__ = None  # Python would otherwise iterate by indexing, and a batch has no known end.
    __lt__, __le__ = _operator("less_than"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater_than"), _operator("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __hash__ = object.__hash__

    def __setattr__(self, name: str, value: object) -> None:
        if name == "stop_gradient" and value != self.stop_gradient:
            self.block.program.version += 1  # The compiler reads it when it takes gradients.
        super().__setattr__(name, value)

    @property
    def is_hashed(self) -> bool:
        """Whether it is a hash table, or optimizer state for the rows of one."""
        return (self.shape or ())[:1] == (-1,) and bool(isinstance(self, Parameter) or self.rows_of)

    def __neg__(self) -> Variable:
        return self * -1

    def __getitem__(self, key: Any) -> Variable:
        from headrace.core.layers.indexing import item

        return item(self, key)

    def astype(self, dtype: DTypeLike) -> Variable:
        from headrace.core.layers.tensor import cast

        return cast(self, dtype)

    def __bool__(self) -> bool:
        raise TypeError(
            f"{self.name!r} has no value while the model is built, so it is neither true nor false"
        )

    def describe(self) -> str:
        shape = "?" if self.shape is None else ", ".join(map(str, self.shape))
        notes = [self.type.name.lower()] if self.type is not VarType.LOD_TENSOR else []
        notes += [f"lod_level={self.lod_level}"] if self.lod_level else []
        return " ".join([f"{self.dtype}[{shape}]", *notes])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}: {self.describe()})"


@dataclass(frozen=True)
class GradientRule:
    """A clip or a regularizer, as data that can be saved with a program."""

    op_type: str
    settings: tuple[float, ...]
    group: str = ""  # The gradients of a named group are clipped by their joint norm.


@dataclass(eq=False, repr=False)
class Parameter(Variable):
    trainable: bool = True
    learning_rate: float = 1.0  # A factor on the optimizer's rate.
    regularizer: GradientRule | None = None
    clip: GradientRule | None = None


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    with suppress(TypeError):
        if dtype is not None and np.dtype(dtype).name in DTYPES:
            return np.dtype(np.dtype(dtype).name)
    raise RuleError(f"dtype {dtype!r} is not one of {', '.join(DTYPES)}")


def as_shape(shape: Iterable[int | None]) -> tuple[int, ...]:
    try:
        sizes = tuple(-1 if size is None else operator.index(size) for size in shape)
    except TypeError:
        raise RuleError(f"a shape is a list of whole numbers, not {shape!r}") from None
    if any(size < -1 for size in sizes):
        raise RuleError(f"shape {list(sizes)} has a negative size other than -1")
    return sizes
