"""How a buffer's or a slot's elements lie in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import walk

Owner: TypeAlias = ir.Buffer | ir.Ring
BOX_LIMIT = 256  # the longest side of what TMA moves at once


def owner(memory: ir.Memory) -> Owner:
    assert not isinstance(memory, ir.Tensor)
    return walk.storage(memory)


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


@dataclass(frozen=True)
class Storage:
    """A matrix: the last axis of `order` gives its columns, and the others together its rows.

    It is cut into panels of `panel` columns, stored one after the other. If `swizzled`, the 16-byte pieces of each
    row of a panel are permuted as TMA and wgmma expect, so that a column is spread over all the memory's banks.
    """

    shape: tuple[int, ...]
    itemsize: int
    order: tuple[int, ...]  # the axes longer than 1, outermost first
    panel: int
    swizzled: bool = False
    shared: bool = True  # else in the core's part of the workspace, in global memory
    offset: int = 0
    depth: int = 1

    @property
    def column_axis(self) -> int | None:
        return self.order[-1] if self.order else None

    @property
    def columns(self) -> int:
        return self.shape[self.order[-1]] if self.order else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.columns

    @property
    def pitch(self) -> int:
        """The bytes of one row of a panel."""
        return self.panel * self.itemsize

    @property
    def panel_bytes(self) -> int:
        return self.pitch * self.rows

    @property
    def align(self) -> int:
        return 8 * self.pitch if self.swizzled else 128

    @property
    def slot_bytes(self) -> int:
        return round_up(math.prod(self.shape) * self.itemsize, self.align)

    @property
    def nbytes(self) -> int:
        return self.slot_bytes * self.depth

    def row_stride(self, axis: int) -> int:
        """How many rows one step along an axis is."""
        return math.prod(self.shape[inner] for inner in self.order[self.order.index(axis) + 1 : -1])

    @property
    def pattern(self) -> tuple[object, ...]:
        """Equal for blocks of one shape, but for sizes of 1, whose bytes are in the same order."""
        return tuple(sorted(self.order).index(axis) for axis in self.order), self.panel, self.swizzled

    def with_swizzle(self) -> Storage:
        """The widest swizzle that the shape allows, if any."""
        pitch = math.gcd(self.columns * self.itemsize, 128)
        if len(self.order) < 2 or self.shape[self.order[-2]] % 8 or pitch < 32:
            return self
        return replace(self, panel=pitch // self.itemsize, swizzled=True)

    def in_boxes(self) -> Storage:
        """With panels narrow enough for TMA, if the shape allows."""
        panel = math.gcd(self.columns, BOX_LIMIT)
        fits = self.panel > BOX_LIMIT and panel * self.itemsize >= 128
        return replace(self, panel=panel) if fits else self


def plain(memory: Owner, column_axis: int | None = None) -> Storage:
    """Row-major, except that `column_axis` may be chosen to vary fastest."""
    long = [axis for axis, size in enumerate(memory.shape) if size > 1]
    order = tuple(sorted(long, key=lambda axis: axis == column_axis))
    depth = memory.depth if isinstance(memory, ir.Ring) else 1
    return Storage(memory.shape, memory.dtype.itemsize, order, memory.shape[order[-1]] if order else 1, depth=depth)
