"""What is copied between the host and a GPU, and when the host waits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import headrace as hr
from headrace import layers

from support.checking import normal


def test_runs_that_are_not_waited_for_keep_their_own_feeds_and_fetches(place):
    doubled = layers.data("x", [3]) * 2.0
    compiled = hr.Executor(place).compile(hr.default_main_program(), doubled)
    x, pending = np.zeros((2, 3), "float32"), []
    for k in range(9):
        x[:] = k
        pending.append(compiled.start({"x": x}, hr.Scope()))
    for k in reversed(range(9)):
        assert_array_equal(pending[k].result()[0], np.full((2, 3), 2 * k))
        assert pending[k].ready()


def test_the_host_runs_ahead_of_the_gpu_but_only_by_a_few_steps(place, machine):
    compiled = hr.Executor(place).compile(hr.default_main_program(), layers.data("x", [3]) * 2.0)
    for _ in range(9):  # Nobody holds on to these, and their copies are still safe.
        compiled.start({"x": np.zeros((2, 3))}, hr.Scope())
    pending = [compiled.start({"x": np.zeros((2, 3))}, hr.Scope()) for _ in range(6)]
    assert [run.ready() for run in pending] == [True, True, False, False, False, False]


def waits(place, machine, feed, fetch):
    """The fetch, and how often the host waited besides that."""
    executor = hr.Executor(place)
    executor.run(hr.default_startup_program())
    executor.run(feed=feed, fetch_list=fetch)
    machine.counts.clear()
    [result] = executor.run(feed=feed, fetch_list=fetch)
    return result, machine.counts["waits"] - 1


def test_ids_are_cast_joined_and_shifted_on_the_host(place, machine):
    a, b = (layers.data(name, [1], dtype="int32") for name in "ab")
    rows = layers.embedding(layers.concat([a, b + 2], 1), [5, 3], param_attr="table")
    found, extra = waits(place, machine, {"a": [[1], [0]], "b": [[2], [1]]}, rows)
    assert_array_equal(found, hr.Parameters()["table"][[[1, 4], [0, 3]]])
    assert extra == 0


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_loop_counts_on_the_host_even_if_kernels_read_its_counter(dtype, place, machine):
    total = layers.assign(layers.data("x", [2]))
    step, steps = layers.fill_constant([1], dtype, 0), layers.data("n", [1], False, dtype)
    running = step < steps
    with layers.While(running).block():
        layers.assign(total + layers.cast(layers.increment(step), "float32"), total)
        layers.less_than(step, steps, cond=running)
    found, extra = waits(place, machine, {"x": [[0, 1]], "n": [4]}, total)
    assert (found.tolist(), extra) == ([[10, 11]], 0)


def test_a_condition_that_the_gpu_computes_is_waited_for_once_a_step(place, machine):
    x, limit = layers.assign(layers.data("x", [2])), layers.fill_constant([1], "float32", 20)
    running = layers.reduce_sum(x) < limit
    with layers.While(running).block():
        layers.assign(x * 2.0, x)
        layers.less_than(layers.reduce_sum(x), limit, cond=running)
    found, extra = waits(place, machine, {"x": [[1, 2]]}, x)
    assert (found.tolist(), extra) == ([[8, 16]], 1 + 3)


def test_ids_that_go_through_an_array_can_be_packed_and_looked_up(place):
    ids = layers.data("ids", [1], dtype="int64", lod_level=1)
    table = layers.lod_rank_table(ids)
    steps = layers.lod_tensor_to_array(ids, table)
    first = layers.array_read(steps, layers.fill_constant([1], "int64", 0))
    fetches = (
        layers.embedding(first, [5, 2], param_attr="w"),
        layers.array_to_lod_tensor(steps, table),
    )
    executor = hr.Executor(place)
    executor.run(hr.default_startup_program())
    feed = {"ids": hr.create_lod_tensor([[3], [4, 1]], [[1, 2]])}
    rows, packed = executor.run(feed=feed, fetch_list=fetches)
    assert_array_equal(rows, hr.Parameters()["w"][[4, 3]])
    assert packed.ravel().tolist() == [3, 4, 1]


class RecordingLink:
    """Stands for the servers of a trainer's program."""

    def __init__(self, parameters, machine):
        self.parameters, self.machine = parameters, machine
        self.pushed, self.launches = {}, []

    def by_server(self, name, rows, places):
        return rows, places

    def pull(self, wanted):
        whole = [(self.parameters[name], rows) for name, rows in wanted]
        return [(x if rows is None else x[rows]).ravel() for x, rows in whole]

    def push(self, name, rows, gradient):
        assert isinstance(gradient, np.ndarray)
        self.pushed[name] = rows, gradient  # The real link keeps it until the message ends too.
        self.launches.append(self.machine.counts["launches"])

    def push_sums(self, name, rows, gradient, terms, pooling):
        self.push(name, rows, gradient)

    def end_push(self, *marker):
        self.ended_after = list(self.pushed)


@pytest.mark.parametrize("eager", [(), ("main",), ("main", "aside")], ids=str)
def test_gradients_reach_the_link_by_the_second_stream(eager, place, machine):
    rows = layers.embedding(layers.data("ids", [1], dtype="int64"), [9, 4], is_sparse=True)
    hr.optimizer.SGD(0.1).minimize(layers.mean(layers.fc(layers.fc(rows, 3, act="tanh"), 2)))
    shapes = {p.name: p.shape for p in hr.default_main_program().all_parameters()}
    parameters = {name: normal(*shape).astype("float32") for name, shape in shapes.items()}
    transpiler = hr.DistributeTranspiler()
    transpiler.transpile(0, pservers="127.0.0.1:1", trainers=1)
    program = transpiler.get_trainer_program(wait_port=False)

    machine.eager, links = eager, []
    machine.counts.clear()
    for where in (hr.CPUPlace(), place):
        links.append(RecordingLink(parameters, machine))
        hr.Executor(where).compile(program).run({"ids": [[7], [2], [7]]}, hr.Scope(), 0, links[-1])
    expected, found = links
    assert found.ended_after == expected.ended_after
    for name in shapes:
        assert_array_equal(found.pushed[name][0], expected.pushed[name][0])
        assert_allclose(found.pushed[name][1], expected.pushed[name][1], 1e-5, 1e-7)
    assert machine.counts["downloads aside"] == len(shapes)
    # A copy that has arrived leaves at once, and the backward pass waits for none that has not.
    assert (found.launches[0] < found.launches[-1]) == ("aside" in eager)


def test_a_place_uses_its_own_gpu_and_leaves_the_callers_current(place, machine):
    layers.create_parameter([2], "float32", attr="w")
    hr.Executor(place).run(hr.default_startup_program())
    assert hr.global_scope().find_var("w").array.data.device == place.index == 1
    assert machine.device == 0
