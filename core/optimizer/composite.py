"""Optimizers that are made of others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from headrace.core.backward import Named, names_of
from headrace.core.clip import GradientClipBase
from headrace.core.errors import ProgramError
from headrace.core.initializer import Constant
from headrace.core.ir.building import append_to
from headrace.core.ir.operator import Operator
from headrace.core.ir.program import Block
from headrace.core.ir.variable import Parameter, Variable, VarType
from headrace.core.optimizer.base import Method, Optimizer, Update, create_slot
from headrace.core.regularizer import WeightDecayRegularizer

__all__ = ["GradientMerge", "GradientMergeOptimizer", "PerParameter"]


class PerParameter(Optimizer):
    """Gives each parameter to the first of `routes` that matches it, or else to `default`.

    A key is a parameter, a name, a pattern such as "wide*", or a tuple of those. `regularization`
    and `grad_clip` serve the optimizers that have none, and a global norm spans all of those.
    """

    def __init__(
        self,
        routes: Mapping[str | Variable | tuple[str | Variable, ...], Method],
        default: Method | None = None,
        parameter_list: Named | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
    ) -> None:
        super().__init__(parameter_list, regularization, grad_clip)
        self._routes = [
            (pattern, method) for key, method in routes.items() for pattern in names_of(key)
        ]
        self._default = default
        for method in self.methods:
            if not isinstance(method, Method):
                raise TypeError(
                    f"PerParameter routes to optimizers such as Adam(), not to {method!r}; "
                    "put GradientMerge round the whole"
                )
            if method.parameter_list is not None:
                raise ProgramError("in PerParameter the routes take the place of parameter_list")

    @property
    def methods(self) -> Sequence[Method]:
        default = [] if self._default is None else [self._default]
        return list(dict.fromkeys([*default, *(method for _, method in self._routes)]))

    def plan(self, param: Parameter, grad: Variable) -> Update:
        routed = (method for pattern, method in self._routes if _matches(param, pattern))
        if method := next(routed, self._default):
            return self._with_own_rules(method.plan(param, grad))
        raise ProgramError(f"no route matches {param.name!r}; add one, or give a default optimizer")

    def check(self, block: Block) -> None:
        parameters = block.all_parameters()
        for pattern, _ in self._routes:
            if not any(_matches(param, pattern) for param in parameters):
                names = ", ".join(param.name for param in parameters)
                raise ProgramError(f"the route {pattern!r} matches none of the parameters {names}")


class GradientMerge(Optimizer):
    """Gradient accumulation: every `k_steps` steps, `inner_optimizer` gets their gradients' mean.

    Without `avg` it gets their sum. It clips and regularizes that, and not each step's gradient.
    """

    def __init__(self, inner_optimizer: Optimizer, k_steps: int = 1, avg: bool = True) -> None:
        if not isinstance(inner_optimizer, Method | PerParameter):
            raise TypeError(f"expected an optimizer such as Adam(), not {inner_optimizer!r}")
        if not (k_steps >= 1 and k_steps % 1 == 0):
            raise ProgramError(f"k_steps must be a whole number of at least 1, not {k_steps}")
        super().__init__(inner_optimizer.parameter_list, None, None)
        self._inner, self._steps, self._avg = inner_optimizer, int(k_steps), avg

    @property
    def methods(self) -> Sequence[Method]:
        return self._inner.methods

    def check(self, block: Block) -> None:
        self._inner.check(block)

    def plan(self, param: Parameter, grad: Variable) -> Update:
        return self._inner.plan(param, grad)

    def append(
        self, block: Block, updates: Sequence[Update], due: Variable | None = None
    ) -> list[Operator]:
        if self._steps == 1:
            return super().append(block, updates, due)
        pending = block.create_state(block.unused_name("pending_steps"), [1], "int64", Constant(0))
        due = append_to(block, "count_to", {"X": pending}, {"steps": self._steps}, XOut=pending)
        merged = [replace(update, grad=self._merged(update, due)) for update in updates]
        return super().append(block, merged, due)

    def _merged(self, update: Update, due: Variable) -> Variable:
        state = {"Sum": create_slot(update.param, "gradient_sum", 0)}
        if update.grad.type is VarType.SELECTED_ROWS:
            state["Listed"] = create_slot(update.param, "listed", 0, flags=True)
        return append_to(
            due.block,
            "accumulate",
            {"Grad": update.grad, "Due": due, **state},
            {"scale": 1 / self._steps if self._avg else 1.0},
            **{f"{slot}Out": variable for slot, variable in state.items()},
        )


GradientMergeOptimizer = GradientMerge


def _matches(param: Parameter, pattern: str) -> bool:
    return param.name == pattern or fnmatchcase(param.name, pattern)
