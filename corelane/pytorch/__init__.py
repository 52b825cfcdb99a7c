"""Corelane inside torch: a back end for `torch.compile`, and kernels as custom operators."""

from corelane.pytorch.custom_ops import custom_op
from corelane.pytorch.graphs import backend
from corelane.pytorch.reports import report

__all__ = ["backend", "custom_op", "report"]
