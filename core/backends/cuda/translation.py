"""Translating the dialect to CUDA C++, statement by statement.

Python's names gain an underscore, so none can clash with a keyword or with a name of ours.
"""

import ast
import inspect
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from headrace.core.backends.base import Signature, real_type
from headrace.core.backends.cuda.functions import REDUCTIONS
from headrace.core.kernels import dialect
from headrace.core.kernels.dialect import Kernel

_WIDENING = ("bool", "int32", "int64", "uint64", "float32", "float64")
_FLOATS = ("float32", "float64")
_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.LShift: "<<", ast.RShift: ">>"}
_BITWISE = {ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}
_FLOORING = {ast.FloorDiv: "floor_divide", ast.Mod: "floor_modulo"}
_ORDER = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


class DialectError(Exception):
    """A kernel uses something that the dialect does not have."""


class _Code(NamedTuple):
    text: str
    dtype: str  # As in a signature.

    def to(self, dtype: str) -> str:
        return self.text if dtype == self.dtype else f"(({dtype}){self.text})"


def declared(name: str, dtype: str, exclusive: bool = False) -> str:
    """`exclusive` promises that an array which is written overlaps no other."""
    return f"{dtype.replace('[]', '* __restrict__' if exclusive else '*')} {name}_"


class Translation:
    """Device functions, each defined once and after those that it calls."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._known: dict[tuple[str, Signature], _Code] = {}

    def kernel(self, kernel: Kernel, signature: Signature, one_pass: bool = False) -> str:
        """The function's name. `one_pass` promises a lane for each element of each lane loop."""
        full = ("int64",) * 3 + signature
        return self.function(kernel.source, full, dict(kernel.callees), one_pass).text

    def function(
        self, source: str, signature: Signature, callees: Mapping[str, Kernel], one_pass: bool
    ) -> _Code:
        if (source, signature) not in self._known:
            [definition] = ast.parse(source).body
            assert isinstance(definition, ast.FunctionDef)
            parameters = dict(zip((a.arg for a in definition.args.args), signature, strict=True))
            writer = _FunctionWriter(self, parameters, callees, one_pass)
            body = writer.body(_guarded(definition.body[bool(ast.get_docstring(definition)) :]))
            name = f"{definition.name.strip('_')}{len(self.definitions)}f"
            listed = ", ".join(declared(*parameter) for parameter in parameters.items())
            header = f"static __device__ __forceinline__ {writer.returns} {name}({listed})"
            self.definitions.append("\n".join(_block(header, body)))
            self._known[source, signature] = _Code(name, writer.returns)
        return self._known[source, signature]


def lane_loop_stop(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.For(iter=ast.Call(args=[ast.Name(id="lane"), stop, ast.Name(id="lanes")])):
            return stop
    return None


def names_in(*nodes: ast.AST, context: type = ast.expr_context) -> set[str]:
    names = (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, context)}


def _only_accumulates(loop: ast.For) -> bool:
    """Unrolled, such a loop waits for many loads at once."""
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    stores = any(isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store) for x in nodes)
    straight = all(isinstance(x, ast.Assign | ast.AugAssign) for x in loop.body)
    return straight and not stores and not names_in(loop) & REDUCTIONS.keys()


def _guarded(statements: list[ast.stmt]) -> list[ast.stmt]:
    """A lane with no element skips the loads before its loop: another may be storing there."""
    *before, last = statements
    loads = all(isinstance(x, ast.Assign) and isinstance(x.targets[0], ast.Name) for x in before)
    if before and loads and (stop := lane_loop_stop(last)):
        talks = names_in(*statements) & REDUCTIONS.keys()
        if not talks and not names_in(stop) & names_in(*before, context=ast.Store):
            return [ast.If(ast.Compare(ast.Name("lane"), [ast.Lt()], [stop]), statements, [])]
    return statements


