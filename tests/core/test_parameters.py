import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import headrace as hr
from headrace import initializer
from headrace import layers as L

pytestmark = pytest.mark.usefixtures("interpreted")


def initialised(seed=0):
    hr.default_startup_program().random_seed = seed
    hr.Executor().run(hr.default_startup_program())
    return hr.Parameters()


def init_ops():
    return [(op.type, *op.output("Out")) for op in hr.default_startup_program().global_block().ops]


def test_a_parameter_made_in_a_nested_block_lives_in_block_0_and_has_an_init_op():
    program = hr.default_main_program()
    inner = program.create_block(program.create_block())
    w = inner.create_parameter("w", [2, 3], initializer=initializer.Normal())
    assert (w.block, inner.vars, inner.var("w")) == (program.global_block(), {}, w)
    assert init_ops() == [("gaussian_random", "w")]


def test_the_callers_attributes_are_left_as_they_were():
    attr, attrs = hr.ParamAttr(learning_rate=2), {"shape": (1,), "dtype": "float32", "value": 1}
    before = copy.deepcopy((attr, attrs))
    L.fc([L.data("x", [2]), L.data("y", [3])], 4, param_attr=attr, bias_attr=attr)
    block = hr.default_main_program().global_block()
    block.append_op("fill_constant", {}, {"Out": block.create_var()}, attrs)
    assert (attr, attrs) == before
    assert list(hr.Parameters()) == ["fc_0.w_0", "fc_0.w_1", "fc_0.b_0"]


def test_a_name_used_again_shares_the_parameter_and_its_first_init_op():
    first = L.create_parameter([2], "float32", "w", default_initializer=initializer.Constant(3))
    assert L.create_parameter([2], "float32", "w") is first
    assert init_ops() == [("fill_constant", "w")]


def test_two_programs_with_one_startup_share_a_parameter_by_name():
    L.create_parameter([2], "float32", "w")
    with hr.program_guard(hr.Program()):
        L.create_parameter([2], "float32", "w")
        with pytest.raises(hr.ProgramError, match="exists with shape"):
            L.create_parameter([3], "float32", "w")
    assert len(init_ops()) == 1


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "problem"),
    [
        ("w", [3], "float32", r"exists with shape \(2,\).*\(3,\)"),
        ("w", [2], "float64", "exists with dtype float32.*float64"),
        ("x", [2], "float32", r"name is taken by Variable\(x"),
        ("v", [], "float32", "must be known and not empty"),
        ("v", [-1, 2], "float32", "must be known and not empty"),
        ("v", [2], "int8", "dtype 'int8' is not one of"),
    ],
)
def test_a_refused_parameter_leaves_no_trace(name, shape, dtype, problem):
    L.data("x", [2]), L.create_parameter([2], "float32", "w")
    programs = hr.default_main_program(), hr.default_startup_program()
    before = list(map(str, programs))
    with pytest.raises(hr.ProgramError, match=problem):
        L.create_parameter(shape, dtype, name)
    assert list(map(str, programs)) == before


def test_a_frozen_parameter_stays_and_another_moves_at_its_own_rate():
    attrs = (
        hr.ParamAttr("a"),
        hr.ParamAttr("b", learning_rate=3),
        hr.ParamAttr("c", trainable=False),
    )
    total = L.sums([L.create_parameter([1], "float32", attr=x, is_bias=True) for x in attrs])
    hr.optimizer.SGD(0.5).minimize(total)
    parameters = initialised()
    hr.Executor().run()
    assert {name: value.item() for name, value in parameters.items()} == {
        "a": -0.5,
        "b": -1.5,
        "c": 0,
    }


def test_the_dict_is_in_the_order_of_creation_and_holds_no_optimizer_state():
    x = L.fc(L.data("x", [2]), 3, param_attr="z", bias_attr="m")
    hr.optimizer.Adam().minimize(L.mean(L.fc(x, 1, param_attr="a", bias_attr=False)))
    for program in (hr.default_main_program(), hr.default_main_program().clone()):
        parameters = hr.Parameters(program)
        assert list(parameters.keys()) == ["z", "m", "a"]
        assert list(map(parameters.get_shape, parameters)) == [(2, 3), (3,), (3, 1)]


