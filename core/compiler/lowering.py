"""From a program, whose variables may be written many times, to a single-assignment graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from headrace.core.errors import RuleError, Site
from headrace.core.graph.nodes import Graph, Node, building, emit, emitted, on_behalf_of, record
from headrace.core.graph.rewrite import ancestors
from headrace.core.graph.values import Kind, Rows, Value, as_value, number, opaque, tensor
from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.program import Block, Program
from headrace.core.ir.variable import Parameter, Variable
from headrace.core.ops.registry import Definition, definition, read_tensor
from headrace.core.ops.traced import RandomKey, Traced, extras, placeholder
from headrace.core.primitives import indices, rows
from headrace.core.primitives.basic import Watch, host, ids, require, stop_gradient, view
from headrace.core.primitives.elementwise import apply, detached, full, less, where
from headrace.core.primitives.gradient import Gradient
from headrace.core.primitives.pointwise import StoreRows, store
from headrace.core.primitives.tables import store_columns


@dataclass(frozen=True)
class Lowered:
    """A graph whose args are: seed, step, link, each feed's leaves, and each state.

    Its results begin with the fetches' leaves.
    """

    graph: Graph
    feeds: dict[Variable, list[Value]]
    states: dict[Variable, Value]
    uninitialised: set[Variable]  # States that it writes whole and never reads.
    fetches: list[tuple[Variable, int]]  # With how many of the results belong to each.


def lower(program: Program, fetches: Sequence[Variable]) -> Lowered:
    with building() as nodes:
        lowering = Lowering(program)
        lowering.run(program.global_block())
        results = [lowering.leaves(variable) for variable in fetches]
        uninitialised = lowering.store_states()
    args = [lowering.seed, lowering.step, lowering.link]
    args += [leaf for leaves in lowering.feeds.values() for leaf in leaves]
    fetched = [x for leaves in results for x in leaves]
    # A gradient may need little of the forward pass, but it relies on all of that pass's checks.
    live = set(ancestors(nodes, fetched, effects=True))
    losses = [lowering.losses[node] for node in nodes if node in lowering.losses and node in live]
    graph = Graph([*args, *lowering.states.values()], nodes, [*fetched, *losses])
    counts = [(variable, len(leaves)) for variable, leaves in zip(fetches, results, strict=True)]
    return Lowered(graph, lowering.feeds, lowering.states, uninitialised, counts)


class Lowering:
    """Runs each op's definition on graph values, and tracks what each variable holds now."""

    def __init__(self, program: Program) -> None:
        self.seed, self.step, self.link = number(), number(), opaque()
        moment = apply("mix", full(self.step, "int64"), 0)
        in_job = any(op.type == "recv" for op in program.global_block().ops)
        trainer = host(_rank, [self.link], number()) if in_job else as_value(0)
        self.key = RandomKey(self.seed, moment, trainer)
        self.feeds: dict[Variable, list[Value]] = {}
        self.states: dict[Variable, Value] = {}
        self.watched: set[Variable] = set()  # Variables that a gradient is taken at or stops at.
        self.commit_only_if: Value | None = None  # Otherwise the run leaves all state as it was.
        self.losses: dict[Node, Value] = {}  # The loss of each node that takes a gradient.
        self._initial: dict[Variable, Traced] = {}
        self._current: dict[Variable, Traced] = {}
        self._writers: dict[Variable, Site] = {}
        block = program.global_block()
        for op in block.ops:
            if op.type == "backward":
                self.watched.update(op.input_variables("X"), op.input_variables("Blocked"))

    def run(self, block: Block) -> None:
        for op in block.ops:
            with on_behalf_of(op.site):
                self._run(op)

    def _run(self, op: Operator) -> None:
        rule = definition(op.type)
        for variable, value in rule.trace(op, self):
            trained = isinstance(variable, Parameter) and variable in self.watched
            if trained and op.role is Role.FORWARD and isinstance(rule, Definition):
                value = _standing_for(value, self.initial(variable))
            self.write(variable, value)
            self._writers[variable] = op.site
        if op.type == "backward":
            taken = next(node for node in reversed(emitted()) if isinstance(node, Gradient))
            self.losses[taken] = read_tensor(self, *op.input_variables("Loss"))

    def has(self, variable: Variable) -> bool:
        return variable in self._current or variable.persistable or variable.is_data

    def read(self, variable: Variable) -> Traced:
        if variable not in self._current:
            return self.initial(variable)
        value = self._current[variable]
        if variable.persistable and isinstance(value, Rows):
            return _patched(self.states[variable], value)
        return value

    def initial(self, variable: Variable) -> Traced:
        """What the variable held when the run began."""
        if variable not in self._initial:
            if variable.persistable:
                self._initial[variable] = self._state(variable)
            elif variable.is_data:
                self._initial[variable], self.feeds[variable] = placeholder(variable)
            else:
                raise RuleError(f"{variable.name!r} is read before any op has written it")
        return self._initial[variable]

    def provide(self, variable: Variable, value: Value) -> None:
        """Say what the variable holds when the run begins, in place of the scope."""
        self._initial[variable] = value

    def write(self, variable: Variable, value: Traced) -> None:
        """For a persistable variable, `Rows` means that only those rows change."""
        if variable.persistable:
            if isinstance(value, Rows) and variable in self._current:
                before = self.read(variable)
                assert isinstance(before, Value)
                value = _patched(before, value)
        elif isinstance(value, Value) and value.is_float:
            if variable.stop_gradient:
                value = stop_gradient(value)
            if variable in self.watched:
                value = emit(
                    Watch([value], [Value(Kind.TENSOR, value.dtype, value.dims, lod=value.lod)])
                )
        self._current[variable] = value

    @contextmanager
    def in_loop(self, step: Value) -> Iterator[None]:
        """What the body writes is forgotten on the way out, and its random numbers are its own."""
        saved = self._current.copy(), self.key
        self.key = replace(self.key, moment=apply("mix", self.key.moment, step))
        yield
        self._current, self.key = saved

    def leaves(self, variable: Variable) -> list[Value]:
        """The graph values that a fetch is rebuilt from."""
        with on_behalf_of(Site("fetch", (variable.name,), variable.origin)):
            match self.read(variable):
                case Value(is_hashed=True):
                    raise RuleError(rows.NEVER_WHOLE)
                case Value() as x:
                    return [detached(x) if self._writes_state() else x, *extras(x)]
                case Rows() as sparse:
                    sparse = rows.merged(sparse)
                    return [sparse.data, sparse.index]
            raise RuleError(f"a {variable.type.name} cannot be fetched")

    def store_states(self) -> set[Variable]:
        """Change state last of all, so that a run that fails has changed nothing."""
        stores: list[tuple[Value, Value, Value | None]] = []
        tables: defaultdict[str, dict[Value, Value | Rows]] = defaultdict(dict)
        for variable, value in self._current.items():
            if variable.persistable:
                with on_behalf_of(self._writers[variable]):
                    if variable in self._initial and variable not in self.states:
                        raise RuleError(
                            f"{variable.name!r} lives on the servers; a trainer cannot write it"
                        )
                    target = self._state(variable)
                    if variable.is_hashed:
                        assert isinstance(value, Value | Rows)
                        tables[variable.rows_of or variable.name][target] = value
                        continue
                    if isinstance(value, Rows):
                        data, index = value.data, value.index
                    else:
                        assert isinstance(value, Value)
                        data, index = detached(require(value, *target.dims)), None
                    if self.commit_only_if:
                        old = rows.gather(target, index) if index else target
                        data = where(self.commit_only_if, data, old)
                    stores.append((target, data, index))
        for columns in tables.values():  # First, since only these can run out of memory.
            store_columns(columns, self.commit_only_if)
        for target, data, index in stores:
            if index:
                record(StoreRows([target, data, index], []))
            else:
                store(target, data)
        return {variable for variable in self.states if variable not in self._initial}

    def _writes_state(self) -> bool:
        return any(variable.persistable for variable in self._current)

    def _state(self, variable: Variable) -> Value:
        if variable not in self.states:
            unknown = -1 in (variable.shape or ()) and not variable.is_hashed
            if variable.shape is None or unknown or variable.lod_level:
                raise RuleError(
                    f"{variable.name!r} is persistable, so it needs a fixed shape and no LoD"
                )
            self.states[variable] = tensor(variable.dtype.name, *variable.shape)
        return self.states[variable]


def _rank(link: Any) -> int:
    return int(link.rank)


def _standing_for(new: Traced, old: Traced) -> Traced:
    """A parameter's new value, whose gradient goes unchanged to the old one, where it is taken."""
    if isinstance(new, Value) and isinstance(old, Value):
        return stop_gradient(new) + (old - stop_gradient(old))
    return new


def _patched(base: Value, patch: Rows) -> Value:
    places = host(indices.inverted, [patch.index, patch.height], ids(patch.height))
    return where(less(view(places, patch.height, 1), 0), base, rows.dense(patch))
