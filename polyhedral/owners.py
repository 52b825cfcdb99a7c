"""The owner-computes rule on private memories: each block runs on the core that owns its result."""

from __future__ import annotations

import math
from collections import abc
from dataclasses import dataclass, replace
from functools import reduce

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.sharding import HERE, Shard, Sharding, constant_shape, shard_of
from corelane.dataflow.ir.tile import CoreLaunch, TileKernel, TileLaunch
from corelane.polyhedral.derivation import names_in
from corelane.polyhedral.model.accesses import BlockProgram, NestAccess
from corelane.polyhedral.model.dependences import Aliases
from corelane.polyhedral.model.relations import Solver
from corelane.polyhedral.movement.exchanges import Exchanges
from corelane.polyhedral.staging.boxes import staged

_STAGING_ROOM = 512 << 10


@dataclass(frozen=True)
class Distributed:
    kernel: TileKernel  # for every core to run on its shards
    account: str


def distribute(
    kernel: TileKernel,
    placements: abc.Mapping[str, ir.Placement],
    grid: tuple[int, int],
    aliased: frozenset[str],
    solver: Solver,
) -> Distributed:
    """An input without a placement is replicated. An output without one is split as its blocks are."""
    if unknown := sorted(placements.keys() - {tensor.name for tensor in kernel.tensors}):
        known = ", ".join(tensor.name for tensor in kernel.tensors)
        raise ArgumentError(f"there is no tensor `{unknown[0]}` to place, only {known}", kernel.span)
    names, blocks = names_in(kernel), []
    for launch in kernel.launches:
        body = staged(BlockProgram(launch, kernel.scalars), Aliases(aliased), names, _STAGING_ROOM)
        blocks.append(BlockProgram(replace(launch, body=body), kernel.scalars))
    chosen = dict(placements)
    for block in blocks:
        for write in _writes(block):
            chosen.setdefault(write.tensor.name, _natural_placement(block, write))
    shards = {tensor: shard_of(tensor, chosen.get(tensor.name, ir.Placement()), grid) for tensor in kernel.tensors}
    lines = [f"`{shard.name}` is {shard.sharding}." for shard in shards.values()]
    launches = []
    for block in blocks:
        core, span = (ir.Var(names.fresh("row")), ir.Var(names.fresh("column"))), block.launch.span
        body, distributed = _rounds(block, shards, core, names, lines)
        on_cores = BlockProgram(TileLaunch(core, tuple(map(ex.index, grid)), body, span=span), kernel.scalars)
        exchanges = Exchanges(on_cores, shards, grid, distributed, solver, names)
        body = walk.substitute(exchanges.body(), dict(zip(core, HERE, strict=True)))
        launches.append(CoreLaunch((), (), body, span=span))
        lines += exchanges.account
    placed = replace(kernel, tensors=tuple(shards.values()), launches=tuple(launches))
    return Distributed(placed, "".join(f"{line}\n" for line in lines))


def _writes(block: BlockProgram) -> list[NestAccess]:
    """Those to the largest tensor first."""
    writes = [access for access in block.accesses if access.mode != "read"]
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


def _rounds(
    block: BlockProgram, shards: dict[ir.Tensor, Shard], core: tuple[ir.Var, ir.Var], names: Names, lines: list[str]
) -> tuple[ir.Body, tuple[bool, bool]]:
    """One core's blocks, in as many rounds as the busiest core needs, and whether rows and columns differ in them."""
    span, body = block.launch.span, block.launch.body
    loops = dict(zip(block.launch.blocks, block.launch.extents, strict=True))
    definitions, conditions, differ = [], [], [False, False]
    iterations: dict[ir.Var, ir.Var] = {}
    for write in _writes(block)[:1]:
        sharding = shards[write.tensor].sharding
        for axis, (var, stride, count) in _drivers(block, write).items():
            over = [n for n in (0, 1) if sharding.axes[n] == axis and sharding.splits(n)]
            if not over:
                continue
            counts = {_blocks_on(sharding, axis, at, stride, count) for at in sharding.cores()}
            start, stop = sharding.bounds(axis, core)
            iterations[var], loops[var] = ir.Var(names.fresh(f"{var.name}_round")), ex.index(max(counts))
            first = ex.cdiv(start, stride)
            if not any(sharding.step(n) % stride for n in over):
                first = reduce(ex.add, (ex.mul(core[n], sharding.step(n) // stride) for n in over))
            definitions.append(ir.Assign(var, ex.add(first, iterations[var]), span=span))
            conditions += [ex.lt(var, count), ex.lt(ex.mul(var, stride), stop)] if len(counts) > 1 else []
            differ = [differ[n] or n in over for n in (0, 1)]
            where = " and ".join(("rows", "columns")[n] for n in over)
            lines.append(f"{span}: `{var.name}` goes over the {where} as axis {axis} of `{write.tensor.name}` does.")
    for condition in conditions:
        body = (ir.If(condition, body, span=span),)
    nest = [(iterations.get(var, var), extent) for var, extent in reversed(loops.items())]
    body = walk.loop_nest(nest, (*definitions, *body), span)
    for n, name in enumerate(("rows", "columns")):
        lines += [] if differ[n] else [f"{span}: the {name} all run the same blocks, as no block index follows them."]
    return body, (differ[0], differ[1])


def _blocks_on(sharding: Sharding, axis: int, core: tuple[int, int], stride: int, count: int) -> int:
    """How many blocks start in a core's shard."""
    elements = sharding.box(core)[axis]
    return len(range(-(-elements.start // stride), min(-(-elements.stop // stride), count)))
