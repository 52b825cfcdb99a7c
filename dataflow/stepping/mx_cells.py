"""The two operations on the scales of MX memories, whose arrays hold a code and, above it, its group's exponent."""

from __future__ import annotations

from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import Format


def scales_of(memory: ir.Memory, cells: Any) -> Any:
    exponents = (cells >> 8).astype(np.int32)
    return np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents - 127)).astype(np.float32)


def under_scales(memory: ir.Memory, values: Any, scales: Any) -> Any:
    """The cells for values whose scales are given."""
    import ml_dtypes

    dtype = memory.dtype
    assert isinstance(dtype, Format) and dtype.element
    exponents = np.asarray(scales).view(np.int32) >> 23 & 255
    elements = np.where(exponents == 255, 0, np.ldexp(values, 127 - exponents)).clip(-dtype.largest, dtype.largest)
    codes = elements.astype(getattr(ml_dtypes, dtype.element)).view(np.uint8)
    return codes | exponents.astype(np.uint16) << 8
