"""Scalar functions, applied to each element with NumPy's broadcasting."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, emit
from headrace.core.graph.values import Dim, Kind, Operand, Value, as_value, shape_of, tensor
from headrace.core.primitives.basic import floats, require, same_dtype, storage
from headrace.core.primitives.pointwise import Pointwise, Writer


@dataclass(frozen=True)
class Function:
    template: str  # In the kernel dialect; {t} is the operands' type.
    # (output's gradient, output, *inputs) -> each input's gradient. None means none flows.
    gradient: Callable[..., Sequence[Value | None]] | None = None
    result: str | None = None  # The output's dtype, if not the operands'.
    floats_only: bool = False


def _unary(template: str, derivative: Callable[[Value, Value, Value], Value]) -> Function:
    return Function(template, lambda g, y, x: [derivative(g, y, x)], floats_only=True)


def _either(first: Value, g: Value) -> list[Value]:
    return [where(first, g, 0), where(first, 0, g)]


def _power_gradient(g: Value, y: Value, base: Value, exponent: Value) -> list[Value]:
    base, exponent = (x if x.kind is Kind.TENSOR else full(x, y.dtype) for x in (base, exponent))
    slope = where(equal(exponent, 0), 0, exponent * apply("pow", base, exponent - 1))
    return [g * slope, where(equal(base, 0), 0, g * y * apply("log", base))]


FUNCTIONS = {
    "copy": Function("{0}", lambda g, y, x: [g]),
    "cast": Function("{t}({0})", lambda g, y, x: [cast(g, x.dtype)]),
    "batch_size": Function("{0}"),  # A copy of a number that other trainers would add to.
    "add": Function("{0} + {1}", lambda g, y, a, b: [g, g]),
    "sub": Function("{0} - {1}", lambda g, y, a, b: [g, -g]),
    "mul": Function("{0} * {1}", lambda g, y, a, b: [g * b, g * a]),
    "div": Function("{0} / {1}", lambda g, y, a, b: [g / b, -(g / b) * y], floats_only=True),
    "neg": Function("-{0}", lambda g, y, x: [-g]),
    "maximum": Function("maximum({0}, {1})", lambda g, y, a, b: _either(less(b, a), g)),
    "minimum": Function("minimum({0}, {1})", lambda g, y, a, b: _either(less(a, b), g)),
    "where": Function("{1} if {0} else {2}", lambda g, y, c, a, b: [None, *_either(c, g)]),
    "relu": _unary("maximum({0}, {t}(0))", lambda g, y, x: where(less(0, y), g, 0)),
    "abs": _unary("fabs({0})", lambda g, y, x: where(less(x, 0), -g, where(less(0, x), g, 0))),
    "exp": _unary("exp({0})", lambda g, y, x: g * y),
    "log": _unary("log({0})", lambda g, y, x: g / x),
    "sqrt": _unary("sqrt({0})", lambda g, y, x: g / (y + y)),
    "log1p": _unary("log1p({0})", lambda g, y, x: g / (1 + x)),
    "pow": Function("pow({0}, {1})", _power_gradient, floats_only=True),
    "cos": _unary("cos({0})", lambda g, y, x: -g * apply("sin", x)),
    "sin": _unary("sin({0})", lambda g, y, x: g * apply("cos", x)),
    "asin": _unary("asin({0})", lambda g, y, x: g / apply("sqrt", 1 - x * x)),
    "acos": _unary("acos({0})", lambda g, y, x: -g / apply("sqrt", 1 - x * x)),
    "atan": _unary("atan({0})", lambda g, y, x: g / (1 + x * x)),
    "erf": _unary("{t}(erf({0}))", lambda g, y, x: g * apply("exp", -x * x) * (2 / math.pi**0.5)),
    "floor": Function("floor({0})", lambda g, y, x: [None], floats_only=True),
    # Of integers, rounding down. The divisor must not be 0.
    "quotient": Function("{0} // {1}"),
    "tanh": _unary("tanh({0})", lambda g, y, x: g * (1 - y * y)),
    "sigmoid": _unary("sigmoid({0})", lambda g, y, x: g * y * (1 - y)),
    "softplus": _unary(
        "maximum({0}, {t}(0)) + log1p(exp(-fabs({0})))", lambda g, y, x: g * apply("sigmoid", x)
    ),
    "less": Function("{0} < {1}", result="bool"),
    "less_equal": Function("{0} <= {1}", result="bool"),
    "equal": Function("{0} == {1}", result="bool"),
    "not_equal": Function("{0} != {1}", result="bool"),
    "and": Function("{0} & {1}"),
    "or": Function("{0} | {1}"),
    "mix": Function("mix({0}, {1})"),
    # The top 24 bits of a hash as a float in [0, 1), which float32 holds exactly.
    "unit": Function("float32(uint64({0}) >> uint64(40)) / float32(16777216)", result="float32"),
}


@dataclass(eq=False)
class Map(Pointwise):
    function: str
    dtype: str  # What it computes in; inputs that are numbers are converted to this.

    def aligned(self) -> Sequence[Value]:
        return self.inputs

    def formula(self, writer: Writer) -> str:
        operands = [
            writer.element(x) if x.kind is Kind.TENSOR else self._converted(x, writer)
            for x in self.inputs
        ]
        text = FUNCTIONS[self.function].template.format(*operands, t=self.dtype)
        return f"int32({text})" if self.output.dtype == "int32" else text  # numba would widen it.

    def _converted(self, number: Value, writer: Writer) -> str:
        name = writer.number(number)
        return writer.per_row(f"{name} != 0" if self.dtype == "bool" else f"{self.dtype}({name})")

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        rule = FUNCTIONS[self.function].gradient
        if rule is None:
            raise RuleError(f"{self.function} has no gradient")
        for x, share in zip(self.inputs, rule(grads[0], self.output, *self.inputs), strict=True):
            if share is not None:
                yield x, share

    def is_row_wise(self, rows: Value) -> bool:
        return True


def apply(function: str, *operands: Operand) -> Value:
    values = [as_value(operand) for operand in operands]
    typed = [x for x in (values[1:] if function == "where" else values) if x.kind is Kind.TENSOR]
    dtype = same_dtype(*typed)
    if FUNCTIONS[function].floats_only:
        floats(*typed)
    if dtype == "bool" and function in ("add", "sub", "mul", "neg"):
        raise RuleError("there is no arithmetic on bool; use layers.cast")
    for x in values:
        _check_fits(x, dtype)
    dims = broadcast_dims(*(x.dims for x in values if x.kind is Kind.TENSOR))
    output = tensor(FUNCTIONS[function].result or dtype, *dims)
    return emit(Map([_conform(x, dims) for x in values], [output], function, dtype))


def _check_fits(x: Value, dtype: str) -> None:
    """Kernels convert a constant to their own dtype, which must not round it or wrap it."""
    if x.constant is not None and np.dtype(dtype).kind != "f":
        limit = 2**31 if dtype == "int32" else 2**63
        if x.constant % 1 or not -limit <= x.constant < limit:
            raise RuleError(f"{dtype} cannot hold {x.constant}")


def broadcast_dims(*shapes: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Only a size that is known to be 1 stretches. An unknown one must match when it is known."""
    dims: list[Dim] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        known = {size for size in sizes if isinstance(size, int) and size != 1}
        if len(known) > 1:
            listed = " and ".join(str(list(shape_of(shape))) for shape in shapes)
            raise RuleError(f"shapes {listed} do not broadcast")
        dims.append(known.pop() if known else next((size for size in sizes if size != 1), 1))
    return tuple(reversed(dims))


