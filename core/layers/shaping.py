"""Layers that rearrange elements."""

from collections.abc import Iterable, Sequence

from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import (
    Numbers,
    activated,
    call,
    call_sized,
    current_block,
    entries,
    has_variables,
    temporary,
    variable,
)

__all__ = [
    "concat",
    "expand",
    "expand_as",
    "flatten",
    "pad",
    "reshape",
    "shape",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "unsqueeze",
    "unstack",
]


def concat(input: Sequence[Variable], axis: int = 0, name: str | None = None) -> Variable:
    """Joined along `axis`. Along axis 0, one input's sequences follow another's."""
    return call("concat", list(input), axis=axis, name=name)


def split(
    input: Variable, num_or_sections: int | Sequence[int], dim: int = -1, name: str | None = None
) -> list[Variable]:
    """Into that many equal parts, or into parts of those sizes, of which one may be -1."""
    shape, sections = variable(input, "split").shape or (), num_or_sections
    if not isinstance(sections, Iterable):
        size = shape[dim] if -len(shape) <= dim < len(shape) else 0
        sections = [size // max(sections, 1)] * sections
    parts = [temporary("split", name) for _ in sections]
    current_block().append_op(
        "split", {"X": input}, {"Out": parts}, {"sections": sections, "axis": dim}
    )
    return parts


def reshape(
    x: Variable,
    shape: Numbers,
    actual_shape: Variable | None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Variable:
    """In `shape`, 0 keeps the input's size at that place, and one -1 takes what is left."""
    if actual_shape is not None:  # Then `shape` says which of the sizes are known already.
        sizes = zip(entries(shape), entries(actual_shape), strict=True)
        shape = [n if isinstance(n, int) and n > 0 else actual for n, actual in sizes]
    if has_variables(shape):
        return activated(call_sized("reshape_sized", x, numbers=shape, name=name), act)
    return activated(call("reshape", x, shape=shape, name=name), act)


def transpose(x: Variable, perm: Sequence[int], name: str | None = None) -> Variable:
    """Axis k of the result is axis `perm[k]` of `x`."""
    return call("transpose", x, perm=perm, name=name)


def squeeze(input: Variable, axes: Sequence[int], name: str | None = None) -> Variable:
    """Without those axes of size 1, or without all of them if `axes` is empty."""
    return call("squeeze", input, axes=axes, name=name)


def unsqueeze(input: Variable, axes: int | Sequence[int], name: str | None = None) -> Variable:
    """With new axes of size 1. Each is counted in the result of those before it."""
    return call("unsqueeze", input, axes=axes if isinstance(axes, Iterable) else [axes], name=name)


def flatten(x: Variable, axis: int = 1, name: str | None = None) -> Variable:
    """A matrix, whose rows are the axes before `axis`."""
    return call("flatten", x, axis=axis, name=name)


def stack(x: Variable | Sequence[Variable], axis: int = 0) -> Variable:
    """Tensors of one shape, joined along a new axis."""
    return call("stack", [x] if isinstance(x, Variable) else list(x), axis=axis)


def unstack(x: Variable, axis: int = 0, num: int | None = None) -> list[Variable]:
    """The inverse of `stack`."""
    sizes = list(variable(x, "unstack").shape or ())
    if num is None and not (-len(sizes) <= axis < len(sizes) and sizes[axis] > 0):
        raise ValueError(f"unstack needs the size of axis {axis} of {x!r}; give it as num")
    return [squeeze(part, [axis]) for part in split(x, [1] * (num or sizes[axis]), axis)]


def expand(x: Variable, expand_times: Numbers, name: str | None = None) -> Variable:
    """Repeats the whole of each axis so many times, as `numpy.tile` does."""
    if has_variables(expand_times):
        return call_sized("expand_sized", x, numbers=expand_times, name=name)
    return call("expand", x, expand_times=expand_times, name=name)


def expand_as(x: Variable, target_tensor: Variable, name: str | None = None) -> Variable:
    """`expand` to the shape of `target_tensor`, whose sizes are multiples of those of `x`."""
    return call("expand_as", x, target_tensor, name=name)


def pad(
    x: Variable, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None
) -> Variable:
    """`paddings` gives each axis how much goes before it, and then how much after."""
    return call("pad", x, paddings=paddings, pad_value=pad_value, name=name)


def shape(input: Variable) -> Variable:
    """The sizes at run time, as int32. Under a launch the batch's is this trainer's share."""
    return call("shape", input)
