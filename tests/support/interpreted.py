"""The CPU back end with its kernels run as plain Python.

That costs no compile time, and shows what machine code hides: an index past the end, memory that
is read before it is written, and a written array that overlaps another argument.
"""

import re
from functools import cache

import numpy as np

from headrace.core.backends.base import real_type
from headrace.core.backends.cpu.backend import CpuBackend
from headrace.core.kernels import dialect


class Interpreted(CpuBackend):
    def empty(self, count, dtype):
        return np.full(count, np.nan if np.dtype(dtype).kind == "f" else 1 << 30).astype(dtype)

    def kernel(self, kernel, signature):
        function = _defined(kernel.source, kernel.name, real_type(signature))
        written = set(re.findall(r"^\s*(\w+)\[.*\] [-+]?= ", kernel.body, re.MULTILINE))

        def launch(count, *arguments):
            named = dict(zip(kernel.parameters, arguments, strict=True))
            for name in written:  # One array may be given twice, to be written in two windows.
                others = [x for key, x in named.items() if key not in written]
                assert not any(np.may_share_memory(named[name], x) for x in others), kernel.source
            with np.errstate(all="ignore"):
                for i in range(count):
                    function(i, 0, 1, *arguments)

        return launch

    def loop(self, source, signature, routines):
        namespace = {name: self.routine(routine) for name, routine in routines.items()}
        exec(source, namespace)
        return namespace["loop"]


@cache
def _defined(source, name, real):
    namespace = vars(dialect) | {"real": np.dtype(real).type}
    exec(source, namespace)
    return namespace[name]


@cache
def backend():
    return Interpreted()
