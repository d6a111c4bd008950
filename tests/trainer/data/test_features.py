"""Fields that are chosen from what a table holds."""

import pandas as pd
import pytest

from headrace import data

from support.tables import saved

ROWS = range(400)
FRAME = pd.DataFrame(
    {
        "row": ROWS,
        "request": [f"r{k}" for k in ROWS],
        "user": [k % 40 for k in ROWS],
        "rooms": [k % 3 for k in ROWS],
        "price": [f"${k * 9.5:,.2f}" for k in ROWS],
        "city": [["Paris, TX", "Oslo", ""][k % 3] for k in ROWS],
        "genres": [f"g{k % 5}|g{k % 7}" for k in ROWS],
        "seen": [",".join(str(k * j) for j in range(k % 9)) for k in ROWS],
        "title": [f"a story, told {k} times" for k in ROWS],
        "label": [k % 2 for k in ROWS],
    }
)


def described(fields):
    return {name: (type(field), *field.columns) for name, field in fields.items()}


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_each_column_gets_the_fields_that_suit_it(tmp_path, form):
    options = {"orient": "records", "lines": True} if form == "json" else {"index": False}
    table = data.read(saved(tmp_path, getattr(FRAME, f"to_{form}")(**options)))
    assert described(data.features(table, ignore=["Label"])) == {
        "ids": (data.Ids, "user", "city"),
        "bins": (data.Bins, "row", "user", "rooms", "price"),
        "numbers": (data.Numbers, "row", "user", "rooms", "price"),
        "sequence_0": (data.IdList, "genres"),
        "sequence_1": (data.IdList, "seen"),
        "sequence_2": (data.Tokens, "title"),
    }


def test_what_the_caller_states_is_not_guessed():
    table = data.read(FRAME[["user", "rooms", "label"]].assign(tags=[[k % 3] for k in ROWS]))
    fields = data.features(table, ignore=["label"], numeric=["user"], categorical=["rooms"])
    assert (fields["numbers"].columns, fields["ids"].columns) == (("user",), ("rooms",))
    assert described(fields)["sequence_0"] == (data.IdList, "tags")
    with pytest.raises(data.DataError, match="no column to learn from"):
        data.features(table, ignore=table.columns)


@pytest.mark.parametrize(
    ("cells", "complaint"),
    [
        (["1.2.3" if k == 40 else k / 7 for k in ROWS], r"line 42: price is '1\.2\.3'"),
        ([f"{k * 31:,}" for k in ROWS], "line 35: price is '1,023', whose marks are ambiguous"),
    ],
)
def test_a_cell_that_is_no_clear_number_is_named_and_makes_no_category(tmp_path, cells, complaint):
    path = saved(tmp_path, "y;price\n" + "".join(f"1;{cell}\n" for cell in cells))
    with pytest.raises(data.DataError, match=complaint):
        data.features(data.read(path))
