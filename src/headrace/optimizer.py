"""Optimizers."""

from headrace.core.optimizer import *  # noqa: F403
