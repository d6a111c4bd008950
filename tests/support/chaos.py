"""Killing a job's processes at random, while a script goes through every kind of call.

In tests/, `python -m support.chaos KILLS [SEED]` runs it at length and prints what it hit.
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import headrace as hr
from headrace.callbacks import EarlyStopping

from support import training_cases as cases
from support.jobs import Job, report, run, until

PHASES = ["start", "fit", "evaluate", "assign", "second fit", "steps", "end"]
ROLES = [("trainer", 0), ("trainer", 1), ("pserver", 0), ("pserver", 1)]
SCRIPT = "from support.chaos import script; script()"


def model(*data):
    """A sparse table, a sliced matrix, state that the model writes, and a hash table whose rows
    keep coming and going."""
    rows = hr.layers.embedding(
        data[0], [None, 2], param_attr="hashed", admit_after=2, evict_after=2
    )
    hashed = hr.layers.mean(hr.layers.square(rows - 1.0))
    return cases.counting(*data) + cases.sliced(*data) + hashed


def start(**options):
    return cases.start(model, cases.OPTIMIZERS["adam"], **options)


def script():
    """All that the Trainer returns is reported, and some of it decides later calls."""

    def enter(phase):
        with Path("phases").open("a") as log:
            log.write(f"{phase}\n" * (os.environ["HEADRACE_RANK"] == "0"))

    enter("start")
    trainer, feed = start(init_from=sys.argv[1])
    with trainer:
        enter("fit")
        seen = [trainer.fit(cases.samples(160), epochs=3, batch_size=8, progress=False)]
        early = trainer.parameters["table"]
        enter("evaluate")
        seen.append(trainer.evaluate(cases.samples(400, 1), batch_size=8))
        enter("assign")
        hashed = trainer.parameters["hashed"]
        hashed[[3, 99]] = hashed[[4, 5]] + len(hashed)
        for _ in range(20):
            trainer.parameters["wide"] = trainer.parameters["wide"] * 0.99
        enter("second fit")
        best = EarlyStopping(patience=9, restore_best=True)
        pauses = {"validation": cases.samples(16, 4), "pause_every": 9, "callbacks": [best]}
        seen.append(trainer.fit(cases.samples(140, 2), 3, 7, progress=False, **pauses))
        enter("steps")
        loss = seen[1]["loss"]
        for step in range(70 - 10 * trainer.rank):
            batch = cases.samples(3, [step, trainer.rank, int(loss * 1e6)])
            loss = trainer.step(feed(batch))
            seen.append((trainer.global_step, loss))
            if step == 30:
                trainer.parameters["table"] = early
        enter("end")
    weights = dict(trainer.parameters) | {"hashed": hashed[range(100)], "ids": hashed.ids()}
    report((seen, weights))


def yesterday(folder):
    trainer, _ = start(job_dir=folder / "yesterday")
    with trainer:
        trainer.fit(cases.samples(40, 3), batch_size=8, progress=False)
    return folder / "yesterday"


def disturbed(folder, source, rng, phases, hits):
    """The results of a job that gets one blow soon after it has entered each of `phases`."""
    options = ["--checkpoint-seconds", rng.choice([0, 0.1]), "--max-restarts", 1000]
    with Job(folder, SCRIPT, source, trainers=2, pservers=2, options=options) as job:
        log, read = job.folder / "phases", 0
        log.touch()
        for phase in phases:
            if phase == "recovery":
                time.sleep(rng.uniform(0, 1.5))
            else:
                later = set(PHASES[PHASES.index(phase) :])
                while job.code is None and later.isdisjoint(log.read_text()[read:].splitlines()):
                    time.sleep(0.002)
                time.sleep(rng.uniform(0, 0.8 if phase == "start" else 0.1) * rng.random())
            now = ["recovery", *log.read_text()[read:].splitlines()][-1]
            saving = any(job.job_dir.glob("checkpoints/*/*.partial"))
            killed = kill(job, rng.sample(ROLES, rng.randint(1, 2)))
            if killed:
                hits.update([*killed, *["kills"] * len(killed), f"in {now}"])
                hits.update({"during a save": saving, "two at once": len(killed) == 2})
                _await_end_of_generation(job)
                read = len(log.read_text())
        return job.wait().results()


def kill(job, victims):
    """Returns the names of those that were there to be killed."""
    killed = []
    for process in job.processes():
        with suppress(psutil.Error):
            env = process.environ()
            role = env.get("HEADRACE_ROLE"), int(env.get("HEADRACE_RANK", -1))
            if role in victims:
                process.kill()
                killed.append("{} {}".format(*role))
    return killed


def _await_end_of_generation(job):
    old = job.processes()
    until(lambda: not set(old) & set(job.processes()))


def assert_same_bits(found, expected):
    for (seen, weights), (expected_seen, expected_weights) in zip(found, expected, strict=True):
        assert seen == expected_seen
        for name, value in expected_weights.items():
            np.testing.assert_array_equal(weights[name], value, err_msg=name)


def main(kills, seed=0):
    rng, hits = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as name, hr.unique_name.guard():
        folder = Path(name)
        source = yesterday(folder)
        expected = run(folder, SCRIPT, source, trainers=2, pservers=2).results()
        while hits["kills"] < kills:
            phases = [p for phase in PHASES for p in [phase, *["recovery"] * (rng.random() < 0.2)]]
            assert_same_bits(disturbed(folder, source, rng, phases, hits), expected)
            hits["jobs with the same bits"] += 1
            print(dict(sorted(hits.items())), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
