"""The iteration space of a launch's blocks: its axes, the work along them, and each load's invariant axes."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import Pipelined
from corelane.polyhedral.mapping.panels import Panel, find_panel
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.accesses import BlockProgram, Guard, Nest, NestAccess, NestLoop, control
from corelane.polyhedral.model.rates import Rates
from corelane.polyhedral.model.relations import Instance, Solver, System
from corelane.polyhedral.staging.preparation import Prepared

_LARGE, _MIDDLING, _SMALL = 4096, 128, 3  # stand-ins for a size that is known only at launch
_MOST_AXES = 6
_PROFILE_POINTS = 65


@dataclass(frozen=True)
class Axis:
    """An axis of the grid of blocks, or one digit of it where indices divide it, as `head // 4` does."""

    var: ir.Var
    extent: ir.Expr
    source: int  # its position in the launch's grid

    @property
    def size(self) -> int | None:
        return ex.constant(self.extent)


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A load that the reader does. Its `access` is in terms of the axes."""

    ring: ir.Ring
    access: NestAccess
    fixed: frozenset[int]  # along these axes, blocks read the same tiles at the same steps
    # Or do so for as long as they loop: whether start and stop rise.
    trends: dict[int, dict[NestLoop, tuple[bool, bool]]]
    panel: Panel | None

    @property
    def stages(self) -> int:
        asked = [loop.statement.stages for loop in self.access.loops if isinstance(loop.statement, Pipelined)]
        return next((stages for stages in reversed(asked) if stages > 0), 0)


