"""`tilelang.carver.arch`."""

from corelane.compat.tilelang.carver.arch import driver

__all__ = ["driver"]
