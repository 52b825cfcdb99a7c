"""The polyhedral stage from end to end, and its result."""

from __future__ import annotations

import hashlib
from collections import abc
from collections.abc import Iterator, MutableMapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, located
from corelane.dataflow.ir import printer, walk
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.ports import Port
from corelane.dataflow.ir.python_source import python_source
from corelane.dataflow.ir.sharding import is_local
from corelane.dataflow.ir.tile import Pipelined, TileKernel, unrolled
from corelane.dataflow.machine.mesh import Mesh
from corelane.polyhedral.lowering.roles import split
from corelane.polyhedral.lowering.spmd import Spmd
from corelane.polyhedral.mapping.account import account, summary
from corelane.polyhedral.mapping.choices import Mapping, as_mapping
from corelane.polyhedral.mapping.mapper import Mapper
from corelane.polyhedral.mapping.ownership import shards_of
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.mapping.shard_costs import ShardCostModel
from corelane.polyhedral.mapping.traffic import TrafficModel
from corelane.polyhedral.model.dependences import Aliases, Overlap
from corelane.polyhedral.model.rates import Rates
from corelane.polyhedral.model.relations import Solver

if TYPE_CHECKING:
    from corelane.polyhedral.fusion.fused import Fusion


def derive(
    kernel: TileKernel,
    mesh: Mesh,
    mapping: Mapping | abc.Mapping[str, Any] | None = None,
    *,
    aliased: frozenset[str] = frozenset(),
    memo: MutableMapping[str, Any] | None = None,
    placements: abc.Mapping[str, ir.Placement] | None = None,
) -> Derivation:
    """The explicit program for a tile program on a mesh.

    `aliased` names the tensors that may share memory. `memo` collects isl's answers and the search's result, as JSON,
    and supplies them to a later call. With `placements`, or with private memories, tensors are cut into shards.
    """
    memo, mapping = {} if memo is None else memo, as_mapping(mapping)
    placed, aliases = placements is not None or mesh.private_dram, Aliases(aliased)
    kernel = unrolled(kernel) if placed else kernel
    machine, solver, names = Rates(mesh, placed), Solver(memo), names_in(kernel)
    shards = shards_of(kernel, placements or {}, mesh.grid, aliases, names) if placed else None
    choices = replace(mapping, candidate=None, fuse=None), sorted(aliased), placements
    question = repr((identity(kernel), mesh, mesh.description, choices))
    key = hashlib.sha256(question.encode()).hexdigest()
    mappers, plans, place = list[Mapper](), list[MappingPlan](), mapping.candidate or 1

    def mapped(number: int, on: Rates, names: Names, **forced: Any) -> tuple[Mapper, MappingPlan]:
        launch, repeat = kernel.launches[number], kernel.repeat_of(number)
        own = replace(kernel, scalars=(*kernel.scalars, repeat.var)) if repeat else kernel
        chosen, remembered = replace(mapping.over(launch.mapping), **forced), f"{key} {number} {on.mesh} {forced}"
        mapper = Mapper(own, launch, chosen, on, aliases, solver, names, remembered, shards)
        return mapper, mapper.plan(*mapper.ranking[min(place, len(mapper.ranking)) - 1])

    for number in range(len(kernel.launches)):
        mapper, plan = mapped(number, machine, names)
        mappers, plans, names = [*mappers, mapper], [*plans, plan], plan.space.names
    if place > (most := max((len(mapper.ranking) for mapper in mappers), default=1)):
        raise ArgumentError(f"the mapping asks for candidate {place}, and there are only {most}", kernel.span)

    def candidate(place: int) -> Derivation:
        return derive(
            kernel, mesh, replace(mapping, candidate=place), aliased=aliased, memo=memo, placements=placements
        )

    return Derivation(kernel, mesh, mappers, plans, candidate, mapped)


