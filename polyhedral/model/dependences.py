"""Dependences through tensors: within a block they limit what may run ahead, and between blocks they are overlaps."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from itertools import combinations_with_replacement, takewhile

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.ports import Port
from corelane.polyhedral.model.accesses import BlockProgram, NestAccess, NestLoop
from corelane.polyhedral.model.constraints import Formula, System, instance
from corelane.polyhedral.model.polyhedra import dependence
from corelane.polyhedral.model.relations import Solver


@dataclass(frozen=True)
class Aliases:
    """The names of the tensors that may share memory with each other."""

    names: frozenset[str] = frozenset()

    def meet(self, a: ir.Tensor, b: ir.Tensor) -> bool:
        return a is b or (a.name in self.names and b.name in self.names)

    def changing(self, block: BlockProgram) -> set[ir.Tensor]:
        """The tensors whose elements the launch may change."""
        written = {access.tensor for access in block.accesses if access.mode != "read"}
        return {a.tensor for a in block.accesses if any(self.meet(a.tensor, tensor) for tensor in written)}


def follows(block: BlockProgram, first: NestAccess, second: NestAccess, solver: Solver) -> bool:
    """Whether, in one block, `second` may touch an element after `first` did."""
    pairs = takewhile(lambda pair: pair[0] is pair[1], zip(first.nest, second.nest, strict=False))
    common = [level for level, _ in pairs if isinstance(level, NestLoop)]
    if not common and first.position >= second.position:
        return False
    system = System()
    early, late = instance(block, first.nest, same_block=True), instance(block, second.nest, "'", same_block=True)
    system.within(block.launch.blocks, block.extents, early)
    for access, at in ((first, early), (second, late)):
        system.reaches(access.nest, at)
        if first.tensor is second.tensor:  # nothing is known of how two tensors that share memory lie in it
            system.touches(access, at)
    order = "0 = 0" if first.position < second.position else "0 = 1"
    for loop in reversed(common):
        a, b = system.value(loop.var, early), system.value(loop.var, late)
        order = f"{a} {'>' if (ex.constant(loop.step) or 1) < 0 else '<'} {b} or ({a} = {b} and ({order}))"
    system.require(Formula(f"({order})", len(common) + 1))
    return not solver.is_empty(system.solutions())


def ordered_copies(block: BlockProgram, pinned: Collection[ir.Stmt], aliases: Aliases, solver: Solver) -> set[ir.Stmt]:
    """The copies that must keep their place in the compute program, given that those in `pinned` do.

    The reader runs ahead of the compute program, and the writer behind it. So a load cannot move to the reader if it
    follows a write to its elements, nor a store to the writer if the compute program touches its elements later.
    """

    def depends(first: NestAccess, second: NestAccess) -> bool:
        return aliases.meet(first.tensor, second.tensor) and follows(block, first, second, solver)

    writes = [access for access in block.accesses if access.mode != "read"]
    free = [access for access in block.accesses if access.is_copy and access.statement not in pinned]
    found = {load for load in free if load.mode == "read" and any(depends(write, load) for write in writes)}
    pending = [access for access in block.accesses if access not in free or access in found]
    while pending:
        later = pending.pop()
        stores = [store for store in free if store.mode == "write" and store not in found and depends(store, later)]
        found.update(stores)
        pending += stores
    return {access.statement for access in found}


@dataclass(frozen=True)
class Overlap:
    """Two blocks may touch one element, and `write` changes it."""

    write: NestAccess
    other: NestAccess
    certain: bool  # for some sizes it does happen


def overlaps(block: BlockProgram, solver: Solver) -> dict[ir.Tensor, Overlap]:
    """For each tensor on which blocks may collide, one such collision. Atomics do not collide with each other."""
    found: dict[ir.Tensor, Overlap] = {}
    if all(extent == ex.ONE for extent in block.extents):
        return found
    for a, b in combinations_with_replacement(block.accesses, 2):
        harmless = a.tensor is not b.tensor or isinstance(a.tensor, Port) or (a.mode == b.mode and a.mode != "write")
        if harmless or a.tensor in found:
            continue
        touching = dependence((block, a), (block, b))
        collisions = touching & touching.unequal()
        if not solver.is_empty(collisions):
            write, other = (b, a) if a.mode == "read" else (a, b)
            found[a.tensor] = Overlap(write, other, collisions.exact and solver.has_points(collisions))
    return found
