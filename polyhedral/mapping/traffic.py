"""The bytes that a plan moves to and from main memory, counted as a run counts them: without overhang."""

from __future__ import annotations

import math
from dataclasses import replace

from corelane.dataflow.ir import expressions as ex
from corelane.polyhedral.mapping.reuse import Lockstep, Reuse, hull
from corelane.polyhedral.mapping.schedule import Schedule
from corelane.polyhedral.mapping.space import Prefetch, Space
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.accesses import Guard, Nest, NestAccess, NestLoop
from corelane.polyhedral.model.counting import Values


class TrafficModel:
    """For one set of values of the scalars. Unless `exact`, very long loops are sampled."""

    def __init__(self, space: Space, values: Values, exact: bool = False) -> None:
        self.space, self.values, self.exact = space, values, exact
        self.sizes = space.sizes(values)
        self._distinct: dict[object, float] = {}
        others = [space.in_axes(access) for access in space.block.accesses if not access.is_copy]
        others += [access for access in space.copies if access.mode != "read"]
        moved = [(access.mode, self._bytes(access, space.domain + access.nest)) for access in others]
        self.direct_reads = sum(nbytes for mode, nbytes in moved if mode != "write")
        self.written = sum(nbytes for mode, nbytes in moved if mode != "read")

    def _bytes(self, access: NestAccess, nest: Nest) -> float:
        factors = list(zip(counting.elements(access), access.extents, strict=True))
        return float(counting.total(nest, factors, self.values, self.exact)) * access.tensor.dtype.nbytes(1024) / 1024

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
        nbytes = self.distinct(prefetch, reuse.lockstep, reuse.level is not None)
        for level, (distribution, width) in enumerate(zip(schedule.distributions, reuse.widths, strict=True)):
            cores = distribution.cores(schedule.grid)
            repeats = math.prod(self.sizes[number] for number in distribution.axes if number in prefetch.fixed)
            if reuse.level is not None and level >= reuse.level:
                nbytes *= cores // width
            elif reuse.lockstep and reuse.lockstep.axis in distribution.axes:
                nbytes *= repeats
            else:
                nbytes *= -(-repeats // width)
        return nbytes
