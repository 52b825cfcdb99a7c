"""Register blocking: how a matmul is cut into tiles, and the packed form in which it wants its operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.dots import TILE_ROWS, Dot, find_dot
from corelane.codegen.host.records import LINE, aligned
from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import DType


@dataclass(frozen=True)
class Microkernel:
    """A tile is up to `rows` by `width`. Each step loads its vectors of b and broadcasts its rows of a."""

    rows: int
    width: int
    lanes: int  # of one vector
    dot: Dot | None = None  # or else the operands are converted to the type of the sums


def tiling(statement: ir.Matmul, cpu: Cpu) -> Microkernel:
    (m, n), sums = statement.dst.shape, statement.dst.dtype.widened
    lanes = cpu.lanes(max(sums.itemsize, 4))
    # 6 x 4 vectors needs fewer loads than 14 x 2. With few rows, a wider tile keeps enough sums in flight.
    vectors = 8 if m == 1 else 4 if cpu.registers == 32 or m < 3 else 2
    vectors = min(vectors, -(-n // lanes))
    # A single row uses each vector of b once, so it needs no registers to keep them in.
    rows = min(max((cpu.registers - vectors - 2) // vectors, 1), 14)
    fills_tiles = min(n, statement.a.shape[1]) >= TILE_ROWS // 2
    dot = find_dot(statement.a.dtype, statement.b.dtype, sums, cpu, fills_tiles) if m > rows else None
    if dot and dot.is_tiled:  # 2 x 2 registers of sums, and two of each operand
        return Microkernel(2 * TILE_ROWS, 2 * TILE_ROWS, TILE_ROWS, dot)
    return Microkernel(rows, vectors * lanes, lanes, dot)


@dataclass(frozen=True)
class Packing:
    """An operand in the type that the instructions take. The left one is row-major; the right one is panels of `width`
    columns, each of them row-major. Both are counted in steps along the sum: elements, or the words of a `dot`."""

    side: Literal["left", "right"]
    shape: tuple[int, ...]
    dtype: DType
    width: int = 0
    dot: Dot | None = None

    @property
    def group(self) -> int:
        return self.dot.group if self.dot else 1

    @property
    def steps(self) -> int:
        """Zeros fill up the last instruction's."""
        depth = self.shape[self.side == "left"]
        return aligned(depth, self.dot.depth) // self.group if self.dot else depth

    @property
    def panels(self) -> int:
        return -(-self.shape[1] // self.width)

    @property
    def panel_rows(self) -> int:
        return self.steps + bool(self.dot and self.dot.is_biased)

    @property
    def pitch(self) -> int:
        """Steps from one row to the next. Rows a multiple of 1 KiB apart would fight over the same cache sets."""
        if self.side == "right":
            return self.width
        size = self.group * self.dtype.itemsize
        return self.steps + (0 if self.steps * size % 1024 else LINE // size)

    @property
    def nbytes(self) -> int:
        """AMX reads whole registers, so there is room for rows that no result depends on."""
        if self.side == "right":
            rows = self.panels * self.panel_rows
        else:
            rows = aligned(self.shape[0], TILE_ROWS if self.dot and self.dot.is_tiled else 1)
        return aligned(rows * self.pitch * self.group * self.dtype.itemsize)


def packing(statement: ir.Matmul, side: Literal["left", "right"], cpu: Cpu) -> Packing:
    tile, sums = tiling(statement, cpu), statement.dst.dtype.widened
    if side == "left":
        return Packing(side, statement.a.shape, tile.dot.left if tile.dot else sums, dot=tile.dot)
    return Packing(side, statement.b.shape, tile.dot.right if tile.dot else sums, tile.width, tile.dot)


def reads_right_once(statement: ir.Matmul, cpu: Cpu) -> bool:
    """Whether there is one row of tiles, so that packing b would cost more than it saves."""
    tile = tiling(statement, cpu)
    return not tile.dot and statement.dst.shape[0] <= tile.rows
