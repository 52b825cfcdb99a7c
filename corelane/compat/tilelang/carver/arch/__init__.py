"""`tilelang.carver.arch`."""

from corelane.compat import gaps
from corelane.compat.tilelang.carver.arch import driver
from corelane.compat.tilelang.tvm import Target

__all__ = ["CDNA", "CUDA", "driver"]

CUDA = CDNA = Target  # a script hands them on to the templates


__getattr__ = gaps.absent(__name__)
