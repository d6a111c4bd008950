"""The optimizers' update ops, and the rates and counts that they share.

Each update is a formula on rows, which fusion makes one in-place kernel. It changes nothing where
its input Due is false, and it leaves the weights as they are at a rate of 0.
"""

import math
from collections.abc import Callable

from headrace.core.graph.values import Rows, Value
from headrace.core.ops.gradients import on_rows
from headrace.core.ops.math import sign
from headrace.core.ops.registry import op
from headrace.core.primitives.basic import require
from headrace.core.primitives.elementwise import apply, cast, equal, full, less, where

Updated = list[Value | Rows]
# These leave a row whose gradient is 0 as it is, so they need no `lazy_mode` to skip it.
SKIP_IDLE_ROWS = ("sgd", "adagrad")


@op("Rate Override First -> Out")
def learning_rate(rate: Value, override: Value, first: Value | None = None) -> Value:
    """`rate`, unless an override is set: that replaces `first`, and `rate` keeps its ratio."""
    rate, override = (cast(require(x, 1), "float64") for x in (rate, override))
    replaced = override
    if first is not None:
        first = cast(require(first, 1), "float64")
        replaced = rate * where(less(0, first), override / first, sign(override))
    return where(apply("less_equal", 0, override), replaced, rate)


@op("X -> Out")
def count_step(count: Value, *, step: int = 1, is_test: bool = False) -> Value:
    return count + (0 if is_test else step)


@op("X Due -> Out")
def count_update(count: Value, due: Value | None = None) -> Value:
    return count + (1 if due is None else cast(due, count.dtype))


@op("X -> Out XOut")
def count_to(count: Value, *, steps: int) -> tuple[Value, Value]:
    """Whether this step makes the count `steps`, and the count, which is then 0 again."""
    due = less(steps - 1, count + 1)
    return due, where(due, 0, count + 1)


@op("Param Grad LearningRate Due -> ParamOut")
def sgd(
    param: Value,
    grad: Value | Rows,
    rate: Value,
    due: Value | None = None,
    *,
    lazy_mode: bool = False,
) -> Value | Rows:
    rate = _scalar(rate, param)
    return _update(lambda g, p: [p - rate * g], grad, [param], due, listed_only=True)[0]


@op("Param Grad Velocity LearningRate Due -> ParamOut VelocityOut")
def momentum(
    param: Value,
    grad: Value | Rows,
    velocity: Value,
    rate: Value,
    due: Value | None = None,
    *,
    mu: float,
    use_nesterov: bool = False,
    lazy_mode: bool = False,
) -> Updated:
    rate = _scalar(rate, param)

    def formula(g: Value, p: Value, v: Value) -> list[Value]:
        v = mu * v + g
        return [p - rate * (g + mu * v if use_nesterov else v), v]

    return _update(formula, grad, [param, velocity], due, lazy_mode)


@op("Param Grad Moment LearningRate Due -> ParamOut MomentOut")
def adagrad(
    param: Value,
    grad: Value | Rows,
    moment: Value,
    rate: Value,
    due: Value | None = None,
    *,
    epsilon: float = 1e-6,
    lazy_mode: bool = False,
) -> Updated:
    rate = _scalar(rate, param)

    def formula(g: Value, p: Value, m: Value) -> list[Value]:
        m = m + g * g
        return [p - rate * g / (_sqrt(m) + epsilon), m]

    return _update(formula, grad, [param, moment], due, listed_only=True)


@op("Param Grad Moment LearningRate Due -> ParamOut MomentOut")
def decayed_adagrad(
    param: Value,
    grad: Value | Rows,
    moment: Value,
    rate: Value,
    due: Value | None = None,
    *,
    decay: float = 0.95,
    epsilon: float = 1e-6,
    lazy_mode: bool = False,
) -> Updated:
    rate = _scalar(rate, param)

    def formula(g: Value, p: Value, m: Value) -> list[Value]:
        m = _running_mean(m, g * g, decay)
        return [p - rate * g / (_sqrt(m) + epsilon), m]

    return _update(formula, grad, [param, moment], due, lazy_mode)


@op("Param Grad Moment1 Moment2 LearningRate Count Due -> ParamOut Moment1Out Moment2Out")
def adam(
    param: Value,
    grad: Value | Rows,
    moment1: Value,
    moment2: Value,
    rate: Value,
    count: Value,
    due: Value | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    lazy_mode: bool = False,
) -> Updated:
    """As in Fluid, epsilon is added to the root of the second moment before its bias correction."""
    rate = cast(rate, "float64")
    step = _scalar(rate * _sqrt(_filled(beta2, count)) / _filled(beta1, count), param)
    shrink = _scalar(rate * weight_decay, param)

    def formula(g: Value, p: Value, m: Value, v: Value) -> list[Value]:
        m, v = _running_mean(m, g, beta1), _running_mean(v, g * g, beta2)
        p = p - shrink * p if weight_decay else p
        return [p - step * m / (_sqrt(v) + epsilon), m, v]

    return _update(formula, grad, [param, moment1, moment2], due, lazy_mode)


