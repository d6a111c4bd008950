"""Finding the part of a program that some variables depend on."""

from collections.abc import Iterable, Sequence

from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.program import Program


def needed_ops(ops: Sequence[Operator], names: Iterable[str]) -> list[Operator]:
    """The ops that affect `names`: in this run or, through state, in a later one."""
    wanted, kept = set(names), set[Operator]()
    while True:
        needed = set(wanted)
        for op in reversed(ops):
            if not needed.isdisjoint(op.output_arg_names):
                kept.add(op)
                needed.update(op.input_arg_names)
        state = {
            name for op in kept for name in op.input_arg_names if op.block.var(name).persistable
        }
        if state <= wanted:
            return [op for op in ops if op in kept]
        wanted |= state


def pruned(program: Program, names: Iterable[str]) -> Program:
    """A copy with the data layers and the forward ops that `names` need, and a startup to match."""
    twin = _keep(program, set(names))
    twin.startup = _keep(program.startup, set(twin.global_block().vars))
    return twin


def _keep(program: Program, names: set[str]) -> Program:
    twin = program.clone()
    block = twin.global_block()
    block.ops = needed_ops([op for op in block.ops if op.role is Role.FORWARD], names)
    used = names.union(*(op.input_arg_names + op.output_arg_names for op in block.ops))
    block.vars = {
        name: variable for name, variable in block.vars.items() if name in used or variable.is_data
    }
    reached = {block}
    for inner in twin.blocks:  # Parents come first.
        if inner in reached:
            reached.update(op.attr("sub_block") for op in inner.ops if op.has_attr("sub_block"))
        else:  # Its op is gone, and so may be the variables that it names.
            inner.ops, inner.vars = [], {}
    return twin
