"""The click example, on generated rows and on small files."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from support.jobs import run
from support.tables import saved

EXAMPLE = Path(__file__).parents[2] / "examples" / "ctr.py"


def scores(job):
    assert job.code == 0, job.stderr
    return json.loads(job.stdout.splitlines()[-1])


def test_with_no_files_it_learns_from_generated_rows_and_says_so(tmp_path):
    job = run(tmp_path, EXAMPLE)
    assert "generated" in job.stderr
    assert scores(job)["auc"] > 0.75


def criteo(rows, seed):
    """The first count and the last category tell the label, but not always."""
    rng = np.random.default_rng(seed)
    for count, category, noise in rng.integers(8, size=(rows, 3)).tolist():
        label = int(count + category + noise > 10)
        yield "\t".join([f"{label}", f"{count}", *[""] * 37, f"{category * 0x1111:08x}"]) + "\n"


@pytest.mark.long
def test_raw_criteo_logs_are_learned_alone_and_in_both_modes(tmp_path):
    text = "".join([*criteo(2000, 0), "1\tcut short\n"])
    train = saved(tmp_path, gzip.compress(text.encode()), "train.gz")
    test = saved(tmp_path, "".join(criteo(301, 1)), "test.txt")
    arguments = "--train", train, "--test", test, "--skip-bad-rows", 1, "--epochs", 10
    alone = scores(run(tmp_path, EXAMPLE, *arguments))
    assert alone["auc"] > 0.85
    assert (alone["train"], alone["test"], alone["skipped"]) == (2000, 301, 1)
    launched = scores(run(tmp_path, EXAMPLE, *arguments, trainers=2, pservers=2))
    assert launched == pytest.approx(alone, abs=1e-3)
    stale = scores(run(tmp_path, EXAMPLE, *arguments, trainers=2, options=["--mode", "async"]))
    assert stale["auc"] > 0.85


@pytest.mark.long
def test_another_table_needs_only_the_name_of_its_label(tmp_path):
    rng = np.random.default_rng(0)
    tags = [rng.choice(30, rng.integers(5)).tolist() for _ in range(1000)]
    rows = [
        {
            "id": f"r{k}",
            "tags": x,
            "price": k % 7 / 2,
            "Bought": "yes" if 3 in x or 4 in x else "no",
        }
        for k, x in enumerate(tags)
    ]
    path = saved(tmp_path, "\n".join(map(json.dumps, rows)))
    job = run(tmp_path, EXAMPLE, "--train", path, "--label", "bought")
    assert scores(job)["auc"] > 0.9
    assert "a click is bought = yes" in job.stderr


@pytest.mark.parametrize(
    ("label", "complaint"),
    [(["--label", "city"], "'city' must have two classes, but has 5"), ([], "pass --label")],
)
def test_a_wrong_or_missing_label_is_named(tmp_path, label, complaint):
    path = saved(tmp_path, "y,city\n" + "".join(f"{k % 2},c{k % 5}\n" for k in range(99)))
    job = run(tmp_path, EXAMPLE, "--train", path, *label)
    assert job.code == 1
    assert complaint in job.stderr
