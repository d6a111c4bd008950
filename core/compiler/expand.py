"""Passes that replace a node by the lower-level ones that do its work."""

from collections.abc import Sequence

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Graph, Node, building, emit, record
from headrace.core.graph.rewrite import Copier, ancestors, rewrite
from headrace.core.graph.values import Kind, Value, like
from headrace.core.primitives.basic import Allocate, Host
from headrace.core.primitives.elementwise import copy, detached
from headrace.core.primitives.gradient import Gradient
from headrace.core.primitives.loop import Carry, Loop, LoopParts
from headrace.core.primitives.pointwise import store


def differentiate(graph: Graph) -> Graph:
    for node in graph.nodes:
        if isinstance(node, Gradient) and node.site:
            behind_loss = ancestors(graph.nodes, node.inputs[:1])
            if any(isinstance(earlier, Gradient) for earlier in behind_loss):
                raise node.site.error(RuleError("a gradient of a gradient is not supported"))

    def rule(node: Node) -> Sequence[Value] | None:
        return node.differentiate() if isinstance(node, Gradient) else None

    return rewrite(graph, rule, Gradient)


def expand(graph: Graph) -> Graph:
    """Leave only pointwise nodes, launches, matmuls, host calls, views and loops."""

    def rule(node: Node) -> Sequence[Value] | None:
        return _in_place(node) if isinstance(node, Loop) and node.scan else node.expand()

    return rewrite(graph, rule)


def _in_place(node: Loop) -> list[Value]:
    """Make a scan store its outputs into tensors that exist before it starts.

    Its stacks become slices. A carry with the step's rows is left as an unchanged one, which
    code generation reads as "the first rows of this tensor"; other tensors are just captured.
    """
    old = node.parts()
    new = LoopParts(old.schedule, old.reverse, old.step, old.rows, old.count, slices=old.slices)
    tensors = [carry for carry in old.carries if carry.arg.kind is Kind.TENSOR]
    buffers = {}
    for value in [*(carry.final for carry in tensors), *(stack.whole for stack in old.stacks)]:
        buffers[value] = emit(Allocate([], [like(value)]))

    targets = {}
    for carry in tensors:
        buffer = targets[carry.arg] = buffers[carry.final]
        store(buffer, carry.initial)
        if carry.arg.dims[:1] == (old.rows,):
            targets[carry.arg] = carry.arg
            new.carry(buffer, carry.arg, carry.arg)

    with building() as new.nodes:
        # Arrays and nested loops may keep what they are given beyond this step.
        kept = any(isinstance(inner, Host | Loop) for inner in old.nodes)
        body = Copier({arg: copy(target) if kept else target for arg, target in targets.items()})
        for inner in old.nodes:
            body.copy(inner)
        updates = [
            (targets[c.arg], detached(body[c.result])) for c in tensors if c.result is not c.arg
        ]
        for whole, part in old.stacks:
            store(new.slice(buffers[whole]), body[part])
        for target, value in updates:
            store(target, value)
    new.carries += [
        Carry(carry.initial, carry.arg, body[carry.result], carry.final)
        for carry in old.carries
        if carry not in tensors
    ]
    record(new.node())
    return [buffers.get(value, value) for value in node.outputs]
