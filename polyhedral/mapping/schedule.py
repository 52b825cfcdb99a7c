"""A schedule: which core runs each block, and in which round."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.polyhedral.mapping.space import Axis

Over: TypeAlias = Literal["rows", "columns", "cores", "time"]
Style: TypeAlias = Literal["cyclic", "boustrophedon", "blocked"]


@dataclass(frozen=True)
class Distribution:
    """Some axes, counted through as one number with the last fastest, and distributed over cores.

    They go over the grid's rows, its columns, all its cores as one line, or none, and take a loop of rounds to do so.
    "cyclic" gives a core every n-th number, "boustrophedon" turns round at the end of the line, and "blocked" gives it
    neighbouring ones. With a `band`, the last two axes are walked in bands, that many of the last but one at a time.
    """

    axes: tuple[int, ...]
    over: Over
    style: Style = "cyclic"
    band: int = 0

    def cores(self, grid: tuple[int, int]) -> int:
        return {"rows": grid[0], "columns": grid[1], "cores": grid[0] * grid[1], "time": 1}[self.over]

    def place(self, grid: tuple[int, int]) -> ir.Expr:
        """This core's place among those."""
        row, column = (ir.CoreIndex(axis) if grid[axis] > 1 else ex.ZERO for axis in (0, 1))
        line = ex.add(ex.mul(row, grid[1]), column)
        return {"rows": row, "columns": column, "cores": line, "time": ex.ZERO}[self.over]

    def count(self, axes: Sequence[Axis]) -> ir.Expr:
        return ex.product([axes[number].extent for number in self.axes])

    def size(self, sizes: Sequence[int]) -> int:
        return math.prod(sizes[number] for number in self.axes)

    def number(self, iteration: ir.Expr, rounds: ir.Expr, grid: tuple[int, int]) -> ir.Expr:
        """The number that this core takes in a round."""
        cores, place = self.cores(grid), self.place(grid)
        if self.style == "blocked":
            return ex.add(ex.mul(place, rounds), iteration)
        if self.style == "boustrophedon" and cores > 1:
            place = ex.where(ex.eq(ex.mod(iteration, 2), 0), place, ex.sub(cores - 1, place))
        return ex.add(ex.mul(iteration, cores), place)

    def digits(self, number: ir.Expr, axes: Sequence[Axis]) -> list[ir.Expr]:
        """The index along each of its axes."""
        extents = [axes[n].extent for n in self.axes]
        if self.band:
            extents[-2:] = [ex.mul(*extents[-2:])]
        digits = ex.unflattened(number, extents)
        if self.band:
            digits[-1:] = self._banded(digits[-1], *(axes[n].extent for n in self.axes[-2:]))
        return digits

    def _banded(self, number: ir.Expr, across: ir.Expr, along: ir.Expr) -> list[ir.Expr]:
        area = ex.mul(along, self.band)
        band, inside = ex.floordiv(number, area), ex.mod(number, area)
        rest = ex.mod(across, self.band)
        full = ex.TRUE if rest == ex.ZERO else ex.lt(band, ex.floordiv(across, self.band))
        offset, step = (ex.where(full, op(inside, self.band), op(inside, rest)) for op in (ex.mod, ex.floordiv))
        return [ex.add(ex.mul(band, self.band), offset), step]


@dataclass(frozen=True)
class Schedule:
    """`distributions` cover every axis once, and their loops nest in this order."""

    grid: tuple[int, int]
    distributions: tuple[Distribution, ...]
    share: bool = True
    lockstep: bool = True  # cores whose loops differ in length share too, and all load for as long as the longest
    resident: bool = True
