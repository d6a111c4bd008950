"""`pause`, `resume`, `set-lr` and `stop`, given to a job that is running at full speed."""

import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import headrace as hr

from support.jobs import Job, until

# Every step lowers every weight by exactly the rate, so the weights tell each shard's history.
ENDLESS = """
    import sys
    import numpy as np
    import headrace as hr

    zeros = hr.ParamAttr("w", initializer=hr.initializer.Constant(0))
    y = hr.layers.fc(hr.layers.data("x", [256]), 256, param_attr=zeros, bias_attr=False)
    clip = hr.clip.GradientClipByGlobalNorm(1e6) if "clip" in sys.argv else None
    with hr.Trainer(hr.layers.mean(y) * 256, hr.optimizer.SGD(1, grad_clip=clip)) as trainer:
        while True:
            trainer.step({"x": np.ones((1, 256), "float32")})
"""


def endless(parent, *args, **more):
    options = ["--checkpoint-seconds", 3600, "--mode", "async" if "async" in args else "sync"]
    return Job(parent, ENDLESS, *args, trainers=2, pservers=2, options=options, **more)


def passes(job, step):
    until(lambda: job.step() > step)


def level(admin):
    """The one value that all weights have, and the step that they have it at."""
    weights, step = admin.get_with_step("w")
    [value] = np.unique(weights)
    return value, step


def status_once(job, condition):
    def look():
        assert job.code is None, job.stderr
        with suppress(hr.JobError):
            status = hr.Admin(job.job_dir).status()
            return condition(status) and status

    return until(look)


@pytest.mark.parametrize(
    "update", ["plain", *(pytest.param(x, marks=pytest.mark.long) for x in ("clip", "async"))]
)
def test_an_order_reaches_every_shard_at_one_step(tmp_path, update):
    with endless(tmp_path, update) as job:
        admin = hr.Admin(job.job_dir)
        passes(job, 4)
        assert len(admin.params()[0]["shards"]) == 2

        stopped = admin.set_lr(0)["step"]
        passes(job, stopped + 5)
        assert level(admin)[0] == -stopped
        assert admin.status()["learning_rate"] == 0

        paused = admin.pause()["step"]
        assert admin.set_lr(0.5)["step"] == admin.checkpoint()["step"] == paused
        assert level(admin) == (-stopped, paused)
        assert admin.status()["state"] == "paused"
        assert admin.pause() == admin.resume() == {"step": paused}
        passes(job, paused + 5)

        restored = admin.reset_lr()["step"]
        passes(job, restored + 5)
        with ThreadPoolExecutor(4) as operators:
            for value, step in operators.map(level, [admin] * 12):
                assert value == -stopped - (restored - paused) / 2 - (step - restored)

        ended = admin.stop()
        assert job.wait().code == 0, job.stderr
        assert f"step {ended['step']} is saved" in job.stderr
        assert ended["checkpoint_step"] == ended["step"]
        assert not job.processes()


def test_the_rate_cannot_be_set_where_no_server_would_hear_of_it():
    optimizer = hr.optimizer.SGD(0.1)
    with pytest.raises(AttributeError, match="set-lr"):
        optimizer.learning_rate = 0


@pytest.mark.long
def test_orders_outlast_a_recovery_and_a_new_launch(tmp_path):
    with endless(tmp_path) as job:
        admin = hr.Admin(job.job_dir)
        passes(job, 4)
        saved = admin.checkpoint()["step"]
        passes(job, saved + 5)
        stopped = admin.set_lr(0)["step"]
        passes(job, stopped + 5)
        admin.pause()

        job.process("pserver", 0).kill()
        status = status_once(job, lambda s: s["restarts"] and s["call"])
        assert (status["state"], status["step"]) == ("paused", saved)
        admin.resume()
        passes(job, stopped + 5)
        assert level(admin)[0] == -stopped  # The repeated steps had their old rate.
        last = admin.stop()["step"]
        assert job.wait().code == 0, job.stderr

    with endless(tmp_path, job_dir=job.job_dir) as again:
        passes(again, last)
        assert level(admin)[0] == -stopped
        assert f"from step {stopped} the learning rate is 0" in again.stderr
        last = admin.stop()["step"]
        assert again.wait().code == 0, again.stderr

    lines = list(map(json.loads, (job.job_dir / "metrics.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == np.cumsum([x["steps"] for x in lines]).tolist()
    assert lines[-1]["step"] == last


@pytest.mark.long
def test_top_follows_a_job_on_a_terminal_and_ends_with_it(tmp_path):
    screen, terminal = pty.openpty()
    with endless(tmp_path) as job, open(screen, "rb", buffering=0) as shown:
        admin, seen = hr.Admin(job.job_dir), bytearray()
        passes(job, 4)
        command = [sys.executable, "-m", "headrace", "admin", "top", "--job-dir", job.job_dir]
        top = subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"})
        os.close(terminal)
        for words, order in [(b"training, step", admin.pause), (b"paused, step", admin.stop)]:
            while words not in seen:
                seen += shown.read(1 << 16)
            order()
        with suppress(OSError):  # That is how a terminal says that nobody writes to it any more.
            while shown.read(1 << 16):
                pass
        assert top.wait() == 0


@pytest.mark.long
def test_status_names_a_frozen_server_and_still_answers(tmp_path):
    with endless(tmp_path) as job:
        admin = hr.Admin(job.job_dir)
        passes(job, 4)
        job.process("pserver", 1).suspend()
        status = status_once(job, lambda s: s["stall"] and s["pservers"][1]["state"] != "serving")
        assert status["stall"]["waiting_for"] == ["pserver 1"]
        [w] = admin.params()
        assert [shard["norm"] is None for shard in w["shards"]] == [False, True]
