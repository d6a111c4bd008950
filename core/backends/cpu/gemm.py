"""The matrix product, on tiles that the workers share: scipy's BLAS, or our own if it is thin.

A BLAS copies both factors for every call, which is most of the work of a recurrent step or a small
batch. Ours reads them where they are.

How a product is tiled depends on its shape, the thread count and the processor, never on timing.
"""

import ctypes
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding
import numpy as np
from threadpoolctl import ThreadpoolController

from headrace.core.backends.cpu.machine_code import FIRST, LAST, Native, compile_source, processor

# On these, OpenBLAS multiplies up to a million elements in place, without first repacking them.
# Where b is used only a few times, repacking it costs half as much as the product itself.
_IN_PLACE_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")

_THIN = """
from headrace.core.backends.cpu.tiles import rows_multiplier, scratch_like

ROWS = 6
multiply_rows = rows_multiplier(ROWS, REGISTERS * 3 // 4, LANES)

def thin(flip_a, flip_b, m, n, k, lda, ldb, ldc, a, b, c):
    if flip_b and not flip_a and k >= 64 and m <= 16:
        dots(m, n, k, lda, ldb, ldc, a, b, c)
        return
    flipped = scratch_like(b, BLOCK)
    # Of a matrix that comes from far away, only a few rows at a time are fetched ahead.
    least = 64 if n * k <= 16 * BLOCK else 16
    most = 32 if flip_a and lda > 128 and m * k > 32 * BLOCK else 512
    depth = maximum(minimum(maximum(BLOCK // maximum(n, 1), least), minimum(k, most)), 1)
    width = BLOCK // depth // LANES * LANES
    a_row, a_step = (1, lda) if flip_a else (lda, 1)
    for p in range(0, maximum(k, 1), depth):
        for j in range(0, n, width):
            d, w = minimum(depth, k - p), minimum(width, n - j)
            block, b_row = advanced(b, p * ldb + j), ldb
            if flip_b:
                block, b_row = flipped, w
                for x in range(w):
                    for y in range(d):
                        flipped[y * w + x] = b[(j + x) * ldb + p + y]
            for i in range(0, m, ROWS):
                rows, tile = advanced(a, i * a_row + p * a_step), advanced(c, i * ldc + j)
                h = minimum(ROWS, m - i)
                multiply_rows(h, w, d, rows, a_row, a_step, block, b_row, tile, ldc, p)
"""
# For a flipped b, whose rows are then the columns: eight dot products at a time.
_DOTS = """
def dots(m, n, k, lda, ldb, ldc, a, b, c):
    for p in range(0, k, 2048):
        for j in range(0, n, 4):
            j1, j2, j3 = minimum(j + 1, n - 1), minimum(j + 2, n - 1), minimum(j + 3, n - 1)
            for i in range(0, m, 2):
                below = minimum(i + 1, m - 1)
                s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = real(0)
                for q in range(p, minimum(p + 2048, k)):
                    x, y = a[i * lda + q], a[below * lda + q]
                    b0, b1 = b[j * ldb + q], b[j1 * ldb + q]
                    b2, b3 = b[j2 * ldb + q], b[j3 * ldb + q]
                    s0, s1, s2, s3 = s0 + x * b0, s1 + x * b1, s2 + x * b2, s3 + x * b3
                    t0, t1, t2, t3 = t0 + y * b0, t1 + y * b1, t2 + y * b2, t3 + y * b3
                sums = s0, s1, s2, s3, t0, t1, t2, t3
                for row in range(minimum(2, m - i)):
                    for column in range(minimum(4, n - j)):
                        at = (i + row) * ldc + j + column
                        c[at] = sums[4 * row + column] + (c[at] if p else real(0))
"""
_GEMM = """
def gemm(first, last, threads, flip_a, flip_b, m, n, k, a, b, out):
    parts = maximum(minimum(threads, m * n * k >> 18), 1)
    lda, ldb = (m if flip_a else k), (k if flip_b else n)
    few_uses = minimum(m, n) <= 16 or k <= 16 or (m <= 48 and n * k <= 1 << 17)
    own = not BLAS or (m <= 16 and k >= 64 and not flip_a if flip_b else few_uses)
    height, width, depth = maximum(m, 1), maximum(n, 1), maximum(k, 1)
    if IN_PLACE and not (own or flip_b) and (m <= 256 or k <= 96) and m * n * k > 1_000_000:
        height, width, depth = 160, 64, 96
    by_rows = 4 * m >= 3 * n  # As other kernels share a matrix, unless that packs b too often.
    size = ((m if by_rows else n) + 8 * parts - 1) // (8 * parts) * 8
    for part in range(first, minimum(last, parts)):
        top, bottom, left, right = 0, m, part * size, minimum(part * size + size, n)
        if by_rows:
            top, bottom, left, right = part * size, minimum(part * size + size, m), 0, n
        for p in range(0, maximum(k, 1), depth):
            for i in range(top, bottom, height):
                rows = advanced(a, p * lda + i if flip_a else i * lda + p)
                for j in range(left, right, width):
                    columns = advanced(b, j * ldb + p if flip_b else p * ldb + j)
                    h, w = minimum(height, bottom - i), minimum(width, right - j)
                    d, tile = minimum(depth, k - p), advanced(out, i * n + j)
                    if own:
                        thin(flip_a, flip_b, h, w, d, lda, ldb, n, rows, columns, tile)
                    else:
                        blas_gemm(flip_a, flip_b, h, w, d, lda, ldb, n, rows, columns, tile, p)
"""


