from contextlib import contextmanager

import numpy as np
import pytest

import headrace as hr
from headrace import layers as L

from support.checking import Fixed, check, items, normal, sequences, with_lod

pytestmark = pytest.mark.usefixtures("interpreted")
X, W = normal(2, 3) / 2, Fixed(normal(3, 3))
any_count = pytest.mark.parametrize("count", [0, 1, 3])


@contextmanager
def repeated(count):
    """Yields the counter. It is raised after the body."""
    t = L.zeros([1], "int64")
    running = t < count
    with L.While(running).block():
        yield t
        L.assign(L.increment(t) < count, running)


def iterated(step, h, count):
    for _ in range(count):
        h = step(h)
    return h


@any_count
def test_a_value_multiplied_by_itself_gets_both_shares_of_its_gradient(count):
    def build(x):
        h = L.assign(x)
        with repeated(count):
            L.assign(h * h, h)
        return h

    check(build, lambda x: x**2**count, X)


@any_count
def test_a_value_from_outside_gets_the_sum_of_the_steps_gradients(count):
    def build(x, w):
        y, h = L.mul(x, w), L.assign(x)
        with repeated(count):
            L.assign(L.tanh(L.mul(h, w) + y), h)
        return h

    check(build, lambda x, w: iterated(lambda h: np.tanh(h @ w + x @ w), x, count), X, W)


@any_count
def test_two_carried_values_can_swap(count):
    def build(x, y):
        a, b = L.assign(x), L.assign(y)
        with repeated(count):
            old = L.assign(a)
            L.assign(b, a), L.assign(old, b)
        return a, b

    check(build, lambda *xs: iterated(lambda pair: pair[::-1], xs, count), X, X + 1)


@any_count
def test_a_carried_value_can_grow(count):
    def build(x):
        h = L.assign(x)
        with repeated(count):
            L.assign(L.concat([L.tanh(h), x]), h)
        return h

    check(build, lambda x: iterated(lambda h: np.vstack([np.tanh(h), x]), x, count), X)


@any_count
def test_a_carried_value_keeps_its_sequences(count):
    def build(x):
        h = L.assign(x)
        with repeated(count):
            L.assign(L.tanh(h), h)
        return L.sequence_pool(h, "sum")

    def reference(x):
        return np.array([iterated(np.tanh, s, count).sum(0) for s in items(x)])

    check(build, reference, sequences([2, 0, 1]))


@any_count
def test_an_inner_loops_length_can_depend_on_the_outer_step(count):
    def build(x, w):
        h = L.assign(x)
        with repeated(count) as t, repeated(t):
            L.assign(L.tanh(L.mul(h, w)), h)
        return h

    check(build, lambda x, w: iterated(lambda h: np.tanh(h @ w), x, sum(range(count))), X, W)


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_the_condition_can_depend_on_the_data(shape):
    def build(x):
        h = L.assign(x)
        running = h < 10
        with L.While(running).block():
            L.assign(L.assign(h * x, h) < 10, running)
        return h

    check(build, lambda x: x**6, Fixed(np.full(shape, 1.5)))


def test_a_value_that_is_overwritten_later_keeps_its_earlier_gradient():
    def build(x):
        h = L.tanh(x)
        early = L.square(h)
        with repeated(2):
            L.assign(x * 3, h)
        return early, h

    check(build, lambda x: (np.tanh(x) ** 2, 3 * x), X)


@any_count
def test_a_sparse_lookup_in_the_body_adds_up_over_the_steps(count):
    def build(table, ids):
        h = L.fill_constant_batch_size_like(ids, [-1, 3], "float64", 0.5)
        with repeated(count) as t:
            block = hr.default_main_program().current_block()
            inputs, rows = {"W": table, "Ids": ids + t}, block.create_var()
            block.append_op("lookup_table", inputs, {"Out": rows}, {"is_sparse": True})
            L.assign(h * rows, h)
        return h

    def reference(table, ids):
        return 0.5 * table[ids + np.arange(count)].prod(1)

    check(build, reference, Fixed(normal(5, 3)), np.array([[0], [1], [1]]))


