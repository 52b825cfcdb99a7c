"""Serial loops that would leave a GPU's threads waiting: those in and around small maps, and searches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.llvm.builder import Value
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.definitions import mutable_variables
from corelane.dataflow.analysis.dependence import constant_iterations, iteration_count
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext

_MOST_UNROLLED = 16  # statements
_COPIES, _SMALL_MAP = 8, 4096  # of a loop around maps, and the most operations of all their elements
_LEAST_SEARCHED = 64  # iterations


def unroll_loops(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """Only a map's straight code is done a vector at a time, and a small map has too few loads to hide their delay."""
    return walk.with_programs(kernel, lambda _, program: _changed(program.body, mutable_variables(program.body)))


def _changed(body: ir.Body, mutable: set[ir.Var]) -> ir.Body:
    """A loop stays as it is if its counter is `mutable`, and so may be read afterwards."""
    inner = (
        _unrolled_map(s) if isinstance(s, ir.Map) else walk.with_bodies(s, lambda b: _changed(b, mutable)) for s in body
    )
    return tuple(_widened(s) if isinstance(s, ir.For) and s.var not in mutable else s for s in inner)


def _is_straight(body: Iterable[ir.Stmt]) -> bool:
    return all(isinstance(s, ir.Assign | ir.Store) for s in body)


def _widened(s: ir.For) -> ir.For:
    """A loop around one small map, with several iterations in each."""
    if not (values := constant_iterations(s)) or len(s.body) != 1 or not isinstance(inner := s.body[0], ir.Map):
        return s
    copies = math.gcd(iteration_count(values), _COPIES)
    if (
        copies == 1
        or not _is_straight(inner.body)
        or math.prod(inner.shape) * len(walk.find(inner, ir.Op)) > _SMALL_MAP
    ):
        return s
    later = (ex.op("add", s.var, ex.const(n * values.step, s.var.dtype)) for n in range(1, copies))
    maps = (walk.substitute(inner, {s.var: index}) for index in later)
    body = inner, *(replace(each, body=tuple(map(replace, each.body))) for each in maps)
    return replace(s, step=ex.const(copies * values.step, s.var.dtype), body=body)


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
    return tuple(replace(walk.substitute(inner, {s.var: ex.const(n, s.var.dtype)})) for n in values for inner in body)


def search_conditions(team: MemoryEmitter, loop: ir.For) -> list[ir.Expr]:
    """If a long loop does nothing unless some conditions hold, which it cannot change: those, outermost first."""
    values, body, found = constant_iterations(loop), loop.body, list[ir.Expr]()
    if team.element or not values or values.step != 1 or not len(values) >= _LEAST_SEARCHED or values.stop >> 30:
        return []
    changed = {*walk.assigned(body), *map(walk.storage, effects.written(body))}
    if values.start < 0 or not all(isinstance(s, ir.ScalarStmt) for s in walk.statements(body)) or walk.escapes(body):
        return []
    while len(body) == 1 and isinstance(branch := body[0], ir.If) and not branch.otherwise:
        read = [load.memory for load in walk.find(branch.condition, ir.Load)]
        inputs = {*walk.variables(branch.condition), *map(walk.storage, read)}
        if inputs & changed or not effects.tensors(read) <= team.plan.constant:
            break
        found.append(branch.condition)
        body = branch.then
    return found


@contextmanager
def search(team: MemoryEmitter, loop: ir.For, conditions: list[ir.Expr]) -> Iterator[Value]:
    """The iterations in which the conditions hold, in order. A warp's lanes try 32 at a time."""
    f, values, type = team.f, constant_iterations(loop), f"i{loop.var.dtype.bits}"
    assert values is not None
    innermost, end = loop.body, f.fresh("end")
    for _ in conditions:
        innermost = walk.bodies(innermost[0])[0]
    team.barrier()
    with f.loop(values.start, values.stop, 32, "i32") as first:
        holds, mine = f.variable("i1", Value("i1", "0")), f.add(first, team.lane)
        f.store(ptx.resized(f, mine, type), team.variable(loop.var))
        with ExitStack() as branches:
            branches.enter_context(f.when(f.compare("slt", mine, values.stop)))
            for condition in conditions:
                branches.enter_context(f.when(team.value(condition)))
            f.store(Value("i1", "1"), holds)
        left = f.variable("i32", ptx.one(f, "i32", "vote.sync.ballot.b32 $0, $1, -1;", f.load("i1", holds)))
        f.place(again := f.fresh("found"))
        with f.when(f.compare("ne", lanes := f.load("i32", left), 0)):
            f.store(f.binary("and", lanes, f.add(lanes, -1)), left)
            yield f.add(first, f.call("i32", "llvm.cttz.i32", lanes, Value("i1", "1")))
            sets_flags = all(isinstance(s, ir.Assign) and isinstance(s.value, ir.Const) for s in innermost)
            f.jump(end if sets_flags else again)
    f.place(end)
    f.store(Value(type, str(values[-1])), team.variable(loop.var))
    team.barrier()
