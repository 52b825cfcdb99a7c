"""The statements that the compute program's block arithmetic is broken into.

A step has Dst, or half of it, from an Open to a Close. The unpacker and the matrix unit fill it, the matrix and vector
units work in it, and the packer writes it to L1. Meanwhile the next step can start in the other half.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from corelane.codegen.tensix.layout import FACE, PAGE, TILE, tile_element
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import bool_

ON_UNPACKER = ir.Var(".on_unpacker", bool_)
"""The condition of an If whose body only that processor runs."""


@dataclass(frozen=True)
class PageLanes:
    """The elements of a page that matter: `rows` by `columns` of a tile, or without a `row`, the start of a line."""

    row: ir.Var | None
    column: ir.Var
    rows: int
    columns: int

    @property
    def side(self) -> int:
        return TILE if self.row else PAGE

    @property
    def variables(self) -> tuple[ir.Var, ...]:
        return (self.row, self.column) if self.row else (self.column,)

    @property
    def element(self) -> ir.Expr:
        return tile_element(self.row, self.column) if self.row else self.column

    def corner(self, address: int) -> tuple[int, int]:
        """The row and column of the first of the 32 elements at a Dst address."""
        odd, line = address >> 1 & 1, address & ~3
        if not self.row:
            return 0, line * FACE + odd
        return line // TILE * FACE + line % FACE, (line & FACE) + odd

    @property
    def addresses(self) -> tuple[int, ...]:
        corners = {address: self.corner(address) for address in range(0, PAGE // FACE, 2)}
        return tuple(at for at, (row, column) in corners.items() if row < self.rows and column < self.columns)


@dataclass(frozen=True)
class Page:
    """The page of a block that starts at these indices."""

    memory: ir.Local
    at: tuple[ir.Expr, ...]
    transposed: bool = False


@dataclass(frozen=True)
class Gather:
    """A page that the unpacker's processor computes, element by element, for the variables in `counts`."""

    value: ir.Expr
    lanes: PageLanes
    counts: tuple[tuple[ir.Var, ir.Expr], ...]
    run: int = 1  # if more, the value is one load, and so many lanes in a row have adjacent elements


@dataclass(frozen=True)
class Ramp:
    """`start + down * row + across * column` in 32-bit integers, made in Dst. With no slope, `start` is any bits."""

    start: ir.Expr
    lanes: PageLanes
    down: int = 0
    across: int = 0


@dataclass(frozen=True)
class Scatter:
    """Elements that the packer's processor stores one by one, for the variables in `counts`."""

    memory: ir.Local
    indices: tuple[ir.Expr, ...]
    guarded: bool
    element: ir.Expr
    counts: tuple[tuple[ir.Var, ir.Expr], ...]
    run: int = 1  # so many lanes in a row go to adjacent elements


Source: TypeAlias = Page | Gather | Ramp | Literal["zeros"]
ZEROS: Source = "zeros"  # for all of a step's tiles or none
Sink: TypeAlias = Page | Scatter


@dataclass(frozen=True, slots=True, eq=False)
class Barrier(ir.TargetStatement):
    """The three processors wait for each other, so all earlier steps are complete."""


@dataclass(frozen=True, slots=True, eq=False)
class Fence(ir.TargetStatement):
    """What follows reads these, so the steps that wrote them must be complete."""

    memories: tuple[ir.Local, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Move(ir.TargetStatement):
    """A processor copies a matrix as it is held, in runs of 16. Both ends have such runs along their last dimension."""

    src: ir.Region
    dst: ir.Region


@dataclass(frozen=True, slots=True, eq=False)
class Open(ir.TargetStatement):
    """Start a step, with source n in tile n."""

    sources: tuple[Source, ...]
    wide: bool  # whether it takes all of Dst


@dataclass(frozen=True, slots=True, eq=False)
class Sweep(ir.TargetStatement):
    """Run the vector unit's `body` at each of some Dst addresses, which rise."""

    setup: tuple[int, ...]
    words: tuple[int, ...]
    addresses: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Multiply(ir.TargetStatement):
    """Add `a @ b` to the step's tiles, in row-major order. The regions are whole tiles, and only `b` may be turned."""

    a: ir.Region
    b: ir.Region
    phases: int


@dataclass(frozen=True, slots=True, eq=False)
class Close(ir.TargetStatement):
    """End a step, with tile n going to sink n. If `adding`, the packer adds it to the float32 page that is there."""

    sinks: tuple[Sink, ...]
    adding: bool = False


def page_of(region: ir.Region, row: ir.Expr | int, column: ir.Expr | int) -> Page:
    """One tile of a matrix, by its place among the tiles."""
    assert not isinstance(region.memory, ir.Tensor)
    at = ex.element(region, [ex.mul(row, TILE), ex.mul(column, TILE)])
    return Page(region.memory, at, region.axes[0] > region.axes[1])
