"""Reductions over axes, and ranking along one."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Protocol

from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import call, call_all, named

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "cumsum",
    "mean",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "topk",
]


class _Reduction(Protocol):
    def __call__(
        self,
        input: Variable,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
    ) -> Variable: ...


def _reduction(op_type: str, result: str) -> _Reduction:
    def layer(
        input: Variable,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
    ) -> Variable:
        axes = [dim] if isinstance(dim, Integral) else dim
        return call(op_type, input, dim=axes, keep_dim=keep_dim, name=name)

    return named(layer, op_type, f"{result} over the axes `dim`, by default all.")


reduce_sum = _reduction("reduce_sum", "The sum")
reduce_mean = _reduction("reduce_mean", "The mean")
reduce_prod = _reduction("reduce_prod", "The product")
reduce_max = _reduction("reduce_max", "The largest")
reduce_min = _reduction("reduce_min", "The smallest")
reduce_all = _reduction("reduce_all", "Whether all bools hold")
reduce_any = _reduction("reduce_any", "Whether any bool holds")


def mean(x: Variable, name: str | None = None) -> Variable:
    """The mean of all elements."""
    return call("mean", x, name=name)


def cumsum(
    x: Variable, axis: int | None = None, exclusive: bool | None = None, reverse: bool | None = None
) -> Variable:
    """Along the last axis, unless another is given."""
    return call("cumsum", x, axis=axis, exclusive=exclusive, reverse=reverse)


def argmax(x: Variable, axis: int = 0) -> Variable:
    """The place of the largest along `axis`, as int64. Of equals it is the first."""
    return call("arg_max", x, axis=axis)


def argmin(x: Variable, axis: int = 0) -> Variable:
    """The place of the smallest along `axis`, as int64. Of equals it is the first."""
    return call("arg_max", x, axis=axis, largest=False)


def topk(input: Variable, k: int, name: str | None = None) -> tuple[Variable, Variable]:
    """The `k` largest along the last axis, best first, and their places."""
    return _ranked(input, name, k=k)


def argsort(
    input: Variable, axis: int = -1, descending: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """The sorted values, and their places. Ties keep their order."""
    return _ranked(input, name, axis=axis, largest=descending)


def _ranked(x: Variable, name: str | None, **attrs: Any) -> tuple[Variable, Variable]:
    values, places = call_all("top_k", x, name=name, **attrs)
    return values, places
