"""A job folder on a disk that fills up, or turns read-only.

Each scenario runs as a script with mounts of its own, so that none can outlive the test.
"""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from headrace.deploy.inspection import inspect

from support import training_cases as cases
from support.hosts import needs_root_and
from support.jobs import Job, run, until

pytestmark = needs_root_and("mount")

TRAIN = """
    import sys
    from support import training_cases as cases
    from support.jobs import pause, report

    trainer, feed = cases.start(cases.mean, cases.OPTIMIZERS["adam"])
    with trainer:
        for step in range(8):
            if step == 3 and sys.argv[1:]:
                pause("saved")
            trainer.step(feed(cases.samples(6, step)))
    report(dict(trainer.parameters))
"""


def mount(*args):
    subprocess.run(["mount", *args], check=True)


def fill(disk):
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2 << 20))
    return "No space left on device", (disk / "filler").unlink


def lock(disk):
    mount("--bind", "-o", "ro", disk, disk)
    return "Read-only file system", lambda: subprocess.run(["umount", disk], check=True)


def scenario(folder, harm):
    disk = folder / "disk"
    disk.mkdir()
    mount("-t", "tmpfs", "-o", "size=1m", "tmpfs", disk)
    shape = {"trainers": 1, "pservers": 2, "job_dir": disk / "job"}
    options = ["--checkpoint-seconds", 0, "--keep-checkpoints", 1]
    with Job(folder, TRAIN, "saved", **shape, options=options) as job:
        job.reach("saved")
        until(lambda: "saved step 3" in job.log("pserver", 0))
        cause, mend = harm(disk)
        job.resume("saved")
        assert job.wait().code == 1
    last_words = job.stderr.splitlines()[-1]
    assert f"cannot write a checkpoint in {job.job_dir}" in last_words, job.stderr
    assert cause in last_words
    assert "restart" not in job.stderr
    assert [(entry["step"], entry["damage"]) for entry in inspect(job.job_dir)] == [(3, None)]
    assert not list(disk.rglob("*.partial"))

    refused = run(folder, TRAIN, **shape)
    assert refused.code == 1
    assert re.search(f"cannot write .*{job.job_dir}.*: {cause}", refused.stderr), refused.stderr
    assert "restart" not in refused.stderr

    mend()
    again = run(folder, TRAIN, **shape)
    cases.assert_same_parameters(again.results()[0], run(folder, TRAIN).results()[0])
    assert "resuming at step 3" in again.stderr


@pytest.mark.parametrize("harm", [fill, lock])
def test_a_disk_that_takes_no_more_stops_the_job_and_harms_no_checkpoint(tmp_path, harm):
    command = ["unshare", "--mount", sys.executable, __file__, tmp_path, harm.__name__]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    scenario(Path(sys.argv[1]), globals()[sys.argv[2]])
