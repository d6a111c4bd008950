"""The nodes that code generation knows directly: arithmetic on sizes, views and calls."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, Node, emit, record
from headrace.core.graph.values import Dim, Value, as_value, like, number, shape_of, tensor
from headrace.core.kernels.dialect import Kernel

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "<": operator.lt,
}


@dataclass(eq=False)
class Arithmetic(Node):
    symbol: str


def calculate(a: Dim, symbol: str, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return int(_OPERATORS[symbol](a, b))
    if (symbol, a) in (("+", 0), ("*", 1)):
        return b
    if (symbol, b) in (("+", 0), ("*", 1)):
        return a
    return emit(Arithmetic([as_value(a), as_value(b)], [number()], symbol))


def product(dims: Iterable[Dim]) -> Dim:
    known_first = sorted(dims, key=lambda dim: isinstance(dim, Value))
    start: Dim = 1
    return reduce(lambda a, b: calculate(a, "*", b), known_first, start)


@dataclass(eq=False)
class View(Node):
    """The same elements under other dims. It costs nothing, since arrays are flat."""

    owns_outputs = False

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        yield self.inputs[0], view(grads[0], *self.inputs[0].dims)

    def is_row_wise(self, rows: Value) -> bool:
        return self.inputs[0].dims[:1] == self.output.dims[:1]


class Require(View):
    """A view that first checks, as the program runs, that its dims equal its input's."""


class StopGradient(View):
    differentiable = False


class Watch(View):
    """Keeps a value whose gradient is wanted from being optimised away before that is taken."""

    def is_row_wise(self, rows: Value) -> bool:
        return False


def view(x: Value, *dims: Dim) -> Value:
    return x if x.dims == dims else emit(View([x], [Value(x.kind, x.dtype, dims)]))


def matrix(x: Value, split: int = 1) -> Value:
    """`x` with the dims before `split` as rows, and the rest as columns."""
    return view(x, product(x.dims[:split]), product(x.dims[split:]))


def require(x: Value, *dims: Dim) -> Value:
    """`x` under dims that must equal its own. Those that are unknown are compared at run time."""
    if x.dims == dims:
        return x
    if not compatible(x.shape, shape_of(dims)):
        raise mismatch(x.shape, shape_of(dims))
    return emit(Require([x], [Value(x.kind, x.dtype, dims)]))


def compatible(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(m == n or -1 in (m, n) for m, n in zip(a, b, strict=True))


def mismatch(found: Sequence[int], needed: Sequence[int]) -> RuleError:
    return RuleError(f"an input has shape {list(found)} where {list(needed)} is needed")


def with_lod(x: Value, lod: Sequence[Value]) -> Value:
    if x.lod == tuple(lod):
        return x
    return emit(View([x], [Value(x.kind, x.dtype, x.dims, lod=tuple(lod))]))


def stop_gradient(x: Value) -> Value:
    return emit(StopGradient([x], [Value(x.kind, x.dtype, x.dims, lod=x.lod)]))


def storage(value: Value) -> Value:
    """The value whose memory this one is a view of."""
    while isinstance(value.producer, View):
        value = value.producer.inputs[0]
    return value


@dataclass(eq=False)
class Host(Node):
    """A call of `function(*options, *inputs)` on NumPy arrays and numbers. It alone may raise."""

    function: Callable[..., Any]
    options: tuple[object, ...] = ()

    differentiable = False
    owns_outputs = False


class RowWiseHost(Host):
    def is_row_wise(self, rows: Value) -> bool:
        return True


def host(function: Callable[..., Any], inputs: Sequence[Dim], *outputs: Value) -> Value:
    """Call `function`, which returns all `outputs`. The last of them is returned here."""
    return emit(Host([as_value(x) for x in inputs], list(outputs), function))


@dataclass(eq=False)
class Launch(Node):
    """Runs a kernel. The first input is the count; the others, then the outputs, its arguments."""

    kernel: Kernel


def launch(kernel: Kernel, count: Dim, inputs: Sequence[Dim], *outputs: Value) -> list[Value]:
    return record(Launch([as_value(x) for x in (count, *inputs)], list(map(like, outputs)), kernel))


class Allocate(Node):
    """A tensor that later launches fill."""


def floats(*values: Value) -> None:
    for value in values:
        if not value.is_float:
            raise RuleError(f"it takes float32 or float64, not {value}")


def same_dtype(*values: Value) -> str:
    if len({value.dtype for value in values}) > 1:
        listed = " and ".join(map(str, values))
        raise RuleError(f"its inputs must have one dtype, but are {listed}; use layers.cast")
    return values[0].dtype


def ids(count: Dim) -> Value:
    return tensor("int64", count)
