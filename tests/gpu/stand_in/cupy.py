"""A strict stand-in for the part of CuPy that the back end uses.

Kernels are the very source that NVRTC would get, run by machine.cpp. Device arrays cannot be
read by the host, nor host arrays by a kernel. Queued work runs as late as it may, so a missing
wait or a buffer that is reused too soon gives a wrong result. `machine` counts what happens.
"""

import ctypes
import weakref
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np

from gpu.stand_in import native

machine = SimpleNamespace(
    counts=Counter(),  # Of launches, matmuls, uploads, downloads and waits.
    eager=(),  # The streams, "main" and "aside", whose work runs as soon as it is queued.
    largest_allocation=1 << 30,
    device=0,
    stream=None,
    sources={},  # Of all kernels so far, by name.
    math_modes={},  # Of each cuBLAS handle.
)
_pinned, _runners = weakref.WeakValueDictionary(), {}


def _on_current_device(*things):
    assert all(x.device == machine.device for x in things), "its GPU is not the current one"


class Device:
    def __init__(self, device):
        self.id, self._outer = device, []

    def __enter__(self):
        self._outer.append(machine.device)
        machine.device = self.id

    def __exit__(self, *error):
        machine.device = self._outer.pop()

    @property
    def mem_info(self):
        return machine.largest_allocation, 80 << 30


class Stream:
    null = None

    def __init__(self, null=False, non_blocking=False):
        assert null or non_blocking, "it would wait for the default stream"
        self._name = "main" if null else "aside"
        self._queue, self._queued, self._outer = deque(), 0, []

    def __enter__(self):
        self._outer.append(machine.stream)
        machine.stream = self

    def __exit__(self, *error):
        machine.stream = self._outer.pop()

    def wait_event(self, event):
        self._add(lambda: event._stream._run_until(event._position))

    def _add(self, work):
        self._queue.append(work)
        self._queued += 1
        if self._name in machine.eager:
            self._run_until(self._queued)

    def _has_run(self, position):
        return self._queued - len(self._queue) >= position

    def _run_until(self, position):
        while not self._has_run(position):
            self._queue.popleft()()


Stream.null = Stream(null=True)


def _queue(kind, work):
    """Outside `with stream` it fails, as work might there go to a stream of the user's."""
    machine.counts[kind] += 1
    machine.stream._add(work)


def _wait_for_stream():
    machine.counts["waits"] += 1
    assert machine.stream is Stream.null, "a blocking copy is ordered only with this stream"
    Stream.null._run_until(Stream.null._queued)


class Event:
    def __init__(self, disable_timing=False):
        self._stream = None

    def record(self):
        self._stream, self._position = machine.stream, machine.stream._queued

    @property
    def done(self):
        return self._stream._has_run(self._position)

    def synchronize(self):
        machine.counts["waits"] += not self.done
        self._stream._run_until(self._position)


def alloc_pinned_memory(size):
    memory = (ctypes.c_ubyte * size)()
    ctypes.memset(memory, 0xFF, size)
    _pinned[ctypes.addressof(memory)] = memory
    return memory


def _pinned_bytes(address, size):
    """A function that gives them, unless they have gone back to the pool by then."""
    assert address in _pinned, "a copy that is not waited for needs pinned memory"
    memory = weakref.ref(_pinned[address])

    def alive():
        assert memory() is not None, "pinned memory was released before its copy ran"
        return np.frombuffer(memory(), np.uint8, size)

    return alive


class _Address(int):
    pointer = None


