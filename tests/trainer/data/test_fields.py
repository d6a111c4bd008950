"""What each field makes of its cells."""

import hashlib
import json
import math

import numpy as np
import pytest

from headrace import data

from support.tables import bind, rows, saved, values


def plain_hash(space, text):
    value = int.from_bytes(hashlib.sha256(space.encode()).digest()[:8], "little")
    for byte in text.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        value = (value ^ value >> 33) * factor % 2**64
    return (value ^ value >> 33) >> 1


def test_an_id_is_a_fixed_function_of_its_space_and_text():
    table = {"a": ["x", "", "007", "1.5.0", "-3.0"], "b": ["x", "X", "7", ".0", "y"]}
    spelled = [("x", "x"), ("", "X"), ("007", "7"), ("1.5.0", ".0"), ("-3", "y")]
    expected = [[plain_hash("a", a), plain_hash("b", b)] for a, b in spelled]
    assert values(table, data.Ids(["a", "b"])) == expected
    assert values(table, data.Ids(["A", "b"], buckets=10)) == (np.array(expected) % 10).tolist()
    assert values(table, data.Ids(["a", "b"], space="s"))[0] == [plain_hash("s", "x")] * 2


@pytest.mark.parametrize(
    ("column", "separator"),
    [
        ([[4, 5, 6], [], None, [5]], ","),
        (["4, 5,6,", "", None, "5.0"], ","),
        (["['4', '5', '6']", "[]", "", "[5]"], ","),
        (["4  5 6", " ", "", "5"], " "),
    ],
)
def test_a_history_shares_its_ids_with_another_column(column, separator):
    [four], [five], [six] = values({"item": [4, 5, 6]}, data.Ids("item"))
    options = {"space": "item", "separator": separator}
    found = values({"seen": column}, data.IdList("seen", **options))
    assert found == [[four, five, six], [], [], [five]]
    found = values({"seen": column}, data.IdList("seen", last=2, **options))
    assert found == [[five, six], [], [], [five]]


def test_json_values_give_the_same_ids_whichever_way_they_are_parsed(tmp_path):
    lines = [json.dumps({"x": x, "y": [x]}) for x in (1.5, 7.0, 1e-7, 1e15, 1e30, 0.0, 123456.789)]
    for field in (data.Ids("x"), data.IdList("y")):
        by_arrow = values(saved(tmp_path, "\n".join(lines)), field)
        assert values(saved(tmp_path, "\n ".join(lines)), field) == by_arrow


def test_numbers_are_scaled_and_gaps_filled():
    table = {"a": ["3", "", "-1", "n/a"], "b": [True, False, None, True]}
    assert values(table, data.Numbers(["a", "b"], mean=[1, 0], deviation=2, missing=9)) == [
        [1, 0.5],
        [9, 0],
        [-1, 9],
        [9, 0.5],
    ]
    logs = values(table, data.Numbers("a", log=True))
    assert np.ravel(logs) == pytest.approx([math.log(4), 0, -math.log(2), 0])


def test_standardized_numbers_have_mean_0_and_deviation_1():
    table = data.read({"a": [1.0, 2, None, 9], "same": [0.1] * 4, "none": [""] * 4})
    found = np.array(values(table, data.standardized(table, data.Numbers(table.columns))))
    assert (found[[0, 1, 3], 0].mean(), found[[0, 1, 3], 0].std()) == pytest.approx((0, 1))
    assert np.allclose(found[:, 1:], 0)


def test_bins_cut_a_column_evenly_and_keep_gaps_apart():
    table = data.read({"a": [*range(8), None], "b": [0] * 9})
    edges = data.quantiles(table, ["a", "b"], 4)
    assert edges == [[2, 4, 6], [0]]
    a, b = np.transpose(values(table, data.Bins(["a", "b"], edges))).tolist()
    assert [a.index(x) for x in a] == [0, 0, 0, 3, 3, 5, 5, 7, 8]
    assert len(set(b)) == 1
    assert b[0] not in a


def test_integers_are_exact():
    table = {"a": [str(2**63 - 1), "-4", "+5.0", ""]}
    assert values(table, data.Integers("a", missing=0)) == [[2**63 - 1], [-4], [5], [0]]


def test_classes_are_counted_and_numbered_whatever_their_spelling():
    table = data.read({"y": ["Good", "bad ", "GOOD"], "n": ["10", "9.0", "9"]})
    assert list(data.classes(table, "y").items()) == [("bad", 1), ("good", 2)]
    assert list(data.classes(table, "n").items()) == [("9", 2), ("10", 1)]
    assert values(table, data.Label("y", ["good", "Bad"])) == [[0], [1], [0]]
    assert values(table, data.Label("n")) == [[10], [9], [9]]


