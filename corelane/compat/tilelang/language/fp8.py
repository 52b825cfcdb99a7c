"""`tilelang.language.fp8`."""

from typing import Any

from corelane.compat import gaps
from corelane.tile.language import dtype


def determine_fp8_type(fp8_format: str = "e4m3") -> dtype:
    return dtype(f"float8_{fp8_format}")


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return determine_fp8_type(fp8_format).as_torch()


__getattr__ = gaps.absent(__name__)
