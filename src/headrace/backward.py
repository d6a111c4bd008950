"""Adding gradients to a program."""

from headrace.core.backward import append_backward, gradients

__all__ = ["append_backward", "gradients"]