class _FunctionWriter:
    def __init__(
        self,
        translation: Translation,
        parameters: Mapping[str, str],
        callees: Mapping[str, Kernel],
        one_pass: bool,
    ) -> None:
        self.returns = "void"
        self._translation, self._callees, self._one_pass = translation, callees, one_pass
        self._parameters, self._types = parameters, dict(parameters)
        self._real = real_type(tuple(parameters.values()))

    def body(self, statements: Sequence[ast.stmt]) -> list[str]:
        """A variable has the widest type that it is given, which may take some rounds to find."""
        before, lines = None, list[str]()
        while before != self._types:
            before, lines = dict(self._types), self._statements(statements)
        local = (item for item in self._types.items() if item[0] not in self._parameters)
        return [*(f"{declared(*item)} = 0;" for item in local), *lines]

    def _statements(self, statements: Iterable[ast.stmt]) -> list[str]:
        return [line for statement in statements for line in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[str]:
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                codes = list(map(self._scalar, values))
                lines = [f"{code.dtype} held{k} = {code.text};" for k, code in enumerate(codes)]
                for k, (target, code) in enumerate(zip(targets, codes, strict=True)):
                    lines.append(self._assignment(target, _Code(f"held{k}", code.dtype)))
                return _block("", lines)
            case ast.Assign(targets=[target], value=value):
                return [self._assignment(target, self._expression(value))]
            case ast.AugAssign(target=target, op=op, value=value):
                return [self._assignment(target, self._scalar(ast.BinOp(target, op, value)))]
            case ast.If(test=test, body=body, orelse=otherwise):
                lines = _block(f"if ({self._scalar(test).text})", self._statements(body))
                return lines + (_block("else", self._statements(otherwise)) if otherwise else [])
            case ast.While(test=test, body=body, orelse=[]):
                return _block(f"while ({self._scalar(test).text})", self._statements(body))
            case ast.For(iter=ast.Call(func=ast.Name(id="range"), args=limits), orelse=[]):
                return self._range_loop(node, limits)
            case ast.Break() | ast.Continue():
                return [f"{ast.unparse(node)};"]
            case ast.Return(value=ast.expr() as value):
                result, self.returns = self._scalar(value)
                return [f"return {result};"]
            case ast.Expr(value=ast.Call(func=ast.Name(id=name), args=args)) if (
                name in self._callees
            ):
                return self._inner_launch(self._callees[name], args)
        raise _refusal(node)

    def _assignment(self, target: ast.expr, value: _Code) -> str:
        if isinstance(target, ast.Name):
            known = self._types.setdefault(target.id, value.dtype)
            if known != value.dtype and target.id not in self._parameters:
                self._types[target.id] = _common(target, known, value.dtype)
        place = self._expression(target)
        return f"{place.text} = {value.to(place.dtype)};"

    def _range_loop(self, node: ast.For, limits: list[ast.expr]) -> list[str]:
        given = [self._index(limit) for limit in limits]
        start, stop, step = (*(["0", *given] if len(given) == 1 else given), "1")[:3]
        test = ">" if len(limits) == 3 and isinstance(limits[2], ast.UnaryOp) else "<"
        once = self._one_pass and lane_loop_stop(node)
        advance = "next = stop" if once else f"next += {step}"
        first = self._assignment(node.target, _Code("next", "int64"))
        header = f"for (int64 next = {start}, stop = {stop}; next {test} stop; {advance})"
        loop = _block(header, [first, *self._statements(node.body)])
        return ["#pragma unroll 16", *loop] if not once and _only_accumulates(node) else loop

    def _inner_launch(self, callee: Kernel, args: list[ast.expr]) -> list[str]:
        """The same lanes run all of it, and then wait for each other."""
        count, *arguments = map(self._expression, args)
        name = self._translation.kernel(callee, tuple(x.dtype for x in arguments))
        call = f"{name}({', '.join(['k', 'lane_', 'lanes_', *(x.text for x in arguments)])});"
        return [f"for (int64 k = 0; k < {count.text}; k++) {call}", "__syncthreads();"]

    def _expression(self, node: ast.expr) -> _Code:
        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                return _literal(value)
            case ast.Name(id=name) if name in self._types:
                return _Code(f"{name}_", self._types[name])
            case ast.Subscript(value=ast.Name(id=name)) if "[]" in self._types.get(name, ""):
                return self._subscript(node, name)
            case ast.BinOp():
                return self._binary(node)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _Code(f"(!{self._scalar(operand).text})", "bool")
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                dtype, [x] = self._operands(node, [operand], "int64")
                return _Code(f"(-{x})", dtype)
            case ast.BoolOp(op=op, values=values):
                joint = " && " if isinstance(op, ast.And) else " || "
                return _Code(f"({joint.join(self._scalar(x).text for x in values)})", "bool")
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(
                type(op) in _ORDER for op in ops
            ):
                _, xs = self._operands(node, [left, *rest])
                tests = (f"{xs[k]} {_ORDER[type(op)]} {xs[k + 1]}" for k, op in enumerate(ops))
                return _Code(f"({' && '.join(tests)})", "bool")
            case ast.IfExp(test=test, body=yes, orelse=no):
                dtype, [a, b] = self._operands(node, [yes, no])
                return _Code(f"({self._scalar(test).text} ? {a} : {b})", dtype)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                return self._call(node, name, args)
        raise _refusal(node)

    def _subscript(self, node: ast.Subscript, array: str) -> _Code:
        dtype = self._types[array]
        match node.slice:
            case ast.Slice(lower=ast.expr() as start, upper=None, step=None) if self._callees:
                return _Code(f"({array}_ + {self._index(start)})", dtype)
        return _Code(f"{array}_[{self._index(node.slice)}]", dtype.removesuffix("[]"))

    def _binary(self, node: ast.BinOp) -> _Code:
        op, sides = type(node.op), [node.left, node.right]
        dtype, [a, b] = self._operands(node, sides, "bool" if op in _BITWISE else "int64")
        if op in _ARITHMETIC or (op in _BITWISE and dtype not in _FLOATS):
            return _Code(f"(({dtype})({a} {(_ARITHMETIC | _BITWISE)[op]} {b}))", dtype)
        if op in _FLOORING and dtype not in _FLOATS:
            return _Code(f"{_FLOORING[op]}<{dtype}>({a}, {b})", dtype)
        if op is ast.Div:
            result = dtype if dtype in _FLOATS else "float64"
            return _Code(f"({_Code(a, dtype).to(result)} / {b})", result)
        raise _refusal(node)

    def _call(self, node: ast.Call, name: str, args: list[ast.expr]) -> _Code:
        meaning = getattr(dialect, name, None)
        if name == "real" or name in _WIDENING[1:]:
            dtype = self._real if name == "real" else name
            return _Code(self._scalar(*args).to(dtype), dtype)
        if name in REDUCTIONS:
            x, dtype = self._scalar(*args)
            return _Code(f"across_lanes<{dtype}, {REDUCTIONS[name]}<{dtype}>>({x})", dtype)
        if name in ("maximum", "minimum"):
            dtype, texts = self._operands(node, args)
            return _Code(f"{name}<{dtype}>({', '.join(texts)})", dtype)
        codes = list(map(self._scalar, args))
        if isinstance(meaning, np.ufunc):  # C's function of that name.
            dtype = "float32" if all(x.dtype == "float32" for x in codes) else "float64"
            function = _Code(name + "f" * (dtype == "float32"), dtype)
            return _Code(f"{function.text}({', '.join(x.to(dtype) for x in codes)})", dtype)
        if inspect.isfunction(meaning):
            source = textwrap.dedent(inspect.getsource(meaning))
            function = self._translation.function(source, tuple(x.dtype for x in codes), {}, False)
            return _Code(f"{function.text}({', '.join(x.text for x in codes)})", function.dtype)
        raise _refusal(node)

    def _operands(
        self, node: ast.expr, operands: list[ast.expr], at_least: str = "bool"
    ) -> tuple[str, list[str]]:
        """Their common type, and each of them converted to it."""
        codes = list(map(self._scalar, operands))
        dtype = reduce(lambda a, b: _common(node, a, b), (code.dtype for code in codes))
        dtype = max(dtype, at_least, key=_WIDENING.index)
        return dtype, [code.to(dtype) for code in codes]

    def _scalar(self, node: ast.expr) -> _Code:
        code = self._expression(node)
        if code.dtype not in _WIDENING:
            raise _refusal(node, "is an array where a number is needed")
        return code

    def _index(self, node: ast.expr) -> str:
        code = self._scalar(node)
        if code.dtype in _FLOATS:
            raise _refusal(node, "is a float where an integer is needed")
        return code.to("int64")


def _common(node: ast.AST, a: str, b: str) -> str:
    if not {a, b} <= {*_WIDENING} or ("uint64" in (a, b) and {a, b} & {"int32", "int64"}):
        raise _refusal(
            node, f"mixes {a} with {b}"
        )  # For signed with unsigned, numba would use floats.
    return max(a, b, key=_WIDENING.index)


def _literal(value: float) -> _Code:
    if isinstance(value, bool):
        return _Code(str(value).lower(), "bool")
    if isinstance(value, int):
        return _Code(f"{value}LL", "int64") if value < 1 << 63 else _Code(f"{value}ULL", "uint64")
    text = repr(value) if math.isfinite(value) else "__longlong_as_double(0x7FFLL << 52)"
    return _Code(text, "float64")


def _block(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *(f"    {line}" for line in lines), "}"]


def _refusal(node: ast.AST, problem: str = "is not in the kernel dialect") -> DialectError:
    return DialectError(f"`{ast.unparse(node).splitlines()[0]}` {problem}")
