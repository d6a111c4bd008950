"""The functions that models are built from."""

import sys

from headrace.core.layers import *  # noqa: F403

# Fluid's scripts also reach a layer through the module that has it there, as in `layers.ops.tanh`.
control_flow = io = learning_rate_scheduler = metric_op = nn = ops = tensor = sys.modules[__name__]
