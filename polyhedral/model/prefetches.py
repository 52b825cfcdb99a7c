"""Reuse analysis: how each load's tile moves from one block to the next, by composing its access with that step.

| along an axis, the tile             | is                   | and neighbouring cores can |
| stays                               | fixed                | multicast it, or keep it   |
| moves by less than its size         | a sliding window     | exchange halos             |
| is what the next block had just now | shifted in time      | pass it on                 |
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import Format
from corelane.dataflow.ir.tile import Pipelined
from corelane.polyhedral.model import polyhedra
from corelane.polyhedral.model.accesses import Guard, NestAccess, NestLoop, control
from corelane.polyhedral.model.axes import Grid
from corelane.polyhedral.model.panels import Panel, find_panel
from corelane.polyhedral.model.relations import Bounds, Solver

_STILL = (0, 0)
_MOST_HOPS = 4  # a halo that is wider than a window's stride comes from several cores away


class Slide(NamedTuple):
    """The next block's tile starts `stride` elements further along one axis of the tensor, and overlaps this one."""

    axis: int
    stride: int


class Skew(NamedTuple):
    """The block at this `distance`, 1 or -1, read the same tile one iteration earlier."""

    distance: int
    wraps: bool  # the first and the last block are such neighbours too


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A load that the reader does. Its `access` is in terms of the axes, and the rest is by their numbers."""

    ring: ir.Ring
    access: NestAccess
    fixed: frozenset[int] = frozenset()  # along these axes, blocks read the same tiles at the same steps
    # Or do so for as long as they loop: whether start and stop rise.
    trends: dict[int, dict[NestLoop, tuple[bool, bool]]] = field(default_factory=dict)
    slides: dict[int, Slide] = field(default_factory=dict)
    skews: dict[int, Skew] = field(default_factory=dict)
    panel: Panel | None = None
    is_static: bool = False  # no data decides it, and nothing writes its tensor

    @property
    def stages(self) -> int:
        asked = [loop.statement.stages for loop in self.access.loops if isinstance(loop.statement, Pipelined)]
        return next((stages for stages in reversed(asked) if stages > 0), 0)


class ReuseAnalysis:
    """For one static load, given in terms of the axes."""

    def __init__(self, grid: Grid, access: NestAccess, solver: Solver) -> None:
        self.grid, self.access, self.solver, self.domain = grid, access, solver, grid.domain
        self.given = (*grid.block.scalars, *(loop.var for loop in (*self.domain, *access.loops)))

    def prefetch(self, slot: ir.Slot, has_links: bool) -> Prefetch:
        """Without links between cores, nothing is gained by knowing more than the fixed axes."""
        access, fixed, trends, slides, skews = self.access, set(), {}, {}, {}
        guards = [level.condition for level in access.nest if isinstance(level, Guard)]
        for number, axis in enumerate(self.domain):
            forward = {axis: ex.add(axis.var, 1)}
            if any(move != _STILL for move in self._moves(forward, guards)):
                continue
            tile = self._moves(forward, access.origin)
            bounds = {loop: self._moves(forward, list(control((loop,)))) for loop in access.loops}
            moving = {loop: moves for loop, moves in bounds.items() if set(moves) != {_STILL}}
            if all(move == _STILL for move in tile):
                slopes = {loop: trend for loop, moves in moving.items() if (trend := _trend(loop, moves))}
                if not moving:
                    fixed.add(number)
                elif len(slopes) == len(moving):
                    trends[number] = slopes
            elif has_links and not moving:
                if slide := self._slide(tile):
                    slides[number] = slide
                elif skew := self._skew(axis):
                    skews[number] = skew
        panel = find_panel(access, slot in self.grid.block.overrun) if fixed or access.loops else None
        return Prefetch(slot.ring, access, frozenset(fixed), trends, slides, skews, panel, is_static=True)

    def _moves(self, steps: dict[NestLoop, ir.Expr], values: tuple[ir.Expr, ...] | list[ir.Expr]) -> list[Bounds]:
        others = tuple(axis for axis in self.domain if axis not in steps)
        return polyhedra.distances(self.solver, steps, values, self.given, others)

    def _slide(self, tile: list[Bounds]) -> Slide | None:
        (axis, (least, most)), *others = ((axis, move) for axis, move in enumerate(tile) if move != _STILL)
        if others or least is None or least != most or isinstance(self.access.tensor.dtype, Format):
            return None
        return Slide(axis, least) if 0 < least < self.access.extents[axis] <= least * (_MOST_HOPS + 1) else None

    def _skew(self, axis: NestLoop) -> Skew | None:
        """Over the innermost loop, if the load is made in every iteration of it."""
        loop = self.access.nest[-1] if self.access.nest else None
        if not isinstance(loop, NestLoop) or loop.step != ex.ONE or (loop.values is not None and len(loop.values) < 2):
            return None
        mixed = all(loop.var in used for used in map(walk.variables, self.access.origin) if axis.var in used)

        def repeats(neighbour: ir.Expr) -> bool:
            return set(self._moves({axis: neighbour, loop: ex.sub(loop.var, 1)}, self.access.origin)) == {_STILL}

        for distance in (1, -1) if mixed else ():
            if repeats(neighbour := ex.add(axis.var, distance)):
                return Skew(distance, axis.values is not None and repeats(ex.mod(neighbour, axis.stop)))
        return None


def _trend(loop: NestLoop, moves: list[Bounds]) -> tuple[bool, bool] | None:
    """Whether a loop's start and its stop rise or fall along an axis, if each does only one of those."""

    def rises(least: int | None, most: int | None) -> bool | None:
        return True if least is not None and least >= 0 else False if most is not None and most <= 0 else None

    start, stop = rises(*moves[0]), rises(*moves[1])
    return None if start is None or stop is None or loop.step != ex.ONE else (start, stop)
