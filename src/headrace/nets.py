"""Common combinations of layers."""

from headrace.core.nets import *  # noqa: F403
