"""Fetching the block that a ring will pack or multiply next, a line or two at each step of the matmul before it.

The block is rows of a tensor, or one run of bytes if it has been packed already. The slot's handle says which.
"""

from __future__ import annotations

import math

from corelane.codegen.host.core import Core, Index, Place
from corelane.codegen.host.records import LINE
from corelane.codegen.llvm.builder import Value, i64
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex

_MOST_LINES = 4  # at one step


def _rows(core: Core, slot: ir.Slot) -> tuple[int, int] | None:
    """The tensor's axis along which the block's rows follow each other, and a row's bytes, if they are dense."""
    source = core.layout.references[slot.ring].source
    sizes = dict(zip(source.region.axes, source.region.shape, strict=True))
    dense = [axis for axis in sizes if source.tensor.strides[axis] == ex.ONE]
    if len(dense) != 1 or len(sizes) > 2:
        return None
    return next((axis for axis in sizes if axis not in dense), dense[0]), sizes[dense[0]] * slot.dtype.itemsize


def aim(core: Core, slot: ir.Slot, start: Value, nbytes: int, gap: Index = 0) -> None:
    """`gap` is the bytes from the end of a row to the start of the next."""
    for part, value in (("upcoming", start), ("reach", i64(nbytes)), ("gap", i64(gap))):
        core.f.store(value, core.word((slot, part)))


def aim_at_tensor(core: Core, slot: ir.Slot, corner: Place) -> None:
    if rows := _rows(core, slot):
        (axis, length), item = rows, slot.dtype.itemsize
        gap = core.f.add(core.f.mul(i64(corner.strides[axis]), item), -length)
        aim(core, slot, corner.pointer, math.prod(slot.shape) * item, gap)


class Stream:
    """Goes through a slot's upcoming block, of at most `nbytes`, in so many steps."""

    def __init__(self, core: Core, slot: ir.Slot, nbytes: int, steps: int) -> None:
        self._core, self._lines, f = core, min(-(-nbytes // (steps * LINE)), _MOST_LINES), core.f
        self._start, self._gap = core.recall((slot, "upcoming"), "ptr"), core.recall((slot, "gap"), "i64")
        self._row, self._done, turns = _rows(core, slot), f.variable("i64", i64(0)), steps * self._lines
        even = f.binary("udiv", f.add(core.recall((slot, "reach"), "i64"), turns - 1), turns)
        self._stride = f.intrinsic("umin", even, LINE)

    def advance(self) -> None:
        f = self._core.f
        for _ in range(self._lines):
            done = f.load("i64", self._done)
            gaps = f.mul(f.binary("udiv", done, self._row[1]), self._gap) if self._row else 0
            self._core.prefetch(f.offset(self._start, f.add(done, gaps)), 2)
            f.store(f.add(done, self._stride), self._done)
