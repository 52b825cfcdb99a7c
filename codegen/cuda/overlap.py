"""Software pipelining, so that tensor cores work on one iteration of a loop while the threads work on the next.

A loop whose body is `product; other work; product` becomes one that starts this iteration's first product together with
the last iteration's second, and does the other work while the second runs. A loop that is only a product starts the
next before it waits for the last.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from corelane.codegen.cuda.plan import WORKING_REGISTERS, LaunchPlan, Role
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_RingStep: TypeAlias = ir.Reserve | ir.Push | ir.Wait | ir.Pop | ir.Rebind
_CHAINED_DEPTH = 4  # with fewer slots, holding one longer starves the loads
_FEWEST_ITERATIONS = 4  # that repay the longer code


@dataclass(frozen=True, slots=True, eq=False)
class PingPong(ir.TargetStatement):
    """Warpgroups start their products in turn, so that one's other work falls beside the next one's products."""

    takes: bool  # else it lets the next warpgroup through


@dataclass(frozen=True, slots=True, eq=False)
class Drain(ir.TargetStatement):
    """Wait for the runs of a product, which is not waited for otherwise: for all, or for all but the latest."""

    product: ir.Matmul
    wholly: bool


def is_asynchronous(role: Role, statement: ir.Stmt) -> bool:
    """Whether it is a product that is still running when its code ends."""
    if not isinstance(statement, ir.Matmul) or role.fragments.products[statement].method != "wgmma":
        return False
    direct = not statement.dst.dtype.is_narrow and statement.a.dtype.bits == 16
    return direct and statement.dst.memory in role.fragments.registers


def pipelined(plan: LaunchPlan, role: Role, ping_pong: bool) -> ir.Body:
    """The program's body. A statement may stand in it twice."""

    def within(body: ir.Body) -> ir.Body:
        return tuple(part for statement in body for part in improved(statement))

    def improved(statement: ir.Stmt) -> tuple[ir.Stmt, ...]:
        if isinstance(statement, ir.For) and _is_steady(plan, role, statement):
            if better := _rotated(plan, role, statement, ping_pong) or _chained(plan, role, statement):
                return better
        has_products = any(isinstance(s, ir.Matmul) for s in walk.statements([statement]))
        return (walk.with_bodies(statement, within) if has_products else statement,)

    return within(role.program.body)


def _uses(statement: ir.Stmt, memories: set[ir.Memory], only_writes: bool = False) -> bool:
    inner = walk.statements([statement])
    return any(memories & {*walk.writes(s), *(() if only_writes else walk.reads(s))} for s in inner)


def _is_steady(plan: LaunchPlan, role: Role, loop: ir.For) -> bool:
    """Whether a loop may be long, has bounds that can be evaluated again, and can hold its blocks for longer."""
    step, reach = ex.constant(loop.step) or 0, role.facts.interval(loop.stop)[1] - role.facts.interval(loop.start)[0]
    bounds = loop.start, loop.stop
    fixed = not walk.find(bounds, ir.Load) and not set(walk.assigned([loop])) & set(walk.find(bounds, ir.Var))
    return role.computes and 0 < step * _FEWEST_ITERATIONS <= reach and fixed and _in_step(plan, loop)


def _chained(plan: LaunchPlan, role: Role, loop: ir.For) -> tuple[ir.Stmt, ...]:
    waits = tuple(s for s in loop.body if isinstance(s, ir.Wait))
    product, *pops = loop.body[len(waits) :]
    if not isinstance(product, ir.Matmul) or not is_asynchronous(role, product) or not product.accumulate:
        return ()
    from_slots = all(isinstance(operand.memory, ir.Slot) for operand in (product.a, product.b))
    deep = all(plan.storage[wait.slot.ring].depth >= _CHAINED_DEPTH for wait in waits)
    if not from_slots or not deep or not all(isinstance(s, ir.Pop) for s in pops):
        return ()
    iteration: ir.Body = (*waits, product, Drain(product, False), ir.If(ex.op("ne", loop.var, loop.start), tuple(pops)))
    longer = replace(loop, body=iteration)
    return longer, Drain(product, True), ir.If(ex.op("lt", loop.start, loop.stop), tuple(pops))


