"""Memory for a compiled function's tensors, kept from one run to the next."""

from collections import defaultdict
from collections.abc import Hashable

from headrace.core.backends.base import Backend
from headrace.core.graph.nodes import Graph, Node
from headrace.core.graph.values import Value
from headrace.core.kernels.dialect import Array
from headrace.core.primitives.basic import Host, storage
from headrace.core.primitives.loop import Loop


class Buffer:
    """Grows to a high-water mark, and hands out a prefix."""

    __slots__ = ("_backend", "_dtype", "_memory", "_prefix")

    def __init__(self, backend: Backend, dtype: str) -> None:
        self._backend, self._dtype = backend, dtype
        self._memory = self._prefix = backend.empty(0, dtype)

    def take(self, count: int) -> Array:
        if count != len(self._prefix):
            if count > len(self._memory):
                spare = count // 4 if len(self._memory) else 0  # It has varied, so it may again.
                self._memory = self._backend.empty(count + spare, self._dtype)
            self._prefix = self._memory[:count]
        return self._prefix


class BufferPlan:
    """Lets a tensor take over the buffer of one with the same type that has been read for good."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._backend = backend
        self._owned: dict[Value, Buffer] = {}
        self._free: defaultdict[Hashable, list[Buffer]] = defaultdict(list)
        self._last_reader = {storage(x): node for node in graph.nodes for x in node.reads()}
        kept = [x for node in graph.nodes if _may_keep_inputs(node) for x in node.reads()]
        self._pinned = set(map(storage, (*kept, *graph.results)))

    def acquire(self, value: Value) -> Buffer:
        free = self._free[value.dtype, value.dims]
        self._owned[value] = free.pop() if free else Buffer(self._backend, value.dtype)
        return self._owned[value]

    def finish(self, node: Node) -> None:
        for value in dict.fromkeys(map(storage, node.reads())):
            done = self._last_reader[value] is node and value not in self._pinned
            if done and (buffer := self._owned.pop(value, None)):
                self._free[value.dtype, value.dims].append(buffer)


def _may_keep_inputs(node: Node) -> bool:
    if isinstance(node, Loop) and node.scan:
        return any(isinstance(inner, Host | Loop) for inner in node.graph.nodes)
    return isinstance(node, Host | Loop)
