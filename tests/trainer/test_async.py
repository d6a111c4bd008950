"""Jobs in async mode."""

import random
import re
import signal
import time
from contextlib import suppress

import numpy as np
import pytest

from headrace import Admin, JobError

from support.chaos import ROLES, kill
from support.jobs import Job, run, until

ASYNC = ["--mode", "async"]
long = pytest.mark.long

EVERYTHING = """
    import sys
    import headrace as hr
    from support.jobs import report
    from support.training_cases import bag, inputs, samples

    loss = hr.layers.mean(bag(*inputs()))
    rate = hr.layers.piecewise_decay([5, 10], [0.1, 0.05, 0.01])
    adam = hr.optimizer.Adam(rate, grad_clip=hr.clip.GradientClipByGlobalNorm(0.2))
    with hr.Trainer(loss, adam) as trainer:
        trainer.parameters["table"] = trainer.parameters["table"] * 2
        history = trainer.fit(samples(50), 2, 8, validation=samples(21, 1), pause_every=3)
        scores = trainer.evaluate(samples(21, 1))
        report((dict(trainer.parameters), history, scores, trainer.global_step))
"""


@long
def test_with_no_staleness_it_equals_local_with_a_schedule_and_a_global_norm(tmp_path):
    [(weights, history, scores, step)] = run(tmp_path, EVERYTHING).results()
    job = run(tmp_path, EVERYTHING, trainers=2, pservers=2, options=[*ASYNC, "--max-staleness=0"])
    for found, entries, measured, reached in job.results():
        for name, value in weights.items():
            np.testing.assert_allclose(found[name], value, atol=1e-5)
        assert entries == [pytest.approx(entry, rel=1e-4) for entry in history]
        assert (measured, reached) == (pytest.approx(scores, rel=1e-4), step)
    assert "at most 0 (--max-staleness 0)" in job.stderr


BY_HAND = """
    import os, sys
    import headrace as hr
    from support import counting
    from support.jobs import pause, report

    rate = hr.layers.piecewise_decay([10], [1.0, 100.0]) if "decay" in sys.argv else 1.0
    with counting.trainer(30, rate) as trainer:
        for sample in range(20) if trainer.rank == 0 else range(20, 30):
            if (trainer.rank, sample) == (1, 25):
                try:
                    trainer.step(counting.feed(1000))
                except hr.ProgramError:
                    pause("idle")
            trainer.step(counting.feed(sample))
    report(counting.counts(trainer))
"""


def test_an_idle_trainer_holds_up_nobody_and_schedules_follow_the_global_step(tmp_path):
    options = [*ASYNC, "--max-staleness=1"]
    with Job(tmp_path, BY_HAND, "decay", trainers=2, pservers=2, options=options) as job:
        job.reach("idle")
        until(lambda: job.step() == 25)
        status = job.admin("status")
        assert (status["learning_rate"], status["staleness"]["limit"]) == (100, 1)
        job.resume("idle")
        counts, _ = job.wait().results()
    assert sorted(counts) == [1] * 10 + [100] * 20


@long
@pytest.mark.parametrize("victim", ["trainer", "pserver"])
def test_a_step_loop_that_starts_again_repeats_nothing(tmp_path, victim):
    with Job(tmp_path, BY_HAND, trainers=2, pservers=2, options=ASYNC) as job:
        job.reach("idle")
        until(lambda: job.step() == 25)
        job.admin("checkpoint")
        job.process(victim, 1).kill()
        until(lambda: "restart 1" in job.stderr)
        job.resume("idle")
        assert job.wait().results() == [[1] * 30] * 2
    assert ("while the others go on" in job.stderr) == (victim == "trainer")


@long
def test_a_step_loop_that_starts_again_sees_the_global_steps_that_it_saw(tmp_path):
    script = """
        from support import counting
        from support.jobs import report

        with counting.trainer(200) as trainer:
            seen = []
            while trainer.global_step < 150:
                trainer.step(counting.feed(trainer.global_step))
                seen.append(trainer.global_step)
            trainer.evaluate(counting.samples(2))
        report((seen, counting.counts(trainer)))
    """
    options = {"trainers": 2, "job_dir": tmp_path / "job", "options": ASYNC}
    first, again = (run(tmp_path, script, **options).results() for _ in range(2))
    assert again == first


FITS = """
    import os, sys, time
    from headrace.trainer.calls import Calls
    from support import counting
    from support.jobs import pause, report

    count, seconds, mine = int(sys.argv[1]), float(sys.argv[2]), []
    run_step = Calls.run_step

    def slowly(calls, *args):
        mine.append(None)
        if sys.argv[3:] == ["stuck"] and os.environ["HEADRACE_RANK"] == "1":
            pause("stuck")
        time.sleep(seconds * (1 + 3 * int(os.environ.get("HEADRACE_RANK", 0))))
        run_step(calls, *args)

    Calls.run_step = slowly
    if "HEADRACE_RETURNING" in os.environ and sys.argv[3:] == ["stuck"]:
        pause("returning")
    with counting.trainer(count) as trainer:
        trainer.fit(counting.samples(count), 2, 2, validation=counting.samples(9), pause_every=50)
        trainer.parameters["counts"] = trainer.parameters["counts"] * 10
        trainer.fit(counting.samples(count), 1, 3)
        report((counting.counts(trainer), len(mine)))
"""


def until_trainer_1_holds_up(job):
    """Before that, the job may stall on servers that are compiling."""
    job.reach("stuck")
    until(lambda: job.stalled_on() == ["trainer 1"])


