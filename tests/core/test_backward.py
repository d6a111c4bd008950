import numpy as np
import pytest
from numpy.testing import assert_array_equal

import headrace as hr
from headrace import layers as L

pytestmark = pytest.mark.usefixtures("interpreted")


def scalar(name, value):
    constant = hr.initializer.Constant(value)
    return L.create_parameter([1], "float32", name, default_initializer=constant)


def run(fetches, **feed):
    executor = hr.Executor()
    executor.run(hr.default_startup_program())
    return executor.run(feed=feed, fetch_list=fetches)


def values(pairs):
    grads = run([grad for _, grad in pairs])
    return {p.name: grad.item() for (p, _), grad in zip(pairs, grads, strict=True)}


def lookup(name, **options):
    ids = L.data(name, [1], dtype="int64")
    ones = hr.ParamAttr("table", hr.initializer.Constant(1))
    return L.embedding(ids, [6, 2], is_sparse=True, param_attr=ones, **options)


def test_the_parameters_that_the_loss_depends_on_get_gradients_in_their_order():
    z, _, a = scalar("z", 2), scalar("unused", 0), scalar("a", 3)
    pairs = hr.append_backward(a * z * z)
    assert [grad.name for _, grad in pairs] == ["z@GRAD", "a@GRAD"]
    assert values(pairs) == {"z": 12, "a": 4}


def test_parameter_list_chooses_the_parameters():
    assert values(hr.append_backward(scalar("a", 2) * scalar("b", 3), ["b"])) == {"b": 2}


def test_no_gradient_passes_a_variable_of_no_grad_set():
    a, b, c = scalar("a", 2), scalar("b", 3), scalar("c", 1)
    blocked, same = a * b, a * b
    assert values(hr.append_backward(blocked * same * c, None, {blocked, "c"})) == {
        "a": 18,
        "b": 12,
    }


def test_no_gradient_passes_a_variable_with_stop_gradient():
    a = scalar("a", 3)
    constant = a * 1
    constant.stop_gradient = True
    assert values(hr.append_backward(a * constant)) == {"a": 3}


def test_an_intermediate_value_has_a_gradient_even_if_an_equal_one_exists():
    a = scalar("a", 3)
    first, second = a * 2, a * 2
    assert run(hr.gradients(first * 5 + second * 7, [first, second, a])) == [5, 7, 24]


def test_a_data_layer_gets_a_gradient_only_if_it_asks():
    x, y = L.data("x", [1], stop_gradient=False), L.data("y", [1])
    hr.append_backward(L.mean(x * y * scalar("a", 2)))
    assert run("x@GRAD", x=[[1]], y=[[3]]) == [6]
    assert not hr.default_main_program().global_block().has_var("y@GRAD")


def test_two_losses_can_each_have_an_optimizer():
    a, b = scalar("a", 2), scalar("b", 3)
    product = a * b
    hr.optimizer.SGD(1).minimize(product, parameter_list=[a])
    hr.optimizer.SGD(1).minimize(product * 2, parameter_list=[b])
    assert run([a, b]) == [-1, -1]


def test_a_parameter_that_the_model_overwrites_gets_the_gradient_of_its_new_value():
    a = scalar("a", 6)
    L.assign(a * 0.5, a)
    hr.optimizer.SGD(1).minimize(a * a)
    assert run(["a@GRAD", a]) == [6, -3]


@pytest.mark.parametrize("again", [lambda a, grad: grad * a, lambda a, grad: L.square(grad)])
def test_a_gradient_of_a_gradient_is_refused(again):
    a = scalar("a", 2)
    [grad] = hr.gradients(a * a, a)
    with pytest.raises(hr.ProgramError, match="a gradient of a gradient is not supported"):
        hr.append_backward(again(a, grad))


def test_a_table_in_two_lookups_gets_one_sparse_gradient_with_each_row_once():
    loss = L.reduce_sum(lookup("a", padding_idx=0)) + L.reduce_sum(lookup("b")) * 10
    [(_, grad)] = hr.append_backward(loss)
    assert grad.type is hr.VarType.SELECTED_ROWS
    [found] = run(grad, a=[3, 3, 0, 5], b=[3])
    assert (found.rows.tolist(), found.value.tolist()) == ([3, 5], [[12, 12], [1, 1]])


def test_a_sparse_table_that_is_also_multiplied_gets_a_dense_gradient_and_a_warning():
    rows = lookup("a")
    table = hr.default_main_program().global_block().var("table")
    with pytest.warns(UserWarning, match="'table' has is_sparse=True.*dense") as caught:
        [(_, grad)] = hr.append_backward(L.reduce_sum(rows) + L.reduce_sum(table * table))
    assert caught[0].filename == __file__
    assert_array_equal(run(grad, a=[3, 3, 5])[0][:, 0], [2, 2, 2, 4, 2, 3])


def test_a_sparse_lookup_whose_result_a_loop_drops_has_a_gradient_with_no_rows():
    x, rnn = L.data("x", [1], dtype="int64", lod_level=1), L.DynamicRNN()
    with rnn.block():
        ids, unused = rnn.step_input(x), rnn.memory(shape=[2])
        rnn.update_memory(unused, L.embedding(ids, [6, 2], is_sparse=True))
        rnn.output(L.cast(ids, "float32") * scalar("a", 1))
    (_, grad), _ = hr.append_backward(L.mean(rnn()))
    assert run(grad, x=hr.create_lod_tensor([[1, 2]], [[2]]))[0].rows.tolist() == []


def test_the_mean_of_an_empty_batch_is_zero_and_so_is_its_gradient():
    loss = L.mean(L.data("x", [1]) * scalar("a", 2))
    assert run([loss, hr.append_backward(loss)[0][1]], x=np.empty((0, 1))) == [0, 0]


def test_cross_entropy_stays_finite_where_the_softmax_has_rounded_to_zero():
    x, label = L.data("x", [2], stop_gradient=False), L.data("label", [1], dtype="int64")
    loss = L.cross_entropy(L.softmax(x), label)
    found, grad = run([loss, *hr.gradients(loss, x)], x=[[500, 0]], label=[1])
    assert (found.tolist(), grad.tolist()) == ([[500]], [[1, -1]])


def test_a_class_that_is_masked_out_adds_nothing_to_a_soft_labels_loss():
    x = L.data("x", [2], stop_gradient=False)
    loss = L.softmax_with_cross_entropy(x, L.data("label", [2]), soft_label=True)
    found, grad = run([loss, *hr.gradients(loss, x)], x=[[3, -np.inf]], label=[[1, 0]])
    assert (found.tolist(), grad.tolist()) == ([[0]], [[0, 0]])


def test_several_targets_add_up_under_weights_that_count_as_constants(interpreted):
    x = hr.layers.data("x", [2], stop_gradient=False)
    [grad] = hr.gradients([x * x, x * 3], x, [x, None])
    assert hr.Executor().run(feed={"x": [[1, 2]]}, fetch_list=[grad])[0].tolist() == [[5, 11]]


@pytest.mark.parametrize("by_name", [False, True])
def test_one_variable_serves_for_a_list_of_them(by_name):
    first, second = (L.create_parameter([2], "float32", name) for name in ("first", "second"))
    loss, one = L.mean(first * second), first.name if by_name else first
    assert [p.name for p, _ in hr.append_backward(loss, one)] == ["first"]
    assert [p.name for p, _ in hr.append_backward(loss, no_grad_set=one)] == ["second"]
