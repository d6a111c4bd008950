"""Optimizers. Each declares its state and appends one update op for each parameter."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from headrace.core.backward import Named, append_backward
from headrace.core.errors import Origin, ProgramError, Site
from headrace.core.initializer import Constant
from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.program import Block, Program
from headrace.core.ir.variable import Parameter, Variable

Gradients = Sequence[tuple[Parameter, Variable]]


class Optimizer:
    """It keeps nothing about any program, so one optimizer can serve several."""

    op_type: ClassVar[str]

    def __init__(
        self, learning_rate: float | Variable, state: dict[str, float], **attrs: Any
    ) -> None:
        """`state` gives the slot and first value of each tensor that is kept per parameter."""
        if not isinstance(learning_rate, Variable):
            _check_not_negative("the learning rate", learning_rate)
        self.learning_rate, self._state, self._attrs = learning_rate, state, attrs

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Named | None = None,
        no_grad_set: Named | None = None,
    ) -> tuple[list[Operator], Gradients]:
        params_grads = append_backward(loss, parameter_list, no_grad_set)
        if not params_grads:
            site = Site("minimize", (loss.name,), Origin.of_caller())
            raise site.error("the loss depends on no trainable parameter")
        if startup_program is not None:
            loss.block.program.startup = startup_program
        return self.apply_gradients(params_grads), params_grads

    def backward(
        self, loss: Variable, parameter_list: Named | None = None, no_grad_set: Named | None = None
    ) -> Gradients:
        return append_backward(loss, parameter_list, no_grad_set)

    def apply_gradients(self, params_grads: Gradients) -> list[Operator]:
        block = params_grads[0][0].block
        with block.program.building_in(block, Role.OPTIMIZE):
            if isinstance(self.learning_rate, Variable):
                rate = block.var(self.learning_rate.name)
            else:
                rate = _scalar_state(block, "learning_rate", self.learning_rate)
            return self._append_updates(block, params_grads, {"LearningRate": rate})

    def _append_updates(
        self, block: Block, params_grads: Gradients, shared: dict[str, Variable]
    ) -> list[Operator]:
        return [self._append_update(block, *pair, dict(shared)) for pair in params_grads]

    def _append_update(
        self, block: Block, param: Parameter, grad: Variable, inputs: dict[str, Variable]
    ) -> Operator:
        if param.learning_rate != 1:
            _check_not_negative(f"the learning rate of {param.name!r}", param.learning_rate)
            scaled = block.create_var(block.unused_name(f"{param.name}.learning_rate"))
            _scale(block, inputs["LearningRate"], param.learning_rate, scaled)
            inputs["LearningRate"] = scaled
        updated: dict[str, Variable] = {"Param": param}
        for slot, first_value in self._state.items():
            name, shape = block.unused_name(f"{param.name}.{slot.lower()}"), param.shape or ()
            updated[slot] = block.create_state(
                name, shape, param.dtype, Constant(first_value), rows_of=param.name
            )
        outputs = {f"{slot}Out": variable for slot, variable in updated.items()}
        return block.append_op(
            self.op_type, {**updated, "Grad": grad, **inputs}, outputs, self._attrs
        )


class SGD(Optimizer):
    """p -= rate * g"""

    op_type = "sgd"

    def __init__(self, learning_rate: float | Variable) -> None:
        super().__init__(learning_rate, {})


class Momentum(Optimizer):
    """v = momentum * v + g; p -= rate * v, or with Nesterov rate * (g + momentum * v)"""

    op_type = "momentum"

    def __init__(
        self, learning_rate: float | Variable, momentum: float, use_nesterov: bool = False
    ) -> None:
        _check_not_negative("momentum", momentum)
        super().__init__(learning_rate, {"Velocity": 0.0}, mu=momentum, use_nesterov=use_nesterov)


class Adagrad(Optimizer):
    """m += g * g; p -= rate * g / (sqrt(m) + epsilon)"""

    op_type = "adagrad"

    def __init__(
        self,
        learning_rate: float | Variable,
        epsilon: float = 1e-6,
        *,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        _check_epsilon(epsilon)
        _check_not_negative("initial_accumulator_value", initial_accumulator_value)
        super().__init__(learning_rate, {"Moment": initial_accumulator_value}, epsilon=epsilon)


class Adam(Optimizer):
    """Kingma and Ba's Adam. `lazy_mode` leaves alone the rows that a sparse gradient omits."""

    op_type = "adam"

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        lazy_mode: bool = False,
    ) -> None:
        _check_epsilon(epsilon)
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ProgramError(
                f"beta1 and beta2 must be from 0 to below 1, not {beta1} and {beta2}"
            )
        state = {"Moment1": 0.0, "Moment2": 0.0}
        super().__init__(
            learning_rate, state, beta1=beta1, beta2=beta2, epsilon=epsilon, lazy_mode=lazy_mode
        )
        self._betas = {"Beta1Pow": beta1, "Beta2Pow": beta2}

    def _append_updates(
        self, block: Block, params_grads: Gradients, shared: dict[str, Variable]
    ) -> list[Operator]:
        powers = {
            slot: _scalar_state(block, slot.lower(), beta) for slot, beta in self._betas.items()
        }
        updates = super()._append_updates(block, params_grads, shared | powers)
        for slot, power in powers.items():
            _scale(block, power, self._betas[slot], power)
        return updates


SGDOptimizer, MomentumOptimizer, AdagradOptimizer, AdamOptimizer = SGD, Momentum, Adagrad, Adam


def _check_not_negative(what: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ProgramError(f"{what} must be finite and not negative, not {value}")


def _check_epsilon(epsilon: float) -> None:
    if not epsilon >= 1e-37:  # Less is 0 in float32.
        raise ProgramError(
            f"epsilon must be at least 1e-37, or a zero gradient gives NaN; it is {epsilon}"
        )


def _scalar_state(block: Block, stem: str, value: float) -> Variable:
    return block.create_state(block.unused_name(stem), [1], "float64", Constant(value))


def _scale(block: Block, x: Variable, factor: float, out: Variable) -> None:
    block.append_op("scale", {"X": x}, {"Out": out}, {"scale": factor})
