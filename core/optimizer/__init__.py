"""Optimizers. Names, signatures and formulas are those of Fluid 1.x."""

# ruff: noqa: F403
from headrace.core.optimizer.base import Optimizer as Optimizer
from headrace.core.optimizer.composite import *
from headrace.core.optimizer.methods import *
