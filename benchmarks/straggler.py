"""An epoch in sync and in async mode, when one of two trainers is four times slower.

    python benchmarks/straggler.py

The slow trainer is suspended for 6 ms of every 8, once the first epoch has compiled everything.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import fluid_models
from workloads import WORKLOADS

import headrace as hr

WORKLOAD = replace(WORKLOADS["mlp"], batch=1024)
BATCHES, ROUNDS = 30, 3
RUNNING, SUSPENDED = 0.002, 0.006


def train():
    loss, optimizer = fluid_models.model(hr, WORKLOAD)
    [samples] = replace(WORKLOAD, batch=BATCHES * WORKLOAD.batch).batches(1)
    seconds = []
    with hr.Trainer(loss, optimizer) as trainer:
        for k in range(1 + ROUNDS):
            if (k, trainer.rank) == (1, 1):
                subprocess.Popen([sys.executable, __file__, str(os.getpid())])
            began = time.perf_counter()
            trainer.fit(samples, batch_size=WORKLOAD.batch, progress=False)
            seconds.append(time.perf_counter() - began)
    print(json.dumps(statistics.median(seconds[1:])))


def slow_down(pid):
    while os.getppid() == pid:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(SUSPENDED)
        os.kill(pid, signal.SIGCONT)
        time.sleep(RUNNING)


def epoch_seconds(mode):
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "headrace", "launch", f"--job-dir={folder}"]
        options = ["--trainers=2", "--pservers=2", f"--mode={mode}"]
        return json.loads(subprocess.check_output([*launch, *options, __file__]))


if __name__ == "__main__":
    if sys.argv[1:]:
        slow_down(int(sys.argv[1]))
    elif "HEADRACE_RANK" in os.environ:
        train()
    else:
        sync, unsynced = epoch_seconds("sync"), epoch_seconds("async")
        print(f"an epoch: sync {sync:.2f} s, async {unsynced:.2f} s, {sync / unsynced:.2f}x")
