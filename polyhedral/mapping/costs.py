"""An analytical cost model of a plan: the busiest core's work, main memory's traffic, the busiest link."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from corelane.dataflow.analysis.accesses import straddles_sectors
from corelane.dataflow.machine.fabric import Link
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.mapping.schedule import Distribution
from corelane.polyhedral.mapping.space import Prefetch, Space
from corelane.polyhedral.mapping.traffic import TrafficModel
from corelane.polyhedral.model import counting

_LONGEST_DISTRIBUTION = 1 << 13  # with more blocks than this to distribute, uneven work evens out
_SECONDARY = 0.1  # the weight of the limits that do not bind, since they never overlap perfectly


@dataclass(frozen=True)
class Cost:
    """Times are in the mesh's cycles."""

    compute: float
    dram: float
    link: float
    read: float  # bytes
    balance: float  # the share of the mesh's time that is spent on blocks

    @property
    def cycles(self) -> float:
        limits = (self.compute, self.dram, self.link)
        return max(limits) + _SECONDARY * (sum(limits) - max(limits)) + 1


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
        self._work = space.work(values)
        self._profile = None if space.uneven is None else space.profile(space.uneven, values)
        self._lengths: dict[object, float] = {}

    def cost(self, plan: MappingPlan, routed: bool = False) -> Cost:
        """Unless `routed`, the busiest link is taken to be the one into a core."""
        schedule, traffic, machine = plan.schedule, self.traffic, self.machine
        paced = {reuse.lockstep for reuse in plan.reuses.values() if reuse.lockstep}
        blocks = 1.0  # on the busiest core, in units of the mean block
        for distribution in schedule.distributions:
            width = max((step.width for step in paced if step.axis in distribution.axes), default=1)
            blocks *= self._length(distribution, distribution.cores(schedule.grid), width)
        groups = Counter[tuple[int, int]]()
        read = traffic.direct_reads
        for prefetch, reuse in plan.reuses.items():
            nbytes = traffic.read(prefetch, reuse, schedule)
            groups[reuse.group(schedule)] += nbytes  # type: ignore[assignment]
            read += nbytes * (self._misses(prefetch, plan) if machine.shares_by_cache else 1)
        cores = schedule.grid[0] * schedule.grid[1]
        link = (sum(nbytes * h * w for (h, w), nbytes in groups.items()) + traffic.written) / cores
        if routed and not machine.shares_by_cache:
            link = max(link, *self.link_loads(plan).values(), 0.0)
        balance = math.prod(self.sizes) / machine.cores / blocks if blocks else 1.0
        dram = (read + traffic.written) / machine.dram_rate
        return Cost(blocks * self._work, dram, link / machine.link_rate, read, balance)

    def link_loads(self, plan: MappingPlan) -> dict[Link, float]:
        """The bytes that cross each link."""
        schedule, traffic, reuses = plan.schedule, self.traffic, plan.reuses.items()
        flows = [(reuse.group(schedule), False, traffic.read(prefetch, reuse, schedule)) for prefetch, reuse in reuses]
        flows += [((1, 1), False, traffic.direct_reads), ((1, 1), True, traffic.written)]
        loads: dict[Link, float] = {}
        for group, writing, nbytes in flows:
            for link, share in self.machine.link_loads(schedule.grid, group, writing).items() if nbytes else ():
                loads[link] = loads.get(link, 0.0) + share * nbytes
        return loads

    def _length(self, distribution: Distribution, cores: int, width: int) -> float:
        """The work of a distribution's busiest core, when runs of `width` cores wait for each other in every round."""
        count, uneven = distribution.size(self.sizes), self.space.uneven
        rounds = -(-count // cores)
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
            if distribution.style == "boustrophedon":
                table[1::2] = table[1::2, ::-1].copy()
            self._lengths[key] = float(table.reshape(rounds, -1, width).max(axis=2).sum(axis=0).max())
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
