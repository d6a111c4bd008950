"""Time one system on some workloads, in this process. Each gets a line of JSON.

    python benchmarks/measure.py headrace bow --device cpu
    python benchmarks/measure.py torch lstm --device cuda --batch-factor 16

Each step starts from a batch in host memory and ends with its loss as a Python float.
"""

import argparse
import importlib
import json
import math
import os
import resource
import statistics

from member import Member
from workloads import SWEEP, WORKLOADS

SYSTEMS = ("headrace", "fluid", "paddle", "tf", "torch")
WARM_UP, ROUNDS = 8, 5
ALONE = Member()


def measure(system, workload, device, member=ALONE, rounds=ROUNDS):
    """The samples per second of all trainers in the median round, and the last loss."""
    training = importlib.import_module(f"with_{system}").training
    seconds = []
    with training(workload, device, member) as (to_feed, step):
        for batch in workload.batches(min(WARM_UP, 2 * workload.steps), [0, member.rank]):
            step(to_feed(batch))
        for k in range(1, rounds + 1):
            feeds = list(map(to_feed, workload.batches(workload.steps, [k, member.rank])))
            start = member.meet(f"start{k}")
            for feed in feeds:
                loss = float(step(feed))
            seconds.append(member.meet(f"end{k}") - start)
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss became {loss}, so the timing means nothing")
    speed = member.trainers * workload.batch * workload.steps / statistics.median(seconds)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"samples_per_second": speed, "loss": loss, "peak_bytes": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, *SWEEP], metavar="workload")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--batch-factor", type=int, default=1)
    parser.add_argument("--width-factor", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    job = parser.add_argument_group("for the processes of a distributed job")
    job.add_argument("--mode", choices=("local", "sync", "async"), default="local")
    job.add_argument("--serving", action="store_true")
    job.add_argument("--rank", type=int, default=os.environ.get("HEADRACE_RANK", "0"))
    job.add_argument("--folder")
    args = parser.parse_args()
    member = Member(args.mode, args.serving, args.rank, args.folder)
    for name in args.workloads:
        workload = {**WORKLOADS, **SWEEP}[name].scaled(args.batch_factor, args.width_factor)
        result = measure(args.system, workload, args.device, member, args.rounds)
        print(json.dumps({"workload": name, **result}), flush=True)
    if args.system in ("fluid", "paddle", "tf"):  # Their clients wait for the servers to end.
        os._exit(0)


if __name__ == "__main__":
    main()
