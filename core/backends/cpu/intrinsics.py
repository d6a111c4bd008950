"""The few things that CPU kernels need and numba does not offer, written as LLVM IR."""

import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types

intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic

FLUSH_DENORMALS = 0x8040  # The FTZ and DAZ bits of x86's MXCSR.
_ROWS_AHEAD, _BYTES_AHEAD = 8, 512

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
ENTRY = ir.FunctionType(_LONG, [_LONG] * 3)  # (words, first, last)


def words_at(builder: Any, address: Any) -> Iterator[Any]:
    return (builder.gep(_cell(builder, address), [_LONG(k)]) for k in count())


def calling(symbol: str, parameters: Sequence[Any]) -> Any:
    """An intrinsic that calls another compiled function, on the whole of its range."""

    def define(typing: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            address = builder.ptrtoint(cgutils.alloca_once(builder, _LONG, 2 * len(kinds)), _LONG)
            words, values = words_at(builder, address), cgutils.unpack_tuple(builder, packed[0])
            for value, kind, parameter in zip(values, kinds, parameters, strict=True):
                if isinstance(parameter, types.CPointer):
                    word = builder.ptrtoint(value, _LONG)
                else:
                    wide = types.float64 if isinstance(parameter, types.Float) else types.int64
                    word = builder.bitcast(context.cast(builder, value, kind, wide), _LONG)
                builder.store(word, next(words))
                next(words)
            entry = cgutils.get_or_insert_function(builder.module, ENTRY, symbol)
            return builder.call(entry, [address, _LONG(0), builder.load(_cell(builder, address))])

        return types.int64(types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(define)


@intrinsic
def pointer(typing: Any, array: Any) -> Any:
    """An array's data. Indexing it has no test for negative indices, which blocks vectorising."""
    result = types.CPointer(types.uint8 if array.dtype == types.boolean else array.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return result(array), generate


@intrinsic
def advanced(typing: Any, data: Any, items: Any) -> Any:
    """What `data[items:]` would be for an array."""
    return data(data, types.int64), lambda context, builder, _, args: builder.gep(args[0], args[1:])


@intrinsic
def prefetch(typing: Any, data: Any, width: Any, index: Any, k: Any, stop: Any) -> Any:
    """Ask for the start of a later row, so that many cache misses are on their way at once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, width, places, k, stop = args
        later, item = builder.add(k, _LONG(_ROWS_AHEAD)), context.get_abi_sizeof(rows.type.pointee)
        with builder.if_then(builder.icmp_signed("<", later, stop), likely=True):
            row = builder.gep(
                rows, [builder.mul(builder.load(builder.gep(places, [later])), width)]
            )
            most = _LONG(_BYTES_AHEAD // item)
            end = builder.select(builder.icmp_signed("<", width, most), width, most)
            with cgutils.for_range_slice(builder, _LONG(0), end, _LONG(64 // item)) as (j, _):
                line = builder.bitcast(builder.gep(row, [j]), _BYTE.as_pointer())
                _call(builder, "llvm.prefetch.p0", [line, _INT(0), _INT(3), _INT(1)])

    return types.void(data, types.int64, index, types.int64, types.int64), generate


@intrinsic
def bits_of(typing: Any, x: Any) -> Any:
    return types.int64(types.float64), lambda context, builder, _, xs: builder.bitcast(xs[0], _LONG)


def extreme(comparison: str, name: str = "") -> Any:
    """`maximum` or `minimum`, which pass NaN on.

    LLVM's own, by that `name`, is slower, since it orders the zeros too. But it reduces vectors.
    """

    def define(typing: Any, a: Any, b: Any) -> Any:
        kind = typing.unify_types(a, b)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if isinstance(kind, types.Float):
                if name:
                    shape = ir.FunctionType(args[0].type, [args[0].type] * 2)
                    return builder.call(
                        builder.module.declare_intrinsic(name, [args[0].type], shape), args
                    )
                is_nan = builder.fcmp_unordered("uno", args[0], args[0])
                first = builder.or_(builder.fcmp_ordered(comparison, *args), is_nan)
            else:
                signed = getattr(kind, "signed", False)
                first = (builder.icmp_signed if signed else builder.icmp_unsigned)(
                    comparison, *args
                )
            return builder.select(first, *args)

        return kind(kind, kind), generate

    return intrinsic(define)


@intrinsic
def identity(typing: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, args: args[0]


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [args[0].type], kind)
        return builder.call(function, args)

    return a(a, a, a), generate


@intrinsic
def power_of_two(typing: Any, exponent: Any) -> Any:
    """2 ** exponent, for a whole float32 from -126 to 127. Adding 2 ** 23 makes it the low bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased = builder.fadd(args[0], ir.FloatType()(2.0**23 + 127))
        return builder.bitcast(builder.shl(builder.bitcast(biased, _INT), _INT(23)), ir.FloatType())

    return types.float32(types.float32), generate


@intrinsic
def swap_denormal_flags(typing: Any, flags: Any) -> Any:
    """Set this thread's FLUSH_DENORMALS bits and return the old ones. Only x86 needs them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine() != "x86_64":
            return args[0]
        cell = cgutils.alloca_once(builder, _INT)
        _call(builder, "llvm.x86.sse.stmxcsr", [cell])
        old = builder.load(cell)
        others = builder.and_(old, _INT(~FLUSH_DENORMALS))
        builder.store(builder.or_(others, builder.trunc(args[0], _INT)), cell)
        _call(builder, "llvm.x86.sse.ldmxcsr", [cell])
        return builder.zext(builder.and_(old, _INT(FLUSH_DENORMALS)), args[0].type)

    return types.int64(types.int64), generate


@intrinsic
def blas_gemm(typing: Any, *kinds: Any) -> Any:
    """(flip_a, flip_b, m, n, k, lda, ldb, ldc, a, b, c): c = a @ b.

    The matrices are row-major. BLAS is column-major, and sees that as c.T = b.T @ a.T.
    """
    array = kinds[-1]

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        args = cgutils.unpack_tuple(builder, packed[0])
        real = context.get_value_type(array.dtype)

        def cell(value: Any) -> Any:
            return cgutils.alloca_once_value(builder, value)

        def either(flag: Any, yes: Any, no: Any) -> Any:
            return cell(builder.select(cgutils.is_true(builder, flag), yes, no))

        mode_a, mode_b = (either(flip, _BYTE(ord("T")), _BYTE(ord("N"))) for flip in args[:2])
        m, n, k = (cell(builder.trunc(size, _INT)) for size in args[2:5])
        # BLAS refuses a stride of 0, even for an empty matrix.
        lda, ldb, ldc = (either(size, builder.trunc(size, _INT), _INT(1)) for size in args[5:8])
        a, b, c = args[8:]
        beta = cell(real(0))
        arguments = [mode_b, mode_a, n, m, k, cell(real(1)), b, ldb, a, lda, beta, c, ldc]
        _call(builder, f"headrace_gemm_{array.dtype.name}", arguments)

    return types.void(types.StarArgTuple.from_types(kinds)), generate


def _primitive(arguments: int, emit: Callable[..., Any]) -> Any:
    """An intrinsic of int64 arguments. `emit(builder, *arguments)` gives its int64, if any."""

    def define(typing: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0], arguments)
            return emit(builder, *values) or _LONG(0)

        return types.int64(types.StarArgTuple.from_types([types.int64] * arguments)), generate

    return intrinsic(define)


def _cell(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _LONG.as_pointer())


def _run_entry(builder: Any, entry: Any, *arguments: Any) -> Any:
    return builder.call(builder.inttoptr(entry, ENTRY.as_pointer()), arguments)


def _one_byte(name: str, builder: Any, file: Any) -> None:
    byte = cgutils.alloca_once_value(builder, _BYTE(0))
    _call(builder, name, [builder.trunc(file, _INT), byte, _LONG(1)])


def _write(builder: Any, address: Any, word: Any) -> None:
    builder.store(word, _cell(builder, address))


def _of_python(name: str, arguments: int, result: Any = types.int64) -> Any:
    return types.ExternalFunction(name, result(*[types.int64] * arguments))


on_stack = _primitive(1, lambda b, words: b.ptrtoint(b.alloca(_LONG, words), _LONG))
read = _primitive(1, lambda b, at: b.load(_cell(b, at)))
write = _primitive(2, _write)
atomic_read = _primitive(1, lambda b, at: b.load_atomic(_cell(b, at), "seq_cst", 8))
atomic_add = _primitive(2, lambda b, at, x: b.atomic_rmw("add", _cell(b, at), x, "seq_cst"))
atomic_swap = _primitive(2, lambda b, at, x: b.atomic_rmw("xchg", _cell(b, at), x, "seq_cst"))
run_entry = _primitive(4, _run_entry)
ring = _primitive(1, partial(_one_byte, "write"))
wait_for_ring = _primitive(1, partial(_one_byte, "read"))
yield_core = _primitive(0, lambda builder: _call(builder, "sched_yield", []))

Py_DecRef = _of_python("Py_DecRef", 1, types.void)
PyErr_Occurred = _of_python("PyErr_Occurred", 0)
PyErr_SetObject = _of_python("PyErr_SetObject", 2, types.void)
PyEval_RestoreThread = _of_python("PyEval_RestoreThread", 1, types.void)
PyEval_SaveThread = _of_python("PyEval_SaveThread", 0)
PyFloat_AsDouble = _of_python("PyFloat_AsDouble", 1, types.float64)
PyLong_AsLongLong = _of_python("PyLong_AsLongLong", 1)
PyLong_FromLongLong = _of_python("PyLong_FromLongLong", 1)
PyNumber_Long = _of_python("PyNumber_Long", 1)
PyType_IsSubtype = _of_python("PyType_IsSubtype", 2, types.int32)


def _call(builder: Any, name: str, args: list[Any]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
