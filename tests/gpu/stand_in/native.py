"""Compiling CUDA source for the CPU with g++, and running it on machine.cpp."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from headrace.core.kernels import dialect
from headrace.core.kernels.cache import cache_folder

HERE = Path(__file__).parent

_OPTIONS = "-fsanitize=thread", "-fno-exceptions", "-fno-gnu-unique", "-nostdlib", "-xnone"
_PRELUDE = """
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define blockIdx (Index{block_index()})
#define threadIdx (Index{thread_index()})
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
struct Index { unsigned x; };
extern "C" { unsigned block_index(), thread_index(); void __syncthreads(); }
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];
extern "C" { char* own_data[] = {__ehdr_start, _end}; }
""" + "".join(
    f'extern "C" {real} {name}{suffix}({", ".join([real] * function.nin)});\n'
    for name, function in vars(dialect).items()
    if isinstance(function, np.ufunc) and name not in ("maximum", "minimum")
    for real, suffix in (("float", "f"), ("double", ""))
)


def library(source, *options, name="library.so"):
    """The path of a shared library, which is built once for all processes."""
    digest = hashlib.sha256(repr((source, options)).encode()).hexdigest()[:32]
    path = cache_folder() / f"stand_in_{digest}" / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(str(os.getpid()))
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-o", partial, "-xc++", "-"]
        built = subprocess.run([*command, *options], input=source, text=True, capture_output=True)
        assert not built.returncode, built.stderr
        partial.rename(path)
    return path


def driver_folder():
    return library((HERE / "driver.cpp").read_text(), name="libcuda.so.1").parent


@cache
def _machine():
    path = library((HERE / "machine.cpp").read_text(), "-O2", "-U_FORTIFY_SOURCE")
    launch = ctypes.PyDLL(path).launch
    pointer, number = ctypes.c_void_p, ctypes.c_int
    launch.argtypes = [pointer, pointer, number, number, pointer, number]
    launch.restype = ctypes.c_char_p
    return path, launch


def parameter_types(source, name):
    """Such as "int64" and "float32*"."""
    [listed] = re.findall(rf'extern "C" __global__ void .*\b{name}\((.*?)\)', source)
    return [parameter.split()[0] for parameter in listed.split(",") if parameter]


def together(sources):
    """Many kernels as one file, since starting a compiler costs more than a kernel does."""
    return "\n".join(f"namespace kernel{k} {{\n{text}\n}}" for k, text in enumerate(sources))


def load(sources):
    """For each name, a function `(blocks, threads, arguments)` of NumPy arrays and scalars."""
    parts = []
    for name, source in sources.items():
        slots = (f"*({t}*)(slots + {k})" for k, t in enumerate(parameter_types(source, name)))
        header = 'extern "C" __attribute__((no_sanitize_thread)) void'
        parts.append(
            f"{source}\n{header} call_{name}(long* slots) {{ {name}({', '.join(slots)}); }}"
        )
    module = ctypes.PyDLL(library(_PRELUDE + together(parts), *_OPTIONS, _machine()[0], "-lm"))
    own_data = tuple((ctypes.c_uint64 * 2).in_dll(module, "own_data"))
    return {name: _runner(name, module[f"call_{name}"], own_data) for name in sources}


def _runner(name, entry, own_data):
    def run(blocks, threads, arguments):
        slots, spans = [], [own_data]
        for x in arguments:
            if isinstance(x, np.ndarray):
                start = x.ctypes.data
                spans.append((start, start + x.nbytes))
                x = np.uint64(start)
            slots.append(x.tobytes().ljust(8, b"\0"))
        spans = np.array(spans, np.uint64).tobytes()
        if fault := _machine()[1](entry, b"".join(slots), blocks, threads, spans, len(spans) // 16):
            raise AssertionError(f"in {name}, {fault.decode()}")

    return run
