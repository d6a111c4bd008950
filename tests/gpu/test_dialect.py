"""The translation to CUDA C++. The other modules here compile the generated kernels they use."""

import ast
import importlib
import pkgutil
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import headrace as hr
import headrace.core
from headrace.core.backends import backend_for
from headrace.core.backends.cuda.kernels import translate
from headrace.core.backends.cuda.translation import DialectError
from headrace.core.kernels import dialect
from headrace.core.kernels.dialect import Kernel

from gpu import nvrtc
from gpu.stand_in.native import together


def handwritten_kernels():
    found = pkgutil.walk_packages(headrace.core.__path__, "headrace.core.")
    modules = [importlib.import_module(module.name) for module in found]
    return {x for module in modules for x in vars(module).values() if isinstance(x, Kernel)}


def any_signature(kernel):
    """Integers can be both operands and indices, so they suit every parameter."""
    indexed = (x.value for x in ast.walk(ast.parse(kernel.body)) if isinstance(x, ast.Subscript))
    arrays = set(map(ast.unparse, indexed))
    return tuple("int64[]" if name in arrays else "int64" for name in kernel.parameters)


def test_every_handwritten_kernel_is_in_the_dialect_and_compiles_to_a_cubin():
    kernels = [translate(kernel, any_signature(kernel)) for kernel in handwritten_kernels()]
    cubin = nvrtc.cubin(together(kernel.source for kernel in kernels))
    assert any(kernel.name.startswith("sum_segments") for kernel in kernels)
    assert all(kernel.name.encode() in cubin for kernel in kernels)


def test_no_handwritten_kernel_has_a_bare_float_that_would_make_it_compute_in_float64():
    for kernel in handwritten_kernels():
        for node in ast.walk(ast.parse(kernel.body)):
            if isinstance(node, ast.BinOp | ast.Compare | ast.Assign | ast.AugAssign | ast.IfExp):
                constants = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.Constant)]
                assert not any(isinstance(x.value, float) for x in constants), kernel.source


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("out[i] = max(x[i], 0)", "max"),
        ("out[0:2] = 0", "0:2"),
        ("out[i] = x * 2", "is an array"),
        ("out[i] = x.size", "x.size"),
        ("out[i] = x[i] ** 2", r"\*\*"),
        ("out[x[i]] = 0", "is a float"),
        ("out[i] = uint64(i) * 3", "mixes uint64 with int64"),
        ("for v in x:\n    out[i] = v", "for v in x"),
        ("return", "return"),
    ],
)
def test_what_is_outside_the_dialect_is_refused(body, complaint):
    with pytest.raises(DialectError, match=complaint):
        translate(Kernel("bad", ("x", "out"), body), ("float32[]", "float32[]"))


def launched(place, body, count, *inputs, size=None):
    """`out` after a kernel whose parameters are x, y and out. Each is like the first input."""
    backend, dtype = backend_for(place), inputs[0].dtype.name
    kernel = Kernel("sample", (*"xy"[: len(inputs)], "out"), body)
    arrays = [*map(backend.upload, inputs), backend.empty(size or count, dtype)]
    with backend.running():
        backend.kernel(kernel, (f"{dtype}[]",) * len(arrays))(count, *arrays)
    return backend.download(arrays[-1])


A, B = np.array([7, -7, 7, -7, 0, 6]), np.array([2, 2, -2, -2, 3, -3])
P, Q = np.array([np.nan, 1, -np.inf, 2], "f4"), np.array([1, np.nan, 0, 1e-3], "f4")
Sample = namedtuple("Sample", "body x y expected")


@pytest.mark.parametrize(
    "sample",
    [
        Sample("out[i] = x[i] // y[i] * 10 + x[i] % y[i]", A, B, A // B * 10 + A % B),
        Sample("out[i] = int64(x[i] / y[i] * 2) + (1 << 40)", A, B, A * 2 // B + (1 << 40)),
        Sample("out[i] = -3 < y[i] < x[i] or not x[i]", A, B, [1, 0, 1, 0, 1, 0]),
        Sample("new, int = x[i], y[i]\nnew, int = int, new\nout[i] = new - int", A, B, B - A),
        Sample("t = 0\nfor k in range(5, 0, -2):\n    t += k * y[i]\nout[i] = t", Q, Q, Q * 9),
        Sample("out[i] = maximum(x[i], y[i])", P, Q, np.maximum(P, Q)),
        Sample("out[i] = minimum(x[i], y[i]) - real(1e999)", P, Q, np.minimum(P, Q) - np.inf),
    ],
    ids=lambda sample: sample.body,
)
def test_a_kernel_means_what_it_does_in_python(sample, place):
    found = launched(place, sample.body, len(sample.x), sample.x, sample.y)
    np.testing.assert_allclose(found, sample.expected, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_function_of_the_dialect_means_the_same_on_the_cpu_and_the_gpu(dtype, place):
    functions = {name: f for name, f in vars(dialect).items() if isinstance(f, np.ufunc)}
    x = np.array([0.3, 0.7], dtype)
    calls = (f"{name}({', '.join(['x[0]', 'x[1]'][: f.nin])})" for name, f in functions.items())
    body = "\n".join(f"out[{k}] = {call}" for k, call in enumerate(calls))
    expected = [float(f(*x[: f.nin])) for f in functions.values()]
    for where in (place, hr.CPUPlace()):
        np.testing.assert_allclose(launched(where, body, 1, x, size=len(expected)), expected, 1e-6)


def test_lanes_agree_on_a_reduction(place):
    body = "out[i * lanes + lane] = lane_sum(x[lane] + i) - lane_max(x[lane])"
    found = launched(place, body, 2, np.arange(128.0), size=256)
    assert_array_equal(found, np.repeat([127 * 63, 127 * 63 + 128], 128))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("out[i] = x[i + 1]", "outside its arrays"),
        ("out[0] = x[i]", "race"),
        ("out[i] = lane_sum(x[i])", "race"),
        ("if lane == 0:\n    out[i] = lane_sum(x[i])", "only some threads"),
    ],
)
def test_the_stand_in_catches_a_faulty_kernel(body, fault, place, machine):
    with pytest.raises(AssertionError, match=fault):
        launched(place, body, 2, np.ones(2))


def test_the_stand_in_keeps_host_and_device_arrays_apart(machine):
    backend = backend_for(hr.CUDAPlace(0))
    copy = backend.kernel(Kernel("copy", ("x", "out"), "out[i] = x[i]"), ("float64[]",) * 2)
    with backend.running(), pytest.raises(AssertionError, match=r"not .*'host'"):
        copy(1, np.ones(1), backend.empty(1, "float64"))
    with pytest.raises(TypeError, match="the host reads a device array"):
        np.sum(backend.empty(1, "float64"))
