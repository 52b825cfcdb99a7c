"""Register blocking: how a matmul is cut into tiles, and the packed form in which it wants its operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from corelane.codegen.host.cpu import Cpu
from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import DType


@dataclass(frozen=True)
class Microkernel:
    """A tile is up to `rows` by `width`. Each step loads its vectors of b and broadcasts its rows of a."""

    rows: int
    width: int
    lanes: int  # of one vector


def tiling(statement: ir.Matmul, cpu: Cpu) -> Microkernel:
    (m, n), lanes = statement.dst.shape, cpu.lanes(max(statement.dst.dtype.widened.itemsize, 4))
    # 6 x 4 vectors needs fewer loads than 14 x 2. With few rows, a wider tile keeps enough sums in flight.
    vectors = 8 if m == 1 else 4 if cpu.vector_bytes == 64 or m < 3 else 2
    vectors = min(vectors, -(-n // lanes))
    # A single row uses each vector of b once, so it needs no registers to keep them in.
    rows = max((cpu.registers - vectors - 2) // vectors, 1)
    return Microkernel(min(rows, 14), vectors * lanes, lanes)


@dataclass(frozen=True)
class Packing:
    """An operand converted to the type of the sums. The left one is row-major; the right one is panels of `width`
    columns, each of them row-major."""

    side: Literal["left", "right"]
    shape: tuple[int, ...]
    dtype: DType
    width: int = 0

    @property
    def pitch(self) -> int:
        """Elements from one row to the next. Rows a multiple of 1 KiB apart would fight over the same cache sets."""
        if self.side == "right":
            return self.width
        row = self.shape[1] * self.dtype.itemsize
        return self.shape[1] + (0 if row % 1024 else 64 // self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        panels = -(-self.shape[1] // self.width) if self.side == "right" else 1
        return -(-panels * self.shape[0] * self.pitch * self.dtype.itemsize // 64) * 64


def packing(statement: ir.Matmul, side: Literal["left", "right"], cpu: Cpu) -> Packing:
    dtype = statement.dst.dtype.widened
    if side == "left":
        return Packing(side, statement.a.shape, dtype)
    return Packing(side, statement.b.shape, dtype, tiling(statement, cpu).width)


def reads_right_once(statement: ir.Matmul, cpu: Cpu) -> bool:
    """Whether there is one row of tiles, so that packing b would cost more than it saves."""
    return statement.dst.shape[0] <= tiling(statement, cpu).rows
