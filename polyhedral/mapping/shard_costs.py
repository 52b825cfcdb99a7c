"""The cost of a plan on private memories, where a tile comes from its owners and a result goes to them.

Who owns a tile changes from step to step, so no closed form gives the traffic. Instead the schedule and the accesses
are evaluated for all cores at a fixed number of steps, whatever the tensors' size.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE, Sharding
from corelane.polyhedral.mapping.costs import Cost, CostModel, Pipeline
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.mapping.schedule import Schedule
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.accesses import Guard, Nest, NestAccess
from corelane.polyhedral.model.routes import Flow, Messages, members

_CORE = ir.Var("<row>"), ir.Var("<column>")
_STEPS, _MOST_CELLS = 64, 1 << 18  # steps to evaluate, and their number times that of the pairs of cores
_GOLDEN = (math.sqrt(5) - 1) / 2
_UNKNOWN_ITERATIONS = 8


class Steps(NamedTuple):
    """Some of the times at which cores make an access. Arrays broadcast over rows, columns and these steps."""

    values: dict[ir.Var, Any]
    active: Any
    weights: Any  # how many times each one stands for


class Moves(NamedTuple):
    """What one access moves, and the time that this takes if nothing is in its way."""

    access: NestAccess
    nbytes: Any  # by the user's row and column, and the owner's; a group's first core stands for it
    spans: tuple[bool, ...]  # whether a group stretches over all rows, and over all columns
    steps: float
    alone: Any  # by core, where its mover waits for no other core's
    together: float  # where they all take each step together
    is_broadcast: bool  # no core serves more than one tile in a step

    @property
    def total(self) -> float:
        return float(self.nbytes.sum())


class ShardCostModel(CostModel):
    def __init__(self, space: Space, values: counting.Values, exact: bool = False) -> None:
        super().__init__(space, values)
        self.grid, self.exact = self.machine.mesh.grid, exact
        self._most = max(min(_STEPS, _MOST_CELLS // self.machine.cores**2), 1)
        rows, columns = np.arange(self.grid[0])[None, :, None], np.arange(self.grid[1])[None, None, :]
        self._cores = dict(zip(_CORE, (rows, columns), strict=True))
        self._moves: dict[object, Moves] = {}
        self._steps: dict[object, Steps] = {}
        self._bounds: dict[Sharding, list[list[Any]]] = {}

    def _evaluate(self, node: ir.Expr, values: counting.Values, unknown: int = 0) -> Any:
        return counting.evaluate(node, values, unknown) + np.zeros((1, 1, 1), np.int64)

    def _repeat(self, steps: Steps, count: int) -> tuple[Steps, Any]:
        """Go into a loop of this many iterations. Gives the new steps, and the iteration that each is in."""
        have = len(steps.weights)
        if self.exact or have * count <= self._most:
            parent, iteration = np.divmod(np.arange(have * count), count or 1)
        else:  # a golden-ratio sequence, which falls in with no period of the accesses
            parent = np.arange(self._most) % have
            turn = _GOLDEN * (1 + math.sqrt(2) * len(steps.values))
            iteration = (np.arange(self._most) * turn % 1 * count).astype(np.int64)

        def taken(array: Any) -> Any:
            return array[parent] if np.ndim(array) and len(array) > 1 else array

        weights = steps.weights[parent] * count / np.maximum(np.bincount(parent, minlength=1)[parent], 1)
        values = {var: taken(value) for var, value in steps.values.items()}
        return Steps(values, taken(steps.active), weights), iteration[:, None, None]

    def _walk(self, schedule: Schedule, level: int, nest: Nest) -> Steps:
        """Through the loops of this many distributions, and then through a nest."""
        key = schedule.grid, schedule.repeated, schedule.distributions[:level], nest
        if key in self._steps:
            return self._steps[key]
        if nest:
            steps, inner = self._walk(schedule, level, nest[:-1]), nest[-1]
            if isinstance(inner, Guard):
                steps = steps._replace(active=steps.active & (self._evaluate(inner.condition, steps.values, 1) > 0))
            else:
                step, count = inner.step, ex.cdiv(ex.sub(inner.stop, inner.start), inner.step)
                most = (self._evaluate(count, steps.values, _UNKNOWN_ITERATIONS) * steps.active).max(initial=0)
                steps, iteration = self._repeat(steps, int(most))
                steps.values[inner.var] = self._evaluate(inner.start, steps.values) + iteration * self._evaluate(
                    step, steps.values, 1
                )
                within = iteration < self._evaluate(count, steps.values, _UNKNOWN_ITERATIONS)
                steps = steps._replace(active=steps.active & within)
        elif level:
            distribution, grid, axes = schedule.distributions[level - 1], schedule.grid, self.space.axes
            count, number = ex.index(distribution.size(self.sizes)), ir.Var("<number>")
            rounds, end = distribution.rounds(count, grid), distribution.end(count, grid)
            steps, iteration = self._repeat(self._walk(schedule, level - 1, ()), ex.constant(rounds) or 0)
            own, end = walk.substitute(
                (distribution.number(number, rounds, grid), end), dict(zip(HERE, _CORE, strict=True))
            )
            values = steps.values
            values[number] = self._evaluate(own, values | {number: iteration})
            for axis, digit in zip(distribution.axes, distribution.digits(number, axes), strict=True):
                values[axes[axis].var] = self._evaluate(digit, values)
            steps = steps._replace(active=steps.active & (values[number] < self._evaluate(end, values)))
        else:
            active = np.ones((1, 1, 1), bool)
            for n in (n for n in (0, 1) if n not in schedule.repeated and schedule.grid[n] < self.grid[n]):
                active = active & (self._cores[_CORE[n]] < schedule.grid[n])
            anywhere = {axis.var: np.int64(0) for axis in self.space.axes}
            steps = Steps({**self.traffic.values, **anywhere, **self._cores}, active, np.ones(1))
        self._steps[key] = steps
        return steps

    def _held(self, access: NestAccess, origin: list[Any]) -> Any:
        """By step and core, how many elements of its tile every shard has."""
        sharding, held = self.space.shards[access.tensor].sharding, np.ones((1,) * 5)
        if sharding not in self._bounds:
            ends = (sharding.bounds(axis, _CORE) for axis in range(len(origin)))
            self._bounds[sharding] = [[self._evaluate(end, self._cores)[0] for end in pair] for pair in ends]
        for at, extent, (start, stop) in zip(origin, access.extents, self._bounds[sharding], strict=True):
            first = at[..., None, None]
            held = held * np.maximum(np.minimum(first + extent, stop) - np.maximum(first, start), 0)
        return held

    def _moved(self, access: NestAccess, schedule: Schedule, level: int) -> Moves:
        around = sorted(schedule.distributions[:level], key=lambda each: each.axes)  # their order changes nothing
        schedule = replace(schedule, distributions=tuple(around), resident=True)
        key = access.statement, access.nest, access.extents, schedule
        if key not in self._moves:
            sharding, steps = self.space.shards[access.tensor].sharding, self._walk(schedule, level, access.nest)
            origin = [self._evaluate(at, steps.values) for at in access.origin]
            held, reading = self._held(access, origin), access.mode == "read"
            same = [not any(np.diff(at, axis=n).any() for at in origin) for n in (1, 2)]
            spans = tuple(reading and schedule.share and sharding.splits(n) and same[n] for n in (0, 1))
            active = steps.active
            for n, size in enumerate(self.grid):
                if spans[n]:
                    active = active.any(n + 1, keepdims=True) & (self._cores[_CORE[n]] == 0)
                elif not sharding.splits(n) if reading else n in schedule.repeated:  # each keeps to its own
                    held = held * np.eye(size).reshape((1, 1, size, 1, size) if n else (1, size, 1, size, 1))
            nbytes = held * (active[..., None, None] * (access.tensor.dtype.nbytes(1024) / 1024))
            nbytes = np.broadcast_to(nbytes, (len(steps.weights), *self.grid, *self.grid))
            self._moves[key] = self._timed(access, nbytes, steps.weights, spans, schedule.forward)
        return self._moves[key]

    def _timed(self, access: NestAccess, nbytes: Any, weights: Any, spans: tuple[bool, ...], forward: bool) -> Moves:
        """`nbytes` is by step, user and owner."""
        machine, moved = self.machine, nbytes > 0
        held, pieces, own = nbytes.sum((1, 2)), moved.sum((1, 2)), np.einsum("srcrc->src", nbytes) * (not any(spans))
        messages, sent = pieces - (own > 0), held - own
        banks, together = pieces * machine.access + held / machine.bank_rate, np.zeros(len(weights))
        if messages.any() and access.mode == "read":
            relays = max(sum(size - 1 for size, whole in zip(self.grid, spans, strict=True) if whole and forward), 1)
            serving = banks + relays * (messages * machine.message(0) + sent / machine.link_rate)
            banks, together = np.zeros_like(banks), serving.max((1, 2))
            if not any(spans):  # a core waits only for its neighbours, so it may be a step ahead of the slowest
                busiest = np.tensordot(weights, serving, 1).argmax()
                together = (together + serving.reshape(len(weights), -1)[:, busiest]) / 2
        elif messages.any():  # a writer sends a whole tile to each owner, and one multicast reaches its replicas
            sharding = self.space.shards[access.tensor].sharding
            sends = moved.any(tuple(3 + n for n in (0, 1) if not sharding.splits(n)), keepdims=True).sum((3, 4))
            tile = access.tensor.dtype.nbytes(math.prod(access.extents))
            together = np.maximum(sends, pieces).max((1, 2)) * machine.message(tile)
        total, alone, together = (np.tensordot(weights, each, 1) for each in (nbytes, banks, together))
        return Moves(access, total, spans, weights.sum(), alone, float(together), any(spans) and (pieces <= 1).all())

    def moves(self, plan: MappingPlan) -> Iterator[tuple[Moves, object]]:
        """Those of each copy, with what it has in common with the copies that are made in the same steps."""
        schedule, kept = plan.schedule, {p.access: (p.panel, r.level) for p, r in plan.reuses.items()}
        for access in (access for access in self.space.copies if access.tensor in self.space.shards):
            panel, level = kept.get(access, (None, None))
            if panel and level is not None:
                whole = replace(access, origin=panel.source.origin, extents=panel.source.extents, nest=())
                yield self._moved(whole, schedule, level), level
            else:
                yield self._moved(access, schedule, len(schedule.distributions)), tuple(x.var for x in access.loops)

    def totals(self, plan: MappingPlan) -> tuple[float, float]:
        """The bytes that are read from and written to all the shards."""
        moved = {"read": self.traffic.direct_reads, "write": self.traffic.direct_writes}
        for moves, _ in self.moves(plan):
            moved[moves.access.mode] += moves.total
        return moved["read"], moved["write"]

    def blocks(self, plan: MappingPlan) -> float:
        """Where tiles cross in a block's loops, all cores stay in those for as long as any does."""
        if not any(moves.together and moves.access.loops for moves, _ in self.moves(plan)):
            return super().blocks(plan)
        grid = plan.schedule.grid
        return math.prod(self._length(each, grid, each.cores(grid)) for each in plan.schedule.distributions)

    def _cost(self, plan: MappingPlan, routed: bool) -> Cost:
        machine, blocks, found = self.machine, self.blocks(plan), list(self.moves(plan))
        reader, writer, serial = np.zeros(self.grid), np.zeros(self.grid), blocks * self.merging
        together: dict[object, float] = defaultdict(float)
        for moves, batch in found:
            if moves.access.mode != "read":  # each owner's reader waits for the tile, and so cannot run ahead
                writer, serial = writer + moves.alone, serial + moves.together
            elif isinstance(batch, int):  # a kept tile comes while nothing else goes on
                serial += moves.alone.max() + moves.together
            else:
                key = batch if moves.is_broadcast else moves.access
                reader, together[key] = reader + moves.alone, max(together[key], moves.together)
        read, written = self.totals(plan)
        banks = np.max(sum(moves.nbytes.sum((0, 1)) for moves, _ in found))
        dram = max(float(banks) / machine.bank_rate, (read + written) / machine.dram_rate)
        link = machine.routes.busiest(self.link_loads(plan))[1] / machine.link_rate if routed else 0.0
        waiting, steps = max(reader.max() + sum(together.values()), writer.max()), [moves.steps for moves, _ in found]
        pipeline = Pipeline(float(waiting), max([1.0, blocks, *steps]), 0.0, queues=False)
        serial += float(writer.max()) / max(blocks, 1)
        balance = math.prod(self.sizes) / machine.cores / blocks if blocks else 1.0
        return Cost(blocks * self._work, dram, link, read, balance, serial, pipeline)

    def flows(self, plan: MappingPlan) -> Iterator[tuple[Flow, float]]:
        for moves, _ in self.moves(plan):
            group = (self.grid[0] if moves.spans[0] else 1, self.grid[1] if moves.spans[1] else 1)
            for row, column, *held in np.argwhere(moves.nbytes).tolist():
                user, owner = (row, column), (held[0], held[1])
                if moves.access.mode == "read":
                    flow = Messages(tuple((owner, core) for core in members(user, group)), multicast=True)
                else:
                    flow = Messages(((user, owner),), by_writer=True)
                yield flow, float(moves.nbytes[user + owner])
        yield from self.partials(plan)


def cost_model(space: Space, values: counting.Values) -> CostModel:
    return ShardCostModel(space, values) if space.shards else CostModel(space, values)
