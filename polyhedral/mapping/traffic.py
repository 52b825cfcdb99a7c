"""The bytes that a plan moves to and from main memory, counted as a run counts them: without overhang."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.ports import Port
from corelane.polyhedral.mapping.reuse import Lockstep, Reuse, hull
from corelane.polyhedral.mapping.schedule import Schedule
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.accesses import Guard, Nest, NestAccess, NestLoop
from corelane.polyhedral.model.counting import Values
from corelane.polyhedral.model.prefetches import Prefetch


class TrafficModel:
    """For one set of values of the scalars. Unless `exact`, very long loops are sampled.

    The tensors that `without` names are not counted.
    """

    def __init__(self, space: Space, values: Values, exact: bool = False, without: Collection[str] = ()) -> None:
        self.space, self.values, self.exact, self._without = space, values, exact, without
        self.sizes = space.sizes(values)
        self._distinct: dict[object, float] = {}
        others = [space.grid.in_axes(access) for access in space.block.accesses if not access.is_copy]
        others += [access for access in space.copies if access.mode != "read"]
        self._direct = others
        moved = [(access.mode, self._bytes(access, space.domain + access.nest)) for access in others]
        self.direct_reads = sum(nbytes for mode, nbytes in moved if mode != "write")
        self.written = sum(nbytes for mode, nbytes in moved if mode != "read")
        by_element = (each for each, access in zip(moved, others, strict=True) if not access.is_copy)
        self.direct_writes = sum(nbytes for mode, nbytes in by_element if mode != "read")

    def _bytes(self, access: NestAccess, nest: Nest, skipped: dict[int, ir.Expr] | None = None) -> float:
        """Without the first elements of each tile, along the axes for which some are `skipped`."""
        if isinstance(access.tensor, Port) or access.tensor.name in self._without:
            return 0.0
        origin, extents = list(access.origin), list[int | ir.Expr](access.extents)
        for axis, count in (skipped or {}).items():
            origin[axis], extents[axis] = ex.add(origin[axis], count), ex.sub(extents[axis], count)
        factors = list(zip(counting.elements(access.tensor, origin, extents), access.extents, strict=True))
        return float(counting.total(nest, factors, self.values, self.exact)) * access.tensor.dtype.nbytes(1024) / 1024

    @cached_property
    def least(self) -> float:
        """The bytes that would move if each tile were read once."""
        return sum(map(self.distinct, self.space.prefetches)) + self.direct_reads + self.written

    def at_roots(self, access: NestAccess) -> float:
        """The bytes of an access in the first parts of all blocks, if no core shared or kept any."""
        if access not in self._distinct:
            self._distinct[access] = self._bytes(access, self.space.roots + access.nest)
        return self._distinct[access]

    def direct_at_roots(self) -> float:
        return sum(map(self.at_roots, self._direct))

    def _exchanged(self, prefetch: Prefetch, reuse: Reuse, schedule: Schedule) -> float:
        """The bytes that are left to read when neighbours give each other what they can."""
        access, axes, grid = prefetch.access, self.space.axes, schedule.grid

        def has_neighbour(level: int, distance: int) -> ir.Expr:
            distribution = schedule.distributions[level]
            number = ex.flattened([axes[n].var for n in distribution.axes], [axes[n].extent for n in distribution.axes])
            return distribution.has_neighbour(ex.mod(number, distribution.cores(grid)), distance, grid, axes)

        inner = () if reuse.level is None else schedule.distributions[reuse.level :]  # over which the tile is kept
        kept = frozenset(axis for distribution in inner for axis in distribution.axes)
        domain = tuple(replace(axis, stop=ex.ONE) if n in kept else axis for n, axis in enumerate(self.space.domain))
        nest, skipped = domain + (access.nest if reuse.level is None else ()), {}
        for halo in reuse.halos:
            width = ex.index(access.extents[halo.axis] - halo.stride)
            skipped[halo.axis] = ex.where(has_neighbour(halo.level, -1), width, ex.ZERO)
        gets: ir.Expr = ex.FALSE
        if relay := reuse.relay:
            loop, given = access.loops[-1], ex.TRUE if relay.wraps else has_neighbour(relay.level, relay.distance)
            gets = ex.all_of(ex.lt(loop.start, loop.var), given)
        key = prefetch, tuple(skipped.items()), gets, reuse.level is None, kept
        if key not in self._distinct:
            self._distinct[key] = self._bytes(access, (*nest, Guard(ex.op("not", gets))), skipped)
        return self._distinct[key] * math.prod(distribution.cores(grid) for distribution in inner)

    def distinct(self, prefetch: Prefetch, lockstep: Lockstep | None = None, resident: bool = False) -> float:
        """The bytes that a load reads in the blocks at index zero of the axes that it does not depend on."""
        key = prefetch, lockstep, resident
        if key not in self._distinct:
            axes = enumerate(self.space.domain)
            domain = tuple(replace(axis, stop=ex.ONE) if n in prefetch.fixed else axis for n, axis in axes)
            nest = prefetch.panel.loops if resident and prefetch.panel else prefetch.access.nest
            if lockstep:
                nest = tuple(self._widened(prefetch, lockstep, level) for level in nest)
                leaders = replace(domain[lockstep.axis], step=ex.index(lockstep.width))
                domain = (*domain[: lockstep.axis], leaders, *domain[lockstep.axis + 1 :])
            self._distinct[key] = self._bytes(prefetch.access, domain + nest)
        return self._distinct[key]

    def _widened(self, prefetch: Prefetch, lockstep: Lockstep, level: NestLoop | Guard) -> NestLoop | Guard:
        if isinstance(level, Guard) or level not in prefetch.trends[lockstep.axis]:
            return level
        start, stop = hull(self.space, prefetch, lockstep, level)
        return replace(level, start=start, stop=stop)

    def unshared(self, prefetch: Prefetch) -> float:
        return self.distinct(prefetch) * math.prod(self.sizes[number] for number in prefetch.fixed)

    def read(self, prefetch: Prefetch, reuse: Reuse, schedule: Schedule) -> float:
        if reuse.exchanges:
            return self._exchanged(prefetch, reuse, schedule)
        nbytes = self.distinct(prefetch, reuse.lockstep, reuse.level is not None)
        for level, (distribution, width) in enumerate(zip(schedule.distributions, reuse.widths, strict=True)):
            cores = distribution.cores(schedule.grid)
            repeats = math.prod(self.sizes[number] for number in distribution.axes if number in prefetch.fixed)
            if reuse.level is not None and level >= reuse.level:
                nbytes *= cores // width
            elif reuse.lockstep and reuse.lockstep.axis in distribution.axes:
                nbytes *= repeats
            elif distribution.size(self.sizes) % width == 0:
                nbytes *= repeats / width
            else:
                nbytes *= -(-repeats // width)
        return nbytes
