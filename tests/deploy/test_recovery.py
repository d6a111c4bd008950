"""Jobs whose processes are killed, frozen, slow or told to stop."""

import os
import random
import signal
import sys
from collections import Counter
from contextlib import suppress

import pytest

from headrace import CheckpointError
from headrace.deploy.inspection import inspect

from support import chaos
from support import training_cases as cases
from support.jobs import Job, headrace, run, until

long = pytest.mark.long

# Ten steps with a schedule and Adam's state. It waits wherever an argument names a step.
SCRIPT = """
    import sys
    from support import training_cases as cases
    from support.jobs import pause, report

    trainer, feed = cases.start(cases.counting, cases.OPTIMIZERS["adam"])
    with trainer:
        for step in range(10):
            if str(step) in sys.argv and trainer.rank == trainer.world_size - 1:
                pause(f"step {step}")
            trainer.step(feed(cases.samples(6, step)[trainer.rank :: trainer.world_size]))
    report(dict(trainer.parameters))
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), SCRIPT).results()[0]


def saved_step(job):
    with suppress(CheckpointError):
        return inspect(job.job_dir)[-1]["step"]
    return None


@long
def test_kills_at_random_moments_leave_the_bits_of_the_undisturbed_job(tmp_path):
    source, hits = chaos.yesterday(tmp_path), Counter()
    expected = run(tmp_path, chaos.SCRIPT, source, trainers=2, pservers=2).results()
    phases = ["fit", "assign", "steps"]
    chaos.assert_same_bits(
        chaos.disturbed(tmp_path, source, random.Random(1), phases, hits), expected
    )
    assert hits["kills"] >= 2


def test_a_killed_server_costs_the_steps_since_the_checkpoint_and_a_killed_trainer_none(
    tmp_path, alone
):
    rarely = ["--checkpoint-seconds", 1000]
    with Job(tmp_path, SCRIPT, 4, 7, trainers=2, pservers=2, options=rarely) as job:
        job.reach("step 4")
        until(lambda: job.step() == 4)
        job.process("trainer", 0).kill()
        until(lambda: "restart 1" in job.stderr)
        job.resume("step 4")
        job.reach("step 7")
        until(lambda: job.step() == 7)
        job.process("pserver", 1).kill()
        until(lambda: "restart 2" in job.stderr)
        job.resume("step 7")
        cases.assert_same_parameters(job.wait().results()[0], alone)
    assert "trainer 0 was killed by SIGKILL" in job.stderr
    assert "resuming at step 4" in job.stderr
    assert (
        "pserver 1 was killed by SIGKILL; restart 2 of 10, which repeats about 3 steps"
        in job.stderr
    )


@long
def test_restarts_are_limited(tmp_path):
    script = "import os; os.kill(os.getpid(), 9)"
    job = run(tmp_path, script, trainers=1, options=["--max-restarts", 2])
    assert job.code == 128 + 9
    assert job.stderr.count("trainer 0 was killed") == 3
    assert "used its 2 restarts" in job.stderr


@long
def test_a_script_that_raises_is_not_retried_and_its_work_is_saved(tmp_path):
    script = SCRIPT.replace('pause(f"step {step}")', "1 / 0")
    job = run(tmp_path, script, 5, trainers=1, pservers=2)
    assert job.code == 1
    assert job.stderr.count("ZeroDivisionError") == 1
    assert "restart" not in job.stderr
    assert saved_step(job) == 5


@long
@pytest.mark.parametrize("role", ["trainer", "pserver"])
def test_a_frozen_process_is_found_by_its_lease(tmp_path, alone, role):
    with Job(tmp_path, SCRIPT, 4, trainers=2, options=["--lease-seconds", 4]) as job:
        job.reach("step 4")
        frozen = job.process(role, 0)
        frozen.suspend()
        until(lambda: "restart 1" in job.stderr)
        job.resume("step 4")
        cases.assert_same_parameters(job.wait().results()[0], alone)
    assert f"{role} 0 is frozen" in job.stderr
    assert not frozen.is_running()


@long
def test_a_trainer_that_holds_the_interpreter_is_slow_and_not_lost(tmp_path):
    script = SCRIPT.replace('pause(f"step {step}")', "import ctypes; ctypes.PyDLL(None).sleep(9)")
    job = run(tmp_path, script, 4, trainers=2, options=["--lease-seconds", 4])
    assert job.code == 0
    assert "restart" not in job.stderr


@long
def test_a_stall_names_the_trainer_with_its_stack_and_can_restart_the_job(tmp_path, alone):
    with Job(tmp_path, SCRIPT, 4, trainers=2, options=["--stall-timeout", 12]) as job:
        job.reach("step 4")
        before = len(job.stderr)
        until(lambda: "(--stall-timeout); restart" in job.stderr[before:])
        job.resume("step 4")
        cases.assert_same_parameters(job.wait().results()[0], alone)
    assert "waiting for trainer 1\ntrainer 1:\n" in job.stderr
    assert "in pause" in job.stderr
    assert "/grpc/" not in job.stderr


@long
def test_scripts_that_hang_after_training_are_named_with_one_stack_for_all(tmp_path):
    script = SCRIPT + "    import time; time.sleep(1000)"
    shown = f'trainer 0, trainer 1:\n  File "{{}}", line {len(script.splitlines())} in <module>\n'
    with Job(tmp_path, script, trainers=2, options=["--stall-timeout", 12]) as job:
        until(lambda: shown.format(job.folder / "script.py") in job.stderr or job.code)
        assert job.code is None, job.stderr


@long
@pytest.mark.parametrize(("number", "trainers"), [(signal.SIGINT, 3), (signal.SIGTERM, None)])
def test_a_stopped_job_is_saved_and_goes_on_in_another_shape(tmp_path, alone, number, trainers):
    with Job(tmp_path, SCRIPT, 5, trainers=2, pservers=2) as first:
        first.reach("step 5")
        until(lambda: first.step() == 5)
        first.launcher.send_signal(number)
        assert first.wait().code == 128 + number
    assert saved_step(first) == 5

    script = SCRIPT.replace('"adam"]', f'"adam"], job_dir={str(first.job_dir)!r}')
    second = run(tmp_path, script, trainers=trainers, pservers=3, job_dir=first.job_dir)
    cases.assert_same_parameters(second.results()[0], alone)
    assert "resuming at step 5" in second.stderr
    assert "nothing was trained" not in second.stderr

    third = run(tmp_path, script, trainers=None if trainers else 1, job_dir=first.job_dir)
    cases.assert_same_parameters(third.results()[0], alone)
    assert "nothing was trained: the job had already reached step 10" in third.stderr


@long
def test_a_fit_with_decay_and_dropout_goes_on_with_more_servers_than_it_fills(tmp_path):
    script = """
        import sys
        import headrace as hr
        from support import training_cases as cases
        from support.jobs import report

        def model(words, x, label):
            rate = hr.layers.exponential_decay(0.05, 2, 0.5)
            loss = cases.mean(words, hr.layers.dropout(x, 0.5), label)
            return loss, hr.optimizer.Adam(rate, epsilon=1e-4)

        def crash(pause):
            assert str(pause.history[-1]["step"]) not in sys.argv

        trainer, _ = cases.start(model, None)
        with trainer:
            trainer.fit(cases.samples(40), batch_size=4, pause_every=5, callbacks=[crash])
        report(dict(trainer.parameters))
    """
    first = run(tmp_path, script, 5, trainers=1, pservers=2)
    second = run(tmp_path, script, trainers=1, pservers=3, job_dir=first.job_dir)
    assert "resuming at step 5" in second.stderr
    cases.assert_same_parameters(second.results()[0], run(tmp_path, script).results()[0])


@long
def test_a_server_that_dies_with_its_part_half_written_leaves_the_checkpoint_before(
    tmp_path, alone
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def hook(event, args):\n"
        "    if event == 'os.rename' and '2.partial/shard-1' in str(args[1]):\n"
        "        if os.environ['HEADRACE_GENERATION'] == '0':\n"
        "            os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(hook)\n"
    )
    rarely, env = (
        ["--checkpoint-seconds", 1000],
        {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
    )
    with Job(tmp_path, SCRIPT, 4, trainers=1, pservers=2, options=rarely, env=env) as job:
        job.reach("step 4")
        until(lambda: job.step() == 4)
        job.admin("checkpoint")
        job.resume("step 4")
        cases.assert_same_parameters(job.wait().results()[0], alone)
    assert "restart 1" in job.stderr
    assert "resuming at step 4" in job.stderr
    assert [entry["step"] for entry in inspect(job.job_dir)] == [4, 10]


@long
def test_a_launch_falls_back_from_a_damaged_checkpoint_and_says_so(tmp_path, alone):
    job_dir = tmp_path / "job"
    for steps in (3, 6):
        script = SCRIPT.replace("range(10)", f"range({steps})")
        run(tmp_path, script.replace('"adam"]', f'"adam"], job_dir={str(job_dir)!r}')).results()
    part = next(job_dir.glob("checkpoints/model-0/000002/*.safetensors"))
    part.write_bytes(part.read_bytes()[:-9])
    inspected = headrace("inspect", job_dir)
    assert inspected.returncode == 1
    assert f"{part.parent} is damaged: {part.name}" in inspected.stdout

    job = run(tmp_path, SCRIPT, trainers=1, pservers=2, job_dir=job_dir)
    cases.assert_same_parameters(job.results()[0], alone)
    assert "is damaged" in job.stderr
    assert "falling back to step 3" in job.stderr


@long
def test_credentials_are_the_owners_alone_and_appear_in_no_command_or_log(tmp_path):
    with Job(tmp_path, SCRIPT, 4, trainers=1) as job:
        job.reach("step 4")
        token = (job.job_dir / "token").read_text()
        shown = [" ".join([*p.cmdline(), *p.environ().values()]) for p in job.processes()]
        job.resume("step 4")
        job.wait().results()
    assert (job.job_dir / "token").stat().st_mode & 0o077 == 0
    files = [path for path in job.folder.rglob("*") if path.is_file() and path.name != "token"]
    assert token not in "".join([*shown, *(path.read_text("latin-1") for path in files)])
