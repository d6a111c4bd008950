from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_array_equal

import headrace as hr
from headrace import layers as L

from support.random_programs import started


def test_a_fetch_is_a_copy_that_later_runs_and_its_owner_cannot_confuse():
    x, w = L.data("x", [1]), L.create_global_var([1], 5, "float32")
    fetches, executor = [x, x * 2, w], hr.Executor()
    scope, fed = started(executor), np.ones((1, 1), "float32")
    first = executor.run(feed={"x": fed}, fetch_list=fetches, scope=scope)
    first[0][:], first[2][:] = 7, 7
    second = executor.run(feed={"x": fed + 1}, fetch_list=fetches, scope=scope)
    assert (first[1], fed, second) == (2, 1, [2, 4, 5])


def test_writing_a_data_layer_in_place_leaves_the_fed_array_alone(interpreted):
    fed = np.ones((1, 1), "float32")
    assert hr.Executor().run(feed={"x": fed}, fetch_list=L.increment(L.data("x", [1]))) == [2]
    assert fed == 1


def test_a_sequence_is_fetched_as_its_rows_or_with_its_lod():
    x, executor = L.data("x", [1], lod_level=2), hr.Executor()
    feed = {"x": hr.create_lod_tensor([1, 2, 3], [[2, 0], [1, 2]])}
    assert executor.run(feed=feed, fetch_list="x")[0].tolist() == [[1], [2], [3]]
    assert executor.run(None, feed, x, return_numpy=False)[0].lod() == [[0, 2, 2], [0, 1, 3]]


def test_only_the_feeds_that_the_fetches_need_are_needed():
    doubled = L.data("x", [1], stop_gradient=False) * 2
    hr.append_backward(L.mean(doubled * L.data("label", [1])))
    assert hr.Executor().run(feed={"x": [[1]]}, fetch_list=doubled) == [2]


def test_a_program_that_has_changed_is_compiled_again():
    y, executor = L.data("x", [1]) * 2, hr.Executor()
    assert executor.run(feed={"x": [[1]]}, fetch_list=y) == [2]
    y.block.ops[0].set_attr("scale", 3)
    assert executor.run(feed={"x": [[1]]}, fetch_list=y) == [3]


def test_a_gradient_that_is_stopped_after_a_run_stops_at_the_next(interpreted):
    x, executor = L.data("x", [1], stop_gradient=False), hr.Executor()
    factor = L.assign(x)
    grads = hr.gradients(x * factor, x)
    assert executor.run(feed={"x": [[3]]}, fetch_list=grads) == [6]
    factor.stop_gradient = True
    assert executor.run(feed={"x": [[3]]}, fetch_list=grads) == [3]


def test_states_can_swap_and_each_scope_has_its_own():
    a, b = (L.create_global_var([1], value, "float32") for value in (1, 2))
    old, executor = L.assign(a), hr.Executor()
    L.assign(b, a), L.assign(old, b)
    first, second = started(executor), started(executor)
    found = [executor.run(fetch_list=[old, a, b], scope=s) for s in (first, second, first)]
    assert found == [[1, 2, 1], [1, 2, 1], [2, 1, 2]]


def test_random_ops_draw_anew_in_each_run_and_alike_in_each_scope(interpreted):
    draws, executor = [L.uniform_random([2]), L.uniform_random([2])], hr.Executor()
    runs = [[executor.run(fetch_list=draws, scope=s) for s in [hr.Scope()] * 2] for _ in range(2)]
    assert_array_equal(*runs)
    assert len(np.unique(runs)) == 8


def test_threads_can_share_an_executor():
    doubled, executor = L.data("x", [1]) * 2, hr.Executor()

    def run(k):
        return executor.run(feed={"x": np.full((k * 1000, 1), k)}, fetch_list=doubled)[0].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(40))) == [[[2 * k]] * k * 1000 for k in range(40)]


def test_no_name_from_the_program_reaches_the_generated_source():
    name = "x\nraise SystemExit('{0}')"
    doubled, executor = L.scale(L.data(name, [1]), 2, name=name), hr.Executor()
    assert executor.run(feed={name: [[1]]}, fetch_list=doubled) == [2]
    assert "SystemExit" not in executor.compile(hr.default_main_program(), doubled).source
