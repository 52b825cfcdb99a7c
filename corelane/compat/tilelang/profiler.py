"""`tilelang.profiler`."""

from corelane.compat import gaps
from corelane.tile.profiler import Profiler, TensorSupplyType, do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]


__getattr__ = gaps.absent(__name__)
