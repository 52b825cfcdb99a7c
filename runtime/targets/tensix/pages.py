"""Arrays to and from the pages that the chip keeps them in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from corelane.codegen.tensix.layout import FACE, PAGE, PageLayout, held_as
from corelane.dataflow.ir.dtypes import DType, Format, int32, uint16
from corelane.runtime.memory import quantisation
from corelane.runtime.memory.packed import Packed

Array: TypeAlias = np.ndarray[Any, Any]


def _padded_shape(shape: Sequence[int], layout: PageLayout) -> list[int]:
    """In the order of the pages. Without an axis for a page to run along, each element has its own."""
    sizes = [-(-shape[axis] // layout.side(axis)) * layout.side(axis) for axis in layout.order(len(shape))]
    return sizes if layout.column_axis is not None else [*sizes, PAGE]


def _valid_part(padded: Array, shape: Sequence[int], layout: PageLayout) -> Array:
    order = layout.order(len(shape))
    elements = padded if layout.column_axis is not None else padded[..., 0]
    box: Any = (*(slice(shape[axis]) for axis in order), ...)
    return np.transpose(elements[box], np.argsort(order))


def page_count(shape: Sequence[int], layout: PageLayout) -> int:
    return math.prod(_padded_shape(shape, layout)) // PAGE


def paged(array: Array, dtype: DType, layout: PageLayout, padding: float) -> Array:
    """One row for each page, and one more that is all padding."""
    held = held_as(dtype).numpy
    padded = np.full(_padded_shape(array.shape, layout), padding, held)
    _valid_part(padded, array.shape, layout)[...] = array
    if layout.tiled and padded.size:
        padded = padded.reshape(-1, 2, FACE, padded.shape[-1] // (2 * FACE), 2, FACE).transpose(0, 3, 1, 4, 2, 5)
    return np.concatenate([padded.reshape(-1, PAGE), np.full((1, PAGE), padding, held)])


def unpaged(pages: Array, shape: Sequence[int], dtype: DType, layout: PageLayout) -> Array:
    sizes = _padded_shape(shape, layout)
    if layout.tiled and pages.size:
        pages = pages.reshape(-1, sizes[-1] // (2 * FACE), 2, 2, FACE, FACE).transpose(0, 2, 4, 1, 3, 5)
    with np.errstate(invalid="ignore"):
        return _valid_part(pages.reshape(sizes), shape, layout).astype(dtype.numpy)


def as_pages(values: Any, dtype: DType, layout: PageLayout, padding: float) -> Array:
    """The bytes of a tensor in main memory: a row for each page, and one more of padding."""
    if not isinstance(dtype, Format):
        return paged(values, dtype, layout, padding).view(np.uint8)
    return tiles_of(paged(values._cells(), int32, layout, 0), dtype)


def from_pages(pages: Array, shape: Sequence[int], dtype: DType, layout: PageLayout) -> Any:
    """A tensor in main memory, from a row of bytes for each page."""
    if not isinstance(dtype, Format):
        return np.ascontiguousarray(unpaged(pages.view(held_as(dtype).numpy), shape, dtype, layout)).reshape(shape)
    cells = unpaged(cells_in(pages, dtype), shape, uint16, layout)
    return Packed.from_bytes(dtype, *quantisation.planes_of(cells, dtype))


def tiles_of(cells: Array, dtype: Format) -> Array:
    """Pages of a block float, from a row of `quantisation`'s cells for each: the exponents, and then the codes."""
    codes, scales = quantisation.planes_of(cells, dtype)
    assert scales is not None
    return np.concatenate([scales, codes], axis=1)


def cells_in(pages: Array, dtype: Format) -> Array:
    scales, codes = np.split(pages, [PAGE // dtype.group], axis=1)
    return quantisation.cells_of(codes, scales, dtype)