def blas_libraries() -> list[Any]:
    """Those that are loaded: NumPy's, and scipy's once a product has needed it."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@cache
def compile_gemm(dtype: str, blas: bool) -> Native:
    """Without `blas` it is as right for any shape, but slower for a large one."""
    architectures = _bind_blas(dtype) if blas else []
    in_place = any(name in _IN_PLACE_KERNELS for name in architectures)
    source = f"BLAS, IN_PLACE = {blas}, {in_place}\n{_GEMM}"
    signature = (FIRST, LAST, *["int64"] * 6, *[f"{dtype}*"] * 3)
    return compile_source("gemm", source, signature, {"thin": compile_thin(dtype, *_registers())})


def compile_thin(dtype: str, registers: int, size: int) -> Native:
    """For so many vector registers of `size` bytes. A block of b stays in the nearest cache."""
    item = np.dtype(dtype).itemsize
    tiles = hashlib.sha256(Path(__file__).with_name("tiles.py").read_bytes()).hexdigest()
    constants = f"REGISTERS, LANES, BLOCK = {registers}, {size // item}, {(1 << 15) // item}"
    signature = (*["int64"] * 8, *[f"{dtype}*"] * 3)
    dots = compile_source(
        "dots", f"real = {dtype}{_DOTS}", signature[2:], {}, {"reassoc", "contract"}
    )
    return compile_source("thin", f"# {tiles}\n{constants}\n{_THIN}", signature, {"dots": dots})


def _registers() -> tuple[int, int]:
    features = processor()[1].split(",")
    if "+avx512f" in features:
        return 32, 64
    return (16, 32) if "+avx" in features else (32, 16) if "+neon" in features else (16, 16)


def _bind_blas(dtype: str) -> list[str]:
    """Give its routine a fixed name, so that cached code finds it. Returns its architectures."""
    from scipy import LowLevelCallable  # Slow to import.
    from scipy.linalg import cython_blas

    routine = LowLevelCallable.from_cython(cython_blas, "sgemm" if dtype == "float32" else "dgemm")
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_in(("PyCapsule_GetPointer", ctypes.pythonapi))
    llvmlite.binding.add_symbol(
        f"headrace_gemm_{dtype}", address(routine.function, routine.signature.encode())
    )
    return [getattr(blas, "architecture", "") for blas in blas_libraries()]
