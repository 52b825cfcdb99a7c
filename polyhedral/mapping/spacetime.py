"""A schedule as an isl map, `block[b...] -> [core[r, c] -> time[t...]]`, and the multicasts that composing it gives."""

from __future__ import annotations

import math
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.polyhedral.mapping.reuse import MappingPlan, Reuse
from corelane.polyhedral.mapping.schedule import Distribution, Schedule
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.model import counting, polyhedra
from corelane.polyhedral.model.accesses import Guard, control
from corelane.polyhedral.model.constraints import Instance, System
from corelane.polyhedral.model.prefetches import Prefetch
from corelane.polyhedral.model.relations import Relation


class _Points:
    """The constraints of a relation that has points of space and time on one side or both."""

    def __init__(self, space: Space, schedule: Schedule, mark: str = "", system: System | None = None) -> None:
        taken = {var.name for var in (*space.block.scalars, *(axis.var for axis in space.axes))}

        def var(name: str) -> ir.Var:
            return var(f"{name}_") if name in taken else ir.Var(name)

        self.core, self.time = [var("r"), var("c")], [var(f"t{n}") for n in range(len(schedule.distributions))]
        self.indices = [axis.var for axis in space.axes]
        self.system, self.at = (
            system or System(),
            Instance(mark, [*self.core, *self.time, *self.indices], space.block.scalars),
        )
        self.point = (
            f"[{self.system.point('core', self.core, self.at)} -> {self.system.point('time', self.time, self.at)}]"
        )

    def value(self, node: ir.Expr) -> str:
        return self.system.value(walk.substitute(node, dict(zip(HERE, self.core, strict=True))), self.at)


def space_time_map(space: Space, schedule: Schedule, values: counting.Values | None = None) -> Relation:
    """Where and when each block runs. Where dynamic sizes multiply, it is exact only for given `values` of them."""
    known = {var: ex.const(int(value), var.dtype) for var, value in (values or {}).items() if var.dtype.is_integer}
    axes = [replace(axis, extent=walk.substitute(axis.extent, known)) for axis in space.axes]
    points, grid = _Points(space, schedule), schedule.grid
    system, value = points.system, points.value
    for distribution, time in zip(schedule.distributions, points.time, strict=True):
        rounds = distribution.rounds(distribution.count(axes), grid)
        number, own = distribution.number(time, rounds, grid), [axes[n] for n in distribution.axes]
        if distribution.band:
            for axis, digit in zip(own, distribution.digits(number, axes), strict=True):
                system.require(f"{value(axis.var)} = {value(digit)}")
            system.require(f"{value(number)} < {value(distribution.count(axes))}")
        else:
            system.require(f"{value(ex.flattened([a.var for a in own], [a.extent for a in own]))} = {value(number)}")
        if distribution.style == "aligned":
            system.require(f"{value(number)} < {value(distribution.end(distribution.count(axes), grid))}")
        system.within([time], [rounds], points.at)
    grid = tuple(space.machine.mesh.grid[n] if n in schedule.repeated else grid[n] for n in (0, 1))  # type: ignore[assignment]
    system.within([*points.indices, *points.core], [*(a.extent for a in axes), *map(ex.index, grid)], points.at)
    return system.relation(system.point("block", points.indices, points.at), points.point)


def _breaks(space: Space, schedule: Schedule, distribution: Distribution, wants: Relation) -> list[int] | None:
    """The places in a distribution whose core ever wants another tile than the core before it, at the same time."""
    first = _Points(space, schedule)
    second, system = _Points(space, schedule, "'", first.system), first.system
    place, across = distribution.place(schedule.grid), {"rows": [1], "columns": [0]}.get(distribution.over, [])
    system.require(f"{first.value(place)} = {second.value(place)} + 1")
    for var in (*first.time, *(first.core[axis] for axis in across)):
        system.require(f"{first.value(var)} = {second.value(var)}")
    neighbours = system.relation(first.point, second.point)
    alone = _Points(space, schedule)
    places = alone.system.relation(alone.point, f"[{alone.value(place)}]")
    differing = wants.then(wants.unequal()).then(wants.reverse())
    return space.solver.values((neighbours & differing).reverse().then(places))


def _composed(space: Space, schedule: Schedule, prefetch: Prefetch, reuse: Reuse, blocks: Relation) -> Reuse:
    access, widths = prefetch.access, list(reuse.widths)
    deciding = [node for node in (*access.origin, *control(access.nest)) if not isinstance(node, ir.Const)]
    given = (*space.block.scalars, *(level.var for level in access.nest if not isinstance(level, Guard)))
    wants = blocks.then(polyhedra.function(space.domain, deciding, given, name="block"))
    for level, distribution in enumerate(schedule.distributions):
        cores, count = distribution.cores(schedule.grid), ex.constant(distribution.count(space.axes))
        is_paced = reuse.lockstep is not None and reuse.lockstep.axis in distribution.axes
        if (
            cores == 1
            or is_paced
            or not wants.exact
            or (breaks := _breaks(space, schedule, distribution, wants)) is None
        ):
            continue
        # Idle cores can follow a group that spans the distribution. Any other group must be all busy or all idle.
        run = -(-count // cores) if count and distribution.style == "blocked" else 1
        whole = count // run if count and count % run == 0 else reuse.widths[level]
        whole = cores if prefetch.fixed.issuperset(distribution.axes) else whole
        widths[level] = distribution.rectangle(math.gcd(whole, *breaks), schedule.grid)
    return replace(reuse, widths=tuple(widths))


def multicasts(plan: MappingPlan) -> dict[Prefetch, Reuse]:
    """Each load's groups: the widest runs of cores that want the same tile at the same time.

    The plan's own widths come from closed forms, which rank schedules, and stand wherever a relation is not affine.
    """
    space, schedule = plan.space, plan.schedule
    blocks = space_time_map(space, schedule).reverse()
    return {
        prefetch: _composed(space, schedule, prefetch, reuse, blocks)
        if schedule.share and prefetch.is_static and not reuse.exchanges and not space.shards
        else reuse
        for prefetch, reuse in plan.reuses.items()
    }
