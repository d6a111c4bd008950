"""The CUDA back end: lane kernels translated to CUDA C++, and CuPy to compile and run them."""
