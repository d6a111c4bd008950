"""Prove and time the CUDA back end on a real GPU, in under ten minutes.

    python benchmarks/on_gpu.py

First it runs tests/gpu on the card: every op, the conformance models, hash tables, and a launch of
two trainers and two servers. Then it times the four workloads beside PyTorch and prints a table.
It fails if a test or a measurement does; a missed speed target is only marked in the table.
It uses the Headrace of this checkout, and needs PyTorch and the `gpu` and `dev` extras.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
SYSTEMS = ("headrace", "torch")
TARGETS = {"lstm": 1, "bow": 2, "ctr": 2, "mlp": 2}  # Times PyTorch's speed, at the usual size.
SIZES = {"usual": [], "batch x16": ["--batch-factor=16"], "width x16": ["--width-factor=16"]}
_NAME_THE_CARD = """
import sys, headrace as hr
try:
    hr.Executor(hr.CUDAPlace()).run(hr.Program())
except hr.DeviceError as error:
    sys.exit(str(error))
import cupy
print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "with CuPy", cupy.__version__)
"""


class Runner:
    """Runs Python commands in the checkout, until the time is up."""

    def __init__(self, seconds):
        self.failed, self._deadline = False, time.monotonic() + seconds
        path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        self._environment = os.environ | {"PYTHONPATH": path, "HEADRACE_TEST_GPU": "1"}

    def succeeds(self, *arguments):
        return self._run(arguments) is not None

    def speed(self, system, workload, options):
        """None if it failed, and then its output has been shown."""
        command = ["benchmarks/measure.py", system, workload, "--device=cuda", *options]
        command.append("--rounds=3")
        done = self._run(command, capture_output=True, text=True)
        return done and json.loads(done.stdout.splitlines()[-1])["samples_per_second"]

    def _run(self, arguments, **options):
        options |= {"cwd": ROOT, "env": self._environment, "check": True}
        try:
            left = max(self._deadline - time.monotonic(), 0)
            return subprocess.run([sys.executable, *arguments], timeout=left, **options)
        except subprocess.TimeoutExpired:
            print(f"no time was left for {' '.join(arguments)}", file=sys.stderr)
        except subprocess.CalledProcessError as error:
            print(error.stderr or "", end="", file=sys.stderr)
        self.failed = True
        return None


def row(workload, size, ours, theirs):
    speeds = [f"{speed:,.0f}" if speed else "failed" for speed in (ours, theirs)]
    ratio = verdict = ""
    if ours and theirs:
        ratio = f"{ours / theirs:.2f}"
        if size == "usual":
            target = TARGETS[workload]
            verdict = f"{target}x: {'met' if ours >= target * theirs else 'missed'}"
    return f"| {' | '.join([workload, size, *speeds, ratio, verdict])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("tests", "timings"))
    parser.add_argument("--seconds", type=float, default=570, help="for everything together")
    args = parser.parse_args()
    runner = Runner(args.seconds)
    if not runner.succeeds("-c", _NAME_THE_CARD):
        sys.exit(1)
    if args.only != "timings":
        options = "-q", "--tb=short", "--maxfail=10", "-m", ""  # The long ones too.
        runner.succeeds("-m", "pytest", "tests/gpu", *options)
    if args.only != "tests":
        print("\nSamples per second\n\n| Workload | Size | Headrace | PyTorch | Ratio | Target |")
        print("|---|---|--:|--:|--:|---|", flush=True)
        for size, options in SIZES.items():
            for workload in WORKLOADS:
                speeds = (runner.speed(system, workload, options) for system in SYSTEMS)
                print(row(workload, size, *speeds), flush=True)
    sys.exit(runner.failed)


if __name__ == "__main__":
    main()
