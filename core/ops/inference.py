"""Shape and dtype inference: trace one op on placeholders, and declare what came out."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import building, on_behalf_of
from headrace.core.graph.values import Rows, Value, number, shape_of, tensor
from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.variable import Variable, VarType
from headrace.core.ops.registry import Definition, definition
from headrace.core.ops.tables import TABLE_OPS
from headrace.core.ops.traced import (
    RandomKey,
    RankTable,
    TensorArray,
    Traced,
    common_shape,
    placeholder,
)
from headrace.core.primitives.basic import compatible

if TYPE_CHECKING:
    from headrace.core.ir.program import Block


class Placeholders:
    key = RandomKey(number(), tensor("int64"), number())

    def read(self, variable: Variable) -> Traced:
        return placeholder(variable)[0]


def infer(op: Operator) -> None:
    rule = definition(op.type)
    if isinstance(rule, Definition):
        _check_tables(op)
        with building():
            for variable, value in rule.trace(op, Placeholders()):
                _declare(variable, value)


def _check_tables(op: Operator) -> None:
    if op.role is Role.FORWARD and op.type not in TABLE_OPS:
        for name in (*op.input_arg_names, *op.output_arg_names):
            if op.block.var(name).is_hashed:
                raise RuleError(f"{name!r} is a hash table, which only embedding can use")


def infer_repeated(body: Block) -> None:
    """What one step of a loop writes, the next may read: widen shapes until they fit all steps."""
    shapes = None
    while shapes != (shapes := [variable.shape for variable in body.program.list_vars()]):
        for op in body.ops:
            with on_behalf_of(op.site):
                infer(op)
            if op.type == "while":
                infer_repeated(op.attr("sub_block"))


def _declare(variable: Variable, value: Traced) -> None:
    shape: tuple[int, ...] | None
    match value:
        case Value():
            kind, dtype, shape, levels = (
                VarType.LOD_TENSOR,
                value.dtype,
                value.shape,
                len(value.lod),
            )
        case Rows():
            kind = VarType.LOD_TENSOR if variable.persistable else VarType.SELECTED_ROWS
            dtype, shape, levels = (
                value.data.dtype,
                shape_of((value.height, *value.data.dims[1:])),
                0,
            )
        case TensorArray():
            kind, dtype = VarType.LOD_TENSOR_ARRAY, value.array.dtype
            shape, levels = value.shape, value.lod_level
        case RankTable():
            kind, dtype, shape, levels = VarType.LOD_RANK_TABLE, "int64", (), len(value.lod)

    found = Variable(variable.block, variable.name, shape, np.dtype(dtype), levels, kind)
    if variable.shape is None or shape is None:
        variable.shape, variable.dtype, variable.lod_level, variable.type = (
            shape,
            found.dtype,
            levels,
            kind,
        )
        return
    fixed = variable.persistable or variable.is_data
    fits = compatible(variable.shape, shape) if fixed else len(variable.shape) == len(shape)
    if not fits or (variable.dtype.name, variable.lod_level, variable.type) != (
        dtype,
        levels,
        kind,
    ):
        raise RuleError(
            f"it would write {found.describe()} to {variable.name!r}, "
            f"which is {variable.describe()}"
        )
    if not fixed:  # A variable that is written again may change its sizes, as a loop's batch does.
        variable.shape = common_shape(variable.shape, shape)