class Space:
    def __init__(self, prepared: Prepared, machine: Rates, solver: Solver, names: Names) -> None:
        self.prepared, self.block, self.machine, self._solver = prepared, prepared.block, machine, solver
        self.axes: list[Axis] = []
        self.blocks: dict[ir.Var, ir.Expr] = {}  # each index of a block, in terms of the axes
        self._split(names)
        self.scenarios = self._scenarios()
        self._work = self._weigh()
        self.uneven = self._heaviest_first(names)  # the axis along which blocks differ most in their work
        self.copies = [self.in_axes(access) for access in self.block.accesses if access.is_copy]
        self.prefetches = [self._prefetch(access) for access in self.copies if access.mode == "read"]

    @property
    def domain(self) -> tuple[NestLoop, ...]:
        return tuple(counting.span(axis.var, axis.extent) for axis in self.axes)

    def in_axes(self, access: NestAccess) -> NestAccess:
        return replace(access, origin=walk.substitute(access.origin, self.blocks), nest=self._nest(access.nest))

    def _nest(self, nest: Nest) -> Nest:
        def moved(node: ir.Expr) -> ir.Expr:
            return walk.substitute(node, self.blocks)

        return tuple(
            Guard(moved(level.condition))
            if isinstance(level, Guard)
            else replace(level, start=moved(level.start), stop=moved(level.stop), step=moved(level.step))
            for level in nest
        )

    def _split(self, names: Names) -> None:
        """The last index of a block is the slowest, as on a GPU, and axes go from slow to fast."""
        cuts, spare = _cuts(self.block), _MOST_AXES - len(self.block.extents)
        for source, extent in reversed(list(enumerate(self.block.extents))):
            var, scales, size = self.block.launch.blocks[source], [1], ex.constant(extent)
            for cut in sorted(cuts[var]):
                if spare > 0 and cut > 1 and cut % scales[0] == 0 and cut != size and affine.quotient(extent, cut):
                    scales.insert(0, cut)
                    spare -= 1
            index: ir.Expr = ex.ZERO
            for n, scale in enumerate(scales):
                digits = ex.index(scales[n - 1] // scale) if n else affine.quotient(extent, scale)
                assert digits is not None
                if digits != ex.ONE:
                    part = "" if len(scales) == 1 else "_high" if n == 0 else "_low" if scale == 1 else "_middle"
                    digit = ir.Var(names.fresh(var.name + part)) if part or var != ir.Var(var.name) else var
                    self.axes.append(Axis(digit, digits, source))
                    index = ex.add(index, ex.mul(digit, scale))
            self.blocks[var] = ex.cast(index, var.dtype)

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
            work[nest[:cut]] += lanes * self.machine.cycles(statement)
        return {self._nest(nest): cycles for nest, cycles in work.items() if cycles}

    def work(self, values: counting.Values) -> float:
        """The mean cycles of a block."""
        total = sum(cycles * counting.total(self.domain + nest, (), values) for nest, cycles in self._work.items())
        return total / max(math.prod(self.sizes(values)), 1)

    def profile(self, number: int, values: counting.Values) -> Any:
        """The work of blocks at evenly spread places on one axis, relative to their mean."""
        axis, size = self.axes[number], max(self.sizes(values)[number], 1)
        places = np.linspace(0, size - 1, min(size, _PROFILE_POINTS)).round().astype(np.int64)
        others = self.domain[:number] + self.domain[number + 1 :]
        at = {**values, axis.var: places}
        work = sum((c * counting.total(others + nest, (), at) for nest, c in self._work.items()), np.zeros(len(places)))
        return work / work.mean() if work.any() else work + 1

    def _heaviest_first(self, names: Names) -> int | None:
        steering = walk.variables(tuple(node for nest in self._work for node in control(nest)))
        profiles = {n: self.profile(n, self.scenarios[0]) for n, axis in enumerate(self.axes) if axis.var in steering}
        number = max(profiles, key=lambda n: profiles[n].std(), default=None)
        if number is None or profiles[number].std() < 0.1:
            return None
        work, axis = profiles[number], self.axes[number]
        if work[: len(work) // 2].sum() < work[(len(work) + 1) // 2 :].sum():
            var = ir.Var(names.fresh(f"{axis.var.name}_from_end"))
            self.axes[number] = replace(axis, var=var)
            flipped = {axis.var: ex.sub(affine.collected(ex.sub(axis.extent, 1)), var)}
            self.blocks = {block: walk.substitute(index, flipped) for block, index in self.blocks.items()}
            self._work = self._weigh()
        return number

    def _prefetch(self, access: NestAccess) -> Prefetch:
        copy = access.statement
        assert isinstance(copy, ir.Copy) and isinstance(copy.dst.memory, ir.Slot)
        ring = copy.dst.memory.ring
        original = self.block.accesses[access.position]
        if access.tensor in self.prepared.changing or not self.block.is_static(original):
            return Prefetch(ring, access, frozenset(), {}, None)
        guards = [level.condition for level in access.nest if isinstance(level, Guard)]
        fixed, trends = set(), {}
        for number in range(len(self.axes)):
            if self._varies(access, number, [*access.origin, *guards]):
                continue
            moving = [loop for loop in access.loops if self._varies(access, number, list(control((loop,))))]
            slopes = {loop: self._trend(access, number, loop) for loop in moving}
            if not moving:
                fixed.add(number)
            elif all(slopes.values()):
                trends[number] = {loop: slope for loop, slope in slopes.items() if slope}
        panel = find_panel(access, copy.dst.memory in self.block.overrun) if fixed or access.loops else None
        return Prefetch(ring, access, frozenset(fixed), trends, panel)

    def _neighbours(self, access: NestAccess, number: int) -> tuple[System, Instance, Instance]:
        """Two blocks that are next to each other on one axis, at the same iteration of every loop."""
        var = self.axes[number].var
        shared = (*self.block.scalars, *(axis.var for axis in self.axes), *(loop.var for loop in access.loops))
        system, here, there = System(), Instance("", (var,), shared), Instance("'", (var,), shared)
        for at in (here, there):
            system.within([axis.var for axis in self.axes], [axis.extent for axis in self.axes], at)
        system.require(f"{system.value(var, there)} = {system.value(var, here)} + 1")
        return system, here, there

    def _varies(self, access: NestAccess, number: int, nodes: list[ir.Expr]) -> bool:
        nodes = [node for node in nodes if self.axes[number].var in walk.variables(node)]
        if not nodes:
            return False
        system, here, there = self._neighbours(access, number)
        system.differ(nodes, here, there)
        return not self._solver.is_empty(system)

    def _trend(self, access: NestAccess, number: int, loop: NestLoop) -> tuple[bool, bool] | None:
        """Whether a loop's start and its stop rise or fall along an axis, if each does only one of those."""

        def rises(bound: ir.Expr) -> bool | None:
            for relation, answer in ((">", True), ("<", False)):
                system, here, there = self._neighbours(access, number)
                system.require(f"{system.value(bound, here)} {relation} {system.value(bound, there)}")
                if self.axes[number].var not in walk.variables(bound) or self._solver.is_empty(system):
                    return answer
            return None

        start, stop = rises(loop.start), rises(loop.stop)
        return None if start is None or stop is None or loop.step != ex.ONE else (start, stop)


def _cuts(block: BlockProgram) -> dict[ir.Var, set[int]]:
    """For each index of a block, the constants by which the places of loads and the bounds of loops divide it."""
    cuts: dict[ir.Var, set[int]] = defaultdict(set)

    def digit(node: ir.Expr) -> tuple[ir.Var, int] | None:
        if isinstance(node, ir.Cast):
            return digit(node.value)
        if isinstance(node, ir.Var) and node in block.launch.blocks:
            return node, 1
        if isinstance(node, ir.Op) and node.name in ("floordiv", "mod") and (inner := digit(node.args[0])):
            if (divisor := ex.constant(node.args[1]) or 0) > 0:
                cuts[inner[0]].add(inner[1] * divisor)
                return inner[0], inner[1] * (divisor if node.name == "floordiv" else 1)
        return None

    for access in block.accesses:
        if access.is_copy and access.mode == "read":
            for node in walk.find((*access.origin, *control(access.nest)), ir.Op):
                digit(node)
    return cuts
