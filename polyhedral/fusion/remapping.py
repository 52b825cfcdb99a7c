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
from corelane.polyhedral.mapping.costs import Cost, CostModel
from corelane.polyhedral.mapping.mapper import Mapper
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.model.rates import Rates

Origin: TypeAlias = tuple[Mapper, MappingPlan]
_UNASKED = Cost(0.0, 0.0, 0.0, 0.0, 1.0, 0.0)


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
        plan, cost = self.origins[launch][1], _UNASKED
        if not self.machine.mesh.private_caches and self.wanted is not False:  # elsewhere, nothing is decided by them
            cost = CostModel(plan.space, plan.space.scenarios[0]).cost(plan)
        return Stage.of(number, launch, cost, self._kernel, self._tiled.repeat_of(number))

    def has_given_grid(self, stage: Stage) -> bool:
        return self.origins[stage.launch][0].mapping.grid is not None

    def again(self, stage: Stage, mesh: Mesh, grid: tuple[int, int] | None = None) -> Stage:
        """On a mesh that may have less memory, and on a `grid` or with no more cores than can all be running."""
        if (key := (stage.number, repr((mesh, grid)))) not in self._again:
            forced = {"grid": grid or mesh.grid} if grid or self.machine.oversubscribes else {}
            mapper, plan = self._mapped(stage.number, Rates(mesh), self.names, **forced)
            self.names = deepcopy(plan.space.names)
            self.origins[launch := self._lowered(plan, self.names)] = mapper, plan
            self._again[key] = self._stage(stage.number, launch)
        return replace(self._again[key], repeat=stage.repeat)
