"""The sentiment example, on small files."""

import importlib.util
import json
import random
from pathlib import Path

import pytest

from support.jobs import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "sentiment.py"
spec = importlib.util.spec_from_file_location("sentiment", EXAMPLE)
sentiment = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sentiment)

TELLING = {"Bad": ["dull", "awful"], "good": ["warm", "superb"], "so-so": ["passable", "fair"]}
FILLER = ["the", "film", "was", "a", "plot", "and", "its", "cast"]


def reviews(count, seed):
    rng = random.Random(seed)
    for label, words in TELLING.items():  # So the file is sorted by label.
        for _ in range(count):
            text = [rng.choice(words), *rng.choices(FILLER, k=rng.randrange(6))]
            yield label, " ".join(rng.sample(text, len(text)))


def test_it_learns_three_classes_alone_and_ends_the_same_under_a_launch(tmp_path):
    train, test = tmp_path / "train.csv", tmp_path / "test.tsv"
    train.write_text("label,text\n" + "".join(f"{a},{b}\n" for a, b in reviews(100, 0)))
    test.write_text("text\tlabel\n" + "".join(f"{b} new\t{a}\n" for a, b in reviews(11, 1)))
    scores = []
    for topology in ({}, {"trainers": 2, "pservers": 2}):
        job = run(tmp_path, EXAMPLE, "--train", train, "--test", test, **topology)
        assert job.code == 0, job.stderr
        scores.append(json.loads(job.stdout.splitlines()[-1]))
    alone, launched = scores
    assert alone["accuracy"] > 0.95
    assert (alone["classes"], alone["test"]) == (["bad", "good", "so-so"], 33)
    assert launched == alone | {"loss": pytest.approx(alone["loss"], 0.01)}


def read(tmp_path, content):
    path = tmp_path / "texts"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sentiment.load(path, path)[0]


@pytest.mark.parametrize(
    "content",
    [
        'label,text\n1,"""Fine, café"\n0,"so\ndull"""\n',
        '\ufeffText;Label;\r\n"""Fine, café";1.0;\r\n;;\r\nso dull;0.0;\r\n\r\n',
        'Reviews\n\n"id", "label", "text"\n7, 1, "Fine, cafe\u0301"\n8, 0, "so dull"',
        'label\ttext\n1\t"Fine, café\n0\tso dull"\n',
        '"label"\t"text"\n"1"\t"Fine,\tcafé"\n"0"\t"so dull"\n',
        "label|text\r1|Fine, café\rlabel|text\r0|so dull\r",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [(["fine", ",", "café"], "1"), (["so", "dull"], "0")]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("1,fine\n", "header line"),
        ("label,text\n", "no rows"),
        ("label,text\n1,fine\n0,dull, and long\n", "line 3: it has 3 fields"),
        ('label,text\n1,"fine\n0,dull\n', "line 2.*quotes"),
        ("label,text\n,fine\n", "line 2: it has no label"),
        ("label,text\n1,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(tmp_path, content)


def test_without_a_test_file_a_fifth_of_each_part_of_a_sorted_file_is_held_back(tmp_path):
    path = tmp_path / "texts.csv"
    path.write_text("label,text\n" + "".join(f"{k // 50},w{k}\n" for k in range(100)))
    train, test = sentiment.load(path, None)
    assert (len(test), {label for _, label in test}) == (20, {"0", "1"})
    assert len({word for (word,), _ in train + test}) == len(train + test) == 100


def test_a_test_label_that_was_never_trained_on_is_named(tmp_path):
    (tmp_path / "a").write_text("label,text\npos,fine\nneg,dull\n")
    (tmp_path / "b").write_text("label,text\npositive,fine\n")
    job = run(tmp_path, EXAMPLE, "--train", tmp_path / "a", "--test", tmp_path / "b")
    assert job.code == 1
    assert "'positive' is not among the training labels" in job.stderr
