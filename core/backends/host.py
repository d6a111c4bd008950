"""Sequential loops that only the host ever runs, compiled when they are first called."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np


def host_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """It takes numbers and flat contiguous arrays, and knows only the names of the dialect."""
    variants: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @wraps(function)
    def call(*arguments: Any) -> Any:
        types = tuple([x.dtype if isinstance(x, np.ndarray) else type(x) for x in arguments])
        if types not in variants:
            variants[types] = _compiled(function, types)
        return variants[types](*arguments)

    return call


def _compiled(function: Callable[..., Any], types: tuple[Any, ...]) -> Callable[..., Any]:
    from headrace.core.backends.cpu.calls import callable_of  # LLVM is slow to load.
    from headrace.core.backends.cpu.machine_code import compile_source

    _, _, definition = inspect.getsource(function).partition("\n")
    signature = tuple(np.dtype(t).name + "[]" * isinstance(t, np.dtype) for t in types)
    source = f"from __future__ import annotations\n{definition}"
    return callable_of(compile_source(function.__name__, source, signature))
