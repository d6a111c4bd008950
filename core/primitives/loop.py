"""The one loop that both `While` and `DynamicRNN` become, and its gradient, which is another."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from headrace.core.graph.nodes import (
    Contributions,
    Cotangent,
    Graph,
    Node,
    building,
    record,
)
from headrace.core.graph.rewrite import Copier, ancestors
from headrace.core.graph.values import (
    Kind,
    Rows,
    Value,
    as_value,
    like,
    number,
    offsets,
    opaque,
    tensor,
)
from headrace.core.primitives import arrays, indices
from headrace.core.primitives.basic import Host, View, calculate, ids
from headrace.core.primitives.gradient import as_dense, plus, pull_back


class Carry(NamedTuple):
    """A value that each step hands to the next."""

    initial: Value
    arg: Value
    result: Value
    final: Value


class Packed(NamedTuple):
    """A tensor whose rows are ordered by step, and one step's part of it."""

    whole: Value
    part: Value


class Schedule(NamedTuple):
    """The steps of a scan: step t has the rows from `starts[t]` up to `starts[t + 1]`."""

    starts: Value
    total: Value  # Rows of all steps together.
    batch: Value  # No step has more rows than this, or than the step before it.


@dataclass
class LoopParts:
    """A loop, taken apart.

    With a schedule it is a scan. A carry with the step's `rows` then holds `batch` rows, of which
    each step reads and replaces only the first ones. Without a schedule it runs for as long as
    its first carry, a number, is not 0.
    """

    schedule: Schedule | None
    reverse: bool = False
    step: Value = field(default_factory=number)
    rows: Value = field(default_factory=number)
    count: Value = field(default_factory=number)  # After the loop: how many steps it took.
    nodes: list[Node] = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)
    slices: list[Packed] = field(default_factory=list)  # What the steps read.
    stacks: list[Packed] = field(default_factory=list)  # What they write.

    def slice(self, whole: Value) -> Value:
        self.slices.append(Packed(whole, tensor(whole.dtype, self.rows, *whole.dims[1:])))
        return self.slices[-1].part

    def stack(self, part: Value) -> Value:
        assert self.schedule is not None
        self.stacks.append(Packed(tensor(part.dtype, self.schedule.total, *part.dims[1:]), part))
        return self.stacks[-1].whole

    def carry(self, initial: Value, arg: Value, result: Value) -> Value:
        self.carries.append(Carry(initial, arg, result, like(initial)))
        return self.carries[-1].final

    def defined(self) -> set[Value]:
        return {*self.node().graph.args, *(y for node in self.nodes for y in node.outputs)}

    def node(self) -> "Loop":
        initials, args, results, finals = ([c[k] for c in self.carries] for k in range(4))
        body = Graph(
            [self.step, self.rows, *args, *(packed.part for packed in self.slices)],
            self.nodes,
            [*results, *(packed.part for packed in self.stacks)],
        )
        inputs = [*(self.schedule or ()), *initials, *(packed.whole for packed in self.slices)]
        outputs = [self.count, *finals, *(packed.whole for packed in self.stacks)]
        scan = self.schedule is not None
        return Loop(inputs, outputs, scan, self.reverse, len(self.carries), body=body)


@dataclass(eq=False)
class Loop(Node):
    """`LoopParts` in the flat form that every node has."""

    scan: bool
    reverse: bool
    carried: int

    owns_outputs = False

    @property
    def graph(self) -> Graph:
        assert self.body is not None
        return self.body

    def parts(self) -> LoopParts:
        schedule = Schedule(*self.inputs[:3]) if self.scan else None
        inputs, n = self.inputs[len(schedule or ()) :], self.carried
        (step, rows, *args), results = self.graph.args, self.graph.results
        count, *outputs = self.outputs
        carries = list(map(Carry, inputs[:n], args, results, outputs))
        slices = list(map(Packed, inputs[n:], args[n:]))
        stacks = list(map(Packed, outputs[n:], results[n:]))
        nodes = list(self.graph.nodes)
        return LoopParts(schedule, self.reverse, step, rows, count, nodes, carries, slices, stacks)

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        forward = self.parts()
        captured = [value for value in self.graph.captured() if value in active]
        backward = _Backward(forward, dict(zip(self.outputs, grads, strict=True)))
        shares = list(backward.run(captured, active))
        # The forward loop is already in the graph, and must now save what the backward one reads.
        saving = forward.node()
        self.inputs, self.outputs = saving.inputs, saving.outputs
        self.body, self.carried = saving.body, saving.carried
        for value in self.outputs:
            value.producer = self
        return shares


