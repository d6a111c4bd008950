"""What every layer does: append an op to the current block, and create parameters."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from headrace.core.errors import Origin, Site
from headrace.core.initializer import Constant, Initializer, Xavier
from headrace.core.ir import unique_name
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.program import Block, Slots
from headrace.core.ir.variable import GradientRule, Parameter, Variable
from headrace.core.ops.registry import OPS, Definition
from headrace.core.param_attr import ParamAttrLike, as_param_attr

# Sizes or places. A variable among them holds one, and one in their stead holds all.
Numbers: TypeAlias = Sequence[int | Variable] | Variable
Layer = TypeVar("Layer", bound=Callable[..., Variable])


def current_block() -> Block:
    return default_main_program().current_block()


def temporary(stem: str, name: str | None = None) -> Variable:
    block = current_block()
    return block.create_var(block.unused_name(f"{name or stem}.tmp"))


def call(
    op_type: str, *inputs: Any, out: Variable | None = None, name: str | None = None, **attrs: Any
) -> Variable:
    """Append an op that has one output, given its inputs in the order of its slots."""
    out = temporary(op_type, name) if out is None else out
    _append(op_type, inputs, {_definition(op_type).outputs[-1]: out}, attrs)
    return out


def call_all(op_type: str, *inputs: Any, name: str | None = None, **attrs: Any) -> list[Variable]:
    """Like `call`, with a new variable for each of the op's outputs."""
    outputs = {slot: temporary(op_type, name) for slot in _definition(op_type).outputs}
    _append(op_type, inputs, outputs, attrs)
    return list(outputs.values())


def _append(op_type: str, inputs: Sequence[Any], outputs: Slots, attrs: dict[str, Any]) -> None:
    slots = dict(zip(_definition(op_type).inputs, inputs, strict=True))
    current_block().append_op(op_type, slots, outputs, attrs)


def _definition(op_type: str) -> Definition:
    rule = OPS[op_type]
    assert isinstance(rule, Definition)
    return rule


def named(layer: Layer, name: str, doc: str = "") -> Layer:
    """A layer that a factory made, as `help` and Python's own errors should show it."""
    layer.__name__ = layer.__qualname__ = name
    layer.__doc__ = doc
    return layer


def random_stream() -> int:
    """It is negative, so that it differs from those that initialise parameters."""
    return -default_main_program().next_random_stream()


def has_variables(numbers: Numbers) -> bool:
    if isinstance(numbers, list | tuple):
        return any(isinstance(x, Variable) for x in numbers)
    return isinstance(numbers, Variable)


def entries(numbers: Numbers) -> Sequence[int | Variable]:
    if not isinstance(numbers, Variable):
        return numbers
    if len(numbers.shape or ()) != 1 or numbers.shape == (-1,):
        raise TypeError(f"sizes must be a vector of known length, not {numbers.describe()}")
    return [numbers[k] for k in range((numbers.shape or ())[0])]


def call_sized(op_type: str, *inputs: Variable, numbers: Numbers, **attrs: Any) -> Variable:
    """Append an op of `ops.sized`."""
    listed = entries(numbers)
    given = {k: x for k, x in enumerate(listed) if isinstance(x, Variable)}
    known = [1 if k in given else x for k, x in enumerate(listed)]
    return call(op_type, *inputs, list(given.values()), known=known, places=list(given), **attrs)


def activated(x: Variable, act: str | None) -> Variable:
    if act is None:
        return x
    if not isinstance(act, str):
        raise TypeError(f'act is the name of an activation, such as "relu", or None, not {act!r}')
    out = temporary(act)
    current_block().append_op(act, {"X": x}, {"Out": out})
    return out


def parameter(
    attr: ParamAttrLike,
    stem: str,
    shape: Iterable[int | None],
    dtype: DTypeLike,
    default: Initializer | None = None,
    is_bias: bool = False,
) -> Parameter:
    options, default = as_param_attr(attr), default or (Constant() if is_bias else Xavier())
    created = current_block().create_parameter(
        options.name or unique_name.generate(f"{stem}.{'b' if is_bias else 'w'}"),
        shape,
        dtype,
        default if options.initializer is None else options.initializer,
    )
    clip = options.gradient_clip and options.gradient_clip.rule_for(created)
    _settle(created, "trainable", options.trainable)
    _settle(created, "learning_rate", options.learning_rate)
    _settle(created, "regularizer", options.regularizer)
    _settle(created, "clip", clip)
    return created


def _settle(shared: Parameter, setting: str, wanted: object) -> None:
    """Of the layers that share a parameter, any may give a setting other than the default."""
    default, held = getattr(Parameter, setting), getattr(shared, setting)
    if wanted == default:
        return
    values = [astuple(x) if isinstance(x, GradientRule) else x for x in (held, wanted)]
    if held != default and values[0] != values[1]:
        raise Site("parameter", (shared.name,), Origin.of_caller()).error(
            f"it has the {setting} {values[0]}, and cannot also have {values[1]}"
        )
    setattr(shared, setting, wanted)


def variable(x: object, layer: str) -> Variable:
    if not isinstance(x, Variable):
        raise TypeError(f"{layer} takes a Variable, not {type(x).__name__}")
    return x


def dtype_name(dtype: DTypeLike) -> str:
    """A string is left for the op to check, so that the error names the op."""
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name
