"""Running a script as users do, alone or under `headrace launch`, and leaving nothing behind.

[alone] = run(tmp_path, SCRIPT).results()
with Job(tmp_path, SCRIPT, trainers=2, pservers=2) as job:
    until(lambda: job.step() >= 5)
    job.process("pserver", 1).kill()
    first, second = job.wait().results()
"""

import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

from headrace import Admin, JobError

PATIENCE_SECONDS = 240  # Only a hang takes this long, even on a busy machine with no kernel cache.
_FOLDER = "TEST_JOB_FOLDER"


def report(value):
    """For a script: hand `value` to the test, as this rank's entry in `Job.results`."""
    rank = os.environ.get("HEADRACE_RANK", "0")
    Path(os.environ[_FOLDER], f"result-{rank}").write_bytes(pickle.dumps(value))


def pause(name):
    """For a script: stop here until the test calls `Job.resume(name)`."""
    Path(os.environ[_FOLDER], f"{name}.reached").touch()
    until(Path(os.environ[_FOLDER], f"{name}.resumed").exists)


def until(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} never came true"
        time.sleep(0.05)
    return value


def headrace(*args, **options):
    """One `headrace` command, run to its end."""
    command = [sys.executable, "-m", "headrace", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def run(parent, script, *args, **options):
    """A `Job` that has ended, well or not."""
    with Job(parent, script, *args, **options) as job:
        return job.wait()


class Job:
    """A script, given as text or as a path, that is running in a new folder inside `parent`.

    Without `trainers` it runs alone. `options` go to the launcher and `args` to the script, which
    can import from `support`.
    """

    def __init__(
        self, parent, script, *args, trainers=None, pservers=1, job_dir=None, options=(), env=None
    ):
        self.folder = Path(tempfile.mkdtemp(prefix="run-", dir=parent))
        self.job_dir = job_dir or self.folder / "job"
        if isinstance(script, str):
            (self.folder / "script.py").write_text(textwrap.dedent(script))
            script = self.folder / "script.py"
        launch = ["-m", "headrace", "launch", "--job-dir", self.job_dir, *options]
        launch += ["--trainers", trainers, "--pservers", pservers]
        path = [Path(__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
        own = {
            _FOLDER: str(self.folder),
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "XDG_CONFIG_HOME": str(parent),  # Where processes started by hand keep their token.
        }
        self.surroundings = {"cwd": self.folder, "env": os.environ | own | (env or {})}
        with (self.folder / "stdout").open("wb") as out, (self.folder / "stderr").open("wb") as err:
            self.launcher = subprocess.Popen(
                [sys.executable, *map(str, [*(launch if trainers else ()), script, *args])],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                **self.surroundings,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.launcher.kill()
        self.launcher.wait()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def code(self):
        return self.launcher.poll()

    def log(self, role, rank):
        return (self.job_dir / "logs" / f"{role}-{rank}.log").read_text(errors="replace")

    def wait(self):
        try:
            self.launcher.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired as error:
            stacks = headrace("admin", "stacks", "--job-dir", self.job_dir, timeout=60)
            error.add_note("\n".join([self.stderr, stacks.stdout, stacks.stderr]))
            raise
        return self

    def results(self):
        """What each rank gave to `report`. The job must have ended well."""
        assert self.code == 0, self.stderr
        files = sorted(self.folder.glob("result-*"), key=lambda f: int(f.name.partition("-")[2]))
        return [pickle.loads(file.read_bytes()) for file in files]

    def reach(self, name):
        """Wait until some rank is in `pause(name)`."""
        reached = self.folder / f"{name}.reached"
        until(lambda: reached.exists() or self.code is not None)
        assert reached.exists(), self.stderr

    def resume(self, name):
        (self.folder / f"{name}.resumed").touch()

    def admin(self, query, *args):
        """The answer of `Admin`, or None while no server answers."""
        with suppress(JobError):
            return getattr(Admin(self.job_dir), query)(*args)
        return None

    def step(self):
        """-1 while no server answers."""
        assert self.code is None, self.stderr
        return (self.admin("status") or {"step": -1})["step"]

    def stalled_on(self):
        """Whom a stalled job is waiting for, or None."""
        assert self.code is None, self.stderr
        stall = (self.admin("status") or {}).get("stall")
        return stall and stall["waiting_for"]

    def processes(self):
        """The launcher's living descendants. They stay in its session even when it has died."""
        found = []
        for pid in psutil.pids():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if pid != self.launcher.pid and os.getsid(pid) == self.launcher.pid:
                    process = psutil.Process(pid)
                    found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        return found

    def process(self, role, rank):
        """The `psutil.Process` that is this trainer or pserver, once there is one."""

        def find():
            assert self.code is None, self.stderr
            for child in psutil.Process(self.launcher.pid).children():
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    env = child.environ()
                    if (env.get("HEADRACE_ROLE"), env.get("HEADRACE_RANK")) == (role, str(rank)):
                        return child
            return None

        return until(find)
