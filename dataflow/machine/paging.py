"""How a Tenstorrent chip cuts a block into pages of 1,024 elements. The capacity check and the back end both ask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, Format, bfloat4_b, bfloat8_b, bfloat16, float16, float32, int32, uint8

TILE, FACE, PAGE = 32, 16, 1024
BLOCK_FLOATS = (bfloat8_b, bfloat4_b)  # the storage formats that the chip has


def held_as(dtype: DType) -> DType:
    """The type of an element on the chip. Those that the vector unit cannot read are widened, which loses nothing."""
    if dtype.is_float:
        return float32 if dtype is float16 else bfloat16 if dtype.is_narrow else dtype
    return dtype if dtype.bits >= 32 else int32


def page_bytes(dtype: DType) -> int:
    return held_as(dtype).nbytes(PAGE)


@dataclass(frozen=True)
class PageLayout:
    """With a `row_axis`, a page is a 32 x 32 tile, stored as four 16 x 16 faces. Without, it is a line of elements."""

    row_axis: int | None
    column_axis: int | None

    @property
    def tiled(self) -> bool:
        return self.row_axis is not None

    @property
    def axes(self) -> list[int]:
        """Those that a page extends along."""
        return [axis for axis in (self.row_axis, self.column_axis) if axis is not None]

    def side(self, axis: int | None) -> int:
        """A page's extent along an axis."""
        return 1 if axis not in self.axes else TILE if self.tiled else PAGE

    def order(self, rank: int) -> list[int]:
        """The axes, from the one along which pages are furthest apart."""
        return [axis for axis in range(rank) if axis not in self.axes] + self.axes

    def pages(self, shape: Sequence[int | ir.Expr]) -> ir.Expr:
        return ex.product([ex.cdiv(size, self.side(axis)) for axis, size in enumerate(shape)])

    def page(self, shape: Sequence[int | ir.Expr], at: Sequence[ir.Expr]) -> ir.Expr:
        axes = self.order(len(shape))
        counts = [ex.cdiv(shape[axis], self.side(axis)) for axis in axes]
        return ex.flattened([ex.floordiv(at[axis], self.side(axis)) for axis in axes], counts)

    def element(self, at: Sequence[ir.Expr]) -> ir.Expr:
        """The place of an element in its page."""
        if self.column_axis is None:
            return ex.ZERO
        if self.row_axis is None:
            return ex.mod(at[self.column_axis], PAGE)
        return tile_element(at[self.row_axis], at[self.column_axis])

    def run(self, axis: int, at: ir.Expr) -> ir.Expr:
        """How many elements along `axis` are adjacent, from index `at` on."""
        length = 1 if axis != self.column_axis else FACE if self.tiled else PAGE
        return ex.sub(length, ex.mod(at, length))


def tile_element(row: ir.Expr, column: ir.Expr) -> ir.Expr:
    def bits(index: ir.Expr, mask: int) -> ir.Expr:
        return ex.op("and", index, ex.index(mask))

    face = ex.add(ex.mul(bits(row, FACE), TILE), ex.mul(bits(column, FACE), FACE))
    return ex.add(face, ex.add(ex.mul(bits(row, FACE - 1), FACE), bits(column, FACE - 1)))


def local_layout(shape: Sequence[int]) -> PageLayout:
    """Tiles over the last two long axes, unless there are so few rows that lines waste less."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    if len(long) < 2:
        return PageLayout(None, long[0] if long else None)
    rows, columns = (shape[axis] for axis in long[-2:])
    in_lines = rows <= 8 and rows * math.ceil(columns / PAGE) < math.ceil(columns / TILE)
    return PageLayout(None if in_lines else long[-2], long[-1])


def local_bytes(memory: ir.Local | ir.Ring) -> int:
    """Of a buffer, or of one slot. A storage format that the chip lacks is kept as planes of bytes."""
    shape, dtype = memory.shape, memory.dtype
    if isinstance(dtype, Format) and dtype not in BLOCK_FLOATS:
        return sum(_block_bytes((*shape[:-1], shape[-1] // divisor), uint8) for divisor in dtype.divisors)
    return _block_bytes(shape, dtype)


def _block_bytes(shape: Sequence[int], dtype: DType) -> int:
    return (ex.constant(local_layout(shape).pages(shape)) or 0) * page_bytes(dtype)


def storage_bytes(storage: ir.Buffer | ir.Ring) -> int:
    return local_bytes(storage) * (storage.depth if isinstance(storage, ir.Ring) else 1)
