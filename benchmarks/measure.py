"""Time one system on one workload. The last line of output is JSON.

    python benchmarks/measure.py headrace bow --device cpu
    python benchmarks/measure.py torch lstm --device cuda --batch-factor 16

Each step starts from a batch in host memory and ends with its loss as a Python float.
"""

import argparse
import importlib
import json
import math
import statistics
import time

from workloads import WORKLOADS

SYSTEMS = ("headrace", "torch")
WARM_UP, ROUNDS = 8, 3


def measure(system, workload, device):
    """The samples per second of the median round, and the last loss."""
    with importlib.import_module(f"with_{system}").training(workload, device) as (to_feed, step):
        feeds = list(map(to_feed, workload.batches(WARM_UP + workload.steps)))
        for feed in feeds[:WARM_UP]:
            step(feed)
        seconds = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            for feed in feeds[WARM_UP:]:
                loss = step(feed)
            seconds.append(time.perf_counter() - start)
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss became {loss}, so the timing means nothing")
    speed = workload.batch * workload.steps / statistics.median(seconds)
    return {"samples_per_second": speed, "loss": loss}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--batch-factor", type=int, default=1)
    parser.add_argument("--width-factor", type=int, default=1)
    args = parser.parse_args()
    workload = WORKLOADS[args.workload].scaled(args.batch_factor, args.width_factor)
    print(json.dumps(measure(args.system, workload, args.device)))


if __name__ == "__main__":
    main()
