"""Metrics for `Trainer.evaluate` and `fit`. None depends on how the samples were split."""

from headrace.trainer.metrics.auc import AUC
from headrace.trainer.metrics.base import Metric
from headrace.trainer.metrics.mean import Mean
from headrace.trainer.metrics.ratios import RMSE, Accuracy, Calibration, LogLoss

__all__ = ["AUC", "RMSE", "Accuracy", "Calibration", "LogLoss", "Mean", "Metric"]
