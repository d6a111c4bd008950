"""Letting each sequence of a scan run through all of its steps by itself.

On a GPU a step of a small cell takes less time than its launches. If no sequence depends on
another, the whole scan can be one kernel instead, with a block for each sequence.
"""

import math
from collections.abc import Sequence

from headrace.core.graph.nodes import Graph, Node, building, record
from headrace.core.graph.rewrite import rewrite
from headrace.core.graph.values import Kind, Value, as_value, tensor
from headrace.core.kernels.dialect import Array, kernel, real
from headrace.core.primitives.basic import Host, Launch, Require, launch
from headrace.core.primitives.loop import Loop, LoopParts
from headrace.core.primitives.matmul import MatMul

# Every block reads every weight at every step, and about this many stay in its nearest cache.
_MOST_WEIGHTS = 1 << 16


class BySequence(Node):
    """Opens the body of such a scan. Its input is the schedule's starts, for the kernel to read."""

    effect = True


def scan_by_sequence(graph: Graph) -> Graph:
    def rule(node: Node) -> Sequence[Value] | None:
        if isinstance(node, Loop) and node.scan and _suits(loop := node.parts()):
            return record(_by_sequence(loop).node())
        return None

    return rewrite(graph, rule)


def _suits(loop: LoopParts) -> bool:
    inner = loop.defined()

    def has_rows(x: Value) -> bool:
        return x.kind is Kind.TENSOR and x.dims[:1] == (loop.rows,) and inner.isdisjoint(x.dims[1:])

    def independent(node: Node) -> bool:
        if isinstance(node, Host | Loop | Require):
            return False
        if loop.rows not in node.reads():
            return not isinstance(node, MatMul)
        varying = [x for x in node.inputs if x is loop.rows or loop.rows in x.dims]
        return node.is_row_wise(loop.rows) and all(map(has_rows, (*varying, *node.outputs)))

    weights = [node.inputs[1] for node in loop.nodes if isinstance(node, MatMul)]
    return (
        all(map(independent, loop.nodes))
        and all(has_rows(carry.arg) for carry in loop.carries)
        and not any(isinstance(node, MatMul) and node.transpose_a for node in loop.nodes)
        and all(w not in inner and -1 not in w.shape for w in weights)
        and sum(math.prod(w.shape) for w in weights) <= _MOST_WEIGHTS
    )


def _by_sequence(loop: LoopParts) -> LoopParts:
    assert loop.schedule is not None
    nodes = [_row_by_row(node) if isinstance(node, MatMul) else node for node in loop.nodes]
    with building() as loop.nodes:
        for node in [BySequence([loop.schedule.starts], []), *nodes]:
            record(node)
    return loop


def _row_by_row(node: MatMul) -> Launch:
    """Weights are transposed before the scan, so that neighbouring lanes read neighbours."""
    (x, weights), (rows, width) = node.inputs, node.output.dims
    if node.transpose_b:
        flipped = tensor(weights.dtype, node.depth, width)
        [weights] = launch(transpose, node.depth, [weights, node.depth, width], flipped)
    inputs = [as_value(rows), x, weights, as_value(node.depth), as_value(width)]
    return Launch(inputs, node.outputs, rows_times_matrix, site=node.site)


@kernel
def transpose(i: int, lane: int, lanes: int, x: Array, height: int, width: int, out: Array) -> None:
    for j in range(lane, width, lanes):
        out[i * width + j] = x[j * height + i]


@kernel
def rows_times_matrix(
    i: int, lane: int, lanes: int, x: Array, matrix: Array, depth: int, width: int, out: Array
) -> None:
    for j in range(lane, width, lanes):
        total = real(0)
        for k in range(depth):
            total += x[i * depth + k] * matrix[k * width + j]
        out[i * width + j] = total
