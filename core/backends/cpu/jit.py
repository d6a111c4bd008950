"""Compiling generated source to an object file, with numba.

numba would wrap each function for Python, and run LLVM's passes over it three times. Here it has
one small entry and they run once, which takes a third of the time.
"""

import ctypes
from collections.abc import Collection, Mapping
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import codegen, compiler, cpu_options, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.np.arrayobj import populate_array

from headrace.core.backends.base import Signature
from headrace.core.backends.cpu import functions, intrinsics
from headrace.core.backends.cpu.machine_code import RAW, Native, target_machine
from headrace.core.kernels.cache import load_module


def object_code(
    symbol: str,
    name: str,
    source: str,
    signature: Signature,
    callees: Mapping[str, Native],
    fastmath: Collection[str],
) -> bytes:
    names = {**functions.DIALECT, **vars(intrinsics)}
    names = {name: value for name, value in names.items() if not name.startswith("_")}
    for alias, callee in callees.items():
        names[alias] = intrinsics.calling(callee.symbol, list(map(_numba_type, callee.signature)))
    function = getattr(load_module(source, symbol, names), name)

    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.error_model, flags.fastmath = "numpy", cpu_options.FastMathOptions(set(fastmath))
    flags.noalias = True  # Written arrays overlap nothing. Otherwise vectorising comes and goes.
    with global_compiler_lock:
        typing, context = cpu_target.typing_context, cpu_target.target_context
        library, kinds = _Library(context.codegen(), symbol), tuple(map(_numba_type, signature))
        compiled = compiler.compile_extra(
            typing, context, function, kinds, None, flags, {}, library
        )
        library.add_ir_module(_entry(symbol, compiled, signature))
        library.finalize()
        known = {callee.symbol for callee in callees.values()}
        return _optimised(library._final_module, symbol, known, bool(fastmath))


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Only links a function with numba's helpers."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        pass


def _entry(symbol: str, compiled: Any, signature: Signature) -> Any:
    """A module whose one function reads the arguments from words, and calls the compiled one."""
    context, kinds = compiled.target_context, compiled.signature.args
    module = context.create_module("entry")
    entry = ir.Function(module, intrinsics.ENTRY, symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    words = intrinsics.words_at(builder, entry.args[0])

    def argument(name: str, kind: Any) -> Any:
        if name in RAW:
            return entry.args[RAW.index(name)]
        word, length = builder.load(next(words)), builder.load(next(words))
        if isinstance(kind, types.Float):
            return context.cast(
                builder, builder.bitcast(word, ir.DoubleType()), types.float64, kind
            )
        if isinstance(kind, types.CPointer):
            return builder.inttoptr(word, context.get_value_type(kind))
        if not isinstance(kind, types.Array):
            return context.cast(builder, word, types.int64, kind)
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        data, size = (
            builder.inttoptr(word, item.as_pointer()),
            word.type(context.get_abi_sizeof(item)),
        )
        populate_array(array, data, [length], [size], size, meminfo=None)
        return array._getvalue()

    arguments, returned = list(map(argument, signature, kinds)), compiled.signature.return_type
    function = context.declare_function(module, compiled.fndesc)
    _, result = context.call_conv.call_function(
        builder, function, returned, kinds, arguments, attrs=["noinline"]
    )
    nothing = returned == types.none
    builder.ret(
        ir.IntType(64)(0) if nothing else context.cast(builder, result, returned, types.int64)
    )
    return module


def _optimised(module: Any, symbol: str, callees: Collection[str], sums: bool) -> bytes:
    for definition in (*module.functions, *module.global_variables):
        if not definition.is_declaration and definition.name != symbol:
            definition.linkage = "internal"
    machine, options = target_machine(), llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization, options.slp_vectorization = True, False
    # Several vectors at a time leave short rows to the scalar loop. Only a sum needs them.
    options.loop_interleaving, options.loop_unrolling = sums, False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    for name in (function.name for function in module.functions if function.is_declaration):
        # LLVM would end the process when it failed to link this.
        linked = name.startswith(("llvm.", "headrace_")) or name in callees
        if not linked and not hasattr(ctypes.pythonapi, name):
            raise TypeError(f"a kernel needs numba's {name}, so it is not in the kernel dialect")
    return bytes(machine.emit_object(module))


def _numba_type(name: str) -> Any:
    scalar = numba.from_dtype(np.dtype("int64" if name in RAW else name.rstrip("[]*")))
    if name.endswith("*"):
        return types.CPointer(types.uint8 if scalar == types.boolean else scalar)
    return types.Array(scalar, 1, "C") if name.endswith("[]") else scalar
