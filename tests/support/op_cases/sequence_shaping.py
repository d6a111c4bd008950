"""Ops that rearrange sequences, or mix the rows within each."""

from functools import partial

import numpy as np
from scipy import special

import headrace as hr
from headrace import layers as L

from support.checking import Fixed, items, normal, sequences, with_lod
from support.op_cases.case import CUBE, NESTED, RAGGED, Case, Composed, X, raw

FOUR_ROWS, OTHERS = normal(4, 2), sequences([1, 0, 0, 2], seed=1)
WORDS = hr.create_lod_tensor([[4, 1, 3], [2]], [[3, 1]])


def innermost(x):
    return items(hr.LoDTensor(x.data, x.levels[-1:]))


def each(formula):
    """A reference that applies `formula` to each innermost sequence, and keeps the LoD."""
    return lambda x, *rest: with_lod([formula(s, *rest) for s in innermost(x) if len(s)], x.levels)


def joined(*parts):
    return hr.create_lod_tensor(np.concatenate(parts), [[len(part) for part in parts]])


def shifted(s, by):
    return np.pad(s, [(4, 4), (0, 0)])[4 + by :][: len(s)]


def padded(x, fill, width):
    rows = [np.vstack([s, np.broadcast_to(fill, (width - len(s), 3))]) for s in innermost(x)]
    return hr.LoDTensor(np.array(rows), x.levels[:-1]), np.diff(x.levels[-1])


# fmt: off
CASES = [
    Composed("sequence_softmax", L.sequence_softmax,
             each(partial(special.softmax, axis=0)), NESTED),
    Composed("sequence_softmax large", lambda x: L.sequence_softmax(x - 200), each(special.softmax),
             sequences([2, 0, 3], width=1)),
    Case("sequence_conv", raw("sequence_conv", start=-2, length=4),
         each(lambda s, w: np.hstack([shifted(s, k) for k in range(-2, 2)]) @ w),
         RAGGED, Fixed(normal(12, 2))),
    Composed("row_conv", raw("row_conv"), each(lambda s, w: s * w[0] + shifted(s, 1) * w[1]),
             RAGGED, Fixed(normal(2, 3))),
    Composed("sequence_reverse", L.sequence_reverse, each(lambda s: s[::-1]), NESTED),
    Composed("sequence_expand", L.sequence_expand, lambda x, y: x.repeat([2, 0, 3, 1], 0),
             FOUR_ROWS, RAGGED),
    Composed("sequence_expand sequences", partial(L.sequence_expand, ref_level=0),
             lambda x, y: x.take(np.array([0, 1, 1, 1, 3, 3])), RAGGED, NESTED),
    Composed("sequence_expand_as", L.sequence_expand_as,
             lambda x, y: with_lod([x.repeat([2, 0, 3, 1], 0)], y.levels), FOUR_ROWS, RAGGED),
    Composed("sequence_concat", lambda x, y: L.sequence_concat([x, y, x]),
             lambda x, y: joined(*map(np.vstack, zip(items(x), items(y), items(x), strict=True))),
             RAGGED, OTHERS),
    Composed("sequence_concat nested", lambda x: L.sequence_concat([x, x]),
             lambda x: hr.LoDTensor((y := x.take(np.arange(4).repeat(2))).data,
                                    [y.levels[0][::2], y.levels[1]]), NESTED),
    Composed("sequence_slice", L.sequence_slice,
             lambda x, starts, sizes: with_lod([x.data[[0, 3, 4]]], [[0, 1, 1, 3, 3]]),
             RAGGED, np.array([[0], [0], [1], [1]]), np.array([[1], [0], [2], [0]])),
    Case("sequence_pad", lambda x: L.sequence_pad(x, 7), lambda x: padded(x, 7, 3), NESTED),
    Composed("sequence_pad with a row", partial(L.sequence_pad, maxlen=4), partial(padded, width=4),
             RAGGED, Fixed(normal(3))),
    Composed("sequence_unpad", L.sequence_unpad, lambda x, n: joined(x[0, :1], x[1]),
             CUBE, np.array([1, 3])),
    Composed("sequence_unpad matrix", L.sequence_unpad,
             lambda x, n: joined(x[0, :, None], x[1, :0, None], x[2, :2, None]),
             X, np.array([[4], [0], [2]])),
    Composed("sequence_unpad nested", lambda x: L.sequence_unpad(*L.sequence_pad(x, 7)),
             lambda x: x, NESTED),
    Case("sequence_mask", L.sequence_mask, lambda n: 1 * (np.arange(3) < n[..., None]),
         np.array([[3, 0], [1, 2]])),
    Composed("sequence_mask maxlen", lambda n, limit: L.sequence_mask(n, limit, "float32"),
             lambda n, limit: 1.0 * (np.arange(2) < n[:, None]),
             np.array([3, 0, 1], "int32"), Fixed(np.array([2]))),
    Composed("sequence_reshape", partial(L.sequence_reshape, new_dim=2),
             lambda x: joined(*(s.reshape(-1, 2) for s in items(x))), sequences([2, 0, 4])),
    Composed("sequence_enumerate", partial(L.sequence_enumerate, win_size=2, pad_value=9),
             lambda x: with_lod([[4, 1], [1, 3], [3, 9], [2, 9]], x.levels), WORDS),
    Composed("sequence_scatter", L.sequence_scatter,
             lambda x, index, u: x + np.bincount([3, 1, 3, 8], u.data[:, 0], 12).reshape(3, 4),
             X, hr.create_lod_tensor([[3, 1, 3], [], [0]], [[3, 0, 1]]),
             sequences([3, 0, 1], width=1)),
    Composed("lod_reset", L.lod_reset, lambda x, y: with_lod([x], y.levels), normal(9, 2), NESTED),
    Composed("lod_reset offsets", partial(L.lod_reset, target_lod=[0, 4, 6]),
             lambda x: with_lod([x.data], [[0, 4, 6]]), RAGGED),
    Composed("time_major_to_sequences", raw("time_major_to_sequences"),
             lambda x: joined(*x.swapaxes(0, 1)), CUBE),
    Composed("sequences_to_time_major", raw("sequences_to_time_major"),
             lambda x, like: np.stack(items(x), 1), sequences([2, 2, 2]), CUBE),
]
# fmt: on
