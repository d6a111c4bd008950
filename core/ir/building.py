"""Appending an op to a given block, where layers append to the default program's current one."""

from collections.abc import Mapping
from typing import Any

from headrace.core.ir.program import Block, Slots
from headrace.core.ir.variable import Variable


def append_to(
    block: Block,
    op_type: str,
    inputs: Slots,
    attrs: Mapping[str, Any] | None = None,
    **outputs: Variable,
) -> Variable:
    """Returns its output Out, which is a new variable."""
    out = block.create_var(block.unused_name(f"{op_type}.tmp"))
    block.append_op(op_type, inputs, {"Out": out, **outputs}, attrs)
    return out
