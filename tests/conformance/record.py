"""Writes records. In tests/, with paddlepaddle 1.8.5: python -m conformance.record FAMILY..."""

import json
import sys

import numpy as np
from paddle import fluid

from conformance.models import MODELS, RECORDS, batches, family_of, initial_value


def record(build):
    main, startup, place = fluid.Program(), fluid.Program(), fluid.CPUPlace()
    with fluid.program_guard(main, startup), fluid.scope_guard(fluid.Scope()):
        inputs, loss, optimizer, sample = build(fluid)
        optimizer.minimize(loss)
        executor, feeder = fluid.Executor(place), fluid.DataFeeder(inputs, place)
        executor.run(startup)
        names = [parameter.name for parameter in main.global_block().all_parameters()]
        tensors = [fluid.global_scope().find_var(name).get_tensor() for name in names]
        for position, tensor in enumerate(tensors):
            tensor.set(initial_value(position, tensor.shape()), place)
        losses = [executor.run(main, feeder.feed(batch), [loss])[0] for batch in batches(sample)]
        return {"losses": _listed(losses), "parameters": list(map(_listed, tensors))}


def _listed(values):
    return np.array(values).astype(float).ravel().round(7).tolist()


if __name__ == "__main__":
    for family in sys.argv[1:]:
        chosen = [build for build in MODELS.values() if family_of(build) == family]
        lines = [f'"{build.__name__}": {json.dumps(record(build))}' for build in chosen]
        (RECORDS / f"{family}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
