"""Passes that turn a trainer's use of remote parameters into few, well-timed messages."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from headrace.core.graph.nodes import Graph, Node, building, record
from headrace.core.graph.rewrite import Copier, ancestors, rewrite
from headrace.core.graph.values import Value, tensor
from headrace.core.primitives.remote import Pull, Push, Remote, by_server, fetch, pull
from headrace.core.primitives.rows import Gather, gather_distinct, is_distinct


def pull_parameters(graph: Graph) -> Graph:
    """A lookup pulls only its distinct rows. Pruning then drops the pull of the whole table."""
    tables: dict[Value, Remote] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        match node:
            case Remote(inputs=[link]):
                whole = pull(link, node.name, node.output)
                if node.is_table:
                    tables[whole] = node
                return [whole]
            case Gather(inputs=[source, _]) if table := tables.get(source):
                return [gather_distinct(node, partial(_pull_rows, table))]
        return None

    return rewrite(graph, rule, Remote)


def _pull_rows(table: Remote, index: Value) -> Value:
    rows = tensor(table.output.dtype, index.dims[0], table.output.dims[1])
    return pull(table.inputs[0], table.name, rows, index)


def order_rows(graph: Graph) -> Graph:
    """List a lookup's distinct rows server by server. Then each server's rows, and their gradient,
    are one stretch of memory, which travels without being shuffled."""
    pulls = [node for node in graph.nodes if isinstance(node, Pull) and len(node.inputs) > 1]
    ordered = {node.inputs[1].producer: node for node in pulls if is_distinct(node.inputs[1])}
    if not ordered:
        return graph
    copier = Copier()
    with building() as nodes:
        for node in graph.nodes:
            copier.copy(node)
            if first := ordered.get(node):
                link, [(name, _)], listed = first.inputs[0], first.wanted, node.outputs[1:]
                better = by_server(link, name, *(copier[value] for value in listed))
                copier.known.update(zip(listed, better, strict=True))
    return Graph(graph.args, nodes, [copier[value] for value in graph.results])


def gather_pulls(graph: Graph) -> Graph:
    """Make one round trip of all pulls whose rows do not depend on another pull."""
    pulled: set[Value] = set()
    pulls: list[Pull] = []
    for node in graph.nodes:
        waits = not pulled.isdisjoint(node.reads())
        if isinstance(node, Pull) and not waits:
            pulls.append(node)
        if isinstance(node, Pull) or waits:
            pulled.update(node.outputs)
    if not pulls:
        return graph

    inputs = [pulls[0].inputs[0], *(index for node in pulls for index in node.inputs[1:])]
    wanted = tuple(item for node in pulls for item in node.wanted)
    with building() as joint:
        record(Pull(inputs, [node.output for node in pulls], fetch, (wanted,)))
    first = ancestors(graph.nodes, inputs)
    placed = {*first, *pulls}
    rest = [node for node in graph.nodes if node not in placed]
    return Graph(graph.args, [*first, *joint, *rest], graph.results)


def push_early(graph: Graph) -> Graph:
    """Send each gradient as soon as it exists, while the backward pass goes on."""
    if not graph.has(Push):
        return graph
    place = {node: k for k, node in enumerate(graph.nodes)}
    after: defaultdict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        producers = [place[x.producer] for x in node.reads() if x.producer in place]
        after[max(producers) if isinstance(node, Push) else place[node]].append(node)
    return Graph(graph.args, [node for k in sorted(after) for node in after[k]], graph.results)