@pytest.mark.parametrize("lengths", [[2, 3, 0, 2], [1], [0, 0], []], ids=str)
@pytest.mark.parametrize("optimise", [True, False])
def test_an_rnn_built_by_hand_whose_last_memory_has_no_gradient(lengths, optimise):
    def build(x, first, w):
        table = L.lod_rank_table(x)
        steps, outputs = L.lod_tensor_to_array(x, table), L.create_array("float64")
        memories = L.array_write(L.reorder_lod_tensor_by_rank(first, table), L.zeros([1], "int64"))
        with repeated(L.max_sequence_len(table)) as t:
            h = L.shrink_memory(L.array_read(memories, t), t, table)
            h = L.tanh(L.mul(h, w) + L.array_read(steps, t))
            L.array_write(h, t, outputs), L.array_write(h, t + 1, memories)
        return L.array_to_lod_tensor(outputs, table)

    def reference(x, first, w):
        rows = []
        for sequence, h in zip(items(x), first, strict=True):
            rows += [h := np.tanh(h @ w + row) for row in sequence]
        return with_lod(rows, x.levels, 3)

    check(build, reference, sequences(lengths), normal(len(lengths), 3), W, optimise=optimise)


def test_an_entry_that_is_read_at_every_step_gets_all_their_gradients():
    def build(x):
        zero = L.zeros([1], "int64")
        array = L.array_write(x, zero)
        with repeated(3) as t:
            L.array_write(L.array_read(array, t) * L.array_read(array, zero), t + 1, array)
        return L.array_read(array, zero + 3), L.array_read(array, zero + 1)

    check(build, lambda x: (x**4, x**2), X)


def test_a_loop_can_change_state():
    counter, executor = L.create_global_var([1], 0, "int64"), hr.Executor()
    with repeated(3):
        L.increment(counter)
    executor.run(hr.default_startup_program())
    assert [executor.run(fetch_list=counter)[0].item() for _ in range(2)] == [3, 6]


def test_each_step_draws_its_own_random_numbers():
    array = L.create_array("float32")
    with repeated(2) as t:
        L.array_write(L.uniform_random([4]), t, array)
    draws = [L.array_read(array, L.fill_constant([1], "int64", k)) for k in range(2)]
    assert len(np.unique(hr.Executor().run(fetch_list=draws))) == 8


def test_reading_an_entry_that_was_never_written_is_an_error():
    one = L.ones([1], "int64")
    entry = L.array_read(L.array_write(one, one), one - 1)
    with pytest.raises(hr.ProgramError, match=r"read_from_array.*index 0 .* length 2"):
        hr.Executor().run(fetch_list=entry)


def test_a_loop_that_could_never_end_is_refused():
    x = L.data("x", [1], append_batch_size=False)
    with pytest.raises(TypeError, match=r"must be bool\[1\]"):
        L.While(x)
    with pytest.raises(hr.ProgramError, match="never writes the condition"), L.While(x < 1).block():
        L.increment(x)


def test_a_variable_of_the_body_is_not_visible_after_it():
    with repeated(1) as t:
        inner = t + 1
    with pytest.raises(hr.ProgramError, match="belongs to a loop's block"):
        inner + 1


def test_what_is_computed_from_a_growing_value_grows_with_it():
    def build(x):
        h, array, last = L.assign(x), L.create_array("float64"), L.zeros_like(x)
        with repeated(3) as t:
            L.array_write(L.tanh(h), t, array), L.assign(h * 2, last)
            L.assign(L.concat([h, x]), h)
        return L.array_read(array, L.ones([1], "int64")), last

    check(build, lambda x: (np.tanh(np.tile(x, (2, 1))), np.tile(2 * x, (3, 1))), Fixed(X))


def test_an_array_whose_entries_outgrow_its_declared_shape_is_refused():
    x, array = L.ones([2, 3], "float32"), L.create_array("float32")
    with repeated(1) as t:
        L.array_write(x, t, array)
    array.shape = (4, 3)
    with pytest.raises(hr.ProgramError, match=r"float32\[4, 3\].*an entry of shape \[-1, 3\]"):
        hr.Executor().run(fetch_list=L.array_read(array, t - 1))


def test_two_arrays_that_began_as_one_keep_their_own_entries_however_long_they_grow():
    def build(x):
        first = L.zeros([1], "int64")
        up, down = L.array_write(x, first), L.array_write(x, first)
        with repeated(12) as t:
            L.array_write(L.array_read(up, t) * 1.1, t + 1, up)
            L.array_write(L.array_read(down, t) * 0.9, t + 1, down)
        return L.array_read(up, first + 12), L.array_read(down, first + 11)

    check(build, lambda x: (x * 1.1**12, x * 0.9**11), X)
