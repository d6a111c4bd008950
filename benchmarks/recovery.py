"""What checkpoints and crashes cost a job with 100 MB of weights. The last line of output is JSON.

    python benchmarks/recovery.py restart sparse
    python benchmarks/recovery.py checkpoints dense

The job has two trainers and two servers, and default settings.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

VICTIMS = [("pserver", 0), ("trainer", 1), ("pserver", 1), ("trainer", 0)]


def sparse(hr, rng):
    """A table of 1,540,000 rows of 16 under three layers of 400, with Adagrad."""
    ids = hr.layers.data("ids", [26, 1], dtype="int64")
    x = hr.layers.reshape(hr.layers.embedding(ids, [1_540_000, 16], is_sparse=True), [-1, 416])
    for _ in range(3):
        x = hr.layers.fc(x, 400, act="relu")
    feeds = [{"ids": rng.integers(1_540_000, size=(256, 26, 1))} for _ in range(100)]
    return x, hr.optimizer.Adagrad(0.01), feeds


def dense(hr, rng):
    """Two layers of 4,620, with momentum."""
    x = hr.layers.data("pixels", [784])
    for _ in range(2):
        x = hr.layers.fc(x, 4620, act="relu")
    feeds = [{"pixels": rng.random((64, 784), np.float32)} for _ in range(100)]
    return x, hr.optimizer.Momentum(0.001, 0.9), feeds


MODELS = {"sparse": sparse, "dense": dense}


def train(model):
    """Each trainer's script. It prints when each step ends, for ever."""
    import headrace as hr

    rng = np.random.default_rng(int(os.environ["HEADRACE_RANK"]))
    hidden, optimizer, feeds = model(hr, rng)
    for feed in feeds:
        feed["label"] = rng.integers(2, size=(len(*feed.values()), 1))
    label = hr.layers.data("label", [1], dtype="int64")
    loss = hr.layers.mean(hr.layers.softmax_with_cross_entropy(hr.layers.fc(hidden, 2), label))
    with hr.Trainer(loss, optimizer, device="cpu") as trainer:
        for feed in itertools.cycle(feeds):
            trainer.step(feed)
            print(f"step {trainer.global_step} {time.time()}\n", end="", file=sys.stderr)


@contextmanager
def launched(model):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "headrace", "launch", "--job-dir", folder]
        command += ["--trainers=2", "--pservers=2", __file__, "train", model]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, **output) as launcher:
            try:
                yield launcher, Path(folder, "checkpoints", "model-0")
            finally:
                launcher.terminate()
                launcher.communicate()


def steps_of(launcher):
    """When each step ends, without those that a restarted script only passes over."""
    covered = 0
    for line in launcher.stdout:
        if resumed := re.search(r"resuming at step (\d+)", line):
            covered = int(resumed[1])
        elif (step := re.fullmatch(r"step (\d+) (\S+)\n", line)) and int(step[1]) > covered:
            yield int(step[1]) - covered, float(step[2])
    raise RuntimeError("the job has ended")


def restart(model):
    """The seconds from each kill until all servers have applied a step again."""
    seconds = {}
    with launched(model) as (launcher, checkpoints):
        steps = steps_of(launcher)
        next(end for _, end in steps if (checkpoints / "000001").exists())
        for role, rank in VICTIMS:
            for child in psutil.Process(launcher.pid).children():
                env = child.environ()
                if (env.get("HEADRACE_ROLE"), env.get("HEADRACE_RANK")) == (role, str(rank)):
                    victim = child
            killed = time.time()
            victim.kill()
            # A step begins by reading the weights, so the second shows that the first is applied.
            again = next(end for count, end in steps if count == 2 and end > killed)
            seconds[f"{role} {rank}"] = round(again - killed, 2)
            next(end for _, end in steps if end > again + 1)
    return {"seconds": seconds}


def checkpoints(model, seconds=35):
    """The share of steps that is lost in each period from the end of one save to that of the next.

    A period's speed is compared with that of its own first nine tenths, when nothing is saved.
    Two separate runs differ by more than the cost that is sought.
    """
    saves, ends = [], []
    with launched(model) as (launcher, folder):
        for _, end in steps_of(launcher):
            ends.append(end)
            if (folder / f"{len(saves) + 1:06d}").exists():
                saves.append(len(ends) + 1)  # The steps in flight may still be feeling it.
            if len(saves) > 1 and len(ends) > saves[-1] and end > ends[0] + seconds:
                break
    periods = []
    for first, last in itertools.pairwise(saves):
        elapsed = np.subtract(ends[first : last + 1], ends[first])
        calm = int(0.9 * (last - first))
        lost = 1 - (last - first) * elapsed[calm] / calm / elapsed[-1]
        periods.append({"seconds": round(elapsed[-1], 1), "percent_lost": round(100 * lost, 2)})
    return {"periods": periods, "steps_per_second": round(len(ends) / (ends[-1] - ends[0]), 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("restart", "checkpoints", "train"))
    parser.add_argument("model", choices=MODELS)
    args = parser.parse_args()
    if args.what == "train":
        train(MODELS[args.model])
    else:
        print(json.dumps((restart if args.what == "restart" else checkpoints)(args.model)))


if __name__ == "__main__":
    main()
