"""Predicts how long a kernel takes on a machine, and why."""

from corelane.dataflow.timing.prediction import Prediction, predict

__all__ = ["Prediction", "predict"]
