"""Back ends: where arrays live and kernels run."""

import importlib.util
import os
import re
from dataclasses import dataclass, field
from functools import cache

from headrace.core.backends.base import Backend, DeviceError
from headrace.core.backends.cuda import discovery


@dataclass(frozen=True)
class CPUPlace:
    """The host's processor."""

    def __str__(self) -> str:
        return "cpu"


@dataclass(frozen=True)
class CUDAPlace:
    """One of the visible GPUs. With `tf32`, cuBLAS may round float32 factors to 10 bits."""

    index: int = 0
    tf32: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.index, int) or self.index < 0:
            raise ValueError(f"GPUs are numbered from 0, so there is no GPU {self.index!r}")

    def __str__(self) -> str:
        return f"cuda:{self.index}" + " with TF32" * self.tf32


Place = CPUPlace | CUDAPlace


def choose_place(device: str | Place | None) -> Place:
    """The place that `device` names. With None, the first GPU if there is one."""
    if device is None:
        device = "cuda" if discovery.gpu_count() else "cpu"
    if device in ("cpu", CPUPlace()):
        return CPUPlace()
    if isinstance(device, str) and (named := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        device = CUDAPlace(int(named[1] or 0))
    if not isinstance(device, CUDAPlace):
        raise ValueError(f"there is no device {device!r}; use 'cpu', 'cuda' or 'cuda:N'")
    _check_usable(device)
    return device


@cache
def backend_for(place: Place) -> Backend:
    """Each is imported when it is needed, since numba and CuPy are slow to import."""
    if isinstance(place, CUDAPlace):
        from headrace.core.backends.cuda.backend import CudaBackend

        return CudaBackend(place.index, place.tf32)
    from headrace.core.backends.cpu.backend import CpuBackend

    return CpuBackend()


def _check_usable(place: CUDAPlace) -> None:
    if place.index >= (count := discovery.gpu_count()):
        seen = f"only {count}" if count else "no"
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "see nvidia-smi" if listed is None else f"CUDA_VISIBLE_DEVICES is {listed!r}"
        raise DeviceError(
            f"cuda:{place.index} was asked for, but this process sees {seen} "
            f"NVIDIA GPU{'s' * (count > 1)} ({hint})"
        )
    if importlib.util.find_spec("cupy") is None:
        raise DeviceError(
            'there is a GPU, but CuPy is not installed: run pip install "headrace[gpu]", '
            'or train on the CPU with device="cpu"'
        )
