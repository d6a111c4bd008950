"""Reading users' tables: CSV, TSV, JSON Lines and Parquet."""

from headrace.trainer.data.dataset import Dataset, restore
from headrace.trainer.data.errors import DataError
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
    numbers,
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
    "load",
    "numbers",
    "quantiles",
    "read",
    "restore",
    "standardized",
    "vocabulary",
]
