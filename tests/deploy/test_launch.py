"""What the launcher does for any script. These load no model, so they are quick."""

import json
import signal

import pytest

from support.jobs import Job, headrace, run, until

TALKS = r"""
    import os, sys
    from support.jobs import report

    rank = os.environ["HEADRACE_RANK"]
    sys.stdout.buffer.write(b"out %s \xff\r[bold]\n" % rank.encode() * 20_000 + b"no newline")
    sys.stderr.write(f"err {rank}")
    report((os.environ["HEADRACE_ROLE"], rank, __name__, sys.argv[1:]))
"""

# Each trainer starts a process of its own that ignores SIGTERM, as a data loader's worker may.
LINGERS = """
    import os, subprocess, sys
    from support.jobs import pause

    worker = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(600)"
    subprocess.Popen([sys.executable, "-uc", worker], stdout=subprocess.PIPE).stdout.readline()
    rank = os.environ["HEADRACE_RANK"]
    pause(rank)
    if len(sys.argv) > 1:
        exec(sys.argv[1])
"""


@pytest.fixture(scope="module")
def talked(tmp_path_factory):
    args = ["--trainers", "two words", "$HOME", "--help"]
    return run(tmp_path_factory.mktemp("talks"), TALKS, *args, trainers=2, pservers=2)


def test_each_trainer_runs_the_script_with_its_rank_and_the_arguments_as_typed(talked):
    args = ["--trainers", "two words", "$HOME", "--help"]
    assert talked.results() == [("trainer", rank, "__main__", args) for rank in "01"]


def test_standard_output_is_that_of_trainer_0_byte_for_byte(talked):
    expected = b"out 0 \xff\r[bold]\n" * 20_000 + b"no newline"
    assert (talked.folder / "stdout").read_bytes() == expected
    assert "err 0" in talked.stderr
    assert "err 1" not in talked.stderr


def test_every_process_has_a_log(talked):
    for rank in range(2):
        assert talked.log("trainer", rank).count("\ufffd") == 20_000
        assert f"err {rank}" in talked.log("trainer", rank)
        assert (talked.job_dir / "logs" / f"pserver-{rank}.log").exists()


def test_without_a_job_dir_the_launcher_makes_one_and_names_it(tmp_path):
    (tmp_path / "train.py").write_text("import json; print(json.dumps({'loss': 1}))")
    done = headrace("launch", "train.py", cwd=tmp_path)
    [folder] = (tmp_path / "headrace-jobs").iterdir()
    assert (done.returncode, json.loads(done.stdout)) == (0, {"loss": 1})
    assert folder.name in done.stderr


@pytest.mark.parametrize(
    ("args", "complaint"),
    [(["missing.py"], "missing.py"), (["--trainers", "0", "train.py"], "--trainers")],
)
def test_a_wrong_command_line_starts_nothing(tmp_path, args, complaint):
    (tmp_path / "train.py").touch()
    done = headrace("launch", *args, cwd=tmp_path)
    assert done.returncode == 2
    assert complaint in done.stderr
    assert not (tmp_path / "headrace-jobs").exists()


def started(job):
    job.reach("0")
    job.reach("1")
    assert len(job.processes()) >= 5  # A server, two trainers and their workers.


def test_no_process_outlives_a_job_that_succeeds(tmp_path):
    with Job(tmp_path, LINGERS, trainers=2) as job:
        started(job)
        job.resume("0")
        job.resume("1")
        assert job.wait().code == 0
        until(lambda: not job.processes())


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_script_that_raises_shows_its_traceback_once_and_ends_the_job(tmp_path, rank):
    with Job(tmp_path, LINGERS, "raise KeyError('no such ' + 'column')", trainers=2) as job:
        started(job)
        job.resume(rank)
        assert job.wait().code == 1
        until(lambda: not job.processes())
    assert job.stderr.count("KeyError: 'no such column'") == 1
    assert 'script.py", line' in job.stderr
    assert f"trainer {rank}" in job.stderr.splitlines()[-1]


def test_the_exit_code_of_the_script_is_that_of_the_launcher(tmp_path):
    script = "import os, sys; sys.exit(42 * (os.environ['HEADRACE_RANK'] == '2'))"
    assert run(tmp_path, script, trainers=3).code == 42


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_no_process_outlives_a_launcher_that_is_stopped(tmp_path, number, code):
    with Job(tmp_path, LINGERS, trainers=2) as job:
        started(job)
        job.launcher.send_signal(number)
        assert job.wait().code == code
        until(lambda: not job.processes())
    assert "Traceback" not in job.stderr


def test_a_folder_holds_one_job_at_a_time(tmp_path):
    with Job(tmp_path, "from support.jobs import pause; pause('here')", trainers=1) as job:
        job.reach("here")
        second = run(tmp_path, "print('started')", trainers=1, job_dir=job.job_dir)
        assert (second.code, second.stdout) == (1, "")
        assert "another job is running" in second.stderr
        until(lambda: job.admin("status"))
        job.resume("here")
        assert job.wait().code == 0
