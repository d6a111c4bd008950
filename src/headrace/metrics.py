"""Metrics for `Trainer.evaluate` and `fit`."""

from headrace.trainer.metrics import *  # noqa: F403
