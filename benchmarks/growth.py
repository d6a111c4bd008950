"""Time the first step, see how times grow with the model, and watch memory. Prints tables.

python benchmarks/growth.py [start] [times] [memory]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import fluid_models
import psutil
from systems import HERE, table
from workloads import SWEEP, WORKLOADS

import headrace as hr

_FIRST_STEP = """
import runpy, sys
import headrace as hr
loss, _ = runpy.run_path(sys.argv[1])["build_model"](2)
with hr.Trainer(loss, hr.optimizer.Adam(0.002), device="cpu") as trainer:
    trainer.step(hr.DataFeeder(["words", "label"]).feed([([3, 1, 4, 1, 5], 0), ([9, 2], 1)]))
"""


def timed(call, *arguments, **options):
    start = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - start


def start():
    """A whole process that takes one step of the sentiment example."""
    command = [sys.executable, "-c", _FIRST_STEP, HERE.parent / "examples" / "sentiment.py"]
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": os.environ | {"HEADRACE_CACHE_DIR": cache}, "capture_output": True}
        cold, *warm = (timed(subprocess.run, command, check=True, **options)[1] for _ in range(4))
    rows = [["cold", f"{cold:.1f}"], ["warm", f"{statistics.median(warm):.1f}"]]
    return table(["Kernel cache", "Seconds"], rows)


def _phases(workload):
    """Seconds to build the program, to make its Trainer, and for the median step."""
    with hr.program_guard(hr.Program(), hr.Program()):
        model, building = timed(fluid_models.model, hr, workload)
    trainer, compiling = timed(hr.Trainer, *model, device="cpu")
    with trainer:
        steps = [timed(trainer.step, _feed(workload, batch))[1] for batch in workload.batches(5)]
    return building, compiling, statistics.median(steps)


def _feed(workload, batch):
    return fluid_models.feed(workload, hr.create_lod_tensor, None, batch)


def times():
    """Each case runs twice, so that its kernels are in the cache."""
    deep, loop = replace(SWEEP["mlp, width 128, batch 32"], hidden=16), SWEEP["hand-built While"]
    cases = {
        "layers": (deep, "depth", 20),
        "rows of a table": (WORKLOADS["bow"], "rows", 100_000),
        "steps of a DynamicRNN": (replace(loop, model="lstm", batch=8), "length", 100),
        "steps of a While": (replace(loop, batch=8), "length", 30),
    }
    rows = []
    for what, (workload, field, size) in cases.items():
        for count in (size, 10 * size):
            _, seconds = (_phases(replace(workload, **{field: count})) for _ in range(2))
            rows.append([f"{count:,} {what}", *(f"{1000 * x:,.1f}" for x in seconds)])
    return table(["Milliseconds", "Build", "Compile and initialise", "Step"], rows)


def memory():
    """An LSTM on batches of 1 to 16 sequences, whose lengths vary too."""
    workload, rows = replace(SWEEP["lstm, width 16, batch 1"], rows=1000), []
    with hr.program_guard(hr.Program(), hr.Program()):
        trainer = hr.Trainer(*fluid_models.model(hr, workload), device="cpu")
    with trainer:
        for step in range(1, 10_001):
            [batch] = replace(workload, batch=1 + step % 16).batches(1, seed=step)
            trainer.step(_feed(workload, batch))
            if step in (100, 1000, 5000, 10_000):
                rows.append([f"{step:,}", f"{psutil.Process().memory_info().rss / 1e6:.1f}"])
    return table(["After so many steps", "Resident MB"], rows)


def main():
    parts = {part.__name__: part for part in (start, memory, times)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        print(parts[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
