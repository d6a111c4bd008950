"""The dialect that kernels are written in, once, for every back end.

A kernel is `def name(i, lane, lanes, *arguments)`. It runs once for each `i` below a count, and
shares that work between `lanes` lanes with `for j in range(lane, width, lanes)`. Arrays are flat,
nothing is bounds-checked, and an array that is written overlaps no other argument. There is no
`return`, no slicing and no array expression, and the only calls are to the names below.

Each back end binds these names to its own versions. The ones here say what they mean.
"""

import ast
import inspect
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
Scalar: TypeAlias = Any

real: Scalar = np.float64  # The kernel's float type. A bare literal would compute in float64.
float32: Scalar = np.float32
float64: Scalar = np.float64
int32: Scalar = np.int32
int64: Scalar = np.int64
uint64: Scalar = np.uint64
# On a GPU each of these ufuncs, up to fabs, is C's function of the same name.
exp: Scalar = np.exp
log: Scalar = np.log
log1p: Scalar = np.log1p
sqrt: Scalar = np.sqrt
tanh: Scalar = np.tanh
cos: Scalar = np.cos
sin: Scalar = np.sin
asin: Scalar = np.arcsin
acos: Scalar = np.arccos
atan: Scalar = np.arctan
floor: Scalar = np.floor
ceil: Scalar = np.ceil
pow: Scalar = np.power
erf: Scalar = np.frompyfunc(math.erf, 1, 1)
fabs: Scalar = np.abs
maximum: Scalar = np.maximum  # Unlike the builtins, these two pass NaN on.
minimum: Scalar = np.minimum


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + exp(-x))


def lane_sum(x: Scalar) -> Scalar:
    """The sum of `x` over all lanes. Every lane must make the call."""
    return x


def lane_max(x: Scalar) -> Scalar:
    """The largest `x` of all lanes. Every lane must make the call."""
    return x


def prefetch(x: Array, width: int, index: Array, k: int, stop: int) -> None:
    """A hint, as a statement of its own: the rows of `x` at `index[k:stop]` are read in turn."""


def mix(key: Scalar, item: Scalar) -> Scalar:
    """Hash two integers into one: SplitMix64's output for state `key` at position `item`."""
    z = uint64(key) + (uint64(item) + uint64(1)) * uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(z ^ (z >> uint64(31)))


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[str, ...]  # Those after i, lane and lanes.
    body: str
    # Only a kernel that is generated for a GPU has these. It may call `name(count, *arguments)`,
    # after which its lanes see all that was written, and may take `array[start:]`.
    callees: tuple[tuple[str, "Kernel"], ...] = ()

    @property
    def source(self) -> str:
        """Without its hints, which only the CPU has a use for."""
        header = f"def {self.name}({', '.join(('i', 'lane', 'lanes', *self.parameters))}):\n"
        lines = [
            line for line in self.body.split("\n") if not line.lstrip().startswith("prefetch(")
        ]
        return header + textwrap.indent("\n".join(lines), "    ") + "\n"


@cache
def kernel(function: Callable[..., None]) -> Kernel:
    """Turn a function in the dialect into a kernel."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    statements = definition.body[1:] if ast.get_docstring(definition) else definition.body
    parameters = tuple(argument.arg for argument in definition.args.args[3:])
    return Kernel(function.__name__, parameters, "\n".join(map(ast.unparse, statements)))
