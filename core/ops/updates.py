"""The optimizers' update ops. Each is its formula; fusion makes that one in-place kernel."""

from collections.abc import Callable, Sequence

from headrace.core.errors import RuleError
from headrace.core.graph.values import Rows, Value
from headrace.core.ops.registry import op
from headrace.core.primitives import rows
from headrace.core.primitives.basic import require
from headrace.core.primitives.elementwise import apply, cast

Updated = tuple[Value | Rows, ...]


@op("Param Grad LearningRate -> ParamOut")
def sgd(param: Value, grad: Value | Rows, rate: Value) -> Value | Rows:
    rate = _scalar(rate, param)
    return _update(lambda g, p: [p - rate * g], grad, [param], listed_rows_only=True)[0]


@op("Param Grad Velocity LearningRate -> ParamOut VelocityOut")
def momentum(
    param: Value,
    grad: Value | Rows,
    velocity: Value,
    rate: Value,
    *,
    mu: float,
    use_nesterov: bool = False,
) -> Updated:
    rate = _scalar(rate, param)

    def formula(g: Value, p: Value, v: Value) -> Sequence[Value]:
        v = mu * v + g
        return p - rate * (g + mu * v if use_nesterov else v), v

    return _update(formula, grad, [param, velocity], listed_rows_only=False)


@op("Param Grad Moment LearningRate -> ParamOut MomentOut")
def adagrad(
    param: Value, grad: Value | Rows, moment: Value, rate: Value, *, epsilon: float = 1e-6
) -> Updated:
    rate = _scalar(rate, param)

    def formula(g: Value, p: Value, m: Value) -> Sequence[Value]:
        m = m + g * g
        return p - rate * g / (apply("sqrt", m) + epsilon), m

    return _update(formula, grad, [param, moment], listed_rows_only=True)


@op("Param Grad Moment1 Moment2 LearningRate Beta1Pow Beta2Pow -> ParamOut Moment1Out Moment2Out")
def adam(
    param: Value,
    grad: Value | Rows,
    moment1: Value,
    moment2: Value,
    rate: Value,
    beta1_pow: Value,
    beta2_pow: Value,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    lazy_mode: bool = False,
) -> Updated:
    """As in Fluid, epsilon is added to the root of the second moment before its bias correction."""
    correction = apply("sqrt", 1 - beta2_pow) / (1 - beta1_pow)
    rate = _scalar(rate, param) * _scalar(correction, param)

    def formula(g: Value, p: Value, m: Value, v: Value) -> Sequence[Value]:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        return p - rate * m / (apply("sqrt", v) + epsilon), m, v

    return _update(formula, grad, [param, moment1, moment2], listed_rows_only=lazy_mode)


def _update(
    formula: Callable[..., Sequence[Value]],
    grad: Value | Rows,
    states: Sequence[Value],
    listed_rows_only: bool,
) -> Updated:
    """Rows that a sparse gradient omits have gradient 0, unless they are to be left alone."""
    dims = states[0].dims
    states = [require(state, *dims) for state in states]
    if isinstance(grad, Value):
        return tuple(formula(require(grad, *dims), *states))
    if (grad.height, *grad.data.dims[1:]) != dims:
        raise RuleError(
            f"a gradient of {grad.height} rows like {grad.data} does not fit {states[0]}"
        )
    grad = rows.merged(grad)
    if not listed_rows_only:
        return tuple(formula(rows.dense(grad), *states))
    updated = formula(grad.data, *(rows.gather(state, grad.index) for state in states))
    return tuple(Rows(grad.index, data, grad.height, distinct=True) for data in updated)


def _scalar(x: Value, param: Value) -> Value:
    return cast(require(x, 1), param.dtype)
