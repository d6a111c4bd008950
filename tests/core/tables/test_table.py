"""The table itself, against dicts that follow the documented rules."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from headrace.core.tables.limits import Limits
from headrace.core.tables.mapped import Mapped
from headrace.core.tables.slots import buckets_of, hashes_of
from headrace.core.tables.table import Fill, HashTable

from support.hashed import POOL


class Plain:
    """Each dict holds (last step, value) for each key."""

    def __init__(self, limits):
        self.limits, self.rows, self.pending, self.step, self.evicted = limits, {}, {}, 0, 0
        self.buckets = dict(zip(POOL.tolist(), buckets_of(POOL, limits.buckets), strict=True))

    def add_one(self, keys):
        self.step += 1
        for key in keys:
            if key in self.rows:
                self.rows[key] = self.step, self.rows[key][1] + 1
            elif (steps := self.pending.pop(key, (0, 0))[1] + 1) >= self.limits.admit_after:
                self.rows[key] = self.step, 11
            else:
                self.pending[key] = self.step, steps
        self.evicted += self._trim(self.rows, self.limits.max_rows)
        self._trim(self.pending, self.limits.pending_cap)

    def _trim(self, held, cap):
        before, kept = len(held), Counter()
        for key in sorted(held, key=lambda key: (held[key][0], key), reverse=True):
            bucket = self.buckets[key]
            kept[bucket] += 1
            is_idle = self.step - held[key][0] >= (self.limits.evict_after or np.inf)
            if is_idle or (cap and kept[bucket] > (cap + bucket) // self.limits.buckets):
                del held[key]
        return before - len(held)


def table_of(limits, width=1):
    table = HashTable(limits)
    table.add_column("w", "float32", width, Fill(shift=10))
    return table


@pytest.mark.parametrize(
    "limits",
    [
        Limits(),
        Limits(max_rows=1),
        Limits(max_rows=4099),
        Limits(evict_after=1),
        Limits(evict_after=3),
        Limits(admit_after=3),
        Limits(admit_after=2, max_pending=2050),
        Limits(admit_after=2, evict_after=5, max_rows=2048),
    ],
    ids=str,
)
def test_rows_come_and_go_by_the_rules(limits):
    table, plain, rng = table_of(limits), Plain(limits), np.random.default_rng(0)
    for step in range(25):
        keys = POOL[np.unique((rng.random(3000 * (step != 9)) ** 2 * len(POOL)).astype(int))]
        table.apply(keys, {"w": table.read("w", keys, training=True) + 1})
        plain.add_one(keys.tolist())
        expected = [plain.rows.get(key, (0, 0))[1] for key in POOL.tolist()]
        assert_array_equal(table.read("w", POOL), expected)
        counts = [table.counts()[key] for key in ("rows", "pending", "evicted")]
        assert counts == [len(plain.rows), len(plain.pending), plain.evicted]
    assert sorted(table.keys_in(np.arange(limits.buckets))) == sorted(plain.rows)
    assert table.squares() == sum(value**2 for _, value in plain.rows.values())


def test_a_stream_of_new_ids_takes_bounded_memory():
    table, sizes = table_of(Limits(admit_after=2, max_rows=5000, max_pending=5000)), []
    for step in range(200):
        keys = np.arange(step * 1000, step * 1000 + 1500)  # A third of them will come again.
        table.apply(keys, {"w": table.read("w", keys, training=True)})
        sizes.append(table.counts()["bytes"])
    assert table.counts()["evicted"] > 90_000 < table.counts()["forgotten"]
    assert sizes[-1] < 1.05 * sizes[50]


def test_growing_keeps_every_row():
    table, keys = table_of(Limits(), 4), np.arange(300_000) << 32
    for part in np.split(keys, 30):
        table.assign(part, {"w": np.float32(part >> 32).repeat(4)})
    assert_array_equal(table.read("w", keys), (keys >> 32).repeat(4))


@pytest.mark.parametrize("cuts", [[], [1, 2, 5000]])
def test_a_table_in_files_finds_its_keys_and_no_others(cuts):
    keys = POOL[::2][np.argsort(hashes_of(POOL[::2].copy()))]
    parts = [(part, np.float32(part % 1000 + 1)) for part in np.split(keys, cuts)]
    found = Mapped("w", 1, np.dtype("float32"), parts).look(POOL)
    assert_array_equal(found, np.where(np.arange(len(POOL)) % 2, 0, POOL % 1000 + 1))
