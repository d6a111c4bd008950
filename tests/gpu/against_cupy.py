"""A script that holds the stand-in against the real CuPy, as far as that works with no GPU."""

import ctypes
import inspect
import weakref
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from cupy.cuda.compiler import _NVRTCProgram

from headrace.core.backends.base import DeviceError
from headrace.core.backends.cuda.device import Gpu
from headrace.core.backends.cuda.kernels import translate
from headrace.core.primitives.reduce import log_softmax_rows

from gpu.stand_in import cupy as stand_in


def parameters(function):
    """Compiled functions have their signature only in their docstring."""
    if inspect.isfunction(function):
        return list(inspect.signature(function).parameters)
    listed = function.__doc__.partition("(")[2].partition(")")[0]
    return [item.partition("=")[0].split()[-1] for item in listed.split(",") if item]


def assert_has_all_of(real, imitation):
    for name, member in vars(imitation).items():
        if not name.startswith("_"):
            counterpart = getattr(real, name)
            if inspect.isclass(member):
                assert_has_all_of(counterpart, member)
            elif inspect.isfunction(member):
                ours = parameters(member)
                assert parameters(counterpart)[: len(ours)] == ours, (name, parameters(counterpart))


def main():
    del stand_in.cuda.cublas  # The real one needs half a gigabyte of library to be imported.
    assert_has_all_of(cupy.cuda, stand_in.cuda)
    assert_has_all_of(cupy, SimpleNamespace(empty=stand_in.empty))
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)

    # An array over pinned memory keeps that memory out of the pool for just as long as it lives.
    class Block:
        memory = ctypes.create_string_buffer(64)
        ptr, size = ctypes.addressof(memory), 64

    block = Block()
    array, alive = (
        np.frombuffer(cupy.cuda.PinnedMemoryPointer(block, 0), "f4", 3),
        weakref.ref(block),
    )
    del block
    assert array.flags.writeable
    assert array.ctypes.data == alive().ptr
    del array
    assert alive() is None

    kernel = translate(log_softmax_rows, ("float32[]", "int64", "float32[]"))
    assert cupy.RawKernel(kernel.source, kernel.name).name == kernel.name
    cubin, _ = _NVRTCProgram(kernel.source, method="cubin").compile(("-arch=sm_75",))
    assert kernel.name.encode() in cubin

    with pytest.raises(DeviceError, match="CuPy cannot use cuda:0"):
        Gpu(0, tf32=False)


if __name__ == "__main__":
    main()
