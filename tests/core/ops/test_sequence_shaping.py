import numpy as np
import pytest
from numpy.testing import assert_array_equal

import headrace as hr
from headrace import layers as L

from support.checking import normal, sequences

pytestmark = pytest.mark.usefixtures("interpreted")


def numbers(*values):
    return L.assign(np.array(values))


def rows(count):
    return L.fill_constant([count, 3], "float32", 1)


def run(lengths, *fetches):
    return hr.Executor().run(feed={"x": sequences(lengths)}, fetch_list=list(fetches))


@pytest.mark.parametrize("lengths", [[0, 0], []], ids=str)
def test_a_batch_without_rows_passes_through_every_op_and_back(lengths):
    x = L.data("x", [3], lod_level=1, stop_gradient=False)
    y = L.sequence_concat([L.sequence_reverse(x), L.sequence_softmax(x)])
    y = L.sequence_reshape(L.row_conv(L.sequence_conv(y, 4), 1), 2)
    pooled = L.sequence_pool(y, "sum")
    padded, sizes = L.sequence_pad(L.sequence_expand_as(pooled, y) + y, 1)
    y = L.sequence_slice(L.sequence_unpad(padded, sizes), sizes, sizes)
    fetches = y, padded, L.sequence_mask(sizes), *hr.gradients(y, x)
    hr.Executor().run(hr.default_startup_program())
    count = len(lengths)
    assert [a.shape for a in run(lengths, *fetches)] == [(0, 2), (count, 0, 2), (count, 0), (0, 3)]


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda x: L.sequence_pad(x, 0, 2)[0], "a sequence has 3 rows, more than maxlen 2"),
        (lambda x: L.sequence_pad(x, 0, -2)[0], "maxlen -2 is negative"),
        (lambda x: L.sequence_pad(x, rows(2))[0], "one number or one row"),
        (lambda x: L.sequence_unpad(rows(2), numbers(1, 4)), "sequence 1 has 3 rows, so not 4"),
        (lambda x: L.sequence_unpad(rows(2), numbers(1, -1)), "so not -1"),
        (lambda x: L.sequence_unpad(rows(2), numbers(1)), "1 lengths for a batch of 2"),
        (lambda x: L.sequence_unpad(rows(2), numbers(1.0, 1.0)), "length must be int64 or int32"),
        (lambda x: L.sequence_slice(x, numbers(1, 2), numbers(1, 2)), "not 2 from row 2 on"),
        (lambda x: L.sequence_slice(x, numbers(-1, 0), numbers(1, 1)), "from row -1 on"),
        (lambda x: L.sequence_slice(x, numbers(0, 2**62), numbers(0, 2**62)), "sequence 1 has 3"),
        (lambda x: L.sequence_mask(numbers(1), numbers(-1)), "maxlen -1 is negative"),
        (lambda x: L.sequence_expand(rows(3), x), "3 rows or sequences to repeat for a batch of 2"),
        (lambda x: L.sequence_expand(x, x, 1), "no level 1 in a LoD of 1"),
        (lambda x: L.sequence_expand_as(x, rows(2)), "has no LoD"),
        (lambda x: L.sequence_concat([x, L.concat([x, x])]), "4 sequences in one input"),
        (lambda x: L.sequence_reshape(x, 2), "the 9 elements of sequence 1 make no rows of 2"),
        (lambda x: L.lod_reset(x, target_lod=[2, 3]), "offsets that rise from 0 to the 5 rows"),
        (lambda x: L.lod_reset(x, target_lod=[0, 6, 5]), r"not \[0 6 5\]"),
        (lambda x: L.lod_reset(rows(4), x), r"shape \[4, 3\] where \[5, 3\]"),
        (lambda x: L.lod_reset(x), "needs y or target_lod"),
        (lambda x: L.sequence_conv(x, 2, filter_stride=2), "filter_stride must be 1"),
        (lambda x: L.sequence_conv(rows(2), 2), "has no LoD"),
        (
            lambda x: L.sequence_scatter(
                rows(2), L.lod_reset(numbers(0, 1, 2, 3, 0), x), L.reduce_sum(x, 1)
            ),
            "index 3 is outside the range 0 to 2",
        ),
    ],
)
def test_sizes_that_would_reach_outside_a_tensor_are_refused(build, problem):
    x = L.data("x", [3], lod_level=1)
    with pytest.raises(hr.ProgramError, match=problem):
        hr.Executor().run(feed={"x": sequences([2, 3])}, fetch_list=build(x), return_numpy=False)


def test_padding_takes_ids_and_rows_of_any_shape():
    ids, x = L.data("ids", [1], dtype="int64", lod_level=1), L.data("x", [2, 2], lod_level=1)
    feed = {
        "ids": hr.create_lod_tensor([[4], [1, 2]], [[1, 2]]),
        "x": hr.create_lod_tensor(data := normal(3, 2, 2).astype("float32"), [[1, 2]]),
    }
    fetches = [L.sequence_pad(ids, -1)[0], L.sequence_pad(x, 0)[0]]
    padded_ids, padded = hr.Executor().run(feed=feed, fetch_list=fetches)
    assert padded_ids.tolist() == [[[4], [-1]], [[1], [2]]]
    assert_array_equal(padded, np.insert(data, 1, 0, 0).reshape(2, 2, 2, 2))
