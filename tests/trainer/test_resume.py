"""A script that runs again in its job's folder repeats nothing, and sees what it saw before."""

import signal
from functools import cache

import numpy as np
import pytest

import headrace as hr
from headrace import optimizer
from headrace.core.checkpoint.reading import Checkpoint
from headrace.deploy.inspection import inspect
from headrace.trainer import seen

from support import training_cases as cases
from support.jobs import Job, run

pytestmark = pytest.mark.usefixtures("interpreted")
DATA = cases.samples(12)


class Crash(Exception):
    pass


def start(model=cases.counting, rule=cases.OPTIMIZERS["adam"], **options):
    return cases.start(model, rule, **options)


def script(crash_at=None, **options):
    """Everything that it sees. It crashes just before step `crash_at`."""
    trainer, feed = start(**options)
    take_step = trainer._group.step

    def crashing(feed, step, share):
        if step == crash_at:
            raise Crash
        take_step(feed, step, share)

    trainer._group.step = crashing
    with trainer:
        found = [trainer.fit(DATA, epochs=2, batch_size=5), trainer.evaluate(DATA)]
        best = trainer.parameters["table"]
        trainer.parameters["fc_0.b_0"] = trainer.parameters["fc_0.b_0"] + 1
        for step in range(4):
            try:
                batch = cases.samples(3, step, ids=[99] if step == 1 else range(cases.ROWS))
                found.append(trainer.step(feed(batch)))
            except hr.ProgramError as error:
                found.append(str(error).splitlines()[0])
            found.append(trainer.global_step)
        found.append(trainer.fit(DATA, batch_size=6))
        trainer.parameters["table"] = best
    return found, {name: value.tolist() for name, value in trainer.parameters.items()}


@cache
def undisturbed():
    return script()


@pytest.mark.parametrize("crash_at", [1, 3, 6, 8, 10, None])
def test_a_resumed_script_sees_and_ends_with_the_same_bits(tmp_path, crash_at):
    if crash_at:
        with pytest.raises(Crash):
            script(crash_at, job_dir=tmp_path)
    else:
        script(job_dir=tmp_path)
    assert script(job_dir=tmp_path) == undisturbed()


def test_it_says_that_it_resumes_and_that_a_finished_job_trained_nothing(tmp_path, capsys):
    script(job_dir=tmp_path)
    assert "resuming" not in capsys.readouterr().err
    script(job_dir=tmp_path)
    said = capsys.readouterr().err
    assert "resuming at step 11" in said
    assert "nothing was trained" in said
    assert "WARNING" not in said


def fitted(job_dir, data=DATA, epochs=2, batch_size=4, **options):
    trainer, _ = start(job_dir=job_dir, **options)
    with trainer:
        history = trainer.fit(data, epochs, batch_size)
        return history, trainer.evaluate(data)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "the seed was 0 and is now 1"),
        ({"batch_size": 3}, "batch_size was 4 and is now 3"),
        ({"epochs": 1}, "epochs was 2 and is now 1"),
        ({"data": DATA[:-1]}, "the number of samples was 12 and is now 11"),
        ({"data": DATA[::-1]}, "the data set's checksum was"),
        ({"model": cases.sliced}, "'table' was float32.12, 4. and is now absent"),
        ({"model": cases.total}, "the same parameters, but other ops"),
        ({"rule": optimizer.Adam(0.01, epsilon=1e-4)}, "the optimizer or its learning rate"),
    ],
)
def test_a_changed_job_is_refused_by_name_and_loses_nothing(tmp_path, change, named):
    before = fitted(tmp_path)
    with pytest.raises(hr.CheckpointError, match=named):
        fitted(tmp_path, **change)
    assert fitted(tmp_path) == before


@pytest.mark.parametrize(
    ("batch", "named"),
    [(DATA[:2], "batch size of step 0 was 3 and is now 2"), (DATA[3:6], "data of step 0")],
)
def test_a_loop_of_steps_with_other_batches_is_refused(tmp_path, batch, named):
    trainer, feed = start(job_dir=tmp_path)
    with trainer:
        trainer.step(feed(DATA[:3]))
    trainer, feed = start(job_dir=tmp_path)
    with trainer, pytest.raises(hr.CheckpointError, match=named):
        trainer.step(feed(batch))


def test_the_last_fit_can_be_given_more_epochs(tmp_path):
    fitted(tmp_path)
    assert fitted(tmp_path, epochs=3) == fitted(None, epochs=3) == fitted(tmp_path, epochs=3)


def test_what_follows_the_training_can_be_changed(tmp_path):
    fitted(tmp_path)
    scores = []
    for job_dir in (tmp_path, None):
        trainer, _ = start(job_dir=job_dir)
        with trainer:
            trainer.fit(DATA, 2, 4)
            scores.append(trainer.evaluate(DATA[:5]))
    assert scores[0] == scores[1]


