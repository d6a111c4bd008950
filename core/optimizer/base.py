"""What all optimizers do: clip the gradients, add the regularizers, and append the updates."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

from headrace.core.backward import Named, append_backward, names_of
from headrace.core.clip import Clip, GradientClipBase, append_clips
from headrace.core.errors import Origin, ProgramError, Site
from headrace.core.initializer import Constant
from headrace.core.ir.building import append_to
from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.program import Block, Program
from headrace.core.ir.variable import GradientRule, Parameter, Variable
from headrace.core.optimizer.rates import append_rate
from headrace.core.regularizer import WeightDecayRegularizer
from headrace.core.settings import check_kind, check_not_negative

Gradients = Sequence[tuple[Parameter, Variable]]


@dataclass(frozen=True)
class Update:
    """What is to be done for one parameter."""

    param: Parameter
    grad: Variable
    method: "Method"
    regularizer: GradientRule | None
    clip: GradientRule | None
    clipped_by: "Optimizer | None" = None  # A global norm spans the updates that agree on this.


class Optimizer:
    """It keeps nothing about any program, so one optimizer can serve several."""

    def __init__(
        self,
        parameter_list: Named | None,
        regularization: WeightDecayRegularizer | None,
        grad_clip: GradientClipBase | None,
    ) -> None:
        self.parameter_list = None if parameter_list is None else names_of(parameter_list)
        check_kind("regularization", regularization, WeightDecayRegularizer)
        check_kind("grad_clip", grad_clip, GradientClipBase)
        self.regularization, self.grad_clip = regularization, grad_clip

    @property
    def methods(self) -> Sequence["Method"]:
        """The optimizers that do its updates. The first one's rate counts as the job's."""
        raise NotImplementedError

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Named | None = None,
        no_grad_set: Named | None = None,
    ) -> tuple[list[Operator], Gradients]:
        params_grads = self.backward(loss, startup_program, parameter_list, no_grad_set)
        if not params_grads:
            site = Site("minimize", (loss.name,), Origin.of_caller())
            raise site.error("the loss depends on no trainable parameter")
        return self.apply_optimize(loss, startup_program, params_grads), params_grads

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Named | None = None,
        no_grad_set: Named | None = None,
    ) -> Gradients:
        chosen = self.parameter_list if parameter_list is None else names_of(parameter_list)
        return append_backward(loss, chosen, no_grad_set)

    def apply_optimize(
        self, loss: Variable, startup_program: Program | None, params_grads: Gradients
    ) -> list[Operator]:
        if startup_program is not None:
            loss.block.program.startup = startup_program
        return self.apply_gradients(params_grads)

    def apply_gradients(self, params_grads: Gradients) -> list[Operator]:
        """Returns the update op of each parameter."""
        if not params_grads:
            return []
        block = params_grads[0][0].block
        self.check(block)
        updates = [self.plan(param, grad) for param, grad in params_grads]
        _warn_of_ignored_clips(updates)
        with block.program.building_in(block, Role.OPTIMIZE):
            return self.append(block, updates)

    def check(self, block: Block) -> None:
        """Raise if it does not fit the model."""

    def plan(self, param: Parameter, grad: Variable) -> Update:
        raise NotImplementedError

    def append(
        self, block: Block, updates: Sequence[Update], due: Variable | None = None
    ) -> list[Operator]:
        """With `due`, they change nothing in a step in which that is false."""
        rates = {method: append_rate(block, method.learning_rate) for method in self.methods}
        grads = append_clips(
            block, [Clip(u.grad, u.clip, u.clipped_by, u.method.lazy_mode) for u in updates]
        )

        @cache
        def count() -> Variable:
            counter = block.create_state(block.unused_name("updates"), [1], "int64", Constant(0))
            block.append_op("count_update", {"X": counter, "Due": due}, {"Out": counter})
            return counter

        ops = []
        for update, grad in zip(updates, grads, strict=True):
            method, param = update.method, update.param
            if rule := update.regularizer:
                inputs = {"Param": param, "Grad": grad}
                attrs = {"coeff": rule.settings[0], "lazy_mode": method.lazy_mode}
                grad = append_to(block, rule.op_type, inputs, attrs)
            shared = {"Due": due, "Count": count()} if method.counts_updates else {"Due": due}
            ops.append(method.append_update(param, grad, rates[method], shared))
        return ops

    def _with_own_rules(self, update: Update) -> Update:
        """Its regularizer yields to the parameter's, and its clip does not, as in Fluid."""
        update = replace(update, regularizer=update.regularizer or self.regularization)
        if self.grad_clip and not update.clipped_by:
            return replace(update, clip=self.grad_clip.rule_for(update.param), clipped_by=self)
        return update