class MemoryPointer:
    def __init__(self, values, device):
        self._values, self.device = values, device

    @property
    def ptr(self):
        address = _Address(self._values.ctypes.data)
        address.pointer = self
        return address

    def _bytes(self, size):
        _on_current_device(self)
        assert size <= self._values.nbytes
        return self._values.view(np.uint8)[:size]

    def copy_from_host(self, mem, size):
        _wait_for_stream()
        ctypes.memmove(self._bytes(size).ctypes.data, mem, size)

    def copy_to_host(self, mem, size):
        _wait_for_stream()
        ctypes.memmove(mem, self._bytes(size).ctypes.data, size)

    def copy_from_host_async(self, mem, size):
        if size:
            target, source = self._bytes(size), _pinned_bytes(mem, size)
            _queue("uploads", lambda: np.copyto(target, source()))

    def copy_to_host_async(self, mem, size):
        if size:
            target, source = _pinned_bytes(mem, size), self._bytes(size)
            kind = "downloads" if machine.stream is Stream.null else "downloads aside"
            _queue(kind, lambda: np.copyto(target(), source))

    def memset_async(self, value, size):
        target = self._bytes(size)
        _queue("fills", lambda: target.fill(value))


class ndarray:
    def __init__(self, values, device):
        self.data, self.dtype = MemoryPointer(values, device), values.dtype

    def __len__(self):
        return len(self.data._values)

    def __getitem__(self, part):
        assert isinstance(part, slice), "the host reads an element of a device array"
        return ndarray(self.data._values[part], self.data.device)

    def __array__(self, *_, **__):
        raise TypeError("the host reads a device array")


def empty(shape, dtype):
    dtype = np.dtype(dtype)
    if shape * dtype.itemsize > machine.largest_allocation:
        raise MemoryError
    unwritten = np.nan if dtype.kind == "f" else True if dtype.kind == "b" else np.iinfo(dtype).max
    return ndarray(np.full(shape, unwritten, dtype), machine.device)


class RawKernel:
    def __init__(self, code, name):
        assert machine.sources.setdefault(name, code) == code
        assert "atomic" not in code
        self._name, self._types = name, native.parameter_types(code, name)

    def __call__(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 1 << 31
        assert 0 < threads <= 1024
        types = [
            f"{x.dtype}*" if isinstance(x, ndarray) else type(x).__name__.replace("ndarray", "host")
            for x in args
        ]
        assert types == self._types, f"{self._name} takes {self._types}, not {types}"
        _on_current_device(*(x.data for x in args if isinstance(x, ndarray)))
        if self._name not in _runners:
            _runners.update(
                native.load({k: v for k, v in machine.sources.items() if k not in _runners})
            )
        values = [x.data._values if isinstance(x, ndarray) else x for x in args]
        _queue("launches", lambda: _runners[self._name](blocks, threads, values))


def _gemm(dtype):
    def matrix(address, flip, rows, columns, leading):
        """As cuBLAS sees it: column-major."""
        rows, columns = (columns, rows) if flip else (rows, columns)
        assert flip in (0, 1)
        assert leading >= max(rows, 1)
        values = address.pointer._values
        assert values.dtype == dtype
        _on_current_device(address.pointer)
        stored = values[: leading * columns].reshape(columns, leading)[:, :rows]
        return stored if flip else stored.T

    def gemm(handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        assert handle in machine.math_modes
        real = np.ctypeslib.as_ctypes_type(dtype)
        assert [real.from_address(factor).value for factor in (alpha, beta)] == [1, 0]
        a, b, c = (
            matrix(a, transa, m, k, lda),
            matrix(b, transb, k, n, ldb),
            matrix(c, 0, m, n, ldc),
        )
        _queue("matmuls", lambda: np.copyto(c, np.errstate(all="ignore")(np.dot)(a, b)))

    return gemm


def _create_handle():
    machine.math_modes[len(machine.math_modes) + 1] = 0
    return len(machine.math_modes)


def _set_math_mode(handle, mode):
    machine.math_modes[handle] = mode


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    MemoryPointer=MemoryPointer,
    alloc_pinned_memory=alloc_pinned_memory,
    cublas=SimpleNamespace(
        create=_create_handle,
        setMathMode=_set_math_mode,
        sgemm=_gemm(np.float32),
        dgemm=_gemm(np.float64),
    ),
)
