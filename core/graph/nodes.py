"""Nodes and graphs, and the builder that collects nodes as they are made."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from headrace.core.errors import RuleError, Site
from headrace.core.graph.values import Rows, Value

Cotangent: TypeAlias = Value | Rows
Contributions: TypeAlias = Iterable[tuple[Value, Cotangent]]


@dataclass(eq=False)
class Node:
    """One use of a primitive. A subclass holds all there is to know about that primitive."""

    inputs: list[Value]
    outputs: list[Value]
    site: Site | None = field(default=None, kw_only=True)
    body: Graph | None = field(default=None, kw_only=True)

    differentiable: ClassVar[bool] = True  # If not, its outputs are constants to `gradient`.
    effect: ClassVar[bool] = False  # Runs even if nothing reads its outputs.
    owns_outputs: ClassVar[bool] = True  # Its outputs share no memory with its inputs.

    @property
    def output(self) -> Value:
        return self.outputs[-1]

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        """Given each output's gradient, yield (operand, its share) pairs.

        Shares may still be broadcast, and those of operands outside `active` are dropped.
        """
        raise RuleError("it has no gradient")

    def expand(self) -> Sequence[Value] | None:
        """Emit the kernel launches that compute this node, unless the compiler knows it."""
        return None

    def is_row_wise(self, rows: Value) -> bool:
        """Whether each of the output's `rows` depends only on the same row of the inputs."""
        return False

    def reads(self) -> list[Value]:
        """Every value that must exist before this node runs: inputs, sizes and captures."""
        values = [*self.inputs, *self.body.captured()] if self.body else self.inputs
        return _undefined(values, self.outputs, [*values, *self.outputs])


@dataclass(eq=False)
class Graph:
    args: list[Value]
    nodes: list[Node]
    results: list[Value]

    def captured(self) -> list[Value]:
        """The values of enclosing graphs that this one reads, in order of first use."""
        used = [value for node in self.nodes for value in node.reads()] + self.results
        own = [*self.args, *[value for node in self.nodes for value in node.outputs]]
        return _undefined(used, own, [*self.args, *self.results])

    def has(self, kind: type[Node]) -> bool:
        return any(isinstance(node, kind) for node in self.walk())

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            if node.body:
                yield from node.body.walk()


def _undefined(used: list[Value], defined: list[Value], sized: list[Value]) -> list[Value]:
    """Those of `used`, and then of the sizes of `sized`, that are not constants nor `defined`."""
    found = {value: None for value in used if value.constant is None}
    for value in sized:
        for dim in value.dims:
            if isinstance(dim, Value) and dim.constant is None:
                found[dim] = None
    for value in defined:
        found.pop(value, None)
    return list(found)


_nodes: ContextVar[list[Node]] = ContextVar("nodes")
_site: ContextVar[Site | None] = ContextVar("site", default=None)


@contextmanager
def building() -> Iterator[list[Node]]:
    """Collect the nodes that are emitted inside the block."""
    token = _nodes.set([])
    try:
        yield _nodes.get()
    finally:
        _nodes.reset(token)


class on_behalf_of:  # Passes enter one for each node, and a generator would be slower.
    """Blame `site` for the nodes emitted, and the rules broken, inside the block."""

    def __init__(self, site: Site | None) -> None:
        self._site = site

    def __enter__(self) -> None:
        self._token = _site.set(self._site)

    def __exit__(self, kind: object, problem: BaseException | None, trace: object) -> None:
        _site.reset(self._token)
        if self._site and isinstance(problem, RuleError):
            raise self._site.error(problem) from None


def emitted() -> list[Node]:
    """The nodes of the graph being built, so far."""
    return _nodes.get()


def emit(node: Node) -> Value:
    """Add a node to the graph being built, and return its last output."""
    record(node)
    return node.outputs[-1]


def record(node: Node) -> list[Value]:
    node.site = node.site or _site.get()
    for value in node.outputs:
        value.producer = node
    _nodes.get().append(node)
    return node.outputs
