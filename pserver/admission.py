"""Checking the programs that a trainer brings, before any of them is run."""

import math

import psutil

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.ir.program import Block, Program
from headrace.core.ir.variable import VarType
from headrace.core.ops.inference import infer
from headrace.core.ops.registry import Definition, definition
from headrace.proto.frames import DATA, Message, ProtocolError

MOST_JOIN_BYTES = 2 << 30  # The most that protobuf can hold. A startup program may embed weights.


def admitted_programs(hello: Message) -> tuple[Program, Program]:
    """The main and the startup program. They have no loop, and all that they make fits."""
    if not {("main", DATA), ("startup", DATA)} <= hello.tensors.keys():
        raise ProtocolError("it was started without a program, and the trainer sent none")
    main, startup = (
        Program.parse_from_string(hello.tensors[name, DATA].tobytes())
        for name in ("main", "startup")
    )
    top = [op.type for op in main.global_block().ops]
    if top != ["listen_and_serv"] or (main.num_blocks, startup.num_blocks) != (2, 1):
        raise ProtocolError("the program is not a server's")
    for block in (main.block(1), startup.global_block()):
        _check_ops(block)
    for program in (main, startup):
        _check_sizes(program)
    return main, startup


def _check_ops(block: Block) -> None:
    for op in block.ops:
        with on_behalf_of(op.site):
            if op.type != "sum_over_shards" and not isinstance(definition(op.type), Definition):
                raise RuleError("servers do not run it")
            infer(op)  # Now the shapes that are declared are the true ones.


def _check_sizes(program: Program) -> None:
    sizes = {}
    for variable in program.list_vars():
        by_key = variable.is_hashed or variable.type is VarType.SELECTED_ROWS
        if variable.shape is None or -1 in variable.shape[by_key:]:
            raise ProtocolError(f"{variable.name!r} has no fixed shape")
        sizes[variable] = abs(math.prod(variable.shape)) * variable.dtype.itemsize
    held = sum(size for variable, size in sizes.items() if variable.persistable)
    needed, memory = max([held, *sizes.values()]), psutil.virtual_memory().total
    if needed > memory:
        raise ProtocolError(
            f"its share of the model needs {needed / 1e9:,.1f} GB, but its host has "
            f"{memory / 1e9:,.1f} GB; use more servers, on more hosts"
        )
