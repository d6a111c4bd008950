"""Ops that rearrange elements."""

import numpy as np

import headrace as hr
from headrace import layers as L

from support.checking import Fixed, normal, with_lod
from support.op_cases.case import CUBE, NESTED, Case, X, Y, raw

IDS, TABLE = hr.create_lod_tensor([[4, 1, 4], [0]], [[3, 1]]), Fixed(normal(5, 3))


# fmt: off
CASES = [
    Case("concat", lambda *xs: L.concat(xs, -1), lambda *xs: np.hstack(xs), X, Y[:, :2]),
    Case("concat batches", lambda *xs: L.concat(xs), lambda *xs: np.vstack(xs), X, Y[:2]),
    Case("concat sequences", lambda x: L.concat([x, x]),
         lambda x: x.take(np.tile(range(4), 2)), NESTED),
    Case("split", lambda x: L.split(x, [1, -1], 1), lambda x: np.split(x, [1], 1), CUBE),
    Case("reshape", lambda x: L.reshape(x, [-1, 0, 8]), lambda x: x.reshape(1, 3, 8), CUBE),
    Case("lookup_table", raw("lookup_table"),
         lambda w, ids: with_lod([w[ids.data[:, 0]]], ids.levels), TABLE, IDS),
    Case("lookup_table sparse padded", raw("lookup_table", is_sparse=True, padding_idx=1),
         lambda w, ids: w[ids] * (ids != 1)[..., None], TABLE, np.array([[4, 1], [0, 4]])),
]
# fmt: on
