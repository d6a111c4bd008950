import numpy as np
import pytest
from numpy.testing import assert_array_equal

import headrace as hr
from headrace import layers as L

from support.random_programs import POOL_TYPES


def pooled_and_gradient(kinds, rows, lengths, **options):
    x = L.data("x", [1], lod_level=1, stop_gradient=False)
    pooled = L.concat([L.sequence_pool(x, kind, **options) for kind in kinds], 1)
    feed = {"x": hr.create_lod_tensor(np.array(rows, "float32"), [lengths])}
    return hr.Executor().run(feed=feed, fetch_list=[pooled, *hr.gradients(pooled, x)])


@pytest.mark.parametrize("lengths", [[0, 1, 0, 1], [0, 0], []], ids=str)
def test_an_empty_sequence_pools_to_the_pad_value_and_takes_no_gradient(lengths):
    pooled, gradient = pooled_and_gradient(POOL_TYPES, [-2] * sum(lengths), lengths, pad_value=9)
    assert_array_equal(pooled, np.outer([-2 if n else 9 for n in lengths], np.ones(6)))
    assert_array_equal(gradient, np.full((sum(lengths), 1), 6))


def test_the_earliest_of_equal_maxima_takes_the_whole_gradient():
    pooled, gradient = pooled_and_gradient(["max"], [1, 5, 5, -np.inf, -np.inf], [3, 2])
    assert (pooled.ravel().tolist(), gradient.ravel().tolist()) == ([5, -np.inf], [0, 1, 0, 1, 0])


def test_max_does_not_hide_a_nan():
    pooled, _ = pooled_and_gradient(["max"], [np.nan, 1, 1, np.nan, 1], [2, 2, 1])
    assert_array_equal(pooled.ravel(), [np.nan, np.nan, 1])


@pytest.mark.parametrize("dtype", ["bool", "int32"])
def test_last_step_takes_any_dtype_and_row_shape(dtype):
    x, rows = L.data("x", [2, 2], dtype=dtype, lod_level=1), np.eye(2, dtype=dtype)
    feed = {"x": hr.create_lod_tensor(np.array([rows, rows[::-1]]), [[2, 0]])}
    [last] = hr.Executor().run(feed=feed, fetch_list=L.sequence_last_step(x))
    assert_array_equal(last, np.array([rows[::-1], rows * 0], dtype), strict=True)
