"""The recommender example, on small files."""

import numpy as np
import pytest

import headrace as hr

from support.example_scripts import imported, scores_alone_and_launched

recommender = imported("recommender")
CLEAN = [(f"{k}", f"{k + 7}") for k in range(5)], 2.5  # The pairs, and their mean rating.


@pytest.mark.long
def test_it_learns_tastes_alone_and_ends_the_same_under_a_launch(tmp_path):
    """Users and items are of two kinds, so no user's or item's mean says anything."""
    pairs = np.argwhere(np.ones((40, 50)))
    lines = [f"{user}\t{item}\t{4 - (user + item) % 2 * 2}\t0\n" for user, item in pairs]
    (tmp_path / "u.data").write_text("".join(lines))
    alone, launched = scores_alone_and_launched(tmp_path, recommender, tmp_path)
    assert alone["rmse"] < 0.3  # The mean would score 1.
    assert (alone["train"], alone["test"]) == (1600, 400)
    assert launched == pytest.approx(alone, 1e-3)


def read(tmp_path, content):
    (tmp_path / "ratings").write_bytes(content if isinstance(content, bytes) else content.encode())
    table, columns = recommender.read_ratings(tmp_path / "ratings")
    [mean] = hr.data.standardized(table, hr.data.Numbers(columns[2])).mean
    users, items = ([x.strip() for x in hr.data.load(table)[k].to_pylist()] for k in columns[:2])
    return list(zip(users, items, strict=True)), mean


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{0}::{1}::{2}.5::978300760\n"),
        ("", "{0}\t{1}\t{2}.5\r"),
        ("user_id:token\titem_id:token\trating:float\n", "{0}\t{1}\t{2}.5\n\n"),
        ("\ufeffRating;MovieID;User ID\r\n", "{2},5;{1};{0}\r\n;;\r\n"),
        ('"",userId,movieId,rating\n', '"9", "{0}", "{1}", {2}.5\n"",userId,movieId,rating\n'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, header, line):
    assert read(tmp_path, header + "".join(line.format(k, k + 7, k) for k in range(5))) == CLEAN


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("a,b,c\n1,2,3\n", "line 1"),
        ("1,2,3\n\n1,2\n", "line 3"),
        ("1,2,3\n1,2,good\n", "line 2"),
        ("1,2,3\n1,2,3,5\n", "line 2.*4 cells.*3"),
        ("user,item,rating\n", "no rows"),
        ("é,2,3\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(tmp_path, content)
