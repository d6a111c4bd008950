"""Compiling generated source with numba, through a cache on disk."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba.core import compiler, types

from headrace.core.backends.base import Signature
from headrace.core.backends.cpu import functions, intrinsics
from headrace.core.kernels import dialect
from headrace.core.kernels.cache import cache_folder, load_module


def compile_source(
    name: str,
    source: str,
    signature: Signature,
    callees: Mapping[str, Any] | None = None,
    fastmath: set[str] | None = None,
    c_callable: bool = False,
) -> Any:
    """One file for each signature: numba's cache can mix up two that are saved at once."""
    callees = callees or {}
    modules = [callee.py_func.__module__ for callee in callees.values()]
    names = {**functions.DIALECT, **vars(intrinsics), **callees}
    names = {name: value for name, value in names.items() if not name.startswith("_")}
    module = load_module(source, f"{_toolchain()} {signature} {modules}", names)
    if not hasattr(module, "compiled"):
        jit = numba.njit(
            tuple(map(_numba_type, signature)),
            cache=True,
            nogil=True,
            error_model="numpy",
            fastmath=fastmath or False,
            pipeline_class=compiler.Compiler if callees else _NoAlias,
            no_cfunc_wrapper=not c_callable,
            _nrt=False,
        )
        try:
            vars(module)["compiled"] = jit(getattr(module, name))
        except (EOFError, UnpicklingError):  # A power cut has left numba's files incomplete.
            for path in cache_folder().rglob(f"{module.__name__}.*.nb[ic]"):
                path.unlink(missing_ok=True)
            vars(module)["compiled"] = jit(getattr(module, name))
    return module.compiled


def entry_point(dispatcher: Any) -> Callable[..., Any]:
    """Skip dispatch on types: the compiler has fixed them, and read-only inputs then work too."""
    [compiled] = dispatcher.overloads.values()
    function: Callable[..., Any] = compiled.entry_point
    return function


def c_address(dispatcher: Any) -> int:
    [compiled] = dispatcher.overloads.values()
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


def _numba_type(name: str) -> Any:
    scalar = numba.from_dtype(np.dtype(name.removesuffix("[]")))
    return types.Array(scalar, 1, "C") if name.endswith("[]") else scalar


class _NoAlias(compiler.Compiler):  # type: ignore[misc]
    """Tells LLVM that written arrays overlap nothing. Otherwise vectorisation comes and goes."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


@cache
def _toolchain() -> str:
    """Everything besides a kernel's source that decides its machine code."""
    helpers = [dialect.__file__, functions.__file__, intrinsics.__file__, __file__]
    parts = [Path(file).read_text() for file in helpers]
    parts += [numba.__version__, llvmlite.binding.get_host_cpu_name()]
    parts += [llvmlite.binding.get_host_cpu_features().flatten()]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
