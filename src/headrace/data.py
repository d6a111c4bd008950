"""Reading users' tables: CSV, TSV, JSON Lines and Parquet."""

import sys
from types import ModuleType

from headrace.core import inputs
from headrace.trainer.data.dataset import Dataset, restore
from headrace.trainer.data.errors import DataError
from headrace.trainer.data.features import features
from headrace.trainer.data.fields import (
    Bins,
    IdList,
    Ids,
    Integers,
    Label,
    Numbers,
    Text,
    Tokens,
    Weight,
)
from headrace.trainer.data.reports import (
    classes,
    load,
    quantiles,
    standardized,
    vocabulary,
)
from headrace.trainer.data.table import Table, read

__all__ = [
    "Bins",
    "DataError",
    "Dataset",
    "IdList",
    "Ids",
    "Integers",
    "Label",
    "Numbers",
    "Table",
    "Text",
    "Tokens",
    "Weight",
    "classes",
    "features",
    "load",
    "quantiles",
    "read",
    "restore",
    "standardized",
    "vocabulary",
]


class _Module(ModuleType):
    """Fluid declares an input by calling `data(name, shape)`, so this module can be called."""

    __call__ = staticmethod(inputs.data)


sys.modules[__name__].__class__ = _Module