@op("Param Grad Moment InfNorm LearningRate Count Due -> ParamOut MomentOut InfNormOut")
def adamax(
    param: Value,
    grad: Value | Rows,
    moment: Value,
    inf_norm: Value,
    rate: Value,
    count: Value,
    due: Value | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    lazy_mode: bool = False,
) -> Updated:
    step = _scalar(cast(rate, "float64") / _filled(beta1, count), param)

    def formula(g: Value, p: Value, m: Value, u: Value) -> list[Value]:
        m, u = _running_mean(m, g, beta1), apply("maximum", apply("abs", g), beta2 * u + epsilon)
        return [p - step * m / u, m, u]

    return _update(formula, grad, [param, moment, inf_norm], due, lazy_mode)


@op(
    "Param Grad Moment MeanSquare LearningRate MeanGrad Due "
    "-> ParamOut MomentOut MeanSquareOut MeanGradOut"
)
def rmsprop(
    param: Value,
    grad: Value | Rows,
    moment: Value,
    mean_square: Value,
    rate: Value,
    mean_grad: Value | None = None,
    due: Value | None = None,
    *,
    decay: float = 0.95,
    epsilon: float = 1e-6,
    momentum: float = 0.0,
    lazy_mode: bool = False,
) -> list[Value | Rows | None]:
    """With MeanGrad it is centered."""
    rate = _scalar(rate, param)

    def formula(g: Value, p: Value, v: Value, s: Value, *mean: Value) -> list[Value]:
        s, means = _running_mean(s, g * g, decay), [_running_mean(a, g, decay) for a in mean]
        # Under a steady gradient, rounding can take the variance below 0.
        spread = apply("maximum", s - means[0] * means[0], 0) if means else s
        v = momentum * v + rate * g / _sqrt(spread + epsilon)
        return [where(equal(rate, 0), p, p - v), v, s, *means]

    states = [param, moment, mean_square, *([mean_grad] if mean_grad else [])]
    return [*_update(formula, grad, states, due, lazy_mode), None][:4]


@op(
    "Param Grad AvgSquaredGrad AvgSquaredUpdate LearningRate Due "
    "-> ParamOut AvgSquaredGradOut AvgSquaredUpdateOut"
)
def adadelta(
    param: Value,
    grad: Value | Rows,
    squared_grad: Value,
    squared_update: Value,
    rate: Value,
    due: Value | None = None,
    *,
    rho: float = 0.95,
    epsilon: float = 1e-6,
    lazy_mode: bool = False,
) -> Updated:
    rate = _scalar(rate, param)

    def formula(g: Value, p: Value, s: Value, u: Value) -> list[Value]:
        s = _running_mean(s, g * g, rho)
        step = g * _sqrt((u + epsilon) / (s + epsilon))
        return [p - rate * step, s, _running_mean(u, step * step, rho)]

    return _update(formula, grad, [param, squared_grad, squared_update], due, lazy_mode)


@op("Param Grad Squared Linear LearningRate Due -> ParamOut SquaredOut LinearOut")
def ftrl(
    param: Value,
    grad: Value | Rows,
    squared: Value,
    linear: Value,
    rate: Value,
    due: Value | None = None,
    *,
    l1: float = 0.0,
    l2: float = 0.0,
    lr_power: float = -0.5,
    lazy_mode: bool = False,
) -> Updated:
    """A weight is a function of its state, so one that has never had a gradient becomes 0."""
    rate = _scalar(rate, param)
    moving = less(0, rate)  # The formula divides by the rate.

    def power(n: Value) -> Value:
        return _sqrt(n) if lr_power == -0.5 else apply("pow", n, full(-lr_power, n.dtype))

    def formula(g: Value, p: Value, n: Value, z: Value) -> list[Value]:
        grown = n + g * g
        z = z + g - (power(grown) - power(n)) / rate * p
        divisor = power(grown) / rate + 2 * l2  # It is 0 if g * g has underflowed.
        kept = apply("and", less(l1, apply("abs", z)), less(0, divisor))
        return [where(kept, (l1 * sign(z) - z) / divisor, 0), grown, z]

    due = moving if due is None else apply("and", due, moving)
    return _update(formula, grad, [param, squared, linear], due, lazy_mode)


def _update(
    formula: Callable[..., list[Value]],
    grad: Value | Rows,
    states: list[Value],
    due: Value | None,
    listed_only: bool,
) -> Updated:
    def if_due(g: Value, *old: Value) -> list[Value]:
        new = formula(g, *old)
        return [where(require(due, 1), *x) for x in zip(new, old, strict=True)] if due else new

    return on_rows(if_due, grad, states, listed_only)


def _running_mean(mean: Value, x: Value, decay: float) -> Value:
    return decay * mean + (1 - decay) * x


def _filled(decay: float, count: Value) -> Value:
    """How much of a running mean that began at 0 is made of data, after `count` updates."""
    steps = cast(require(count, 1), "float64")
    return 1 - apply("exp", steps * (math.log(decay) if decay > 0 else -math.inf))


def _sqrt(x: Value) -> Value:
    return apply("sqrt", x)


def _scalar(x: Value, param: Value) -> Value:
    return cast(require(x, 1), param.dtype)
