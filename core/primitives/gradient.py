"""Reverse-mode differentiation. Only this driver adds up shares and undoes broadcasting."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, Cotangent, Node, emitted, on_behalf_of
from headrace.core.graph.values import Kind, Rows, Value
from headrace.core.primitives import rows
from headrace.core.primitives.arrays import add_arrays, empty_array
from headrace.core.primitives.basic import view
from headrace.core.primitives.elementwise import full
from headrace.core.primitives.reduce import sum_over


@dataclass(eq=False)
class Gradient(Node):
    """The gradient of its first input's sum with respect to the next `sources` inputs.

    Nothing flows through the inputs after those.

    It stands in for the backward pass until the forward pass has been optimised. A sparse
    gradient is three outputs: a count, that many distinct rows, and their data.
    """

    sources: int

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        raise RuleError("a gradient of a gradient is not supported")

    def differentiate(self) -> list[Value]:
        loss, *others = self.inputs
        sources = others[: self.sources]
        found = gradients(loss, sources, others[self.sources :])
        results: list[Value] = []
        for source in sources:
            share = found.get(source)
            if self.outputs[len(results)].kind is Kind.NUMBER:
                # A lookup that fed only an unused part of a loop has been pruned by now.
                share = share or rows.nothing_of(source)
                assert isinstance(share, Rows)
                share = rows.merged(share)
                results += [*share.index.sizes(), share.index, share.data]
            else:
                results.append(as_dense(share, source))
        return results


def gradients(
    loss: Value, sources: Collection[Value], blocked: Iterable[Value] = ()
) -> dict[Value, Cotangent]:
    """Differentiate the graph that is being built."""
    barriers = {value.producer for value in blocked}
    forward = [node for node in emitted() if node not in barriers]
    return pull_back(forward, [(loss, full(1, loss.dtype, *loss.dims))], sources)


def pull_back(
    nodes: Sequence[Node], seeds: Contributions, sources: Collection[Value]
) -> dict[Value, Cotangent]:
    """Emit the backward pass of `nodes`, and return the gradient of each source that has one."""
    active = _downstream(nodes, sources)
    shares: defaultdict[Value, list[Cotangent]] = defaultdict(list)

    def receive(contributions: Contributions) -> None:
        for value, share in contributions:
            if value in active:
                shares[value].append(_unbroadcast(share, value))

    receive(seeds)
    for node in reversed(nodes):
        if node.differentiable and any(y in shares for y in node.outputs) and _reads(node, active):
            with on_behalf_of(node.site):
                grads = [
                    as_dense(_total(shares[y]), y) if y in shares else None for y in node.outputs
                ]
                receive(node.gradient(grads, active))
    return {source: _total(shares[source]) for source in sources if source in shares}


def as_dense(share: Cotangent | None, of: Value) -> Value:
    if share is None:
        return empty_array(of.dtype) if of.kind is Kind.OBJECT else full(0, of.dtype, *of.dims)
    return rows.dense(share) if isinstance(share, Rows) else share


def plus(a: Value, b: Value) -> Value:
    return add_arrays(a, b) if a.kind is Kind.OBJECT else operator.add(a, b)


def _downstream(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    active = set(sources)
    for node in nodes:
        if node.differentiable and _reads(node, active):
            active.update(value for value in node.outputs if value.is_float)
    return active


def _reads(node: Node, values: set[Value]) -> bool:
    return not values.isdisjoint(node.reads())


def _total(shares: Sequence[Cotangent]) -> Cotangent:
    whole = [share for share in shares if isinstance(share, Value)]
    if partial := [share for share in shares if isinstance(share, Rows)]:
        if not whole:
            return rows.added(partial)
        whole.append(rows.dense(rows.added(partial)))
    return reduce(plus, whole)


def _unbroadcast(share: Cotangent, value: Value) -> Cotangent:
    if isinstance(share, Rows) or share.dims == value.dims:
        return share
    padded = (1,) * (len(share.dims) - len(value.dims)) + value.dims
    return view(sum_over(share, [k for k, dim in enumerate(padded) if dim == 1]), *value.dims)