def test_the_latest_best_weights_are_kept_however_much_was_read_before(tmp_path, monkeypatch):
    monkeypatch.setattr(seen, "MOST_BYTES", 2 * 4096)

    def best_weights(crash):
        trainer, feed = start(job_dir=tmp_path if crash is not None else None)
        with trainer:
            for step in range(7):
                trainer.step(feed(DATA))
                trainer.parameters["fc_0.b_0"]
                if step < 3:
                    trainer.evaluate(DATA[:2])
                    best = trainer.parameters["table"]
            assert not crash
            trainer.parameters["table"] = best
        return trainer.parameters["table"]

    with pytest.raises(AssertionError):
        best_weights(crash=True)
    assert len(list(tmp_path.rglob("seen/*/*"))) == 2
    np.testing.assert_array_equal(best_weights(crash=False), best_weights(crash=None))


@pytest.mark.parametrize("averages", [False, True])
def test_weights_are_never_assigned_from_reads_that_were_not_kept(tmp_path, monkeypatch, averages):
    monkeypatch.setattr(seen, "MOST_BYTES", 4096)

    def train(job_dir, steps):
        trainer, feed = start(job_dir=job_dir)
        with trainer:
            tables = []
            for _ in range(steps):
                trainer.step(feed(DATA))
                tables.append(trainer.parameters["table"])
                if not averages:
                    trainer.parameters["table"] = tables[-1].clip(-0.1, 0.1)
            if averages and steps == 6:
                trainer.parameters["table"] = np.mean(tables, 0)
        return trainer.parameters["table"]

    train(tmp_path, 4)
    if averages:
        with pytest.raises(hr.CheckpointError, match="what it read of that at step 2 was not kept"):
            train(tmp_path, 6)
    else:
        np.testing.assert_array_equal(train(tmp_path, 6), train(None, 6))


def test_a_script_that_catches_ctrl_c_goes_on_from_the_step_that_it_fell_in(tmp_path):
    trainer, feed = start(job_dir=tmp_path)
    take_step = trainer._group.step

    def interrupted(feed, step, share):
        if step == 1:
            signal.raise_signal(signal.SIGINT)
        take_step(feed, step, share)

    trainer._group.step = interrupted
    with trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(DATA, batch_size=4)
        assert trainer.global_step == inspect(tmp_path)[-1]["step"] == 2
        trainer.step(feed(DATA))
    assert trainer.global_step == inspect(tmp_path)[-1]["step"] == 3


def test_a_fit_that_was_cut_short_raises_the_same_error_again(tmp_path):
    errors, bad = [], [*DATA, *cases.samples(4, ids=[99])]
    for _ in range(2):
        trainer, feed = start(job_dir=tmp_path)
        with trainer:
            with pytest.raises(hr.ProgramError, match="id 99 is outside") as caught:
                trainer.fit(bad, batch_size=4, shuffle=False)
            errors.append((str(caught.value), trainer.global_step))
            trainer.step(feed(DATA))
    assert errors[0] == errors[1]
    assert errors[0][1] == 3


def test_a_checkpoint_that_is_replaced_while_it_is_read_is_not_damaged(tmp_path, monkeypatch):
    """A trainer that joins an async job reads it while the others train on."""
    before, journal = fitted(tmp_path), Checkpoint.journal

    def replaced_meanwhile(checkpoint):
        monkeypatch.setattr(Checkpoint, "journal", journal)
        checkpoint.path.rename(checkpoint.path.with_name("000009"))
        return journal(checkpoint)

    monkeypatch.setattr(Checkpoint, "journal", replaced_meanwhile)
    assert fitted(tmp_path) == before


def test_a_folder_takes_one_live_trainer(tmp_path):
    trainer, _ = start(job_dir=tmp_path)
    with trainer, pytest.raises(hr.JobError, match="another job is running"):
        start(job_dir=tmp_path)
    start(job_dir=tmp_path)[0].close()


def test_a_folder_that_cannot_be_made_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hr.JobError, match=r"cannot write to the job folder .*Not a directory"):
        start(job_dir=tmp_path / "file" / "job")


ENDLESS = """
    import sys
    from support import training_cases as cases
    from support.jobs import pause, report

    trainer, feed = cases.start(cases.mean, job_dir=sys.argv[1])  # It is never closed.
    for step in range(6):
        if step == 3 and sys.argv[2:]:
            pause("halfway")
        trainer.step(feed(cases.samples(4, step)))
    report(dict(trainer.parameters))
"""


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_then_ends_the_script_as_it_would_have(tmp_path, number):
    with Job(tmp_path, ENDLESS, tmp_path / "job", "wait") as job:
        job.reach("halfway")
        job.launcher.send_signal(number)
        assert job.wait().code == -number
    again = run(tmp_path, ENDLESS, tmp_path / "job")
    assert "resuming at step 3" in again.stderr
    [found], [expected] = again.results(), run(tmp_path, ENDLESS, tmp_path / "other").results()
    np.testing.assert_equal(found, expected)
    assert len(list(tmp_path.glob("other/checkpoints/model-0/000001/manifest.json"))) == 1
