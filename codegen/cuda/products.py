"""Instruction selection for each Matmul: wgmma, mma.sync, or scalar multiply-adds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from corelane.codegen.cuda import layouts
from corelane.codegen.cuda.layouts import RegisterLayout
from corelane.codegen.cuda.storage import Storage
from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import dtypes

_TILE_REGISTERS = 64  # for an accumulator that lives in memory and is worked on a tile at a time


@dataclass(frozen=True)
class MatmulPlan:
    method: Literal["wgmma", "mma", "fma"]
    layout: RegisterLayout  # of the result, or of one tile of it
    why: str = ""  # the next faster method was not used


def depth_step(statement: ir.Matmul) -> int:
    """How far along the inner dimension one mma.sync goes."""
    return {32: 8, 8: 32 if statement.a.dtype.is_integer else 16}.get(statement.a.dtype.bits, 16)


def tensor_core_obstacle(statement: ir.Matmul) -> str:
    """Why tensor cores cannot do this product; empty if they can."""
    a, b, total = statement.a.dtype, statement.b.dtype, statement.dst.dtype.widened
    floats = total is dtypes.float32 and (
        (a is b and a.is_narrow)
        or (a.is_narrow and b.is_narrow and a.bits == b.bits == 8)
        or (a is b is dtypes.float32 and statement.tf32)
    )
    if not floats and not (total is dtypes.int32 and a is b is dtypes.int8):
        return f"tensor cores do not sum {a} times {b} in {total}"
    (rows, columns), step = statement.dst.shape, depth_step(statement)
    if rows % 16 or columns % 8 or statement.a.shape[1] % step:
        return f"its sizes are not multiples of 16 x 8 x {step}"
    return ""


def reads_across_rows(statement: ir.Matmul, storage: Callable[[ir.Memory], Storage]) -> bool:
    """Whether lanes read different rows of `b` at once, which meet in one bank unless they are swizzled neighbours."""
    is_transposed = statement.b.axes[0] == storage(statement.b.memory).column_axis
    return bool(tensor_core_obstacle(statement)) and is_transposed and statement.dst.shape[1] >= 8


def _wgmma_obstacle(statement: ir.Matmul, storage: Callable[[ir.Memory], Storage], facts: Facts) -> str:
    itemsize = statement.a.dtype.itemsize
    if not statement.a.dtype.is_narrow:
        return f"wgmma is used for narrow floats, not {statement.a.dtype}"
    if statement.dst.shape[0] % 64 or statement.a.shape[1] * itemsize % 32:
        return "wgmma takes 64 rows and 32 bytes of the inner dimension at a time"
    for region, inner in ((statement.a, 1), (statement.b, 0)):
        name, home = region.memory.name, storage(region.memory)
        if not home.shared or not home.swizzled or set(region.axes) != set(home.order[-2:]):
            return f"`{name}` is not a swizzled matrix in shared memory"
        along_inner = region.axes[inner] == home.column_axis
        if itemsize == 1 and not along_inner:
            return f"`{name}` has 8-bit elements and is not contiguous along the inner dimension"
        row, column = (facts.alignment(region.origin[axis]) for axis in home.order[-2:])
        if row % 8 or column % (32 // itemsize if along_inner else home.panel):
            return f"the part of `{name}` is not known to be aligned"
    return ""


@dataclass(frozen=True)
class Chooser:
    threads: int
    storage: Callable[[ir.Memory], Storage]  # how an operand would lie in memory
    facts: Facts
    has_wgmma: bool
    by_rows: bool
    run: int  # of a thread's neighbouring columns, in products by multiply-adds

    def choose(self, statement: ir.Matmul, in_registers: bool) -> MatmulPlan:
        """`in_registers` says whether the result stays out of memory."""
        rows, columns = statement.dst.shape
        if why := tensor_core_obstacle(statement):
            return MatmulPlan("fma", layouts.blocked((rows, columns), self.threads, self.run, square=True), why)
        why = _wgmma_obstacle(statement, self.storage, self.facts) if self.has_wgmma else ""
        wgmma = self.has_wgmma and not why
        row_unit, unit = (64, 64) if wgmma else (16, 16)
        if wgmma and statement.b.axes[0] == self.storage(statement.b.memory).column_axis:
            unit = 8

        def layout() -> RegisterLayout:
            return layouts.accumulator(rows, columns, self.threads, unit, self.by_rows or wgmma)

        while not in_registers and layouts.count(layout()) > _TILE_REGISTERS:
            fewer_rows, fewer_columns = _part(rows, row_unit), _part(columns, unit)
            if fewer_columns < columns and (columns >= rows or fewer_rows == rows):
                columns = fewer_columns
            elif fewer_rows < rows:
                rows = fewer_rows
            elif wgmma or unit > 8:
                wgmma, row_unit, unit, why = False, 16, 8, "its columns cannot be cut into tiles"
            else:
                break
        return MatmulPlan("wgmma" if wgmma else "mma", layout(), why)


def _part(size: int, unit: int) -> int:
    """The largest multiple of `unit` that divides `size` into several parts, or else `size`."""
    return max((part for part in range(unit, size, unit) if size % part == 0), default=size)
