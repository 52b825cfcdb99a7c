"""Reuse analysis: the cores that share each load, how long its tiles stay, and the depth of its ring."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.ports import Port
from corelane.dataflow.machine import paging
from corelane.polyhedral.mapping.schedule import Distribution, Schedule
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.model.accesses import NestLoop
from corelane.polyhedral.model.prefetches import Prefetch

_PANEL_SHARE = 0.5  # of local memory, beyond which no panel is added: a target may pad or widen what it holds
_BYTES_AHEAD = 128 << 10  # of tiles, which keep the compute program busy while its reader does something else


class Lockstep(NamedTuple):
    """Runs of `width` neighbours on an axis share a load although their loops differ in length."""

    axis: int
    width: int


class Halo(NamedTuple):
    """Along the distribution at `level`, windows overlap on one `axis` of the tensor, and start `stride` apart."""

    level: int
    axis: int
    stride: int


class Relay(NamedTuple):
    """Along the distribution at `level`, a core takes each tile from the one at this `distance`, which just had it."""

    level: int
    distance: int
    wraps: bool


@dataclass(frozen=True)
class Reuse:
    widths: tuple[int, ...]  # for each distribution, how many neighbouring cores share the load
    lockstep: Lockstep | None = None
    level: int | None = None  # if its tiles are resident, how many distributions' loops surround their loading
    halos: tuple[Halo, ...] = ()
    relay: Relay | None = None

    @property
    def exchanges(self) -> bool:
        return bool(self.halos or self.relay)

    @property
    def alone(self) -> Reuse:
        """Without what neighbours give."""
        return replace(self, halos=(), relay=None) if self.exchanges else self

    def group(self, schedule: Schedule) -> tuple[int, int]:
        """The rows and columns of a group of cores."""
        width = {each.over: n for each, n in zip(schedule.distributions, self.widths, strict=True)}
        line = width.get("cores", 1)
        columns = min(line, schedule.grid[1])
        return width.get("rows", line // columns), width.get("columns", columns)


def _width(
    space: Space, prefetch: Prefetch, distribution: Distribution, schedule: Schedule, lockstep: bool
) -> tuple[int, Lockstep | None]:
    """How many neighbouring cores of a distribution hold blocks that read the same tiles."""
    cores = distribution.cores(schedule.grid)
    if cores == 1 or prefetch.fixed.issuperset(distribution.axes):
        return cores, None
    if distribution.style == "blocked" or distribution.band:
        return 1, None
    last = distribution.axes[-1]
    if lockstep and last in prefetch.trends:
        width = (
            cores if len(distribution.axes) == 1 else distribution.rectangle(space.axes[last].size or 1, schedule.grid)
        )
        return width, Lockstep(last, width) if width > 1 else None
    run = 1
    for number in reversed(distribution.axes):
        if number not in prefetch.fixed or not (size := space.axes[number].size):
            break
        run *= size
    return distribution.rectangle(run, schedule.grid), None


def _with_neighbours(space: Space, prefetch: Prefetch, schedule: Schedule, alone: Reuse) -> Reuse:
    """What a load that no group shares can get from the cores that have the blocks beside its own."""
    halos: dict[int, Halo] = {}
    for level, distribution in enumerate(schedule.distributions):
        cores, last = distribution.cores(schedule.grid), distribution.axes[-1]
        if cores == 1 or distribution.style != "cyclic" or distribution.band:
            continue
        if skew := prefetch.skews.get(last):
            wraps = skew.wraps and len(distribution.axes) == 1 and space.axes[last].size == cores
            return replace(alone, relay=Relay(level, skew.distance, wraps))
        if slide := prefetch.slides.get(last):
            halos.setdefault(slide.axis, Halo(level, *slide))
    return replace(alone, halos=tuple(halos.values()))


def reuses(space: Space, schedule: Schedule) -> dict[Prefetch, Reuse]:
    """Each load's sharing, with none of them resident."""
    found: dict[Prefetch, Reuse] = {}
    paced: dict[ir.Stmt, Lockstep] = {}  # a loop can keep step with only one group
    for prefetch in space.prefetches:
        widths, chosen = [], None
        for distribution in schedule.distributions:
            width, lockstep = 1, None
            if schedule.share and not space.shards:  # there, the owners serve each group
                width, lockstep = _width(space, prefetch, distribution, schedule, schedule.lockstep and chosen is None)
            if lockstep:
                loops = [loop.statement for loop in prefetch.trends[lockstep.axis]]
                if all(paced.get(loop, lockstep) == lockstep for loop in loops):
                    paced |= dict.fromkeys(loops, chosen := lockstep)
                else:
                    width = 1
            widths.append(width)
        found[prefetch] = Reuse(tuple(widths), chosen)
        if schedule.exchange and math.prod(widths) == 1:
            found[prefetch] = _with_neighbours(space, prefetch, schedule, found[prefetch])
    return found


