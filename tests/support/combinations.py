"""Seeded draws of optimizer, clip, regularizer, schedule, loss, sparsity and batch split.

The models are in float64, so that "equal to rounding" leaves no room for a small mistake.
"""

import random
from dataclasses import dataclass, fields, replace
from itertools import pairwise

import numpy as np

import headrace as hr
from headrace import clip, layers, optimizer, regularizer

from support.training_cases import ROWS, samples

STEPS = 6
METHODS = {
    "sgd": optimizer.SGD,
    "momentum": lambda rate, **kw: optimizer.Momentum(rate, 0.9, **kw),
    "nesterov": lambda rate, **kw: optimizer.Momentum(rate, 0.9, use_nesterov=True, **kw),
    "adagrad": optimizer.Adagrad,
    "decayed adagrad": optimizer.DecayedAdagrad,
    "adam": optimizer.Adam,
    "adamw": lambda rate, **kw: optimizer.AdamW(rate, weight_decay=0.1, **kw),
    "adamax": optimizer.Adamax,
    "rmsprop": optimizer.RMSProp,
    "centered": lambda rate, **kw: optimizer.RMSProp(rate, momentum=0.5, centered=True, **kw),
    "adadelta": lambda rate, **kw: optimizer.Adadelta(rate, 1e-3, **kw),
    "ftrl": lambda rate, **kw: optimizer.Ftrl(rate, 1e-4, 0.1, **kw),
}
CLIPS = {
    "none": None,
    "value": clip.GradientClipByValue(0.05),
    "value without 0": clip.GradientClipByValue(0.1, 0.01),
    "norm": clip.GradientClipByNorm(0.1),
    "global norm": clip.GradientClipByGlobalNorm(0.2),
    "global norm of some": clip.GradientClipByGlobalNorm(0.1, need_clip=lambda p: p.name < "u"),
}
REGULARIZERS = {"none": None, "l1": regularizer.L1Decay(0.01), "l2": regularizer.L2Decay(0.1)}
SCHEDULES = {
    "constant": lambda: 0.05,
    "exponential": lambda: layers.exponential_decay(0.1, 2, 0.5, staircase=True),
    "piecewise": lambda: layers.piecewise_decay([2, 3], [0.1, 0, 0.05]),
    "warm-up": lambda: layers.linear_lr_warmup(layers.cosine_decay(0.1, 1, 9), 2, 0, 0.1),
    "noam": lambda: layers.noam_decay(64, 3),
}
# Each takes the samples' costs, the tokens' costs, the samples' weights and a parameter.
LOSSES = {
    "mean": lambda costs, *_: layers.mean(costs),
    "token mean": lambda _, tokens, *__: layers.mean(tokens),
    "sum": lambda costs, *_: layers.reduce_sum(costs),
    "ratio": lambda costs, _, w, __: layers.reduce_sum(w * costs) / layers.reduce_sum(w),
    "two means": lambda costs, tokens, *_: layers.mean(costs) + layers.mean(tokens),
    "penalty": lambda costs, _, __, p: layers.mean(costs) + layers.reduce_sum(p * p) * 0.01,
}
_CHOICES = {
    "method": METHODS,
    "table_method": [None] * len(METHODS) + list(METHODS),
    "clip": CLIPS,
    "regularizer": REGULARIZERS,
    "schedule": SCHEDULES,
    "loss": LOSSES,
    "sparse": [True, True, False],
    "lazy": [True, False, False],
    "sliced": [True, False],
    "accumulate": [1, 1, 2, 3],
    "trainers": [1, 2, 2, 3],
    "servers": [1, 2, 2, 3, 3],
}


@dataclass(frozen=True)
class Combination:
    method: str = "sgd"
    table_method: str | None = None  # An optimizer of the table's own.
    clip: str = "none"
    regularizer: str = "none"
    schedule: str = "constant"
    loss: str = "mean"
    sparse: bool = True
    lazy: bool = False
    sliced: bool = False
    accumulate: int = 1
    trainers: int = 2
    servers: int = 2
    seed: int = 0

    @staticmethod
    def draw(seed):
        """Each choice is dealt from a shuffled deck, so a few seeds in a row cover all of them."""
        chosen = {}
        for field in fields(Combination)[:-1]:
            deck = list(_CHOICES[field.name])
            random.Random(f"{field.name} {seed // len(deck)}").shuffle(deck)
            chosen[field.name] = deck[seed % len(deck)]
        return Combination(**chosen, seed=seed)

    @property
    def reference(self):
        """What one process trains to compare with. It is dense wherever that must not matter."""
        return replace(self, sparse=self.sparse and self.lazy)

    def model(self, width=3):
        """A feeder and the loss. `width` is that of a square matrix in the middle."""
        words = layers.data("words", [1], dtype="int64", lod_level=1)
        x, label = layers.data("x", [3], dtype="float64"), layers.data("label", [1], dtype="int64")
        rows = layers.embedding(words, [ROWS, 2], self.sparse, param_attr="table", dtype="float64")
        mixed = layers.fc([layers.sequence_pool(rows, "sum"), x], width)
        hidden = layers.fc(mixed, width, param_attr="wide")
        wide = hr.default_main_program().global_block().var("wide")
        y = layers.cast(label, "float64")
        costs = layers.square(layers.fc(hidden, 1) - y)
        tokens = layers.square(layers.fc(rows, 1) - 1.0)
        return hr.DataFeeder([words, x, label]), LOSSES[self.loss](costs, tokens, y + 0.25, wide)

    def optimizer(self):
        rate = SCHEDULES[self.schedule]()
        rules = {"grad_clip": CLIPS[self.clip], "regularization": REGULARIZERS[self.regularizer]}
        if self.table_method:
            own = METHODS[self.table_method](0.1, lazy_mode=self.lazy)
            chosen = optimizer.PerParameter({"tab*": own}, METHODS[self.method](rate), **rules)
        else:
            chosen = METHODS[self.method](rate, lazy_mode=self.lazy, **rules)
        return optimizer.GradientMerge(chosen, self.accumulate)

    def shares(self, rank, trainers):
        """Of each step's batch. Many are empty, and some batches leave most rows out."""
        rng = np.random.default_rng(self.seed)
        for _ in range(STEPS):
            ids = rng.choice(ROWS, rng.choice([1, 4, ROWS]), replace=False)
            size = rng.integers(self.loss == "ratio", 8)  # A ratio of two empty sums is NaN.
            batch, cuts = samples(size, rng.integers(999), ids), rng.random(3)
            bounds = [0, *sorted(np.rint(cuts[: trainers - 1] * len(batch)).astype(int)), None]
            yield batch[slice(*list(pairwise(bounds))[rank])]

    def train(self):
        """With a `Trainer`, alone or under a launch. Returns the parameters before and after."""
        with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
            feeder, loss = self.model(width=130 if self.sliced else 3)
            trainer = hr.Trainer(loss, self.optimizer())
        with trainer:
            before = dict(trainer.parameters)
            for share in self.shares(trainer.rank, trainer.world_size):
                trainer.step(feeder.feed(share))
            return before, dict(trainer.parameters)


def assert_equal_to_rounding(found, expected, context=""):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert np.isfinite(value).all(), f"{name} of {context}"
        np.testing.assert_allclose(found[name], value, 1e-7, 1e-8, err_msg=f"{name} of {context}")
