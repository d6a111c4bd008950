import numpy as np
import pytest

import headrace as hr
from headrace import layers as L
from headrace.core.optimizer import SGD, PerParameter
from headrace.core.optimizer.rates import RATE_OVERRIDE, rate_in_force

from support.combinations import METHODS
from support.toys import lookup, stepper, weight

pytestmark = pytest.mark.usefixtures("interpreted")


def override(rate):
    hr.global_scope().tensors[RATE_OVERRIDE].set([rate])


@pytest.mark.parametrize("none", [-1, np.nan])
def test_an_override_replaces_a_schedule_that_goes_on_counting(none):
    SGD(L.exponential_decay(1, 1, 10)).minimize(weight("w") * 1)
    step, scope = stepper(), hr.global_scope()
    assert rate_in_force(scope) is None
    assert (step()["w"], rate_in_force(scope)) == (-1, 1)
    override(2)
    assert (rate_in_force(scope), step()["w"]) == (2, -3)
    override(none)
    assert (step()["w"], rate_in_force(scope)) == (-103, 100)


@pytest.mark.parametrize("routed", [True, False])
def test_other_optimizers_keep_their_ratio_to_the_first(routed):
    loss = weight("a") + weight("b") + weight("c", learning_rate=0.5)
    if routed:
        PerParameter({"b": SGD(10)}, SGD(2)).minimize(loss)
    else:
        SGD(2, ["a", "c"]).minimize(loss)
        SGD(10, ["b"]).minimize(loss)
    step = stepper()
    assert rate_in_force(hr.global_scope()) == 2
    override(1)
    assert step() == {"a": -1, "b": -5, "c": -0.5}


@pytest.mark.parametrize("method", METHODS)
def test_an_override_of_0_stops_every_weight(method):
    chosen = PerParameter({"table": METHODS[method](0.1)}, METHODS[method](0.2))
    chosen.minimize(L.mean(lookup() * weight("w", 1)))
    step = stepper()
    before = step(ids=[1, 2])
    override(0)
    np.testing.assert_equal(step(ids=[2, 3]), before)
    override(-1)
    after = step(ids=[2, 3])
    assert all(
        np.isfinite(after[name]).all() and (after[name] != x).any() for name, x in before.items()
    )
