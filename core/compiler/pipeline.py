"""The passes, in order. Each is a function from graph to graph."""

from collections.abc import Callable
from functools import partial

from headrace.core.backends.base import OwnPasses
from headrace.core.compiler.exchange import gather_pulls, order_rows, pull_parameters, push_early
from headrace.core.compiler.expand import differentiate, expand
from headrace.core.compiler.fusion import fuse
from headrace.core.compiler.prune import prune
from headrace.core.compiler.scans import hoist, merge_matmuls, sink_sums
from headrace.core.compiler.simplify import simplify, simplify_backward
from headrace.core.compiler.tables import read_tables
from headrace.core.graph.nodes import Graph

Pass = Callable[[Graph], Graph]

# The forward pass is optimised before it is differentiated, so the backward pass gains as well.
OPTIMISED: list[Pass] = [
    simplify,
    merge_matmuls,
    hoist,
    differentiate,
    pull_parameters,
    read_tables,
    simplify_backward,
    sink_sums,
    order_rows,
    gather_pulls,
    push_early,
]
PLAIN: list[Pass] = [differentiate, pull_parameters, read_tables, gather_pulls]


def run_passes(graph: Graph, optimise: bool = True, own: OwnPasses | None = None) -> Graph:
    """Without `optimise`, every primitive is its own kernel: the reference for the other passes."""
    graph = prune(graph)
    for step in OPTIMISED if optimise else PLAIN:
        if (changed := step(graph)) is not graph:
            graph = verified(prune(changed), step.__name__)
    # From here on tensors are written in place, so nothing may be pruned or reordered freely.
    own = own or OwnPasses()
    last: list[Pass] = [*own.before, expand, partial(fuse, merge=optimise), *own.after]
    for step in last:
        graph = step(graph)
    return verified(graph, "fuse")


def verified(graph: Graph, after: str) -> Graph:
    """A value that is read but never defined would reach a kernel as the wrong memory."""
    if undefined := graph.captured():
        raise AssertionError(f"after {after}, the graph reads undefined values: {undefined}")
    return graph
