"""How a layer's parameter is named, initialised and trained."""

from dataclasses import dataclass
from typing import TypeAlias

from headrace.core.initializer import Initializer


@dataclass
class ParamAttr:
    name: str | None = None  # Layers that give the same name share the parameter.
    initializer: Initializer | None = None
    learning_rate: float = 1.0  # A factor on the optimizer's rate.
    trainable: bool = True


ParamAttrLike: TypeAlias = ParamAttr | Initializer | str | bool | None


def as_param_attr(attr: ParamAttrLike) -> ParamAttr:
    match attr:
        case ParamAttr():
            return attr
        case Initializer():
            return ParamAttr(initializer=attr)
        case str():
            return ParamAttr(attr)
        case None | True:
            return ParamAttr()
    raise TypeError(f"expected a ParamAttr, a name or an initializer, not {attr!r}")
