"""Tensor arrays and the two loops."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import building, record
from headrace.core.graph.values import Dim, Value, as_value, like, number, tensor
from headrace.core.ir.operator import Operator
from headrace.core.ir.variable import Variable, VarType, as_dtype
from headrace.core.ops import sequence
from headrace.core.ops.registry import Written, op, read_tensor, structure
from headrace.core.ops.traced import (
    RankTable,
    TensorArray,
    Traced,
    common_shape,
    extras,
    placeholder,
    unknown,
)
from headrace.core.primitives import arrays, packing
from headrace.core.primitives.basic import Require, host, ids, require, with_lod
from headrace.core.primitives.elementwise import full
from headrace.core.primitives.loop import Carry, LoopParts, Schedule
from headrace.core.primitives.rows import gather

if TYPE_CHECKING:
    from headrace.core.compiler.lowering import Lowering


@op("-> Out")
def create_array(*, dtype: str) -> TensorArray:
    return TensorArray(arrays.empty_array(as_dtype(dtype).name))


@op("X I Array -> Out")
def write_to_array(x: Value, index: Value, target: TensorArray) -> TensorArray:
    return _written(target, sequence.as_index(index), x)


@op("X I -> Out")
def read_from_array(source: TensorArray, index: Value) -> Value:
    return _entry(source, sequence.as_index(index))


@op("X -> Out")
def lod_array_length(source: TensorArray) -> Value:
    return full(host(arrays.length, [source.array], number()), "int64", 1)


def _written(target: TensorArray, index: Dim, x: Value) -> TensorArray:
    shape = x.shape if target.shape is None else target.shape
    levels = len(x.lod) if target.shape is None else target.lod_level
    if (x.dtype, len(x.dims), len(x.lod)) != (target.array.dtype, len(shape), levels):
        raise RuleError(
            f"{x} with lod_level {len(x.lod)} does not belong in an array of "
            f"{target.array.dtype}{list(shape)} with lod_level {levels}"
        )
    return TensorArray(
        arrays.write(target.array, index, x, extras(x)), common_shape(shape, x.shape), levels
    )


def _entry(source: TensorArray, index: Dim) -> Value:
    if source.shape is None:
        raise RuleError("nothing has been written to this array, so its entries have no shape")
    x, rest = unknown(source.array.dtype, source.shape, source.lod_level)
    arrays.read(source.array, index, [x, *rest])
    return x


@structure("while")
def while_loop(op: Operator, lowering: Lowering) -> Written:
    """Carries every outer variable that the block writes."""
    [condition], block = op.input_variables("Condition"), op.attr("sub_block")
    carried = [op.block.var(name) for name in block.outer_names()[1]]

    def state() -> list[Value]:
        flag = read_tensor(lowering, condition)
        running = host(np.ndarray.item, [require(flag, *(1 for _ in flag.dims))], number())
        return [running, *(leaf for variable in carried for leaf in _leaves(variable, lowering))]

    loop, initials = LoopParts(schedule=None), state()
    inside, after = ([placeholder(variable) for variable in carried] for _ in range(2))
    with building() as loop.nodes, lowering.in_loop(loop.step):
        for variable, (value, _) in zip(carried, inside, strict=True):
            lowering.write(variable, value)
        lowering.run(block)
        results = state()
    args, finals = (
        [number(), *(x for _, leaves in side for x in leaves)] for side in (inside, after)
    )
    loop.carries = list(map(Carry, initials, args, results, finals))
    record(loop.node())
    return [(variable, value) for variable, (value, _) in zip(carried, after, strict=True)]


def _leaves(variable: Variable, lowering: Lowering) -> list[Value]:
    """What the variable holds, as the graph values that match its placeholder's."""
    if variable.type not in (VarType.LOD_TENSOR, VarType.LOD_TENSOR_ARRAY):
        raise RuleError(
            f"a loop cannot overwrite {variable.name!r}, which is a {variable.type.name}"
        )
    if not lowering.has(variable):
        raise RuleError(
            f"{variable.name!r} is written in the loop, so it needs a value before it too"
        )
    held = lowering.read(variable)
    if isinstance(held, TensorArray):
        declared = variable.shape or ()
        if held.shape is not None and common_shape(held.shape, declared) != declared:
            raise RuleError(
                f"{variable.name!r} is {variable.describe()}, "
                f"but may hold an entry of shape {list(held.shape)}"
            )
        return [held.array]
    x, shape = read_tensor(lowering, variable), variable.shape or ()
    if (x.dtype, len(x.dims), len(x.lod)) != (variable.dtype.name, len(shape), variable.lod_level):
        raise RuleError(f"{variable.name!r} is {variable.describe()}, but is given {x}")
    dims = [dim if size < 0 else size for dim, size in zip(x.dims, shape, strict=True)]
    return [require(x, *dims), *extras(x)]


