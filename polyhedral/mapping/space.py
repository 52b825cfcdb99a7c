"""The iteration space of a launch's blocks: its axes, the work along them, and its loads."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.ports import Port
from corelane.dataflow.ir.sharding import Shard
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.accesses import Nest, NestAccess, NestLoop, control
from corelane.polyhedral.model.axes import Grid
from corelane.polyhedral.model.prefetches import Prefetch, ReuseAnalysis
from corelane.polyhedral.model.rates import Rates
from corelane.polyhedral.model.relations import Solver
from corelane.polyhedral.movement.partials import Split
from corelane.polyhedral.staging.preparation import Prepared

_LARGE, _MIDDLING, _SMALL = 4096, 128, 3  # stand-ins for a size that is known only at launch
_PROFILE_POINTS = 65


class Space:
    """If a reduction is `split`, `part` is the number of the axis that counts its parts.

    With `exchanges`, its loads are also analysed for what neighbouring cores could give each other.
    With private memories, it has the `shards` of every tensor.
    """

    def __init__(
        self,
        prepared: Prepared,
        machine: Rates,
        solver: Solver,
        names: Names,
        split: Split | None,
        exchanges: bool,
        shards: Mapping[ir.Tensor, Shard] | None = None,
    ) -> None:
        self.prepared, self.block, self.machine, self.solver = prepared, prepared.block, machine, solver
        self.names, self.split, self.exchanges, self.shards = names, split, exchanges, shards or {}
        self.grid = Grid(self.block, names, whole=len(self.block.extents) - 1 if split else None)
        self.axes = self.grid.axes
        self.part = 0 if split else None
        self.scenarios = self._scenarios()
        self._work = self._weigh()
        self.uneven = self._heaviest_first()  # the axis along which blocks differ most in their work
        self.copies = [self.grid.in_axes(access) for access in self.block.accesses if access.is_copy]
        self.prefetches = [self._prefetch(access) for access in self.copies if access.mode == "read"]

    @property
    def domain(self) -> tuple[NestLoop, ...]:
        return self.grid.domain

    @property
    def roots(self) -> tuple[NestLoop, ...]:
        """The domain with only the first part of each block, which has the most to do."""
        return tuple(replace(axis, stop=ex.ONE) if n == self.part else axis for n, axis in enumerate(self.domain))

    @property
    def parts(self) -> int:
        return self.split.parts if self.split else 1

    def _scenarios(self) -> list[dict[ir.Var, Any]]:
        """Values of the scalars to judge mappings by. One that counts blocks, as a batch does, may well be small."""
        large = {var: np.int64(_LARGE) for var in self.block.scalars}
        counts = {term for axis in self.axes for term in affine.linear(axis.extent).terms if isinstance(term, ir.Var)}
        scenarios = [large, large | dict.fromkeys(counts, np.int64(_SMALL))] if counts else [large]
        # Without caches, distributing one axis looks best for its wide multicasts, and idles most cores if it is short.
        lengths = walk.variables([axis.extent for axis in self.axes]) - counts
        if lengths and not self.machine.has_caches:
            scenarios.append(scenarios[-1] | dict.fromkeys(lengths, np.int64(_MIDDLING)))
        return scenarios

    def sizes(self, values: counting.Values) -> tuple[int, ...]:
        return tuple(max(int(counting.evaluate(axis.extent, values, _LARGE)), 0) for axis in self.axes)

    def _weigh(self) -> dict[Nest, float]:
        """The cycles that one iteration of each nest takes. Maps count as part of the nest around them."""
        work: dict[Nest, float] = defaultdict(float)
        for statement, nest in self.block.statements:
            in_map = [isinstance(level, NestLoop) and isinstance(level.statement, ir.Map) for level in nest]
            cut = in_map.index(True) if any(in_map) else len(nest)
            lanes = math.prod(len(level.values) for level in nest[cut:] if isinstance(level, NestLoop) and level.values)
            work[nest[:cut]] += self.machine.cycles(statement, lanes)
        return {self.grid.nest(nest): cycles for nest, cycles in work.items() if cycles}

    def work(self, values: counting.Values) -> tuple[float, float]:
        """The mean cycles of a block or of its first part, and how many of those go to merging partial results."""
        total = merging = 0.0
        for nest, cycles in self._work.items():
            total += (own := cycles * counting.total(self.roots + nest, (), values))
            if self.split and nest and isinstance(nest[0], NestLoop) and nest[0].var == self.split.level:
                merging += own
        blocks = max(math.prod(self.sizes(values)), 1) / self.parts
        return total / blocks, merging / blocks

    def cut_bytes(self, values: counting.Values) -> float:
        """The mean bytes that a block copies out of frames."""
        copies = ((s, nest) for s, nest in self.block.statements if isinstance(s, ir.Copy))
        local = ((s, nest) for s, nest in copies if not walk.find(s, ir.Tensor))
        total = sum(s.src.nbytes * counting.total(self.domain + self.grid.nest(nest), (), values) for s, nest in local)
        return float(total) / max(math.prod(self.sizes(values)), 1)

    def profile(self, number: int, values: counting.Values) -> Any:
        """The work of blocks at evenly spread places on one axis, relative to their mean."""
        axis, size = self.axes[number], max(self.sizes(values)[number], 1)
        places = np.linspace(0, size - 1, min(size, _PROFILE_POINTS)).round().astype(np.int64)
        others = self.domain[:number] + self.domain[number + 1 :]
        at = {**values, axis.var: places}
        work = sum((c * counting.total(others + nest, (), at) for nest, c in self._work.items()), np.zeros(len(places)))
        return work / work.mean() if work.any() else work + 1

    def _heaviest_first(self) -> int | None:
        steering = walk.variables(tuple(node for nest in self._work for node in control(nest)))
        steered = [n for n, axis in enumerate(self.axes) if axis.var in steering and n != self.part]
        profiles = {n: self.profile(n, self.scenarios[0]) for n in steered}
        number = max(profiles, key=lambda n: profiles[n].std(), default=None)
        if number is None or profiles[number].std() < 0.1:
            return None
        work = profiles[number]
        if not self.shards and work[: len(work) // 2].sum() < work[(len(work) + 1) // 2 :].sum():
            self.grid.reverse(number)
            self._work = self._weigh()
        return number

    def _prefetch(self, access: NestAccess) -> Prefetch:
        copy = access.statement
        assert isinstance(copy, ir.Copy) and isinstance(copy.dst.memory, ir.Slot)
        is_static = self.block.is_static(self.block.accesses[access.position])
        if not is_static or access.tensor in self.prepared.changing or isinstance(access.tensor, Port):
            return Prefetch(copy.dst.memory.ring, access)
        return ReuseAnalysis(self.grid, access, self.solver).prefetch(copy.dst.memory, self.exchanges)
