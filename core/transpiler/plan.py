"""The placement plan: which server holds which rows of each parameter. It is plain data."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headrace.core.ir.operator import Role
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Parameter, Variable
from headrace.core.tables.declared import buckets_in

MIN_BLOCK_SIZE = 8192  # In elements. A parameter of less than two such blocks is not cut.


@dataclass(frozen=True)
class Placement:
    name: str
    shape: tuple[int, ...]
    dtype: str
    is_table: bool  # Trainers fetch its rows by id, and never hold all of it.
    rows: dict[int, range]  # For each server that has any, the rows that it holds.
    is_parameter: bool = True  # Otherwise it is state that the model writes, such as a counter.
    buckets: int = 0  # A hash table has these, and its `rows` are numbers of buckets.

    @cached_property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize

    def described(self) -> dict[str, Any]:
        """For `--json`. A shard's rows are `range(*rows)`; a hash table has none in advance."""
        about = {"name": self.name, "dtype": self.dtype, "table": self.is_table}
        if self.buckets:
            shards: list[dict[str, Any]] = [
                {"server": server, "rows": None, "bytes": 0} for server in self.rows
            ]
            return about | {"shape": [None, self.width], "bytes": 0, "shards": shards}
        shards = [
            {"server": server, "rows": [r.start, r.stop, r.step], "bytes": len(r) * self.row_bytes}
            for server, r in self.rows.items()
        ]
        size = self.shape[0] * self.row_bytes
        return about | {"shape": list(self.shape), "bytes": size, "shards": shards}


@dataclass(frozen=True)
class Plan:
    servers: int
    placements: dict[str, Placement]  # The parameters in the order of creation, then state.

    def held_by(self, server: int) -> dict[str, range]:
        return {name: p.rows[server] for name, p in self.placements.items() if server in p.rows}

    def to_json(self) -> str:
        placements = [
            [
                p.name,
                p.shape,
                p.dtype,
                p.is_table,
                [[s, r.start, r.stop, r.step] for s, r in p.rows.items()],
                p.is_parameter,
                p.buckets,
            ]
            for p in self.placements.values()
        ]
        return json.dumps([self.servers, placements])

    @staticmethod
    def from_json(text: str) -> "Plan":
        servers, placements = json.loads(text)
        return Plan(
            servers,
            {
                name: Placement(
                    name,
                    tuple(shape),
                    dtype,
                    is_table,
                    {s: range(*r) for s, *r in rows},
                    *rest,
                )
                for name, shape, dtype, is_table, rows, *rest in placements
            },
        )


def place(program: Program, servers: int, min_block_size: float = MIN_BLOCK_SIZE) -> Plan:
    """Spread each table's rows by id, so that hot ids are shared out as well. Lay the other
    parameters end to end in the order of creation, and give each server an equal stretch.
    State that the model writes goes to server 0."""
    parameters, tables = program.all_parameters(), table_names(program)
    stretches = _stretches([p for p in parameters if p.name not in tables], servers, min_block_size)
    placements = {}
    for parameter in parameters:
        name, shape = parameter.name, parameter.shape or ()
        buckets = buckets_in(parameter)
        height = buckets or shape[0]
        by_id = {server: range(server, height, servers) for server in range(min(servers, height))}
        rows = stretches.get(name, by_id)
        placements[name] = Placement(
            name, shape, parameter.dtype.name, name in tables, rows, buckets=buckets
        )
    for state in written_state(program):
        if state.name not in placements:
            shape = state.shape or ()
            placements[state.name] = Placement(
                state.name, shape, state.dtype.name, False, {0: range(shape[0])}, is_parameter=False
            )
    return Plan(servers, placements)


def written_state(program: Program) -> list[Variable]:
    """What the model's own ops keep from step to step, such as a counter or a running mean."""
    block = program.global_block()
    written = {name for op in block.ops if op.role is Role.FORWARD for name in op.output_arg_names}
    return [
        variable
        for name, variable in block.vars.items()
        if variable.persistable
        and name in written
        and not (isinstance(variable, Parameter) and variable.trainable)
    ]


def table_names(program: Program, sparse_only: bool = True) -> Collection[str]:
    """The parameters that the model reads through (sparse) lookups and in no other way."""
    sparse, dense = set(), set()
    for block in program.blocks:
        for op in block.ops:
            if op.type == "lookup_table" and (op.all_attrs().get("is_sparse") or not sparse_only):
                sparse.update(op.input("W"))
            elif op.role is Role.FORWARD and not op.has_attr("sub_block"):
                dense.update(op.input_arg_names)
            elif op.type == "recurrent":
                dense.update(op.input("X"), op.input("Static"), op.input("Initial"))
    return (sparse - dense) | {p.name for p in program.all_parameters() if p.is_hashed}


def _stretches(
    parameters: Sequence[Parameter], servers: int, min_block_size: float
) -> dict[str, dict[int, range]]:
    sizes = [math.prod(p.shape or ()) * p.dtype.itemsize for p in parameters]
    total, start, stretches = sum(sizes), 0, {}
    for parameter, size in zip(parameters, sizes, strict=True):
        height = (parameter.shape or (1,))[0]
        if size < 2 * min_block_size * parameter.dtype.itemsize:
            rows = {(2 * start + size) * servers // (2 * total): range(height)}  # By its middle.
        else:
            cuts = [
                round((total * server / servers - start) / size * height)
                for server in range(servers + 1)
            ]
            rows = {s: range(max(cuts[s], 0), min(cuts[s + 1], height)) for s in range(servers)}
        stretches[parameter.name] = {server: part for server, part in rows.items() if part}
        start += size
    return stretches
