"""The CPU back end: lane kernels and whole time loops compiled by numba, and scipy's BLAS."""
