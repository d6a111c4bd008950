"""What a program says about its hash tables. Their limits are on the ops that create them."""

from dataclasses import fields

from headrace.core.errors import ProgramError
from headrace.core.ir.operator import Operator
from headrace.core.ir.variable import Variable
from headrace.core.tables.limits import Limits
from headrace.core.tables.slots import MOST_OVERHEAD


def creation_of(table: Variable) -> Operator:
    for op in table.block.program.startup.global_block().ops:
        if op.type == "create_hash_table" and op.output("Out") == [table.name]:
            return op
    raise ProgramError(f"the startup program does not create the hash table {table.name!r}")


def given_limits(table: Variable) -> dict[str, int]:
    attrs = creation_of(table).all_attrs()
    return {field.name: attrs[field.name] for field in fields(Limits) if field.name in attrs}


def buckets_in(variable: Variable) -> int:
    """0 for all but the weights of a hash table."""
    is_table = variable.is_hashed and not variable.rows_of
    return Limits(**given_limits(variable)).buckets if is_table else 0


def bytes_per_row(table: Variable) -> int:
    """With its optimizer's state, and with the index at its emptiest."""
    columns = [x for x in table.block.vars.values() if table.name in (x.name, x.rows_of)]
    return MOST_OVERHEAD + sum((x.shape or ())[1] * x.dtype.itemsize for x in columns)
