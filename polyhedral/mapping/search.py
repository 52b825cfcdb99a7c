"""Search for a schedule: every assignment of axes is costed, and the best few are improved by hill climbing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import permutations, product

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CapacityError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.polyhedral.mapping.choices import Mapping
from corelane.polyhedral.mapping.costs import CostModel, paired_bytes
from corelane.polyhedral.mapping.crowding import crowded_grid
from corelane.polyhedral.mapping.ownership import is_pinned, owner_computes
from corelane.polyhedral.mapping.reuse import MappingPlan, Planner
from corelane.polyhedral.mapping.schedule import Distribution, Over, Schedule, Style
from corelane.polyhedral.mapping.shard_costs import cost_model
from corelane.polyhedral.mapping.space import Space

_VARIED, _VARIED_IF_DEAR, FINALISTS = 5, 2, 4
_ROUTED = 16
_ALONG: dict[Over, tuple[int, ...]] = {"rows": (0,), "columns": (1,), "cores": (0, 1), "time": ()}  # the mesh's axes
_BANDS = (4, 8, 16)
_MOST_OWNERS = 256  # with more private memories than this, costing all their pairs takes too long for a search
_MOST_FREE_AXES = 4
_NOTICEABLE = 0.03  # the gain for which a schedule may be less plain
_DECISIVE = 10.0
_WASTEFUL = 1.1  # reads of each cell by overlapping windows
_CONGESTED = 0.5  # the share of the time for which a link must be busy before senders are moved


def _is_upright(schedule: Schedule) -> bool:
    return any(0 in each.axes and each.over == "rows" for each in schedule.distributions)


class Search:
    def __init__(self, space: Space, mapping: Mapping) -> None:
        self.space, self.mapping, self.machine = space, mapping, space.machine
        self.planner = Planner(space, insist=mapping.resident is True)
        self.scores: dict[Schedule, tuple[float, ...]] = {}
        self._spacings: dict[tuple[int, ...], tuple[int | None, int]] = {}  # of the parts, and the blocks in all
        mesh, launch = self.machine.mesh, space.block.launch
        self.grid = mapping.grid or mesh.grid
        self.owned = owner_computes(space) if space.shards and self.grid == mesh.grid else {}
        # Blocks then run where their results are, unless the user says otherwise.
        self.is_pinned = bool(space.shards) and (is_pinned(space) or self.machine.cores > _MOST_OWNERS)
        if self.machine.oversubscribes:
            # Cores that wait for each other must all be running.
            talks = space.split or mapping.forward or mapping.exchange
            if not mapping.grid and not talks:
                self.grid = crowded_grid(self.planner.plan(self._schedule({"cores": ()})))
        elif self.grid[0] > mesh.grid[0] or self.grid[1] > mesh.grid[1]:
            if not self.machine.shares_by_cache or math.prod(self.grid) > self.machine.cores:
                raise CapacityError(
                    f"the mapping's {self.grid[0]} x {self.grid[1]} grid does not fit the {mesh.name} mesh, "
                    f"which is {mesh.grid[0]} x {mesh.grid[1]}",
                    launch.span,
                )
            self.grid = mesh.grid  # a GPU's multiprocessors have no rows
        count = len(launch.blocks) - bool(space.split)
        for axis in (*(mapping.rows or ()), *(mapping.columns or ())):
            if not 0 <= axis < count:
                message = f"the mapping names axis {axis}, and this grid of blocks has axes 0 to {count - 1}"
                raise ArgumentError(message, launch.span)
        if mapping.forward is False and mesh.forwards:
            self.mapping = replace(mapping, share=False)

    @cached_property
    def models(self) -> list[CostModel]:
        return [cost_model(self.space, values) for values in self.space.scenarios]

    def ranked(self) -> list[MappingPlan]:
        """The best plans, best first. Of equals, the plainer one wins."""
        is_dear = self.space.shards or (self.space.split and len(self.space.axes) > 3)
        best = self._best(self._assignments(), _VARIED_IF_DEAR if is_dear else _VARIED)
        finalists = self._best((self._improved(schedule) for schedule in best), FINALISTS)
        if self.machine.has_caches or self.machine.cores == 1 or self.space.shards:
            plans = [self.planner.plan(schedule) for schedule in finalists]
        else:
            plans = list({plan.schedule: plan for plan in self._on_graph(self._routed(finalists[:1]))}.values())
        return sorted(plans, key=lambda plan: self.score(plan, routed=True))[:FINALISTS] if len(plans) > 1 else plans

    def _routed(self, first: list[Schedule]) -> list[MappingPlan]:
        """The best by their routes. Those only add to a cost, so they are worked out for as long as one could win."""
        # Mirror images differ where each load has a network of its own.
        scores = reversed(self.scores.items())
        distinct = {(*score, self.machine.is_paged and _is_upright(schedule)): schedule for schedule, score in scores}
        if not self.machine.mesh.fabric.is_regular:  # mirror images then differ
            distinct = {(*score, n): schedule for n, (schedule, score) in enumerate(self.scores.items())}
        found: dict[Schedule, tuple[tuple[float, ...], MappingPlan]] = {}
        for schedule in dict.fromkeys([*first, *(distinct[score] for score in sorted(distinct)[:_ROUTED])]):
            if len(found) >= FINALISTS and self.scores[schedule][0] > min(score[0] for score, _ in found.values()):
                break
            found[schedule] = self.score(plan := self.planner.plan(schedule), routed=True), plan
        return [plan for _, plan in sorted(found.values(), key=lambda each: each[0])[:FINALISTS]]

    def score(self, plan: MappingPlan, routed: bool = False) -> tuple[float, ...]:
        """Times within about 0.1% are equal. On a GPU, the loads that neighbours can multicast then decide."""
        costs, paired = [model.cost(plan, routed) for model in self.models], paired_bytes(plan)
        time = sum(math.log(cost.cycles) for cost in costs) + self._handicap(plan) * len(costs)
        if self.mapping.share and not self.machine.has_caches:  # even where waiting for the others costs more
            time += math.log(costs[0].read + 1) * len(costs)
        return round(time, 3), -paired, costs[0].dram if paired else 0

    def _handicap(self, plan: MappingPlan) -> float:
        """Of plans that are about as fast, the one that shares, keeps and exchanges leaves the DRAM to others."""
        unused = 0
        for prefetch, reuse in plan.reuses.items():
            strides = {slide.axis: slide.stride for slide in prefetch.slides.values()}
            for halo in reuse.halos:
                del strides[halo.axis]
            reads = math.prod(prefetch.access.extents[axis] / stride for axis, stride in strides.items())
            unused += len(strides) + 2 * (reads > _WASTEFUL)
            unused += bool(prefetch.skews) and not reuse.relay
        plain = plan.schedule.share, plan.schedule.resident, not plan.schedule.forward
        otherwise = 0 if self.machine.has_caches else plain.count(False)
        otherwise *= 3 if any(prefetch.slides for prefetch in plan.reuses) else 1  # as much as a halo that is not used
        return unused * (_DECISIVE if self.mapping.exchange else _NOTICEABLE) + otherwise * _NOTICEABLE / 3

    def _best(self, schedules: Iterable[Schedule], count: int) -> list[Schedule]:
        distinct = [schedule for schedule in dict.fromkeys(schedules) if self._keeps_parts_together(schedule)]
        for schedule in distinct:
            if schedule not in self.scores:
                self.scores[schedule] = self.score(self.planner.plan(schedule))
        return sorted(distinct, key=self.scores.__getitem__)[:count]

    def _keeps_parts_together(self, schedule: Schedule) -> bool:
        """Whether all the parts of any block run in the same round, evenly spaced."""
        space = self.space
        if space.part is None:
            return True
        distribution = schedule.holding(space.part)
        if distribution.axes not in self._spacings:
            count = ex.constant(distribution.count(space.axes)) or 0
            self._spacings[distribution.axes] = distribution.spacing(space.part, space.axes), count
        (spacing, count), cores = self._spacings[distribution.axes], distribution.cores(schedule.grid)
        if spacing is None or distribution.style != "cyclic" or distribution.band:
            return False
        return cores % (max(spacing, 1) * space.parts) == 0 or 0 < count <= cores

    def _on_graph(self, plans: list[MappingPlan]) -> Iterator[MappingPlan]:
        """The finalists with what only routes can decide: which way messages go, the senders, and where the grid is."""
        routes, regular = self.machine.routes, self.machine.mesh.fabric.is_regular

        def quickest(*choices: MappingPlan) -> MappingPlan:
            scores = [self.score(plan, routed=True)[0] + _NOTICEABLE * bool(n) for n, plan in enumerate(choices)]
            return choices[scores.index(min(scores))]

        for placement in routes.placements() if self.mapping.grid is None else ():
            within = Search(self.space, replace(self.mapping, grid=placement.grid))
            for schedule in within._best(within._assignments(), 2):
                plans.append(self.planner.plan(replace(schedule, corner=placement.corner)))
        for place, plan in enumerate(plans):
            shifting = {reuse.relay.level for reuse in plan.reuses.values() if reuse.relay}
            ways = (
                [d, replace(d, mirrored=True)] if n in shifting else [d]
                for n, d in enumerate(plan.schedule.distributions)
            )
            plan = quickest(*(self.planner.plan(replace(plan.schedule, distributions=way)) for way in product(*ways)))
            cost = self.models[0].cost(plan, routed=True)
            if (place == 0 or not regular) and cost.link > _CONGESTED * cost.cycles:
                if senders := routes.better_senders(plan.schedule.placement, self.models[0].flows(plan)):
                    plan = quickest(plan, self.planner.plan(replace(plan.schedule, senders=senders)))
            self.scores.setdefault(plan.schedule, self.score(plan))
            yield plan

    def _assignments(self) -> Iterator[Schedule]:
        """Every way to give the axes to rows, columns and time, or to a line of cores and time."""
        mapping, numbers = self.mapping, range(len(self.space.axes))
        rows, columns = self._named(mapping.rows), self._named(mapping.columns)
        if self.space.part is not None and rows is not None and columns is not None:
            columns = (*columns, self.space.part)
        if mapping.rows and mapping.rows == mapping.columns:
            yield self._schedule({"cores": columns or ()})
            return
        if rows is None and columns is None and self.space.shards and not self.space.split:
            yield self._schedule({over: distribution.axes for over, distribution in self.owned.items()})
            if self.is_pinned:
                return
        if rows is None and columns is None:
            for line in self._orders(tuple(numbers)):
                yield self._schedule({"cores": line})
                if not self.machine.shares_by_cache:
                    yield from (self._schedule({"cores": line[outer:]}) for outer in range(1, len(line)))
            if self.machine.shares_by_cache or 1 in self.grid:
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
            blocked = self._likes_neighbours if mapping.blocked is None else mapping.blocked
            style: Style = "blocked" if blocked else "boustrophedon" if uneven else "cyclic"
            made = Distribution(assigned[over], over, "cyclic" if self.space.part in assigned[over] else style)
            if blocked and over in self.owned and self.owned[over].axes == made.axes:
                made = self.owned[over]
            distributions += [made] if made.axes else []
        share = mapping.share is not False and (bool(mapping.share) or not self.machine.shares_by_cache)
        forward = self.machine.mesh.forwards or bool(mapping.forward)
        exchange = self._can_exchange and mapping.exchange is not False
        schedule = Schedule(
            self.grid, tuple(distributions), share, True, mapping.resident is not False, forward, exchange
        )
        schedule = self._trimmed(schedule)
        if not self.space.shards:
            return schedule
        given = {n for over in assigned for n in _ALONG[over] if assigned[over] or over in self.owned}
        mesh = self.machine.mesh.grid
        return replace(schedule, repeated=tuple(n for n in (0, 1) if n not in given and self.grid[n] == mesh[n]))

    @cached_property
    def _likes_neighbours(self) -> bool:
        """Shards hold neighbouring blocks. A CPU that only streams finds the next block on the pages of the last."""
        space = self.space
        is_even = space.uneven is None and not walk.find(space.block.launch.body, ir.Matmul)
        return bool(space.shards) or (self.machine.mesh.private_caches and self.machine.has_caches and is_even)

    @cached_property
    def _can_exchange(self) -> bool:
        wanted = self.mapping.exchange or self.mapping.share is not False
        return wanted and any(prefetch.slides or prefetch.skews for prefetch in self.space.prefetches)

    def _trimmed(self, schedule: Schedule, evenly: bool = False) -> Schedule:
        """Without the cores that would never have a block; if `evenly`, with as few as need no more rounds."""
        grid = [1, 1]
        for distribution in schedule.distributions:
            sizes = [self.space.axes[n].size for n in distribution.axes]
            cores = distribution.cores(self.grid)
            if None not in sizes and (self.mapping.grid is None or not evenly) and not distribution.stride:
                count = max(math.prod(max(size or 0, 0) for size in sizes), 1)
                cores = -(-count // -(-count // cores)) if evenly else min(cores, count)
            if distribution.over == "cores":
                grid = [-(-cores // self.grid[1]), min(cores, self.grid[1])]
            elif distribution.over != "time":
                grid[distribution.over == "columns"] = cores
        trimmed = replace(schedule, grid=(grid[0], grid[1]))
        if self._keeps_parts_together(trimmed) or self.space.part is None:
            return trimmed
        over = schedule.holding(self.space.part).over
        heights = range(1, grid[0] + 1) if over in ("rows", "cores") else [grid[0]]
        widths = range(1, grid[1] + 1) if over in ("columns", "cores") else [grid[1]]
        smaller = (
            replace(schedule, grid=each) for each in sorted(product(heights, widths), key=math.prod, reverse=True)
        )
        return next(filter(self._keeps_parts_together, smaller), trimmed)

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
        if not self.is_pinned:
            yield self._trimmed(schedule, evenly=True)
            yield from (replace(schedule, repeated=tuple(set(schedule.repeated) - {n})) for n in schedule.repeated)
        if self.space.uneven is not None and not mapping.share and not self.space.shards:
            yield replace(schedule, lockstep=not schedule.lockstep)
        if not self.machine.has_caches:
            if mapping.share is None:
                yield replace(schedule, share=not schedule.share, at_ends=False)
            # A reader that cuts tiles from frames has no time to load others again.
            has_panels = any(prefetch.panel for prefetch in self.space.prefetches)
            if mapping.resident is None and has_panels and not self.space.prepared.slots.frames:
                yield replace(schedule, resident=not schedule.resident)
            if mapping.forward is None and self.machine.mesh.multicast and schedule.share and not self.space.shards:
                yield replace(schedule, forward=not schedule.forward, at_ends=False)
            if self.machine.is_paged and schedule.share and not schedule.forward and not self.space.shards:
                yield replace(schedule, at_ends=not schedule.at_ends)
            if mapping.exchange is None and self._can_exchange:
                yield replace(schedule, exchange=not schedule.exchange)
        rotations = (distributions[n:] + distributions[:n] for n in range(len(distributions)))
        for order in permutations(distributions) if len(distributions) <= 3 else rotations:
            spatial = [distribution.over for distribution in order if distribution.over in ("rows", "columns")]
            if mapping.order is None or len(spatial) < 2 or spatial[0] == mapping.order:
                yield replace(schedule, distributions=order)
        for n, distribution in enumerate(distributions):
            if distribution.over == "time" or self.is_pinned:
                continue
            distribution = (
                replace(distribution, style="blocked", stride=0, steps=(0, 0)) if distribution.stride else distribution
            )
            named = mapping.columns if distribution.over == "columns" else mapping.rows
            changed = [replace(distribution, axes=axes) for axes in self._orders(distribution.axes) if named is None]
            styles: list[Style] = ["blocked"] if mapping.blocked is not False else []
            styles += ["cyclic", "boustrophedon"] if not mapping.blocked else []
            changed += [replace(distribution, style=style) for style in styles]
            if self.machine.shares_by_cache and len(distribution.axes) > 1:
                changed += [replace(distribution, band=band) for band in _BANDS]
            for other in changed:
                yield replace(schedule, distributions=(*distributions[:n], other, *distributions[n + 1 :]))
