"""An analytical cost model of a plan: the busiest core's work, main memory's traffic, the busiest link."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from corelane.dataflow.analysis.accesses import straddles_sectors
from corelane.dataflow.ir.ports import Port
from corelane.polyhedral.mapping import banks
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.mapping.schedule import Distribution
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.mapping.traffic import TrafficModel
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.prefetches import Prefetch
from corelane.polyhedral.model.routes import Flow, Loads, Messages, Reads, Writes, add, guessed_tree

_LONGEST_DISTRIBUTION = 1 << 13  # with more blocks than this to distribute, uneven work evens out
_IN_STEP = 0.8  # the power of a conflict that is left, since cores drift apart
_SECONDARY = 0.1  # the weight of the limits that do not bind, since they never overlap perfectly


class Pipeline(NamedTuple):
    reader: float  # the time for which the busiest reader awaits its transfers, if nothing is in their way
    steps: float  # how often it hands tiles to the compute program
    last: float  # the share of all traffic that is written after the last step
    sharing: float = 0.0  # the part of the reader's time that goes to multicasts
    queues: bool = True  # its time leaves out the waits for banks and links


@dataclass(frozen=True)
class Cost:
    """Times are in the mesh's cycles."""

    compute: float
    dram: float
    link: float
    read: float  # bytes
    balance: float  # the share of the mesh's time that is spent on blocks
    serial: float = 0.0  # that nothing overlaps, such as combining partial results
    pipeline: Pipeline | None = None  # on a mesh without caches

    @property
    def waits(self) -> float:
        return self.serial + (self.pipeline.reader if self.pipeline else 0.0)

    @property
    def cycles(self) -> float:
        if self.pipeline is None:
            limits = (self.compute, self.dram, self.link)
            return max(limits) + _SECONDARY * (sum(limits) - max(limits)) + self.serial + 1
        # A transfer queues for banks and links while its reader waits, so those times add up in part. All groups
        # multicast at about the same time, and the banks are idle meanwhile.
        (reader, steps, last, sharing, queues), shared = self.pipeline, math.hypot(self.dram, self.link)
        moving = sharing + math.cbrt((reader - sharing) ** 3 + (shared * (1 - last)) ** 3)
        moving = moving if queues else max(reader, self.dram, self.link) + _SECONDARY * self.link
        overlapped = math.sqrt(math.hypot(moving**2, self.compute**2))
        return overlapped + min(moving, self.compute) / steps + shared * last + self.serial + 1

    def spread(self, share: float, dram: float, serial: float) -> Cost:
        """Roughly, if the busiest core had only this share of its work."""
        line = self.pipeline
        line = line and line._replace(
            reader=line.reader * share, steps=max(line.steps * share, 1), sharing=line.sharing * share
        )
        return replace(
            self, compute=self.compute * share, dram=dram, link=self.link * share, serial=serial, pipeline=line
        )


def paired_bytes(plan: MappingPlan) -> int:
    """Of the tiles that neighbours on a GPU both load, those whose rows straddle sectors, where multicast pays."""
    lines = (each for each in plan.schedule.distributions if each.over == "cores" and plan.space.machine.oversubscribes)
    fastest = {line.axes[-2 if line.band else -1] for line in lines}
    return sum(p.ring.slot_bytes for p in plan.reuses if fastest & p.fixed and straddles_sectors(p.access.tensor))


