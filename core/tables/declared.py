"""What a program says about its hash tables. Their limits are on the ops that create them."""

from dataclasses import fields

from headrace.core.errors import ProgramError
from headrace.core.ir.operator import Operator
from headrace.core.ir.variable import Variable
from headrace.core.tables.limits import Limits


def creation_of(table: Variable) -> Operator:
    for op in table.block.program.startup.global_block().ops:
        if op.type == "create_hash_table" and op.output("Out") == [table.name]:
            return op
    raise ProgramError(f"the startup program does not create the hash table {table.name!r}")


def given_limits(table: Variable) -> dict[str, int]:
    attrs = creation_of(table).all_attrs()
    return {field.name: attrs[field.name] for field in fields(Limits) if field.name in attrs}


def limits_of(table: Variable) -> Limits:
    return Limits(**given_limits(table))
