"""Fill a hash table on two servers, and measure memory, the cost of a step, saving and export.

    python benchmarks/large_table.py [--rows 50000000] [--export]

It needs 180 bytes of memory for each row, and three times that on disk. The table has width 16 and
Adagrad's state. A timed step has 512 samples of 26 ids, drawn evenly from all rows, so no cache
helps. The small table is a second one in the same job, and rounds on the two alternate.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import headrace as hr
from headrace import layers

WIDTH, SLOTS, BATCH, SMALL = 16, 26, 512, 1_000_000
ROW_BYTES = 2 * WIDTH * 4
FILL_BATCH, ROUNDS, STEPS = 10_000, 7, 30
SPREAD = np.int64(0x2545F4914F6CDD1D)  # Odd, so row numbers times this are distinct int64 ids.


def build():
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        ids, label = layers.data("ids", [SLOTS], dtype="int64"), layers.data("label", [1])
        rows = layers.embedding(ids, [None, WIDTH], param_attr="table")
        score = layers.fc(rows, 1)
        loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(score, label))
        return hr.Trainer(loss, hr.optimizer.Adagrad(0.01), device="cpu"), score


def step(trainer, numbers):
    ids = numbers.reshape(-1, SLOTS) * SPREAD
    trainer.step({"ids": ids, "label": np.float32(ids[:, :1] & 1)})


def fill(trainer, rows):
    for top in range(0, rows, FILL_BATCH * SLOTS):
        step(trainer, np.arange(top, top + FILL_BATCH * SLOTS) % rows)
    assert len(trainer.parameters["table"]) == rows


def step_seconds(trainer, rows, rng):
    batches, start = rng.integers(rows, size=(STEPS, BATCH * SLOTS)), time.perf_counter()
    for numbers in batches:
        step(trainer, numbers)
    return (time.perf_counter() - start) / STEPS


def peak_bytes(pid):
    """The most that the process has ever had in memory, as the kernel recorded it."""
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def servers_peak(job):
    return sum(peak_bytes(server["pid"]) for server in job.status()["pservers"])


def bytes_saved(job):
    """Without the files that are links to an earlier checkpoint's."""
    start = time.time()
    files = [path.stat() for path in Path(job.checkpoint()["path"]).iterdir()]
    return sum(file.st_size for file in files if file.st_mtime >= start)


@contextmanager
def timed(results, name):
    start = time.perf_counter()
    yield
    results[f"{name}_seconds"] = round(time.perf_counter() - start, 2)
    print(name, results[f"{name}_seconds"], file=sys.stderr)


def measure(rows, folder, export):
    results, rng, job = {"rows": rows}, np.random.default_rng(0), hr.Admin(folder / "job")
    (small, _), (large, score) = build(), build()
    with small, large:
        fill(small, SMALL)
        with timed(results, "fill"):
            fill(large, rows)
        results["servers_peak_bytes_growing"] = servers_peak(job)
        pair = (small, SMALL), (large, rows)
        rounds = [[step_seconds(*one, rng) for one in pair] for _ in range(ROUNDS)]
        at_small, at_large = map(statistics.median, zip(*rounds, strict=True))
        results |= {"small_step_ms": 1e3 * at_small, "large_step_ms": 1e3 * at_large}
        results["step_ratio"] = at_large / at_small
        small.parameters["table"].clear()
        for name in ("full_save", "second_full_save", "patch_save"):
            step_seconds(large, rows, rng)
            with timed(results, name):
                results[f"{name}_bytes"] = bytes_saved(job)
        if export:
            with timed(results, "export"):
                large.export(folder / "model", score)
        servers = servers_peak(job)
    results |= {"servers_peak_bytes": servers, "memory_ratio": servers / (rows * ROW_BYTES)}
    return results | {"trainer_peak_bytes": peak_bytes("self")}


def score_export(path, rows):
    results, ids = {}, np.random.default_rng(0).integers(rows, size=(50 * BATCH, SLOTS)) * SPREAD
    with timed(results, "load"):
        model = hr.load(path, "cpu")
    model.predict({"ids": ids[:BATCH]}, BATCH)
    with timed(results, "predict"):
        model.predict({"ids": ids}, BATCH)
    own = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    speed = len(ids) / results.pop("predict_seconds")
    return results | {"scored_per_second": speed, "scorer_private_bytes": 1024 * int(own)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--export", action="store_true", help="also export it, and score with that")
    parser.add_argument("--trainer-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trainer_in:
        print(json.dumps(measure(options.rows, options.trainer_in, options.export)))
        return
    with tempfile.TemporaryDirectory() as folder:
        launch = ["-m", "headrace", "launch", "--trainers", "1", "--pservers", "2"]
        launch += ["--job-dir", f"{folder}/job", "--checkpoint-seconds", "1e6"]
        command = [sys.executable, *launch, __file__, *sys.argv[1:], "--trainer-in", folder]
        results = json.loads(subprocess.check_output(command))
        if options.export:
            results |= score_export(Path(folder, "model"), options.rows)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
