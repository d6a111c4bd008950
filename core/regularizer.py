"""Weight penalties, which are added to a gradient after it has been clipped."""

from headrace.core.ir.variable import GradientRule
from headrace.core.settings import check_not_negative

__all__ = [
    "L1Decay",
    "L1DecayRegularizer",
    "L2Decay",
    "L2DecayRegularizer",
    "WeightDecayRegularizer",
]


class WeightDecayRegularizer(GradientRule):
    """The base of all regularizers."""

    def __init__(self, op_type: str, coeff: float) -> None:
        check_not_negative("regularization_coeff", coeff)
        super().__init__(op_type, (float(coeff),))


class L1Decay(WeightDecayRegularizer):
    """g += regularization_coeff * sign(p)"""

    def __init__(self, regularization_coeff: float = 0.0) -> None:
        super().__init__("l1_decay", regularization_coeff)


class L2Decay(WeightDecayRegularizer):
    """g += regularization_coeff * p"""

    def __init__(self, regularization_coeff: float = 0.0) -> None:
        super().__init__("l2_decay", regularization_coeff)


L1DecayRegularizer, L2DecayRegularizer = L1Decay, L2Decay
