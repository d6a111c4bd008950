"""The optimizers that are one update op each. `ops.updates` has their formulas.

With `lazy_mode`, each leaves alone the rows that a sparse gradient omits. Fluid's `name` is taken
and ignored, since state is named after its parameter alone.
"""

from collections.abc import Callable
from typing import Any

from headrace.core.backward import Named
from headrace.core.clip import GradientClipBase
from headrace.core.errors import ProgramError
from headrace.core.ir.variable import Parameter, Variable
from headrace.core.optimizer.base import Method
from headrace.core.regularizer import WeightDecayRegularizer
from headrace.core.settings import check_not_negative

__all__ = [
    "SGD",
    "Adadelta",
    "AdadeltaOptimizer",
    "Adagrad",
    "AdagradOptimizer",
    "Adam",
    "AdamOptimizer",
    "AdamW",
    "Adamax",
    "AdamaxOptimizer",
    "DecayedAdagrad",
    "DecayedAdagradOptimizer",
    "Ftrl",
    "FtrlOptimizer",
    "Momentum",
    "MomentumOptimizer",
    "RMSProp",
    "RMSPropOptimizer",
    "SGDOptimizer",
]


class SGD(Method):
    """p -= rate * g"""

    op_type = "sgd"

    def __init__(
        self,
        learning_rate: float | Variable,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        common = learning_rate, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(*common, {})


class Momentum(Method):
    """v = momentum * v + g; p -= rate * v, or with Nesterov rate * (g + momentum * v)"""

    op_type = "momentum"

    def __init__(
        self,
        learning_rate: float | Variable,
        momentum: float,
        parameter_list: Named | None = None,
        use_nesterov: bool = False,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        check_not_negative("momentum", momentum)
        common = learning_rate, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(*common, {"Velocity": 0.0}, mu=momentum, use_nesterov=use_nesterov)


class Adagrad(Method):
    """m += g * g; p -= rate * g / (sqrt(m) + epsilon)"""

    op_type = "adagrad"

    def __init__(
        self,
        learning_rate: float | Variable,
        epsilon: float = 1e-6,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
        *,
        lazy_mode: bool = False,
    ) -> None:
        _check_epsilon(epsilon)
        check_not_negative("initial_accumulator_value", initial_accumulator_value)
        common = learning_rate, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(*common, {"Moment": initial_accumulator_value}, epsilon=epsilon)


class DecayedAdagrad(Method):
    """Adagrad on a running mean of g * g."""

    op_type = "decayed_adagrad"

    def __init__(
        self,
        learning_rate: float | Variable,
        decay: float = 0.95,
        epsilon: float = 1e-6,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        _check_epsilon(epsilon)
        _check_decays(decay=decay)
        common = learning_rate, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(*common, {"Moment": 0.0}, decay=decay, epsilon=epsilon)


class Adam(Method):
    """Kingma and Ba's Adam."""

    op_type = "adam"
    counts_updates = True

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        lazy_mode: bool = False,
    ) -> None:
        _check_epsilon(epsilon)
        _check_decays(beta1=beta1, beta2=beta2)
        common = learning_rate, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(
            *common, {"Moment1": 0.0, "Moment2": 0.0}, beta1=beta1, beta2=beta2, epsilon=epsilon
        )


class AdamW(Adam):
    """Adam, after p *= 1 - rate * weight_decay. `apply_decay_param_fun` chooses names to decay."""

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Named | None = None,
        weight_decay: float = 0.01,
        *,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        lazy_mode: bool = False,
    ) -> None:
        check_not_negative("weight_decay", weight_decay)
        common = parameter_list, regularization, grad_clip, name, lazy_mode
        super().__init__(learning_rate, beta1, beta2, epsilon, *common)
        self._weight_decay, self._decays = weight_decay, apply_decay_param_fun

    def _attrs_for(self, param: Parameter) -> dict[str, Any]:
        decays = self._decays is None or self._decays(param.name)
        return self._attrs | {"weight_decay": self._weight_decay if decays else 0.0}


class Adamax(Method):
    """Adam with a decaying maximum of abs(g) in place of the second moment."""

    op_type = "adamax"
    counts_updates = True

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        _check_epsilon(epsilon)
        _check_decays(beta1=beta1, beta2=beta2)
        common = learning_rate, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(
            *common, {"Moment": 0.0, "InfNorm": 0.0}, beta1=beta1, beta2=beta2, epsilon=epsilon
        )


class RMSProp(Method):
    """Divides by the root of a running mean of g * g, or if `centered` of the variance."""

    op_type = "rmsprop"

    def __init__(
        self,
        learning_rate: float | Variable,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        _check_epsilon(epsilon)
        _check_decays(rho=rho)
        check_not_negative("momentum", momentum)
        state = {"Moment": 0.0, "MeanSquare": 0.0} | ({"MeanGrad": 0.0} if centered else {})
        common = learning_rate, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(*common, state, decay=rho, epsilon=epsilon, momentum=momentum)


class Adadelta(Method):
    """Zeiler's Adadelta. As in Fluid its rate is 1, whatever it or a parameter is given."""

    op_type = "adadelta"

    def __init__(
        self,
        learning_rate: float | Variable = 1.0,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        _check_epsilon(epsilon)
        _check_decays(rho=rho)
        state = {"AvgSquaredGrad": 0.0, "AvgSquaredUpdate": 0.0}
        common = 1.0, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(*common, state, rho=rho, epsilon=epsilon)

    def _rate_factor(self, param: Parameter) -> float:
        return 1.0


class Ftrl(Method):
    """McMahan's FTRL-Proximal, whose `l1` makes weights exactly 0."""

    op_type = "ftrl"

    def __init__(
        self,
        learning_rate: float | Variable,
        l1: float = 0.0,
        l2: float = 0.0,
        lr_power: float = -0.5,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        check_not_negative("l1", l1)
        check_not_negative("l2", l2)
        check_not_negative("minus lr_power", -lr_power)
        common = learning_rate, parameter_list, regularization, grad_clip, lazy_mode
        super().__init__(*common, {"Squared": 0.0, "Linear": 0.0}, l1=l1, l2=l2, lr_power=lr_power)


SGDOptimizer, MomentumOptimizer, FtrlOptimizer = SGD, Momentum, Ftrl
AdagradOptimizer, DecayedAdagradOptimizer = Adagrad, DecayedAdagrad
AdamOptimizer, AdamaxOptimizer = Adam, Adamax
AdadeltaOptimizer, RMSPropOptimizer = Adadelta, RMSProp


def _check_decays(**decays: float) -> None:
    for name, decay in decays.items():
        if not 0 <= decay < 1:
            raise ProgramError(f"{name} must be from 0 to below 1, not {decay}")


def _check_epsilon(epsilon: float) -> None:
    if not epsilon >= 1e-37:  # Less is 0 in float32.
        raise ProgramError(
            f"epsilon must be at least 1e-37, or a zero gradient gives NaN; it is {epsilon}"
        )
