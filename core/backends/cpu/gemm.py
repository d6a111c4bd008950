"""The matrix product, in parts that the workers share: scipy's BLAS, or our own if it is thin.

A BLAS first copies both factors, and waits for memory while it does. That is most of the work of a
recurrent step, and a third of a small batch's. Ours reads `a` where it is, and fetches the next
block of `b` while it multiplies this one.

How a product is shared depends on its shape, the thread count and the processor, never on timing.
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

_ANY_ORDER = "reassoc", "contract"

_THIN = """
from headrace.core.backends.cpu.tiles import fetch, rows_multiplier, scratch_like

ROWS = 6
multiply_rows = rows_multiplier(ROWS, REGISTERS * 3 // 4, LANES)

def thin(flip_a, flip_b, m, n, k, lda, ldb, ldc, a, b, c):
    if flip_b and not flip_a and k >= 64 and m <= 16:
        dots(m, n, k, lda, ldb, ldc, a, b, c)
        return
    copy, near = scratch_like(b, 2 * BLOCK), n * k <= 16 * BLOCK
    copied = flip_b or (m > (48 if near else 24) and n > 128 and n * k > BLOCK)
    if copied:
        blocks = maximum((k + 255) // 256, 1)
        depth, width = maximum((k + blocks - 1) // blocks, 1), 4 * LINE
    else:  # Of a matrix that comes from far away, only a few rows at a time are fetched ahead.
        least = 64 if near else 16
        most = 32 if flip_a and lda > 128 and m * k > 32 * BLOCK else 512
        depth = maximum(minimum(maximum(BLOCK // maximum(n, 1), least), minimum(k, most)), 1)
        width = BLOCK // depth // LANES * LANES
    a_row, a_step = (1, lda) if flip_a else (lda, 1)
    b_column, b_step = (ldb, 1) if flip_b else (1, ldb)
    lines, length = (width, depth) if flip_b else (depth, width)
    each = (lines * ROWS + m - 1) // maximum(m, 1) if copied else 0  # Fetched with each tile.
    for p in range(0, maximum(k, 1), depth):
        for j in range(0, n, width):
            d, w = minimum(depth, k - p), minimum(width, n - j)
            block, b_row = advanced(b, p * b_step + j * b_column), ldb
            following = width * b_column if j + width < n else depth * b_step - j * b_column
            ahead, line = advanced(block, following), 0
            if copied:
                copy_block(flip_b, d, w, block, ldb, copy, width)
                block, b_row = copy, width
            for i in range(0, m, ROWS):
                for y in range(line, minimum(line + each, lines)):
                    for x in range(0, length, LINE):
                        fetch(ahead, y * ldb + x)
                rows, tile = advanced(a, i * a_row + p * a_step), advanced(c, i * ldc + j)
                h, line = minimum(ROWS, m - i), line + each
                multiply_rows(h, w, d, rows, a_row, a_step, block, b_row, tile, ldc, p)
"""
_COPY_BLOCK = """
from headrace.core.backends.cpu.tiles import transpose_8_by_4

def copy_block(flip, height, width, x, x_row, out, out_row):
    for j in range(0, width if flip else 0, 8):
        whole = height // 4 * 4 if j + 8 <= width else 0
        for i in range(0, whole, 4):
            source, target = advanced(x, j * x_row + i), advanced(out, i * out_row + j)
            transpose_8_by_4(source, x_row, target, out_row)
        for i in range(whole, height):
            for column in range(j, minimum(j + 8, width)):
                out[i * out_row + column] = x[column * x_row + i]
    for i in range(0 if flip else height):
        for j in range(width):
            out[i * out_row + j] = x[i * x_row + j]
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
    by_rows = 4 * m >= 3 * n  # As other kernels share a matrix, unless that copies b too often.
    size = ((m if by_rows else n) + 8 * parts - 1) // (8 * parts) * 8
    for part in range(first, minimum(last, parts)):
        i, j = (part * size, 0) if by_rows else (0, part * size)
        h, w = (minimum(size, m - i), n) if by_rows else (m, minimum(size, n - j))
        if h <= 0 or w <= 0:
            break
        rows, columns = advanced(a, i if flip_a else i * k), advanced(b, j * k if flip_b else j)
        tile = advanced(out, i * n + j)
        crowded = flip_a and m % 256 == 0  # All of a's rows would want one place in the cache.
        few_rows = h <= (48 if crowded else 512)
        if not BLAS or few_rows or (minimum(w, k) <= 16 and not flip_b):
            thin(flip_a, flip_b, h, w, k, lda, ldb, n, rows, columns, tile)
        else:
            blas_gemm(flip_a, flip_b, h, w, k, lda, ldb, n, rows, columns, tile)
"""


def blas_libraries() -> list[Any]:
    """Those that are loaded: NumPy's, and scipy's once a product has needed it."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@cache
def compile_gemm(dtype: str, blas: bool) -> Native:
    """Without `blas` it is as right for any shape, but slower for a large one."""
    if blas:
        _bind_blas(dtype)
    source = f"BLAS = {blas}\n{_GEMM}"
    signature = (FIRST, LAST, *["int64"] * 6, *[f"{dtype}*"] * 3)
    return compile_source("gemm", source, signature, {"thin": compile_thin(dtype, *_registers())})


def compile_thin(dtype: str, registers: int, size: int) -> Native:
    """For so many vector registers of `size` bytes."""
    item = np.dtype(dtype).itemsize
    tiles = hashlib.sha256(Path(__file__).with_name("tiles.py").read_bytes()).hexdigest()
    sizes = registers, *(count // item for count in (size, 64, 1 << 15))
    constants = f"REGISTERS, LANES, LINE, BLOCK = {sizes}"
    signature = (*["int64"] * 8, *[f"{dtype}*"] * 3)
    data, whole = f"{dtype}*", "int64"
    copying = whole, whole, whole, data, whole, data, whole
    callees = {
        "dots": compile_source("dots", f"real = {dtype}{_DOTS}", signature[2:], {}, _ANY_ORDER),
        "copy_block": compile_source("copy_block", f"# {tiles}{_COPY_BLOCK}", copying),
    }
    return compile_source("thin", f"# {tiles}\n{constants}{_THIN}", signature, callees)


def _registers() -> tuple[int, int]:
    features = processor()[1].split(",")
    if "+avx512f" in features:
        return 32, 64
    return (16, 32) if "+avx" in features else (32, 16) if "+neon" in features else (16, 16)


def _bind_blas(dtype: str) -> None:
    """Give its routine a fixed name, so that cached code finds it."""
    from scipy import LowLevelCallable  # Slow to import.
    from scipy.linalg import cython_blas

    routine = LowLevelCallable.from_cython(cython_blas, "sgemm" if dtype == "float32" else "dgemm")
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_in(("PyCapsule_GetPointer", ctypes.pythonapi))
    llvmlite.binding.add_symbol(
        f"headrace_gemm_{dtype}", address(routine.function, routine.signature.encode())
    )
