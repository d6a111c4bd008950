"""The few things that CPU kernels need and numba does not offer, written as LLVM IR."""

import platform
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import get_cython_function_address, intrinsic

FLUSH_DENORMALS = 0x8040  # The FTZ and DAZ bits of x86's MXCSR.

_BYTE, _INT = ir.IntType(8), ir.IntType(32)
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
        address = get_cython_function_address("scipy.linalg.cython_blas", routine)
        llvmlite.binding.add_symbol(f"headrace_{routine}", address)


@intrinsic
def blas_gemm(typing: Any, ta: Any, tb: Any, m: Any, n: Any, k: Any, a: Any, b: Any, c: Any) -> Any:
    """c = a @ b for row-major matrices, which BLAS sees as c.T = b.T @ a.T."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flip_a, flip_b = (cgutils.is_true(builder, flag) for flag in args[:2])
        rows, columns, depth = (builder.trunc(size, _INT) for size in args[2:5])
        left, right, out = (context.make_array(a)(context, builder, x).data for x in args[5:])
        real = context.get_value_type(a.dtype)

        def cell(value: Any) -> Any:
            return cgutils.alloca_once_value(builder, value)

        def mode(flip: Any) -> Any:
            return cell(builder.select(flip, _BYTE(ord("T")), _BYTE(ord("N"))))

        def stride(size: Any) -> Any:  # BLAS refuses 0, even for an empty matrix.
            return cell(builder.select(cgutils.is_true(builder, size), size, _INT(1)))

        arguments = [mode(flip_b), mode(flip_a), cell(columns), cell(rows), cell(depth)]
        arguments += [cell(real(1)), right, stride(builder.select(flip_b, depth, columns))]
        arguments += [left, stride(builder.select(flip_a, rows, depth))]
        arguments += [cell(real(0)), out, stride(columns)]
        _call(builder, f"headrace_{_GEMMS[a.dtype.name]}", arguments)

    return types.void(ta, tb, m, n, k, a, b, c), generate


def _call(builder: Any, name: str, args: list[Any]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
