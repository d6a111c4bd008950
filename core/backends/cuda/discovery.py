"""Finding GPUs without CuPy, and without taking memory on any of them."""

import ctypes
import os


def visible_gpus() -> list[str]:
    """What CUDA_VISIBLE_DEVICES must say to give a child process each GPU that this one sees."""
    count = gpu_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed is not None else list(map(str, range(count)))
    return [name.strip() for name in names[:count]]


def gpu_count() -> int:
    """The driver's own answer, which heeds containers and CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
