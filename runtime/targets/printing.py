"""How a kernel's `print` shows values, on every target."""

from __future__ import annotations

from typing import Any

import numpy as np


def format_value(value: Any) -> str:
    """A NumPy array or scalar as NumPy prints it, with narrow floats widened."""
    array = np.asarray(value)
    narrow = array.dtype.kind not in "biu" and array.itemsize < 4
    return str((array.astype(np.float32) if narrow else array)[()])
