"""Dropping what no result or effect needs, inside loops too."""

from collections.abc import Sequence

from headrace.core.graph.nodes import Graph, Node
from headrace.core.graph.values import Value
from headrace.core.primitives.loop import Loop


def prune(graph: Graph) -> Graph:
    return Graph(graph.args, _live(graph.nodes, graph.results)[0], graph.results)


def _live(nodes: Sequence[Node], results: Sequence[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes to keep, and every value that they or the results read."""
    needed = {*results, *(size for value in results for size in value.sizes())}
    kept = []
    for node in reversed(nodes):
        if node.effect or not needed.isdisjoint(node.outputs):
            kept.append(_trimmed(node, needed) if isinstance(node, Loop) else node)
            needed.update(kept[-1].reads())
    return kept[::-1], needed


def _trimmed(node: Loop, needed: set[Value]) -> Loop:
    loop = node.parts()
    loop.stacks = [stack for stack in loop.stacks if stack.whole in needed]
    condition = [] if loop.schedule else loop.carries[:1]
    carries = [carry for carry in loop.carries if carry.final in needed or carry in condition]
    while True:
        results = [*(carry.result for carry in carries), *(stack.part for stack in loop.stacks)]
        results += [size for carry in carries for size in carry.arg.sizes()]
        nodes, read = _live(loop.nodes, results)
        outside = {size for carry in carries for size in carry.final.sizes()}
        more = [c for c in loop.carries if c in carries or c.arg in read or c.final in outside]
        if len(more) == len(carries):
            break
        carries = more
    loop.nodes, loop.carries = nodes, more
    loop.slices = [packed for packed in loop.slices if packed.part in read]
    trimmed = loop.node()
    trimmed.site = node.site
    for value in trimmed.outputs:
        value.producer = trimmed
    return trimmed
