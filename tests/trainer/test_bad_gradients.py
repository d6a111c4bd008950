"""A gradient that is not finite changes nothing, anywhere."""

import numpy as np
import pytest

import headrace as hr
from headrace.deploy.inspection import inspect

from support import training_cases as cases
from support.jobs import run

SCRIPT = """
    import sys
    import numpy as np
    from support import training_cases as cases
    from support.jobs import report

    first_bad, next_good, steps = map(int, sys.argv[1:])
    trainer, feed = cases.start(cases.counting, cases.OPTIMIZERS["adam"])
    with trainer:
        for step in range(steps):
            batch = cases.samples(6, step)
            if first_bad <= step < next_good:
                batch[1] = ([2], np.array([1, np.inf, 1]), 0)
            trainer.step(feed(batch[trainer.rank :: trainer.world_size]))
        report((trainer.skipped_steps, dict(trainer.parameters)))
"""


def poisoned(samples):
    return [([1], np.full(3, np.nan), 0), *samples]


def test_a_step_is_skipped_counted_named_and_its_batch_is_saved(tmp_path, interpreted, capsys):
    (clean, _), (trainer, feed) = (
        cases.start(cases.counting, cases.OPTIMIZERS["adam"], job_dir=d) for d in (None, tmp_path)
    )
    bad = feed(poisoned(cases.samples(2)))
    for step in range(2):
        clean.step(feed(cases.samples(4, step)))
        trainer.step(feed(cases.samples(4, step)))
        assert np.isnan(trainer.step(bad))
    np.testing.assert_equal(dict(trainer.parameters), dict(clean.parameters))
    assert (trainer.skipped_steps, trainer.global_step) == (2, 4)
    assert "step 3 was skipped, since trainer 0's gradient of 'table'" in capsys.readouterr().err

    saved = hr.load_batch(tmp_path / "bad-batches" / "step-1-trainer-0.safetensors")
    assert {k: repr(v) for k, v in saved.items()} == {k: repr(v) for k, v in bad.items()}
    trainer.close()


def test_the_loss_of_an_epoch_leaves_skipped_steps_out(tmp_path, interpreted):
    trainer, _ = cases.start(cases.mean, job_dir=tmp_path)
    with trainer:
        [epoch] = trainer.fit(poisoned(cases.samples(7)), batch_size=4)
        assert np.isfinite(epoch["loss"])
        assert trainer.skipped_steps == 1


def test_a_run_of_them_stops_training_and_keeps_the_last_good_checkpoint(tmp_path, interpreted):
    trainer, feed = cases.start(cases.mean, job_dir=tmp_path)
    with trainer:
        trainer.step(feed(cases.samples(4)))
    trainer, feed = cases.start(cases.mean, job_dir=tmp_path, checkpoint_seconds=0)
    trainer.step(feed(cases.samples(4)))
    with trainer, pytest.raises(hr.JobError, match="10 steps in a row"):
        trainer.fit(poisoned([]) * 12, batch_size=1)
    assert [entry["step"] for entry in inspect(tmp_path)] == [1]


@pytest.mark.long
def test_every_shard_skips_what_one_trainer_spoils(tmp_path):
    [(_, alone)] = run(tmp_path, SCRIPT, 3, 5, 6).results()
    job = run(tmp_path, SCRIPT, 3, 5, 6, trainers=2, pservers=2)
    for skipped, weights in job.results():
        assert skipped == 2
        cases.assert_same_parameters(weights, alone)
    assert "step 4 was skipped, since trainer 1's gradient of 'table'" in job.stderr
    assert (job.job_dir / "bad-batches" / "step-3-trainer-1.safetensors").exists()


@pytest.mark.long
def test_a_run_of_them_ends_a_launched_job_and_keeps_the_last_good_checkpoint(tmp_path):
    job = run(tmp_path, SCRIPT, 16, 16, 3, trainers=1)
    job = run(tmp_path, SCRIPT, 3, 15, 16, trainers=1, pservers=2, job_dir=job.job_dir)
    assert [entry["step"] for entry in inspect(job.job_dir)] == [3]
    assert job.code == 1
    assert "10 steps in a row were skipped" in job.stderr
    assert "restart" not in job.stderr
