"""The functions that models are built from."""

from headrace.core.layers import *  # noqa: F403
