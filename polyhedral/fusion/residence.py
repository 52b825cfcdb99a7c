"""Intermediates in local memory: a temporary tensor is dealt out to the cores, block-cyclically, as shards.

    copy result -> h[by * 64 +: 64, bx * 64 +: 64]   ->   copy result -> h[by % 8, bx % 8, by // 8 * 64 +: 64, ..]

Its readers take their tiles from the cores that hold them, and share them as they would from main memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations, product
from typing import Literal, NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.sharding import LocalPlacement, Sharding, Stacked
from corelane.polyhedral.fusion.joining import common_grid
from corelane.polyhedral.fusion.stages import CORE, Stage, Touch
from corelane.polyhedral.fusion.storage import held_bytes
from corelane.polyhedral.model.constraints import System, instance
from corelane.polyhedral.model.rates import Rates
from corelane.polyhedral.model.relations import Solver


@dataclass(frozen=True)
class Cut:
    """An axis in units, which go to the cores in turn. A short last unit ends the shard, and so can be overhung."""

    axis: int
    size: int
    unit: int
    over: Literal["rows", "columns", "cores"]
    cores: int

    @property
    def count(self) -> int:
        return -(-self.size // self.unit)

    @property
    def _last_round(self) -> int:
        return -(-(self.count - 1) // self.cores) if self.size % self.unit else (self.count - 1) // self.cores

    @property
    def length(self) -> int:
        """Of a shard."""
        return self._last_round * self.unit + (self.size % self.unit or self.unit)

    def place(self, index: ir.Expr) -> ir.Expr:
        return ex.mod(ex.floordiv(index, self.unit), self.cores)

    def local(self, index: ir.Expr, facts: Facts) -> ir.Expr:
        """What lies outside the tensor lies outside the shard."""
        number, last = simplify(ex.floordiv(index, self.unit), facts), self.count - 1
        position = ex.floordiv(number, self.cores)
        if self._last_round != last // self.cores:
            position = ex.where(ex.eq(number, last), ex.index(self._last_round), position)
        position = ex.where(facts.le(number, last), position, ex.index(self._last_round + 1))
        return ex.add(ex.mul(position, self.unit), ex.mod(index, self.unit))

    def whole(self, place: int, local: int) -> int:
        """The index that has this `place` and `local`."""
        position, within = divmod(local, self.unit)
        number = position * self.cores + place
        return (min(number, self.count - 1) if position == self._last_round else number) * self.unit + within


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    cuts: tuple[Cut, ...]
    columns: int  # of the cores that hold any of it
    top: int  # their first row

    @property
    def shard(self) -> tuple[int, ...]:
        lengths = {cut.axis: cut.length for cut in self.cuts}
        return tuple(lengths.get(axis, size) for axis, size in enumerate(self.shape))

    @property
    def holders(self) -> int:
        return math.prod(min(cut.count, cut.cores) for cut in self.cuts)

    def owner(self, origin: Sequence[ir.Expr]) -> tuple[ir.Expr, ir.Expr]:
        places = {cut.over: cut.place(origin[cut.axis]) for cut in self.cuts}
        if "cores" in places:
            return ex.add(ex.floordiv(places["cores"], self.columns), self.top), ex.mod(places["cores"], self.columns)
        return ex.add(places.get("rows", ex.ZERO), self.top), places.get("columns", ex.ZERO)

    def pieces(self, region: ir.Region) -> dict[Cut, int]:
        """Along each cut, the units that a box has, if it has several."""
        return {cut: n for cut in self.cuts if (n := region.extents[cut.axis] // cut.unit) > 1}


@dataclass(frozen=True, slots=True, eq=False)
class Dealt(Stacked):
    """An intermediate's shards. Its `sharding` only sizes them, so reports name their elements by the `layout`."""

    layout: Layout = field(kw_only=True)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def whole_index(self, core: tuple[int, int], index: Sequence[int]) -> tuple[int, ...]:
        row = core[0] - self.layout.top
        places = {"rows": row, "columns": core[1], "cores": row * self.layout.columns + core[1]}
        whole = {cut.axis: cut.whole(places[cut.over], index[cut.axis]) for cut in self.layout.cuts}
        return tuple(whole.get(axis, at) for axis, at in enumerate(index))


