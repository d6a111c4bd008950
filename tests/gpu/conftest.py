"""These tests run on a stand-in for CuPy. With HEADRACE_TEST_GPU=1 they run on the real GPU."""

import os
import shutil
import sys

import pytest

import headrace as hr
from headrace.core.backends.cuda import discovery

from gpu import nvrtc
from gpu.stand_in import cupy, native
from gpu.tools import needed, require

ON_HARDWARE = os.environ.get("HEADRACE_TEST_GPU") == "1"


@pytest.fixture
def machine(monkeypatch, request):
    """The stand-in, with two GPUs."""
    if ON_HARDWARE:
        pytest.skip("only the stand-in can tell this")
    require(sys.platform == "linux" and shutil.which("g++"), "Linux and g++")
    request.getfixturevalue("every_kernel_compiles")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(discovery, "gpu_count", lambda: 2)
    for setting in ("eager", "largest_allocation"):
        monkeypatch.setattr(cupy.machine, setting, getattr(cupy.machine, setting))
    return cupy.machine


@pytest.fixture
def place(request):
    """On the stand-in it is the second GPU, so that work which forgets to select it fails."""
    if ON_HARDWARE:
        return hr.CUDAPlace(0)
    request.getfixturevalue("machine")
    return hr.CUDAPlace(1)


@pytest.fixture(scope="module")
def every_kernel_compiles():
    """After a module's tests, NVRTC must make a cubin of each new kernel that they used."""
    needed("cuda.bindings.nvrtc")
    known = set(cupy.machine.sources)
    yield
    if fresh := {name: code for name, code in cupy.machine.sources.items() if name not in known}:
        cubin = nvrtc.cubin(native.together(fresh.values()))
        assert all(f".text.{name}\0".encode() in cubin for name in fresh)


@pytest.fixture
def child_environment(place):
    """What gives a child process the same kind of GPU."""
    tests = native.HERE.parents[1]
    folders = [*([] if ON_HARDWARE else [native.HERE]), tests, os.environ.get("PYTHONPATH", "")]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, map(str, folders)))}
    if not ON_HARDWARE:
        environment |= {
            "LD_LIBRARY_PATH": str(native.driver_folder()),
            "CUDA_VISIBLE_DEVICES": "0,1",
        }
    return environment
