import numpy as np
import pytest
from numpy.testing import assert_array_equal

import headrace as hr
from headrace import layers as L


def fed(samples, shape, **options):
    x = L.data("x", shape, **options)
    return hr.DataFeeder([x], hr.CPUPlace()).feed((sample,) for sample in samples)["x"]


def test_lengths_and_offsets_describe_the_same_levels():
    tensor = hr.create_lod_tensor(np.arange(6), [[2, 0, 1], [1, 2, 3]])
    assert tensor.lod() == [[0, 2, 2, 3], [0, 1, 3, 6]]
    assert tensor.recursive_sequence_lengths() == [[2, 0, 1], [1, 2, 3]]
    assert (len(tensor), tensor.shape()) == (3, [6, 1])


@pytest.mark.parametrize(
    ("data", "lengths", "problem"),
    [
        (np.arange(5), [[2, 2]], "add up to 4, but there are 5 rows"),
        (np.arange(5), [[3], [2, 3]], "add up to 3, but there are 2 sequences in level 1"),
        (np.arange(5), [[6, -1]], "rise from 0"),
        (np.arange(5), [2, 3], "a list of lengths for each level"),
        (np.arange(5), [[2.5, 2.5]], "cannot hold"),
        ([[1], [2, 3]], [[2, 1]], r"lengths \[1, 2\], not \[\[2, 1\]\]"),
    ],
)
def test_lengths_that_do_not_fit_the_data_are_refused(data, lengths, problem):
    with pytest.raises(hr.ProgramError, match=problem):
        hr.create_lod_tensor(data, lengths)


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_the_feeder_makes_a_level_of_each_depth_of_nesting(container):
    samples = [[container([1, 2]), container([])], [], [container([3])]]
    tensor = fed(samples, [1], dtype="int64", lod_level=2)
    assert tensor.recursive_sequence_lengths() == [[2, 0, 1], [2, 0, 1]]
    assert_array_equal(tensor.data, np.array([[1], [2], [3]]), strict=True)


def test_the_feeder_gives_flat_samples_their_declared_shape_and_dtype():
    expected = np.arange(12, dtype="float32").reshape(2, 2, 3)
    assert_array_equal(fed([range(6), range(6, 12)], [2, 3]).data, expected, strict=True)


@pytest.mark.parametrize(("samples", "lod"), [([], [[0]]), ([[], []], [[0, 0, 0]])])
def test_the_feeder_takes_an_empty_batch_and_empty_sequences(samples, lod):
    tensor = fed(samples, [3], lod_level=1)
    assert (tensor.shape(), tensor.lod()) == ([0, 3], lod)


@pytest.mark.parametrize(
    ("samples", "options", "problem"),
    [
        ([[1, 2], [3]], {}, "different lengths"),
        ([[1, 2, 3]], {}, r"shape is \[-1, 2\], but the fed value's is \[1, 3\]"),
        ([[1, 2.5]], {"dtype": "int64"}, "cannot hold the float64 value 2.5"),
        ([[1, 2**40]], {"dtype": "int32"}, "cannot hold the int64 value 1099511627776"),
        ([[2**53 + 1, 1.0]], {"dtype": "int64"}, "float64 values as large as .* rounds"),
        ([np.float32([1, 2**24 + 1])], {"dtype": "int64"}, "float32 values as large as 16777216"),
        ([[1, -1e300]], {}, r"float32, which cannot hold a value of size 1e\+300"),
        ([["1", "2"]], {}, "takes float32 numbers.*'1'"),
        ([[1, None]], {}, "takes float32 numbers"),
        ([1], {"lod_level": 1}, "nested 0 deep"),
    ],
)
def test_the_feeder_names_the_layer_that_a_sample_does_not_fit(samples, options, problem):
    with pytest.raises(hr.ProgramError, match=rf"feed\(x\): .*{problem}"):
        fed(samples, [2], **options)


def test_the_feeder_names_a_sample_with_too_few_fields():
    L.data("x", [1]), L.data("y", [1])
    with pytest.raises(hr.ProgramError, match=r"sample 1 must have one field each for \(x, y\)"):
        hr.DataFeeder(["x", "y"]).feed([(1, 2), (3,)])


def test_any_memory_layout_feeds_the_same_values():
    doubled, x = L.data("x", [3]) * 2, np.arange(6, dtype="float32").reshape(2, 3)
    read_only = np.frombuffer(x.tobytes(), "float32").reshape(2, 3)
    executor, reversed_twice = hr.Executor(), x[::-1].copy()[::-1]
    for value in (x.tolist(), np.asfortranarray(x), x.astype(">f4"), read_only, reversed_twice):
        assert_array_equal(executor.run(feed={"x": value}, fetch_list=doubled)[0], 2 * x)
