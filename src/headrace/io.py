"""Saving and loading with an executor's scope, by Fluid's names; and converting to ONNX."""

from headrace.trainer.io import *  # noqa: F403
