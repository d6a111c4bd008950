"""Making the trainers' merged gradient equal that of one process on the joined batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Node, emitted
from headrace.core.graph.rewrite import Copier, ancestors
from headrace.core.graph.values import Value, as_value
from headrace.core.primitives.basic import storage
from headrace.core.primitives.elementwise import Map
from headrace.core.primitives.reduce import Sum
from headrace.core.primitives.remote import all_sum


@dataclass(frozen=True)
class JointLoss:
    loss: Value  # What this trainer differentiates.
    weight: Value  # Servers take the mean of the trainers' gradients under these weights,
    additive: bool = False  # or add them up.
    # For values that follow a reduction over this trainer's share, those of the joined batch.
    twins: Mapping[Value, Value] = field(default_factory=dict)


def joint_loss(link: Value, loss: Value, states: Sequence[Value] = ()) -> JointLoss:
    """`states` are what the model is about to store, which must not depend on the split either."""
    nodes = ancestors(emitted(), [loss, *states])
    for loop in nodes:
        for node in loop.body.walk() if loop.body else ():
            if _spans_batch(node):
                problem = (
                    "it reduces over the batch inside a loop, where each trainer would see only "
                    "its own share; output the values of each step and reduce them after the loop"
                )
                raise node.site.error(problem) if node.site else RuleError(problem)

    reductions = [node for node in nodes if _spans_batch(node)]
    match [] if any(map(_spans_batch, ancestors(nodes, states))) else reductions:
        case [Sum() as total] if _scales(loss, total.output):
            return JointLoss(loss, as_value(1), additive=True)
        case [Sum() as total, Map() as size] if _scales(loss, total.output, size.output):
            return JointLoss(loss, size.inputs[0])

    # Any other loss is computed whole on every trainer, from reductions that all add to.
    joint = Copier()
    for node in nodes:
        if not joint.known.keys().isdisjoint(node.reads()):
            joint.copy(node)
        if node in reductions:
            joint.known[node.output] = all_sum(link, joint[node.output])
    return JointLoss(joint[loss], as_value(1), twins=joint.known)


def _spans_batch(node: Node) -> bool:
    if isinstance(node, Sum):
        return node.over_batch
    return isinstance(node, Map) and node.function == "batch_size"


def _scales(loss: Value, total: Value, size: Value | None = None) -> bool:
    """Whether `loss` is a constant times `total`, divided by `size` if that is given."""
    loss = storage(loss)
    match loss.producer:
        case Map(function="mul" | "div", inputs=[x, factor]) if factor.constant is not None:
            return _scales(x, total, size)
        case Map(function="div", inputs=[x, Value(producer=Map(function="maximum") as floor)]) if (
            size
        ):
            return floor.inputs[0] is size and _scales(x, total)
    return loss is total and size is None
