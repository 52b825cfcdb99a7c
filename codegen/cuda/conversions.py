"""Layout conversion: a statement that reads an accumulator in a way that registers cannot serve reads a copy of it.

The copy goes through shared memory once, and the accumulator stays in registers for all its products:

    for k: acc += a @ b                       for k: acc += a @ b
    map (i, j): y[i, j] = acc[i, j ^ 1]  ->   map (i, j): acc.0[i, j] = acc[i, j]
                                              map (i, j): y[i, j] = acc.0[i, j ^ 1]

A map that only reads a slice of one needs no copy. It runs over the whole accumulator, and skips what is outside.
Neither is done for an accumulator whose layout serves all its subscripts as they are.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from itertools import count

from corelane.codegen.cuda.masks import throughout
from corelane.codegen.cuda.sites import needed_in_memory, outside_maps
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex


@dataclass(frozen=True, slots=True, eq=False)
class Discard(ir.TargetStatement):
    """Nothing that a buffer holds now is read later. It tells liveness analysis what a shifted map no longer shows."""

    dst: ir.Region

    def touched(self) -> list[tuple[ir.Region, walk.Mode]]:
        return [(self.dst, "write")]


def converted(body: ir.Body, in_registers: Callable[[], Container[ir.Memory]], notes: list[str]) -> ir.Body:
    """`in_registers` gives the buffers that would be there with no conversion."""
    products = [s for s in walk.statements(body) if isinstance(s, ir.Matmul)]
    wanted = {buffer for s in outside_maps(body) for buffer in needed_in_memory(s)} if products else set()
    if not (products := [s for s in products if s.dst.memory in wanted]):
        return body
    served = in_registers()
    totals = {s.dst.memory for s in products if s.dst.is_whole and s.dst.memory not in served}
    return _with_copies(_realigned(body, totals), served, notes)


def _realigned(body: ir.Body, totals: set[ir.Memory]) -> ir.Body:
    result: list[ir.Stmt] = []
    for s in body:
        if not isinstance(s, ir.Map):
            result.append(walk.with_bodies(s, lambda inner: _realigned(inner, totals)))
            continue
        if (shifted := _over_all(s, totals)) is not s and (buffer := _filled(s)):
            result.append(Discard(ex.whole(buffer), span=s.span))
        result.append(shifted)
    return tuple(result)


def _filled(statement: ir.Map) -> ir.Buffer | None:
    """The buffer, if the map gives each element of one a new value."""
    condition: ir.Expr = ex.TRUE
    if isinstance(store := statement.body[0], ir.If):
        condition, store = store.condition, store.then[0]
    if not isinstance(store, ir.Store) or not isinstance(buffer := store.memory, ir.Buffer):
        return None
    if store.indices != statement.indices or buffer in effects.read([statement]):
        return None
    is_everywhere = throughout(condition, True, replace(statement, shape=buffer.shape)) == ex.TRUE
    return buffer if is_everywhere and all(map(operator.le, buffer.shape, statement.shape)) else None


def _needs(body: ir.Body, load: ir.Load) -> bool:
    """Whether it does nothing without making this load, and so nothing where that would be out of range."""
    match body:
        case (ir.If(_, then, ()),):
            return _needs(then, load)
        case (ir.Store() as store,):
            return load in walk.find(store, ir.Load) and load not in walk.find(walk.find(store, ir.Where), ir.Load)
    return False


def _over_all(statement: ir.Map, totals: set[ir.Memory]) -> ir.Map:
    """If it reads one result at its own indices plus offsets, and only fills other memories: over that result."""
    loads = [load for load in walk.find(statement, ir.Load) if load.memory in totals]
    if len(loads) != 1 or (total := loads[0].memory) not in needed_in_memory(statement) or loads[0].pad:
        return statement
    if not _needs(statement.body, loads[0]) or totals & effects.written([statement]):
        return statement
    if len(statement.indices) != len(total.shape):
        return statement
    assert isinstance(total, ir.Buffer)
    offsets = [affine.collected(ex.sub(*pair)) for pair in zip(loads[0].indices, statement.indices, strict=True)]
    if walk.find(offsets, ir.Load) or not walk.variables(offsets).isdisjoint(statement.indices):
        return statement
    if all(offset == ex.ZERO for offset in offsets) and statement.shape == total.shape:
        return statement
    old = dict(zip(statement.indices, map(ex.sub, statement.indices, offsets), strict=True))
    mark = ir.Var(".element", total.dtype)
    body = walk.substitute(walk.rewrite(statement.body, lambda x: mark if x == loads[0] else None), old)
    body = walk.substitute(body, {mark: ir.Load(total, statement.indices)})
    sides = (ex.all_of(ex.le(0, at), ex.lt(at, n)) for at, n in zip(old.values(), statement.shape, strict=True))
    return replace(statement, shape=total.shape, body=(ir.If(ex.all_of(*sides), body, span=statement.span),))


def _with_copies(body: ir.Body, served: Container[ir.Memory], notes: list[str]) -> ir.Body:
    looped = [s for s, around in walk.nested(body) if any(isinstance(outer, ir.For | ir.While) for outer, _ in around)]
    totals = {s.dst.memory for s in looped if isinstance(s, ir.Matmul) and s.accumulate and s.dst.memory not in served}
    if not totals:
        return body
    wants = {s: totals.intersection(needed_in_memory(s)) for s in outside_maps(body)}
    hopeless = {total for s, buffers in wants.items() for total in buffers if not _may_read_a_copy(s, total)}
    numbers = count()

    def rewritten(inner: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        copies: dict[ir.Memory, ir.Buffer] = {}  # that are still up to date
        for s in inner:
            for total in sorted(wants[s] - hopeless - copies.keys(), key=lambda total: total.name):
                assert isinstance(total, ir.Buffer)
                copies[total] = replace(total, name=f"{total.name}.{next(numbers)}")
                result.append(_copying(total, copies[total], s))
                notes.append(f"line {s.span.line} reads `{total.name}` in another layout, from a copy")
            if wants[s] - hopeless:
                result.append(walk.substitute(s, {total: copies[total] for total in wants[s] - hopeless}))
            else:
                result.append(s if isinstance(s, ir.Map) else walk.with_bodies(s, rewritten))
            changed = effects.written([s])
            copies = {total: copy for total, copy in copies.items() if total not in changed}
        return tuple(result)

    return rewritten(body) if any(buffers - hopeless for buffers in wants.values()) else body


def _may_read_a_copy(statement: ir.Stmt, total: ir.Memory) -> bool:
    """Checks and prints must keep their identity, and a copy for a single element would cost more than it saves."""
    checked = any(total in walk.reads(s) for s in walk.statements([statement]) if isinstance(s, ir.Check))
    is_block = isinstance(statement, ir.Map | ir.Matmul | ir.Reduce | ir.Scan)
    return is_block and not checked and total not in effects.written([statement])


def _copying(source: ir.Buffer, target: ir.Buffer, user: ir.Stmt) -> ir.Map:
    at = tuple(ir.Var(f"{target.name}.{axis}") for axis in range(len(source.shape)))
    return ir.Map(at, source.shape, (ir.Store(target, at, ex.load(source, at), span=user.span),), span=user.span)
