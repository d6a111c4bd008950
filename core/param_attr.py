"""How a layer's parameter is named, initialised and trained."""

from dataclasses import dataclass
from typing import TypeAlias

from headrace.core.clip import GradientClipBase
from headrace.core.initializer import Initializer
from headrace.core.regularizer import WeightDecayRegularizer
from headrace.core.settings import check_kind


@dataclass
class ParamAttr:
    """How a layer's parameter is made and trained. Layers that give one name share it.

    The first of those initialises it. Any may give its other settings, but no two may disagree.
    """

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0  # A factor on the optimizer's rate.
    regularizer: WeightDecayRegularizer | None = None  # In place of the optimizer's.
    trainable: bool = True
    do_model_average: bool = True  # Taken for Fluid's sake, and ignored.
    gradient_clip: GradientClipBase | None = None

    def __post_init__(self) -> None:
        check_kind("regularizer", self.regularizer, WeightDecayRegularizer)
        check_kind("gradient_clip", self.gradient_clip, GradientClipBase)


ParamAttrLike: TypeAlias = ParamAttr | Initializer | WeightDecayRegularizer | str | bool | None


def as_param_attr(attr: ParamAttrLike) -> ParamAttr:
    match attr:
        case ParamAttr():
            return attr
        case Initializer():
            return ParamAttr(initializer=attr)
        case WeightDecayRegularizer():
            return ParamAttr(regularizer=attr)
        case str():
            return ParamAttr(attr)
        case None | True:
            return ParamAttr()
    raise TypeError(f"expected a ParamAttr, a name, an initializer or a regularizer, not {attr!r}")
