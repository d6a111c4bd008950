"""The workloads on Headrace, with default settings. The LSTM's cell is written out."""

from contextlib import contextmanager
from functools import partial

import fluid_models

import headrace as hr


@contextmanager
def training(workload, device, member):
    """Gives a function that makes a feed of a batch, and one that trains on a feed."""
    with hr.program_guard(hr.Program(), hr.Program()):
        loss, optimizer = fluid_models.model(hr, workload)
    with hr.Trainer(loss, optimizer, device=device) as trainer:
        yield partial(fluid_models.feed, workload, hr.create_lod_tensor, None), trainer.step