def residence(space: Space, prefetch: Prefetch, schedule: Schedule) -> int | None:
    """The outermost level at which a load's tiles could be loaded for all the loops inside it, if any."""
    if prefetch.panel is None:
        return None
    level = len(schedule.distributions)
    repeats = any(len(loop.values or ()) > 1 for loop in prefetch.access.loops if loop not in prefetch.panel.loops)
    repeats |= bool(prefetch.panel.layer) and bool(prefetch.fixed)  # one multicast for all of a filter's taps
    while level and prefetch.fixed.issuperset((distribution := schedule.distributions[level - 1]).axes):
        sizes = [space.axes[number].size for number in distribution.axes]
        repeats |= None in sizes or math.prod(filter(None, sizes)) > distribution.cores(schedule.grid)
        level -= 1
    return level if repeats else None


def hull(space: Space, prefetch: Prefetch, lockstep: Lockstep, loop: NestLoop) -> tuple[ir.Expr, ir.Expr]:
    """The earliest start and the latest stop of a loop among the blocks that keep step with this one."""
    axis = space.axes[lockstep.axis]
    start_rises, stop_rises = prefetch.trends[lockstep.axis][loop]
    first: ir.Expr = ex.mul(ex.floordiv(axis.var, lockstep.width), lockstep.width)
    if axis.size is not None and axis.size <= lockstep.width:
        first = ex.ZERO
    last = ex.add(first, lockstep.width - 1)
    if axis.size is None or axis.size % lockstep.width:
        last = ex.minimum(last, affine.collected(ex.sub(axis.extent, 1)))
    start = walk.substitute(loop.start, {axis.var: first if start_rises else last})
    return start, walk.substitute(loop.stop, {axis.var: last if stop_rises else first})


@dataclass(frozen=True)
class MappingPlan:
    """A schedule, and all that follows from it."""

    space: Space
    schedule: Schedule
    reuses: dict[Prefetch, Reuse]
    rings: dict[ir.Ring, ir.Ring]  # the ring that each copy ends up with; copies of one buffer may have the same
    nbytes: int  # of the first local memory

    def part_at(self, distance: ir.Expr) -> ir.Cores:
        """The core that has the part of this one's block which is so many parts further on."""
        part, schedule = self.space.part, self.schedule
        assert part is not None
        distribution = schedule.holding(part)
        return distribution.peer(ex.mul(distance, distribution.spacing(part, self.space.axes) or 1), schedule.grid)

    @property
    def fits(self) -> bool:
        """Whether it surely fits a core, also once a chip has padded its blocks and added its own."""
        mesh, rings, nbytes = self.space.machine.mesh, set(self.rings.values()), self.nbytes
        if mesh.tiled:
            held: list[ir.Ring | ir.Buffer] = [*rings, *walk.find(self.space.block.launch.body, ir.Buffer)]
            nbytes = sum(map(paging.storage_bytes, held)) + 2 * mesh.hardware.reserved_bytes
        return nbytes <= self.space.machine.capacity and len(rings) <= (mesh.max_rings or math.inf)


class _Wish(NamedTuple):
    """The ring that one copy would like."""

    ring: ir.Ring
    key: tuple[object, tuple[int, ...]]  # a kind and a slot's shape; wishes with one key get one ring
    depth: int
    asked: bool = False  # the depth is the program's `num_stages`


