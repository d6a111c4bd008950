"""Moving work out of scans, where it is many small matmuls, to where it is one large one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from headrace.core.compiler.prune import prune
from headrace.core.compiler.simplify import simplify, simplify_backward
from headrace.core.graph.nodes import Graph, Node, building, on_behalf_of, record
from headrace.core.graph.rewrite import Copier, ancestors, rewrite
from headrace.core.graph.values import Dim, Kind, Value
from headrace.core.primitives.basic import Host, View, view
from headrace.core.primitives.elementwise import Map
from headrace.core.primitives.layout import Concat, Split, concat, split
from headrace.core.primitives.loop import Carry, Loop, LoopParts, Packed
from headrace.core.primitives.matmul import MatMul, matmul
from headrace.core.primitives.reduce import Sum, sum_over
from headrace.core.primitives.rows import Gather, gather


def merge_matmuls(graph: Graph) -> Graph:
    """Multiply a step's value by all of its weights at once, as for the gates of a cell."""
    return _each_scan(graph, _merge_matmuls)


def hoist(graph: Graph) -> Graph:
    """Compute before a scan what is the same in each step, or depends only on its inputs."""
    if not graph.has(Loop):
        return graph
    graph = _each_scan(_pack_before_projecting(graph), _split_before_adding)
    return simplify(prune(_each_scan(graph, _hoist)))


def sink_sums(graph: Graph) -> Graph:
    """Take the weights' gradients after a backward scan, over all of its rows at once."""

    def rule(node: Node) -> Sequence[Value] | None:
        return _Sinker(node).run() if isinstance(node, Loop) and node.scan else None

    return simplify_backward(prune(rewrite(graph, rule))) if graph.has(Loop) else graph


def _each_scan(graph: Graph, change: Callable[[LoopParts], None]) -> Graph:
    def rule(node: Node) -> Sequence[Value] | None:
        if not (isinstance(node, Loop) and node.scan):
            return None
        loop = node.parts()
        change(loop)
        return record(loop.node())

    return rewrite(graph, rule, Loop)


def _merge_matmuls(loop: LoopParts) -> None:
    inner = loop.defined()
    sharing: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in loop.nodes:
        plain = isinstance(node, MatMul) and not (node.transpose_a or node.transpose_b)
        if plain and node.inputs[1] not in inner:
            sharing[node.inputs[0]].append(node)
    families = {node: family for family in sharing.values() if len(family) > 1 for node in family}

    nodes = loop.nodes
    with building() as loop.nodes:
        for node in nodes:
            if node not in families:
                record(node)
            elif node is families[node][0]:
                with on_behalf_of(node.site):
                    weights = concat([member.inputs[1] for member in families[node]], 1)
                    products = [member.output for member in families[node]]
                    record(Split([matmul(node.inputs[0], weights)], products))


def _pack_before_projecting(graph: Graph) -> Graph:
    """Move an `fc` that only feeds a scan into it, so that its narrow input is what gets packed.

    Hoisting then takes the product out again, as it does for a cell that holds its own `fc`.
    """
    readers = Counter([*graph.results, *(x for node in graph.nodes for x in set(node.reads()))])
    with building() as nodes:
        for node in graph.nodes:
            if isinstance(node, Loop) and node.scan:
                loop = node.parts()
                with on_behalf_of(node.site):
                    for packed in list(loop.slices):
                        _absorb(loop, packed, readers)
                    record(loop.node())
            else:
                record(node)
    return Graph(graph.args, nodes, graph.results)


def _absorb(loop: LoopParts, packed: Packed, readers: Counter[Value]) -> None:
    packing, rows = packed.whole.producer, packed.whole.dims[0]
    if not isinstance(packing, Gather) or packing.optional or not isinstance(rows, Value):
        return
    projected, order = packing.inputs
    nodes = _projection(projected, rows, readers) if readers[packed.whole] == 1 else []
    inputs = [node.inputs[0] for node in nodes if isinstance(node, MatMul)]
    if not nodes or sum(x.shape[1] for x in inputs) > projected.shape[1]:
        return
    inside = Copier({rows: loop.rows, **{x: loop.slice(gather(x, order)) for x in inputs}})
    with building() as first:
        for node in nodes:
            inside.copy(node)
        record(View([inside[projected]], [packed.part]))
    loop.slices.remove(packed)
    loop.nodes = [*first, *loop.nodes]


def _projection(x: Value, rows: Value, readers: Counter[Value]) -> list[Node]:
    """The products and sums that make `x`, if it is an `fc` whose parts nothing else reads."""
    if readers[x] > 1 or x.dims[:1] != (rows,) or len(x.dims) != 2:
        return []
    match node := x.producer:
        case MatMul(transpose_a=False, inputs=[_, weight]) if -1 not in weight.shape:
            return [node]
        case Map(function="add", inputs=terms):
            parts = [_projection(term, rows, readers) for term in terms if rows in term.dims]
            return [*(n for part in parts for n in part), node] if all(parts) else []
    return []


