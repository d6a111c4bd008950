"""Calling compiled functions from Python. One compiled function turns any arguments into words."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from headrace.core.backends.cpu.machine_code import RAW, Native, compile_source
from headrace.core.backends.cpu.workers import compile_share

_INTEGER, _FLOAT = -1, -2  # An array's kind is the size of its items.
_FAST_CALL = 0x80  # CPython's METH_FASTCALL.
_HEAD = object.__basicsize__

_SOURCE = f"""
# Places in NumPy's structures. They are part of its ABI.
TYPE, DATA, AXES, SHAPE, DTYPE, FLAGS = {_HEAD - 8}, *({_HEAD} + k for k in (0, 8, 16, 40, 48))
ITEM_SIZE, CONTIGUOUS = {_HEAD + 24}, 1
ENTRY, BOARD, COUNT, NDARRAY, TYPE_ERROR, COMPLAINT, KINDS = range(0, 56, 8)
# Less work than this is not worth a part of its own, nor the wait to get the GIL back.
ELEMENTS_PER_PART, ELEMENTS_WITH_GIL = 1 << 15, 1 << 14

def call(plan_array, arguments, given):
    plan, words, elements = read(plan_array + DATA), on_stack(2 * given + 1), 0
    fits = given == read(plan + COUNT)
    for k in range(given if fits else 0):
        x, kind, word = read(arguments + 8 * k), read(plan + KINDS + 8 * k), words + 16 * k
        if kind == {_INTEGER}:
            whole = PyNumber_Long(x)
            if not whole:
                return 0
            write(word, PyLong_AsLongLong(whole))
            Py_DecRef(whole)
        elif kind == {_FLOAT}:
            write(word, bits_of(PyFloat_AsDouble(x)))
        elif (
            PyType_IsSubtype(read(x + TYPE), read(plan + NDARRAY))
            and int32(read(x + AXES)) == 1
            and read(x + FLAGS) & CONTIGUOUS
            and read(read(x + DTYPE) + ITEM_SIZE) == kind
        ):
            write(word, read(x + DATA))
            write(word + 8, read(read(x + SHAPE)))
            elements += read(word + 8)
        else:
            fits = False
        if kind < 0 and PyErr_Occurred():
            return 0
    if not fits:
        PyErr_SetObject(read(plan + TYPE_ERROR), read(plan + COMPLAINT))
        return 0
    thread = PyEval_SaveThread() if elements > ELEMENTS_WITH_GIL else 0
    board, entry, count, result = read(plan + BOARD), read(plan + ENTRY), read(words), 0
    parts = minimum(elements // ELEMENTS_PER_PART, count)
    if not (board and parts > 1 and share(board, entry, words, count, parts)):
        result = run_entry(entry, words, 0, count)
    if thread:
        PyEval_RestoreThread(thread)
    return PyLong_FromLongLong(result)
"""


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def callable_of(native: Native, board: int = 0) -> Callable[..., Any]:
    """With the workers' board, they share the range that the first argument is the length of."""
    kinds = [_kind(name) for name in native.signature]
    addresses = id(np.ndarray), id(TypeError), id(_complaint(native))
    plan = np.array([native.address, board, len(kinds), *addresses, *kinds], np.int64)
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., Any] = new_function(ctypes.addressof(_definition()), plan, None)
    return function


def _kind(name: str) -> int:
    dtype = np.dtype(name.rstrip("[]*"))
    if name != dtype.name:
        return dtype.itemsize
    return _FLOAT if dtype.kind == "f" else _INTEGER


@cache  # Plans hold its address, so it must never be freed. Nor must the next one.
def _complaint(native: Native) -> str:
    return f"{native.symbol} takes {native.signature}, and only flat, contiguous arrays"


@cache
def _definition() -> _MethodDefinition:
    call = compile_source("call", _SOURCE, RAW, {"share": compile_share()})
    return _MethodDefinition(b"kernel", call.address, _FAST_CALL, None)
