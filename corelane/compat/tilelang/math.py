"""`tilelang.math`."""

from corelane.compat import gaps
from corelane.tile.language import cdiv

__all__ = ["cdiv", "next_power_of_2"]


def next_power_of_2(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


__getattr__ = gaps.absent(__name__)