def _rotated(plan: LaunchPlan, role: Role, loop: ir.For, ping_pong: bool) -> tuple[ir.Stmt, ...]:
    body = list(loop.body)
    places = [n for n, s in enumerate(body) if is_asynchronous(role, s)]
    if len(places) < 2:
        return ()
    last, pops = body[places[-1]], body[places[-1] + 1 :]
    assert isinstance(last, ir.Matmul)
    result, operands = {last.dst.memory}, {last.a.memory, last.b.memory}

    def conflicts(s: ir.Stmt) -> bool:
        return _uses(s, result) or _uses(s, operands, only_writes=True)

    waits = [s for s in body if isinstance(s, ir.Wait) and s.slot in operands]
    head, middle = (
        [s for s in part if s not in waits] for part in (body[: places[0] + 1], body[places[0] + 1 : places[-1]])
    )
    rings = {wait.slot.ring for wait in waits}
    changing = set(walk.assigned([loop]))
    if (
        not all(isinstance(s, ir.Pop) for s in pops)
        or any(map(conflicts, head))
        or any(_uses(s, {wait.slot for wait in waits}) for s in head + middle)
        or any(isinstance(s, ir.Pop) and s.ring in rings for s in head + middle)
        or any(plan.storage[ring].depth < 2 for ring in rings)
        or changing & set(walk.find(last, ir.Var))
        or role.fragments.peak + WORKING_REGISTERS * 3 // 2 > plan.register_limit
    ):
        return ()
    own = [s for s in pops if isinstance(s, ir.Pop) and s.ring in rings]
    middle += [s for s in pops if s not in own]
    busy = next((n for n, s in enumerate(middle) if conflicts(s)), len(middle))
    take, give = ([PingPong(takes)] if ping_pong else [] for takes in (True, False))
    iteration = (*head[:-1], *take, head[-1], *waits, last, *give, *middle[:busy], *own, *middle[busy:])
    rest = replace(loop, start=ex.op("add", loop.start, loop.step), body=iteration)
    first = (ir.Assign(loop.var, loop.start), *head, *middle)
    return (ir.If(ex.op("lt", loop.start, loop.stop), (*first, rest, *waits, last, *own)),)


def _in_step(plan: LaunchPlan, loop: ir.For) -> bool:
    """Whether one loop of a data mover fills all this loop's rings, one block of each an iteration, and waits for no
    more.

    Then an iteration's blocks can all come while one block from the iteration before is still held, given two slots.
    """
    simple = (ir.Assign, ir.Store, ir.If, ir.Map, ir.Reduce, ir.Matmul, ir.Wait, ir.Pop)
    if not all(isinstance(s, simple) for s in walk.statements(loop.body)):
        return False
    rings = {s.slot.ring for s in walk.statements(loop.body) if isinstance(s, ir.Wait)}

    def steps(statements: Iterable[ir.Stmt]) -> list[_RingStep]:
        return [s for s in statements if isinstance(s, _RingStep) and walk.ring_of(s) in rings]

    everywhere, own = steps(plan.statements), steps(loop.body)
    if any(isinstance(s, ir.Pop) and s not in own for s in walk.statements(loop.body)):
        return False
    blocking = (ir.Reserve, ir.Wait, ir.SemaphoreWait, ir.Send, ir.Receive, ir.Break, ir.Continue, ir.While)
    for other in plan.statements:
        if isinstance(other, ir.For) and other is not loop and len(theirs := steps(other.body)) == 2 * len(rings):
            if not any(isinstance(s, blocking) and s not in theirs for s in walk.statements(other.body)):
                # Each ring has one Reserve, Push, Wait and Pop in the whole launch, and they are in these two loops.
                kinds = {(type(s), walk.ring_of(s)) for s in own + theirs}
                if len(kinds) == len(everywhere) == len(own + theirs) == 4 * len(rings):
                    return True
    return False