class _Backward:
    """Builds the loop that visits the steps of `forward` from last to first."""

    def __init__(self, forward: LoopParts, grads: dict[Value, Value | None]) -> None:
        self.forward, self.grads = forward, grads
        self.loop = LoopParts(forward.schedule, not forward.reverse, rows=forward.rows)
        self.inner = forward.defined()

    def run(self, captured: list[Value], active: Collection[Value]) -> Contributions:
        forward, loop = self.forward, self.loop
        carries = [carry for carry in forward.carries if carry.arg.is_float]
        slices = [packed for packed in forward.slices if packed.whole in active]
        initials = [as_dense(self.grads[carry.final], carry.final) for carry in carries]
        running = as_value(calculate(0, "<", forward.count))

        with building() as loop.nodes:
            step = self._forward_step(running)
            args, seeds = [], []
            for carry in carries:
                arg, seed = self._incoming(carry.result)
                args.append(arg)
                seeds.append((carry.result, seed))
            seeds += [(s.part, loop.slice(g)) for s in forward.stacks if (g := self.grads[s.whole])]
            sources = [*(c.arg for c in carries), *(s.part for s in slices), *captured]
            found = pull_back(forward.nodes, seeds, sources)

            shares: list[tuple[Value, Value]] = []
            for carry, initial, arg in zip(carries, initials, args, strict=True):
                result = as_dense(found.get(carry.arg), carry.arg)
                loop.carries.append(Carry(initial, arg, result, like(carry.initial)))
                shares.append((carry.initial, loop.carries[-1].final))
            for whole, part in slices:
                if part in found:
                    shares.append((whole, loop.stack(as_dense(found[part], part))))
            sums = {
                value: _summand(value, found[value], step) for value in captured if value in found
            }

        finals = {
            value: loop.carry(as_dense(None, arg), arg, out) for value, (arg, out) in sums.items()
        }
        outputs = self._emit(step)
        yield from ((value, outputs[share]) for value, share in shares)
        for value, final in finals.items():
            sparse = isinstance(found[value], Rows)
            yield value, _collected(outputs[final], value) if sparse else outputs[final]

    def _forward_step(self, running: Value) -> Value:
        """The number of the forward step that the current backward step undoes."""
        if self.forward.schedule:
            return self.loop.step
        step = as_value(calculate(calculate(self.forward.count, "-", 1), "-", self.loop.step))
        self.loop.carry(running, number(), as_value(calculate(0, "<", step)))
        return step

    def _incoming(self, result: Value) -> tuple[Value, Value]:
        """The arg for a carry's gradient, and the same value with the dims of `result`."""
        if all(size is self.loop.rows or size not in self.inner for size in result.sizes()):
            arg = like(result)
            return arg, arg
        arg = opaque(result.dtype)  # Its sizes are only known once the saved step has been read.
        return arg, record(View([arg], [like(result)]))[0]

    def _emit(self, step: Value) -> Copier:
        """Emit the loop, reading from saved copies what it needs of each forward step."""
        forward, loop = self.forward, self.loop
        self.inner = forward.defined()  # Nested loops have gained outputs, for their own tapes.
        loop.nodes = ancestors(loop.nodes, [step, *loop.node().graph.results])
        known = {packed.part: packed.whole for packed in (*forward.stacks, *forward.slices)}
        taped = []
        for value in loop.node().graph.captured():
            if value not in self.inner:
                continue
            if value in known or self._can_stack(value):
                loop.slices.append(Packed(known.get(value) or forward.stack(value), value))
            else:
                taped.append(value)
        if taped:
            self._tape(taped, step)
        copier = Copier()
        copier.copy(loop.node())  # The copy defines values of its own, not the forward body's.
        return copier

    def _can_stack(self, value: Value) -> bool:
        rows, *rest = value.dims or (None,)
        is_data = value.kind is Kind.TENSOR and value.dtype != "int64"  # Indices stay on the host.
        return is_data and rows is self.forward.rows and self.inner.isdisjoint(rest)

    def _tape(self, values: list[Value], step: Value) -> None:
        arg = opaque()
        with building() as writing:
            written = arrays.write(arg, self.forward.step, None, values)
        self.forward.nodes += writing
        tape = self.forward.carry(arrays.empty_array(""), arg, written)
        # Not `arrays.read`, which would take these values away from their forward producers.
        reading = arrays.Read([tape, step], values, arrays.read_entry)
        counting = ancestors(self.loop.nodes, [step])
        rest = [node for node in self.loop.nodes if node not in counting]
        self.loop.nodes = [*counting, reading, *rest]


def _summand(value: Value, share: Cotangent, step: Value) -> tuple[Value, Value]:
    """The arg and result of a carry that adds up a captured value's gradient over the steps."""
    if isinstance(share, Rows):
        arg = opaque(value.dtype)
        return arg, arrays.write(arg, step, share.data, [share.index])
    arg = like(value)
    return arg, plus(arg, share)


def _collected(array: Value, table: Value) -> Rows:
    steps, count = number(), number()
    outputs = [steps, count, offsets(steps), ids(count)]
    *_, bounds, index = record(Host([array], outputs, _step_indices))
    return Rows(index, arrays.pack(array, bounds, (count, *table.dims[1:])), table.dims[0])


def _step_indices(array: arrays.Held) -> tuple[int, int, indices.Index, indices.Index]:
    entries = arrays.entries_of(array)
    steps = [entries[step].extras[0] for step in range(len(entries))]
    bounds = indices.offsets_of(np.array([len(index) for index in steps], np.int64))
    return len(steps), int(bounds[-1]), bounds, np.concatenate([np.empty(0, np.int64), *steps])
