"""Defining an op in user code. docs/custom-ops.md has examples."""

import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, Node, emit
from headrace.core.graph.values import Dim, Kind, Value, as_value, like, tensor
from headrace.core.ir.variable import Variable, as_dtype
from headrace.core.kernels import dialect
from headrace.core.layers.helper import current_block, temporary
from headrace.core.ops import registry
from headrace.core.primitives import basic

__all__ = ["launch", "numpy", "op", "ops"]

_DEFINED: dict[str, Callable[..., Value]] = {}


class op:
    """Makes a layer of a function from tensors to one tensor.

    Its positional arguments are tensors and its keyword-only ones are settings. It runs when a
    program is built or compiled, on tensors that have a `dtype`, a `shape` and `dims`, but no data.
    """

    def __init__(self, function: Callable[..., Value]) -> None:
        update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._type = registry.CUSTOM + function.__name__
        self._rule: Callable[..., Any] | None = None
        given = self._signature.parameters.values()
        self._slots = [p.name for p in given if p.kind is not p.KEYWORD_ONLY]
        for p in given:
            plain = p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty
            if not (plain or (p.kind is p.KEYWORD_ONLY and p.name not in ("key", "stream"))):
                raise TypeError(
                    f"{function.__name__} cannot take {p}: tensors come first and have no default, "
                    "settings follow a *, and no setting is named key or stream"
                )
        earlier = _DEFINED.setdefault(self._type, function)
        if (earlier.__module__, earlier.__qualname__) != (
            function.__module__,
            function.__qualname__,
        ):
            raise ValueError(f"{earlier.__module__} has an op {function.__name__} already")

        def definition(*tensors: Value, **settings: Any) -> Value:
            return self._trace(tensors, settings)

        typed = [p.replace(annotation=Value if p.name in self._slots else object) for p in given]
        vars(definition)["__signature__"] = inspect.Signature(typed)
        registry.OPS[self._type] = registry.Definition(definition, self._slots, ["Out"])

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Replace the derived gradient by `rule(output's gradient, output, *inputs, **settings)`.

        That returns a gradient, or None, for each input.
        """
        self._rule = rule
        return rule

    def __call__(self, *arguments: Any, **keywords: Any) -> Variable:
        bound = self._signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        out, slots = temporary(self._type), dict(zip(self._slots, bound.args, strict=True))
        current_block().append_op(self._type, slots, {"Out": out}, bound.kwargs)
        return out

    def _trace(self, tensors: Sequence[Value], settings: dict[str, Any]) -> Value:
        bound = self._signature.bind(*tensors, **settings)
        bound.apply_defaults()
        inputs = map(basic.stop_gradient, tensors) if self._rule else tensors
        result = self._function(*inputs, **bound.kwargs)
        if not isinstance(result, Value) or result.kind is not Kind.TENSOR:
            raise RuleError(f"it must return one tensor, not {result!r}")
        if self._rule:
            rule = partial(self._rule, **bound.kwargs)
            result = emit(_GivenGradient([result, *tensors], [like(result)], rule))
        lods = [x.lod for x in tensors if x.lod and x.dims[:1] == result.dims[:1]]
        return basic.with_lod(result, result.lod or next(iter(lods), ()))


@dataclass(eq=False)
class _GivenGradient(Node):
    """Its first input, which was computed from the others."""

    rule: Callable[..., Any]

    owns_outputs = False

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        found, inputs = self.rule(grads[0], *self.inputs), self.inputs[1:]
        shares = list(found) if isinstance(found, list | tuple) else [found]
        if len(shares) != len(inputs):
            raise RuleError(f"its gradient must return {len(inputs)} values, not {len(shares)}")
        for x, share in zip(inputs, shares, strict=True):
            if share is not None:
                if not isinstance(share, Value) or share.dtype != x.dtype:
                    raise RuleError(f"the gradient of {x} cannot be {share!r}")
                yield x, basic.require(share, *x.dims)

    def expand(self) -> Sequence[Value]:
        return self.inputs[:1]


class _Ops:
    """The built-in ops as functions of tensors: `ops.tanh(x)`, `ops.reduce_sum(x, dim=[1])`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        rule = registry.OPS.get(name)
        if not isinstance(rule, registry.Definition):
            raise AttributeError(f"there is no op {name!r}")
        return rule.function


ops = _Ops()


def launch(
    kernel: Callable[..., None],
    count: Dim,
    *arguments: Value | float,
    dims: Sequence[Dim],
    dtype: str,
) -> Value:
    """The tensor that `kernel(i, lane, lanes, *arguments, out)` fills, run for each i < count."""
    code, output = dialect.kernel(kernel), _output(dims, dtype)
    if len(code.parameters) != len(arguments) + 1:
        raise RuleError(f"{code.name} takes {code.parameters}, but gets {len(arguments)} and out")
    if isinstance(count, int) and count < 0:
        raise RuleError(f"count cannot be {count}; take it from a tensor's dims, not its shape")
    return basic.launch(code, count, list(map(as_value, arguments)), output)[0]


def numpy(
    function: Callable[..., HostArray], *tensors: Value, dims: Sequence[Dim], dtype: str
) -> Value:
    """The result of `function` on the tensors' data. On a GPU, each step then waits for copies."""
    output = _output(dims, dtype)
    sizes = [as_value(dim) for x in (*tensors, output) for dim in x.dims]
    options = function, tuple(len(x.dims) for x in tensors), output.dtype
    return emit(_NumPy([*tensors, *sizes], [output], _call_numpy, options))


def _output(dims: Sequence[Dim], dtype: str) -> Value:
    """`x.shape` has -1 where `x.dims` has the size itself, which the memory must have too."""
    sizes = [dim if isinstance(dim, Value) else operator.index(dim) for dim in dims]
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise RuleError(f"dims cannot be {sizes}; take sizes from a tensor's dims, not its shape")
    return tensor(as_dtype(dtype).name, *sizes)


class _NumPy(basic.Host):
    differentiable = True  # So that a missing gradient is an error, and not a silent zero.


def _call_numpy(
    function: Callable[..., HostArray], ranks: tuple[int, ...], dtype: str, *inputs: Any
) -> HostArray:
    sizes, arrays = iter(inputs[len(ranks) :]), []
    for flat, rank in zip(inputs, ranks, strict=False):
        arrays.append(flat.reshape([next(sizes) for _ in range(rank)]))
        arrays[-1].flags.writeable = False
    result = np.array(function(*arrays), dtype, order="C")
    if list(result.shape) != (declared := list(sizes)):
        raise RuleError(f"its function returned the shape {list(result.shape)}, not {declared}")
    return result.ravel()
