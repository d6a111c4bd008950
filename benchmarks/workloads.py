"""The workloads: their sizes, and seeded batches that are the same for every system.

This file, and the others that Fluid 1.8.5 imports, must run on Python 3.7.
"""

from dataclasses import dataclass, replace

import numpy as np

SLOTS, DENSE_FEATURES = 26, 13


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int  # Of each trainer.
    hidden: int
    optimizer: str
    rate: float
    steps: int  # How many a round has. Each has a batch of its own, as in real training.
    depth: int = 0  # Layers of `hidden` units between the model's features and its classes.
    classes: int = 2
    rows: int = 0  # The size of its table, if it has one.
    width: int = 0
    length: int = 0  # The median length of its sequences, if it has any.
    shape: tuple = ()  # That of a sample's dense input, if it has one.

    def scaled(self, batch=1, width=1):
        """With larger batches or wider layers. It has fewer steps, and a rate that stays stable."""
        steps = self.steps if batch == width == 1 else max(self.steps // 4, 1)
        sizes = {"hidden": self.hidden * width, "width": self.width * width}
        return replace(self, batch=self.batch * batch, steps=steps, rate=self.rate / width, **sizes)

    def batches(self, count, seed=0):
        """Dicts of arrays. With `lengths`, `ids` holds that many sequences end to end."""
        rng = np.random.default_rng(seed)
        return [self._batch(rng) for _ in range(count)]

    def matmul_flops(self):
        """For one sample of `ctr` or `mlp`, forward and backward."""
        sizes = [SLOTS * self.width + self.shape[0], *[self.hidden] * self.depth, self.classes]
        weights = sum(sizes[k] * sizes[k + 1] for k in range(len(sizes) - 1))
        return 6 * weights - 2 * self.shape[0] * self.hidden  # The dense input needs no gradient.

    def _batch(self, rng):
        batch = {"label": rng.integers(self.classes, size=self.batch)}
        if self.length:  # Spread as the lengths of film reviews are.
            lengths = self.length * rng.lognormal(0, 0.65, self.batch).clip(0.05, 5.25)
            batch["lengths"] = np.ceil(lengths).astype(np.int64)
            batch["ids"] = self._ids(rng, batch["lengths"].sum())
        elif self.rows:
            batch["ids"] = self._ids(rng, (self.batch, SLOTS))
        if self.shape:
            batch["dense"] = rng.random((self.batch, *self.shape), np.float32)
        return batch

    def _ids(self, rng, shape):
        """Their frequency falls as 1/rank, and the frequent ones are scattered over the table."""
        ranks = np.exp(rng.uniform(0, np.log(self.rows), shape)).astype(np.int64)
        return ranks * 2654435761 % self.rows


def padded(batch):
    """A batch's sequences as the rows of one matrix, filled up with zeros."""
    lengths = batch["lengths"]
    matrix = np.zeros((len(lengths), lengths.max()), np.int64)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = batch["ids"]
    return matrix


_LSTM = Workload("lstm", 32, 32, "adam", 0.002, 40, rows=65535, width=32, length=190)
_BOW = Workload("bow", 128, 64, "adagrad", 0.05, 150, 1, rows=100_000, width=64, length=190)
_CTR = Workload(
    "ctr", 512, 400, "adagrad", 0.01, 100, 3, rows=1_000_001, width=16, shape=(DENSE_FEATURES,)
)
_MLP = Workload("mlp", 128, 1024, "momentum", 0.01, 100, 2, classes=10, shape=(784,))
WORKLOADS = {workload.model: workload for workload in (_LSTM, _BOW, _CTR, _MLP)}

_TEXT = replace(_LSTM, hidden=128, width=128, rows=10_000, length=25, steps=4)
_IMAGES = replace(_MLP, model="conv", batch=64, depth=0, steps=3)
# Other sizes and other models. A round of each is short, since there are many.
SWEEP = {
    "mlp, width 16, batch 1": replace(_MLP, hidden=16, batch=1, rate=0.001, steps=300),
    "mlp, width 16, batch 4096": replace(_MLP, hidden=16, batch=4096, steps=8),
    "mlp, width 128, batch 32": replace(_MLP, hidden=128, batch=32),
    "mlp, width 1024, batch 1": replace(_MLP, batch=1, rate=0.001, steps=30),
    "mlp, width 1024, batch 16": replace(_MLP, batch=16, steps=20),
    "mlp, width 1024, batch 4096": replace(_MLP, batch=4096, steps=1),
    "bow, width 16, batch 1": replace(_BOW, hidden=16, width=16, batch=1),
    "bow, width 16, batch 4096": replace(_BOW, hidden=16, width=16, batch=4096, steps=1),
    "bow, width 1024": replace(_BOW, hidden=1024, width=1024, rows=20_000, rate=0.001, steps=1),
    "ctr, batch 1": replace(_CTR, batch=1, steps=50),
    "ctr, batch 4096": replace(_CTR, batch=4096, steps=1),
    "26 separate tables": replace(_CTR, model="tables", rows=40_000, hidden=64, steps=10),
    "lstm, width 16, batch 1": replace(_TEXT, hidden=16, width=16, batch=1, steps=50),
    "lstm, width 128": _TEXT,
    "lstm, width 128, batch 1": replace(_TEXT, batch=1, steps=20),
    "lstm, width 32, batch 1024": replace(_TEXT, hidden=32, width=32, batch=1024, steps=1),
    "lstm, width 1024": replace(_TEXT, hidden=1024, width=256, batch=16, length=10, steps=1),
    "gru": replace(_TEXT, model="gru"),
    "stacked and reversed lstm": replace(_TEXT, model="stacked", steps=2),
    "hand-built While": replace(_LSTM, model="while", steps=2),
    "attention in a loop": replace(_TEXT, model="attention", hidden=64, width=64, steps=1),
    "sequence_conv": replace(_TEXT, model="text_cnn"),
    "conv2d, 28 x 28 x 1": replace(_IMAGES, hidden=16, shape=(1, 28, 28)),
    "conv2d, 32 x 32 x 3": replace(_IMAGES, hidden=64, shape=(3, 32, 32), steps=1),
    "10,000-way softmax": replace(_MLP, hidden=128, depth=1, classes=10_000, steps=5),
    "500 small parameters": replace(_MLP, model="deep", hidden=16, batch=32, depth=0, steps=5),
}
DEEP_LAYERS = 248  # With the first and the last, each a weight and a bias, they make 500.
