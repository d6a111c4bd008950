"""Compiled functions, through a cache of object files. Only a miss imports numba, which is slow.

Every function has the same C type: `int64 entry(int64* words, int64 first, int64 last)`. The
words hold its arguments, two for each: a number and nothing, or an array's address and length.
"""

import hashlib
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from headrace.core.backends.base import Signature
from headrace.core.files import write_whole
from headrace.core.kernels import dialect
from headrace.core.kernels.cache import cache_folder

# Besides the usual types a signature may hold "float32*", an array that does not know its length,
# and these, which are the entry's own parameters and take up no words.
RAW = WORDS, FIRST, LAST = "words", "first", "last"

_DIGEST_SIZE = 32
_loading = threading.RLock()


@dataclass(frozen=True)
class Native:
    symbol: str
    address: int
    signature: Signature  # Of the arguments that are in words.


_loaded: dict[str, Native] = {}


def compile_source(
    name: str,
    source: str,
    signature: Signature,
    callees: Mapping[str, Native] | None = None,
    fastmath: Collection[str] = (),
) -> Native:
    """The function `name` of `source`. It returns an integer or nothing, and cannot raise."""
    callees = callees or {}
    called = {alias: callee.symbol for alias, callee in callees.items()}
    identity = f"{_toolchain()} {signature} {called} {sorted(fastmath)}\n{source}"
    symbol = f"{name}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    with _loading:
        if symbol not in _loaded:
            path = cache_folder() / f"{symbol}.o"
            if (code := _read(path)) is None:
                from headrace.core.backends.cpu.jit import object_code

                code = object_code(symbol, name, source, signature, callees, fastmath)
                write_whole(path, code + hashlib.sha256(code).digest())
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            in_words = tuple(kind for kind in signature if kind not in RAW)
            _loaded[symbol] = Native(symbol, _engine().get_function_address(symbol), in_words)
        return _loaded[symbol]


def _read(path: Path) -> bytes | None:
    """None if there is no such file, or if a power cut has left it incomplete."""
    saved = path.read_bytes() if path.exists() else b""
    code, digest = saved[:-_DIGEST_SIZE], saved[-_DIGEST_SIZE:]
    return code if hashlib.sha256(code).digest() == digest else None


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*processor(), opt=2, jit=True)


@cache
def processor() -> tuple[str, str]:
    """Its name and its features."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


@cache
def _toolchain() -> str:
    """Everything besides a function's source that decides its machine code."""
    helpers = [
        Path(__file__).with_name(f"{name}.py") for name in ("functions", "intrinsics", "jit")
    ]
    parts = [path.read_text() for path in (*helpers, Path(__file__), Path(dialect.__file__))]
    parts += [version("numba"), str(llvm.llvm_version_info), *processor()]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