def _split_before_adding(loop: LoopParts) -> None:
    """Cut the terms of a sum into gates, not the sum, so that adding fuses with the gates' work."""
    inner = loop.defined()

    def pieces(x: Value, widths: list[Dim]) -> list[Value]:
        match x.producer if x in inner else None:
            case View(inputs=[same]) if type(x.producer) is View and same.dims == x.dims:
                return pieces(same, widths)
            case Map(function="add", inputs=[a, b]) if a.dims[-1:] == b.dims[-1:] == x.dims[-1:]:
                return [m + n for m, n in zip(pieces(a, widths), pieces(b, widths), strict=True)]
        return split(x, widths, len(x.dims) - 1)

    nodes = loop.nodes
    with building() as loop.nodes:
        for node in nodes:
            if not isinstance(node, Split):
                record(node)
                continue
            with on_behalf_of(node.site):
                found = pieces(node.inputs[0], [y.dims[1] for y in node.outputs])
                for piece, output in zip(found, node.outputs, strict=True):
                    record(View([piece], [output]))


def _hoist(loop: LoopParts) -> None:
    assert loop.schedule is not None
    varying, inside = set(loop.node().graph.args), []
    for node in loop.nodes:
        may_fail = isinstance(node, Host | Loop)  # And must not, if there is no step.
        if may_fail or not varying.isdisjoint(node.reads()):
            varying.update(node.outputs)
            inside.append(node)
        else:
            record(node)

    sliced, row_wise = {packed.part for packed in loop.slices}, []
    for node in inside:
        inputs = [x for x in node.inputs if x in varying]
        shaped = all(
            y.dims[:1] == (loop.rows,) and varying.isdisjoint(y.dims[1:]) for y in node.outputs
        )
        if inputs and sliced.issuperset(inputs) and shaped and node.is_row_wise(loop.rows):
            sliced.update(node.outputs)
            row_wise.append(node)

    # Elementwise work is better left inside, where it fuses and its rows are in cache.
    costly = [node.output for node in row_wise if isinstance(node, MatMul | Gather)]
    moved = ancestors(row_wise, costly)
    outside = Copier({loop.rows: loop.schedule.total, **{s.part: s.whole for s in loop.slices}})
    for node in moved:
        outside.copy(node)
        loop.slices += [Packed(outside[y], y) for y in node.outputs]
    loop.nodes = [node for node in inside if node not in moved]


class _Sinker:
    """Finds carries that only add up a sum over each step's rows, and sums once instead."""

    def __init__(self, node: Loop) -> None:
        self.node, self.loop = node, node.parts()
        self.inner = self.loop.defined()
        self.wholes = {p.part: p.whole for p in (*self.loop.stacks, *self.loop.slices)}

    def run(self) -> list[Value]:
        totals = {}
        with building() as after:
            for carry in self.loop.carries:
                if (term := self._term(carry)) and self._is_row_sum(term):
                    totals[carry.final] = carry.initial + self._over_all_rows(term)
        for node in [self.loop.node(), *after]:
            record(node)
        return [totals.get(value, value) for value in self.node.outputs]

    def _term(self, carry: Carry) -> Value | None:
        match carry.result.producer:
            case Map(function="add", inputs=[total, term]) if total is carry.arg:
                return (
                    term if self.loop.rows not in total.dims and term.dims == total.dims else None
                )
        return None

    def _is_row_sum(self, value: Value) -> bool:
        match value.producer if value in self.inner else None:
            case Map(function="add", inputs=terms):
                return all(x.dims == value.dims and self._is_row_sum(x) for x in terms)
            case View(inputs=[x]):
                return self._is_row_sum(x)
            case MatMul(transpose_a=True, transpose_b=False, inputs=xs) | Sum(start=0, inputs=xs):
                return all(self._has_step_rows(x) for x in xs)
        return False

    def _has_step_rows(self, x: Value) -> bool:
        shaped = x.dims[:1] == (self.loop.rows,) and self.inner.isdisjoint(x.dims[1:])
        return shaped and x.kind is Kind.TENSOR

    def _over_all_rows(self, value: Value) -> Value:
        match value.producer:
            case Map(inputs=[a, b]):
                return self._over_all_rows(a) + self._over_all_rows(b)
            case View(inputs=[x]):
                return view(self._over_all_rows(x), *value.dims)
            case MatMul(inputs=[a, b]):
                return matmul(self._whole(a), self._whole(b), transpose_a=True)
            case Sum(inputs=[x], stop=stop):
                # The gates' gradients are stacked side by side for the matmuls, so sum them so.
                for joined in self.loop.nodes:
                    if isinstance(joined, Concat) and x in joined.inputs and stop == 1:
                        widths = [piece.dims[1] for piece in joined.inputs]
                        sums = sum_over(self._whole(joined.output), [0])
                        return split(sums, widths, 1)[joined.inputs.index(x)]
                return sum_over(self._whole(x), range(stop))
        raise AssertionError(value.producer)

    def _whole(self, part: Value) -> Value:
        if part not in self.wholes:
            self.wholes[part] = self.loop.stack(part)
        return self.wholes[part]
