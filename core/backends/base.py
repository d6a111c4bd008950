"""What the compiler needs from a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from headrace.core.graph.nodes import Graph
from headrace.core.graph.values import Value
from headrace.core.kernels.dialect import Array, Kernel

HostArray: TypeAlias = NDArray[Any]
# A dtype for each argument: "float32[]" is a flat array, and "int64" a Python number.
Signature: TypeAlias = tuple[str, ...]


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used. The message is one line."""


class Fetch:
    """Host copies of some arrays. These have arrived; a back end's own may be on their way."""

    def __init__(self, copies: list[HostArray]) -> None:
        self._copies = copies

    def ready(self) -> bool:
        return True

    def result(self) -> list[HostArray]:
        return self._copies


@dataclass(frozen=True)
class Routine:
    """Something that compiled code calls: a kernel with its signature, or a matmul's dtype."""

    kernel: Kernel | None
    signature: Signature
    thin: bool = False  # Of a matmul: one of its three matrices is known to be small.


@dataclass(frozen=True)
class OwnPasses:
    """What a back end does to a graph just before its kernels are made, and after."""

    before: Sequence[Callable[[Graph], Graph]] = ()
    after: Sequence[Callable[[Graph], Graph]] = ()


class Backend(ABC):
    """Arrays are flat and contiguous everywhere behind this interface."""

    @abstractmethod
    def empty(self, count: int, dtype: str) -> Array: ...

    @abstractmethod
    def upload(self, array: HostArray) -> Array:
        """A copy on the device."""

    @abstractmethod
    def download(self, array: Array) -> HostArray:
        """A copy on the host."""

    @abstractmethod
    def kernel(self, kernel: Kernel, signature: Signature) -> Callable[..., None]:
        """A function `(count, *arguments)` that runs the kernel for each i below count."""

    @abstractmethod
    def gemm(self, dtype: str, thin: bool = False) -> Callable[..., None]:
        """A function `(transpose_a, transpose_b, m, n, k, a, b, out)` for row-major matrices."""

    def overwrite(self, target: Array, values: HostArray) -> None:
        target[:] = values

    def loop(
        self, source: str, signature: Signature, routines: Mapping[str, Routine]
    ) -> Callable[..., None]:
        """The function `loop` of `source`, which only slices its arguments and calls routines.

        If it has a loop over `range(parts)`, its first argument, the parts may run at once.
        """
        namespace = {name: self.routine(routine) for name, routine in routines.items()}
        exec(compile(source, "<headrace loop>", "exec"), namespace)
        return namespace["loop"]

    @abstractmethod
    def running(self) -> AbstractContextManager[object]:
        """The context that compiled programs run in."""

    def passes(self, states: Collection[Value], optimise: bool) -> OwnPasses:
        """`states` are those args of the graph that are on the device already."""
        return OwnPasses()

    def fetch(self, arrays: Sequence[Array]) -> Fetch:
        """Copy the arrays as they are now, if possible without waiting. Only inside `running`."""
        return Fetch(list(map(self.download, arrays)))

    def routine(self, routine: Routine) -> Callable[..., None]:
        if routine.kernel is None:
            return self.gemm(routine.signature[0], routine.thin)
        return self.kernel(routine.kernel, routine.signature)


def real_type(signature: Signature) -> str:
    """What `real` means in a kernel: the type of its first float array."""
    return next((t.removesuffix("[]") for t in signature if t in _FLOAT_ARRAYS), "float32")


_FLOAT_ARRAYS = ("float32[]", "float64[]")
