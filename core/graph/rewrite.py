"""Copying graphs with changes, which is how every pass works."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from headrace.core.graph.nodes import Graph, Node, building, on_behalf_of, record
from headrace.core.graph.values import Kind, Value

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
        for value in sorted(values, key=lambda value: value.kind is not Kind.NUMBER):
            dims = tuple(self[dim] if isinstance(dim, Value) else dim for dim in value.dims)
            fixed = tuple(
                int(dim.constant) if isinstance(dim, Value) and dim.constant is not None else dim
                for dim in dims
            )
            self.known[value] = Value(value.kind, value.dtype, fixed)
        return [self[value] for value in values]

    def copy(self, node: Node) -> None:
        inputs = [self[value] for value in node.inputs]
        body = node.body and self.graph(node.body, self.define(node.body.args))
        twin = replace(node, inputs=inputs, outputs=self.define(node.outputs), body=body)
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


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Apply `rule` to a copy of every node, inner graphs first. The args stay as they are."""
    return Copier(rule=rule).graph(graph, graph.args)


def ancestors(nodes: Sequence[Node], values: Sequence[Value], effects: bool = False) -> list[Node]:
    """The nodes, in order, that are needed to compute `values` and, if asked, for effects."""
    needed = {*values, *(size for value in values for size in value.sizes())}
    kept = []
    for node in reversed(nodes):
        if (effects and node.effect) or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.reads())
    return kept[::-1]