class Method(Optimizer):
    """An optimizer that is one update op. It declares its state, so nothing else need know it."""

    op_type: ClassVar[str]
    counts_updates: ClassVar[bool] = False  # Its op takes the number of the update as Count.

    def __init__(
        self,
        learning_rate: float | Variable,
        parameter_list: Named | None,
        regularization: WeightDecayRegularizer | None,
        grad_clip: GradientClipBase | None,
        lazy_mode: bool,
        state: Mapping[str, float],
        **attrs: Any,
    ) -> None:
        """`state` gives the slot and first value of each tensor that is kept per parameter."""
        super().__init__(parameter_list, regularization, grad_clip)
        if not isinstance(learning_rate, Variable):
            check_not_negative("the learning rate", learning_rate)
        elif learning_rate.shape != (1,):
            raise ProgramError(f"the learning rate must be one number, not {learning_rate!r}")
        self._learning_rate, self.lazy_mode = learning_rate, bool(lazy_mode)
        self._state, self._attrs = state, attrs

    @property
    def learning_rate(self) -> float | Variable:
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: object) -> None:
        """It is built into the program, so a new one would silently change nothing."""
        raise AttributeError(
            "an optimizer's learning rate cannot be changed; give it a schedule, "
            "or use `headrace admin set-lr` or `Admin.set_lr` on the running job"
        )

    @property
    def methods(self) -> Sequence["Method"]:
        return [self]

    def plan(self, param: Parameter, grad: Variable) -> Update:
        check_not_negative(f"the learning rate of {param.name!r}", param.learning_rate)
        return self._with_own_rules(Update(param, grad, self, param.regularizer, param.clip))

    def append_update(
        self,
        param: Parameter,
        grad: Variable,
        rate: Variable,
        shared: Mapping[str, Variable | None],
    ) -> Operator:
        if (factor := self._rate_factor(param)) != 1:
            rate = append_to(param.block, "scale", {"X": rate}, {"scale": factor})
        updated: dict[str, Variable] = {"Param": param}
        for slot, first_value in self._state.items():
            updated[slot] = create_slot(param, slot.lower(), first_value)
        return param.block.append_op(
            self.op_type,
            {**updated, "Grad": grad, "LearningRate": rate, **shared},
            {f"{slot}Out": variable for slot, variable in updated.items()},
            self._attrs_for(param) | {"lazy_mode": self.lazy_mode},
        )

    def _rate_factor(self, param: Parameter) -> float:
        return param.learning_rate

    def _attrs_for(self, param: Parameter) -> dict[str, Any]:
        return self._attrs


def create_slot(param: Parameter, slot: str, value: float, flags: bool = False) -> Variable:
    """State that is sharded with `param`: of its shape, or one flag for each of its rows."""
    block, shape = param.block, param.shape or ()
    return block.create_state(
        block.unused_name(f"{param.name}.{slot}"),
        (shape[0], 1) if flags else shape,
        "bool" if flags else param.dtype,
        Constant(value),
        rows_of=param.name,
    )


def _warn_of_ignored_clips(updates: Sequence[Update]) -> None:
    if names := [u.param.name for u in updates if u.clipped_by and u.param.clip]:
        origin = Origin.of_caller()
        message = f"the optimizer's grad_clip replaces the clip that is set on {names[0]!r}"
        warnings.warn_explicit(message, UserWarning, origin.file, origin.line)