def _conform(x: Value, dims: tuple[Dim, ...]) -> Value:
    trailing = dims[len(dims) - len(x.dims) :]
    return require(x, *(1 if own == 1 else dim for own, dim in zip(x.dims, trailing, strict=True)))


def broadcast(x: Value, *dims: Dim) -> Value:
    if (x := _conform(x, dims)).dims == dims:
        return x
    return emit(Map([x], [tensor(x.dtype, *dims)], "copy", x.dtype))


def full(fill: Operand, dtype: str, *dims: Dim) -> Value:
    _check_fits(as_value(fill), dtype)
    return emit(Map([as_value(fill)], [tensor(dtype, *dims)], "copy", dtype))


def copy(x: Value) -> Value:
    return apply("copy", x)


def detached(x: Value) -> Value:
    """`x`, or a copy if it may share memory with something that is overwritten in place."""
    producer = storage(x).producer
    return x if producer is not None and producer.owns_outputs else copy(x)


def cast(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return apply("not_equal", x, 0)
    return emit(Map([x], [tensor(dtype, *x.dims)], "cast", dtype))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return apply("where", condition, a, b)


def less(a: Operand, b: Operand) -> Value:
    return apply("less", a, b)


def equal(a: Operand, b: Operand) -> Value:
    return apply("equal", a, b)


def clamp(x: Value, low: float, high: float) -> Value:
    """At the bounds themselves no gradient flows, as in Fluid."""
    return apply("minimum", apply("maximum", x, low), high)
