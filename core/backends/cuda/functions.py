"""The dialect's functions that CUDA C++ lacks. They need no header, so kernels compile quickly."""

THREADS = 128  # In every block. A power of two.

PREAMBLE = (
    f"constexpr int THREADS = {THREADS};"
    + """
typedef int int32;
typedef long long int64;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

template <class T> __device__ inline T plus(T a, T b) { return a + b; }
template <class T> __device__ inline T maximum(T a, T b) { return (a > b || a != a) ? a : b; }
template <class T> __device__ inline T minimum(T a, T b) { return (a < b || a != a) ? a : b; }

// As in Python, these round towards minus infinity.
template <class T> __device__ inline T floor_divide(T a, T b) {
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T> __device__ inline T floor_modulo(T a, T b) { return a - floor_divide(a, b) * b; }

// The tree is fixed, so a sum has the same bits whichever thread arrives first.
template <class T, T (*combine)(T, T)> __device__ inline T across_lanes(T x) {
    __shared__ T cells[THREADS];
    const int lane = threadIdx.x;
    cells[lane] = x;
    __syncthreads();
    for (int half = THREADS / 2; half > 0; half /= 2) {
        if (lane < half) cells[lane] = combine(cells[lane], cells[lane + half]);
        __syncthreads();
    }
    x = cells[0];
    __syncthreads();
    return x;
}
"""
)

REDUCTIONS = {"lane_sum": "plus", "lane_max": "maximum", "lane_min": "minimum"}
