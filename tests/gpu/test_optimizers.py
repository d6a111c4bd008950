import pytest

import headrace as hr

from support.combinations import Combination, assert_equal_to_rounding


def trained(case, place):
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        feeder, loss = case.model()
        trainer = hr.Trainer(loss, case.optimizer(), device=place)
    with trainer:
        for batch in case.shares(0, 1):
            trainer.step(feeder.feed(batch))
        return dict(trainer.parameters)


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [
        Combination("adamw", "ftrl", "global norm", "l1", "warm-up", lazy=True, accumulate=2),
        Combination("adadelta", None, "norm", accumulate=3),
    ],
    ids=lambda case: case.method,
)
def test_routes_and_accumulation_give_the_cpus_weights(case, place):
    assert_equal_to_rounding(trained(case, place), trained(case, hr.CPUPlace()))
