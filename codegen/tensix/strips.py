"""Pages that hold part of one row, as some of ttnn's tensors have. Data movers copy them a run at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.machine.paging import FACE, TILE, PageLayout, tile_element


@dataclass(frozen=True)
class Rows(PageLayout):
    """A page is `length` adjacent elements."""

    length: int

    def side(self, axis: int | None) -> int:
        return self.length if axis in self.axes else 1

    def element(self, at: Sequence[ir.Expr]) -> ir.Expr:
        return ex.mod(at[-1], self.length) if at else ex.ZERO

    def run(self, axis: int, at: ir.Expr) -> ir.Expr:
        return ex.sub(self.side(axis), ex.mod(at, self.side(axis)))


@dataclass(frozen=True)
class FirstRow(PageLayout):
    """A vector along the first row of some tiles."""

    def side(self, axis: int | None) -> int:
        return TILE

    def element(self, at: Sequence[ir.Expr]) -> ir.Expr:
        return tile_element(ex.ZERO, at[0]) if at else ex.ZERO

    def run(self, axis: int, at: ir.Expr) -> ir.Expr:
        return ex.sub(FACE, ex.mod(at, FACE))
