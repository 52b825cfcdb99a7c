"""Software pipelining, so that tensor cores work on one iteration of a loop while the threads work on the next.

A loop with two products is rotated, so that this iteration's first starts together with the last one's second. A loop
that is only a product starts the next before it waits for the last:

    for k:                                   for k:
      a = wait A; c += a @ w; pop A    ->      a = wait A; c += a @ w; Drain(all but the latest); if k != 0: pop A
                                             Drain(all); pop A
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from corelane.codegen.cuda import hazards
from corelane.codegen.cuda.plan import WORKING_REGISTERS, LaunchPlan, Role
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

BARRIERS = 16  # of a block; the ping-pong barriers are the last few
_CHAINED_DEPTH = 4  # with fewer slots, holding one longer starves the loads
_FEWEST_ITERATIONS = 4  # that repay the longer code


@dataclass(frozen=True, slots=True, eq=False)
class PingPong(ir.TargetStatement):
    """Ping-pong scheduling: warpgroups start their products in turn, so one's other work overlaps the next's."""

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


def pipeline(plan: LaunchPlan, role: Role) -> None:
    """Give a role its body, in which a statement may stand twice, and the barriers that go with it."""
    groups = role.threads // 128
    possible = groups > 1 and not role.leaves and len(plan.roles) + groups < BARRIERS
    for ping_pong in (possible, False):
        notes: list[str] = []
        role.body = _pipelined(plan, role, role.program.body, ping_pong, notes)
        role.barriers = hazards.barriers(plan, role, role.body)
        # A warpgroup must not hold a ping-pong barrier while it waits for the others.
        if not ping_pong or not any(isinstance(s, ir.Matmul) for s in role.barriers):
            break
    plan.notes += notes


def _pipelined(plan: LaunchPlan, role: Role, body: ir.Body, ping_pong: bool, notes: list[str]) -> ir.Body:
    result: list[ir.Stmt] = []
    for s in body:
        better: ir.Body | str = ""
        if isinstance(s, ir.For) and (products := [each for each in s.body if isinstance(each, ir.Matmul)]):
            running = [each for each in products if is_asynchronous(role, each)]
            better = _obstacle(plan, role, s, running) or (
                _rotated(plan, role, s, ping_pong) if len(running) > 1 else _chained(plan, role, s)
            )
            outcome = f"is not pipelined: {better}" if isinstance(better, str) else "is pipelined"
            notes.append(f"line {s.span.line}: the loop of products {outcome}")
        if not isinstance(better, str):
            result += better
        elif any(isinstance(inner, ir.Matmul) for inner in walk.statements([s])):
            result.append(walk.with_bodies(s, lambda inner: _pipelined(plan, role, inner, ping_pong, notes)))
        else:
            result.append(s)
    return tuple(result)


def _obstacle(plan: LaunchPlan, role: Role, loop: ir.For, running: list[ir.Matmul]) -> str:
    step, reach = ex.constant(loop.step) or 0, role.facts.interval(loop.stop)[1] - role.facts.interval(loop.start)[0]
    bounds = loop.start, loop.stop
    simple = (ir.Assign, ir.Store, ir.If, ir.Map, ir.Reduce, ir.Matmul, ir.Wait, ir.Pop)
    if not running:
        return "none is a wgmma of 16-bit operands into wider registers"
    if not 0 < step * _FEWEST_ITERATIONS <= reach:
        return f"it has fewer than {_FEWEST_ITERATIONS} iterations, or no constant positive step"
    if walk.find(bounds, ir.Load) or not walk.variables(bounds).isdisjoint(walk.assigned([loop])):
        return "its bounds may change while it runs"
    if other := next((s for s in walk.statements(loop.body) if not isinstance(s, simple)), None):
        return f"line {other.span.line} has a {type(other).__name__}"
    return "" if plan.ring_use.in_step(loop) else "no one loop fills its circular buffers, a block of each at a time"


def _chained(plan: LaunchPlan, role: Role, loop: ir.For) -> ir.Body | str:
    waits = tuple(s for s in loop.body if isinstance(s, ir.Wait))
    product, *pops = loop.body[len(waits) :]
    if not isinstance(product, ir.Matmul) or not product.accumulate or not all(isinstance(s, ir.Pop) for s in pops):
        return "it does more than wait, add one product to a total, and pop"
    if not all(isinstance(operand.memory, ir.Slot) for operand in (product.a, product.b)):
        return "an operand is not in a circular buffer"
    if any(plan.storage[wait.slot.ring].depth < _CHAINED_DEPTH for wait in waits):
        return f"shared memory holds fewer than {_CHAINED_DEPTH} slots of an operand"
    iteration: ir.Body = (*waits, product, Drain(product, False), ir.If(ex.op("ne", loop.var, loop.start), tuple(pops)))
    return replace(loop, body=iteration), Drain(product, True), ir.If(ex.op("lt", loop.start, loop.stop), tuple(pops))


def _rotated(plan: LaunchPlan, role: Role, loop: ir.For, ping_pong: bool) -> ir.Body | str:
    body = list(loop.body)
    places = [n for n, s in enumerate(body) if is_asynchronous(role, s)]
    last, pops = body[places[-1]], body[places[-1] + 1 :]
    assert isinstance(last, ir.Matmul)
    operands = {last.a.memory, last.b.memory}

    def conflicts(s: ir.Stmt) -> bool:
        return last.dst.memory in effects.touched([s]) or not operands.isdisjoint(effects.written([s]))

    waits = [s for s in body if isinstance(s, ir.Wait) and s.slot in operands]
    head = [s for s in body[: places[0] + 1] if s not in waits]
    middle = [s for s in body[places[0] + 1 : places[-1]] if s not in waits]
    rings = {wait.slot.ring for wait in waits}
    if not all(isinstance(s, ir.Pop) for s in pops):
        return "work follows its last product"
    if any(map(conflicts, head)) or not walk.variables(last).isdisjoint(walk.assigned([loop])):
        return "its last product depends on how the next iteration starts"
    shared = effects.touched(head + middle) & {wait.slot for wait in waits}
    if shared or any(isinstance(s, ir.Pop) and s.ring in rings for s in head + middle):
        return "its last product shares an operand's slot with earlier work"
    if any(plan.storage[ring].depth < 2 for ring in rings):
        return "an operand of its last product has only one slot"
    if role.fragments.peak + WORKING_REGISTERS * 3 // 2 > plan.register_limit:
        return "there are too few registers"
    own = [s for s in pops if isinstance(s, ir.Pop) and s.ring in rings]
    middle += [s for s in pops if s not in own]
    busy = next((n for n, s in enumerate(middle) if conflicts(s)), len(middle))
    take, give = ([PingPong(takes)] if ping_pong else [] for takes in (True, False))
    iteration = (*head[:-1], *take, head[-1], *waits, last, *give, *middle[:busy], *own, *middle[busy:])
    rest = replace(loop, start=ex.op("add", loop.start, loop.step), body=iteration)
    first = (ir.Assign(loop.var, loop.start), *head, *middle)
    return (ir.If(ex.op("lt", loop.start, loop.stop), (*first, rest, *waits, last, *own)),)
