"""Letting the sequences of a scan run through all of their steps apart, if none needs another.

On a GPU a step of a small cell takes less time than its launches, so the whole scan is one kernel
with a block for each sequence. On the CPU it is too little work to share, so each thread takes
some of the sequences.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.core.backends.host import host_kernel
from headrace.core.graph.nodes import Graph, Node, building, record
from headrace.core.graph.rewrite import rewrite
from headrace.core.graph.values import Kind, Value, as_value, tensor
from headrace.core.kernels.dialect import Array, kernel, real
from headrace.core.primitives.basic import Host, Launch, Require, host, ids, launch
from headrace.core.primitives.indices import Index
from headrace.core.primitives.layout import transpose as transposed
from headrace.core.primitives.loop import Loop, LoopParts
from headrace.core.primitives.matmul import MatMul

# Every block reads every weight at every step, and about this many stay in its nearest cache.
_MOST_WEIGHTS = 1 << 16
_MOST_WEIGHTS_ON_CPU = 1 << 17  # So does every thread, from its second cache.


class BySequence(Node):
    """Opens the body of such a scan. Its input is the schedule's starts, for the kernel to read."""

    effect = True


class InParts(Node):
    """Opens the body of a scan whose input has the first sequence of each part, and their count."""

    effect = True


def scan_by_sequence(graph: Graph) -> Graph:
    def rule(node: Node) -> Sequence[Value] | None:
        if isinstance(node, Loop) and node.scan and _suits(loop := node.parts(), _MOST_WEIGHTS):
            return record(_by_sequence(loop).node())
        return None

    return rewrite(graph, rule, Loop)


def scan_in_parts(graph: Graph, parts: int) -> Graph:
    def rule(node: Node) -> Sequence[Value] | None:
        if not (isinstance(node, Loop) and node.scan):
            return None
        loop = node.parts()
        assert loop.schedule is not None
        apart, inner = _suits(loop, _MOST_WEIGHTS_ON_CPU), loop.defined()
        nodes = [_unflipped(x, inner) if isinstance(x, MatMul) else x for x in loop.nodes]
        if apart:
            cuts = host(_even_cuts, [loop.schedule.starts, parts], ids(parts + 1))
            nodes.insert(0, InParts([cuts], []))
        with building() as loop.nodes:
            for x in nodes:
                record(x)
        return record(loop.node())

    return rewrite(graph, rule, Loop)


def _unflipped(node: MatMul, inner: set[Value]) -> MatMul:
    """Transpose small weights once before the scan, and not in every step."""
    x, weights = node.inputs
    small = -1 not in weights.shape and math.prod(weights.shape) <= _MOST_WEIGHTS_ON_CPU
    if node.transpose_b and small and weights not in inner:
        return replace(node, inputs=[x, transposed(weights, 1, 0)], transpose_b=False)
    return node


def _even_cuts(starts: Index, parts: int) -> Index:
    cuts = np.empty(parts + 1, np.int64)
    _cut_evenly(starts, cuts)
    return cuts


@host_kernel
def _cut_evenly(starts: Array, cuts: Array) -> None:
    """Deal out the sequences, longest first, so that each part has about as many rows."""
    steps, parts, sequence, rows = len(starts) - 1, len(cuts) - 1, 0, 0
    length = steps
    for part in range(parts + 1):
        while length > 0 and (2 * rows + length) * parts <= 2 * starts[steps] * part:
            sequence, rows = sequence + 1, rows + length
            while length > 0 and starts[length] - starts[length - 1] <= sequence:
                length -= 1
        cuts[part] = sequence


def _suits(loop: LoopParts, most_weights: int) -> bool:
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
        and sum(math.prod(w.shape) for w in weights) <= most_weights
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
