"""Deciding which pointwise nodes share a kernel."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from headrace.core.compiler.kernel_writer import emit_kernel
from headrace.core.graph.nodes import Graph, Node, building, on_behalf_of, record
from headrace.core.graph.values import Dim, Kind, Value
from headrace.core.primitives.basic import Allocate, Host, Require, storage
from headrace.core.primitives.loop import Loop
from headrace.core.primitives.pointwise import Pointwise, Store, StoreColumns, StoreRows
from headrace.core.primitives.rows import Gather

_LARGEST_GROUP = 96  # Keeps compile time in proportion to the model.
_LARGEST_SCALAR_GROUP = 24  # Joining those saves only a call.
_REACH = 8  # How many groups back a sibling is looked for.


@dataclass(eq=False)
class _Group:
    """Pointwise nodes over one domain, or any one other node. It runs where its last node was.

    Its sets are taken once, so they are for a group whose nodes are complete.
    """

    nodes: list[Node]

    @property
    def domain(self) -> tuple[Dim, ...] | None:
        return self.nodes[0].domain if isinstance(self.nodes[0], Pointwise) else None

    @cached_property
    def outputs(self) -> set[Value]:
        return {value for node in self.nodes for value in node.outputs}

    @cached_property
    def reads(self) -> set[Value]:
        return {value for node in self.nodes for value in node.reads()}

    @cached_property
    def memory(self) -> set[Value]:
        return set(map(storage, self.reads))

    @cached_property
    def writes(self) -> set[Value]:
        if self.nodes[0].body:  # A scan fills the tensors that were allocated for it.
            return {value for value in self.memory if isinstance(value.producer, Allocate)}
        return {storage(node.inputs[0]) for node in self.nodes if isinstance(node, Store)}


def fuse(graph: Graph, merge: bool = True) -> Graph:
    """Replace pointwise nodes by launches of generated kernels; without `merge`, one for each."""
    nodes = [replace(n, body=fuse(n.body, merge)) if n.body else n for n in graph.nodes]
    allocations = {node.output: node for node in nodes if isinstance(node, Allocate)}
    nodes = [node for node in nodes if not isinstance(node, Allocate)]
    groups = (
        _join_siblings(_join_chains(nodes, graph.results))
        if merge
        else [_Group([n]) for n in nodes]
    )

    readers = Counter(value for group in groups for value in group.reads - group.outputs)
    readers.update(graph.results)
    with building() as fused:
        for group in groups:
            for node in group.nodes:
                fused += [allocations.pop(value) for value in node.reads() if value in allocations]
            if members := [node for node in group.nodes if isinstance(node, Pointwise)]:
                with on_behalf_of(members[-1].site):
                    emit_kernel(
                        members, [y for node in members for y in node.outputs if readers[y]]
                    )
            else:
                record(group.nodes[0])
    return Graph(graph.args, fused, graph.results)


def _join_chains(nodes: Sequence[Node], results: Sequence[Value]) -> list[_Group]:
    """Move each node into the first group that reads it. Moving later can create no cycle."""
    groups: list[_Group] = []  # Last to first.
    rank: dict[_Group | None, int] = {None: -1}
    first_reader: dict[Value, _Group] = {}
    next_writer: dict[Value, _Group] = {}
    for node in reversed(nodes):
        group = None
        if isinstance(node, Pointwise) and not node.effect:
            group = first_reader.get(node.output)
            if group is None and node.output not in results:
                continue
            overwritten = any(rank[next_writer.get(storage(x))] > rank[group] for x in node.inputs)
            if group and not overwritten and _fit([node, *group.nodes]):
                group.nodes.insert(0, node)
            else:
                group = None
        if group is None:
            group = _Group([node])
            rank[group] = len(groups)
            groups.append(group)
            next_writer.update(dict.fromkeys(_Group([node]).writes, group))
        for value in node.reads():
            if rank[first_reader.get(value)] < rank[group]:
                first_reader[value] = group
    return groups[::-1]


def _join_siblings(groups: Iterable[_Group]) -> list[_Group]:
    """Move each group back into an earlier one that has some of its data in registers."""
    joined: list[_Group] = []
    for group in groups:
        before = joined[-_REACH:]
        if home := _sibling(group, before) if group.domain is not None else None:
            joined[before.index(home) - len(before)] = _Group([*home.nodes, *group.nodes])
        else:
            joined.append(group)
    return joined


def _sibling(group: _Group, before: Sequence[_Group]) -> _Group | None:
    reads, memory, writes = group.reads, group.memory, group.writes
    data = {x for x in reads if x.kind is Kind.TENSOR and x.dims == group.domain}
    changes_state = any(not isinstance(x.producer, Allocate) for x in writes)
    is_scalar = set(group.domain or ()) <= {1}
    room = (_LARGEST_SCALAR_GROUP if is_scalar else _LARGEST_GROUP) - len(group.nodes)
    for other in reversed(before):
        if changes_state and isinstance(other.nodes[0], Host | Require | Loop):
            break  # It may raise, and a run that fails must have changed nothing.
        shares = data & other.reads or data & other.outputs
        if shares and len(other.nodes) <= room and _fit([*other.nodes, *group.nodes]):
            return other
        if reads & other.outputs or memory & other.writes or writes & other.memory:
            break
    return None


def _fit(nodes: Sequence[Node]) -> bool:
    """Whether the nodes can be one kernel, in which no element depends on another."""
    members = [node for node in nodes if isinstance(node, Pointwise)]
    if not len(nodes) == len(members) <= _LARGEST_GROUP:
        return False
    if any(node.domain != members[0].domain for node in members):
        return False
    outputs = {value for node in members for value in node.outputs}
    for node in members:
        if any(x in outputs and x not in node.aligned() for x in node.inputs):
            return False
    stores = [node for node in members if isinstance(node, Store)]
    return all(_same_elements(store, node) for store in stores for node in members)


def _same_elements(store: Store, node: Pointwise) -> bool:
    """Whether `node` touches the store's target only at the elements that the store writes."""
    target = store.inputs[0]
    uses = [x for x in node.inputs[node is store :] if storage(x) is storage(target)]
    if not uses:
        return True
    if isinstance(store, StoreRows):
        return isinstance(node, Gather) and node.inputs == [target, store.inputs[2]]
    if isinstance(store, StoreColumns):
        return isinstance(node, StoreColumns) and uses == node.inputs[:1]
    return all(x is target and x in node.aligned() for x in uses)