def test_text_becomes_tokens():
    table = data.read({"t": ["The caf\u00e9, the \u201cCAFE\u0301\u201d!", "", "\u732b\u304c 2nd"]})
    words = data.vocabulary(table, data.Tokens("t"), 100, ["<unk>", "<s>"])
    assert words[:4] == ["<unk>", "<s>", "caf\u00e9", "the"]

    def spelled(*args, **options):
        return [
            [words[k] for k in row] for row in values(table, data.Tokens("t", *args, **options))
        ]

    assert spelled(words) == [
        ["the", "caf\u00e9", ",", "the", "caf\u00e9", "!"],
        [],
        ["\u732b", "\u304c", "2nd"],
    ]
    assert spelled(words[:3], first=2, start="<s>", end="<s>") == [
        ["<s>", "<unk>", "caf\u00e9", "<s>"],
        ["<s>", "<s>"],
        ["<s>", "<unk>", "<unk>", "<s>"],
    ]
    assert spelled(words, split="spaces", lower=False)[0] == ["<unk>", "<unk>", "the", "<unk>"]
    assert values({"t": [["A b", "c"]]}, data.Tokens("t")) == [
        [plain_hash("t", "a b"), plain_hash("t", "c")]
    ]


@pytest.mark.parametrize(
    ("field", "cell", "complaint"),
    [
        (data.Weight("a"), "-1", "a weight is a number from 0 up"),
        (data.Weight("a"), "", "a weight is a number from 0 up"),
        (data.Label("a"), "NA", "every row needs a label"),
        (data.Numbers("a"), "inf", "not a finite number"),
        (data.Integers("a"), "1.5", "not a whole number"),
        (data.Integers("a"), str(2**63), "not a whole number that int64 holds"),
    ],
)
def test_a_bad_cell_names_its_row(field, cell, complaint):
    with pytest.raises(data.DataError, match=f"row 2: a is .*{complaint}"):
        values({"a": ["1", cell]}, field)


def test_a_mapping_survives_json(tmp_path):
    path = saved(tmp_path, "yes;2,5;a b;1|2\nno;;b;\n")
    fields = {
        "label": data.Label("y", ["no", "yes"]),
        "x": data.Numbers("x", log=True, mean=np.array([1.0])),
        "bins": data.Bins("x", [[1.0]], buckets=50),
        "words": data.Tokens("t", ["?", "b"]),
        "seen": data.IdList("h", separator="|", last=1),
    }
    dataset = data.Dataset(data.read(path, names=["y", "x", "t", "h"]), fields)
    restored = data.restore(json.loads(json.dumps(dataset.mapping())), path)
    [before], [after] = bind(dataset).epoch(5), bind(restored).epoch(5)
    assert all(rows(before.feed[name]) == rows(after.feed[name]) for name in fields)
    assert bind(dataset).identity() == bind(restored).identity()


def test_a_whole_number_is_one_id_however_it_is_formatted():
    same = {"85,210": "85210", "-1,234,000.00": "-1234000", "7.0000": "7", "100.0": "100"}
    same |= {"1\N{NO-BREAK SPACE}250": "1250", "1'250": "1250"}
    other = ["1,23", "1234,567", "0,123", ",123", "a,123", "1,2,345", "-.0", "7.", "7.50", "000"]
    other += ["1.000", "1,000 000"]
    found = values({"a": [*same, *other]}, data.Ids("a"))
    assert found == [[plain_hash("a", text)] for text in (*same.values(), *other)]


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: data.Numbers({"a", "b"}), "columns must be in a fixed order"),
        (lambda: data.Label("a", {"x", "y"}), "classes must be in a fixed order"),
        (lambda: data.Tokens("a", {"x", "y"}), "vocabulary must be in a fixed order"),
        (lambda: data.Tokens("a", {"x": 7, "y": 3}), "the place that is its id"),
        (lambda: data.Label("a", "xy"), "a list of them"),
        (lambda: data.Numbers("a", deviation=0), "deviation cannot be 0"),
        (lambda: data.Numbers("a", mean=math.nan), "mean cannot be nan"),
        (lambda: data.Numbers("a", mean=[1, 2]), "one for each of"),
        (lambda: data.Bins("a", [[2, 1]]), "rising numbers for each"),
        (lambda: data.Bins("a", [1, 2]), "rising numbers for each"),
    ],
)
def test_settings_that_would_give_wrong_values_are_refused(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


def test_one_name_serves_for_a_list_of_columns():
    table = data.read({"label": [0, 1], "price": [1.5, 2.5]})
    assert data.features(table, ignore="label", numeric="price")["numbers"].columns == ("price",)
    assert data.load(table, "price").to_pydict() == {"price": [1.5, 2.5]}