def test_values_are_copied_on_the_way_in_and_out():
    L.create_parameter([2], "float32", "w")
    parameters, value = initialised(), np.array([1, 2], "float32")
    parameters.set("w", value)
    value[0], read = 9, parameters.get("w")
    parameters["w"] = [3, 4]
    assert (read.tolist(), parameters["w"].tolist()) == ([1, 2], [3, 4])
    with pytest.raises(ValueError, match="read-only"):
        read[0] = 5


def test_a_wrong_name_or_value_is_refused():
    L.create_parameter([2], "float32", "w", is_bias=True)
    with pytest.raises(hr.ProgramError, match="run the startup program"):
        hr.Parameters()["w"]
    parameters = initialised()
    for access in (parameters.get, parameters.get_shape, lambda name: parameters.set(name, 0)):
        with pytest.raises(KeyError, match="no parameter 'v'; there are w"):
            access("v")
    for value, problem in [([[1, 2]], r"shape is \[2\].*\[1, 2\]"), (["a", "b"], "takes float32")]:
        with pytest.raises(hr.ProgramError, match=problem):
            parameters["w"] = value
    assert_array_equal(parameters["w"], [0, 0])


@pytest.mark.parametrize(
    ("chosen", "mean", "deviation", "limit"),
    [
        (initializer.Constant(2.5), 2.5, 0, 2.5),
        (initializer.Uniform(1, 4), 2.5, 3 / 12**0.5, 4),
        (initializer.Normal(1, 2), 1, 2, np.inf),
        (initializer.TruncatedNormal(1, 2), 1, 2 * 0.8796, 5),
        (None, 0, (2 / 120) ** 0.5, (6 / 120) ** 0.5),
        (initializer.Xavier(uniform=False), 0, (2 / 120) ** 0.5, np.inf),
        (initializer.MSRA(), 0, (2 / 20) ** 0.5, (6 / 20) ** 0.5),
        (initializer.NumpyArrayInitializer(np.ones((20, 100))), 1, 0, 1),
    ],
    ids=lambda x: type(x).__name__,
)
def test_an_initializer_has_its_distribution(chosen, mean, deviation, limit):
    L.create_parameter([20, 100], "float32", "w", default_initializer=chosen)
    w = initialised()["w"]
    assert_allclose([w.mean(), w.std()], [mean, deviation], atol=0.07 * deviation)
    assert abs(w).max() <= limit


def test_bilinear_gives_every_window_the_upsampling_kernel():
    L.create_parameter([2, 1, 4, 4], "float32", "w", default_initializer=initializer.Bilinear())
    ramp = [0.25, 0.75, 0.75, 0.25]
    assert_array_equal(initialised()["w"], np.tile(np.outer(ramp, ramp), (2, 1, 1, 1)))


def test_initial_values_depend_on_the_seed_and_differ_between_parameters():
    L.create_parameter([4], "float32", "a"), L.create_parameter([4], "float32", "b")
    first, again, other = (dict(initialised(seed)) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert len({*first["a"], *first["b"], *other["a"], *other["b"]}) == 16


def test_any_layer_that_shares_a_parameter_may_give_its_settings_but_none_may_contradict():
    def shared(**settings):
        return L.create_parameter([2], "float32", attr=hr.ParamAttr("w", **settings))

    w, decay = shared(), hr.regularizer.L2Decay
    shared(trainable=False, learning_rate=2, regularizer=decay(0.1))
    shared(), shared(learning_rate=2.0, regularizer=decay(0.1))
    assert (w.trainable, w.learning_rate, w.regularizer) == (False, 2, decay(0.1))
    for settings in ({"learning_rate": 3}, {"regularizer": decay(0.2)}):
        with pytest.raises(hr.ProgramError, match=r"parameter\(w\): .* cannot also have"):
            shared(**settings)


@pytest.mark.parametrize("mistake", [initializer.Constant, initializer.Xavier, 0.5, np.ones(2)])
def test_an_initializer_that_would_give_no_value_is_refused_at_once(mistake):
    with pytest.raises(TypeError, match=r"gives 'w' no value; .* initializer.Constant\(0.5\)"):
        L.create_parameter([2], "float32", attr=hr.ParamAttr("w", mistake))
    assert not hr.default_startup_program().global_block().vars
