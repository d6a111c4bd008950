"""The types that an operator's attributes may have."""

import enum
from typing import Any

import numpy as np

from headrace.core.errors import RuleError


class AttrType(enum.Enum):
    """The type of an op's attribute."""

    BOOL = "bool"
    INT = "int"
    FLOAT = "float"
    STRING = "string"
    BOOLS = "bools"
    INTS = "ints"
    FLOATS = "floats"
    STRINGS = "strings"
    BLOCK = "block"
    TENSOR = "tensor"


_SCALARS = {bool: AttrType.BOOL, int: AttrType.INT, float: AttrType.FLOAT, str: AttrType.STRING}


def plain(value: Any) -> Any:
    """A private copy of a number, string, list or array, in built-in types where there is one."""
    if isinstance(value, np.ndarray):
        return np.array(value, order="C")
    if isinstance(value, list | tuple | range):
        items = [plain(item) for item in value]
        return list(map(float, items)) if set(map(type, items)) == {int, float} else items
    return value.item() if isinstance(value, np.generic) else value


def type_of(name: str, value: Any) -> AttrType:
    """The type of a plain value. An empty list counts as a list of ints."""
    if isinstance(value, np.ndarray):
        return AttrType.TENSOR
    kinds = set(map(type, value or [0])) if isinstance(value, list) else {type(value)}
    if len(kinds) > 1 or not kinds <= _SCALARS.keys():
        raise RuleError(
            f"attribute {name!r} is {value!r}, but must be a bool, int, float or string, "
            "a list of one of those, an array or a block"
        )
    scalar = _SCALARS[kinds.pop()]
    items = value if isinstance(value, list) else [value]
    if scalar is AttrType.INT and not all(-(2**63) <= item < 2**63 for item in items):
        raise RuleError(f"attribute {name!r} is {value!r}, which int64 cannot hold")
    return AttrType(f"{scalar.value}s") if isinstance(value, list) else scalar
