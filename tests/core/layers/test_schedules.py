import numpy as np
import pytest
from numpy.testing import assert_allclose

import headrace as hr
from headrace import layers as L

from support.toys import column, weight

pytestmark = pytest.mark.usefixtures("interpreted")
T = np.arange(12)
SCHEDULES = [
    (lambda: L.exponential_decay(2, 3, 0.5), 2 * 0.5 ** (T / 3)),
    (lambda: L.exponential_decay(2, 3, 0.5, staircase=True), 2 * 0.5 ** (T // 3)),
    (lambda: L.natural_exp_decay(2, 3, 0.5), 2 * np.exp(-0.5 * T / 3)),
    (lambda: L.inverse_time_decay(2, 3, 0.5, staircase=True), 2 / (1 + 0.5 * (T // 3))),
    (lambda: L.polynomial_decay(2, 5, 0.5, 0.5), 1.5 * (1 - np.minimum(T, 5) / 5) ** 0.5 + 0.5),
    (lambda: L.polynomial_decay(1, 5, 0, cycle=True), 1 - T / np.repeat([5, 10, 15], [6, 5, 1])),
    (lambda: L.piecewise_decay([2, 7], [1, 0, 1e-9]), np.repeat([1, 0, 1e-9], [2, 5, 5])),
    (lambda: L.piecewise_decay([], [3]), np.full(12, 3)),
    (lambda: L.noam_decay(16, 4, 3), 3 / 4 * np.minimum((T + 1) ** -0.5, (T + 1) / 8)),
    (lambda: L.cosine_decay(2, 3, 5), 1 + np.cos(T // 3 * np.pi / 5)),
    (lambda: L.linear_lr_warmup(7, 4, 1, 3), np.where(T < 4, 1 + T / 2, 7)),
    (lambda: L.linear_lr_warmup(L.inverse_time_decay(1, 1, 1), 0, 0, 1), 1 / (1 + T)),
    (lambda: L.autoincreased_step_counter(begin=5, step=2), 5 + 2 * T),
]


@pytest.mark.parametrize(("schedule", "expected"), SCHEDULES)
def test_a_schedule_follows_its_formula(schedule, expected):
    rate, executor = schedule(), hr.Executor()
    executor.run(hr.default_startup_program())
    assert_allclose([executor.run(fetch_list=rate)[0].item() for _ in T], expected, 1e-6)


def test_a_test_program_does_not_advance_the_schedule():
    rate, executor = L.piecewise_decay([1, 2], [1, 2, 3]), hr.Executor()
    test_program = hr.default_main_program().clone(for_test=True)
    executor.run(hr.default_startup_program())
    for expected in (1, 2, 3):
        assert executor.run(fetch_list=rate)[0] == expected
        executor.run(test_program, fetch_list=rate)


def test_evaluations_and_skipped_steps_do_not_advance_the_schedule():
    loss = L.mean(L.data("x", [1]) * weight("w"))
    with hr.Trainer(loss, hr.optimizer.SGD(L.exponential_decay(1, 1, 10))) as trainer:
        trainer.step({"x": column(1)})
        trainer.evaluate([([1],)])
        trainer.step({"x": column(np.nan)})
        trainer.step({"x": column(1)})
        assert trainer.parameters["w"] == -11


def test_a_schedule_of_another_program_is_refused():
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        loss = weight("w") * L.piecewise_decay([1], [5, 6])  # It has the same automatic names.
    with hr.unique_name.guard():
        rate = L.piecewise_decay([1], [1, 2])
    with pytest.raises(hr.ProgramError, match="another program"):
        hr.Trainer(loss, hr.optimizer.SGD(rate))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: L.exponential_decay(1, 0, 0.5), "decay_steps"),
        (lambda: L.exponential_decay(-1, 1, 0.5), "learning rate"),
        (lambda: L.piecewise_decay([1, 2], [1, 2]), "need 3 values"),
        (lambda: L.piecewise_decay([2, 1], [1, 2, 3]), "must rise"),
        (lambda: L.cosine_decay(1, 10, 0), "epochs"),
        (lambda: L.noam_decay(512, 0), "warmup_steps"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(make, problem):
    with pytest.raises(hr.ProgramError, match=problem):
        make()
