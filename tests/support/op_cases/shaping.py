"""Ops that rearrange elements."""

from functools import partial

import numpy as np

import headrace as hr
from headrace import layers as L

from support.checking import Fixed, normal, with_lod
from support.op_cases.case import (
    CUBE,
    NESTED,
    SMALL,
    Case,
    Composed,
    X,
    Y,
    raw,
)

IDS, TABLE = hr.create_lod_tensor([[4, 1, 4], [0]], [[3, 1]]), Fixed(normal(5, 3))


def slices(x):
    return x[:, 1:, -1], x[-1], x[1:9, None, ..., ::-2], x[::-1, :0]


def size(x, axis):
    return L.shape(x)[axis]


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
    Case("transpose", lambda x: (L.transpose(x, [2, 0, 1]), L.transpose(x, [1, 0, 2])),
         lambda x: (x.transpose(2, 0, 1), x.transpose(1, 0, 2)), CUBE),
    Composed("squeeze", lambda x: L.squeeze(x, [1, 2]), lambda x: x[:, 0], X[:, None]),
    Composed("unsqueeze", lambda x: L.unsqueeze(x, [1, -1]), lambda x: x[:, None, :, None], X),
    Composed("flatten", lambda x: L.flatten(x, 2), lambda x: x.reshape(6, 4), CUBE),
    Composed("stack", lambda *xs: L.stack(xs, 1), lambda *xs: np.stack(xs, 1), X, Y),
    Composed("expand", lambda x: L.expand(x, [2, 1, 3]), lambda x: np.tile(x, [2, 1, 3]), CUBE),
    Composed("expand_as", L.expand_as, lambda x, y: np.tile(x, [3, 2]), Fixed(X[:1, :2]), Y),
    Composed("pad", lambda x: L.pad(x, [1, 0, 1, 2], 7),
             lambda x: np.pad(x, [(1, 0), (1, 2)], constant_values=7), X),
    Composed("shape", L.shape, lambda x: np.array(x.shape), CUBE),
    Composed("slice", slices, slices, CUBE),
    Composed("gather", L.gather, lambda x, i: x[i], X, np.array([2, 0, 2, 2])),
    Composed("gather_nd", L.gather_nd, lambda x, i: x[*i.T], CUBE,
             np.array([[1, 2], [0, 1], [1, 2]])),
    Composed("index_sample", L.index_sample, partial(np.take_along_axis, axis=1),
             X, np.array([[3, 3], [0, 1], [2, 0]])),
    Composed("scatter", lambda *a: (L.scatter(*a), L.scatter(*a, overwrite=False)),
             lambda x, i, u: (np.stack([u[1], x[1], u[2]]), np.stack([u[1], x[1], u[0] + u[2]])),
             X, np.array([2, 0, 2]), Y),
    Composed("one_hot", partial(L.one_hot, depth=4), lambda i: np.eye(4)[i[:, 0]], SMALL.T),
    Composed("where_index", lambda x: L.where(x > 0), lambda x: np.argwhere(x > 0), X),
    Composed("tril_triu", lambda x: (L.tril(x), L.triu(x, 1)),
             lambda x: (np.tril(x), np.triu(x, 1)), CUBE),
    Composed("range", lambda: (L.range(2, 9, 3, "int32"), L.range(1, 0, -0.25, "float64")),
             lambda: (np.arange(2, 9, 3), np.arange(1, 0, -0.25))),
    Composed("fill_sized", lambda x: (x + L.ones(L.shape(x), x.dtype),
                                      L.fill_constant([2, size(x, 0)], "int64", 7)),
             lambda x: (x + 1, np.full((2, 3), 7)), X),
    Composed("reshape_sized", lambda x: (L.reshape(x, [size(x, 2), 0, -1]),
                                         L.reshape(L.flatten(x), [-1, 3, 4], L.shape(x))),
             lambda x: (x.reshape(4, 3, 2), x), CUBE),
    Composed("expand_sized", lambda x: L.expand(x, [1, size(x, 0)]), lambda x: np.tile(x, 3), X),
    Composed("slice_sized", lambda x: (L.slice(x, [1, 2], [1, -size(x, 0)], [9, size(x, 1)]),
                                       x[:, :, size(x, 0)::-2]),
             lambda x: (x[:, 1:, -2:3], x[:, :, 2::-2]), CUBE),
    Composed("range_sized", lambda x: L.range(size(x, 1), -3, -2, "int32"),
             lambda x: np.arange(4, -3, -2), X),
]
# fmt: on
