"""The CPU behind the back-end interface."""

import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from headrace.core.backends.base import Backend, HostArray, Routine, Signature, real_type
from headrace.core.backends.cpu import intrinsics
from headrace.core.backends.cpu.gemm import blas_libraries, compile_gemm
from headrace.core.backends.cpu.jit import compile_source, entry_point
from headrace.core.backends.cpu.workers import Workers
from headrace.core.kernels.dialect import Kernel

_ELEMENTS_PER_PART = 1 << 15  # Less work than this is not worth handing to another thread.


class CpuBackend(Backend):
    """Its own workers share both kernels and matmuls, so that no second pool fights them."""

    def __init__(self) -> None:
        self._blas = blas_libraries()
        self.threads: int = max((blas.num_threads for blas in self._blas), default=1)
        self._workers = Workers(self.threads - 1)
        source = "def swap(flags):\n    return swap_denormal_flags(flags)\n"
        self._swap_flags = entry_point(compile_source("swap", source, ("int64",)))
        self._runs, self._runs_lock, self._blas_threads = 0, threading.Lock(), list[int]()

    def empty(self, count: int, dtype: str) -> HostArray:
        """Large arrays start on a cache line, so that no vector load straddles two."""
        if count < 4096:
            return np.empty(count, dtype)
        padded = np.empty(count + 64, dtype)
        return padded[-padded.ctypes.data % 64 // padded.itemsize :][:count]

    def upload(self, array: HostArray) -> HostArray:
        copy = self.empty(len(array), array.dtype.name)
        copy[:] = array
        return copy

    def download(self, array: HostArray) -> HostArray:
        return array.copy()

    def kernel(self, kernel: Kernel, signature: Signature) -> Callable[..., None]:
        return partial(entry_point(_compile_kernel(kernel, signature)), self._workers.address, 0)

    def gemm(self, dtype: str) -> Callable[..., None]:
        gemm = entry_point(compile_gemm(dtype))
        return partial(gemm, self._workers.address, 0, self.threads, self.threads)

    def loop(
        self, source: str, signature: Signature, routines: Mapping[str, Routine]
    ) -> Callable[..., None]:
        """A step is too little work to share, so the loop's calls go to no workers."""
        callees = {}
        for name, routine in routines.items():
            if routine.kernel:
                callees[name], alone = _compile_kernel(routine.kernel, routine.signature), "0, 0"
            else:
                callees[name], alone = compile_gemm(*routine.signature), "0, 0, 1, 1"
            source = source.replace(f" {name}(", f" {name}({alone}, ")
        return entry_point(compile_source("loop", source, signature, callees))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps BLAS to one thread and flushes denormals to zero, then restores both.

        Adam's moments for rare rows decay into denormals, which cost a hundred cycles each.
        """
        flags = self._swap_flags(intrinsics.FLUSH_DENORMALS)
        self._count_run(+1)
        try:
            yield
        finally:
            self._count_run(-1)
            self._swap_flags(flags)

    def _count_run(self, change: int) -> None:
        if self.threads > 1:
            with self._runs_lock:
                if not self._runs:
                    self._blas_threads = [blas.num_threads for blas in self._blas]
                self._runs += change
                for blas, threads in zip(self._blas, self._blas_threads, strict=True):
                    blas.set_num_threads(1 if self._runs else threads)


@cache
def _compile_kernel(kernel: Kernel, signature: Signature) -> Any:
    """One lane does all the work, so that LLVM sees plain inner loops and vectorises them."""
    arrays = [p for p, t in zip(kernel.parameters, signature, strict=True) if t.endswith("[]")]
    parameters = [f"{p}_array" if p in arrays else p for p in kernel.parameters]
    elements = " + ".join(f"len({p}_array)" for p in arrays)
    source = "\n".join(
        [
            f"real = {real_type(signature)}",
            f"def {kernel.name}({', '.join(['workers', 'i_first', 'i_last', *parameters])}):",
            f"    if shared(workers, i_last, ({elements}) // {_ELEMENTS_PER_PART}):",
            "        return",
            *(f"    {p} = pointer({p}_array)" for p in arrays),
            "    lane, lanes = 0, 1",
            "    for i in range(i_first, i_last):",
            textwrap.indent(kernel.body, " " * 8),
        ]
    )
    # A sum across lanes has no fixed order to begin with; LLVM may reorder only those.
    flags = {"reassoc"} if "lane_sum(" in kernel.body else set()
    return compile_source(kernel.name, source + "\n", ("int64",) * 3 + signature, fastmath=flags)
