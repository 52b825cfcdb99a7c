"""Private memories: the shards of each tensor, and the owner-computes rule, which is where the search starts."""

from __future__ import annotations

import math
from collections import abc
from copy import deepcopy
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.sharding import Shard, constant_shape, shard_of
from corelane.dataflow.ir.tile import TileKernel
from corelane.polyhedral.mapping.schedule import Distribution, Over
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.model.accesses import BlockProgram, NestAccess
from corelane.polyhedral.model.dependences import Aliases
from corelane.polyhedral.model.rates import PLACED_ROOM
from corelane.polyhedral.staging.boxes import staged

_OVER: dict[tuple[bool, ...], Over] = {(True, False): "rows", (False, True): "columns", (True, True): "cores"}


def shards_of(
    kernel: TileKernel,
    placements: abc.Mapping[str, ir.Placement],
    grid: tuple[int, int],
    aliases: Aliases,
    names: Names,
) -> dict[ir.Tensor, Shard]:
    """An input without a placement is replicated. An output without one is split as its blocks are."""
    if unknown := sorted(placements.keys() - {tensor.name for tensor in kernel.tensors}):
        known = ", ".join(tensor.name for tensor in kernel.tensors)
        raise ArgumentError(f"there is no tensor `{unknown[0]}` to place, only {known}", kernel.span)
    chosen = dict(placements)
    for launch in kernel.launches:
        if any(tensor.name not in chosen for s in walk.statements(launch.body) for tensor in _written(s)):
            body = staged(BlockProgram(launch, kernel.scalars), aliases, deepcopy(names), PLACED_ROOM)
            block = BlockProgram(replace(launch, body=body), kernel.scalars)
            for write in _writes(block, kernel.tensors):
                chosen.setdefault(write.tensor.name, _natural_placement(block, write))
    return {tensor: shard_of(tensor, chosen.get(tensor.name, ir.Placement()), grid) for tensor in kernel.tensors}


def _written(s: ir.Stmt) -> list[ir.Tensor]:
    return [memory for memory in walk.writes(s) if isinstance(memory, ir.Tensor)]


def _writes(block: BlockProgram, tensors: abc.Collection[ir.Tensor]) -> list[NestAccess]:
    """Those to the largest tensor first."""
    writes = [access for access in block.accesses if access.mode != "read" and access.tensor in tensors]
    return sorted(writes, key=lambda access: -math.prod(constant_shape(access.tensor.name, access.tensor.shape)))


def _drivers(block: BlockProgram, write: NestAccess) -> dict[int, tuple[ir.Var, int, int]]:
    """For each axis of a write that one block index moves along: that index, its stride, and the number of blocks."""
    counts = dict(zip(block.launch.blocks, map(ex.constant, block.extents), strict=True))
    found: dict[int, tuple[ir.Var, int, int]] = {}
    for axis, (origin, size) in enumerate(zip(write.origin, write.tensor.shape, strict=True)):
        terms = affine.linear(origin).terms
        match [(term, weight) for term, weight in terms.items() if counts.keys() & walk.variables(term)]:
            case [(ir.Var() as var, stride)] if stride > 0 and var not in [known for known, _, _ in found.values()]:
                if (count := counts[var]) and (count - 1) * stride < (ex.constant(size) or 0):
                    found[axis] = var, stride, count
    return found


def _natural_placement(block: BlockProgram, write: NestAccess) -> ir.Placement:
    counts = {axis: count for axis, (_, _, count) in _drivers(block, write).items() if count > 1}
    axes = sorted(sorted(counts, key=lambda axis: -counts[axis])[:2])
    return ir.Placement(axes[0], axes[-1], line=len(axes) == 1) if axes else ir.Placement()


def owner_computes(space: Space) -> dict[Over, Distribution]:
    """The distributions that run each block on the core in whose shard its largest result starts.

    One without axes stands for a single block, which the first of those cores runs.
    """
    found, block, grid = dict[Over, Distribution](), space.block, space.machine.mesh.grid
    for write in _writes(block, space.shards)[:1]:
        sharding = space.shards[write.tensor].sharding
        for axis, (var, stride, count) in _drivers(block, write).items():
            steps = [sharding.step(n) * (sharding.axes[n] == axis) for n in (0, 1)]
            if over := _OVER.get(tuple(map(bool, steps))):
                axes = tuple(n for n, each in enumerate(space.axes) if block.launch.blocks[each.source] == var)
                blocked = Distribution(axes, over, "blocked")
                aligned = replace(blocked, style="aligned", stride=stride, steps=(steps[0], steps[1]))
                found[over] = blocked if aligned.runs(count, grid) == blocked.runs(count, grid) else aligned
    return found


def is_pinned(space: Space) -> bool:
    """Whether an access that cannot be a transfer, such as an atomic, ties blocks to its elements' owners."""

    def matters(access: NestAccess) -> bool:
        return access.mode != "read" or any(map(space.shards[access.tensor].sharding.splits, (0, 1)))

    accesses = (access for access in space.block.accesses if access.tensor in space.shards)
    return any(matters(access) and not (access.is_copy and space.block.is_static(access)) for access in accesses)
