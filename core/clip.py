"""Gradient clipping. It acts on the gradient of the whole batch, however that is spread."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from headrace.core.errors import ProgramError
from headrace.core.ir.building import append_to
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.program import Block, Program
from headrace.core.ir.variable import GradientRule, Parameter, Variable
from headrace.core.settings import check_kind, check_positive

__all__ = [
    "GradientClipBase",
    "GradientClipByGlobalNorm",
    "GradientClipByNorm",
    "GradientClipByValue",
    "set_gradient_clip",
]

Choice = Callable[[Parameter], bool]


class GradientClipBase:
    """`need_clip` says of each parameter whether to clip its gradient."""

    def __init__(self, rule: GradientRule, need_clip: Choice | None) -> None:
        if need_clip is not None and not callable(need_clip):
            raise TypeError(f"need_clip must be a function of a parameter, not {need_clip!r}")
        self._rule, self._need_clip = rule, need_clip

    def rule_for(self, parameter: Parameter) -> GradientRule | None:
        return self._rule if self._need_clip is None or self._need_clip(parameter) else None


class GradientClipByValue(GradientClipBase):
    """Each element is kept from `min`, which is by default `-max`, to `max`."""

    def __init__(
        self, max: float, min: float | None = None, need_clip: Choice | None = None
    ) -> None:
        min = -max if min is None else min
        if not min < max:
            raise ProgramError(f"a clip's min must be below its max, but they are {min} and {max}")
        super().__init__(GradientRule("clip_gradient", (float(min), float(max))), need_clip)


class GradientClipByNorm(GradientClipBase):
    """Each parameter's gradient is scaled down to an L2 norm of at most `clip_norm`."""

    def __init__(self, clip_norm: float, need_clip: Choice | None = None) -> None:
        check_positive("clip_norm", clip_norm)
        super().__init__(GradientRule("limit_norm", (float(clip_norm),)), need_clip)


class GradientClipByGlobalNorm(GradientClipBase):
    """A group's gradients are scaled down alike, to a joint L2 norm of at most `clip_norm`."""

    def __init__(
        self, clip_norm: float, group_name: str = "default_group", need_clip: Choice | None = None
    ) -> None:
        check_positive("clip_norm", clip_norm)
        rule = GradientRule("limit_norm", (float(clip_norm),), group_name or "default_group")
        super().__init__(rule, need_clip)


def set_gradient_clip(
    clip: GradientClipBase,
    param_list: Iterable[Parameter | str] | None = None,
    program: Program | None = None,
) -> None:
    """Set the clip of the given parameters, or of all that exist so far."""
    check_kind("clip", clip, GradientClipBase)
    block = (program or default_main_program()).global_block()
    chosen = block.all_parameters() if param_list is None else param_list
    parameters = [block.var(x if isinstance(x, str) else x.name) for x in chosen]
    if not parameters and param_list is None:
        raise ProgramError("there is no parameter to clip yet; build the model first")
    updated = {name for op in block.ops for name in op.outputs.get("ParamOut", ())}
    for parameter in parameters:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"{parameter!r} is not a parameter")
        if parameter.name in updated:
            raise ProgramError("set_gradient_clip would do nothing after minimize; call it before")
        parameter.clip = clip.rule_for(parameter)


@dataclass(frozen=True, eq=False)
class Clip:
    grad: Variable
    rule: GradientRule | None
    owner: object  # The groups of different owners are apart, even if they have one name.
    lazy_mode: bool


def append_clips(block: Block, clips: Sequence[Clip]) -> list[Variable]:
    """The clipped gradients. One op takes all norms, so that servers exchange them all at once."""
    by_norm = {c: c.rule for c in clips if c.rule and c.rule.op_type == "limit_norm"}
    groups: dict[object, tuple[int, GradientRule]] = {}
    numbers = {}
    for clip, rule in by_norm.items():
        key = (clip.owner, rule.group) if rule.group else clip
        numbers[clip], first = groups.setdefault(key, (len(groups), rule))
        if first != rule:
            raise ProgramError(
                f"the group {rule.group!r} is clipped to both {first.settings[0]} and "
                f"{rule.settings[0]}; give one of them another group_name"
            )
    if by_norm:
        attrs = {"groups": list(numbers.values()), "count": len(groups)}
        squares = append_to(block, "squared_norms", {"X": [c.grad for c in by_norm]}, attrs)

    def clipped(clip: Clip) -> Variable:
        match clip.rule:
            case GradientRule("limit_norm", [limit]):
                inputs = {"X": clip.grad, "SquaredNorms": squares}
                options = {"group": numbers[clip], "max_norm": limit}
                return append_to(block, "limit_norm", inputs, options)
            case GradientRule(op_type, [low, high]):
                options = {"min": low, "max": high, "lazy_mode": clip.lazy_mode}
                return append_to(block, op_type, {"X": clip.grad}, options)
        return clip.grad

    return list(map(clipped, clips))