class Resident(NamedTuple):
    layout: Layout
    nbytes: int  # on each core
    stays: bool  # each tile lies on the core that wrote it


class _Use(NamedTuple):
    region: ir.Region
    facts: Facts
    cores: float  # how many of them make such a transfer at once

    def suits(self, axis: int, unit: int) -> bool:
        """Whether the box is whole units along an axis, or lies within one."""
        small, large = sorted((unit, self.region.extents[axis]))
        return large % small == 0 and self.facts.divides(small, self.region.origin[axis])


def _end(s: ir.Stmt, tensor: ir.Tensor) -> ir.Region | None:
    ends = (s.src, s.dst) if isinstance(s, ir.Copy | ir.SharedLoad) else ()
    return next((end for end in ends if end.memory is tensor), None)


def _uses(tensor: ir.Tensor, stages: Sequence[Stage]) -> Iterator[_Use]:
    for stage in stages:
        for body in (body for body in stage.bodies.values() if tensor in walk.find(body, ir.Tensor)):
            facts = Facts.throughout(stage.kernel, stage.grid, body)
            for s in walk.statements(body):
                if region := _end(s, tensor):
                    group = ex.constant(ex.mul(s.group.rows, s.group.columns)) if isinstance(s, ir.SharedLoad) else 1
                    yield _Use(region, facts, math.prod(stage.grid) / (group or 1))


def _layouts(shape: tuple[int, ...], uses: Sequence[_Use], grid: tuple[int, int], top: int) -> Iterator[Layout]:
    def cuts(axis: int, over: Literal["rows", "columns", "cores"], cores: int) -> list[Cut]:
        extents = {use.region.extents[axis] for use in uses}
        units = (unit for unit in sorted({*extents, math.gcd(*extents)}) if unit < shape[axis] and cores > 1)
        return [Cut(axis, shape[axis], unit, over, cores) for unit in units if all(u.suits(axis, unit) for u in uses)]

    yield Layout(shape, (), 1, top)
    for axis in range(len(shape)):
        yield from (Layout(shape, (cut,), grid[1], top) for cut in cuts(axis, "cores", math.prod(grid)))
    for down, across in permutations(range(len(shape)), 2):
        pairs = product(cuts(down, "rows", grid[0]), cuts(across, "columns", grid[1]))
        yield from (Layout(shape, pair, grid[1], top) for pair in pairs)


def _stays(layout: Layout, stage: Stage, write: Touch, solver: Solver) -> bool:
    if not isinstance(region := write.access.node, ir.Region) or layout.pieces(region):
        return False
    system, at = System(), instance(write.program, write.access.nest)
    core = system.point("core", CORE, at)
    system.within(CORE, write.program.extents, at)
    system.reaches(write.access.nest, at)
    owners = system.relation(core, system.point("core", layout.owner(write.access.origin), at))
    return solver.distances(owners, 2) == [(stage.top, stage.top), (0, 0)]


def obstacle(tensor: ir.Tensor, stages: Sequence[Stage]) -> str:
    """Why a temporary tensor, which only these stages use, cannot lie in local memory of any size."""
    if None in map(ex.constant, tensor.shape):
        return "its size is known only at launch"
    if tensor.dtype.is_packed or not tensor.shape or ex.ZERO in tensor.shape:
        return "it is packed, empty or a scalar"
    singly = (t for stage in stages for t in stage.touches if t.access.tensor is tensor and not t.access.is_copy)
    return next((f"line {touch.access.statement.span.line} reaches it by element" for touch in singly), "")


