"""Importing the scripts in examples/, and running them as a user would."""

import importlib.util
import json
from pathlib import Path

from support.jobs import run


def imported(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def scores_alone_and_launched(folder, example, *args):
    """The last line of output of each run."""
    scores = []
    for topology in ({}, {"trainers": 2, "pservers": 2}):
        job = run(folder, Path(example.__file__), *args, **topology)
        assert job.code == 0, job.stderr
        scores.append(json.loads(job.stdout.splitlines()[-1]))
    return scores