class CostModel:
    """For one set of values of the scalars."""

    def __init__(self, space: Space, values: counting.Values) -> None:
        self.space, self.machine, self.traffic = space, space.machine, TrafficModel(space, values)
        self.sizes = self.traffic.sizes
        (self._work, merges), self._cut = space.work(values), space.cut_bytes(values)
        self.merging = 0.0  # the time in which one block's partial results are combined, which nothing overlaps
        if split := space.split:
            self._work -= merges
            self.merging = merges + split.levels * sum(self.machine.hop(b.nbytes) for b in split.reduction.combiners)
        self._profile = None if space.uneven is None else space.profile(space.uneven, values)
        self._costs: dict[object, Cost] = {}
        self._lengths: dict[object, float] = {}

    def cost(self, plan: MappingPlan, routed: bool = False) -> Cost:
        """Unless `routed`, the busiest link is taken to be the one into a core."""
        key = plan.schedule, routed, *plan.reuses.values()
        if key not in self._costs:
            self._costs[key] = self._cost(plan, routed)
        return self._costs[key]

    def blocks(self, plan: MappingPlan) -> float:
        """The work of the busiest core, in units of the mean block."""
        paced, blocks = {reuse.lockstep for reuse in plan.reuses.values() if reuse.lockstep}, 1.0
        for distribution in plan.schedule.distributions:
            width = max((step.width for step in paced if step.axis in distribution.axes), default=1)
            blocks *= self._length(distribution, plan.schedule.grid, width)
        return blocks

    def _cost(self, plan: MappingPlan, routed: bool) -> Cost:
        schedule, traffic, machine, blocks = plan.schedule, self.traffic, self.machine, self.blocks(plan)
        read, received = traffic.direct_reads, {}
        for prefetch, reuse in plan.reuses.items():
            nbytes = traffic.read(prefetch, reuse, schedule)
            received[prefetch] = traffic.read(prefetch, reuse.alone, schedule) * math.prod(reuse.group(schedule))
            read += nbytes * (self._misses(prefetch, plan) if machine.shares_by_cache else 1)
        cores, count = schedule.grid[0] * schedule.grid[1], max(math.prod(self.sizes), 1)
        link = (sum(received.values()) + traffic.written) / cores
        if split := self.space.split:  # the first part alone does what comes before and after the loop
            own = {p: n * traffic.at_roots(p.access) / (traffic.unshared(p) or 1) for p, n in received.items()}
            received = {prefetch: nbytes * split.parts for prefetch, nbytes in own.items()}
            link = (sum(own.values()) + traffic.direct_at_roots()) * split.parts * blocks / count
        if routed and not machine.shares_by_cache:
            link = max(link, machine.routes.busiest(self.link_loads(plan))[1])
        balance = math.prod(self.sizes) / machine.cores / blocks if blocks else 1.0
        dram = (read + traffic.written) / machine.dram_rate
        if routed and machine.is_paged:
            dram += self._conflicts(plan) / machine.dram_rate
        serial = blocks * self.merging
        cost = Cost(blocks * self._work, dram, link / machine.link_rate, read, balance, serial)
        if machine.has_caches:
            return cost
        tiles = {
            p: nbytes * blocks / count / self._padding(plan, p) / plan.rings[p.ring].slot_bytes
            for p, nbytes in received.items()
        }
        reader, sharing, fill = self._reading(plan, tiles, routed)
        reader += blocks * self._cut / machine.link_rate
        in_loops = any(access.mode == "write" and access.loops for access in self.space.copies)
        steps = max(1.0, blocks, *tiles.values())
        last = traffic.written / (read + traffic.written or 1) / (steps if in_loops and not split else max(blocks, 1))
        return replace(cost, serial=serial + fill, pipeline=Pipeline(reader, steps, last, sharing))

    def _conflicts(self, plan: MappingPlan) -> float:
        """The bytes that could have moved while banks were idle."""
        space, traffic, count = self.space, self.traffic, len(self.machine.mesh.fabric.banks)
        blocks = banks.first_blocks(space, plan.schedule, traffic.values)
        moved = [(p.access, traffic.read(p, r, plan.schedule)) for p, r in plan.reuses.items() if r.level is None]
        writes = [access for access in space.copies if access.mode == "write" and not isinstance(access.tensor, Port)]
        moved += [(access, traffic.written / len(writes)) for access in writes]
        return sum(nbytes * (banks.crowding(access, blocks, count) ** _IN_STEP - 1) for access, nbytes in moved)

    def _padding(self, plan: MappingPlan, prefetch: Prefetch) -> float:
        """How many times as many tiles arrive because cores that have no block in the last round take them too."""
        reuse, factor = plan.reuses[prefetch], 1.0
        for level, (distribution, width) in enumerate(zip(plan.schedule.distributions, reuse.widths, strict=True)):
            size, cores = distribution.size(self.sizes), distribution.cores(plan.schedule.grid)
            if size and (width == cores or (reuse.level is not None and level >= reuse.level)):
                factor *= -(-size // cores) * cores / size
        return factor

    def _on_second_network(self, plan: MappingPlan) -> list[Prefetch]:
        """A chip with pages gives every other multicast of the innermost loop to a second reader."""
        schedule = plan.schedule
        if not self.machine.is_paged or schedule.forward or self.space.split or self.machine.mesh.fabric.networks < 2:
            return []
        shared = {p: reuse for p, reuse in plan.reuses.items() if reuse.group(schedule) != (1, 1)}
        depths = {
            p: reuse.level - len(schedule.distributions) if reuse.level is not None else len(p.access.loops)
            for p, reuse in shared.items()
        }
        return [prefetch for prefetch, depth in depths.items() if depth == max(depths.values())][1::2]

    def _reading(self, plan: MappingPlan, tiles: dict[Prefetch, float], routed: bool) -> tuple[float, float, float]:
        """A reader's time for these numbers of tiles, its part in multicasts, and the time when nothing else happens.

        It awaits each load before it starts the next, except that those with other cores in one loop go together.
        """
        machine, schedule = self.machine, plan.schedule
        delays, sharing = defaultdict[object, float](float), defaultdict[object, float](float)
        moving, fill, kept, second = [0.0, 0.0], 0.0, 0.0, self._on_second_network(plan)
        for prefetch, reuse in plan.reuses.items():
            tile, group, delay = plan.rings[prefetch.ring].slot_bytes, reuse.group(schedule), machine.access
            multicast = 0.0
            if reuse.halos:
                phases = sum(-(-prefetch.access.extents[halo.axis] // halo.stride) - 1 for halo in reuse.halos)
                delay += phases * machine.message(0)
            elif reuse.relay:
                delay = machine.message(tile)
            elif group != (1, 1):
                flow = schedule.reads(group, prefetch in second)
                tree = machine.routes.tree(schedule.placement, flow) if routed else guessed_tree(schedule.grid, flow)
                if schedule.forward:
                    delay += machine.message(tile, tree.slowdown) + machine.message(0)
                    fill = max(fill, machine.message(tile) * (sum(group) - 3))
                else:
                    delay += (multicast := machine.multicast(tile, tree))
            if reuse.level is not None:  # its one slot is loaded only when the last use is over, and before the next
                kept += tiles[prefetch] * (delay + tile / machine.link_rate)
                continue
            together = reuse.exchanges or group != (1, 1)
            batch = tuple(loop.var for loop in prefetch.access.loops) if together else prefetch
            delays[batch] = max(delays[batch], tiles[prefetch] * delay)
            sharing[batch] = max(sharing[batch], tiles[prefetch] * multicast)
            moving[prefetch in second] += tiles[prefetch] * tile / machine.link_rate
        return sum(delays.values()) + max(moving), sum(sharing.values()), fill + kept

    def flows(self, plan: MappingPlan) -> Iterator[tuple[Flow, float]]:
        """All that moves, with its bytes."""
        schedule, traffic, grid, space = plan.schedule, self.traffic, plan.schedule.grid, self.space
        second = self._on_second_network(plan)
        for prefetch, reuse in plan.reuses.items():
            read = traffic.read(prefetch, reuse, schedule)
            yield schedule.reads(reuse.group(schedule), prefetch in second), read
            moves = [(halo.level, 1, False) for halo in reuse.halos]
            moves += [(reuse.relay.level, -reuse.relay.distance, reuse.relay.wraps)] if reuse.relay else []
            for level, distance, wraps in moves:
                distribution = schedule.distributions[level]
                turn = distribution.cores(grid) if wraps else 1 << 30
                pairs = distribution.pairs(lambda place: (place + distance) % turn, grid)  # noqa: B023
                yield Messages(pairs), (traffic.read(prefetch, reuse.alone, schedule) - read) / len(moves)
        yield Reads(), traffic.direct_reads
        if space.split is None or space.part is None:
            yield Writes(), traffic.written
            return
        distribution, parts = schedule.holding(space.part), space.split.parts
        spacing = distribution.spacing(space.part, space.axes) or 1
        roots = (place for place in range(distribution.cores(grid)) if place // spacing % parts == 0)
        yield Writes(tuple(core for place in roots for core in distribution.cores_at(place, grid))), traffic.written
        yield from self.partials(plan)

    def partials(self, plan: MappingPlan) -> Iterator[tuple[Flow, float]]:
        """The partial results that go up a split reduction's tree."""
        space, grid = self.space, plan.schedule.grid
        if space.split is None or space.part is None:
            return
        distribution, parts = plan.schedule.holding(space.part), space.split.parts
        spacing = distribution.spacing(space.part, space.axes) or 1
        parents = distribution.pairs(lambda place: place - ((part := place // spacing % parts) & -part) * spacing, grid)
        partial = sum(buffer.nbytes for buffer in space.split.reduction.combiners)
        yield Messages(parents, by_writer=True), partial * math.prod(self.sizes) * (1 - 1 / parts)

    def link_loads(self, plan: MappingPlan) -> Loads:
        """The bytes that cross each link."""
        loads: Loads = {}
        for flow, nbytes in self.flows(plan):
            add(loads, self.machine.routes.shares(plan.schedule.placement, flow) if nbytes else {}, nbytes)
        return loads

    def _length(self, distribution: Distribution, grid: tuple[int, int], width: int) -> float:
        """The work of a distribution's busiest core, when runs of `width` cores wait for each other in every round."""
        count, uneven, cores = distribution.size(self.sizes), self.space.uneven, distribution.cores(grid)
        rounds = max(map(len, distribution.runs(count, grid))) if distribution.stride else -(-count // cores)
        is_short = 0 < count <= _LONGEST_DISTRIBUTION
        if self._profile is None or uneven is None or uneven not in distribution.axes or not is_short:
            return rounds
        key = distribution, cores, width
        if key not in self._lengths:
            number = self.space.axes[uneven].var
            digit = distribution.digits(number, self.space.axes)[distribution.axes.index(uneven)]
            places = counting.evaluate(digit, {**self.traffic.values, number: np.arange(count)})
            work = np.zeros(rounds * cores)
            work[:count] = np.interp(places, np.linspace(0, self.sizes[uneven] - 1, len(self._profile)), self._profile)
            table = work.reshape(cores, rounds).T if distribution.style == "blocked" else work.reshape(rounds, cores)
            if distribution.style == "aligned":
                table = np.array([[work[run.start : run.stop].sum() for run in distribution.runs(count, grid)]])
            elif distribution.style == "boustrophedon":
                table[1::2] = table[1::2, ::-1].copy()
            self._lengths[key] = float(table.reshape(len(table), -1, width).max(axis=2).sum(axis=0).max())
        return self._lengths[key]

    def _misses(self, prefetch: Prefetch, plan: MappingPlan) -> float:
        """The share of a load's bytes that reach main memory, if the blocks that run together share a cache."""
        share = 1.0
        for distribution in plan.schedule.distributions:
            digits = [(number, self.sizes[number]) for number in distribution.axes]
            if distribution.band:
                (across, size), along = digits[-2:]
                digits[-2:] = [(across, -(-size // distribution.band)), along, (across, min(distribution.band, size))]
            together = 1.0 if distribution.style == "blocked" else float(distribution.cores(plan.schedule.grid))
            for number, size in reversed(digits):
                spanned = min(together, max(size, 1))
                together /= spanned
                share /= spanned if number in prefetch.fixed or number in prefetch.trends else 1
        return share
