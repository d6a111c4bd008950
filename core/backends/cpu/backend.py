"""The CPU behind the back-end interface."""

import re
import textwrap
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from headrace.core.backends.base import Backend, HostArray, OwnPasses, Routine, Signature, real_type
from headrace.core.backends.cpu.calls import callable_of
from headrace.core.backends.cpu.gemm import blas_libraries, compile_gemm
from headrace.core.backends.cpu.machine_code import FIRST, LAST, Native, compile_source
from headrace.core.backends.cpu.workers import Workers
from headrace.core.compiler.pooled_exchange import pool_on_servers
from headrace.core.compiler.sequences import scan_in_parts
from headrace.core.graph.nodes import Graph
from headrace.core.graph.values import Value
from headrace.core.kernels.dialect import Kernel

_SWAP_FLAGS = """
def swap(flush):
    return swap_denormal_flags(FLUSH_DENORMALS if flush < 0 else flush)
"""


class CpuBackend(Backend):
    """Its own workers share both kernels and matmuls, so that no second pool fights them."""

    def __init__(self) -> None:
        self.threads: int = max((blas.num_threads for blas in blas_libraries()), default=1)
        self._workers = Workers(self.threads - 1)
        self._swap_flags = callable_of(compile_source("swap", _SWAP_FLAGS, ("int64",)))
        self._blas: list[Any] = []  # Filled once a product needs BLAS.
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
        return callable_of(_compile_kernel(kernel, signature), self._workers.address)

    def gemm(self, dtype: str, thin: bool = False) -> Callable[..., None]:
        gemm = callable_of(self._compile_gemm(dtype, thin), self._workers.address)
        return partial(gemm, self.threads)

    def loop(
        self, source: str, signature: Signature, routines: Mapping[str, Routine]
    ) -> Callable[..., None]:
        """The workers share its parts. If it has none, they share large products from Python."""
        in_parts = "range(parts)" in source
        if not in_parts and any(not (x.kernel or x.thin) for x in routines.values()):
            return super().loop(source, signature, routines)
        callees = {}
        for name, routine in routines.items():
            if routine.kernel:
                callees[name] = _compile_kernel(routine.kernel, routine.signature)
            else:
                callees[name] = self._compile_gemm(routine.signature[0], routine.thin)
                source = source.replace(f" {name}(", f" {name}(1, ")
        source = re.sub(r"(\w+)\[(.*):.*\]", lambda m: f"advanced({m[1]}, {m[2] or 0})", source)
        source = source.replace("def loop(", "def loop(first_part, last_part, ")
        source = source.replace("range(parts)", "range(first_part, last_part)")
        native = compile_source("loop", source, (FIRST, LAST, *_with_pointers(signature)), callees)
        return callable_of(native, self._workers.address)

    def passes(self, states: Collection[Value], optimise: bool) -> OwnPasses:
        passes: list[Callable[[Graph], Graph]]
        passes = [partial(scan_in_parts, parts=self.threads), pool_on_servers]
        return OwnPasses(passes if optimise else [])

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps BLAS to one thread and flushes denormals to zero, then restores both.

        Adam's moments for rare rows decay into denormals, which cost a hundred cycles each.
        """
        flags = self._swap_flags(-1)
        self._count_run(+1)
        try:
            yield
        finally:
            self._count_run(-1)
            self._swap_flags(flags)

    def _compile_gemm(self, dtype: str, thin: bool) -> Native:
        gemm = compile_gemm(dtype, blas=not thin)
        if not thin:
            with self._runs_lock:
                self._blas = self._blas or blas_libraries()
        return gemm

    def _count_run(self, change: int) -> None:
        if self.threads > 1:
            with self._runs_lock:
                if not self._runs or len(self._blas_threads) < len(self._blas):
                    self._blas_threads = [blas.num_threads for blas in self._blas]
                self._runs += change
                for blas, threads in zip(self._blas, self._blas_threads, strict=True):
                    blas.set_num_threads(1 if self._runs else threads)


@cache
def _compile_kernel(kernel: Kernel, signature: Signature) -> Native:
    """One lane does all the work, so that LLVM sees plain inner loops and vectorises them."""
    body = re.sub(r"range\(lane, (.*), lanes\)", r"range(\1)", kernel.body)
    # Only LLVM's own maximum vectorises along a row; see `intrinsics.extreme`.
    body = re.sub(r"\b(\w+) = maximum\(\1,", r"\1 = running_maximum(\1,", body)
    source = "\n".join(
        [
            f"real = {real_type(signature)}",
            f"def {kernel.name}(i_first, i_last, i_count, {', '.join(kernel.parameters)}):",
            "    lane, lanes = 0, 1",
            "    for i in range(i_first, i_last):",
            textwrap.indent(body, " " * 8),
        ]
    )
    # A sum across lanes has no fixed order to begin with; LLVM may reorder only those.
    flags = {"reassoc"} if "lane_sum(" in kernel.body else set()
    full = (FIRST, LAST, "int64", *_with_pointers(signature))
    return compile_source(kernel.name, source + "\n", full, fastmath=flags)


def _with_pointers(signature: Signature) -> Signature:
    """Indexing a pointer has no test for a negative index, which would block vectorising."""
    return tuple(kind.replace("[]", "*") for kind in signature)
