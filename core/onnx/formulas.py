"""Elementwise functions, translated from the kernel dialect that they are defined in."""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from headrace.core.errors import RuleError
from headrace.core.ir.variable import DTYPES
from headrace.core.onnx.builder import Tensor, constant, op, where
from headrace.core.primitives.elementwise import FUNCTIONS


def _in_float32(kind: str) -> Callable[[Tensor], Tensor]:
    """onnxruntime has these for no other type."""
    return lambda x: op(kind, x.to("float32")).to(x.dtype)


def _log1p(x: Tensor) -> Tensor:
    """The factor undoes the rounding of the sum."""
    rounded = x + 1
    factor = where(x.equals(math.inf), x.like(1), x / (rounded - 1))
    return where(rounded.equals(1), x, op("Log", rounded) * factor)


def _sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's own has an absolute error, which is too much for a rare click."""
    return op("Reciprocal", op("Exp", -x) + 1)


def _ordered(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: compare(*(x.to("int32") if x.dtype == "bool" else x for x in (a, b)))


_CALLS: dict[object, Callable[..., Tensor]] = {
    **{name.lower(): partial(op, name) for name in ("Exp", "Log", "Sqrt", "Pow", "Floor")},
    **{name.lower(): partial(op, name) for name in ("Sin", "Cos", "Tanh")},
    **{name.lower(): _in_float32(name) for name in ("Asin", "Acos", "Atan", "Erf")},
    **{dtype: partial(Tensor.to, dtype=dtype) for dtype in DTYPES},
    "fabs": partial(op, "Abs"),
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "maximum": lambda a, b: _ordered(Tensor.maximum)(a, b).to(a.dtype),
    "minimum": lambda a, b: _ordered(Tensor.minimum)(a, b).to(a.dtype),
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: lambda a, b: (a - op("Mod", a, b)) / b,
    ast.USub: operator.neg,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Lt: _ordered(operator.lt),
    ast.LtE: _ordered(operator.le),
    ast.Eq: Tensor.equals,
    ast.NotEq: lambda a, b: ~a.equals(b),
    ast.IfExp: where,
}


def apply(function: str, dtype: str, operands: Sequence[Tensor]) -> Tensor:
    named = {f"x{k}": x for k, x in enumerate(operands)}

    def call(key: object, *arguments: ast.expr) -> Tensor:
        if key not in _CALLS:
            raise RuleError(f"it needs the function {function}")
        return _CALLS[key](*map(translate, arguments))

    def translate(node: ast.expr) -> Tensor:
        match node:
            case ast.Name(name):
                return named[name]
            case ast.Constant(int() | float() as value):
                return constant(value, dtype)
            case ast.Call(ast.Name(name), arguments):
                return call(name, *arguments)
            case ast.BinOp(a, sign, b):
                return call(type(sign), a, b)
            case ast.Compare(a, [comparison], [b]):
                return call(type(comparison), a, b)
            case ast.UnaryOp(prefix, a):
                return call(type(prefix), a)
            case ast.IfExp(condition, a, b):
                return call(ast.IfExp, condition, a, b)
        return call(None)

    formula = FUNCTIONS[function].template.format(*named, t=dtype)
    return translate(ast.parse(formula, mode="eval").body)
