"""The sentiment example, on small files."""

import json
import random
from pathlib import Path

import pytest

from support.jobs import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "sentiment.py"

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


def test_a_test_label_that_was_never_trained_on_is_named(tmp_path):
    (tmp_path / "a").write_text("label,text\npos,fine\nneg,dull\n")
    (tmp_path / "b").write_text("label,text\npositive,fine\n")
    job = run(tmp_path, EXAMPLE, "--train", tmp_path / "a", "--test", tmp_path / "b")
    assert job.code == 1
    assert "'positive' is not among the training labels" in job.stderr
