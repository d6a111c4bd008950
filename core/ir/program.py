"""Programs and their blocks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from headrace.core.errors import Origin, RuleError, Site
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.ir import unique_name
from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.variable import Parameter, Variable, as_dtype, as_shape
from headrace.core.ops.inference import infer

Slots: TypeAlias = Mapping[str, Variable | str | Sequence[Variable | str] | None]
Initialise: TypeAlias = Callable[[Variable], object]


class Block:
    """A list of ops and the variables that they declare. It also sees those of its parents."""

    def __init__(self, program: Program, idx: int, parent_idx: int) -> None:
        self.program, self.idx, self.parent_idx = program, idx, parent_idx
        self.vars: dict[str, Variable] = {}
        self.ops: list[Operator] = []

    @property
    def parent(self) -> Block | None:
        return self.program.blocks[self.parent_idx] if self.parent_idx >= 0 else None

    def find_var(self, name: str) -> Variable | None:
        if name in self.vars or self.parent is None:
            return self.vars.get(name)
        return self.parent.find_var(name)

    def has_var(self, name: str) -> bool:
        return self.find_var(name) is not None

    def var(self, name: str) -> Variable:
        variable = self.find_var(name)
        if variable is None:
            raise KeyError(f"there is no variable {name!r} in block {self.idx} or its parents")
        return variable

    def unused_name(self, stem: str) -> str:
        """Automatic names start again in each process, and a program may come from another."""
        while self.has_var(name := unique_name.generate(stem)):
            pass
        return name

    def all_parameters(self) -> list[Parameter]:
        return [variable for variable in self.vars.values() if isinstance(variable, Parameter)]

    def create_var(
        self,
        name: str | None = None,
        shape: Iterable[int | None] | None = None,
        dtype: DTypeLike | None = None,
        **fields: Any,
    ) -> Variable:
        """Declare a variable, or return this block's one of that name if the two agree."""
        return self._declare(Variable, name, shape, dtype, fields)

    def create_parameter(
        self,
        name: str | None,
        shape: Iterable[int | None],
        dtype: DTypeLike = "float32",
        initializer: Initialise | None = None,
        **fields: Any,
    ) -> Parameter:
        """Declare a parameter in block 0, or share the one of that name."""
        parameter = self.create_state(name, shape, dtype, initializer, Parameter, **fields)
        assert isinstance(parameter, Parameter)
        return parameter

    def create_state(
        self,
        name: str | None,
        shape: Iterable[int | None],
        dtype: DTypeLike,
        initializer: Initialise | None,
        kind: type[Variable] = Variable,
        **fields: Any,
    ) -> Variable:
        """Declare a persistable variable in block 0, and its init op in the startup program."""
        from headrace.core.initializer import Xavier  # Initializers append ops to blocks.

        name = name or self.unused_name("state")
        with on_behalf_of(Site(kind.__name__.lower(), (name,), Origin.of_caller())):
            sizes = as_shape(shape)
            hashed = fields.get("rows_of") or (kind is Parameter and _has_no_height(shape))
            if not sizes or min(sizes[1:] or sizes if hashed else sizes) < 1:
                raise RuleError(f"its shape must be known and not empty, but is {list(sizes)}")
        fields["persistable"] = True
        root, startup = self.program.global_block(), self.program.startup.global_block()
        if name in root.vars:
            return root._declare(kind, name, sizes, dtype, fields)
        is_new = name not in startup.vars
        twin = startup._declare(kind, name, sizes, dtype, fields)
        if is_new:
            try:
                _initialise(twin, Xavier() if initializer is None else initializer)
            except Exception:
                del startup.vars[name]
                raise
        return root._declare(kind, name, sizes, dtype, fields)

    def _declare(
        self,
        kind: type[Variable],
        name: str | None,
        shape: Iterable[int | None] | None,
        dtype: DTypeLike | None,
        fields: dict[str, Any],
    ) -> Variable:
        name = name or self.unused_name("_generated_var")
        with on_behalf_of(Site(kind.__name__.lower(), (name,), Origin.of_caller())):
            given = {"shape": None if shape is None else as_shape(shape), **fields}
            given["dtype"] = None if dtype is None else as_dtype(dtype)
            given = {field: value for field, value in given.items() if value is not None}
            if name not in self.vars:
                self.vars[name] = kind(self, name, **given)
                self.program.version += 1
            existing = self.vars[name]
            if not isinstance(existing, kind):
                raise RuleError(f"the name is taken by {existing!r}")
            for field in ("shape", "dtype", "lod_level", "type", "persistable", "is_data"):
                if field in given and given[field] != getattr(existing, field):
                    raise RuleError(
                        f"it exists with {field} {getattr(existing, field)} (from "
                        f"{existing.origin.file}:{existing.origin.line}) and cannot also have "
                        f"{given[field]}; use another name, or call new_program() first"
                    )
        return existing

    def append_op(
        self,
        type: str,
        inputs: Slots | None = None,
        outputs: Slots | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Operator:
        """Add an op at the end, and give its outputs their shapes and dtypes."""
        # Not len(self.ops): an input such as `x == y` adds its own op when it is first used.
        return self.insert_op(sys.maxsize, type, inputs, outputs, attrs)

    def prepend_op(
        self,
        type: str,
        inputs: Slots | None = None,
        outputs: Slots | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Operator:
        return self.insert_op(0, type, inputs, outputs, attrs)

    def insert_op(
        self,
        index: int,
        type: str,
        inputs: Slots | None = None,
        outputs: Slots | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Operator:
        op = Operator(self, type, {}, {}, self.program.role)
        with on_behalf_of(op.site):
            op.inputs, op.outputs = self._names(type, inputs), self._names(type, outputs)
        with on_behalf_of(op.site):
            for name, value in (attrs or {}).items():
                if value is not None:
                    op.set_attr(name, value)
            infer(op)
        self.ops.insert(index, op)
        self.program.version += 1
        return op

    def _names(self, op_type: str, slots: Slots | None) -> dict[str, list[str]]:
        return {
            slot: [
                self._name(op_type, x) for x in (held if isinstance(held, list | tuple) else [held])
            ]
            for slot, held in (slots or {}).items()
            if held is not None
        }

    def _name(self, op_type: str, variable: object) -> str:
        if isinstance(variable, str):
            return self.var(variable).name
        if not isinstance(variable, Variable):
            raise TypeError(f"{op_type} takes Variables, not {type(variable).__name__}")
        if variable.block.program is not self.program:
            raise RuleError(f"{variable.name!r} belongs to another program")
        if self.find_var(variable.name) is not variable:
            raise RuleError(f"{variable.name!r} belongs to a loop's block and is not visible here")
        return variable.name

    def outer_names(self) -> tuple[list[str], list[str]]:
        """The variables of enclosing blocks that this one reads, and those that it writes."""
        reads = [name for op in self.ops for name in op.input_arg_names]
        writes = [name for op in self.ops for name in op.output_arg_names]
        return (
            [name for name in dict.fromkeys(reads) if name not in self.vars],
            [name for name in dict.fromkeys(writes) if name not in self.vars],
        )

    def __str__(self) -> str:
        parent = f" (in block {self.parent_idx})" if self.parent else ""
        lines = [f"{_keyword(v)} {v.name}: {v.describe()}" for v in self.vars.values()]
        lines += map(repr, self.ops)
        return "\n    ".join([f"block {self.idx}{parent}:", *lines])


def _initialise(variable: Variable, initializer: Initialise) -> None:
    count = len(variable.block.ops)
    if callable(initializer) and not isinstance(initializer, type):
        initializer(variable)
    if len(variable.block.ops) == count:
        raise TypeError(
            f"{initializer!r} gives {variable.name!r} no value; "
            "an initializer is an object such as initializer.Constant(0.5)"
        )


def _has_no_height(shape: Iterable[int | None]) -> bool:
    """[None, width] declares a hash table."""
    return isinstance(shape, list | tuple) and len(shape) == 2 and shape[0] is None


def _keyword(variable: Variable) -> str:
    if isinstance(variable, Parameter):
        return "param" if variable.trainable else "frozen param"
    return "data" if variable.is_data else "state" if variable.persistable else "var"


class Program:
    """A model: block 0 and the blocks nested in it."""

    def __init__(self) -> None:
        self.blocks = [Block(self, 0, -1)]
        self.random_seed = 0
        self.version = 0  # Counts changes, so that an executor knows when to compile again.
        self.role = Role.FORWARD  # Given to new ops.
        self._current = self.blocks[0]
        self._startup: Program | None = None

    @property
    def startup(self) -> Program:
        """The program that gets the init ops of this one's parameters and other state."""
        if self._startup is None:
            self._startup = Program()
        return self._startup

    @startup.setter
    def startup(self, program: Program) -> None:
        self._startup = program

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def block(self, idx: int) -> Block:
        return self.blocks[idx]

    def global_block(self) -> Block:
        return self.blocks[0]

    def current_block(self) -> Block:
        return self._current

    def create_block(self, parent: Block | None = None) -> Block:
        self.blocks.append(Block(self, len(self.blocks), (parent or self._current).idx))
        return self.blocks[-1]

    @contextmanager
    def building_in(self, block: Block, role: Role | None = None) -> Iterator[Block]:
        """Make layers add their ops to `block`, with `role`."""
        saved = self._current, self.role
        self._current, self.role = block, role or self.role
        try:
            yield block
        finally:
            self._current, self.role = saved

    def all_parameters(self) -> list[Parameter]:
        """In the order of creation."""
        return self.global_block().all_parameters()

    def next_random_stream(self) -> int:
        """A number that no random op has yet, so that a new one draws numbers of its own."""
        ops = (op for block in self.blocks for op in block.ops)
        return 1 + max((abs(op.attr("stream")) for op in ops if op.has_attr("stream")), default=0)

    def list_vars(self) -> Iterator[Variable]:
        return (variable for block in self.blocks for variable in block.vars.values())

    def clone(self, for_test: bool = False) -> Program:
        """A copy. `for_test` drops the backward and optimizer ops, and sets every `is_test`."""
        from headrace.core.ir import serde  # Protobuf is slow to import.

        twin = serde.from_proto(serde.to_proto(self))
        twin._startup = self._startup
        for block in twin.blocks if for_test else ():
            block.ops = [op for op in block.ops if op.role is Role.FORWARD]
            for op in block.ops:
                if op.has_attr("is_test"):
                    op.set_attr("is_test", True)
        return twin

    def serialize_to_string(self) -> bytes:
        from headrace.core.ir import serde

        return serde.to_proto(self).SerializeToString(deterministic=True)

    @staticmethod
    def parse_from_string(data: bytes) -> Program:
        from headrace.core.ir import serde

        return serde.parse(data)

    def to_string(self, throw_on_error: bool = True, with_details: bool = False) -> str:
        return str(self)

    def __str__(self) -> str:
        return "\n".join(map(str, self.blocks))
