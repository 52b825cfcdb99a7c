"""`tilelang.profiler`."""

from corelane.tile.profiler import Profiler, TensorSupplyType, do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
