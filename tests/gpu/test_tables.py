"""A hash table stays in host memory, and a GPU gets the rows of each batch."""

import numpy as np
import pytest

import headrace as hr

from support.hashed import ADAM, LIMITS, POOL, assert_close, contents, samples, start, take_steps

CHOOSY = {"choosy": LIMITS["choosy"]}


@pytest.mark.long
@pytest.mark.parametrize("rule", [ADAM, hr.optimizer.GradientMerge(ADAM, 2)], ids=["Adam", "merge"])
def test_training_resuming_and_scoring_give_what_they_do_on_the_cpu(rule, place, tmp_path):
    found = []
    for device in (place, "cpu"):
        folder = tmp_path / str(len(found))
        for steps in (3, 6):
            trainer, feed, score = start(CHOOSY, rule, device=device, job_dir=folder)
            with trainer:
                take_steps(trainer, feed, range(steps))
                if steps == 6:
                    trainer.fit(samples(200), progress=False)
                    trainer.export(folder / "model", score)
        scores = hr.load(folder / "model", device).predict([x[:2] for x in samples(9, 99)])
        found.append(contents(trainer.parameters) | {"scores": scores})
    assert_close(*found)


def test_a_table_may_be_larger_than_the_gpu(place, machine):
    machine.largest_allocation = 1 << 20
    trainer, feed, _ = start({"free": {}}, device=place)
    trainer.parameters["free"][np.arange(200_000) << 8] = 0.5
    take_steps(trainer, feed, range(2), 4)
    assert len(trainer.parameters["free"]) > 200_000
    assert trainer.parameters["free"][POOL].any()
