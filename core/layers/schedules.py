"""Learning rates that change with the step. Each is a float32[1] variable, to give an optimizer.

A program's schedules share one counter, which advances once in each training step. Its value t is
0 in the first, and the formulas are worked out in float64.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from headrace.core.errors import ProgramError
from headrace.core.initializer import Constant
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import call
from headrace.core.settings import check_not_negative, check_positive

__all__ = [
    "autoincreased_step_counter",
    "cosine_decay",
    "exponential_decay",
    "inverse_time_decay",
    "linear_lr_warmup",
    "natural_exp_decay",
    "noam_decay",
    "piecewise_decay",
    "polynomial_decay",
]

STEP_COUNTER = "optimizer/schedule_step"
Rate = float | Variable


def exponential_decay(
    learning_rate: Rate, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    """learning_rate * decay_rate ** (t / decay_steps). `staircase` rounds the quotient down."""
    check_not_negative("decay_rate", decay_rate)
    factor = _power(_number(decay_rate), _periods(decay_steps, staircase))
    return _single(_rate(learning_rate) * factor)


def natural_exp_decay(
    learning_rate: Rate, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    """learning_rate * exp(-decay_rate * t / decay_steps)"""
    check_not_negative("decay_rate", decay_rate)
    factor = call("exp", _periods(decay_steps, staircase) * -decay_rate)
    return _single(_rate(learning_rate) * factor)


def inverse_time_decay(
    learning_rate: Rate, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    """learning_rate / (1 + decay_rate * t / decay_steps)"""
    check_not_negative("decay_rate", decay_rate)
    return _single(_rate(learning_rate) / (1 + decay_rate * _periods(decay_steps, staircase)))


def polynomial_decay(
    learning_rate: Rate,
    decay_steps: float,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> Variable:
    """Falls to `end_learning_rate` at `decay_steps`, or with `cycle` at each multiple of that."""
    check_not_negative("power", power)
    end, periods, one = _rate(end_learning_rate), _periods(decay_steps), _number(1)
    if cycle:
        done = periods / call("elementwise_max", call("ceil", periods), one)
    else:
        done = call("elementwise_min", periods, one)
    return _single((_rate(learning_rate) - end) * _power(1 - done, _number(power)) + end)


def piecewise_decay(boundaries: Sequence[float], values: Sequence[Rate]) -> Variable:
    """`values[k]` for the first k with t < `boundaries[k]`, and then the last value."""
    if len(values) != len(boundaries) + 1:
        raise ProgramError(
            f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}"
        )
    if not all(a <= b for a, b in pairwise([-math.inf, *boundaries])):
        raise ProgramError(f"the boundaries must rise, but are {list(boundaries)}")
    step, rate = _step(), _rate(values[-1])
    for k in reversed(range(len(boundaries))):
        rate = call("select", step < boundaries[k], _rate(values[k]), rate)
    return _single(rate)


def noam_decay(d_model: float, warmup_steps: float, learning_rate: Rate = 1.0) -> Variable:
    """learning_rate / sqrt(d_model) * min(1 / sqrt(t), t / warmup_steps ** 1.5), with t from 1."""
    check_positive("d_model", d_model)
    check_positive("warmup_steps", warmup_steps)
    step = _step(begin=1)
    shape = call("elementwise_min", 1 / call("sqrt", step), step * warmup_steps**-1.5)
    return _single(_rate(learning_rate) * d_model**-0.5 * shape)


def cosine_decay(learning_rate: Rate, step_each_epoch: float, epochs: float) -> Variable:
    """learning_rate * (1 + cos(pi * epoch / epochs)) / 2, where epochs count from 0."""
    check_positive("epochs", epochs)
    epoch = _periods(step_each_epoch, staircase=True, name="step_each_epoch")
    return _single(_rate(learning_rate) * 0.5 * (call("cos", epoch * (math.pi / epochs)) + 1))


def linear_lr_warmup(
    learning_rate: Rate, warmup_steps: float, start_lr: float, end_lr: float
) -> Variable:
    """A line from `start_lr` to `end_lr` while t < `warmup_steps`, and then `learning_rate`."""
    check_not_negative("warmup_steps", warmup_steps)
    step, start = _step(), _rate(start_lr)
    line = start + (_rate(end_lr) - start) * step / (warmup_steps or 1)
    return _single(call("select", step < warmup_steps, line, _rate(learning_rate)))


def autoincreased_step_counter(
    counter_name: str | None = None, begin: int = 1, step: int = 1
) -> Variable:
    """An int64[1] that is `begin` in the first run. Calls with one name share the first counter."""
    block, name = default_main_program().global_block(), counter_name or "@STEP_COUNTER@"
    if not block.has_var(name):
        block.create_state(name, [1], "int64", Constant(begin - step))
        block.prepend_op("count_step", {"X": name}, {"Out": name}, {"step": step, "is_test": False})
    return block.var(name)


def _step(begin: int = 0) -> Variable:
    return call("cast", autoincreased_step_counter(STEP_COUNTER, begin), dtype="float64")


def _periods(steps: float, staircase: bool = False, name: str = "decay_steps") -> Variable:
    check_positive(name, steps)
    return call("floor", _step() / steps) if staircase else _step() / steps


def _rate(rate: Rate) -> Variable:
    if isinstance(rate, Variable):
        return call("cast", rate, dtype="float64")
    check_not_negative("a learning rate", rate)
    return _number(rate)


def _number(value: float) -> Variable:
    return call("fill_constant", shape=[1], dtype="float64", value=value)


def _power(base: Variable, exponent: Variable) -> Variable:
    return call("elementwise_pow", base, exponent)


def _single(rate: Variable) -> Variable:
    return call("cast", rate, dtype="float32")