def _ahead(ring: ir.Ring) -> int:
    """The depth at which the compute program goes on while a frame is loaded, or a tile comes from far away."""
    return max(2, min(_BYTES_AHEAD // ring.slot_bytes, 8))


class Planner:
    """Fits rings and resident tiles into a core's memory. To `insist` keeps panels even where caches would."""

    def __init__(self, space: Space, insist: bool) -> None:
        self.space = space
        self._keeps_panels = insist or not space.machine.has_caches
        self._known: dict[object, tuple[dict[ir.Ring, ir.Ring], int]] = {}
        memories = space.machine.mesh.memories
        self._counted = {None, memories[0][0]} if len(memories) > 1 else None
        self._buffers = sum(self._bytes(b) for b in walk.find(space.block.launch.body, ir.Buffer))
        self._drains = {
            copy.src.memory.ring: bool(access.loops)
            for access in space.copies
            if isinstance(copy := access.statement, ir.Copy) and isinstance(copy.src.memory, ir.Slot)
            if copy.src.memory.ring not in space.prepared.slots.direct
        }

    def _bytes(self, memory: ir.Buffer | ir.Ring) -> int:
        return memory.nbytes if self._counted is None or memory.space in self._counted else 0

    def plan(self, schedule: Schedule) -> MappingPlan:
        space, machine = self.space, self.space.machine
        chosen = reuses(space, schedule)
        plan = self.fitted(schedule, chosen)
        panels = {prefetch: prefetch.panel for prefetch in space.prefetches if prefetch.panel and schedule.resident}
        for prefetch, panel in sorted(panels.items(), key=lambda item: math.prod(item[1].shape)):
            level = residence(space, prefetch, schedule)
            if level is None or (panel.loops and (chosen[prefetch].exchanges or not self._keeps_panels)):
                continue
            needs = prefetch.ring.dtype.nbytes(math.prod(panel.shape)) - plan.rings[prefetch.ring].nbytes
            if (shard := space.shards.get(prefetch.access.tensor)) and shard.sharding.axes != (None, None):
                needs *= 2  # its owner has a copy to send from
            if needs <= 0 or plan.nbytes + needs <= _PANEL_SHARE * machine.ring_capacity:
                trial = self.fitted(schedule, {**plan.reuses, prefetch: replace(chosen[prefetch], level=level)})
                plan = trial if trial.nbytes <= machine.capacity else plan
        return plan

    def fitted(self, schedule: Schedule, chosen: dict[Prefetch, Reuse]) -> MappingPlan:
        sizes = [axis.size for axis in self.space.axes]
        again = None in sizes or math.prod(filter(None, sizes)) > schedule.grid[0] * schedule.grid[1]
        # Rings depend only on which loads have the same group, and which are resident. Most schedules agree on that.
        groups = [reuse.widths for reuse in chosen.values()]
        key = again, *((groups.index(r.widths), r.level is None, r.relay is None) for r in chosen.values())
        if key not in self._known:
            kept = sum(prefetch.ring.slot_bytes for prefetch, reuse in chosen.items() if reuse.relay)
            self._known[key] = self._rings(list(self._wishes(chosen, again)), self._buffers + kept)
        return MappingPlan(self.space, schedule, chosen, *self._known[key])

    def _wishes(self, chosen: dict[Prefetch, Reuse], again: bool) -> Iterator[_Wish]:
        """A ring gets two slots if its copy repeats at short intervals. `again`: a core runs several blocks."""
        space, slots = self.space, self.space.prepared.slots
        short_blocks = again and not any(prefetch.access.loops for prefetch in space.prefetches)
        for prefetch, reuse in chosen.items():
            ring = prefetch.ring
            if reuse.level is None or prefetch.panel is None:
                kind = slots.buffers[ring], reuse.widths, ring in slots.direct
                depth = prefetch.stages or (2 if prefetch.access.loops or short_blocks else 1)
                if not prefetch.stages and prefetch.access.loops and space.machine.mesh.private_dram:
                    depth = _ahead(ring)
                is_partial = isinstance(prefetch.access.tensor, Port) and space.machine.oversubscribes
                depth = 1 if ring in slots.frames or is_partial else depth  # on a GPU, operands need the room more
                yield _Wish(ring, (kind, ring.shape), depth, asked=bool(prefetch.stages))
            else:
                yield _Wish(ring, (ring, prefetch.panel.shape), 1)
        for ring in slots.cuts:
            yield _Wish(ring, ((slots.buffers[ring], "cut"), ring.shape), _ahead(ring))
        for ring, in_loop in self._drains.items():
            yield _Wish(ring, (slots.buffers[ring], ring.shape), 2 if in_loop or short_blocks else 1)

    def _rings(self, wishes: Sequence[_Wish], buffers: int) -> tuple[dict[ir.Ring, ir.Ring], int]:
        """Each copy's ring, and the bytes in use."""
        machine, made = self.space.machine, dict[object, ir.Ring]()
        for wish in wishes:
            known = made.get(wish.key)
            depth = max(wish.depth, known.depth if known else 1)
            made[wish.key] = replace(known or wish.ring, shape=wish.key[1], depth=depth)
        asked = {wish.key for wish in wishes if wish.asked}
        nbytes = sum(map(self._bytes, made.values()))
        # Only what would not fit at all is worth the last overlap of a pipelined load.
        for limit, least in ((machine.capacity - buffers, 1), (machine.ring_capacity, 2)):
            while nbytes > limit:
                deep = [key for key, ring in made.items() if ring.depth > (least if key in asked else 1)]
                if not deep:
                    break
                key = max(deep, key=lambda key: (key not in asked, made[key].depth, made[key].slot_bytes))
                shallower = replace(made[key], depth=made[key].depth - 1)
                nbytes -= self._bytes(made[key]) - self._bytes(shallower)
                made[key] = shallower
        return {wish.ring: made[wish.key] for wish in wishes}, nbytes + buffers
