"""Copying graphs with changes, which is how every pass works."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from headrace.core.graph.nodes import Graph, Node, building, on_behalf_of, record
from headrace.core.graph.values import Dim, Kind, Value

# Given a node, emit something better and return the values that replace its outputs, or None.
Rule: TypeAlias = Callable[[Node], Sequence[Value] | None]


class Copier:
    """Copies nodes into the graph being built, reading `known[v]` wherever they read `v`."""

    def __init__(self, known: Mapping[Value, Value] | None = None, rule: Rule | None = None):
        self.known = dict(known or {})
        self._rule = rule

    def __getitem__(self, value: Value) -> Value:
        return self.known.get(value, value)

    def define(self, values: Sequence[Value]) -> list[Value]:
        """Give each value a new twin. Sizes go first, since the others' dims may name them."""
        known = self.known
        for value in sorted(values, key=lambda value: value.kind is not Kind.NUMBER):
            dims = [self._size(dim) if isinstance(dim, Value) else dim for dim in value.dims]
            known[value] = Value(value.kind, value.dtype, tuple(dims))
        return [known[value] for value in values]

    def _size(self, size: Value) -> Dim:
        size = self[size]
        return size if size.constant is None else int(size.constant)

    def copy(self, node: Node) -> None:
        twin = object.__new__(type(node))  # Several times faster than `dataclasses.replace`.
        vars(twin).update(vars(node))
        twin.inputs = [self.known.get(value, value) for value in node.inputs]
        twin.body = node.body and self.graph(node.body, self.define(node.body.args))
        twin.outputs = self.define(node.outputs)
        with on_behalf_of(node.site):
            better = self._rule(twin) if self._rule else None
            if better is None:
                record(twin)
            else:
                self.known.update(zip(node.outputs, better, strict=True))

    def graph(self, graph: Graph, args: list[Value]) -> Graph:
        with building() as nodes:
            for node in graph.nodes:
                self.copy(node)
        return Graph(args, nodes, [self[value] for value in graph.results])


def rewrite(graph: Graph, rule: Rule, needing: type[Node] = Node) -> Graph:
    """Apply `rule` to a copy of every node, inner graphs first. The args stay as they are.

    A graph with no node of the kind that the rule is `needing` is returned itself.
    """
    return Copier(rule=rule).graph(graph, graph.args) if graph.has(needing) else graph


def ancestors(nodes: Sequence[Node], values: Sequence[Value], effects: bool = False) -> list[Node]:
    """The nodes, in order, that are needed to compute `values` and, if asked, for effects."""
    needed = {*values, *(size for value in values for size in value.sizes())}
    kept = []
    for node in reversed(nodes):
        if (effects and node.effect) or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.reads())
    return kept[::-1]
