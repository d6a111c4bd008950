"""Which ops keep a distributed job from equalling one process on the joined batch."""

from pathlib import Path

from headrace.core.compiler.lowering import Lowering
from headrace.core.errors import Site
from headrace.core.graph.nodes import Graph, building
from headrace.core.graph.rewrite import ancestors
from headrace.core.ir.variable import Variable
from headrace.core.ops.registry import read_tensor
from headrace.core.primitives.shares import AsSize, OnShare


def ops_on_shares(loss: Variable) -> list[Site]:
    """The ops behind `loss` that act on each trainer's share of the batch, in their order.

    Those are dropout, batch norm, and whatever couples samples other than by a sum or a mean.
    """
    with building() as nodes:
        lowering = Lowering(loss.block.program)
        lowering.run(loss.block.program.global_block())
        value = read_tensor(lowering, loss)
    behind = Graph([], ancestors([x for x in nodes if not isinstance(x, AsSize)], [value]), [])
    sites = (node.site for node in behind.walk() if isinstance(node, OnShare) and node.site)
    return list(dict.fromkeys(sites))


def share_notice(loss: Variable) -> list[str]:
    """What a job of several trainers says at its start: one line, or none."""
    places = (f"{s.op} ({Path(s.origin.file).name}:{s.origin.line})" for s in ops_on_shares(loss))
    if not (listed := ", ".join(dict.fromkeys(places))):
        return []
    return [f"results depend on the number of trainers, as each runs on its own share: {listed}"]
