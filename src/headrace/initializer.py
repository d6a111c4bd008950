"""Initializers."""

from headrace.core.initializer import *  # noqa: F403
