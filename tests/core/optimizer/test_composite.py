import numpy as np
import pytest
from numpy.testing import assert_allclose

import headrace as hr
from headrace import layers as L
from headrace.core.optimizer import SGD, Adam, Ftrl, GradientMerge, Momentum, PerParameter

from support.combinations import METHODS, Combination, assert_equal_to_rounding
from support.threaded import train_alone
from support.toys import lookup, stepper, weight
from support.training_cases import samples

pytestmark = pytest.mark.usefixtures("interpreted")


def test_a_parameter_goes_to_the_first_route_that_matches_it():
    weights = [weight(name) for name in ("wide.a", "wide.b", "x[0]", "y", "deep")]
    routes = {weights[1]: SGD(1), "wide*": SGD(L.piecewise_decay([], [2])), ("x[0]", "y"): SGD(3)}
    with hr.Trainer(L.sums(weights), PerParameter(routes, default=SGD(4))) as trainer:
        trainer.step({})
        assert [-value.item() for value in trainer.parameters.values()] == [2, 1, 3, 3, 4]


def test_state_is_named_after_its_parameter_and_slot_whatever_the_routes():
    loss, executor = weight("a") + weight("b") + weight("c"), hr.Executor()
    PerParameter({"b": Adam(beta1=0.5), "a": Ftrl(1)}, Adam()).minimize(loss)
    executor.run(hr.default_startup_program())
    assert {name for name in hr.global_scope().tensors if "rate" not in name} == {
        *("a", "a.squared_0", "a.linear_0", "updates_0"),
        *("b", "b.moment1_0", "b.moment2_0", "c", "c.moment1_0", "c.moment2_0"),
    }


def test_an_optimizer_trains_only_its_parameter_list():
    a, b, unused = weight("a"), weight("b"), weight("unused")
    with hr.Trainer(a + b, SGD(1, parameter_list=[b, unused])) as trainer:
        trainer.step({})
        assert (trainer.parameters["a"], trainer.parameters["b"]) == (0, -1)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: PerParameter({"wdie*": SGD(1)}, SGD(1)), "'wdie\\*' matches none of .* wide, b"),
        (lambda: GradientMerge(PerParameter({"wide": SGD(1)}), 2), "no route matches 'b'"),
        (lambda: PerParameter({"b": GradientMerge(SGD(1), 2)}), "round the whole"),
        (lambda: PerParameter({"b": SGD(1, ["b"])}), "take the place of parameter_list"),
        (lambda: GradientMerge(SGD(1), 0), "k_steps"),
    ],
)
def test_a_composite_that_does_not_fit_is_refused(make, problem):
    with pytest.raises((hr.ProgramError, TypeError), match=problem):
        make().minimize(weight("wide") + weight("b"))


@pytest.mark.parametrize("method", METHODS)
def test_accumulated_steps_equal_one_step_on_their_joined_batch(method):
    ends, lazy = [], list(METHODS).index(method) % 2 == 1
    for steps in (1, 3):
        case = Combination(method, None, "global norm", "l2", lazy=lazy, accumulate=steps)
        with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
            feeder, loss = case.model()
            case.optimizer().minimize(loss)
            data = samples(6, 1, range(8)) + samples(6, 2, range(5, 10))
            size = 6 // steps
            ends.append(train_alone(feeder.feed(data[k : k + size]) for k in range(0, 12, size)))
    assert_equal_to_rounding({name: ends[1][name] for name in ends[0]}, ends[0])


def test_accumulation_moves_only_the_listed_rows_and_only_when_it_is_due():
    chosen = GradientMerge(Momentum(1, 0.5, lazy_mode=True), 2, avg=False)
    chosen.minimize(L.reduce_sum(lookup(shape=(4, 1))))
    step = stepper()
    moved = [1 - step(ids=np.array(ids, int))["table"] for ids in ([0, 1], [1], [2], [])]
    assert_allclose(moved, [[0, 0, 0, 0], [1, 2, 0, 0], [1, 2, 0, 0], [1, 2, 1, 0]])
