"""The few things that CPU kernels need and numba does not offer, written as LLVM IR."""

import platform
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types

intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic

FLUSH_DENORMALS = 0x8040  # The FTZ and DAZ bits of x86's MXCSR.

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_LONG] * 3)  # (arguments, first, last)
_GEMMS = {"float32": "sgemm", "float64": "dgemm"}


@intrinsic
def pointer(typing: Any, array: Any) -> Any:
    """An array's data. Indexing it has no test for negative indices, which blocks vectorising."""
    result = types.CPointer(types.uint8 if array.dtype == types.boolean else array.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return result(array), generate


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


def bind_blas() -> None:
    """Give scipy's BLAS fixed symbol names, so that cached code finds it in any process."""
    for routine in _GEMMS.values():
        address = extending.get_cython_function_address("scipy.linalg.cython_blas", routine)
        llvmlite.binding.add_symbol(f"headrace_{routine}", address)


@intrinsic
def blas_gemm(typing: Any, *kinds: Any) -> Any:
    """(flip_a, flip_b, m, n, k, lda, ldb, ldc, a, b, c, add): c = a @ b, or c += a @ b.

    The matrices are row-major. BLAS is column-major, and sees that as c.T = b.T @ a.T.
    """
    array = kinds[-2]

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
        a, b, c = (context.make_array(array)(context, builder, x).data for x in args[8:11])
        beta = either(args[11], real(1), real(0))
        arguments = [mode_b, mode_a, n, m, k, cell(real(1)), b, ldb, a, lda, beta, c, ldc]
        _call(builder, f"headrace_{_GEMMS[array.dtype.name]}", arguments)

    return types.void(types.StarArgTuple.from_types(kinds)), generate


@intrinsic
def shared(typing: Any, workers: Any, count: Any, parts: Any) -> Any:
    """Have the workers run the calling function in up to `parts` parts of range(count).

    That function's first three parameters must be (workers, first, last). Each part calls it
    again, with no workers and its own range. False means that the caller must do the work.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        board, count, parts = args
        worthwhile = [builder.icmp_signed(">", x, _LONG(1)) for x in (board, count, parts)]
        done = cgutils.alloca_once_value(builder, _LONG(0))
        with builder.if_then(reduce(builder.and_, worthwhile)):
            saved = cgutils.alloca_once_value(
                builder, cgutils.make_anonymous_struct(builder, builder.function.args)
            )
            task = _task(context, builder.function)
            kind = ir.FunctionType(_LONG, [_LONG] * 5).as_pointer()
            share = builder.inttoptr(builder.load(_cell(builder, board)), kind)
            addresses = [builder.ptrtoint(x, _LONG) for x in (task, saved)]
            builder.store(builder.call(share, [board, *addresses, count, parts]), done)
        return cgutils.is_true(builder, builder.load(done))

    return types.boolean(types.int64, types.int64, types.int64), generate


def _task(context: Any, function: Any) -> Any:
    """A function that calls `function` with saved arguments, on another range."""
    task = ir.Function(function.module, _TASK, f"{function.name}.task")
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    layout = ir.LiteralStructType([arg.type for arg in function.args])
    saved = builder.load(builder.inttoptr(task.args[0], layout.as_pointer()))
    args = [builder.extract_value(saved, k) for k in range(len(function.args))]
    hidden = len(args) - len(context.call_conv.get_arguments(function))
    args[hidden : hidden + 3] = _LONG(0), *task.args[1:]
    builder.call(function, args, attrs=["noinline"])
    builder.ret_void()
    return task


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


def _run_task(builder: Any, task: Any, *arguments: Any) -> None:
    builder.call(builder.inttoptr(task, _TASK.as_pointer()), arguments)


def _one_byte(name: str, builder: Any, file: Any) -> None:
    byte = cgutils.alloca_once_value(builder, _BYTE(0))
    _call(builder, name, [builder.trunc(file, _INT), byte, _LONG(1)])


atomic_read = _primitive(1, lambda b, at: b.load_atomic(_cell(b, at), "seq_cst", 8))
atomic_add = _primitive(2, lambda b, at, x: b.atomic_rmw("add", _cell(b, at), x, "seq_cst"))
atomic_swap = _primitive(2, lambda b, at, x: b.atomic_rmw("xchg", _cell(b, at), x, "seq_cst"))
run_task = _primitive(4, _run_task)
ring = _primitive(1, partial(_one_byte, "write"))
wait_for_ring = _primitive(1, partial(_one_byte, "read"))
yield_core = _primitive(0, lambda builder: _call(builder, "sched_yield", []))


def _call(builder: Any, name: str, args: list[Any]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
