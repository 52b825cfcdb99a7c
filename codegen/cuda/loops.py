"""Loop unrolling, in and around maps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from corelane.codegen.cuda.sites import element_accesses
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.definitions import mutable_variables
from corelane.dataflow.analysis.dependence import constant_iterations, iteration_count
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext

_MOST_UNROLLED = 16  # statements
_COPIES, _SMALL, _SMALL_LOADING = 8, 40, 160  # of a loop around maps; its operations, and if it waits for tensors
_MOST_PICKED, _MOST_PICKING = 64, 1024  # iterations that pick parts of a buffer, and all their operations


def unroll_loops(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """Only a map's straight code is done a vector at a time, and a small map has too few loads to hide their delay."""
    return walk.with_programs(kernel, lambda _, program: _changed(program.body, mutable_variables(program.body)))


def _changed(body: ir.Body, mutable: set[ir.Var]) -> ir.Body:
    """A loop stays as it is if its counter is `mutable`, and so may be read afterwards."""
    inner = (
        _unrolled_map(s) if isinstance(s, ir.Map) else walk.with_bodies(s, lambda b: _changed(b, mutable)) for s in body
    )
    result: list[ir.Stmt] = []
    for s in inner:
        result += (_picking(s, mutable) or [_widened(s)]) if isinstance(s, ir.For) and s.var not in mutable else [s]
    return tuple(result)


def _is_straight(body: Iterable[ir.Stmt]) -> bool:
    return all(isinstance(s, ir.Assign | ir.Store) for s in body)


def _picking(loop: ir.For, mutable: set[ir.Var]) -> ir.Body:
    """A short loop whose maps pick parts of a buffer, unrolled. Registers can be picked only by constants."""
    values, maps = constant_iterations(loop), [s for s in loop.body if isinstance(s, ir.Map)]
    if not values or values[_MOST_PICKED:] or not _is_straight(s for s in walk.statements(loop.body) if s not in maps):
        return ()
    picks = (a.indices for s in maps for a in element_accesses(s) if isinstance(a.memory, ir.Buffer))
    if len(values) * _operations(maps) > _MOST_PICKING or not any(loop.var in walk.variables(at) for at in picks):
        return ()
    result: list[ir.Stmt] = []
    for n in values:
        known: dict[ir.Var, ir.Expr] = {loop.var: ex.const(n, loop.var.dtype)}
        for s in (_copied(s, known) for s in loop.body):
            if isinstance(s, ir.Assign) and s.var not in mutable and isinstance(s.value, ir.Const):
                known[s.var] = s.value
            elif isinstance(s, ir.Assign) and s.var not in mutable:
                known[s.var] = var = replace(s.var, name=f"{s.var.name}.{n}")
                result.append(replace(s, var=var))
            else:
                result.append(s)
    return tuple(result)


def _copied(statement: walk.T, values: Mapping[ir.Var, ir.Expr]) -> walk.T:
    """With values for some variables. A statement is its own identity, so none is shared with the original."""
    statement = walk.substitute(statement, values)
    return walk.rewrite(statement, lambda s: replace(s) if isinstance(s, ir.Statement) else None)


def _widened(loop: ir.For) -> ir.For:
    """A loop around small maps, with several iterations in each."""
    values, maps = constant_iterations(loop), [s for s in loop.body if isinstance(s, ir.Map) and _is_straight(s.body)]
    if not values or not maps or len(maps) < len(loop.body):
        return loop
    most = _SMALL_LOADING if effects.tensors(effects.read(maps)) else _SMALL * (len(maps) == 1)
    if (copies := math.gcd(iteration_count(values), _COPIES)) == 1 or _operations(maps) > most:
        return loop
    later = (ex.op("add", loop.var, ex.const(n * values.step, loop.var.dtype)) for n in range(1, copies))
    body = *maps, *(_copied(s, {loop.var: index}) for index in later for s in maps)
    return replace(loop, step=ex.const(copies * values.step, loop.var.dtype), body=body)


def _operations(maps: Iterable[ir.Map]) -> int:
    """Of each thread in a warpgroup, roughly."""
    return sum(-(-math.prod(s.shape) // 128) * len(walk.find(s, (ir.Op, ir.Store))) for s in maps)


def _unrolled_map(statement: ir.Map) -> ir.Map:
    if not any(isinstance(s, ir.For) for s in statement.body):
        return statement
    return replace(statement, body=tuple(new for s in statement.body for new in _unrolled(s, statement)))


def _unrolled(s: ir.Stmt, around: ir.Map) -> ir.Body:
    values = constant_iterations(s) if isinstance(s, ir.For) else None
    if not isinstance(s, ir.For) or not values or values[_MOST_UNROLLED:]:
        return (s,)
    body = [new for inner in s.body for new in _unrolled(inner, around)]
    if not _is_straight(body) or len(values) * len(body) > _MOST_UNROLLED or s.var in mutable_variables(around.body):
        return (s,)
    return tuple(_copied(inner, {s.var: ex.const(n, s.var.dtype)}) for n in values for inner in body)
