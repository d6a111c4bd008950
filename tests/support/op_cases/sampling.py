"""Ops that draw random numbers as the model runs."""

import numpy as np

from headrace import layers as L

from support.op_cases.case import (
    SMALL,
    Case,
    Composed,
    X,
    raw,
)
from support.op_cases.creation import hashed, unit

KEPT = unit(hashed(hashed(hashed(hashed(0, 0), 7), 0), np.arange(24).reshape(2, 3, 4))) >= 0.25
UPSCALE = {"dropout_implementation": "upscale_in_train"}

DRAWN = hashed(hashed(hashed(0, 0), 7), np.arange(4)) >> 61

# fmt: off
CASES = [
    Composed("dropout in a test",
             lambda x: (L.dropout(x, 0.25, True), L.dropout(x, 0.25, True, **UPSCALE)),
             lambda x: (0.75 * x, x), X),
    # Each run draws anew, so finite differences cannot be taken.
    Case("dropout", lambda n: L.dropout(L.cast(n, "float64"), 0.25, seed=7, **UPSCALE),
         lambda n: n * KEPT / 0.75, np.arange(24).reshape(2, 3, 4)),
    Composed("sample_classes",
             raw("sample_classes", stream=1, seed=7, num_classes=8, num_samples=4),
             lambda y: (DRAWN.astype(int), np.full(4, 0.5), np.full((3, 1), 0.5)), SMALL.T),
]
# fmt: on
