"""Gradient clipping."""

from headrace.core.clip import *  # noqa: F403
