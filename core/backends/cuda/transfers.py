"""Copies between the host and a GPU that the host does not wait for."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from headrace.core.backends.base import Fetch, HostArray
from headrace.core.backends.cuda.device import Event, Gpu
from headrace.core.kernels.dialect import Array

_RUNS_AHEAD = 4  # Each holds its feed in pinned memory, which the system cannot page out.


class Arrival(Fetch):
    def __init__(self, pinned: list[HostArray], event: Event) -> None:
        super().__init__(pinned)
        self._event = event

    def ready(self) -> bool:
        return self._event.done

    def result(self) -> list[HostArray]:
        """In ordinary memory, since users keep fetches for as long as they like."""
        return [array.copy() for array in self.pinned()]

    def pinned(self) -> list[HostArray]:
        self._event.synchronize()
        return super().result()


class Transfers:
    """Keeps pinned memory out of the pool for as long as the GPU may still use it.

    Whether an array in a loop's carry or in a tensor array is on the host is only known as the
    program runs, so each method takes arrays from either side.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._in_use: list[HostArray] = []  # By copies on the main stream since the last run ended.
        self._runs: deque[tuple[Event, list[HostArray]]] = deque()
        self._aside: deque[Arrival] = deque()

    def to_device(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return array
        pinned = self._gpu.pinned(len(array), array.dtype)
        pinned[:] = array
        copy = self._gpu.empty(len(array), array.dtype)
        self._gpu.copy_in(copy, pinned)
        with self._lock:
            self._in_use.append(pinned)
        return copy

    def to_host(self, array: Array) -> HostArray:
        """The one transfer that waits for the GPU."""
        return array if isinstance(array, np.ndarray) else self._gpu.read(array)

    def fetch(self, arrays: Sequence[Array]) -> Arrival:
        copies = list(map(self._copy_out, arrays))
        with self._lock:
            self._in_use += copies
        return Arrival(copies, self._gpu.event())

    def fetch_aside(self, array: Array) -> Arrival:
        """The array must not change until it has arrived."""
        with self._gpu.aside():
            arrival = Arrival([self._copy_out(array)], self._gpu.event())
        with self._lock:
            self._aside.append(arrival)
        return arrival

    def end_run(self) -> None:
        with self._lock:
            self._runs.append((self._gpu.event(), self._in_use))
            self._in_use = []
            if len(self._runs) > _RUNS_AHEAD:
                self._runs[0][0].synchronize()
            while self._runs and self._runs[0][0].done:
                self._runs.popleft()
            while self._aside and self._aside[0].ready():
                self._aside.popleft()

    def _copy_out(self, array: Array) -> HostArray:
        if isinstance(array, np.ndarray):
            return array.copy()
        pinned = self._gpu.pinned(len(array), array.dtype)
        self._gpu.copy_out(pinned, array)
        return pinned


class Outbox:
    """Gradients on their way to the host while the backward pass goes on. They leave in order."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._waiting: deque[tuple[Arrival, Array, Callable[[HostArray], None]]] = deque()

    def add(self, gradient: Array, send: Callable[[HostArray], None]) -> None:
        self._waiting.append((self._transfers.fetch_aside(gradient), gradient, send))
        while self._waiting and self._waiting[0][0].ready():
            self._send_first()

    def flush(self) -> None:
        while self._waiting:
            self._send_first()

    def _send_first(self) -> None:
        arrival, _, send = self._waiting[0]
        send(*arrival.pinned())
        self._waiting.popleft()
