"""Ops that draw random numbers as the model runs."""

import numpy as np

from headrace import layers as L

from support.op_cases.case import (
    Case,
    Composed,
    X,
)
from support.op_cases.creation import hashed, unit

KEPT = unit(hashed(hashed(hashed(hashed(0, 0), 7), 0), np.arange(24).reshape(2, 3, 4))) >= 0.25
UPSCALE = {"dropout_implementation": "upscale_in_train"}

# fmt: off
CASES = [
    Composed("dropout in a test",
             lambda x: (L.dropout(x, 0.25, True), L.dropout(x, 0.25, True, **UPSCALE)),
             lambda x: (0.75 * x, x), X),
    # Each run draws anew, so finite differences cannot be taken.
    Case("dropout", lambda n: L.dropout(L.cast(n, "float64"), 0.25, seed=7, **UPSCALE),
         lambda n: n * KEPT / 0.75, np.arange(24).reshape(2, 3, 4)),
]
# fmt: on
