"""Segment sums as a GPU needs them.

The CPU's kernel adds row after row into the output, and here every row would wait for the memory
three times over. The longest segment, such as the most frequent id's, sets the time of them all.
"""

from collections.abc import Sequence

from headrace.core.graph.nodes import Graph, Node
from headrace.core.graph.rewrite import rewrite
from headrace.core.graph.values import Dim, Value
from headrace.core.kernels.dialect import Array, kernel, maximum, real
from headrace.core.primitives.basic import launch
from headrace.core.primitives.rows import SegmentSum


def sum_segments_by_column(graph: Graph) -> Graph:
    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, SegmentSum):
            return None
        (x, bounds, *index), (segments, width) = node.inputs, node.output.dims
        arguments: list[Dim] = [x, x.dims[0], bounds, (index or [bounds])[0], len(index), width]
        return launch(sum_segment_columns, segments, arguments, node.output)

    return rewrite(graph, rule)


@kernel
def sum_segment_columns(
    i: int,
    lane: int,
    lanes: int,
    x: Array,
    height: int,
    bounds: Array,
    index: Array,
    indexed: int,
    width: int,
    out: Array,
) -> None:
    """No load depends on a test or on a store, so many can be on their way at once."""
    for j in range(lane, width, lanes):
        total = real(0)
        if indexed == 0:
            for k in range(bounds[i], bounds[i + 1]):
                total += x[k * width + j]
        elif height > 0:
            for k in range(bounds[i], bounds[i + 1]):
                value = x[maximum(index[k], 0) * width + j]
                total += value if index[k] >= 0 else real(0)
        out[i * width + j] = total
