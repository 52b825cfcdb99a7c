"""Storage formats on NumPy arrays. A cell is a uint16 with an element's code below, and its group's scale above."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from corelane.dataflow.ir.dtypes import Format

Array: TypeAlias = np.ndarray[Any, Any]


def _element_type(dtype: Format) -> Any:
    import ml_dtypes

    return getattr(ml_dtypes, dtype.element or "")


def encode(values: Array, dtype: Format) -> Array:
    """The cells for values of `dtype.computed`. Integers wrap, and floats round to nearest even and saturate."""
    if dtype.is_integer:
        return (values.view(np.uint8) & 15).astype(np.uint16)
    if not dtype.is_scaled:
        return _rounded(np.where(np.isnan(values), np.float32(0), values), dtype)
    groups = np.ascontiguousarray(values).reshape(-1, dtype.group)
    exponents = (groups.view(np.int32) >> 23) & 255
    scales = exponents.max(1, keepdims=True)
    if dtype.element is None:
        codes = _mantissas(groups, exponents, scales, dtype.bits)
    else:
        scales = np.where(scales == 255, 255, np.maximum(scales - dtype.headroom, 0))
        with np.errstate(all="ignore"):
            codes = _rounded(np.where(scales == 255, np.float32(0), np.ldexp(groups, 127 - scales)), dtype)
    cells: Array = (codes | scales.astype(np.uint16) << 8).reshape(values.shape)
    return cells


def _rounded(values: Array, dtype: Format) -> Array:
    return values.clip(-dtype.largest, dtype.largest).astype(_element_type(dtype)).view(np.uint8).astype(np.uint16)


def _mantissas(groups: Array, exponents: Array, scales: Array, bits: int) -> Array:
    """As ttnn's host code makes them: the bits that are lost in aligning a significand play no part in its rounding."""
    significands = np.where(exponents > 0, groups.view(np.int32) & 2**23 - 1 | 2**23, 0)
    aligned = (significands >> np.minimum(scales - exponents, 31)).astype(np.float32)
    sizes = np.minimum(np.rint(np.ldexp(aligned, bits - 25)), 2 ** (bits - 1) - 1).astype(np.uint16)
    codes: Array = sizes | (np.signbit(groups) & (sizes > 0)).astype(np.uint16) << bits - 1
    return codes


@cache
def _table(dtype: Format) -> Array:
    """The value of every cell."""
    scales, codes = np.divmod(np.arange(2**16, dtype=np.int32), 256)
    codes %= 2**dtype.bits
    if dtype.element is None:
        signs, sizes = np.divmod(codes, 2 ** (dtype.bits - 1))
        elements = np.ldexp(sizes * (1.0 - 2 * signs), 2 - dtype.bits)
    else:
        elements = codes.astype(np.uint8).view(_element_type(dtype)).astype(np.float32)
    with np.errstate(all="ignore"):
        if dtype.is_scaled:
            elements = np.ldexp(elements.astype(np.float64), scales - 127)
        if dtype.is_scaled and dtype.element:
            elements[scales == 255] = np.nan
        table: Array = elements.astype(dtype.computed.numpy)
    return table


def decode(cells: Array, dtype: Format) -> Array:
    """The values, as `dtype.computed`."""
    values: Array = _table(dtype)[cells]
    return values


def planes_of(cells: Array, dtype: Format) -> tuple[Array, Array | None]:
    """The codes, two to a byte with the first below if they have four bits, and the scales."""
    codes: Array = cells.astype(np.uint8, order="C")
    codes = codes[..., ::2] | codes[..., 1::2] << 4 if dtype.bits == 4 else codes
    return codes, (cells[..., :: dtype.group] >> 8).astype(np.uint8, order="C") if dtype.is_scaled else None


def cells_of(codes: Array, scales: Array | None, dtype: Format) -> Array:
    if dtype.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    cells = codes.astype(np.uint16)
    return cells if scales is None else cells | scales.astype(np.uint16).repeat(dtype.group, -1) << 8
