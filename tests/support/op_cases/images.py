"""Convolution, pooling and normalisation."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headrace import layers as L

from support.checking import Fixed, normal
from support.op_cases.case import (
    CUBE,
    POSITIVE,
    Case,
    Composed,
    X,
    Y,
    raw,
)

IMAGES, FILTERS = normal(2, 2, 4, 5), normal(4, 2, 2, 3)
PLAIN = {"strides": [1, 1], "paddings": [0] * 4, "dilations": [1, 1]}
SCALE, SHIFT, SPREAD = (Fixed(x) for x in (X[:, 0], X[:, 1], POSITIVE[:, 0]))


def windows(x, size, top=0, left=0, fill=0.0):
    """[batch, channel, down, across, *size]"""
    padded = np.pad(x, [(0, 0), (0, 0), (top, top), (left, left)], constant_values=fill)
    return sliding_window_view(padded, size, (2, 3))


def convolved(patches, filters):
    return np.einsum("ncyxhw,fchw->nfyx", patches, filters)


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def batch_norm(x, mean, variance, scale, shift):
    moved = 0.9 * mean + 0.1 * x.mean((0, 2)), 0.9 * variance + 0.1 * x.var((0, 2))
    return *moved, standard(x, (0, 2)) * scale[:, None] + shift[:, None]


# fmt: off
CASES = [
    Case("conv2d", raw("conv2d", strides=[2, 1], paddings=[1, 1, 2, 2], dilations=[1, 2]),
         lambda x, w: convolved(windows(x, (2, 5), 1, 2)[:, :, ::2, :, :, ::2], w),
         IMAGES, Fixed(FILTERS[:2])),
    Composed("conv2d in groups", raw("conv2d", groups=2, **PLAIN),
             lambda x, w: np.einsum("nfyxhw,fchw->nfyx", windows(x, (2, 3)).repeat(2, 1), w),
             IMAGES[:1], Fixed(FILTERS[:, :1])),
    Composed("conv2d_transpose", raw("conv2d_transpose", output_size=[3, 4], **PLAIN),
             lambda x, w: convolved(windows(x, (2, 3), 1, 2), w.swapaxes(0, 1)[..., ::-1, ::-1]),
             IMAGES[..., :2, :2], Fixed(FILTERS[:2])),
    Case("pool2d max", lambda x: L.pool2d(x, 3, "max", 2, 1),
         lambda x: windows(x, (3, 3), 1, 1, -np.inf)[:, :, ::2, ::2].max((4, 5)), IMAGES - 5),
    Case("pool2d avg", lambda x: L.pool2d(x, 3, "avg", 2, 1),
         lambda x: np.nanmean(windows(x, (3, 3), 1, 1, np.nan)[:, :, ::2, ::2], (4, 5)), IMAGES),
    Composed("adaptive_pool2d", lambda x: L.adaptive_pool2d(x, [1, 2], "avg"),
             lambda x: windows(x, (4, 3))[:, :, :, ::2].mean((4, 5)), IMAGES),
    Composed("layer_norm", raw("layer_norm"),
             lambda x, a, b: standard(x, 1) * a + b, X, Fixed(Y[0]), Fixed(Y[1])),
    Composed("group_norm", raw("group_norm", groups=3),
             lambda x, a, b: standard(x, 2) * a[:, None] + b[:, None], CUBE, SCALE, SHIFT),
    Composed("batch_norm", raw("batch_norm"), batch_norm, CUBE, SHIFT, SPREAD, SCALE, SHIFT),
    Composed("l2_normalize", partial(L.l2_normalize, axis=1, epsilon=0.0),
             lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), CUBE),
]
# fmt: on
