"""Defining an op in user code."""

from headrace.core.custom import *  # noqa: F403
