"""Scopes: where parameters and other state live between runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from headrace.core.backends.base import Backend, HostArray
from headrace.core.errors import Origin, RuleError, Site
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.kernels.dialect import Array
from headrace.core.tensors import converted


class Stored(ABC):
    """A tensor of fixed shape and dtype, wherever it is kept."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.name, self.dims, self.dtype = name, shape, dtype

    @abstractmethod
    def read(self) -> HostArray:
        """A flat copy."""

    @abstractmethod
    def write(self, values: HostArray) -> None:
        """Take a copy of flat `values`, which have the right size and dtype."""

    @abstractmethod
    def read_rows(self, rows: range) -> HostArray:
        """Like `read`, for a run of rows. A table may be too large to be read whole."""

    @abstractmethod
    def write_rows(self, rows: range, values: HostArray) -> None: ...

    def get_tensor(self) -> "Stored":
        return self

    def shape(self) -> list[int]:
        return list(self.dims)

    def set(self, values: ArrayLike, place: object = None) -> None:
        with on_behalf_of(Site("set", (self.name,), Origin.of_caller())):
            array = converted(values, self.dtype)
            if array.shape != self.dims:
                raise RuleError(
                    f"its shape is {list(self.dims)}, but the value's is {list(array.shape)}"
                )
        self.write(array.ravel())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self.read().reshape(self.dims), dtype)


class DeviceTensor(Stored):
    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], backend: Backend
    ) -> None:
        super().__init__(name, shape, dtype)
        self.backend = backend
        self.array: Array = backend.empty(int(np.prod(shape)), dtype.name)

    def read(self) -> HostArray:
        return self.backend.download(self.array)

    def write(self, values: HostArray) -> None:
        self.array = self.backend.upload(values)

    def read_rows(self, rows: range) -> HostArray:
        return self.backend.download(self._window(rows))

    def write_rows(self, rows: range, values: HostArray) -> None:
        self.backend.overwrite(self._window(rows), values)

    def _window(self, rows: range) -> Array:
        width = math.prod(self.dims[1:])
        return self.array[rows.start * width : rows.stop * width]


class Scope:
    """The values of persistable variables, by name."""

    def __init__(self) -> None:
        self.tensors: dict[str, Stored] = {}

    def find_var(self, name: str) -> Stored | None:
        return self.tensors.get(name)


_global = Scope()


def global_scope() -> Scope:
    """The scope that an executor uses unless it is given another."""
    return _global


@contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Makes `scope` the global scope within a `with` block."""
    global _global
    saved, _global = _global, scope
    try:
        yield
    finally:
        _global = saved
