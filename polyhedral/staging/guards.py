"""If-conversion of the stores in a Map, so that it plainly fills a box and can be staged or given a slot."""

from __future__ import annotations

from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.polyhedral.model.accesses import BlockProgram, Guard, NestAccess
from corelane.polyhedral.model.constraints import System, instance
from corelane.polyhedral.model.relations import Solver


def _only_bounds(block: BlockProgram, store: NestAccess, solver: Solver) -> bool:
    """Whether the condition around a store holds wherever its element is inside the tensor."""
    *outer, guard = store.nest
    assert isinstance(guard, Guard)
    system, at = System(), instance(block, store.nest)
    system.within(block.launch.blocks, block.extents, at)
    system.reaches((*outer, Guard(ex.op("not", guard.condition))), at)
    system.touches(store, at)
    return solver.is_empty(system.solutions())


def unconditional(block: BlockProgram, solver: Solver) -> ir.Body:
    """If-conversion: a choice of values for each choice of stores to one element, and for each bounds test."""
    stores = {access.statement: access for access in block.accesses if access.node is None}

    def merged(s: ir.Stmt) -> ir.Body:
        if not isinstance(s, ir.If) or not s.then or not isinstance(store := s.then[-1], ir.Store):
            return (s,)
        if not block.definitions.issuperset(s.then[:-1]) or not block.definitions.issuperset(s.otherwise[:-1]):
            return (s,)
        if s.otherwise:
            other = s.otherwise[-1]
            if not isinstance(other, ir.Store) or _target(other) != _target(store):
                return (s,)
            value = other.value
        elif store in stores and store.guarded and _only_bounds(block, stores[store], solver):
            value = ex.const(0, store.memory.dtype.computed)
        else:
            return (s,)
        return *s.then[:-1], *s.otherwise[:-1], replace(store, value=ex.where(s.condition, store.value, value))

    def visit(body: ir.Body) -> ir.Body:
        return tuple(
            replace(s, body=tuple(part for each in s.body for part in merged(each)))
            if isinstance(s, ir.Map)
            else walk.with_bodies(s, visit)
            for s in body
        )

    body = block.launch.body
    maps = (s for s in walk.statements(body) if isinstance(s, ir.Map))
    return visit(body) if any(merged(each) != (each,) for s in maps for each in s.body) else body


def _target(store: ir.Store) -> object:
    return store.memory, store.indices, store.guarded
