"""Local rewrites: idle views, repeated work, and chains of row lookups."""

from collections.abc import Sequence
from dataclasses import fields
from functools import cache

from headrace.core.graph.nodes import Graph, Node, emitted, record
from headrace.core.graph.rewrite import rewrite
from headrace.core.graph.values import Kind, Value
from headrace.core.primitives import indices
from headrace.core.primitives.basic import Host, Require, View, Watch, ids, storage
from headrace.core.primitives.elementwise import Map
from headrace.core.primitives.gradient import Gradient
from headrace.core.primitives.pointwise import Position
from headrace.core.primitives.rows import Gather, SegmentSum


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _Simplifier(gradients_taken=False))


def simplify_backward(graph: Graph) -> Graph:
    """Also the rewrites that would change a gradient, or that have none."""
    return rewrite(graph, _Simplifier(gradients_taken=True))


class _Simplifier:
    def __init__(self, gradients_taken: bool) -> None:
        self._gradients_taken = gradients_taken
        self._seen: dict[object, list[Value]] = {}
        self._home: dict[Node | None, list[Node]] = {}  # The graph that each node is in.

    def __call__(self, node: Node) -> Sequence[Value]:
        match node:
            case View(inputs=[x]) if type(node) in (View, Require) or self._gradients_taken:
                if x.dims == node.output.dims and x.kind is node.output.kind:
                    return [x]
                if type(node) is not Require and type(x.producer) is View:
                    return self(View(x.producer.inputs, node.outputs))
            case Gather(inputs=[x, index]) if inner := self._gathered(x):
                # A sparse gradient must list every row that was looked up, for lazy updates.
                if self._gradients_taken or not inner.sparse or index.dims[0] == x.dims[0]:
                    inputs = [inner.inputs[0], self._composed(inner, index)]
                    optional = inner.optional or node.optional
                    return self(Gather(inputs, node.outputs, optional, inner.sparse))
            case SegmentSum(inputs=[x, bounds, *outer]) if self._gradients_taken and (
                inner := self._gathered(x)
            ):
                index = self._composed(inner, *outer) if outer else inner.inputs[1]
                return self(SegmentSum([inner.inputs[0], bounds, index], node.outputs))
            case Map() if self._gradients_taken:
                node.inputs = [_as_number(x) if x.dtype == node.dtype else x for x in node.inputs]
                if same := _unchanged(node):
                    return [same]
        return self._once(node)

    def _gathered(self, x: Value) -> Gather | None:
        """A lookup outside this loop is left alone: its whole index would be redone each step.

        So is one by keys, among which there is none for "no row".
        """
        node, local = x.producer, self._home.get(x.producer) is emitted()
        return node if local and isinstance(node, Gather) and not node.inputs[0].is_hashed else None

    def _composed(self, inner: Gather, index: Value) -> Value:
        return self._once(Host([inner.inputs[1], index], [ids(*index.dims)], indices.composed))[0]

    def _once(self, node: Node) -> list[Value]:
        if node.effect or node.body or isinstance(node, Watch | Gradient) or _is_fill(node):
            return record(node)
        key = id(emitted()), _identity(node)
        if key not in self._seen:
            self._seen[key] = record(node)
            self._home[node] = emitted()
        return self._seen[key]


def _is_fill(node: Node) -> bool:
    """Sharing one would tie all of its readers into a kernel of their own, to save no work."""
    is_copy = isinstance(node, Map) and node.function == "copy"
    return isinstance(node, Position) or (is_copy and node.inputs[0].constant is not None)


def _unchanged(node: Map) -> Value | None:
    """The term that a sum is, if the other is 0, as it is where a loop's gradients start."""
    if node.function == "add":
        for zero, x in (node.inputs, node.inputs[::-1]):
            if zero.constant == 0 and x.kind is Kind.TENSOR and x.dims == node.output.dims:
                return x if (source := storage(x).producer) and source.owns_outputs else None
    return None


def _as_number(x: Value) -> Value:
    """A tensor that is one number throughout need not exist: kernels take numbers as they are."""
    match x.producer:
        case Map(function="copy", inputs=[Value(kind=Kind.NUMBER) as fill]):
            return fill
    return x


@cache
def _attributes(kind: type) -> list[str]:
    return [field.name for field in fields(kind)[len(fields(Node)) :]]


def _identity(node: Node) -> tuple[object, ...]:
    kind: type = type(node)
    attributes = [getattr(node, name) for name in _attributes(kind)]
    inputs = [x if x.constant is None else (repr(x.constant), x.dtype) for x in node.inputs]
    outputs = [(y.dtype, *[None if d in node.outputs else d for d in y.dims]) for y in node.outputs]
    return kind, *attributes, *inputs, *outputs
