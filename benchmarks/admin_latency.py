"""Time the admin queries of a job at full load, and of the same job with a trainer frozen.

    python benchmarks/admin_latency.py ctr

Each call is timed whole, from Python, with the making of its connection. The output is JSON.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import with_headrace
from member import Member
from workloads import WORKLOADS

import headrace as hr


def train(workload):
    with with_headrace.training(workload, "cpu", Member()) as (feed_of, step):
        batches = workload.batches(20, seed=int(os.environ["HEADRACE_RANK"]))
        for feed in itertools.cycle(map(feed_of, batches)):
            step(feed)


def timed(job, calls):
    name = job.params(norms=False)[0]["name"]
    queries = {
        "status": job.status,
        "params": job.params,
        "params --no-norms": lambda: job.params(norms=False),
        "get --rows 0:100": lambda: job.get(name, range(100)),
        "program --pserver 1": lambda: job.program(pserver=1),
    }
    figures = {}
    for label, query in queries.items():
        times = []
        for _ in range(calls):
            began = time.perf_counter()
            query()
            times.append(1000 * (time.perf_counter() - began))
        figures[label] = {"median_ms": round(statistics.median(times), 1)}
        figures[label]["worst_ms"] = round(max(times), 1)
    return figures


def step_of(job):
    with suppress(hr.JobError):
        return job.status()["step"]
    return 0


def measure(folder, calls):
    command = [sys.executable, "-m", "headrace", "launch", "--job-dir", folder]
    command += ["--trainers=2", "--pservers=2", "--keep-checkpoints=0", *sys.argv]
    launcher, job = subprocess.Popen(command), hr.Admin(folder)
    try:
        while step_of(job) < 50:
            if launcher.poll() is not None:
                sys.exit("the job has failed")
            time.sleep(0.5)
        figures = {"at full load": timed(job, calls)}
        psutil.Process(job.status()["trainers"][1]["pid"]).suspend()
        return figures | {"blocked": timed(job, calls)}
    finally:
        launcher.kill()
        launcher.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--calls", type=int, default=50)
    options = parser.parse_args()
    if "HEADRACE_ROLE" in os.environ:
        train(WORKLOADS[options.workload])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(scratch, options.calls)))