def place(tensor: ir.Tensor, stages: Sequence[Stage], spare: int, machine: Rates, solver: Solver) -> Resident | None:
    """The quickest layout that fits. Each piece of a tile is a message, and the holders share the traffic."""
    shape, uses = tuple(ex.constant(size) or 0 for size in tensor.shape), list(_uses(tensor, stages))
    writers = [stage for stage in stages if tensor in stage.written]
    writes = [(s, t) for s in writers for t in s.touches if t.access.tensor is tensor and t.access.mode == "write"]

    def nbytes(layout: Layout) -> int:
        return held_bytes([ir.Buffer(tensor.name, tensor.dtype, layout.shard)], machine)

    def time(layout: Layout) -> float:
        messages = sum(math.prod(layout.pieces(use.region).values()) / use.region.nbytes for use in uses)
        crowding = sum(max(use.cores / layout.holders, 1) for use in uses)
        return messages * machine.message(0) + crowding / machine.link_rate

    grids = dict.fromkeys([*((stage.grid, stage.top) for stage in writers), (common_grid(stages), 0)])
    fitting = [layout for grid in grids for layout in _layouts(shape, uses, *grid) if nbytes(layout) <= spare]
    if not fitting:
        return None
    least = min(map(time, fitting))
    quickest = sorted((layout for layout in fitting if time(layout) <= 1.1 * least), key=nbytes)
    own = next((layout for layout in quickest if all(_stays(layout, *write, solver) for write in writes)), None)
    return Resident(own or quickest[0], nbytes(own or quickest[0]), own is not None)


def relocated(
    launch: ir.Launch, kernel: ir.Kernel, tensor: ir.Tensor, layout: Layout, names: Names
) -> tuple[ir.Launch, Stacked]:
    """The launch with shards in place of a tensor, and those shards."""
    first, *rest = layout.shard
    sharding = Sharding((math.prod(launch.grid) * first, *rest), LocalPlacement(0, 0, line=True), launch.grid)
    shape = tuple(map(ex.index, (*launch.grid, *layout.shard)))
    kept = {"overlapping": tensor.overlapping, "temporary": True, "sharding": sharding, "span": tensor.span}
    strides = ex.dense_strides(shape)
    shards = Dealt(tensor.name, tensor.dtype, shape, strides, LocalPlacement(0, 1), layout=layout, **kept)  # type: ignore[arg-type]

    def moved(body: ir.Body, facts: Facts) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in body:
            if isinstance(s, ir.Copy | ir.SharedLoad) and (region := _end(s, tensor)):
                result += _in_pieces(s, region, shards, layout, facts, names)
            else:
                result.append(walk.with_bodies(s, lambda inner: moved(inner, facts)))
        return tuple(result)

    programs = tuple(
        replace(p, body=moved(p.body, Facts.throughout(kernel, launch.grid, p.body)))
        if tensor in walk.find(p.body, ir.Tensor)
        else p
        for p in launch.programs
    )
    return replace(launch, programs=programs), shards


def _in_pieces(
    s: ir.Copy | ir.SharedLoad, far: ir.Region, shards: Stacked, layout: Layout, facts: Facts, names: Names
) -> ir.Body:
    near = s.dst if far is s.src else s.src
    loops, shape, starts, origin = [], list(far.shape), list(near.origin), list(far.origin)
    for cut, count in layout.pieces(far).items():
        dimension, piece = far.axes.index(cut.axis), ir.Var(names.fresh("piece"))
        facts.enter(ir.Map((piece,), (count,), ()))
        loops.append((piece, count))
        shape[dimension] = cut.unit
        for indices, axis in ((starts, near.axes[dimension]), (origin, cut.axis)):
            indices[axis] = ex.add(indices[axis], ex.mul(piece, cut.unit))
    local = {cut.axis: cut.local(origin[cut.axis], facts) for cut in layout.cuts}
    place = (*layout.owner(origin), *(local.get(axis, at) for axis, at in enumerate(origin)))
    place = tuple(affine.collected(simplify(at, facts)) for at in place)
    ends = (
        ir.Region(shards, place, tuple(shape), tuple(axis + 2 for axis in far.axes)),
        replace(near, origin=tuple(starts), shape=tuple(shape)),
    )
    s = replace(s, src=ends[far is not s.src], dst=ends[far is s.src])
    if loops and isinstance(s, ir.Copy) and s.transfer is None:  # all the pieces are in flight together
        transfer = ir.Transfer(names.fresh(f"{shards.name}_pieces"), span=s.span)
        return *walk.loop_nest(loops, (replace(s, transfer=transfer),), s.span), ir.Await(transfer, span=s.span)
    return walk.loop_nest(loops, (s,), s.span)
