"""Back ends: where arrays live and kernels run."""

from dataclasses import dataclass
from functools import cache

from headrace.core.backends.base import Backend


@dataclass(frozen=True)
class CPUPlace:
    """The host's processor."""

    def __str__(self) -> str:
        return "cpu"


Place = CPUPlace


@cache
def backend_for(place: Place) -> Backend:
    from headrace.core.backends.cpu.backend import CpuBackend  # numba is slow to import.

    return CpuBackend()


def choose_place(device: str | Place | None) -> Place:
    if device in (None, "cpu", CPUPlace()):
        return CPUPlace()
    raise ValueError(f"there is no device {device!r}; use 'cpu'")
