"""What the formats have in common: how a file's records become columns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from headrace.trainer.data.cells import Cells, Column, Records

NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8, or pass its encoding, such as encoding='cp1252'"


@dataclass(frozen=True)
class Layout(ABC):
    """The records of files with equal layouts are decoded together."""

    names: tuple[str, ...]

    @abstractmethod
    def decode(self, records: Records, wanted: Mapping[str, int]) -> Cells:
        """`wanted` has the place in `names` of each column. It may raise `BadRows`."""

    def as_saved(self, column: Column) -> Column:
        """A decoded column as it is written out again."""
        return column


@dataclass(frozen=True)
class Typed(Layout):
    """Records that are columns already, as in Parquet."""

    types: tuple[Any, ...]

    @staticmethod
    def of(schema: Any) -> "Typed":
        flat = without_structs(schema.empty_table()).schema
        return Typed(tuple(flat.names), tuple(flat.types))

    def decode(self, records: Records, wanted: Mapping[str, int]) -> Cells:
        columns = {name: single(records[self.names[k]]) for name, k in wanted.items()}
        return Cells(columns, len(records))


def without_structs(table: Records) -> Records:
    """Field `id` of column `user` becomes column `user.id`."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def single(chunked: Any) -> Column:
    column = chunked.chunk(0) if chunked.num_chunks == 1 else chunked.combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def text_of(records: Records) -> Any:
    """The lines of records that were just taken from a text file's, as one buffer."""
    lines = single(records["text"])
    return lines.buffers()[2][: lines.total_values_length]


def strings(cells: Mapping[str, list[Any]]) -> dict[str, Column]:
    return {name: pa.array(values, pa.string()) for name, values in cells.items()}
