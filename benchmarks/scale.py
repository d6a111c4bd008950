"""What a step costs the servers as trainers are added: processor time, and bytes on the wire.

    python benchmarks/scale.py
    python benchmarks/scale.py --workloads mlp --trainers 2 4

All processes share this machine's cores, so it shows costs and not speed. The job has a network
namespace to itself, whose counters give the bytes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import psutil
import systems
from member import SERVERS, Member
from workloads import WORKLOADS

WARM_UP, SAMPLE_STEPS = 4, 240  # The steps of all trainers together.


def train(workload, trainers):
    """As one of the trainers. Trainer 0 prints the costs of one step by each trainer."""
    from with_headrace import training

    rank, steps = int(os.environ["HEADRACE_RANK"]), SAMPLE_STEPS // trainers
    family = psutil.Process().parent().children()
    servers = [p for p in family if p.environ().get("HEADRACE_ROLE") == "pserver"]

    def totals():
        seconds = sum(sum(server.cpu_times()[:2]) for server in servers)
        return seconds, psutil.net_io_counters().bytes_sent

    with training(workload, "cpu", Member()) as (to_feed, step):
        feeds = list(map(to_feed, workload.batches(WARM_UP + steps, [0, rank])))
        for k, feed in enumerate(feeds):
            if k == WARM_UP:
                before = totals()
            step(feed)
        print(
            json.dumps([(now - then) / steps for now, then in zip(totals(), before, strict=True)])
        )


def costs(name, trainers):
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "headrace", "launch", f"--job-dir={folder}"]
        launch += [f"--trainers={trainers}", f"--pservers={SERVERS}", "--keep-checkpoints=0"]
        script = [__file__, "--workloads", name, "--trainers", str(trainers)]
        return json.loads(subprocess.check_output([*launch, *script]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["bow", "ctr", "mlp"])
    parser.add_argument("--trainers", nargs="+", type=int, default=[2, 4, 8, 16])
    args = parser.parse_args()
    if "HEADRACE_RANK" in os.environ:
        return train(WORKLOADS[args.workloads[0]], args.trainers[0])
    systems.isolate()
    rows = []
    for name in args.workloads:
        seconds, sent = zip(*(costs(name, trainers) for trainers in args.trainers), strict=True)
        rows.append([f"{name}: servers' CPU, ms", *(f"{x * 1e3:.1f}" for x in seconds)])
        rows.append([f"{name}: MB on the wire", *(f"{x / 1e6:.1f}" for x in sent)])
    return print(systems.table(["A step, by trainers", *map(str, args.trainers)], rows))


if __name__ == "__main__":
    main()
