"""JSON Lines: one object on each line."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from headrace.trainer.data.cells import Cells, Records, as_text, folded, is_list
from headrace.trainer.data.errors import BadRows
from headrace.trainer.data.layouts import NOT_UTF8, Layout, single, text_of, without_structs

_folded_key = lru_cache(maxsize=4096)(folded)


@dataclass(frozen=True)
class JsonLines(Layout):
    """The columns are the keys of the first rows. JSON has no schema, so `fields` is only what
    Arrow tries first.
    """

    lists: frozenset[str]
    fields: tuple[Any, ...]

    @staticmethod
    def of(lines: list[bytes]) -> "JsonLines":
        rows, names, lists = [], dict[str, str](), set()
        for line in lines:
            with suppress(ValueError):
                rows.append(_object(line))
                for key, value in _leaves(rows[-1]):
                    name = names.setdefault(_folded_key(key), key)
                    if isinstance(value, list):
                        lists.add(name)
        fields: tuple[Any, ...] = ()
        with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
            typed = without_structs(table := pa.Table.from_struct_array(pa.array(rows)))
            fields = tuple(table.schema) if set(typed.column_names) == {*names.values()} else ()
        return JsonLines(tuple(names.values()), frozenset(lists), fields)

    def decode(self, records: Records, wanted: Mapping[str, int]) -> Cells:
        if self.fields and pc.all(pc.starts_with(records["text"], "{")).as_py():
            with suppress(pa.ArrowException):
                table = without_structs(self._parse(text_of(records)))
                table.validate(full=True)
                if len(table) == len(records):
                    columns = {name: single(table[self.names[k]]) for name, k in wanted.items()}
                    return Cells(columns, len(records))
        return Cells(self._row_by_row(records, wanted), len(records))

    def as_saved(self, column: Any) -> Any:
        """In one type, whichever way the rows were parsed."""
        return column.cast(pa.list_(pa.string())) if is_list(column.type) else as_text(column)

    def _parse(self, text: Any) -> Records:
        return pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(pa.schema(self.fields), unexpected_field_behavior="error"),
        )

    def _row_by_row(self, records: Records, wanted: Mapping[str, int]) -> dict[str, Any]:
        """For values whose types vary, and to find which rows are bad."""
        rows, problems = [], {}
        keys = [(_folded_key(self.names[k]), self.names[k] in self.lists) for k in wanted.values()]
        for number, line in enumerate(records["text"].to_pylist()):
            try:
                row = {_folded_key(key): value for key, value in _leaves(_object(line))}
                rows.append([_cell(key, row.get(key), listed) for key, listed in keys])
            except UnicodeError:
                problems[number] = NOT_UTF8
            except ValueError as error:
                problems[number] = str(error)
        if problems:
            raise BadRows(problems)
        return {
            name: pa.array([row[k] for row in rows], pa.list_(pa.string()) if listed else "string")
            for k, (name, (_, listed)) in enumerate(zip(wanted, keys, strict=True))
        }


def _object(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}, at character {error.pos + 1})") from None
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    return row


def _leaves(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _cell(key: str, value: Any, listed: bool = False) -> Any:
    """As UTF-8 text, spelled as `as_text` would."""
    if listed:
        return [_cell(key, item) for item in (value if isinstance(value, list) else [value])]
    if isinstance(value, list | dict):
        raise ValueError(f"{key} holds {value!r:.60}, where a single value is needed")
    if isinstance(value, float):
        plain = 1e-3 < abs(value) < 1e9
        return repr(value).removesuffix(".0") if plain else as_text(pa.array([value]))[0].as_py()
    return (
        value if isinstance(value, str) else "" if value is None else json.dumps(value)
    ).encode()
