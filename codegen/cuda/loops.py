"""Serial loops that would keep a GPU's threads from working together: short ones in maps, and long searches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.llvm.builder import Value
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.dependence import constant_iterations
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext

_MOST_UNROLLED = 16  # statements
_LEAST_SEARCHED = 64  # iterations


def unroll_in_maps(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """Only a map's straight code is done a vector at a time."""

    def changed(body: ir.Body) -> ir.Body:
        return tuple(_unrolled_map(s) if isinstance(s, ir.Map) else walk.with_bodies(s, changed) for s in body)

    return walk.with_programs(kernel, lambda _, program: changed(program.body))


def _unrolled_map(statement: ir.Map) -> ir.Map:
    if not any(isinstance(s, ir.For) for s in statement.body):
        return statement
    return replace(statement, body=tuple(new for s in statement.body for new in _unrolled(s, statement)))


def _unrolled(s: ir.Stmt, around: ir.Map) -> ir.Body:
    values = constant_iterations(s) if isinstance(s, ir.For) else None
    if not isinstance(s, ir.For) or not values or values[_MOST_UNROLLED:]:
        return (s,)
    body = [new for inner in s.body for new in _unrolled(inner, around)]
    is_straight = all(isinstance(inner, ir.Assign | ir.Store) for inner in body)
    if not is_straight or len(values) * len(body) > _MOST_UNROLLED or s.var in walk.read_unassigned(around.body):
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
