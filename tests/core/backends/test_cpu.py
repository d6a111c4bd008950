from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from threadpoolctl import threadpool_limits

import headrace as hr
from headrace import layers as L
from headrace.core.backends.cpu.backend import CpuBackend
from headrace.core.backends.cpu.calls import callable_of
from headrace.core.backends.cpu.gemm import compile_thin
from headrace.core.executor import Compiled

from support.checking import normal

FUNCTIONS = pytest.mark.parametrize(
    ("layer", "exact"),
    [(L.exp, np.exp), (L.tanh, np.tanh), (L.sigmoid, special.expit)],
    ids=["exp", "tanh", "sigmoid"],
)


def evaluated(layer, x):
    y = layer(L.data("x", [-1]))
    return hr.Executor().run(feed={"x": x}, fetch_list=y)[0]


@FUNCTIONS
def test_float32_functions_are_within_four_ulp(layer, exact):
    magnitudes = np.geomspace(1e-36, 87, 200_000)
    x = np.concatenate([magnitudes, -magnitudes, np.linspace(-87, 88.7, 400_000)]).astype("float32")
    expected = exact(x.astype("float64"))
    ulps = abs(evaluated(layer, x) - expected) / np.spacing(abs(expected).astype("float32"))
    assert ulps.max() <= 4


@FUNCTIONS
def test_float32_functions_reach_their_limits_and_pass_nan_on(layer, exact):
    x = np.array([0, 89, 200, 3e38, np.inf, -200, -3e38, -np.inf, np.nan], "float32")
    with np.errstate(over="ignore"):
        assert_array_equal(evaluated(layer, x), exact(x))


def test_a_run_leaves_the_callers_denormals_alone():
    evaluated(L.exp, [1])
    assert np.float32(1e-38) / np.float32(100) > 0


def test_a_long_float32_sum_does_not_drift():
    assert_allclose(evaluated(L.reduce_sum, np.full(3_000_000, 0.1)), 300_000, rtol=1e-5)


@pytest.fixture(scope="module")
def backends():
    """With one thread and with three, however many cores there are."""
    made = []
    for threads in (1, 3):
        with threadpool_limits(threads):
            made.append(CpuBackend())
    assert [backend.threads for backend in made] == [1, 3]
    return made


def test_kernels_give_the_same_bits_on_any_number_of_threads(backends):
    x = L.data("x", [67], lod_level=1, stop_gradient=False)
    pooled = L.sequence_pool(L.tanh(x), "max")
    fetches = [pooled, L.reduce_sum(x), L.reduce_sum(x, 0), *hr.gradients(pooled, x)]
    names, lengths = [x.name for x in fetches], np.arange(131)
    feed = {"x": hr.create_lod_tensor(normal(lengths.sum(), 67), [lengths])}
    alone, shared = (Compiled(x.block.program, names, backend) for backend in backends)
    expected = alone.run(feed, hr.Scope())
    for _ in range(10):
        for a, b in zip(shared.run(feed, hr.Scope()), expected, strict=True):
            assert_array_equal(a.data, b.data)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (0, 3, 2),
        (3, 0, 2),
        (3, 2, 0),
        (1, 1, 1),
        (201, 331, 97),
        (700, 65, 90),
        pytest.param(17, 19, 20_000, marks=pytest.mark.long),
        (5, 603, 2100),
        (603, 5, 2100),
        (1700, 137, 261),
    ],
)
def test_matmuls_are_exact_for_whole_numbers_however_they_are_tiled(backends, dtype, m, n, k):
    a, b = (normal(*shape).round().astype(dtype) for shape in ((m, k), (k, n)))
    expected = np.append(a @ b, [np.nan] * 8)
    for backend, thin, flip_a, flip_b in product(backends, (False, True), (0, 1), (0, 1)):
        out = np.full(m * n + 8, np.nan, dtype)
        operands = (a.T if flip_a else a).ravel(), (b.T if flip_b else b).ravel()
        gemm = backend.gemm(dtype, thin)
        with backend.running():
            gemm(flip_a, flip_b, m, n, k, *operands, out[: m * n])
        assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "registers",
    [(16, 32), *(pytest.param(other, marks=pytest.mark.long) for other in [(32, 64), (32, 16)])],
)
def test_a_thin_product_is_exact_at_every_edge_of_its_tiles_on_any_processor(registers):
    thin = callable_of(compile_thin("float32", *registers))
    for m, n in product(range(1, 14), [*range(1, 35), 127, 128, 255]):
        a, b = (normal(*shape).round().astype("float32") for shape in ((m, 3), (3, n)))
        out = np.full((m + 1, n + 1), np.nan, "float32")
        expected = out.copy()
        expected[:m, :n] = a @ b
        thin(0, 0, m, n, 3, 3, n, n + 1, a.ravel(), b.ravel(), out.ravel())
        assert np.array_equal(out, expected, equal_nan=True)


@pytest.mark.parametrize(
    "wrong",
    [np.ones(4), np.ones(8, "f4")[::2], np.ones((2, 2), "f4"), [1.0] * 4, None],
    ids=["dtype", "strided", "matrix", "list", "none"],
)
def test_a_kernel_refuses_what_is_not_a_flat_array_of_its_type(backends, wrong):
    gemm, right = backends[0].gemm("float32", thin=True), np.ones(4, "f4")
    with pytest.raises(TypeError, match="only flat, contiguous arrays"):
        gemm(0, 0, 2, 2, 2, wrong, right, right.copy())
    with pytest.raises(TypeError, match="not 'NoneType'"):
        gemm(0, 0, None, 2, 2, right, right, right.copy())


@pytest.mark.parametrize("lengths", [[], [0, 0], [7], [1] * 9, [900, 3, 0, 2], list(range(90))])
def test_a_scan_that_threads_share_has_the_results_and_gradients_of_one_thread(backends, lengths):
    x, weights = L.data("x", [24], lod_level=1, stop_gradient=False), L.data("weights", [24, 24])
    weights, rnn = L.reshape(weights, [24, 24]), L.DynamicRNN()
    with rnn.block():
        row, state = rnn.step_input(x), rnn.memory(shape=[24])
        rnn.update_memory(state, state := L.tanh(L.mul(state, weights) + row))
        rnn.output(state)
    names = [y.name for y in (rnn(), *hr.gradients(rnn(), x))]
    rows = hr.create_lod_tensor(normal(sum(lengths), 24), [lengths])
    feed = {"x": rows, "weights": normal(1, 24, 24) / 9}
    alone, shared = (Compiled(x.block.program, names, backend) for backend in backends)
    assert shared.source.count("range(parts)") == 2
    for a, b in zip(shared.run(feed, hr.Scope()), alone.run(feed, hr.Scope()), strict=True):
        assert_array_equal(a.data, b.data)
