import pytest
from numpy.testing import assert_allclose

import headrace as hr
from headrace import layers as L
from headrace.core.clip import (
    GradientClipByGlobalNorm,
    GradientClipByNorm,
    GradientClipByValue,
    set_gradient_clip,
)
from headrace.core.optimizer import SGD, PerParameter
from headrace.core.regularizer import L1Decay, L2Decay

from support.toys import lookup, stepper, weight

pytestmark = pytest.mark.usefixtures("interpreted")


def gradients_3_4_12(scale=1, **clips):
    a, b, c = (weight(name, gradient_clip=clips.get(name)) for name in "abc")
    return (a * 3 + b * 4 + c * 12) * scale


def applied(loss, chosen):
    """The gradients as they reach the update. A Trainer's copy of the program keeps the rules."""
    with hr.Trainer(loss, chosen) as trainer:
        trainer.step({})
        return [-value.item() for value in trainer.parameters.values()]


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        (GradientClipByValue(10, 3.5), [3.5, 4, 10]),
        (GradientClipByNorm(3.5), [3, 3.5, 3.5]),
        (GradientClipByGlobalNorm(6.5), [1.5, 2, 6]),
        (GradientClipByGlobalNorm(14), [3, 4, 12]),
        (GradientClipByGlobalNorm(1, need_clip=lambda p: p.name != "c"), [0.6, 0.8, 12]),
    ],
)
@pytest.mark.parametrize("through", ["grad_clip", "ParamAttr", "set_gradient_clip", "PerParameter"])
def test_a_clip_means_the_same_wherever_it_is_given(clip, expected, through):
    loss = gradients_3_4_12(**dict.fromkeys("abc" if through == "ParamAttr" else "", clip))
    if through == "set_gradient_clip":
        set_gradient_clip(clip)
    chosen = SGD(1, grad_clip=clip if through == "grad_clip" else None)
    if through == "PerParameter":
        chosen = PerParameter({"a": SGD(1)}, chosen, grad_clip=clip)
    assert_allclose(applied(loss, chosen), expected, 1e-6)


def test_each_parameter_and_each_group_has_its_own_clip():
    loss = gradients_3_4_12(c=GradientClipByGlobalNorm(2, "other"))
    set_gradient_clip(GradientClipByGlobalNorm(1), ["a", "b"])
    assert_allclose(applied(loss, SGD(1)), [0.6, 0.8, 2], 1e-6)


def test_a_gradient_whose_square_float32_cannot_hold_is_clipped_like_any_other():
    chosen = SGD(1, grad_clip=GradientClipByGlobalNorm(13))
    assert_allclose(applied(gradients_3_4_12(scale=1e30), chosen), [3, 4, 12], 1e-6)


def test_the_optimizers_clip_replaces_a_parameters_and_says_so():
    loss = gradients_3_4_12(a=GradientClipByValue(1))
    with pytest.warns(UserWarning, match="replaces the clip that is set on 'a'"):
        assert applied(loss, SGD(1, grad_clip=GradientClipByValue(5))) == [3, 4, 5]


def test_a_regularizer_comes_after_the_clip_and_a_parameters_own_wins():
    loss = (weight("a", 2) + weight("b", 2, regularizer=L1Decay(0.25))) * 10
    chosen = SGD(1, regularization=L2Decay(3), grad_clip=GradientClipByValue(1))
    assert applied(loss, chosen) == [1 + 6 - 2, 1 + 0.25 - 2]


@pytest.mark.parametrize(
    ("options", "stays_sparse"),
    [
        ({"grad_clip": GradientClipByValue(1)}, True),
        ({"grad_clip": GradientClipByNorm(1)}, True),
        ({"grad_clip": GradientClipByGlobalNorm(1)}, True),
        ({"grad_clip": GradientClipByValue(2, 1)}, False),
        ({"regularization": L2Decay(0)}, True),
        ({"regularization": L2Decay(0.1)}, False),
        ({"regularization": L1Decay(0.1), "lazy_mode": True}, True),
    ],
)
def test_a_gradient_stays_sparse_unless_other_rows_must_move(options, stays_sparse):
    [update], _ = SGD(1, **options).minimize(L.mean(lookup()))
    assert (update.input_variables("Grad")[0].type is hr.VarType.SELECTED_ROWS) == stays_sparse
    assert (stepper()(ids=[0])["table"][1:] == 1).all() == stays_sparse


def two_limits_in_one_group():
    SGD(1).minimize(gradients_3_4_12(a=GradientClipByGlobalNorm(1), b=GradientClipByGlobalNorm(2)))


def too_late():
    SGD(1).minimize(gradients_3_4_12())
    set_gradient_clip(GradientClipByValue(1))


@pytest.mark.parametrize(
    ("mistake", "problem"),
    [
        (lambda: GradientClipByValue(-1), "min must be below its max"),
        (lambda: GradientClipByNorm(0), "clip_norm"),
        (lambda: L2Decay(-1), "regularization_coeff"),
        (lambda: SGD(1, grad_clip=5.0), "grad_clip must be GradientClipByValue"),
        (lambda: SGD(1, regularization=1e-4), "regularization must be L1Decay"),
        (lambda: set_gradient_clip(GradientClipByValue(1)), "build the model first"),
        (two_limits_in_one_group, "both 1.0 and 2.0"),
        (too_late, "after minimize"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(mistake, problem):
    with pytest.raises((hr.ProgramError, TypeError), match=problem):
        mistake()
