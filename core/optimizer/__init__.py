"""Optimizers. Names, signatures and formulas are those of Fluid 1.x."""

from headrace.core.optimizer.base import Optimizer
from headrace.core.optimizer.composite import GradientMerge, PerParameter
from headrace.core.optimizer.methods import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    DecayedAdagrad,
    Ftrl,
    Momentum,
    RMSProp,
)

SGDOptimizer, MomentumOptimizer, FtrlOptimizer = SGD, Momentum, Ftrl
AdagradOptimizer, DecayedAdagradOptimizer = Adagrad, DecayedAdagrad
AdamOptimizer, AdamaxOptimizer = Adam, Adamax
AdadeltaOptimizer, RMSPropOptimizer, GradientMergeOptimizer = Adadelta, RMSProp, GradientMerge

__all__ = [
    "SGD",
    "Adadelta",
    "AdadeltaOptimizer",
    "Adagrad",
    "AdagradOptimizer",
    "Adam",
    "AdamOptimizer",
    "AdamW",
    "Adamax",
    "AdamaxOptimizer",
    "DecayedAdagrad",
    "DecayedAdagradOptimizer",
    "Ftrl",
    "FtrlOptimizer",
    "GradientMerge",
    "GradientMergeOptimizer",
    "Momentum",
    "MomentumOptimizer",
    "Optimizer",
    "PerParameter",
    "RMSProp",
    "RMSPropOptimizer",
    "SGDOptimizer",
]
