"""The search over the forms of one launch: as it is, with its reduction split, and with frames for its loads."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import astuple, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.errors import CapacityError
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.sharding import Shard
from corelane.dataflow.ir.tile import TileKernel, TileLaunch
from corelane.polyhedral.mapping.choices import Mapping
from corelane.polyhedral.mapping.costs import Cost, CostModel
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.mapping.schedule import Schedule, schedule_from
from corelane.polyhedral.mapping.search import FINALISTS, Search
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.mapping.spacetime import multicasts
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.accesses import BlockProgram, NestLoop
from corelane.polyhedral.model.dependences import Aliases, overlaps
from corelane.polyhedral.model.rates import Rates
from corelane.polyhedral.model.reductions import Reduction, find_reductions
from corelane.polyhedral.model.relations import Solver
from corelane.polyhedral.movement.partials import levels, split_reduction
from corelane.polyhedral.staging.preparation import prepare

# A split changes the last bits of a sum, so it must be this much faster. A GPU's rates are known least well.
_WORTHWHILE, _WORTHWHILE_ON_GPU = 1.04, 2.5
_LAUNCH = 20_000  # cycles that a launch takes anyway, so that a kernel of a few microseconds is not worth splitting
_BALANCED = 0.85
_LEAST_PART = 20  # where cores may share a CPU, a part must take this many times as long as passing its result on


class Form(NamedTuple):
    parts: int = 1
    framed: bool = False


class Mapper:
    """Each form starts from its own copy of the `names`, so those that lose leave no trace in the winner's code."""

    def __init__(
        self,
        kernel: TileKernel,
        launch: TileLaunch,
        mapping: Mapping,
        machine: Rates,
        aliases: Aliases,
        solver: Solver,
        names: Names,
        key: str,
        shards: dict[ir.Tensor, Shard] | None = None,
    ) -> None:
        self.kernel, self.launch, self.mapping, self.machine = kernel, launch, mapping, machine
        self.aliases, self._solver, self._names, self._key = aliases, solver, names, key
        self._shards = shards
        self._margin = math.log(_WORTHWHILE_ON_GPU if machine.shares_by_cache else _WORTHWHILE)
        self._searches: dict[Form, Search] = {}

    @cached_property
    def _block(self) -> BlockProgram:
        return BlockProgram(
            self.launch, self.kernel.scalars, [n for tensor in self.kernel.tensors for n in tensor.shape]
        )

    @cached_property
    def loops(self) -> dict[NestLoop, Reduction | str]:
        """The loops that might be split, each with its reduction or why it is none."""
        return dict(find_reductions(self._block))

    @cached_property
    def reduction(self) -> Reduction | None:
        """The one with the most iterations."""
        found = [each for each in self.loops.values() if isinstance(each, Reduction)]
        return max(found, key=lambda each: self._iterations(each, {}), default=None)

    def _iterations(self, reduction: Reduction, values: counting.Values) -> int:
        """In the first or the last block, whichever has more."""
        values = {**dict.fromkeys(self.kernel.scalars, np.int64(4096)), **values}
        last = [counting.evaluate(extent, values) - 1 for extent in self._block.extents]
        ends = {var: np.array([0, index]) for var, index in zip(self.launch.blocks, last, strict=True)}
        return int(np.max(counting.evaluate(reduction.iterations, values | ends)))

    def search(self, form: Form) -> Search:
        if form not in self._searches:
            names, launch, split = deepcopy(self._names), self.launch, None
            if form.parts > 1:
                assert self.reduction
                in_runs = self.machine.has_caches or self.machine.placed
                split = split_reduction(launch, self.reduction, form.parts, names, in_runs)
                launch = split.launch
            prepared = prepare(self.kernel, launch, self.aliases, self._solver, names, self.machine, form.framed)
            if split:  # the parts of a block do not collide: the first writes only after it has heard from the rest
                prepared = replace(prepared, overlaps=overlaps(self._block, self._solver))
            exchanges = not self.machine.has_caches if self.mapping.exchange is None else self.mapping.exchange
            space = Space(
                prepared, self.machine, self._solver, names, split, exchanges and not self._shards, self._shards
            )
            self._searches[form] = Search(space, self.mapping)
        return self._searches[form]

    @cached_property
    def ranking(self) -> list[tuple[Form, Schedule]]:
        """The best candidates, best first. The solver's memo keeps them."""
        memo = self._solver.memo
        if self._key not in memo:
            memo[self._key] = json.dumps([(form, astuple(schedule)) for form, schedule in self._ranked()])
        return [(Form(*form), schedule_from(fields)) for form, fields in json.loads(memo[self._key])]

    def estimate(self, form: Form, schedule: Schedule) -> MappingPlan:
        """The plan by which a candidate was ranked."""
        return self.search(form).planner.plan(schedule)

    def plan(self, form: Form, schedule: Schedule) -> MappingPlan:
        """The plan to carry out, whose groups isl derives."""
        return self.search(form).planner.fitted(schedule, multicasts(self.estimate(form, schedule)))

    def considered(self) -> list[tuple[Form, Schedule]]:
        """Every candidate that the search has costed."""
        return [(form, schedule) for form, search in self._searches.items() for schedule in search.scores]

    def _ranked(self) -> list[tuple[Form, Schedule]]:
        wanted = self.mapping.split
        if not isinstance(wanted, bool | None) and wanted > 1 and self.reduction:
            return self._forced(Form(wanted))
        whole = self.search(Form())
        plans = {Form(): whole.ranked()}
        if whole.space.prepared.has_frames and self.mapping.resident is not False:
            plans[Form(framed=True)] = self._fitting(Form(framed=True))
        costs = [(model, model.cost(plans[Form()][0])) for model in whole.models]
        is_free = wanted is None and self.mapping.rows is self.mapping.columns is None
        if (wanted is True or (is_free and not whole.is_pinned and self._leaves_cores_idle(costs))) and (
            reduction := self.reduction
        ):
            split = {Form(parts): self._fitting(Form(parts)) for parts in self._promising(reduction, costs)}
            plans = split if wanted and any(split.values()) else plans | split
        found = [(form, plan) for form, ranked in plans.items() for plan in ranked]
        if len(plans) > 1:
            found.sort(key=lambda item: self._time(*item))
        return [(form, plan.schedule) for form, plan in found[:FINALISTS]]

    def _leaves_cores_idle(self, costs: list[tuple[CostModel, Cost]]) -> bool:
        if self.machine.has_caches:
            return all(2 * math.prod(model.sizes) <= self.machine.workers for model, _ in costs)
        return any(cost.balance < _BALANCED for _, cost in costs)

    def _time(self, form: Form, plan: MappingPlan) -> float:
        search = self.search(form)
        cycles = math.exp(search.score(plan, routed=True)[0] / len(search.models))
        return math.log(cycles + _LAUNCH) + self._margin * (form.parts > 1)

    def _fitting(self, form: Form) -> list[MappingPlan]:
        return [plan for plan in self.search(form).ranked() if plan.fits]

    def _forced(self, form: Form) -> list[tuple[Form, Schedule]]:
        search = self.search(form)
        if not (plans := search.ranked()):
            rows, columns = search.grid
            raise CapacityError(
                f"a block's {form.parts} parts must run at the same time, and {rows} x {columns} cores cannot do that",
                self.launch.span,
                "Split it into fewer parts, or into as many as a row of cores has.",
            )
        return [(form, plan.schedule) for plan in plans]

    def _promising(self, reduction: Reduction, costs: list[tuple[CostModel, Cost]]) -> Iterator[int]:
        """The numbers of parts that are worth a search, judging by the best costs without a split."""
        machine, (rows, columns) = self.machine, self.mapping.grid or self.machine.mesh.grid
        cores, forced = min(rows * columns, machine.workers), self.mapping.split is True
        hop = sum(machine.hop(buffer.nbytes) for buffer in reduction.combiners)
        hop += 0 if machine.has_caches else sum(machine.merge(buffer) for buffer in reduction.combiners)
        lengths = [self._iterations(reduction, model.traffic.values) for model, _ in costs]

        if machine.placed:  # parts that line up with the shards
            counts = [min(parts, *lengths) for parts in (rows, columns, rows * columns)]
            yield from (parts for parts in dict.fromkeys(counts) if parts > 1)
            return

        def time(parts: int) -> float:
            total = 0.0
            for (model, cost), length in zip(costs, lengths, strict=True):
                blocks, share = max(math.prod(model.sizes), 1), -(-length // parts) / max(length, 1)
                rounds, before = -(-blocks // (cores // parts)), -(-blocks // (rows * columns))
                if parts > 1 and machine.has_caches and not forced:  # what does not run at once gains nothing
                    part = max(cost.compute, cost.link) * share / before
                    if rounds > 1 or (machine.mesh.private_caches and part < _LEAST_PART * hop):
                        return math.inf
                dram = min(cost.dram, model.traffic.least / machine.dram_rate) if parts > 1 else cost.dram
                total += math.log(
                    cost.spread(share * rounds / before, dram, rounds * levels(parts) * hop).cycles + _LAUNCH
                )
            return total / len(costs)

        enough = time(1) - self._margin
        options = {parts: time(parts) for parts in range(2, min(cores, max(lengths)) + 1)}
        options = {parts: t for parts, t in options.items() if forced or t < enough}
        if machine.has_caches or not options:
            yield from sorted(options, key=options.__getitem__)[:1]
            return
        # Parts that fill whole rows or columns leave the mesh's other axis free for multicasts, and more of them
        # spread the reads over more links.
        best = min(options, key=options.__getitem__)
        tidy = [parts for parts in options if 0 in (rows % parts, columns % parts)]
        more = [parts for parts in options if parts >= 2 * best]
        yield from dict.fromkeys(min(some, key=options.__getitem__) for some in ([best], tidy, more) if some)
