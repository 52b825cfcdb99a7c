"""A schedule: which core runs each block, and in which round."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import affine
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.machine.fabric import Core
from corelane.polyhedral.model.axes import Axis
from corelane.polyhedral.model.routes import Placement, Reads, Sender

Over: TypeAlias = Literal["rows", "columns", "cores", "time"]
Style: TypeAlias = Literal["cyclic", "boustrophedon", "blocked", "aligned"]


@dataclass(frozen=True)
class Distribution:
    """Some axes, counted through as one number with the last fastest, and distributed over cores.

    They go over the grid's rows, its columns, all its cores as one line, or none, and take a loop of rounds to do so.
    "cyclic" gives a core every n-th number, "boustrophedon" turns round at the end of the line, and "blocked" gives it
    neighbouring ones. With a `band`, the last two axes are walked in bands, that many of the last but one at a time.
    "aligned" gives it those whose tiles start in its shard: tiles are `stride` apart, and shards `steps` apart.
    """

    axes: tuple[int, ...]
    over: Over
    style: Style = "cyclic"
    band: int = 0
    mirrored: bool = False  # places are counted from the last core, which turns round what neighbours send
    stride: int = 0
    steps: tuple[int, int] = (0, 0)  # from one row of cores to the next, and from one column

    def cores(self, grid: tuple[int, int]) -> int:
        return {"rows": grid[0], "columns": grid[1], "cores": grid[0] * grid[1], "time": 1}[self.over]

    def place(self, grid: tuple[int, int]) -> ir.Expr:
        """This core's place among those."""
        row, column = (ir.CoreIndex(axis) if grid[axis] > 1 else ex.ZERO for axis in (0, 1))
        line = ex.add(ex.mul(row, grid[1]), column)
        place = {"rows": row, "columns": column, "cores": line, "time": ex.ZERO}[self.over]
        return ex.sub(self.cores(grid) - 1, place) if self.mirrored else place

    def peer(self, distance: ir.Expr, grid: tuple[int, int], wraps: bool = False) -> ir.Cores:
        """The core that is this many places further on."""
        own = replace(self, mirrored=False).place(grid)
        at = affine.collected((ex.sub if self.mirrored else ex.add)(own, distance))
        at = ex.mod(at, self.cores(grid)) if wraps else at
        if self.over == "cores" and 1 not in grid:
            return ir.Cores(ex.floordiv(at, grid[1]), ex.mod(at, grid[1]))
        return ir.Cores(at, HERE[1]) if self.over == "rows" or grid[1] == 1 else ir.Cores(HERE[0], at)

    def cores_at(self, place: int, grid: tuple[int, int]) -> list[Core]:
        at = self.cores(grid) - 1 - place if self.mirrored else place
        if self.over == "cores":
            return [divmod(at, grid[1])]
        return [(at, n) for n in range(grid[1])] if self.over == "rows" else [(n, at) for n in range(grid[0])]

    def pairs(self, target: Callable[[int], int], grid: tuple[int, int]) -> tuple[tuple[Core, Core], ...]:
        """Each core with the one at its `target` place, if that is another of the distribution's."""
        places = range(self.cores(grid))
        moves = ((place, to) for place in places if (to := target(place)) != place and to in places)
        return tuple(pair for ends in moves for pair in zip(*(self.cores_at(at, grid) for at in ends), strict=True))

    def has_neighbour(self, place: ir.Expr, distance: int, grid: tuple[int, int], axes: Sequence[Axis]) -> ir.Expr:
        """Whether the core before or after a place has the block before or after its own, along the fastest axis."""
        axis, cores = axes[self.axes[-1]], self.cores(grid)
        if distance < 0:
            return ex.all_of(ex.lt(0, place), ex.lt(0, axis.var) if len(self.axes) > 1 else ex.TRUE)
        return ex.all_of(ex.lt(place, cores - 1), ex.lt(axis.var, affine.collected(ex.sub(axis.extent, 1))))

    def rectangle(self, run: int, grid: tuple[int, int]) -> int:
        """The widest groups that are rectangles of cores, and lie within runs of this many places."""
        width = math.gcd(run, self.cores(grid))
        return width if self.over != "cores" or width % grid[1] == 0 else math.gcd(width, grid[1])

    def spacing(self, axis: int, axes: Sequence[Axis]) -> int | None:
        """The places from one block to the next along one of its axes, unless a dynamic size decides that."""
        return ex.constant(ex.product([axes[n].extent for n in self.axes[self.axes.index(axis) + 1 :]]))

    def count(self, axes: Sequence[Axis]) -> ir.Expr:
        return ex.product([axes[number].extent for number in self.axes])

    def size(self, sizes: Sequence[int]) -> int:
        return math.prod(sizes[number] for number in self.axes)

    def _shard(self, count: ir.Expr, core: Sequence[int | ir.Expr]) -> tuple[ir.Expr, ir.Expr]:
        """The first number of a core in an aligned distribution, and the one after its last."""
        start, end = ex.index(0), count
        for at, step in zip(core, self.steps, strict=True):
            if step:
                start = ex.add(start, ex.mul(at, step))
                end = ex.minimum(end, ex.cdiv(ex.add(start, step), self.stride))
        return affine.quotient(start, self.stride) or ex.cdiv(start, self.stride), end

    def runs(self, count: int, grid: tuple[int, int]) -> list[range]:
        """Each place's numbers in a blocked or an aligned distribution."""
        places, length = range(self.cores(grid)), -(-count // self.cores(grid))
        if self.style != "aligned":
            return [range(count)[place * length :][:length] for place in places]
        ends = (self._shard(ex.index(count), self.cores_at(place, grid)[0]) for place in places)
        return [range(ex.constant(start) or 0, ex.constant(end) or 0) for start, end in ends]

    def rounds(self, count: ir.Expr, grid: tuple[int, int]) -> ir.Expr:
        if self.style == "aligned":
            return ex.index(max(map(len, self.runs(ex.constant(count) or 0, grid))))
        return ex.cdiv(count, self.cores(grid))

    def end(self, count: ir.Expr, grid: tuple[int, int]) -> ir.Expr:
        """This core is idle in the rounds whose number is not below this."""
        return self._shard(count, HERE)[1] if self.style == "aligned" else count

    def number(self, iteration: ir.Expr, rounds: ir.Expr, grid: tuple[int, int]) -> ir.Expr:
        """The number that this core takes in a round."""
        cores, place = self.cores(grid), self.place(grid)
        if self.style == "aligned":
            return ex.add(self._shard(ex.ZERO, HERE)[0], iteration)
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
    forward: bool = False  # a group passes a tile from core to core
    exchange: bool = False  # neighbours pass each other halos, and tiles that they have just used
    corner: Core = (0, 0)  # of the grid in the mesh
    senders: tuple[Sender, ...] = ()
    repeated: tuple[int, ...] = ()  # with private memories, the mesh's axes along which all cores run the same blocks
    at_ends: bool = False  # senders are at the ends of their groups, and not on a diagonal

    @property
    def placement(self) -> Placement:
        return Placement(self.grid, self.corner)

    def reads(self, group: tuple[int, int], network: int = 0) -> Reads:
        return Reads(group, self.forward, self.senders, self.at_ends, network)

    def holding(self, axis: int) -> Distribution:
        return next(each for each in self.distributions if axis in each.axes)


def schedule_from(fields: Any) -> Schedule:
    """The reverse of `astuple`, after a trip through JSON."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    grid, distributions, *rest = frozen(fields)
    return Schedule(grid, tuple(Distribution(*each) for each in distributions), *rest)
