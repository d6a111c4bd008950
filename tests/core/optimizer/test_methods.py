import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import headrace as hr
from headrace import layers as L
from headrace import optimizer
from headrace.core.optimizer.base import Method
from headrace.core.transpiler.trainer_side import check_gradients

from support.random_programs import state

OPTIMIZERS = {
    "SGD": optimizer.SGD(0.1),
    "Momentum": optimizer.Momentum(0.1, 0.9),
    "Momentum-nesterov": optimizer.Momentum(0.1, 0.9, use_nesterov=True),
    "Adagrad": optimizer.Adagrad(0.1, initial_accumulator_value=0.1),
    "DecayedAdagrad": optimizer.DecayedAdagrad(0.1),
    "Adam": optimizer.Adam(0.1),
    "AdamW": optimizer.AdamW(0.1),
    "Adamax": optimizer.Adamax(0.1),
    "RMSProp": optimizer.RMSProp(0.1, momentum=0.5),
    "RMSProp-centered": optimizer.RMSProp(0.1, centered=True),
    "Adadelta": optimizer.Adadelta(),
    "Ftrl": optimizer.Ftrl(0.1, 0.01),
}
every_optimizer = pytest.mark.parametrize("chosen", OPTIMIZERS.values(), ids=OPTIMIZERS)
# Repeated ids, rows that are left out after use, a padding id, and batches with no ids at all.
BATCHES = [[3, 3, 5], [3]], [[0, 1]], [[], []], [], [[5], [2, 2, 0]]


def outside_a_loop(words, embed):
    return embed(words)


def inside_a_loop(words, embed):
    rnn = L.DynamicRNN()
    with rnn.block():
        word, h = rnn.step_input(words), rnn.memory(shape=[2])
        rnn.update_memory(h, h := L.tanh(h + embed(word)))
        rnn.output(h)
    return rnn() * embed(words)


def trained(chosen, model, is_sparse, batches=BATCHES):
    """All state after each step."""
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        words, executor = L.data("words", [1], dtype="int64", lod_level=1), hr.Executor()
        rows = model(words, lambda x: L.embedding(x, [7, 2], is_sparse, False, 0, "table"))
        [(_, grad)] = chosen.minimize(L.mean(L.exp(rows)))[1]
        assert (grad.type is hr.VarType.SELECTED_ROWS) == is_sparse
        executor.run(hr.default_startup_program(), scope=(scope := hr.Scope()))
        history = [state(scope)]
        for batch in batches:
            executor.run(feed=hr.DataFeeder([words]).feed(zip(batch)), scope=scope)
            history.append(state(scope))
        return history


def test_every_optimizer_is_tested():
    assert set(map(type, OPTIMIZERS.values())) == {*Method.__subclasses__(), optimizer.AdamW}


def assert_sparse_equals_dense(chosen, model):
    sparse, dense = (trained(chosen, model, is_sparse) for is_sparse in (True, False))
    assert not np.array_equal(dense[0]["table"], dense[-1]["table"])
    for found, expected in zip(sparse, dense, strict=True):
        for name in expected:
            assert_allclose(found[name], expected[name], 1e-5, 1e-9, err_msg=name)


@every_optimizer
def test_is_sparse_never_changes_the_result(chosen, interpreted):
    assert_sparse_equals_dense(chosen, outside_a_loop)


@every_optimizer
def test_is_sparse_never_changes_the_result_inside_a_loop(chosen, interpreted):
    assert_sparse_equals_dense(chosen, inside_a_loop)


def test_lazy_adam_moves_only_the_rows_of_the_batch(interpreted):
    history = trained(optimizer.Adam(0.1, lazy_mode=True), outside_a_loop, True, [[[3]], [[5]]])
    moved = np.diff([step["table"][:, 0] for step in history], axis=0)
    assert [np.flatnonzero(step).tolist() for step in moved] == [[3], [5]]


def test_lazy_adam_moves_a_row_of_the_batch_whose_gradient_is_zero(interpreted):
    def last_only(words, embed):
        return L.sequence_last_step(embed(words))

    history = trained(optimizer.Adam(0.1, lazy_mode=True), last_only, True, [[[3]], [[3, 5]]])
    assert np.flatnonzero(history[2]["table"][:, 0] - history[1]["table"][:, 0]).tolist() == [3, 5]


@pytest.mark.parametrize("is_sparse", [True, False])
def test_adam_moves_by_its_rate_under_a_constant_gradient(is_sparse, interpreted):
    """Which holds only if the bias correction is that of the current step."""
    history = trained(optimizer.Adam(1e-4), outside_a_loop, is_sparse, [[[3]]] * 3)
    assert_allclose(np.diff([step["table"][3] for step in history], axis=0), -1e-4, rtol=2e-3)


def test_the_rate_can_be_a_variable(interpreted):
    w, executor = L.create_parameter([1], "float32", is_bias=True), hr.Executor()
    optimizer.SGD(L.increment(L.create_global_var([1], 0, "float32"))).minimize(w * 1)
    executor.run(hr.default_startup_program())
    assert [executor.run(fetch_list=w)[0].item() for _ in range(3)] == [-1, -3, -6]


@every_optimizer
def test_a_checked_gradient_that_is_not_finite_changes_no_state(chosen, interpreted):
    rows = L.embedding(L.data("ids", [1], dtype="int64"), [4, 2], is_sparse=True)
    chosen.minimize(L.mean(L.fc(rows * L.data("x", [1]), 1)))
    finite, executor = check_gradients(hr.default_main_program()), hr.Executor()
    executor.run(hr.default_startup_program())
    assert executor.run(feed={"ids": [1], "x": [1]}, fetch_list=finite)[0].all()
    before = state(hr.global_scope())
    [found] = executor.run(feed={"ids": [1], "x": [np.inf]}, fetch_list=finite)
    assert_array_equal(found, [False, False, True])
    np.testing.assert_equal(state(hr.global_scope()), before)


def at_rate(rate):
    return L.create_parameter([1], "float32", attr=hr.ParamAttr("w", learning_rate=rate))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: optimizer.SGD(-1), "learning rate"),
        (lambda: optimizer.SGD(float("nan")), "learning rate"),
        (lambda: optimizer.SGD(1).minimize(at_rate(float("nan"))), "learning rate of 'w'"),
        (lambda: optimizer.Momentum(0.1, float("nan")), "momentum"),
        (lambda: optimizer.Adagrad(0.1, epsilon=0), "epsilon"),
        (lambda: optimizer.Adagrad(0.1, initial_accumulator_value=-1), "initial_accumulator"),
        (lambda: optimizer.Adam(epsilon=1e-50), "epsilon"),
        (lambda: optimizer.Adam(beta2=1), "beta2"),
    ],
)
def test_a_setting_that_would_ruin_the_weights_is_refused(make, problem):
    with pytest.raises(hr.ProgramError, match=problem):
        make()
