"""The dialect is no larger than what CuPy's own Python compiler takes, so it stays a choice."""

import numpy as np
import pytest

from headrace.core.backends.base import real_type
from headrace.core.kernels import dialect
from headrace.core.kernels.cache import load_module

from conformance.check import check
from conformance.models import MODELS
from gpu.tools import needed
from support.interpreted import Interpreted
from support.op_cases import CASES

# A back end binds these itself, and only their types matter here.
_HELPERS = """
def sigmoid(x):
    return real(1) / (real(1) + exp(-x))
def same(x):
    return x
def mix(key, item):
    return int64(key)
"""


def transpile(kernel, signature):
    cupy, special = needed("cupy"), needed("cupyx.scipy.special")
    from cupyx import jit
    from cupyx.jit import _compile, _cuda_types

    names = {"real": np.dtype(real := real_type(signature)).type, "erf": special.erf}
    for name, meaning in vars(dialect).items():
        if name not in names and name[0] != "_":
            names[name] = getattr(cupy, meaning.__name__) if type(meaning) is np.ufunc else meaning
    helpers = load_module(_HELPERS, f"cupyx.jit {real}", names)
    for name in ["sigmoid", "mix", *(name for name in names if name.startswith("lane_"))]:
        helper = helpers.same if name.startswith("lane_") else getattr(helpers, name)
        names[name] = jit.rawkernel(mode="numpy", device=True)(helper)

    function = getattr(load_module(kernel.source, f"cupyx.jit {real}", names), kernel.name)
    types = [
        _cuda_types.CArray(np.dtype(t[:-2]), 1, True, False) if "[" in t else _cuda_types.Scalar(t)
        for t in ("int64", "int64", "int64", *signature)
    ]
    return _compile.transpile(function, ["__device__"], "numpy", types, None).code


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:cupyx.jit.rawkernel is experimental")
def test_it_takes_every_kernel_of_the_ops_and_the_conformance_models(interpreted, monkeypatch):
    used, original = set(), Interpreted.kernel

    def recording(backend, kernel, signature):
        used.add((kernel, signature))
        return original(backend, kernel, signature)

    monkeypatch.setattr(Interpreted, "kernel", recording)
    for case in CASES:
        case.check(dtype="float32")
    for name in MODELS:
        check(name)
    assert len(used) > len(MODELS)
    for kernel, signature in used:
        assert kernel.name in transpile(kernel, signature)
