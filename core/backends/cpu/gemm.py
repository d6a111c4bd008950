"""The matrix product: scipy's BLAS, on tiles that the workers share.

How a product is tiled depends on its shape, the thread count and the processor, never on timing.
"""

import ctypes
from functools import cache
from typing import Any

import llvmlite.binding
from threadpoolctl import ThreadpoolController

from headrace.core.backends.cpu.machine_code import FIRST, LAST, Native, compile_source

# On these, OpenBLAS multiplies up to a million elements in place, without first repacking them.
# Where b is used only a few times, repacking it costs half as much as the product itself.
_IN_PLACE_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")

_SOURCE = """
def gemm(first, last, threads, flip_a, flip_b, m, n, k, a, b, out):
    parts = maximum(minimum(threads, m * n * k >> 20), 1)
    lda, ldb = (m if flip_a else k), (k if flip_b else n)
    height, width, depth = maximum(m, 1), maximum(n, 1), maximum(k, 1)
    if IN_PLACE and not flip_b and (m <= 256 or k <= 96) and m * n * k > 1_000_000:
        height, width, depth = 160, 64, 96
    size = (maximum(m, n) + 16 * parts - 1) // (16 * parts) * 16
    for part in range(first, minimum(last, parts)):
        top, bottom, left, right = 0, m, part * size, minimum(part * size + size, n)
        if m >= n:
            top, bottom, left, right = part * size, minimum(part * size + size, m), 0, n
        for p in range(0, maximum(k, 1), depth):
            for i in range(top, bottom, height):
                rows = advanced(a, p * lda + i if flip_a else i * lda + p)
                for j in range(left, right, width):
                    columns = advanced(b, j * ldb + p if flip_b else p * ldb + j)
                    h, w = minimum(height, bottom - i), minimum(width, right - j)
                    d, tile = minimum(depth, k - p), advanced(out, i * n + j)
                    blas_gemm(flip_a, flip_b, h, w, d, lda, ldb, n, rows, columns, tile, p)
"""


def blas_libraries() -> list[Any]:
    """Those that are loaded: NumPy's, and scipy's once there has been a product."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@cache
def compile_gemm(dtype: str) -> Native:
    from scipy import LowLevelCallable  # Slow to import, and of no use to a server.
    from scipy.linalg import cython_blas

    routine = LowLevelCallable.from_cython(cython_blas, "sgemm" if dtype == "float32" else "dgemm")
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_in(("PyCapsule_GetPointer", ctypes.pythonapi))
    llvmlite.binding.add_symbol(
        f"headrace_gemm_{dtype}", address(routine.function, routine.signature.encode())
    )
    in_place = any(
        getattr(blas, "architecture", "") in _IN_PLACE_KERNELS for blas in blas_libraries()
    )
    source = f"IN_PLACE = {in_place}\n{_SOURCE}"
    return compile_source("gemm", source, (FIRST, LAST, *["int64"] * 6, *[f"{dtype}*"] * 3))
