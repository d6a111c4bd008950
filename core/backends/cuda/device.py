"""One GPU. Every call of CuPy is here.

Work is queued on the default stream, so that it runs in the order of the calls whichever thread
makes them. Only copies that are made aside use a second stream.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from headrace.core.backends.base import DeviceError, HostArray
from headrace.core.kernels.dialect import Array

_TF32_MATH = 3  # CUBLAS_TF32_TENSOR_OP_MATH, for which CuPy has no name.
_ONE_AND_ZERO = {dtype: np.array([1, 0], dtype) for dtype in ("float32", "float64")}
_PROBE = 'extern "C" __global__ void probe() {}'


class Event(Protocol):
    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Gpu:
    """Apart from those that say otherwise, its methods must be called inside `current`."""

    def __init__(self, index: int, tf32: bool) -> None:
        self._tf32 = tf32
        try:
            self._cupy: Any = importlib.import_module("cupy")
            self._device = self._cupy.cuda.Device(index)
            with self.current():
                self._aside = self._cupy.cuda.Stream(non_blocking=True)
                # CuPy loads CUDA's libraries on first use, so a missing one would show much later.
                self.compile(_PROBE, "probe")((1,), (1,), ())
                self._blas = self._cupy.cuda.cublas
        except Exception as error:  # CuPy's CompileException has no narrower base.
            cause = " ".join(str(error).split())
            raise DeviceError(
                f'CuPy cannot use cuda:{index} ({cause}); pip install "headrace[gpu]" brings all '
                'that it needs but the driver, and device="cpu" does without it'
            ) from error

    @contextmanager
    def current(self) -> Iterator[None]:
        with self._device, self._cupy.cuda.Stream.null:
            yield

    def empty(self, count: int, dtype: str | np.dtype[Any]) -> Array:
        try:
            return self._cupy.empty(count, dtype)
        except MemoryError:
            free, total = self._device.mem_info
            raise MemoryError(
                f"cuda:{self._device.id} has no room for {count:,} {dtype} values "
                f"({_mebibytes(count * np.dtype(dtype).itemsize)}); "
                f"{_mebibytes(free)} of {_mebibytes(total)} are free"
            ) from None

    def pinned(self, count: int, dtype: np.dtype[Any]) -> HostArray:
        """Host memory that the GPU can copy by itself. It goes back to a pool when dropped."""
        memory = self._cupy.cuda.alloc_pinned_memory(max(count * dtype.itemsize, 1))
        return np.frombuffer(memory, dtype, count)

    def write(self, target: Array, source: HostArray) -> None:
        """Copies from ordinary memory, which may be changed as soon as this returns."""
        target.data.copy_from_host(source.ctypes.data, source.nbytes)

    def read(self, source: Array) -> HostArray:
        """Waits for all that is queued."""
        copy = np.empty(len(source), source.dtype)
        source.data.copy_to_host(copy.ctypes.data, copy.nbytes)
        return copy

    def copy_in(self, target: Array, pinned: HostArray) -> None:
        target.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes)

    def copy_out(self, pinned: HostArray, source: Array) -> None:
        source.data.copy_to_host_async(pinned.ctypes.data, pinned.nbytes)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """What is queued in the block follows all earlier work, and does not delay later work."""
        self._aside.wait_event(self.event())
        with self._aside:
            yield

    def event(self) -> Event:
        """It is done when all that is queued now has run. Its methods work anywhere."""
        event = self._cupy.cuda.Event(disable_timing=True)
        event.record()
        recorded: Event = event
        return recorded

    def compile(self, source: str, name: str) -> Callable[..., None]:
        """A function `(grid, block, arguments)`. It compiles when first called, or loads what
        CuPy has cached on disk. This method works anywhere."""
        kernel: Callable[..., None] = self._cupy.RawKernel(source, name)
        return kernel

    def gemm(self, dtype: str) -> Callable[..., None]:
        """See `Backend.gemm`. cuBLAS is column-major, and sees the product as out.T = b.T @ a.T."""
        routine = self._blas.sgemm if dtype == "float32" else self._blas.dgemm
        handle, factors = self._blas_handle, _ONE_AND_ZERO[dtype]
        one, zero = factors.ctypes.data, factors[1:].ctypes.data

        def gemm(
            flip_a: int, flip_b: int, m: int, n: int, k: int, a: Array, b: Array, out: Array
        ) -> None:
            if m and n and k:
                first = b.data.ptr, k if flip_b else n
                second = a.data.ptr, m if flip_a else k
                routine(
                    handle, flip_b, flip_a, n, m, k, one, *first, *second, zero, out.data.ptr, n
                )
            else:
                out.data.memset_async(0, m * n * factors.itemsize)

        return gemm

    @cached_property
    def _blas_handle(self) -> int:
        """Not CuPy's own, whose settings belong to the user's other code."""
        handle: int = self._blas.create()
        if self._tf32:
            self._blas.setMathMode(handle, _TF32_MATH)
        return handle


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
