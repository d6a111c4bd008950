"""Slurm: a launcher's place in a job step, and the batch script that starts one on each node."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from headrace.deploy.deployment import Deployment
from headrace.proto.endpoints import joined

_PORTS = range(20_000, 30_000)  # Below those that Linux hands out by itself.


class Place(NamedTuple):
    nodes: int = 1
    node: int = 0
    master: str | None = None


def place() -> Place:
    """Each task of an `srun` is one launcher. The batch script itself is no such task."""
    env = os.environ
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return Place()
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
    # Jobs that share a node have numbers that are close, and so have the steps of one job.
    port = _PORTS[(int(env["SLURM_JOB_ID"]) + 1009 * int(env["SLURM_STEP_ID"])) % len(_PORTS)]
    return Place(tasks, int(env["SLURM_PROCID"]), joined(first, port))


def batch_script(job: Deployment, job_dir: Path | None) -> str:
    """sbatch reads directives only above the first command, and no free text stands there."""
    directives = [
        f"--job-name={job.name}",
        f"--nodes={job.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={job.cpus}",
        *([f"--gres=gpu:{job.gpus}"] if job.gpus else []),
        *([f"--mem={job.memory}"] if job.memory else []),
        "--requeue",
        "--open-mode=append",
    ]
    folder = shlex.quote(str(job_dir)) if job_dir else f'"headrace-jobs/{job.name}-$SLURM_JOB_ID"'
    command, *arguments = job.launch()
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {directive}" for directive in directives),
            "",
            f"cd {shlex.quote(os.getcwd())} || exit",
            "# A requeued job finds its checkpoints in the same folder, and goes on from there.",
            'exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \\',
            f"  {shlex.quote(sys.executable)} -P -m headrace {command} --job-dir={folder} \\",
            f"  {shlex.join(arguments)}",
            "",
        ]
    )
