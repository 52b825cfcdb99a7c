"""Search for a schedule: every assignment of axes is costed, and the best few are improved by hill climbing."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from itertools import permutations, product
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CapacityError
from corelane.dataflow.ir import walk
from corelane.polyhedral.mapping.choices import Mapping
from corelane.polyhedral.mapping.costs import CostModel, paired_bytes
from corelane.polyhedral.mapping.reuse import MappingPlan, Planner
from corelane.polyhedral.mapping.schedule import Distribution, Over, Schedule, Style
from corelane.polyhedral.mapping.space import Space

_VARIED, _FINALISTS = 5, 4
_BANDS = (4, 8, 16)
_MOST_FREE_AXES = 4


def _from_json(grid: list[int], distributions: list[Any], *flags: bool) -> Schedule:
    return Schedule((grid[0], grid[1]), tuple(Distribution(tuple(axes), *how) for axes, *how in distributions), *flags)


class Search:
    def __init__(self, space: Space, mapping: Mapping) -> None:
        self.space, self.mapping, self.machine = space, mapping, space.machine
        self.planner = Planner(space, insist=mapping.resident is True)
        self._scores: dict[Schedule, tuple[float, ...]] = {}
        mesh, launch = self.machine.mesh, space.block.launch
        self._grid = mapping.grid or mesh.grid
        if self.machine.oversubscribes:
            if not mapping.grid and not walk.find(launch.body, ir.Matmul):
                self._grid = self.machine.crowded_grid(self.planner.plan(self._schedule({"cores": ()})).nbytes)
        elif self._grid[0] > mesh.grid[0] or self._grid[1] > mesh.grid[1]:
            raise CapacityError(
                f"the mapping's {self._grid[0]} x {self._grid[1]} grid does not fit the {mesh.name} mesh, "
                f"which is {mesh.grid[0]} x {mesh.grid[1]}",
                launch.span,
            )
        for axis in (*(mapping.rows or ()), *(mapping.columns or ())):
            if not 0 <= axis < len(launch.blocks):
                raise ArgumentError(
                    f"the mapping names axis {axis}, and this grid of blocks has axes 0 to {len(launch.blocks) - 1}",
                    launch.span,
                )

    @cached_property
    def models(self) -> list[CostModel]:
        return [CostModel(self.space, values) for values in self.space.scenarios]

    def ranked(self, memo: MutableMapping[str, Any], key: str) -> list[MappingPlan]:
        """The best plans, best first. `memo` keeps their schedules under `key`, as JSON."""
        if key not in memo:
            memo[key] = json.dumps([astuple(plan.schedule) for plan in self._ranked()])
        return [self.planner.plan(_from_json(*fields)) for fields in json.loads(memo[key])]

    def _ranked(self) -> list[MappingPlan]:
        """Of equals, the plainer one wins."""
        best = self._best(self._assignments(), _VARIED)
        finalists = self._best((self._improved(schedule) for schedule in best), _FINALISTS)
        plans = [self.planner.plan(schedule) for schedule in finalists]
        return sorted(plans, key=lambda plan: self._score(plan, routed=True)) if len(plans) > 1 else plans

    def _score(self, plan: MappingPlan, routed: bool = False) -> tuple[float, ...]:
        """Times within about 0.1% are equal. On a GPU, the loads that neighbours can multicast then decide."""
        costs, paired = [model.cost(plan, routed) for model in self.models], paired_bytes(plan)
        return round(sum(math.log(cost.cycles) for cost in costs), 3), -paired, costs[0].dram if paired else 0

    def _best(self, schedules: Iterable[Schedule], count: int) -> list[Schedule]:
        distinct = list(dict.fromkeys(schedules))
        for schedule in distinct:
            if schedule not in self._scores:
                self._scores[schedule] = self._score(self.planner.plan(schedule))
        return sorted(distinct, key=self._scores.__getitem__)[:count]

    def _assignments(self) -> Iterator[Schedule]:
        """Every way to give the axes to rows, columns and time, or to a line of cores and time."""
        mapping, numbers = self.mapping, range(len(self.space.axes))
        rows, columns = self._named(mapping.rows), self._named(mapping.columns)
        if mapping.rows and mapping.rows == mapping.columns:
            yield self._schedule({"cores": rows or ()})
            return
        if rows is None and columns is None:
            for line in self._orders(tuple(numbers)):
                yield self._schedule({"cores": line})
                if not self.machine.shares_by_cache:
                    yield from (self._schedule({"cores": line[outer:]}) for outer in range(1, len(line)))
            if self.machine.shares_by_cache or 1 in self._grid:
                return
        free = [n for n in numbers if n not in (*(rows or ()), *(columns or ()))]
        homes: list[Over] = ["time", *(["rows"] if rows is None else []), *(["columns"] if columns is None else [])]  # type: ignore[list-item]
        # With many axes, the slowest ones move as one.
        bundles = [free[: -_MOST_FREE_AXES + 1], *([n] for n in free[-_MOST_FREE_AXES + 1 :])]
        bundles = [bundle for bundle in bundles if bundle]
        for choice in product(homes, repeat=len(bundles)):
            given: dict[Over, tuple[int, ...]] = {"time": (), "rows": rows or (), "columns": columns or ()}
            for bundle, home in zip(bundles, choice, strict=True):
                given[home] += tuple(bundle)
            if len(homes) < 3 or (given["rows"] and given["columns"]):
                yield self._schedule({"rows": given["rows"], "columns": given["columns"]})

    def _named(self, sources: Sequence[int] | None) -> tuple[int, ...] | None:
        axes = list(enumerate(self.space.axes))
        return None if sources is None else tuple(n for source in sources for n, axis in axes if axis.source == source)

    @staticmethod
    def _orders(axes: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The axes as they are, and with each one moved to the end or to the front."""
        moved = [(n, tuple(other for other in axes if other != n)) for n in axes]
        return list(dict.fromkeys([axes, *((*rest, n) for n, rest in moved), *((n, *rest) for n, rest in moved)]))

    def _schedule(self, assigned: dict[Over, tuple[int, ...]]) -> Schedule:
        mapping = self.mapping
        taken = {n for axes in assigned.values() for n in axes}
        distributions = [Distribution((n,), "time") for n in range(len(self.space.axes)) if n not in taken]
        for over in sorted(assigned, key=lambda over: over != (mapping.order or "rows")):
            uneven = self.space.uneven in assigned[over]
            style: Style = "blocked" if mapping.blocked else "boustrophedon" if uneven else "cyclic"
            distributions += [Distribution(assigned[over], over, style)] if assigned[over] else []
        share = mapping.share is not False and (bool(mapping.share) or not self.machine.shares_by_cache)
        return self._trimmed(Schedule(self._grid, tuple(distributions), share, True, mapping.resident is not False))

    def _trimmed(self, schedule: Schedule, evenly: bool = False) -> Schedule:
        """Without the cores that would never have a block; if `evenly`, with as few as need no more rounds."""
        grid = [1, 1]
        for distribution in schedule.distributions:
            sizes = [self.space.axes[n].size for n in distribution.axes]
            cores = distribution.cores(self._grid)
            if None not in sizes and (self.mapping.grid is None or not evenly):
                count = max(math.prod(max(size or 0, 0) for size in sizes), 1)
                cores = -(-count // -(-count // cores)) if evenly else min(cores, count)
            if distribution.over == "cores":
                grid = [-(-cores // self._grid[1]), min(cores, self._grid[1])]
            elif distribution.over != "time":
                grid[distribution.over == "columns"] = cores
        return replace(schedule, grid=(grid[0], grid[1]))

    def _improved(self, schedule: Schedule) -> Schedule:
        """The best that changing one thing at a time reaches."""
        for _ in range(3):
            (better,) = self._best([schedule, *self._variants(schedule)], 1)
            if better == schedule:
                break
            schedule = better
        return schedule

    def _variants(self, schedule: Schedule) -> Iterator[Schedule]:
        mapping, distributions = self.mapping, schedule.distributions
        yield self._trimmed(schedule, evenly=True)
        if self.space.uneven is not None and not mapping.share:
            yield replace(schedule, lockstep=not schedule.lockstep)
        rotations = (distributions[n:] + distributions[:n] for n in range(len(distributions)))
        for order in permutations(distributions) if len(distributions) <= 3 else rotations:
            spatial = [distribution.over for distribution in order if distribution.over in ("rows", "columns")]
            if mapping.order is None or len(spatial) < 2 or spatial[0] == mapping.order:
                yield replace(schedule, distributions=order)
        for n, distribution in enumerate(distributions):
            if distribution.over == "time":
                continue
            named = mapping.columns if distribution.over == "columns" else mapping.rows
            changed = [replace(distribution, axes=axes) for axes in self._orders(distribution.axes) if named is None]
            styles: list[Style] = ["blocked"] if mapping.blocked is not False else []
            styles += ["cyclic", "boustrophedon"] if not mapping.blocked else []
            changed += [replace(distribution, style=style) for style in styles]
            if self.machine.shares_by_cache and len(distribution.axes) > 1:
                changed += [replace(distribution, band=band) for band in _BANDS]
            for other in changed:
                yield replace(schedule, distributions=(*distributions[:n], other, *distributions[n + 1 :]))
