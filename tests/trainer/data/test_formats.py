"""One table reads the same in every format, however it was saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import data

from support.tables import bound, rows, saved, values

FIELDS = {
    "label": data.Label("label", 2),
    "price": data.Numbers("price", missing=-1),
    "ids": data.Ids(["user", "city"]),
}
COLUMNS = {
    "label": [1, 0, 1],
    "price": [1.5, None, 30.0],
    "user": [7, None, 9007199254740],
    "city": ["Malmö", 'a, "b"\nc', None],
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
CSV = 'label,price,user,city\n1,1.5,7,Malmö\n0,,,"a, ""b""\nc"\n1,30,9007199254740,\n'
JSON = "".join(json.dumps(row) + "\n" for row in ROWS)


def result(source, **options):
    [batch] = bound(data.read(source, **options), **FIELDS).epoch(100)
    return {name: rows(tensor) for name, tensor in batch.feed.items()}


def parquet(table):
    pq.write_table(table, file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def test_the_clean_file_has_the_right_values(tmp_path):
    clean = result(saved(tmp_path, CSV))
    assert (clean["label"], clean["price"]) == ([[1], [0], [1]], [[1.5], [-1], [30]])
    assert len({id for row in clean["ids"] for id in row}) == 6


SAVED = {
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n").replace('"\r\nc', '"\nc'),
    "cr": CSV.replace("\n", "\r").replace('"\rc', '"\nc'),
    "no last newline": CSV[:-1],
    "blank rows": "\n" + CSV.replace("Malmö\n", "Malmö\n\n,,,\n  \n") + "\n\x1a",
    "title": "Sales, 2024\n\n# by day\n" + CSV,
    "header again": CSV.replace("Malmö\n", "Malmö\nlabel,price,user,city\n"),
    "header case": CSV.replace("label,price", " Label ,PRICE"),
    "spaces": 'label, price, user, city\n 1 , 1.5,7 , "Malmö" \n0, , , "a, ""b""\nc"\n'
    "1, 30, 9007199254740, \n",
    "semicolons and decimal commas": "sep=;\nlabel;price;user;city;\n1;1,5;7;Malmö;\n"
    '0;;;"a, ""b""\nc";\n1;30;9007199254740;;;\n',
    "tabs": 'label\tprice\tuser\tcity\n1\t1.5\t7\tMalmö\n0\tNA\t\t"a, ""b""\nc"\n'
    "1\t3e1\t9007199254740\t\n",
    "pandas": pd.DataFrame(COLUMNS).to_csv(sep="|"),
    "words for labels": CSV.replace("\n1,", "\nTRUE,").replace("\n0,", "\n0.0,"),
    "separate accents": CSV.replace("ö", "o\u0308"),
    "no-break spaces and curly quotes": CSV.replace('a, ""b""', "a,\xa0\u201cb\u201d"),
    "padded with nul": CSV.replace("Malmö", "Malmö\0\0"),
    "utf-16": CSV.encode("utf-16"),
    "gzip": gzip.compress(CSV.encode()),
    "joined gzip": gzip.compress(CSV[:30].encode()) + gzip.compress(CSV[30:].encode()) + b"\0\0",
    "bz2": bz2.compress(CSV.encode()),
    "xz": lzma.compress(CSV.encode()),
    "zstd": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CSV.encode(), "lz4", asbytes=True),
    "json": JSON,
    "json, packed": gzip.compress(("\ufeff" + JSON.replace("\n", "\r\n\r\n")).encode()),
    "json of mixed types": JSON.replace("7,", '"7",').replace('"price": null, ', ""),
    "json with a key in another case": JSON.replace('"price": 30', '"Price": 30'),
    "parquet": parquet(pa.table(COLUMNS)),
    "parquet from pandas": parquet(pa.table(pd.DataFrame(COLUMNS).astype({"city": "category"}))),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_as_the_clean_one_does(tmp_path, form):
    assert result(saved(tmp_path, SAVED[form])) == result(saved(tmp_path, CSV, "clean"))


@pytest.mark.parametrize("source", [COLUMNS, ROWS, pa.table(COLUMNS), pd.DataFrame(COLUMNS)])
def test_rows_in_memory_read_as_the_file_does(tmp_path, source):
    assert result(source) == result(saved(tmp_path, CSV))


def test_options_say_what_a_file_cannot(tmp_path):
    clean, names = result(saved(tmp_path, CSV)), list(COLUMNS)
    assert result(saved(tmp_path, CSV.partition("\n")[2]), names=names) == clean
    assert result(saved(tmp_path, CSV), names=names) == clean
    assert result(saved(tmp_path, CSV.encode("cp1252")), encoding="cp1252") == clean
    spaced = pd.DataFrame(COLUMNS).to_csv(sep=" ", index=False)
    assert result(saved(tmp_path, spaced), separator=" ") == clean
    assert result(saved(tmp_path, CSV), names=names[::-1]) == clean


def test_the_decimal_option_settles_what_the_other_mark_means(tmp_path):
    path, field = (
        saved(tmp_path, "a;b;c\n1,250;\N{MINUS SIGN}1.250;2 000\n"),
        data.Numbers([*"abc"]),
    )
    assert values(data.read(path, decimal=","), field) == [[1.25, -1250, 2000]]
    assert values(data.read(path, decimal="."), field) == [[1250, -1.25, 2000]]
    with pytest.raises(data.DataError, match="line 2: a is '1,25'"):
        values(data.read(saved(tmp_path, "a;b\n1,25;x\n"), decimal="."), data.Numbers("a"))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ("1,250;3,065.14;1,234,567;12,34,567.5", [1250, 3065.14, 1234567, 1234567.5]),
        ("1.250;3.065,14;0,5", [1250, 3065.14, 0.5]),
        ("1,250;3\xa0065,14;7 €", [1.25, 3065.14, 7]),
        ("1.250;10 330;1'000", [1.25, 10330, 1000]),
        ("$11.96;-$2;$-2;($2.50);(3);4-", [11.96, -2, -2, -2.5, -3, -4]),
        ("12%;0.7 %;\uff11\uff0e\uff15", [0.12, 0.007, 1.5]),
    ],
)
def test_numbers_are_read_as_spreadsheets_show_them(tmp_path, cells, numbers):
    names = list("abcdef"[: len(numbers)])
    table = data.read(saved(tmp_path, cells), names=names, separator=";")
    assert values(table, data.Numbers(names)) == [numbers]


@pytest.mark.parametrize("cell", ["(3", "-3-", "1.2.3", "1,23,4", "1 2", "$", "2024-03", "1,250"])
def test_what_only_resembles_a_number_is_refused(tmp_path, cell):
    with pytest.raises(data.DataError, match="line 2: a is"):
        values(data.read(saved(tmp_path, f"a;b\n{cell};x\n")), data.Numbers("a"))


def texts(path, **options):
    return [list(row.values()) for row in data.load(data.read(path, **options)).to_pylist()]


def test_quotation_marks_in_unquoted_tsv_are_text(tmp_path):
    path = saved(tmp_path, 'a\tb\n1\t"Fine\n2\tdull"\n3\t"So" she said\n4\t5" wide\n')
    assert [b for _, b in texts(path)] == ['"Fine', 'dull"', '"So" she said', '5" wide']


def test_with_no_separator_each_line_is_a_cell(tmp_path):
    path = saved(tmp_path, '{a, b\n\n"c\td\n')
    assert texts(path, separator="") == [["{a, b"], ['"c\td']]


@pytest.mark.parametrize("separator", ",;|")
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_any_text_survives_the_cuts_between_blocks(tmp_path, monkeypatch, separator, ending):
    monkeypatch.setattr("headrace.trainer.data.files.BLOCK_BYTES", 64)
    rng, pieces = random.Random(0), ['"', separator, "\n", "\r\n", " ", "é", "x", '""']
    written = [
        [str(k), *("".join(rng.choices(pieces, k=rng.randrange(30))) for _ in "ab")]
        for k in range(300)
    ]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows(["kab", *written])
    assert texts(saved(tmp_path, text.getvalue()), separator=separator) == written


def test_nested_keys_are_columns(tmp_path):
    nested = [{"user": {"age": 30, "name": "a"}}, {"user": None}]
    text = "".join(json.dumps(row) + "\n" for row in nested)
    for content in (text, " " + text, parquet(pa.Table.from_pylist(nested))):
        assert values(saved(tmp_path, content), data.Numbers("user.age")) == [[30], [0]]


def test_a_folder_a_pattern_and_a_list_give_files_in_natural_order(tmp_path):
    (tmp_path / "more").mkdir()
    paths = [
        saved(tmp_path, "n,x\n1,a\n", "day_2.csv"),
        saved(tmp_path, "x;N\n", "day_3.csv"),
        saved(tmp_path, parquet(pa.table({"n": [2]})), "day_10.parquet"),
        saved(tmp_path, '{"n": 3}', "more/day_1.json"),
    ]
    saved(tmp_path, "done", "_SUCCESS")
    saved(tmp_path, "", "empty.csv")
    for source in (tmp_path, f"{tmp_path}/**/day_*", paths):
        assert values(source, data.Integers("n")) == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "has no rows"),
        ("label,price,user,city\n", "has no rows"),
        (CSV.partition("\n")[2], r"no column 'label', only \['1', '1.5'.*pass names="),
        (CSV.replace("user", "LABEL").replace("label", "Label"), "2 columns named 'label'"),
        (CSV + "1,2,3\n", "table, line 6: it has 3 cells, but there are 4 columns"),
        (CSV + "1,2,3,a,b\n", "line 6: it has 5 cells.* holds ',' needs quotes"),
        (CSV + '1,2,3,"a\n0,2,3,"b"\n', "line 6: a quotation mark opens a cell"),
        (CSV + '1,2,3,"cut', "line 6: a quotation mark opens a cell"),
        (CSV + "\r\n\n1,2 kg,3,a\n", r"line 8: price is '2 kg', which is not a finite number"),
        (CSV + "1,1e39,3,a\n", "line 6: price is '1e39'"),
        (
            CSV.replace("1.5", "2") + '1,"1,250",3,a\n',
            "line 6: price is '1,250', whose marks are ambiguous; pass decimal=",
        ),
        (CSV + "2,1,3,a\n", r"line 6: label is '2', which is not among the classes \['0', '1'\]"),
        (CSV + ",1,3,a\n", "line 6: label is empty, but every row needs a label"),
        (CSV.encode("cp1252"), "line 2: it is not UTF-8 text.*encoding="),
        (CSV.encode("utf-16-le"), "pass encoding='utf-16-le'"),
        (JSON + '{"label": 1,\n', "line 4: it is not JSON"),
        ("# exported\n" + JSON, "line 1: it is not JSON"),
        (JSON + "null\n", "line 4: it is not a JSON object"),
        (JSON.encode() + b'{"label": 1, "city": "\xe9"}\n', "line 4: it is not UTF-8"),
        (JSON + '{"label": 1, "user": [1]}\n', "has list.* in 'user', where a single value"),
        (json.dumps(ROWS), "is a JSON array"),
        (json.dumps(ROWS[0], indent=1), "a whole JSON object.* on each line"),
        (parquet(pa.table(COLUMNS | {"label": [1, 0, 5]})), "table, row 3: label is '5'"),
        (parquet(pa.table(COLUMNS))[:-20], "cut short"),
        (SAVED["gzip"][:-4], "cut short"),
        (SAVED["zstd"][:-4], "cut short"),
        (SAVED["xz"][:-4], "cut short"),
        (SAVED["bz2"][:-4], "cut short"),
        (b"PK\3\4", "zip archive or a workbook"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, content, complaint):
    with pytest.raises(data.DataError, match=complaint):
        result(saved(tmp_path, content))


def test_only_regular_files_are_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\*"):
        data.read(tmp_path / "absent*")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(data.DataError, match="must be a regular file"):
        data.read(tmp_path / "pipe")


def test_a_row_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.trainer.data.files.BLOCK_BYTES", 64)
    monkeypatch.setattr("headrace.trainer.data.files.LONGEST_ROW", 1000)
    with pytest.raises(data.DataError, match="line 3: it is over 1,000 bytes"):
        data.read(saved(tmp_path, "a,b\n1,2\n" + "x" * 5000))