def test_a_dead_trainers_batch_is_dealt_again_and_the_others_go_on(tmp_path):
    options = [*ASYNC, "--max-staleness=4"]
    with Job(tmp_path, FITS, 100, 0.005, "stuck", trainers=2, pservers=2, options=options) as job:
        until_trainer_1_holds_up(job)
        job.process("trainer", 1).kill()
        job.reach("returning")
        until(lambda: job.step() == 50)  # The whole epoch, with its replacement yet to join.
        job.resume("stuck")
        job.resume("returning")
        assert [counts for counts, _ in job.wait().results()] == [[21] * 100] * 2
    assert re.findall("restart .*", job.stderr) == ["restart 1 of 10, while the others go on"]


@long
def test_a_frozen_trainer_is_replaced_alone(tmp_path):
    options = [*ASYNC, "--lease-seconds=6"]
    with Job(tmp_path, BY_HAND, trainers=2, pservers=2, options=options) as job:
        job.reach("idle")
        job.process("trainer", 1).suspend()
        until(lambda: "restart 1" in job.stderr)
        job.resume("idle")
        assert job.wait().results() == [[1] * 30] * 2
    assert "trainer 1 is frozen; restart 1 of 10, while the others go on" in job.stderr


@long
def test_the_faster_trainer_takes_more_batches(tmp_path):
    job = run(tmp_path, FITS, 200, 0.02, trainers=2, pservers=2, options=ASYNC)
    (counts, fast), (_, slow) = job.results()
    assert (counts, fast + slow) == ([21] * 200, 267)
    assert fast > slow


@long
def test_a_job_that_stops_with_a_batch_missing_resumes_in_sync_mode_on_other_servers(tmp_path):
    with Job(tmp_path, FITS, 100, 0.005, "stuck", trainers=2, pservers=2, options=ASYNC) as job:
        until_trainer_1_holds_up(job)
        job.launcher.send_signal(signal.SIGTERM)
        assert "is saved" in job.wait().stderr
    again = run(tmp_path, FITS, 100, 0, trainers=3, pservers=3, job_dir=job.job_dir)
    assert [counts for counts, _ in again.results()] == [[21] * 100] * 3


@long
@pytest.mark.timeout(900)
def test_under_chaos_each_batch_is_applied_once_on_each_shard(tmp_path):
    rng, count, kills = random.Random(0), 1200, 0
    options = [*ASYNC, "--checkpoint-seconds=0.2", "--max-restarts=1000"]
    with Job(tmp_path, FITS, count, 0.01, trainers=3, pservers=2, options=options) as job:
        while kills < 8 and is_training(job):
            time.sleep(rng.random())
            kills += len(kill(job, [rng.choice([*ROLES, ("trainer", 2)])]))
        assert [counts for counts, _ in job.wait().results()] == [[21] * count] * 3
    assert kills > 0


def is_training(job):
    """Waits until the job has taken a step, or has ended."""
    steps = []
    while job.code is None and not (steps and steps[-1] > min(steps)):
        with suppress(JobError):
            steps.append(Admin(job.job_dir).status()["step"])
        time.sleep(0.05)
    return job.code is None


CAUGHT = """
    import headrace as hr
    from support import counting
    from support.jobs import pause, report

    with counting.trainer(4) as trainer:
        try:
            trainer.evaluate(counting.samples(5))
        except hr.ProgramError as error:
            problem = str(error)
        trainer.evaluate(counting.samples(4))
        if trainer.rank == 1:
            pause("evaluated")
        trainer.fit(counting.samples(4), batch_size=1)
    report((counting.counts(trainer), "is outside the range" in problem))
"""


@long
def test_a_replacement_does_not_repeat_a_call_that_raised_and_that_the_others_are_past(tmp_path):
    with Job(tmp_path, CAUGHT, trainers=2, options=ASYNC) as job:
        job.reach("evaluated")
        job.process("trainer", 1).kill()
        until(lambda: "while the others go on" in job.stderr)
        job.resume("evaluated")
        assert job.wait().results() == [([1] * 4, True)] * 2


FLOOD = """
    import numpy as np
    import headrace as hr
    from support.jobs import pause

    x = hr.layers.data("x", [256])
    with hr.Trainer(hr.layers.mean(hr.layers.fc(x, 256)), hr.optimizer.SGD(0.0)) as trainer:
        for step in range(2500):
            if step in (100, 2499):
                pause(f"step-{step}")
            trainer.step({"x": np.ones((1, 256), "float32")})
"""


@long
def test_a_server_that_lags_slows_the_senders_and_no_memory_grows(tmp_path):
    with Job(tmp_path, FLOOD, trainers=2, pservers=2, options=ASYNC) as job:
        until(lambda: job.step() == 200)
        everyone = [job.process(role, k) for role in ("trainer", "pserver") for k in range(2)]
        before = [process.memory_info().rss for process in everyone]
        everyone[-1].suspend()
        job.resume("step-100")
        time.sleep(3)
        assert job.step() == 200
        everyone[-1].resume()
        until(lambda: job.step() == 4998)
        grown = [p.memory_info().rss - rss for p, rss in zip(everyone, before, strict=True)]
    assert max(grown) < 50 << 20  # The pushes come to 1.2 GB.


@long
def test_a_gradient_that_is_not_finite_is_skipped_on_every_shard(tmp_path):
    script = """
        import numpy as np
        import headrace as hr
        from support.jobs import report

        x = hr.layers.data("x", [256])
        with hr.Trainer(hr.layers.mean(hr.layers.fc(x, 256)), hr.optimizer.SGD(0.1)) as trainer:
            trainer.step({"x": np.full((1, 256), np.nan if trainer.rank else 1, "float32")})
        report(all(np.isfinite(value).all() for value in trainer.parameters.values()))
    """
    job = run(tmp_path, script, trainers=2, pservers=2, options=ASYNC)
    assert job.results() == [True, True]
    assert all("trainer 1's gradient" in job.log("pserver", k) for k in range(2))
