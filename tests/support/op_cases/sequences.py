"""Pooling and rank tables."""

from functools import partial

import numpy as np

import headrace as hr
from headrace import layers as L

from support.checking import items, sequences, with_lod
from support.op_cases.case import (
    NESTED,
    RAGGED,
    Case,
    X,
    index,
)

RANKED = [2, 0, 3, 1]  # RAGGED's sequences by falling length.


def pool(kind, formula, x=RAGGED, pad_value=0.0):
    def reference(x):
        innermost = items(hr.LoDTensor(x.data, x.levels[-1:]))
        rows = [formula(s) if len(s) else np.full(3, pad_value) for s in innermost]
        return with_lod(rows, x.levels[:-1])

    build = partial(L.sequence_pool, pool_type=kind, pad_value=pad_value)
    return Case(f"sequence_pool {kind} {len(x.levels)}-level", build, reference, x)


def second_step(x):
    return L.array_read(L.lod_tensor_to_array(x, L.lod_rank_table(x)), index(1))


def there_and_back(x, level=0):
    table = L.lod_rank_table(x, level)
    return L.array_to_lod_tensor(L.lod_tensor_to_array(x, table), table)


# fmt: off
CASES = [
    pool("average", lambda s: s.mean(0)),
    pool("sum", lambda s: s.sum(0)),
    pool("sum", lambda s: s.sum(0), NESTED, pad_value=7.0),
    pool("sqrt", lambda s: s.sum(0) / np.sqrt(len(s))),
    pool("max", lambda s: s.max(0)),
    pool("last", lambda s: s[-1]),
    pool("first", lambda s: s[0], NESTED),
    Case("lod_rank_table", lambda x, y: L.reorder_lod_tensor_by_rank(y, L.lod_rank_table(x)),
         lambda x, y: y[[1, 0, 2]], sequences([2, 3, 2]), X),
    Case("reorder_lod_tensor_by_rank",
         lambda x: L.reorder_lod_tensor_by_rank(x, L.lod_rank_table(x)),
         lambda x: x.take(np.array(RANKED)), RAGGED),
    Case("max_sequence_len", lambda x: L.max_sequence_len(L.lod_rank_table(x)),
         lambda x: np.array([3]), RAGGED),
    Case("shrink_rnn_memory", lambda x, h: L.shrink_memory(h, index(1), L.lod_rank_table(x)),
         lambda x, h: h[:2], RAGGED, X),
    Case("lod_tensor_to_array", second_step, lambda x: x.data[[3, 1]], RAGGED),
    Case("lod_tensor_to_array nested", second_step,
         lambda x: with_lod([x.data[7:]], [[0, 0, 2]]), NESTED),
    Case("array_to_lod_tensor", there_and_back, lambda x: x, RAGGED),
    Case("array_to_lod_tensor nested", there_and_back, lambda x: x, NESTED),
    Case("array_to_lod_tensor inner level", partial(there_and_back, level=1), lambda x: x, NESTED),
]
# fmt: on
