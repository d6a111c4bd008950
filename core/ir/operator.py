"""Operators: a type, named slots of variables, and typed attributes."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from headrace.core.errors import Origin, Site
from headrace.core.ir import attributes
from headrace.core.ir.attributes import AttrType
from headrace.core.ir.variable import Variable

if TYPE_CHECKING:
    from headrace.core.ir.program import Block


class Role(enum.Enum):
    FORWARD = 0
    BACKWARD = 1
    OPTIMIZE = 2  # The transpiler moves these to the servers.


@dataclass(eq=False, repr=False)
class Operator:
    block: Block
    type: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    role: Role = Role.FORWARD
    origin: Origin = field(default_factory=Origin.of_caller)
    _attrs: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def site(self) -> Site:
        names = self.input_arg_names
        return Site(self.type, (*names[:4], "...") if len(names) > 5 else tuple(names), self.origin)

    @property
    def input_names(self) -> list[str]:
        return list(self.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self.outputs)

    @property
    def input_arg_names(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def output_arg_names(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]

    @property
    def attr_names(self) -> list[str]:
        return list(self._attrs)

    def input(self, slot: str) -> list[str]:
        return list(self._look_up("input", self.inputs, slot))

    def output(self, slot: str) -> list[str]:
        return list(self._look_up("output", self.outputs, slot))

    def input_variables(self, slot: str) -> list[Variable]:
        return [self.block.var(name) for name in self.inputs.get(slot, ())]

    def output_variables(self, slot: str) -> list[Variable]:
        return [self.block.var(name) for name in self.outputs.get(slot, ())]

    def has_attr(self, name: str) -> bool:
        return name in self._attrs

    def attr(self, name: str) -> Any:
        value = self._look_up("attribute", self._attrs, name)
        return list(value) if isinstance(value, list) else value

    def all_attrs(self) -> dict[str, Any]:
        return {name: self.attr(name) for name in self._attrs}

    def attr_type(self, name: str) -> AttrType:
        value = self.attr(name)
        return (
            AttrType.BLOCK
            if isinstance(value, type(self.block))
            else attributes.type_of(name, value)
        )

    def set_attr(self, name: str, value: Any) -> None:
        if not isinstance(value, type(self.block)):
            value = attributes.plain(value)
            attributes.type_of(name, value)
        self._attrs[name] = value
        self.block.program.version += 1

    def _look_up(self, what: str, table: dict[str, Any], name: str) -> Any:
        if name not in table:
            raise KeyError(f"{self.type} has no {what} {name!r}, only {list(table)}")
        return table[name]

    def __repr__(self) -> str:
        arguments = [f"{slot}={_listed(names)}" for slot, names in self.inputs.items() if names]
        arguments += [f"{name}={self._shown(name)}" for name in self._attrs]
        results = ", ".join(self.output_arg_names)
        return f"{results}{' = ' if results else ''}{self.type}({', '.join(arguments)})"

    def _shown(self, name: str) -> str:
        value = self._attrs[name]
        match self.attr_type(name):
            case AttrType.BLOCK:
                return f"block {value.idx}"
            case AttrType.TENSOR:
                return f"<{value.dtype}{list(value.shape)}>"
        text = repr(value)
        return text if len(text) <= 120 else f"{text[:117]}..."


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"[{', '.join(names)}]"
