"""The pass that decides what the host keeps, and makes every transfer a node.

Host calls (checking ids, ranking sequences, testing a loop's condition) must not wait for the
GPU. So the small work that leads up to them is done on the host too, as long as it starts from
what the host has: gathering ids, say, or counting steps. All else runs on the GPU.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from headrace.core.backends import CPUPlace, backend_for
from headrace.core.backends.base import HostArray
from headrace.core.backends.cuda.transfers import Outbox, Transfers
from headrace.core.compiler.codegen import Function, generate
from headrace.core.compiler.expand import expand
from headrace.core.compiler.fusion import fuse
from headrace.core.graph.nodes import Graph, Node, building, emit, emitted, on_behalf_of, record
from headrace.core.graph.values import Kind, Value, like, opaque
from headrace.core.kernels.dialect import Array
from headrace.core.primitives import arrays
from headrace.core.primitives.arrays import ArrayNode, Pack
from headrace.core.primitives.basic import Host, View
from headrace.core.primitives.elementwise import Map
from headrace.core.primitives.layout import Concat, Split
from headrace.core.primitives.loop import Loop, Packed
from headrace.core.primitives.remote import Link, Push
from headrace.core.primitives.rows import Gather


def place(graph: Graph, states: Collection[Value], transfers: Transfers) -> Graph:
    placer = _Placer(_kept_on_host(graph, states), transfers)
    placer.sides = {x: _Side.DEVICE if x in states else _Side.HOST for x in graph.args}
    return placer.graph(graph)


def _kept_on_host(graph: Graph, states: Collection[Value]) -> set[Value]:
    """The values that a host call needs, and that the host can compute with no help."""
    sources: dict[Value, list[Value]] = {x: [] for x in graph.args if x not in states}
    for node in graph.walk():
        for value, inputs in _portable(node):
            sources[value] = [x for x in inputs if x.constant is None and _is_data(x)]

    readers = defaultdict(list)
    for value, inputs in sources.items():
        for x in inputs:
            readers[x].append(value)
    tainted = _reached([x for x in readers if x not in sources], readers.__getitem__)

    calls = (node for node in graph.walk() if _is_host_call(node) and not isinstance(node, Push))
    needed = (x for node in calls for x in node.inputs if x.kind is Kind.TENSOR)
    return _reached([x for x in needed if x in sources and x not in tainted], sources.__getitem__)


def _portable(node: Node) -> Iterator[tuple[Value, list[Value]]]:
    """The values of a node that the host could have, each with what it would need for that."""
    if isinstance(node, Loop):
        loop = node.parts()
        yield from ((packed.part, [packed.whole]) for packed in loop.slices)
        for carry in loop.carries:
            if not (node.scan and carry.arg.kind is Kind.TENSOR):
                yield from ((x, [carry.initial, carry.result]) for x in (carry.arg, carry.final))
    elif _is_host_call(node):
        yield from ((y, []) for y in node.outputs)
    elif isinstance(node, ArrayNode):
        if not isinstance(node, Pack):
            yield from ((y, node.inputs) for y in node.outputs if not y.is_float)
    elif isinstance(node, View | Map | Gather | Concat | Split):
        small = (not x.is_float or set(x.shape) <= {1} for x in (*node.inputs, *node.outputs))
        if all(small):
            yield from ((y, node.inputs) for y in node.outputs)


def _is_host_call(node: Node) -> bool:
    return isinstance(node, Host) and not isinstance(node, ArrayNode)


def _is_data(value: Value) -> bool:
    return value.kind in (Kind.TENSOR, Kind.OBJECT)


def _reached(start: list[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found = set(start)
    while start:
        fresh = set(neighbours(start.pop())) - found
        found |= fresh
        start += fresh
    return found


class _Side(enum.Enum):
    HOST = enum.auto()
    DEVICE = enum.auto()


class _Placer:
    """Keeps every value as it is, and changes what nodes read."""

    def __init__(self, kept_on_host: set[Value], transfers: Transfers) -> None:
        self.sides: dict[Value, _Side] = {}  # A value that is not here may be on either side.
        self._kept_on_host, self._transfers = kept_on_host, transfers
        self._uploads: dict[Value, Value] = {}
        # An upload directly follows its value, so it is outside every loop that it can be.
        self._after: dict[Value, list[Node]] = {}
        self._outbox: tuple[Value, Value] | None = None  # With its link.

    def graph(self, graph: Graph, on_device: Collection[int] = ()) -> Graph:
        """`on_device` gives the places of those results that must be there."""
        parts: list[list[Node]] = [[]]
        self._after.update(dict.fromkeys(graph.args, parts[-1]))
        for node in graph.nodes:
            with building() as part, on_behalf_of(node.site):
                self._node(node)
            parts.append(part)
            self._after.update(dict.fromkeys(node.outputs, part))
        results = [self._device(x) if k in on_device else x for k, x in enumerate(graph.results)]
        return Graph(graph.args, [node for part in parts for node in part], results)

    def _node(self, node: Node) -> None:
        side: _Side | None = None
        if isinstance(node, Loop):
            node = self._loop(node)
        elif isinstance(node, View):
            side = self.sides.get(node.inputs[0])
        elif isinstance(node, ArrayNode):
            node = self._array_node(node)
        elif isinstance(node, Push):
            node = self._push(node)
        elif isinstance(node, Host) or not self._kept_on_host.isdisjoint(node.outputs):
            node, side = self._host_call(node), _Side.HOST
        else:
            node, side = replace(node, inputs=list(map(self._device, node.inputs))), _Side.DEVICE
        record(node)
        if side:
            self.sides.update(dict.fromkeys(node.outputs, side))

    def _loop(self, node: Loop) -> Loop:
        """A scan keeps its tensors in buffers on the GPU. Other carries stay where they are."""
        loop = node.parts()
        tensors = [k for k, c in enumerate(loop.carries) if node.scan and c.arg.kind is Kind.TENSOR]
        for k in tensors:
            carry = loop.carries[k]
            loop.carries[k] = carry._replace(initial=self._device(carry.initial))
            self.sides.update(dict.fromkeys((carry.arg, carry.final), _Side.DEVICE))
        for k, (whole, part) in enumerate(loop.slices):
            here = part in self._kept_on_host
            loop.slices[k] = Packed(self._host(whole) if here else self._device(whole), part)
            self.sides[part] = _Side.HOST if here else _Side.DEVICE
        self.sides.update({stack.whole: _Side.DEVICE for stack in loop.stacks})
        stacks = range(len(loop.carries), len(node.graph.results))
        return replace(loop.node(), body=self.graph(node.graph, {*tensors, *stacks}))

    def _array_node(self, node: ArrayNode) -> Node:
        """An array's floats are on the GPU. Its integers only go there to be packed."""
        inputs = [self._device(x) if x.is_float else x for x in node.inputs]
        if isinstance(node, Pack) and not node.output.is_float:
            options = (self._transfers.to_device,)
            inputs[0] = emit(Host(inputs[:1], [like(inputs[0])], arrays.with_each_term, options))
        return replace(node, inputs=inputs)

    def _push(self, node: Push) -> Node:
        link = node.inputs[0]
        if self._outbox is None:
            self._outbox = emit(Host([], [opaque()], Outbox, (self._transfers,))), link
        send = partial(node.function, *node.options)
        return Push([self._outbox[0], *node.inputs], [], _push_aside, (send,))

    def _host_call(self, node: Node) -> Node:
        if self._outbox and self._outbox[1] in node.inputs:  # The link hears all in program order.
            record(Push([self._outbox[0]], [], Outbox.flush))
        if isinstance(node, Host):
            return replace(node, inputs=list(map(self._host, node.inputs)))
        alone = Graph(node.reads(), [node], node.outputs)
        function = generate(fuse(expand(alone)), backend_for(CPUPlace()))
        return Host(list(map(self._host, alone.args)), node.outputs, _on_host, (function,))

    def _host(self, x: Value) -> Value:
        if x.kind is not Kind.TENSOR or self.sides.get(x) is _Side.HOST:
            return x
        return emit(Host([x], [like(x)], self._transfers.to_host))

    def _device(self, x: Value) -> Value:
        if x.kind not in (Kind.TENSOR, Kind.OFFSETS):
            return x
        if x.kind is Kind.TENSOR and self.sides.get(x) is _Side.DEVICE:
            return x
        if x not in self._uploads:
            with building():
                match x.producer:
                    case View(inputs=[Value(kind=Kind.TENSOR) as source]):
                        record(View([self._device(source)], [like(x)]))
                    case _:
                        record(Host([x], [like(x)], self._transfers.to_device))
                self._after[x] += emitted()
            self._uploads[x] = self._after[x][-1].output
        return self._uploads[x]


def _on_host(function: Function, *inputs: Any) -> Any:
    """Copies, since the function reuses its buffers and a loop may hold an earlier step's."""
    outputs = [array.copy() for array in function(*inputs)]
    return outputs if len(outputs) > 1 else outputs[0]


def _push_aside(
    send: Callable[..., None], outbox: Outbox, link: Link, gradient: Array, *rows: HostArray
) -> None:
    outbox.add(gradient, lambda arrived: send(link, arrived, *rows))
