"""The four workloads: their sizes, and seeded batches that are the same for every system."""

from dataclasses import dataclass, replace

import numpy as np

SLOTS, DENSE_FEATURES, PIXELS = 26, 13, 784


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    hidden: int
    rate: float
    steps: int  # How many are timed. Each has a batch of its own, as in real training.
    rows: int = 0  # The size of its table, if it has one.
    width: int = 0
    classes: int = 2

    def scaled(self, batch=1, width=1):
        """With larger batches or wider layers. It has fewer steps, and a rate that stays stable."""
        steps = self.steps if batch == width == 1 else max(self.steps // 4, 1)
        sizes = {"hidden": self.hidden * width, "width": self.width * width}
        return replace(self, batch=self.batch * batch, steps=steps, rate=self.rate / width, **sizes)

    def batches(self, count, seed=0):
        """Dicts of arrays. With `lengths`, `ids` holds that many sequences end to end."""
        rng = np.random.default_rng(seed)
        return [self._batch(rng) for _ in range(count)]

    def _batch(self, rng):
        batch = {"label": rng.integers(self.classes, size=self.batch)}
        if self.name in ("lstm", "bow"):  # About as long as film reviews.
            batch["lengths"] = rng.lognormal(5.25, 0.65, self.batch).clip(10, 1000).astype(np.int64)
            batch["ids"] = self._ids(rng, batch["lengths"].sum())
        elif self.name == "ctr":
            batch["ids"] = self._ids(rng, (self.batch, SLOTS))
            batch["dense"] = rng.random((self.batch, DENSE_FEATURES), np.float32)
        else:
            batch["dense"] = rng.random((self.batch, PIXELS), np.float32)
        return batch

    def _ids(self, rng, shape):
        """Their frequency falls as 1/rank, and the frequent ones are scattered over the table."""
        ranks = np.exp(rng.uniform(0, np.log(self.rows), shape)).astype(np.int64)
        return ranks * 2654435761 % self.rows


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("lstm", batch=32, hidden=32, rate=0.002, steps=40, rows=65535, width=32),
        Workload("bow", batch=128, hidden=64, rate=0.05, steps=150, rows=100_000, width=64),
        Workload("ctr", batch=512, hidden=400, rate=0.01, steps=100, rows=1_000_001, width=16),
        Workload("mlp", batch=128, hidden=1024, rate=0.01, steps=100, classes=10),
    ]
}
