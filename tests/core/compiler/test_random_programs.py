import numpy as np
import pytest

import headrace as hr
from headrace import layers as L

from support.marks import mostly_long
from support.random_programs import VOCABULARY, RandomModel, compare_with_plain, started, state

pytestmark = pytest.mark.filterwarnings("ignore:.*its gradient is dense")


@pytest.mark.parametrize("seed", mostly_long([1, 2], quick=[1]))
def test_optimised_machine_code_equals_plain(seed):
    compare_with_plain(seed, size=4)


@pytest.mark.parametrize("seed", mostly_long(range(10, 40), quick=range(10, 18)))
def test_optimised_programs_equal_plain_ones(seed, interpreted):
    compare_with_plain(seed)


@pytest.mark.parametrize("seed", mostly_long(range(40, 50), quick=range(40, 43)))
def test_gradients_match_a_finite_difference_in_a_random_direction(seed, interpreted):
    model, executor = RandomModel(seed), hr.Executor()
    scope, feed = started(executor), model.feed(4)
    weights = dict(parameters := hr.Parameters(scope=scope))
    direction = {name: model.rng.normal(size=w.shape) for name, w in weights.items()}

    def fetch_at(distance, fetches):
        for name, w in weights.items():
            parameters[name] = w + distance * direction[name]
        return executor.run(feed=feed, fetch_list=fetches, scope=scope)

    grads = fetch_at(0, [grad for _, grad in model.gradients])
    pairs = zip(model.gradients, grads, strict=True)
    slope = sum((np.asarray(grad) * direction[w.name]).sum() for (w, _), grad in pairs)
    [above], [below] = fetch_at(1e-6, model.loss), fetch_at(-1e-6, model.loss)
    np.testing.assert_allclose(slope, (above - below) / 2e-6, 1e-5, 1e-8)


@pytest.mark.parametrize("seed", mostly_long(range(50, 60), quick=range(50, 53)))
def test_a_run_that_fails_in_its_last_op_has_changed_no_state(seed, interpreted):
    model, executor = RandomModel(seed, size=3), hr.Executor()
    late = L.embedding(L.data("late", [1], dtype="int64"), [VOCABULARY, 2])
    scope, fetches = started(executor), [late, *(grad for _, grad in model.gradients)]
    before = state(scope)
    with pytest.raises(hr.ProgramError, match=f"id {VOCABULARY} is outside"):
        executor.run(feed=model.feed(3) | {"late": [VOCABULARY]}, fetch_list=fetches, scope=scope)
    np.testing.assert_equal(state(scope), before)