def lower_spmd(kernel: TileKernel, mesh: Mesh, aliased: frozenset[str], memo: MutableMapping[str, Any]) -> ir.Kernel:
    """The explicit program for one in TileLang-Mesh's dialect, which leaves nothing to map."""
    cores = Spmd(kernel, mesh, Aliases(aliased), Solver(memo), names_in(kernel))
    return cores.kernel(map(cores.written, unrolled(kernel).launches))


def identity(kernel: TileKernel) -> str:
    """A text that two tile programs have in common only if they derive alike."""
    lines = [repr((t.name, t.dtype, t.shape, t.placement, t.temporary)) for t in kernel.tensors]
    lines += [repr(kernel.scalars), *(repr((r.var, r.count, r.launches)) for r in kernel.repeats)]
    for launch in kernel.launches:
        lines += [repr((launch.blocks, launch.extents, launch.mapping)), *printer.body(launch.body)]
        lines += [repr((b.name, b.dtype, b.shape, b.space)) for b in walk.find(launch.body, ir.Buffer)]
        lines += [repr(loop.stages) for loop in walk.statements(launch.body) if isinstance(loop, Pipelined)]
    return "\n".join(lines)


def names_in(kernel: TileKernel) -> Names:
    """A source of names that the kernel does not use yet."""
    names, bodies = Names(), tuple((*launch.blocks, *launch.body) for launch in kernel.launches)
    pipes, loops = (port.pipe for port in walk.find(bodies, Port)), [repeat.var for repeat in kernel.repeats]
    named = [*kernel.tensors, *walk.find(bodies, ir.Named), *pipes]
    for name in {thing.name for thing in named} | {
        var.name for var in walk.find((kernel.scalars, loops, bodies), ir.Var)
    }:
        names.fresh(name)
    return names


def _warning(overlap: Overlap) -> str:
    name = overlap.write.tensor.name
    if overlap.other.mode == "read":
        what = f"a block writes elements of `{name}` that another block reads at {overlap.other.statement.span}"
    else:
        what = f"several blocks write the same elements of `{name}`"
    advice = "Blocks run in any order, so the result is defined only if they agree on the values."
    return located(f"{what}\n{advice}", overlap.write.statement.span)


