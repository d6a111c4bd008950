"""Models with hash tables, and things that scripts do with them alone or as a rank of a launch."""

import os
from functools import partial

import numpy as np

import headrace as hr
from headrace import layers, optimizer

from support.scenarios import share_of

EXTREMES = [-(1 << 63), (1 << 63) - 1, -1, 0, 1 << 32, (1 << 53) + 1, 1 << 53]
POOL = np.append(EXTREMES, np.random.default_rng(0).integers(-(1 << 63), (1 << 63) - 1, 20_000))
# The first cap makes three buckets and the second two, which some servers then have none of.
LIMITS = {
    "free": {},
    "capped": {"max_rows": 3100},
    "choosy": {"admit_after": 2, "evict_after": 4, "max_pending": 2048, "padding_idx": -1},
}
ADAM = optimizer.Adam(0.05, epsilon=1e-4)


def samples(count, seed=0):
    """(history, two slots, label). The first of the pool come often. A history may be empty."""
    rng = np.random.default_rng(seed)

    def ids(size):
        return POOL[(rng.random(size) ** 3 * len(POOL)).astype(int)].tolist()

    return [(ids(rng.integers(40)), ids(2), [rng.random()]) for _ in range(count)]


def start(limits=LIMITS, rule=ADAM, height=None, **options):
    """A Trainer with a table for each of `limits`, a function from samples to a feed, the score."""
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        history = layers.data("history", [1], dtype="int64", lod_level=1)
        slots, label = layers.data("slots", [2], dtype="int64"), layers.data("label", [1])
        parts = []
        for name, given in limits.items():
            embed = partial(layers.embedding, size=[height, 4], param_attr=name, **given)
            parts += [layers.sequence_pool(embed(history), "sum"), layers.flatten(embed(slots))]
        score = layers.fc(layers.concat(parts, 1), 1, param_attr="w", bias_attr="b")
        loss = layers.mean(layers.square(score - label))
        return hr.Trainer(loss, rule, **options), hr.DataFeeder([history, slots, label]).feed, score


def take_steps(trainer, feed, steps, size=64):
    for step in steps:
        trainer.step(feed(share_of(trainer, samples(size, step))))


def contents(parameters):
    """Each matrix, and each table's rows with their ids beside them."""
    found = {}
    for name, value in parameters.items():
        if isinstance(value, np.ndarray):
            found[name] = value
        else:
            found[f"{name}@ids"] = value.ids()
            found[name] = value[found[f"{name}@ids"]]
    return found


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=1e-3, atol=2e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], value, name)


def admin():
    return hr.Admin(os.environ["HEADRACE_JOB_DIR"])
