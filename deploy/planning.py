"""`headrace plan`: what a launch would put where, with nothing started and no weight made."""

import math
import os
import runpy
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from headrace.core.errors import JobError
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Variable, VarType
from headrace.core.job import RANK, ROLE
from headrace.core.tables.declared import bytes_per_row
from headrace.core.transpiler.plan import Plan, place
from headrace.core.transpiler.server_side import server_program
from headrace.core.transpiler.trainer_side import sent_gradients
from headrace.trainer.task import PLANNER, Planned

_ID_BYTES = 8


def estimate(program: Program, servers: int, trainers: int) -> dict[str, Any]:
    """What moves of a table depends on the data, so that is given for each row in a batch."""
    placed, block = place(program, servers), program.global_block()
    grads = {name: block.var(grad) for name, grad in sent_gradients(program).items()}
    sparse = {name for name, grad in grads.items() if grad.type is VarType.SELECTED_ROWS}
    pulled = pushed = 0
    per_row = {}
    for name, p in placed.placements.items():
        size, changes = p.shape[0] * p.row_bytes, name in grads or not p.is_parameter
        pulled += size * (changes and not p.is_table)
        pushed += size * (changes and name not in sparse)
        if directions := p.is_table + (name in sparse):
            per_row[name] = directions * (p.row_bytes + _ID_BYTES)
    return {
        "trainers": trainers,
        "parameters": [p.described() for p in placed.placements.values() if p.is_parameter],
        "pservers": [_memory(program, placed, k, trainers) for k in range(servers)],
        "hash_tables": {x.name: bytes_per_row(x) for x in program.all_parameters() if x.is_hashed},
        "step": {"pulled": pulled, "pushed": pushed, "per_row": per_row},
    }


def _memory(program: Program, placed: Plan, server: int, trainers: int) -> dict[str, int]:
    variables = server_program(program, placed, server, trainers).global_block().vars.values()
    held = placed.held_by(server)
    parts = {
        "weights": sum(_bytes(v) for v in variables if v.name in held),
        "optimizer": sum(_bytes(v) for v in variables if v.persistable and v.name not in held),
        "gradients": sum(
            _bytes(v) for v in variables if v.is_data and v.type is not VarType.SELECTED_ROWS
        ),
    }
    return {"rank": server, **parts, "bytes": sum(parts.values())}


def _bytes(variable: Variable) -> int:
    return 0 if variable.is_hashed else math.prod(variable.shape or ()) * variable.dtype.itemsize


def program_of(script: Path, args: list[str]) -> Program:
    os.environ.update({ROLE: PLANNER, RANK: "0"})
    sys.argv, sys.path[0] = [str(script), *args], str(script.resolve().parent)
    try:
        with redirect_stdout(sys.stderr):
            runpy.run_path(str(script), run_name="__main__")
    except Planned as planned:
        return planned.program
    except SystemExit as ending:
        if ending.code:
            raise
    except Exception:
        traceback.print_exc()
        raise JobError(f"{script} failed before it made a Trainer") from None
    raise JobError(f"{script} ended without making a Trainer, so there is nothing to place")