class Derivation:
    """A tile program's explicit `kernel`, and the `mesh` to compile it for.

    Each launch has one of `plans`, from one of `mappers`. `candidate` derives another place in their rankings.
    `mapped` maps one launch again, for fusion.
    """

    def __init__(
        self,
        tiled: TileKernel,
        mesh: Mesh,
        mappers: list[Mapper],
        plans: list[MappingPlan],
        candidate: abc.Callable[[int], Derivation],
        mapped: abc.Callable[..., tuple[Mapper, MappingPlan]],
    ) -> None:
        self.mappers, self.plans, self._candidate, self._tiled = mappers, plans, candidate, tiled
        self.fusion: Fusion | None = None
        overlaps = [overlap for plan in self.plans for overlap in plan.space.prepared.overlaps.values()]
        self.warnings = tuple(_warning(overlap) for overlap in overlaps if overlap.certain)

        names = deepcopy(plans[-1].space.names) if plans else Names()
        self.transfers: list[list[str]] = [[] for _ in plans]  # between private memories, in words
        if plans and (shards := plans[0].space.shards):
            placed = replace(tiled, tensors=tuple(shards.values()))
            cores = Spmd(placed, mesh, mappers[0].aliases, plans[0].space.solver, names)
            self.kernel, self.mesh = cores.kernel(map(cores.scheduled, tiled.launches, plans)), mesh
            self.transfers = cores.transfers
            return
        flagged = {overlap.write.tensor: replace(overlap.write.tensor, overlapping=True) for overlap in overlaps}
        tensors = tuple(flagged.get(tensor, tensor) for tensor in tiled.tensors)

        def lowered(plan: MappingPlan, names: Names) -> ir.Launch:
            launch = split(plan, names)
            programs = (replace(program, body=walk.substitute(program.body, flagged)) for program in launch.programs)
            return replace(launch, programs=tuple(programs)) if flagged else launch

        launches = tuple(lowered(plan, names) for plan in self.plans)
        self.kernel = ir.Kernel(tiled.name, tensors, tiled.scalars, launches, span=tiled.span)
        if len(launches) > 1 or tiled.repeats:
            from corelane.polyhedral.fusion.fused import Fusion
            from corelane.polyhedral.fusion.remapping import MappedStages

            stages = MappedStages(tiled, self.kernel, list(zip(mappers, plans, strict=True)), mapped, lowered, names)
            self.fusion = Fusion(stages)
            self.kernel = self.fusion.kernel
            final = [stages.origins[stage.launch] for group in self.fusion.groups for stage in group.stages]
            self.mappers, self.plans = [mapper for mapper, _ in final], [plan for _, plan in final]
        rows, columns = map(max, zip(mesh.grid, *(launch.grid for launch in self.kernel.launches), strict=True))
        self.mesh = mesh if (rows, columns) == mesh.grid else replace(mesh, grid=(rows, columns))

    @property
    def summary(self) -> str:
        return " | ".join(map(summary, self.plans))

    def candidates(self) -> list[Derivation]:
        """The derivations that did best, in order. `Mapping(candidate=n)` chooses the n-th, counting from 1."""
        return [self._candidate(n + 1) for n in range(max(len(mapper.ranking) for mapper in self.mappers))]

    def traffic(self, scalars: abc.Mapping[str, Any] | None = None) -> tuple[int, int]:
        """The bytes that a run will read from and write to main memory. It is exact if only copies move them, and
        data decides none of those, and tiles of private memories touch no padding and are only read or only written."""
        given, local = self._tiled.scalars, {tensor.name for tensor in self.kernel.tensors if is_local(tensor)}
        if missing := [var.name for var in given if var.name not in (scalars or {})]:
            raise ArgumentError(f"the traffic of `{self.kernel.name}` depends on `{missing[0]}`, which has no value")
        values = {var: np.asarray((scalars or {})[var.name]).astype(var.dtype.numpy)[()] for var in given}
        read = written = 0.0
        for number, plan in enumerate(self.plans):
            if plan.space.shards:
                moved = ShardCostModel(plan.space, values, exact=True).totals(plan)
                read, written = read + moved[0], written + moved[1]
                continue
            repeat = self._tiled.repeat_of(number)
            for trip in [{repeat.var: np.int64(n)} for n in range(repeat.count)] if repeat else [{}]:
                traffic = TrafficModel(plan.space, values | trip, exact=True, without=local)
                read += traffic.direct_reads + sum(traffic.read(*item, plan.schedule) for item in plan.reuses.items())
                written += traffic.written
        return round(read), round(written)

    @cached_property
    def account(self) -> str:
        """The mapping, and why it won."""
        name, several = self.kernel.name, len(self.plans) > 1
        titles = (f"{name}, launch {n}" if several else name for n in range(1, len(self.plans) + 1))
        parts = list(map(account, titles, self.plans, self.mappers, self.transfers))
        return "\n".join([self.fusion.account, *parts] if self.fusion else parts)

    @cached_property
    def source(self) -> str:
        """The kernel as a Python module in the explicit language."""
        about = f"Derived by Corelane from the tile program at {self.kernel.span}.\n"
        about += "".join(f"Cores, {summary(plan)}\n" for plan in self.plans)
        return python_source(self.kernel, about)

    @property
    def sources(self) -> Sources:
        return Sources(self)


class Sources(abc.Mapping[str, str]):
    """The files that `corelane build` writes for this stage, by their endings. Each is made when it is read."""

    def __init__(self, derivation: Derivation) -> None:
        self.derivation = derivation
        self._makers = {"py": lambda: derivation.source, "mapping.txt": lambda: derivation.account}

    def __getitem__(self, key: str) -> str:
        return self._makers[key]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)
