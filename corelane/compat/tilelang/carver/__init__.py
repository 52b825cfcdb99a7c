"""`tilelang.carver`, as far as scripts use it to ask about the device."""

from corelane.compat import gaps
from corelane.compat.tilelang.carver import arch

__all__ = ["arch"]


__getattr__ = gaps.absent(__name__)
