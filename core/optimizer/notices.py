"""What a training run should say at its start about the cost of its updates."""

import math
from collections.abc import Iterator

from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.program import Program
from headrace.core.ops.updates import SKIP_IDLE_ROWS
from headrace.core.transpiler.plan import table_names

LARGE_TABLE = 1_000_000  # In elements.


def costly_tables(program: Program) -> Iterator[str]:
    """A line for each large table of which every step moves every row, and how to avoid that."""
    ops, sparse = program.global_block().ops, table_names(program)
    tables = table_names(program, sparse_only=False)
    for op in ops:
        for table in op.input_variables("Param") if "ParamOut" in op.outputs else ():
            if table.name in tables and math.prod(table.shape or ()) >= LARGE_TABLE:
                causes, remedies = [], []
                if table.name not in sparse:
                    causes.append("its gradient is dense")
                    remedies.append("give its embedding is_sparse=True")
                if mover := _mover(op):
                    causes.append(f"{mover} also moves the rows that a batch does not use")
                    remedies.append("give its optimizer lazy_mode=True, which leaves those alone")
                if causes:
                    yield (
                        f"every step updates all {(table.shape or [0])[0]:,} rows of "
                        f"{table.name!r}, since {' and '.join(causes)}; {' and '.join(remedies)}"
                    )


def _mover(update: Operator) -> str | None:
    """The op that would make a sparse update dense, if there is one."""
    if update.attr("lazy_mode"):
        return None
    if update.type not in SKIP_IDLE_ROWS:
        return update.type
    grad = update.input("Grad")
    for op in reversed(update.block.ops):
        if op.role is Role.OPTIMIZE and op.outputs.get("Out") == grad:
            attrs = op.all_attrs()
            if attrs.get("coeff") or not attrs.get("min", 0) <= 0 <= attrs.get("max", 0):
                return op.type
            grad = op.inputs.get("Grad") or op.input("X")
    return None