@structure("recurrent")
def recurrent(op: Operator, lowering: Lowering) -> Written:
    """A scan over sequences that are packed by step, longest first, so no padding is computed."""
    block, table = op.attr("sub_block"), lowering.read(*op.input_variables("RankTable"))
    if not isinstance(table, RankTable):
        raise RuleError("its RankTable input is no rank table")
    scan = _Scan(table)

    def pairs(slot: str, attribute: str) -> list[tuple[Variable, Value]]:
        outer = [read_tensor(lowering, variable) for variable in op.input_variables(slot)]
        return list(zip(map(block.var, op.attr(attribute)), outer, strict=True))

    steps = [(inner, scan.step_input(x)) for inner, x in pairs("X", "step_inputs")]
    steps += [(inner, scan.static_input(x)) for inner, x in pairs("Static", "static_inputs")]
    memories = [(inner, scan.memory(x)) for inner, x in pairs("Initial", "memories")]
    with building() as body, lowering.in_loop(scan.loop.step):
        body += scan.loop.nodes
        for variable, value in [*steps, *((inner, carry.arg) for inner, carry in memories)]:
            lowering.write(variable, value)
        lowering.run(block)
        for (_, carry), name in zip(memories, op.attr("updates"), strict=True):
            result = require(read_tensor(lowering, block.var(name)), *carry.arg.dims)
            scan.loop.carries.append(carry._replace(result=result))
        outputs = [
            scan.output(read_tensor(lowering, block.var(name))) for name in op.attr("step_outputs")
        ]
    scan.loop.nodes = body
    record(scan.loop.node())
    return [(v, scan.unpacked(x)) for v, x in zip(op.output_variables("Out"), outputs, strict=True)]


class _Scan:
    """Turns the pieces of a DynamicRNN into those of a loop. Items that are themselves sequences
    have no fixed number of rows, so they go through arrays."""

    def __init__(self, table: RankTable) -> None:
        self.table = table
        total, batch = as_value(table.packing.dims[0]), as_value(table.order.dims[0])
        self.loop = LoopParts(Schedule(table.starts, total, batch))

    def step_input(self, x: Value) -> Value:
        if len(x.lod) <= len(self.table.lod):
            return self.loop.slice(sequence.pack(x, self.table))
        steps = sequence.lod_tensor_to_array(x, self.table)
        with building() as nodes:
            item = _entry(steps, self.loop.step)
            outermost = Value(item.lod[0].kind, "int64", (self.loop.rows,))
            record(Require([item.lod[0]], [outermost]))
            item = with_lod(item, (outermost, *item.lod[1:]))
        self.loop.nodes += nodes
        return item

    def static_input(self, x: Value) -> Value:
        if not x.lod:
            self.loop.carries.append(self.memory(x))
            return self.loop.carries[-1].arg
        order = sequence.one_per_sequence(x, self.table)
        with building() as nodes:
            live = sequence.take(
                x, x.lod, host(packing.first, [order, self.loop.rows], ids(self.loop.rows))
            )
        self.loop.nodes += nodes
        return live

    def memory(self, x: Value) -> Carry:
        initial = gather(x, sequence.one_per_sequence(with_lod(x, ()), self.table))
        arg = tensor(x.dtype, self.loop.rows, *x.dims[1:])
        return Carry(initial, arg, arg, like(initial))

    def output(self, x: Value) -> Traced:
        if not x.dims or -1 in x.shape[1:]:
            raise RuleError(f"an output must have rows of one known shape, not {x}")
        if not x.lod:
            return self.loop.stack(require(x, self.loop.rows, *x.dims[1:]))
        empty = arrays.empty_array(x.dtype)
        arg = like(empty)
        written = _written(TensorArray(arg), self.loop.step, x)
        return TensorArray(
            self.loop.carry(empty, arg, written.array), written.shape, written.lod_level
        )

    def unpacked(self, output: Traced) -> Value:
        if isinstance(output, TensorArray):
            return sequence.array_to_lod_tensor(output, self.table)
        assert isinstance(output, Value)
        return sequence.unpack(output, self.table)
