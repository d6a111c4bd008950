"""Constants and random numbers."""

import numpy as np
from scipy import stats

from headrace import layers as L

from support.op_cases.case import (
    Case,
    X,
    raw,
)


def hashed(key, item):
    """SplitMix64. The first run's key for an op with a seed is hashed(hashed(0, 0), seed)."""
    z = np.atleast_1d(key).astype("u8") + np.atleast_1d(item + 1).astype("u8") * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


def unit(hashes):
    return (hashes >> 40) / 2**24


HASHES = hashed(hashed(hashed(0, 0), 7), np.arange(12).reshape(3, 4))


def near_truncated_normal():
    """Its quantile function is a fit, which is less exact than the table demands."""
    attrs = {"shape": [3, 4], "dtype": "float64", "mean": 2, "std": 5, "seed": 7, "stream": 1}
    [found] = raw("truncated_gaussian_random", **attrs)()
    return L.abs(found - L.assign(stats.truncnorm.ppf(unit(HASHES), -2, 2, 2, 5))) < 2e-5


# fmt: off
CASES = [
    Case("truncated_gaussian_random", near_truncated_normal, lambda: np.ones((3, 4), bool)),
    Case("fill_constant", lambda: L.fill_constant([2], "int64", 2**60 + 1) - 2**60,
         lambda: np.array([1, 1])),
    Case("fill_constant_batch_size_like",
         lambda x: L.fill_constant_batch_size_like(x, [2, -1], x.dtype, 1.5, 0, 1),
         lambda x: np.full((2, 3), 1.5), X),
    Case("fill_any_like", L.ones_like, np.ones_like, X),
    Case("assign", L.assign, np.copy, X),
    Case("assign_value", lambda: L.assign(X.T), lambda: X.T),
    Case("uniform_random", lambda: L.uniform_random([3, 4], "float64", 2, 5, seed=7),
         lambda: 2 + 3 * unit(HASHES)),
    Case("gaussian_random", lambda: L.gaussian_random([3, 4], 2, 5, 7, "float64"), lambda: 2 + 5
         * np.sqrt(-2 * np.log(1 - unit(HASHES))) * np.cos(2 * np.pi * unit(hashed(HASHES, 0)))),
]
# fmt: on
