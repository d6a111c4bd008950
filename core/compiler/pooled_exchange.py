"""A pass that lets a pooled lookup travel as its sums, which are often far fewer than its rows.

The link decides at each step whether that pays. If it does not, the host does the pooling, so the
pass is for back ends that run there.
"""

from collections import Counter

from headrace.core.graph.nodes import Graph, Node, building, record
from headrace.core.graph.values import Value
from headrace.core.primitives.basic import storage
from headrace.core.primitives.remote import POOLED, Pull, Push, fetch
from headrace.core.primitives.rows import SegmentSum


def pool_on_servers(graph: Graph) -> Graph:
    if not graph.has(Pull):
        return graph
    readers = Counter([*graph.results, *(x for node in graph.nodes for x in set(node.reads()))])
    sums = [node for node in graph.nodes if isinstance(node, SegmentSum) and len(node.inputs) == 3]
    sole = {node.inputs[0]: node for node in sums if readers[node.inputs[0]] == 1}
    makers = {node.output: node for node in sums}
    later = {value for node in graph.nodes for value in node.outputs}
    moved: set[Node] = set()
    with building() as nodes:
        for node in graph.nodes:
            if isinstance(node, Pull):
                ready = {
                    x: sole[x]
                    for x in node.outputs
                    if x in sole and later.isdisjoint({*sole[x].reads()} - {x})
                }
                moved.update(_pull_sums(node, ready))
            elif node not in moved:
                if isinstance(node, Push) and len(node.inputs) == 3:
                    maker = makers.get(storage(node.inputs[1]))
                    if maker and maker not in moved and maker.output.dims == node.inputs[1].dims:
                        node.inputs = [*node.inputs, *maker.inputs]
                record(node)
            later.difference_update(node.outputs)
    return Graph(graph.args, nodes, graph.results)


def _pull_sums(node: Pull, sums: dict[Value, SegmentSum]) -> list[Node]:
    """Record the pull with sums in place of their rows. Returns the nodes that it replaces."""
    link, *rest = node.inputs
    inputs, outputs, wanted, indices = [link], [], [], iter(rest)
    replaced: list[Node] = []
    for (name, count), rows in zip(node.wanted, node.outputs, strict=True):
        inputs += [next(indices) for _ in range(count)]
        if count and (pooling := sums.get(rows)):
            inputs += pooling.inputs[1:]
            count, rows = POOLED, pooling.output
            replaced.append(pooling)
        wanted.append((name, count))
        outputs.append(rows)
    record(Pull(inputs, outputs, fetch, (tuple(wanted),), site=node.site))
    return replaced
