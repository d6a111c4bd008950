"""The table of ops, and the checks that every use of one passes."""

from __future__ import annotations

import difflib
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from headrace.core.errors import RuleError
from headrace.core.graph.values import Rows, Value
from headrace.core.ir.operator import Operator
from headrace.core.ir.variable import Variable
from headrace.core.ops.traced import RandomKey, RankTable, TensorArray, Traced
from headrace.core.primitives.rows import dense

if TYPE_CHECKING:
    from headrace.core.compiler.lowering import Lowering

Written = Iterable[tuple[Variable, Traced]]
F = TypeVar("F", bound=Callable[..., Any])
_NOUNS = {
    Value: "a tensor",
    Rows: "sparse rows",
    TensorArray: "an array",
    RankTable: "a rank table",
}


class Reader(Protocol):
    key: RandomKey

    def read(self, variable: Variable) -> Traced: ...


@dataclass(frozen=True)
class Definition:
    """An op that is a function: slots are its positional arguments, and attributes its keywords."""

    function: Callable[..., Any]
    inputs: Sequence[str]
    outputs: Sequence[str]

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function, eval_str=True).parameters)

    def trace(self, op: Operator, reader: Reader) -> Written:
        _check_names("input", op.inputs, self.inputs)
        _check_names("output", op.outputs, self.outputs)
        arguments = [
            _argument(op, slot, parameter, reader)
            for slot, parameter in zip(self.inputs, self._parameters.values(), strict=False)
        ]
        results = self.function(*arguments, **self._keywords(op, reader))
        written: list[tuple[Variable, Traced]] = []
        for slot, result in zip(
            self.outputs, results if len(self.outputs) > 1 else [results], strict=True
        ):
            if result is None:  # The op leaves this output as it was.
                continue
            variables, values = (
                op.output_variables(slot),
                result if isinstance(result, list) else [result],
            )
            if variables and len(variables) != len(values):
                raise RuleError(
                    f"output {slot} needs {len(values)} variables, not {len(variables)}"
                )
            written += zip(variables, values, strict=False)
        return written

    def _keywords(self, op: Operator, reader: Reader) -> dict[str, Any]:
        keywords = op.all_attrs()
        declared = {n: p for n, p in self._parameters.items() if p.kind is p.KEYWORD_ONLY}
        _check_names("attribute", keywords, [name for name in declared if name != "key"])
        for name, parameter in declared.items():
            if name == "key":
                keywords[name] = reader.key
            elif name not in keywords and parameter.default is parameter.empty:
                raise RuleError(f"attribute {name!r} is missing")
            elif name in keywords and not _is_a(keywords[name], parameter.annotation):
                expected = inspect.formatannotation(parameter.annotation)
                raise RuleError(f"attribute {name!r} must be {expected}, not {keywords[name]!r}")
        return keywords


@dataclass(frozen=True)
class Structure:
    """An op that runs blocks or talks to servers. Whoever appends one declares its outputs."""

    trace: Callable[[Operator, Lowering], Written]


OPS: dict[str, Definition | Structure] = {}
CUSTOM = "custom."  # Begins the type of each op that user code defines.


def op(slots: str, name: str | None = None) -> Callable[[F], F]:
    """Register a function as an op. `slots` names its inputs and outputs: "X Y -> Out"."""

    def register(function: F) -> F:
        inputs, outputs = (side.split() for side in slots.split("->"))
        OPS[name or function.__name__] = Definition(function, inputs, outputs)
        return function

    return register


def structure(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPS[name] = Structure(function)
        return function

    return register


def definition(op_type: str) -> Definition | Structure:
    if op_type not in OPS and op_type.startswith(CUSTOM):
        raise RuleError("this op is defined by user code; import the module that defines it first")
    if op_type not in OPS:
        close = difflib.get_close_matches(op_type.lower(), OPS, n=1)
        raise RuleError("there is no such op" + (f"; did you mean {close[0]}?" if close else ""))
    return OPS[op_type]


def read_tensor(reader: Reader, variable: Variable) -> Value:
    value: Value = _as(Value, reader.read(variable), variable)
    return value


def _argument(op: Operator, slot: str, parameter: inspect.Parameter, reader: Reader) -> Any:
    variables = op.input_variables(slot)
    if not variables:
        if parameter.default is parameter.empty:
            raise RuleError(f"input {slot} is missing")
        return parameter.default
    if typing.get_origin(parameter.annotation) is list:
        [kind] = typing.get_args(parameter.annotation)
        return [_as(kind, reader.read(variable), variable) for variable in variables]
    if len(variables) > 1:
        raise RuleError(f"input {slot} takes one variable, not {len(variables)}")
    return _as(parameter.annotation, reader.read(variables[0]), variables[0])


def _as(kind: Any, value: Traced, variable: Variable) -> Any:
    """An op that does not know sparse rows gets the whole matrix."""
    if isinstance(value, kind):
        return value
    if isinstance(value, Rows) and issubclass(Value, kind):
        return dense(value)
    wanted = " or ".join(noun for cls, noun in _NOUNS.items() if issubclass(cls, kind))
    raise RuleError(f"{variable.name!r} is {_NOUNS[type(value)]}, where {wanted} is needed")


def _is_a(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_is_a(value, option) for option in arguments)
    if origin is list:
        return isinstance(value, list) and all(_is_a(item, arguments[0]) for item in value)
    return isinstance(value, int | float if annotation is float else origin or annotation)


def _check_names(what: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise RuleError(f"it has no {what} {name!r}, only {list(known)}")
