"""The pass that turns gathers from this process's hash tables into calls of the tables."""

from collections.abc import Sequence

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Graph, Node
from headrace.core.graph.rewrite import rewrite
from headrace.core.graph.values import Value
from headrace.core.primitives import tables
from headrace.core.primitives.rows import NEVER_WHOLE, Gather, gather_distinct


def read_tables(graph: Graph) -> Graph:
    """It also keeps everything else away from them."""
    trained = {x for node in graph.nodes if isinstance(node, tables.Apply) for x in node.inputs}

    def rule(node: Node) -> Sequence[Value] | None:
        if isinstance(node, tables.TableCall) or not any(x.is_hashed for x in node.inputs):
            return None
        if not isinstance(node, Gather):
            raise RuleError(NEVER_WHOLE)
        column = node.inputs[0]
        return [gather_distinct(node, lambda keys: tables.read(column, keys, column in trained))]

    hashed = any(x.is_hashed for node in graph.walk() for x in node.inputs)
    return rewrite(graph, rule) if hashed else graph
