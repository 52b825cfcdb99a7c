"""`tilelang.autotuner`."""

from corelane.tile.autotuner import autotune

__all__ = ["autotune"]
