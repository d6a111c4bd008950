"""A lane kernel as a CUDA kernel: thread t is lane `t % lanes` of `i = t // lanes`.

Lanes that talk to each other fill one block. Others can be any number, so where one argument
bounds all lane loops there is a lane for each element, and no thread idles however narrow a row.
"""

import ast
import hashlib
from dataclasses import dataclass
from functools import cache

from headrace.core.backends.base import Signature
from headrace.core.backends.cuda.functions import PREAMBLE, REDUCTIONS, THREADS
from headrace.core.backends.cuda.translation import Translation, declared, lane_loop_stop, names_in
from headrace.core.kernels.dialect import Kernel

_ENTRY = """
extern "C" __global__ void __launch_bounds__(THREADS) NAME({parameters}) {{
    const int64 lanes = {lanes}, thread = (int64)blockIdx.x * THREADS + threadIdx.x;
    if (thread < count * lanes) {function}({arguments});
}}
"""


@dataclass(frozen=True)
class CudaKernel:
    """Its arguments are the count, and then the lane kernel's."""

    name: str
    source: str
    lanes: int
    width: int | None  # The argument that gives the number of lanes instead, if it is larger.


@cache
def translate(kernel: Kernel, signature: Signature) -> CudaKernel:
    lanes, width = _lanes(kernel)
    translation = Translation()
    function = translation.kernel(kernel, signature, one_pass=width is not None)
    # With callees, lanes read what other lanes wrote, which `restrict` would let them miss.
    parameters = [
        declared(name, dtype, exclusive=not kernel.callees)
        for name, dtype in zip(kernel.parameters, signature, strict=True)
    ]
    entry = _ENTRY.format(
        parameters=", ".join(["int64 count", *parameters]),
        lanes=f"maximum<int64>({width}_, {lanes})" if width else lanes,
        function=function,
        arguments=", ".join(
            ["thread / lanes", "thread % lanes", "lanes", *(f"{p}_" for p in kernel.parameters)]
        ),
    )
    source = "\n".join([PREAMBLE, *translation.definitions])
    name = f"{kernel.name.strip('_')}_{hashlib.sha256((source + entry).encode()).hexdigest()[:12]}"
    source += entry.replace(" NAME(", f" {name}(", 1)
    return CudaKernel(name, source, lanes, kernel.parameters.index(width) if width else None)


def fills_a_block(kernel: Kernel) -> bool:
    return bool(kernel.callees or names_in(ast.parse(kernel.body)) & REDUCTIONS.keys())


def _lanes(kernel: Kernel) -> tuple[int, str | None]:
    body = ast.parse(kernel.body)
    if fills_a_block(kernel):
        return THREADS, None
    if "lanes" not in names_in(body):
        return 1, None
    bounds = {_bound(stop) for node in ast.walk(body) if (stop := lane_loop_stop(node))}
    if len(bounds) == 1 and bounds <= {*kernel.parameters} - names_in(body, context=ast.Store):
        return 1, bounds.pop()
    return THREADS, None


def _bound(stop: ast.expr) -> str | None:
    """A variable that is no less than `stop`."""
    match stop:
        case ast.Name(id=name) | ast.Call(func=ast.Name(id="minimum"), args=[ast.Name(id=name), _]):
            return name
    return None
