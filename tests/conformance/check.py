"""Trains a model with Headrace, and compares it with Fluid's record.

With tests/ on PYTHONPATH it is also a script for a launch: check.py MODEL...
"""

import json
import sys

from numpy.testing import assert_allclose

import headrace as hr
from headrace.core.shares import ops_on_shares

from conformance.models import MODELS, RECORDS, batches, family_of, initial_value


def check(name, device="cpu"):
    record = json.loads((RECORDS / f"{family_of(MODELS[name])}.json").read_text())[name]
    with hr.program_guard(hr.Program(), hr.Program()):
        inputs, loss, optimizer, sample = MODELS[name](hr)
    feeder, couples = hr.DataFeeder(inputs), ops_on_shares(loss)
    with hr.Trainer(loss, optimizer, device=device) as trainer:
        parameters = trainer.parameters
        for position, key in enumerate(parameters):
            parameters[key] = initial_value(position, parameters.get_shape(key))
        # With batch norm, say, a job equals one process only if every share is the whole batch.
        share = slice(None) if couples else slice(trainer.rank, None, trainer.world_size)
        losses = [trainer.step(feeder.feed(batch[share])) for batch in batches(sample)]
        if trainer.world_size == 1:  # Otherwise they are the losses of this trainer's share.
            assert_allclose(losses, record["losses"], rtol=1e-5)
        for key, expected in zip(parameters, record["parameters"], strict=True):
            assert_allclose(parameters[key].ravel(), expected, rtol=1e-4, atol=1e-5, err_msg=key)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check(name)
