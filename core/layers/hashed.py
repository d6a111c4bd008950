"""What `embedding` does for a table of no fixed height."""

from collections.abc import Mapping, Sequence

from numpy.typing import DTypeLike

from headrace.core.errors import Origin, RuleError, Site
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.initializer import Uniform
from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import call, parameter, variable
from headrace.core.param_attr import ParamAttrLike
from headrace.core.tables.declared import creation_of, given_limits
from headrace.core.tables.limits import Limits

_FIRST_ROWS = Uniform(-0.01, 0.01)  # Near the zeros that an unknown id reads.


def given(**limits: int | None) -> dict[str, int]:
    return {name: value for name, value in limits.items() if value is not None}


def hashed_embedding(
    ids: Variable,
    size: Sequence[int | None],
    padding_idx: int | None,
    attr: ParamAttrLike,
    dtype: DTypeLike,
    stem: str,
    limits: Mapping[str, int],
) -> Variable:
    """Of the lookups that share a table, any may give its limits."""
    with on_behalf_of(Site("embedding", (variable(ids, "embedding").name,), Origin.of_caller())):
        if len(size) != 2 or size[0] not in (None, -1):
            takers = f", and only one takes {min(limits)}" if limits else ""
            raise RuleError(f"a hash table's size is [None, width], not {list(size)}{takers}")
        if padding_idx is not None and not -(1 << 63) <= padding_idx < 1 << 63:
            raise RuleError(f"padding_idx {padding_idx} is no int64")
        table = parameter(attr, stem, [None, size[1]], dtype, _FIRST_ROWS)
        known = given_limits(table)
        for name in known.keys() & limits.keys():
            if known[name] != limits[name]:
                raise RuleError(
                    f"{table.name!r} has {name}={known[name]}, and cannot also have {limits[name]}"
                )
        Limits(**known | dict(limits))
        for name, value in limits.items():
            creation_of(table).set_attr(name, int(value))
    return call("hash_lookup", table, ids, padding_idx=padding_idx, name=stem)
