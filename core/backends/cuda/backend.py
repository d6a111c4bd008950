"""A GPU behind the back-end interface."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from headrace.core.backends.base import Backend, Fetch, HostArray, OwnPasses, Signature
from headrace.core.backends.cuda.device import Gpu
from headrace.core.backends.cuda.functions import THREADS
from headrace.core.backends.cuda.kernels import translate
from headrace.core.backends.cuda.merging import merge_launches
from headrace.core.backends.cuda.placement import place
from headrace.core.backends.cuda.segments import sum_segments_by_column
from headrace.core.backends.cuda.transfers import Transfers
from headrace.core.compiler.sequences import scan_by_sequence
from headrace.core.graph.values import Value
from headrace.core.kernels.dialect import Array, Kernel


class CudaBackend(Backend):
    def __init__(self, index: int, tf32: bool) -> None:
        self._gpu = Gpu(index, tf32)
        self._transfers = Transfers(self._gpu)
        self._launcher = cache(self._new_launcher)

    def passes(self, states: Collection[Value], optimise: bool) -> OwnPasses:
        placing = partial(place, states=states, transfers=self._transfers)
        if not optimise:
            return OwnPasses([placing])
        return OwnPasses([scan_by_sequence, sum_segments_by_column, placing], [merge_launches])

    def empty(self, count: int, dtype: str) -> Array:
        with self._gpu.current():
            return self._gpu.empty(count, dtype)

    def upload(self, array: HostArray) -> Array:
        with self._gpu.current():
            copy = self._gpu.empty(len(array), array.dtype)
            self._gpu.write(copy, np.ascontiguousarray(array))
        return copy

    def overwrite(self, target: Array, values: HostArray) -> None:
        with self._gpu.current():
            self._gpu.write(target, np.ascontiguousarray(values))

    def download(self, array: Array) -> HostArray:
        with self._gpu.current():
            return self._gpu.read(array)

    def fetch(self, arrays: Sequence[Array]) -> Fetch:
        return self._transfers.fetch(arrays)

    def kernel(self, kernel: Kernel, signature: Signature) -> Callable[..., None]:
        return self._launcher(kernel, signature)

    def gemm(self, dtype: str, thin: bool = False) -> Callable[..., None]:
        with self._gpu.current():
            return self._gpu.gemm(dtype)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._gpu.current():
            try:
                yield
            finally:
                self._transfers.end_run()

    def _new_launcher(self, kernel: Kernel, signature: Signature) -> Callable[..., None]:
        translated = translate(kernel, signature)
        run = self._gpu.compile(translated.source, translated.name)
        lanes, width, block = translated.lanes, translated.width, (THREADS,)
        # CuPy passes a number's bytes as they are, so each must have its parameter's very type.
        numbers = [
            (k, np.dtype(t).type) for k, t in enumerate(("int64", *signature)) if "[" not in t
        ]

        def launch(*given: Any) -> None:
            if count := given[0]:
                threads = count * (lanes if width is None else max(given[1 + width], lanes))
                arguments = list(given)
                for k, convert in numbers:
                    arguments[k] = convert(given[k])
                run((-(-threads // THREADS),), block, tuple(arguments))

        return launch
