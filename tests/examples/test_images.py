"""The image example, on small files."""

import gzip
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from support.jobs import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "images.py"


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


@pytest.fixture
def folder(tmp_path):
    """Noise, with a bright row at a height that is the label."""
    rng = np.random.default_rng(0)
    for part, count in (("train", 500), ("t10k", 30)):
        images, labels = rng.integers(100, size=(count, 6, 8)), rng.integers(3, size=count)
        images[range(count), labels] = 255
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{part}-labels.idx1-ubyte").write_bytes(idx(labels))
    return tmp_path


@pytest.mark.long
def test_it_learns_three_classes_under_a_launch(folder):
    job = run(folder, EXAMPLE, "--data", folder, trainers=2, pservers=1)
    assert job.code == 0, job.stderr
    scores = json.loads(job.stdout.splitlines()[-1])
    assert (scores["accuracy"], scores["test"]) == (1, 30)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda raw: raw[:-9], "ubyte.gz is damaged"),
        ("train-labels.idx1-ubyte", lambda raw: raw[:-1], r"499 values, but its header says \[500"),
        ("train-labels.idx1-ubyte", lambda raw: b"0,1,2", "not an IDX file of labels"),
        ("train-labels.idx1-ubyte", lambda raw: idx(np.ones(7)), "500 train images, but 7 labels"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        runpy.run_path(EXAMPLE)["load"](folder, "train")
