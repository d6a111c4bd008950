"""A model whose weights count how often each sample has been applied, on each of its shards."""

import numpy as np

import headrace as hr
from headrace import layers

COPIES = 6  # Rows for each sample. They are dealt by id, so any 1, 2 or 3 servers all get some.


def trainer(count, rate=1.0, **options):
    rows = layers.data("rows", [COPIES], dtype="int64")
    zeros = hr.ParamAttr("counts", initializer=hr.initializer.Constant(0))
    found = hr.embedding(rows, [count * COPIES, 1], is_sparse=True, param_attr=zeros)
    return hr.Trainer(-layers.reduce_sum(found), hr.optimizer.SGD(rate, **options))


def samples(count):
    return {"rows": np.arange(count * COPIES).reshape(count, COPIES)}


def feed(sample):
    return {"rows": np.arange(sample * COPIES, (sample + 1) * COPIES)[None]}


def counts(trainer):
    """For each sample, the one count that all of its rows have."""
    found = trainer.parameters["counts"].reshape(-1, COPIES)
    assert (found == found[:, :1]).all(), f"the shards differ: {found[np.ptp(found, 1) > 0]}"
    return found[:, 0].tolist()
