"""Servers end with the weights and optimizer state of one process on the joined batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import headrace as hr
from headrace import clip, optimizer, regularizer
from headrace import layers as L
from headrace.core.optimizer.rates import LAST_RATE

from support.combinations import Combination, assert_equal_to_rounding
from support.marks import mostly_long
from support.threaded import train_alone, train_in_threads
from support.toys import column, lookup, weight


@pytest.fixture(autouse=True)
def private_token(interpreted, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def assert_distributed_equals_local(case):
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        feeder, loss = case.reference.model()
        case.optimizer().minimize(loss)
        before, expected = train_alone([]), train_alone(map(feeder.feed, case.shares(0, 1)))
    with hr.unique_name.guard():
        feeder, loss = case.model()
        case.optimizer().minimize(loss)
    feeds = [list(map(feeder.feed, case.shares(k, case.trainers))) for k in range(case.trainers)]
    found = train_in_threads(feeds, case.servers, case.sliced)
    assert np.abs(expected["table"] - before["table"]).max() > 1e-3
    # Only a sparse gradient needs to have its rows listed while it accumulates.
    assert {name for name in found if name not in expected} <= {"table.listed_0"}
    assert_equal_to_rounding({name: found[name] for name in expected}, expected, case)


@pytest.mark.parametrize("seed", mostly_long(range(96), quick=range(5)))
def test_any_combination_equals_one_process_with_dense_gradients(seed):
    assert_distributed_equals_local(Combination.draw(seed))


@pytest.mark.parametrize("servers", [1, 2, 3])
def test_sparse_adam_has_the_state_of_one_process(servers):
    assert_distributed_equals_local(Combination("adam", servers=servers, sliced=True))


@pytest.mark.parametrize(("reduce", "expected"), [(L.mean, -2), (L.reduce_sum, -16)])
def test_shares_of_one_and_seven_rows_count_by_their_rows(reduce, expected):
    optimizer.SGD(1).minimize(reduce(L.data("x", [1]) * weight("w")))
    feeds = [{"x": column(9)}], [{"x": column(*[1] * 7)}]
    assert_allclose(train_in_threads(feeds, 2)["w"], expected)


def switched_rate():
    rate, step = L.create_global_var([1], 0, "float32"), L.autoincreased_step_counter(begin=0)
    with L.Switch() as switch:
        with switch.case(step < 2):
            L.assign(L.cond(step == 0, lambda: rate + 8, lambda: rate / 2), rate)
        with switch.default():
            L.fill_constant([1], "float32", 1, out=rate)
    return rate


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (switched_rate, [8, 4, 1]),
        (lambda: L.exponential_decay(8, 2, 0.5, staircase=True), [8, 8, 4, 4, 2]),
        (lambda: L.piecewise_decay([3, 6, 9], [8, 4, 2, 1]), [*np.repeat([8, 4, 2], 3), 1]),
    ],
)
def test_a_schedule_ticks_once_a_step_on_every_server(schedule, rates):
    weights = L.sums([weight(name) for name in "abcd"])
    optimizer.SGD(schedule()).minimize(L.mean(L.data("x", [1]) * weights))
    found = train_in_threads([[{"x": column(1)}] * len(rates)] * 3, 2)
    assert_allclose([found[name] for name in "abcd"], -sum(rates), 1e-6)
    assert found[LAST_RATE] == rates[-1]


@pytest.mark.parametrize("servers", [2, 3])
def test_the_global_norm_is_that_of_the_merged_gradient_on_all_servers(servers):
    """The merged gradient is (3, 4), which neither trainer has. A third server holds nothing."""
    x, y = L.data("x", [1]), L.data("y", [1])
    limit, penalty = clip.GradientClipByGlobalNorm(0.1), regularizer.L2Decay(0.5)
    loss = L.mean(x * weight("a", 1) + y * weight("b", 1))
    optimizer.SGD(1, regularization=penalty, grad_clip=limit).minimize(loss)
    feeds = [{"x": column(6), "y": column(-1)}], [{"x": column(0), "y": column(9)}]
    found = train_in_threads(feeds, servers)
    assert_allclose([found["a"], found["b"]], [[1 - 0.06 - 0.5], [1 - 0.08 - 0.5]], 1e-6)


@pytest.mark.parametrize(
    ("chosen", "state", "expected"),
    [
        (optimizer.Adagrad(1), "table.moment_0", [9, 1]),
        (optimizer.Adam(beta2=0.5), "table.moment2_0", [4.5, 0.5]),
        (
            optimizer.SGD(1, grad_clip=clip.GradientClipByNorm(1)),
            "table",
            1 - np.array([3, 1]) / np.sqrt(10),
        ),
        (optimizer.SGD(1, grad_clip=clip.GradientClipByValue(2)), "table", [-1, 0]),
    ],
)
def test_repeated_rows_are_added_up_before_one_update(chosen, state, expected):
    chosen.minimize(L.reduce_sum(lookup()))
    found = train_in_threads([[{"ids": [3, 3, 5]}], [{"ids": [3]}]], 2)
    assert_allclose(found[state][[3, 5], 0], expected, 1e-5)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("ignore:'table' has is_sparse=True")
def test_a_table_that_is_used_twice_gets_one_update(tied):
    first, table = lookup(), hr.default_main_program().global_block().var("table")
    second = L.mul(L.data("x", [6]), table) if tied else lookup()
    [(_, grad)] = optimizer.Adagrad(1).minimize(L.reduce_sum(first + second))[1]
    assert (grad.type is hr.VarType.SELECTED_ROWS) != tied
    feed = {"ids": [2]} | ({"x": np.eye(6, dtype=np.float32)[[2]]} if tied else {})
    assert_allclose(train_in_threads([[feed]] * 2, 2)["table.moment_0"].ravel(), np.eye(6)[2] * 16)


def test_a_server_that_gets_no_rows_still_applies_the_regularizer():
    optimizer.SGD(1, regularization=regularizer.L2Decay(0.5)).minimize(L.mean(lookup()))
    found = train_in_threads([[{"ids": [0]}] * 2] * 2, 2)
    assert_allclose(found["table"].ravel(), [-1.25, *[0.25] * 5])


def test_norms_are_still_summed_after_a_trainer_has_left():
    limit = clip.GradientClipByGlobalNorm(0.5)
    optimizer.SGD(1, grad_clip=limit).minimize(L.reduce_sum(lookup()))
    found = train_in_threads([[{"ids": [0, 1]}] * 3, [{"ids": [2, 3]}]], 2)
    assert_allclose(found["table"][:4, 0], 0.75 - np.array([1, 1, 0, 0]) / np.sqrt(2), 1e-5)


def test_two_calls_of_minimize_train_their_own_parameters():
    case = Combination()
    feeder, loss = case.model()
    names = [p.name for p in hr.default_main_program().all_parameters() if p.name != "table"]
    limit = clip.GradientClipByGlobalNorm(0.1)
    optimizer.Ftrl(0.1, 1e-4, grad_clip=limit).minimize(loss, parameter_list=["table"])
    optimizer.Adam(L.noam_decay(64, 3), parameter_list=names, grad_clip=limit).minimize(loss)
    feeds = [list(map(feeder.feed, case.shares(k, 2))) for k in range(2)]
    expected = train_alone(map(feeder.feed, case.shares(0, 1)))
    assert_equal_to_rounding(train_in_threads(feeds, 3, sliced=True), expected)


@pytest.mark.parametrize(
    ("second", "problem"),
    [(lambda loss: loss * 2, "the same loss"), (lambda loss: loss, "two optimizers update 'w'")],
)
def test_calls_of_minimize_that_cannot_be_one_push_are_refused(second, problem):
    first = L.mean(L.data("x", [1]) * weight("w"))
    for loss in (first, second(first)):
        optimizer.SGD(1).minimize(loss)
    with pytest.raises(hr.ProgramError, match=problem):
        hr.DistributeTranspiler().transpile(0)


def applying(change):
    loss = L.reduce_sum(weight("w", 1, [4, 4]) * L.data("x", [4, 4]))
    [(param, grad)] = hr.append_backward(loss)
    optimizer.SGD(1).apply_gradients([(param, change(grad))])


def test_a_scripts_own_change_to_a_gradient_acts_on_the_merged_one():
    applying(lambda grad: L.clip(grad, 0, 3) * 2)
    found = train_in_threads([[{"x": np.full((1, 4, 4), 2, np.float32)}]] * 2, 2, sliced=True)
    assert_allclose(found["w"], -5)


@pytest.mark.parametrize(
    "change",
    [
        lambda g: L.transpose(g, [1, 0]),
        lambda g: L.cumsum(g, 0),
        lambda g: g / L.mean(g),
        lambda g: L.cond(L.ones([1], "bool"), lambda: L.cumsum(g, 0), lambda: g),
    ],
)
def test_a_change_that_a_server_could_make_only_to_its_own_rows_is_refused(change):
    applying(change)
    with pytest.raises(hr.ProgramError, match="mixes rows"):
        hr.DistributeTranspiler().transpile(0)
