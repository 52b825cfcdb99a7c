"""The roofline: the speed that a machine's arithmetic and its main memory allow for so many operations a byte."""

from __future__ import annotations

import math
from dataclasses import dataclass

from corelane.dataflow.timing.prediction import Prediction


@dataclass(frozen=True)
class Roofline:
    """`peak` and `bandwidth` are for the same unit of time, and infinite where they are unknown."""

    operations: float
    nbytes: float
    peak: float
    bandwidth: float

    @property
    def intensity(self) -> float:
        return self.operations / self.nbytes if self.nbytes else math.inf

    @property
    def ridge(self) -> float:
        """The intensity from which arithmetic is the limit."""
        return self.peak / self.bandwidth

    @property
    def time(self) -> float:
        return max(self.operations / self.peak, self.nbytes / self.bandwidth)

    @property
    def attainable(self) -> float:
        return self.operations / self.time if self.time else self.peak

    @property
    def is_memory_bound(self) -> bool:
        return self.nbytes / self.bandwidth > self.operations / self.peak


def roofline_of(prediction: Prediction) -> Roofline:
    """By the cycle, for the cores that the kernel uses. The peak is that of its own mix of operations."""
    work = prediction.work
    operations = work.matrix + work.vector
    peak = operations / work.ideal if work.ideal else prediction.mesh.hardware.vector or math.inf
    return Roofline(operations, sum(prediction.dram_bytes), peak * prediction.cores, prediction.dram_rate or math.inf)
