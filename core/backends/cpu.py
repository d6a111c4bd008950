"""The CPU back end: lane kernels and whole time loops compiled by numba, and scipy's BLAS."""

import hashlib
import inspect
import textwrap
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba.core import compiler, types

from headrace.core.backends import cpu_intrinsics, cpu_math
from headrace.core.backends.base import Backend, HostArray, Routine, Signature, real_type
from headrace.core.kernels import dialect
from headrace.core.kernels.cache import load_module
from headrace.core.kernels.dialect import Kernel


class CpuBackend(Backend):
    def __init__(self) -> None:
        self._flushing = _Flushing()

    def empty(self, count: int, dtype: str) -> HostArray:
        return np.empty(count, dtype)

    def upload(self, array: HostArray) -> HostArray:
        return array.copy()

    def download(self, array: HostArray) -> HostArray:
        return array.copy()

    def kernel(self, kernel: Kernel, signature: Signature) -> Callable[..., None]:
        return _entry_point(_compile_kernel(kernel, signature))

    def gemm(self, dtype: str) -> Callable[..., None]:
        return _entry_point(_compile_gemm(dtype))

    def loop(
        self, source: str, signature: Signature, routines: Mapping[str, Routine]
    ) -> Callable[..., None]:
        callees = {
            name: _compile_kernel(routine.kernel, routine.signature)
            if routine.kernel
            else _compile_gemm(*routine.signature)
            for name, routine in routines.items()
        }
        return _entry_point(_compile("loop", source, signature, callees))

    def running(self) -> AbstractContextManager[object]:
        return self._flushing


class _Flushing:
    """Flushes denormals to zero, then restores the calling thread's setting.

    Adam's moments for rare rows decay into denormals, which cost a hundred cycles each.
    """

    def __init__(self) -> None:
        source = "def swap(flags):\n    return swap_denormal_flags(flags)\n"
        self._swap: Callable[[int], int] = _entry_point(_compile("swap", source, ("int64",)))
        self._saved = threading.local()

    def __enter__(self) -> None:
        self._saved.flags = self._swap(cpu_intrinsics.FLUSH_DENORMALS)

    def __exit__(self, *error: object) -> None:
        self._swap(self._saved.flags)


@cache
def _compile_kernel(kernel: Kernel, signature: Signature) -> Any:
    """One lane does all the work, so that LLVM sees plain inner loops and vectorises them."""
    arrays = [p for p, t in zip(kernel.parameters, signature, strict=True) if t.endswith("[]")]
    parameters = [f"{p}_array" if p in arrays else p for p in kernel.parameters]
    source = "\n".join(
        [
            f"real = {real_type(signature)}",
            f"def {kernel.name}({', '.join(['i_count', *parameters])}):",
            *(f"    {p} = pointer({p}_array)" for p in arrays),
            "    lane, lanes = 0, 1",
            "    for i in range(i_count):",
            textwrap.indent(kernel.body, " " * 8),
        ]
    )
    # A sum across lanes has no fixed order to begin with; LLVM may vectorise only those.
    flags = {"reassoc"} if "lane_sum(" in kernel.body else set()
    return _compile(kernel.name, source + "\n", ("int64", *signature), fastmath=flags)


@cache
def _compile_gemm(dtype: str) -> Any:
    cpu_intrinsics.bind_blas()
    source = "def gemm(ta, tb, m, n, k, a, b, out):\n    blas_gemm(ta, tb, m, n, k, a, b, out)\n"
    return _compile("gemm", source, ("int64",) * 5 + (f"{dtype}[]",) * 3)


def _compile(
    name: str,
    source: str,
    signature: Signature,
    callees: Mapping[str, Any] | None = None,
    fastmath: set[str] | None = None,
) -> Any:
    """Compile one signature per file: numba's cache can mix up two that are saved at once."""
    callees = callees or {}
    modules = [callee.py_func.__module__ for callee in callees.values()]
    module = load_module(source, f"{_toolchain()} {signature} {modules}", {**_NAMES, **callees})
    if not hasattr(module, "compiled"):
        vars(module)["compiled"] = numba.njit(
            tuple(map(_numba_type, signature)),
            cache=True,
            nogil=True,
            error_model="numpy",
            fastmath=fastmath or False,
            pipeline_class=compiler.Compiler if callees else _NoAlias,
            no_cfunc_wrapper=True,
            _nrt=False,
        )(getattr(module, name))
    return module.compiled


def _entry_point(dispatcher: Any) -> Callable[..., Any]:
    """Skip dispatch on types: the compiler has fixed them, and read-only inputs then work too."""
    [compiled] = dispatcher.overloads.values()
    entry_point: Callable[..., Any] = compiled.entry_point
    return entry_point


def _numba_type(name: str) -> Any:
    scalar = numba.from_dtype(np.dtype(name.removesuffix("[]")))
    return types.Array(scalar, 1, "C") if name.endswith("[]") else scalar


class _NoAlias(compiler.Compiler):
    """Tells LLVM that written arrays overlap nothing. Otherwise vectorisation comes and goes."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


@cache
def _toolchain() -> str:
    """Everything besides a kernel's source that decides its machine code."""
    helpers = [dialect, cpu_math, cpu_intrinsics, inspect.getmodule(_toolchain)]
    parts = [inspect.getsource(module) for module in helpers if module]
    parts += [numba.__version__, llvmlite.binding.get_host_cpu_name()]
    parts += [llvmlite.binding.get_host_cpu_features().flatten()]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


_NAMES = {
    **cpu_math.DIALECT,
    "pointer": cpu_intrinsics.pointer,
    "blas_gemm": cpu_intrinsics.blas_gemm,
    "swap_denormal_flags": cpu_intrinsics.swap_denormal_flags,
}
