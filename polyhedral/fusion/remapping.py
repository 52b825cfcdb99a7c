"""The stages of a tile program, each from the mapper: as it would run alone, or again for a share of the machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import TileKernel
from corelane.dataflow.machine.mesh import Mesh
from corelane.polyhedral.fusion.stages import Stage
from corelane.polyhedral.mapping.costs import CostModel
from corelane.polyhedral.mapping.mapper import Mapper
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.model.rates import Rates

Origin: TypeAlias = tuple[Mapper, MappingPlan]


class MappedStages:
    """`kernel` has one launch for each of `tiled`'s. `origins` says where any stage's launch came from."""

    def __init__(
        self,
        tiled: TileKernel,
        kernel: ir.Kernel,
        origins: Sequence[Origin],
        mapped: Callable[..., Origin],
        lowered: Callable[[MappingPlan, Names], ir.Launch],
        names: Names,
    ) -> None:
        mapper, plan = origins[0]
        self.machine, self.aliases, self.solver, self.names = mapper.machine, mapper.aliases, plan.space.solver, names
        self.wanted, self.origins = mapper.mapping.fuse, dict(zip(kernel.launches, origins, strict=True))
        self._tiled, self._kernel, self._mapped, self._lowered = tiled, kernel, mapped, lowered
        self._again: dict[tuple[int, str], Stage] = {}
        self.stages = [self._stage(number, launch) for number, launch in enumerate(kernel.launches)]

    def _stage(self, number: int, launch: ir.Launch) -> Stage:
        plan, cycles = self.origins[launch][1], 0.0
        if not self.machine.mesh.private_caches and self.wanted is not False:  # elsewhere, nothing is decided by them
            cycles = CostModel(plan.space, plan.space.scenarios[0]).cost(plan).cycles
        return Stage.of(number, launch, cycles, self._kernel, self._tiled.repeat_of(number))

    def again(self, stage: Stage, mesh: Mesh) -> Stage:
        """On a mesh that may have less memory, and with no more cores than can all be running."""
        if (key := (stage.number, repr(mesh))) not in self._again:
            grid = {"grid": mesh.grid} if self.machine.oversubscribes else {}
            mapper, plan = self._mapped(stage.number, Rates(mesh), self.names, **grid)
            self.names = deepcopy(plan.space.names)
            self.origins[launch := self._lowered(plan, self.names)] = mapper, plan
            self._again[key] = self._stage(stage.number, launch)
        return replace(self._again[key], repeat=stage.repeat)
