"""Who owns the elements that a core touches: questions for isl about one access to a placed tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.sharding import Sharding
from corelane.polyhedral.model.accesses import BlockProgram, NestAccess
from corelane.polyhedral.model.constraints import Instance, System, instance
from corelane.polyhedral.model.relations import Solver

Place = Sequence[ir.Expr]  # a core's row and column
_MOST_SIZES = 4  # of the pieces along one axis, since each size is a statement of its own


def any_of(*conditions: ir.Expr) -> ir.Expr:
    return reduce(lambda a, b: ex.op("or", a, b), conditions[1:], conditions[0]) if conditions else ex.FALSE


def split_axes(sharding: Sharding) -> list[int]:
    """The axes of the tensor that are cut."""
    return sorted({sharding.axes[n] or 0 for n in (0, 1) if sharding.splits(n)})


def holds_part(sharding: Sharding, core: Place, origin: Sequence[ir.Expr], extents: Sequence[int]) -> ir.Expr:
    """Whether a box has elements in a core's shard, judging by the axes that are split."""
    tests: list[ir.Expr] = []
    for axis in split_axes(sharding):
        start, stop = sharding.bounds(axis, core)
        tests += [ex.lt(start, ex.add(origin[axis], extents[axis])), ex.lt(origin[axis], stop)]
        tests += [] if sharding.is_even(axis) else [ex.lt(start, stop)]
    return ex.all_of(*tests)


class Owners:
    """`block` is one core's whole program, and its two indices are the core's row and column."""

    def __init__(self, block: BlockProgram, access: NestAccess, sharding: Sharding, solver: Solver) -> None:
        self.block, self.access, self.sharding, self.solver = block, access, sharding, solver
        self.here = block.launch.blocks
        self._offsets = [ir.Var(f"<offset {axis}>") for axis in range(len(access.origin))]
        self._element = [ex.add(*pair) for pair in zip(access.origin, self._offsets, strict=True)]

    def _where(self, condition: ir.Expr) -> tuple[System, Instance]:
        """The elements of all the access's tiles for which a condition holds."""
        system, at = System(), instance(self.block, self.access.nest)
        at = replace(at, own=(*at.own, *self._offsets))
        system.within([*self.here, *self._offsets], [*self.block.extents, *map(ex.index, self.access.extents)], at)
        system.reaches(self.access.nest, at)
        system.require(system.truth(condition, at))
        return system, at

    def _never(self, fault: ir.Expr) -> bool:
        return (
            not fault.value if isinstance(fault, ir.Const) else self.solver.is_empty(self._where(fault)[0].solutions())
        )

    def _values(self, value: ir.Expr, condition: ir.Expr, possible: range) -> Sequence[int]:
        """Those of the `possible` ones that an expression takes, at the elements for which a condition holds."""
        system, at = self._where(ex.all_of(condition, ex.le(possible.start, value), ex.lt(value, possible.stop)))
        found = self.solver.values(system.relation("[]", system.point("", [value], at)))
        return possible if found is None else found

    def _inside(self, axis: int) -> ir.Expr:
        return ex.all_of(ex.le(0, self._element[axis]), ex.lt(self._element[axis], self.sharding.shape[axis]))

    def first(self, mesh_axis: int) -> ir.Expr:
        """The row or column of the core that holds a tile's first element, or the nearest one."""
        if not self.sharding.splits(mesh_axis):
            return self.here[mesh_axis]
        axis, origin = self.sharding.axes[mesh_axis] or 0, list(self.access.origin)
        if not self._never(ex.op("not", self._inside(axis))):
            origin[axis] = ex.minimum(ex.maximum(origin[axis], 0), self.sharding.shape[axis] - 1)
        return self.sharding.owner(origin, mesh_axis)

    def lies_on(self, holder: Place, mesh_axes: Sequence[int] = (0, 1)) -> bool:
        """Whether a copy from or to one core's shard does all that the access does."""
        sharding, element, faults = self.sharding, self._element, []
        for n in filter(sharding.splits, mesh_axes):
            axis = sharding.axes[n] or 0
            faults.append(ex.all_of(self._inside(axis), ex.op("ne", sharding.owner(element, n), holder[n])))
            if self.access.mode == "read" and not sharding.is_even(axis):  # padding is not the tensor's pad value
                end = ex.add(sharding.bounds(axis, holder)[0], sharding.local_shape[axis])
                faults.append(ex.all_of(ex.le(sharding.shape[axis], element[axis]), ex.lt(element[axis], end)))
        return self._never(any_of(*faults))

    def overhangs(self) -> bool:
        """Whether a tile may leave the tensor along an axis that is split."""
        return not self._never(ex.op("not", ex.all_of(*map(self._inside, split_axes(self.sharding)))))

    def distances(self, mesh_axis: int, holder: Place | None) -> range:
        """How many rows or columns further on the owners are: the `holder`, or else those of any element."""
        if not self.sharding.splits(mesh_axis):
            return range(1)
        owner = holder[mesh_axis] if holder else self.sharding.owner(self._element, mesh_axis)
        inside = ex.TRUE if holder else self._inside(self.sharding.axes[mesh_axis] or 0)
        count = self.sharding.grid[mesh_axis]
        found = self._values(ex.sub(owner, self.here[mesh_axis]), inside, range(1 - count, count)) or [0]
        return range(found[0], found[-1] + 1)

    def sizes(self, axis: int) -> tuple[int, ...]:
        """Falling lengths, of which every piece of a tile that one shard has along an axis is a greedy sum."""
        sharding, extent = self.sharding, self.access.extents[axis]
        before = [ex.sub(at, 1) for at in self._element]
        cutting = (n for n in (0, 1) if sharding.splits(n) and sharding.axes[n] == axis)
        inner = any_of(*(ex.op("ne", sharding.owner(self._element, n), sharding.owner(before, n)) for n in cutting))
        ends = (ex.eq(self._element[axis], end) for end in (0, sharding.shape[axis]))
        edge = any_of(ex.all_of(self._inside(axis), inner), *ends)
        cuts = [0, *self._values(self._offsets[axis], edge, range(1, extent)), extent] if extent > 1 else [0, 1]
        if len(cuts) <= _MOST_SIZES and len(lengths := {b - a for a, b in combinations(cuts, 2)}) <= _MOST_SIZES:
            return tuple(sorted(lengths, reverse=True))
        unit = math.gcd(*cuts)
        ladder = {unit * round((extent // unit) ** (n / (_MOST_SIZES - 1))) for n in range(_MOST_SIZES)}
        return tuple(sorted(ladder, reverse=True))
