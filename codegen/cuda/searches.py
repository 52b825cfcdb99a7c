"""Long serial loops in which few iterations do anything, so that threads can try many at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.llvm.builder import Value
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.dependence import constant_iterations
from corelane.dataflow.ir import walk

_LEAST_SEARCHED = 64  # iterations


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
    with team.facts.scope():
        for condition in conditions:
            team.facts.enter(ir.If(condition, ()))
        low, high = team.facts.interval(loop.var)
    start, stop = max(values.start, low), min(values.stop, high + 1)

    def attempt(index: Value, holds: Value) -> None:
        f.store(ptx.resized(f, index, type), team.variable(loop.var))
        with ExitStack() as branches:
            branches.enter_context(f.when(f.compare("slt", index, stop)))
            for condition in conditions:
                branches.enter_context(f.when(team.value(condition)))
            f.store(Value("i1", "1"), holds)

    team.barrier()
    if team.threads > 32 and stop - start >= _LEAST_SEARCHED:  # all the warps first see whether there is anything
        holds = f.variable("i1", Value("i1", "0"))
        with f.loop(start, stop, team.threads, "i32") as first:
            attempt(f.add(first, team.thread), holds)
        f.jump_unless(team.any(f.load("i1", holds)), end)
    with f.loop(start, stop, 32, "i32") as first:
        attempt(f.add(first, team.lane), holds := f.variable("i1", Value("i1", "0")))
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
