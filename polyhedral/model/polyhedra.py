"""The polyhedral model of a launch: its accesses, the dependences between blocks, and steps through its domain.

access       block[bx, by] -> A[i, j]           the elements that a block touches
dependence   block[bx, by] -> block[bx', by']   one access, and then the reverse of another
function     [bx, k] -> [i, j]                  where a tile starts, as some indices vary
step         [bx, k] -> [bx + 1, k]             seen through a function, it says how far the tile moves
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bool_
from corelane.polyhedral.model.accesses import BlockProgram, Nest, NestAccess, NestLoop
from corelane.polyhedral.model.constraints import Instance, System, instance
from corelane.polyhedral.model.relations import Bounds, Relation, Solver


def access_relation(block: BlockProgram, access: NestAccess, by: Sequence[ir.Expr] | None = None) -> Relation:
    """From each block, or each value of some other indices, to the elements that this access touches in it."""
    system, at = System(), instance(block, access.nest)
    source = system.point("block", block.launch.blocks if by is None else by, at)
    system.within(block.launch.blocks, block.extents, at)
    system.reaches(access.nest, at)
    return system.relation(source, f"element[{', '.join(system.touches(access, at))}]")


def dependence(first: tuple[BlockProgram, NestAccess], second: tuple[BlockProgram, NestAccess]) -> Relation:
    """From each block to those that touch the same elements of one tensor. They may be of another launch."""
    return access_relation(*first).then(access_relation(*second).reverse())


def function(
    loops: Sequence[NestLoop], values: Sequence[ir.Expr], given: Collection[ir.Var], within: Nest = (), name: str = ""
) -> Relation:
    """From the iterations of some loops to some values. The variables that are `given` become parameters."""
    indices = [loop.var for loop in loops]
    system, at = System(), Instance("", indices, given)
    source = system.point(name, indices, at)
    system.reaches((*loops, *within), at)
    numbers = [ex.where(value, ex.ONE, ex.ZERO) if value.dtype is bool_ else value for value in values]
    return system.relation(source, system.point("", numbers, at))


def step(indices: Sequence[ir.Var], following: Sequence[ir.Expr]) -> Relation:
    """From each point to the one that follows it."""
    system, at = System(), Instance("", indices, ())
    return system.relation(system.point("", indices, at), system.point("", following, at))


def distances(
    solver: Solver,
    steps: dict[NestLoop, ir.Expr],
    values: Sequence[ir.Expr],
    given: Collection[ir.Var],
    within: Nest = (),
) -> list[Bounds]:
    """How far each value moves when these loops go on to the given iterations, and all other variables stay."""
    indices = [loop.var for loop in steps]
    moving = [value for value in dict.fromkeys(values) if not walk.variables(value).isdisjoint(indices)]
    found: dict[ir.Expr, Bounds] = {}
    if moving:
        pairs = step(indices, list(steps.values())).seen_through(function(list(steps), moving, given, within))
        found = dict(zip(moving, solver.distances(pairs, len(moving)), strict=True))
    return [found.get(value, (0, 0)) for value in values]
