"""Software pipelining, so that tensor cores work on one iteration of a loop while the threads work on the next.

It is modulo scheduling in two stages. The late stage is a seed, all that depends on it, and the waits that only those
need. It runs an iteration behind, just after the early stage has started a product. If threads need an earlier
product's result, the seed is the last product. If they need none, it is the wait for the products to end:

    for k:                                   for k:
      a = wait A; c += a @ w; pop A    ->      a = wait A; c += a @ w; Drain(all but the latest); if k != 0: pop A
                                             Drain(all); pop A
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from corelane.codegen.cuda import fragments, hazards
from corelane.codegen.cuda.plan import WORKING_REGISTERS, LaunchPlan, Role
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

BARRIERS = 16  # of a block; the ping-pong barriers are the last few
_DRAINED_DEPTH = 4  # with fewer slots, holding one longer starves the loads
_FEWEST_ITERATIONS = 4  # that repay the longer code


@dataclass(frozen=True, slots=True, eq=False)
class PingPong(ir.TargetStatement):
    """Ping-pong scheduling: warpgroups start their products in turn, so one's other work overlaps the next's."""

    takes: bool  # else it lets the next warpgroup through


@dataclass(frozen=True, slots=True, eq=False)
class Drain(ir.TargetStatement):
    """Wait for the runs of products that are not waited for otherwise: for all, or for all but the latest of each."""

    products: tuple[ir.Matmul, ...]
    wholly: bool


def is_asynchronous(role: Role, statement: ir.Stmt) -> bool:
    """Whether it is a product that is still running when its code ends."""
    if not isinstance(statement, ir.Matmul) or role.fragments.products[statement].method != "wgmma":
        return False
    direct = not statement.dst.dtype.is_narrow and statement.a.dtype.bits == 16
    return direct and statement.dst.memory in role.fragments.registers


def adds_in_turn(role: Role, first: ir.Matmul, second: ir.Stmt) -> bool:
    """Whether a product adds to another's result by instructions of the same shape, which the tensor cores order."""
    if not isinstance(second, ir.Matmul) or not is_asynchronous(role, second):
        return False
    return second.accumulate and second.dst == first.dst and second.a.dtype is first.a.dtype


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
            better = _obstacle(plan, role, s, running) or _scheduled(plan, role, s, running, ping_pong)
            outcome = f"is not pipelined: {better}" if isinstance(better, str) else "is pipelined"
            notes.append(f"line {s.span.line}: the loop of products {outcome}")
            if isinstance(better, str):
                s = _starting_early(plan, role, s, running)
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
    return "" if plan.ring_use.in_step(loop) else "its circular buffers are not filled a block of each at a time"


def _effects(statement: ir.Stmt) -> tuple[set[object], set[object]]:
    """What it reads and what it changes. Taking or freeing a slot changes the whole ring."""
    read, changed = set[object](), set[object]()
    for s in walk.statements([statement]):
        read |= {*walk.variables_read(s), *map(walk.storage, walk.reads(s))}
        changed |= {*walk.defined(s), *map(walk.storage, walk.writes(s))}
        changed |= {walk.ring_of(s)} if isinstance(s, ir.Wait | ir.Pop) else set()
    return read, changed


def _conflict(a: ir.Stmt, b: ir.Stmt) -> bool:
    """Whether their order matters."""
    (a_reads, a_changes), (b_reads, b_changes) = _effects(a), _effects(b)
    return bool(a_changes & (b_reads | b_changes) or a_reads & b_changes)


def _dependents(seeds: Sequence[ir.Stmt], body: ir.Body) -> list[ir.Stmt]:
    """The statements that must follow these, directly or not."""
    found: list[ir.Stmt] = []
    for n, s in enumerate(body):
        if s not in seeds and any(_conflict(e, s) for e in body[:n] if e in seeds or e in found):
            found.append(s)
    return found


def _starting_early(plan: LaunchPlan, role: Role, loop: ir.For, running: list[ir.Matmul]) -> ir.For:
    """Within an iteration, a product starts before the threads' work on the one before it, if it needs none of that."""
    best, room = loop, plan.register_limit - WORKING_REGISTERS * 3 // 2
    for product in running[1:] if plan.ring_use.in_step(loop) else ():
        if (body := _hoisted(best.body, product)) is not None:
            trial = replace(loop, body=body)
            whole = walk.rewrite(role.program.body, lambda s, new=trial: new if s is loop else None)  # type: ignore[misc]
            best = trial if fragments.peak(whole, role.fragments.registers) <= room else best
    return best


def _hoisted(body: ir.Body, product: ir.Matmul) -> ir.Body | None:
    """With the product, and the waits before it, above the maps, reductions and pops that lead up to it."""
    at = start = body.index(product)
    while isinstance(body[start - 1], ir.Map | ir.Reduce | ir.Wait | ir.Pop):
        start -= 1
    moved = [n for n in range(start, at + 1) if n == at or isinstance(body[n], ir.Wait)]
    passed = [n for n in range(start, at) if n not in moved]
    if any(a < b and _conflict(body[a], body[b]) for a in passed for b in moved):
        return None
    return *body[:start], *(body[n] for n in (*moved, *passed)), *body[at + 1 :]


def _scheduled(plan: LaunchPlan, role: Role, loop: ir.For, running: list[ir.Matmul], ping_pong: bool) -> ir.Body | str:
    results = {product.dst.memory for product in running}
    needed = not results.isdisjoint(effects.touched(s for s in loop.body if s not in running))
    is_idle = not needed and all(p.accumulate and results.isdisjoint((p.a.memory, p.b.memory)) for p in running)
    if len(running) == 1 and not is_idle:
        return "its threads need the result of its only product"
    seeds = running if is_idle else running[-1:]
    pops = _dependents(seeds, loop.body)
    if other := next((s for s in pops if not isinstance(s, ir.Pop)), None):
        return f"line {other.span.line} must follow its last product"
    rings = {s.ring for s in pops if isinstance(s, ir.Pop)}
    least = _DRAINED_DEPTH if is_idle else 2
    if any(plan.storage[ring].depth < least for ring in rings):
        return f"shared memory holds fewer than {least} slots of an operand"
    early = [s for s in loop.body if s not in pops]
    if is_idle:
        return _draining_late(loop, early, tuple(running), tuple(pops))
    if role.fragments.peak + WORKING_REGISTERS * 3 // 2 > plan.register_limit:
        return "there are too few registers"
    return _starting_late(loop, early, running, pops, ping_pong)


def _draining_late(loop: ir.For, early: list[ir.Stmt], products: tuple[ir.Matmul, ...], pops: ir.Body) -> ir.Body | str:
    operands = {region.memory for product in products for region in (product.a, product.b)}
    if not operands.isdisjoint(effects.written(early)):
        return "its threads write an operand of its products"
    late = Drain(products, False), ir.If(ex.op("ne", loop.var, loop.start), pops)
    at = early.index(products[-1]) + 1
    iteration = (*early[:at], *late, *early[at:])
    return replace(loop, body=iteration), Drain(products, True), ir.If(ex.op("lt", loop.start, loop.stop), pops)


def _starting_late(
    loop: ir.For, early: list[ir.Stmt], running: list[ir.Matmul], pops: list[ir.Stmt], ping_pong: bool
) -> ir.Body | str:
    first, last = running[0], running[-1]
    used = effects.touched(s for s in early if s is not last)
    waits = [s for s in early if isinstance(s, ir.Wait) and s.slot in {last.a.memory, last.b.memory} - used]
    early = [s for s in early if s is not last and s not in waits]
    head, rest = early[: early.index(first)], early[early.index(first) + 1 :]
    if loop.var in walk.variables(last) or any(_conflict(s, last) for s in (*head, first)):
        return "its last product depends on how the next iteration starts, or shares a slot with that"
    free = next((n for n, s in enumerate(rest) if _conflict(s, last)), len(rest))
    take, give = ([PingPong(takes)] if ping_pong else [] for takes in (True, False))
    iteration = (*head, *take, first, *waits, last, *give, *rest[:free], *pops, *rest[free:])
    steady = replace(loop, start=ex.op("add", loop.start, loop.step), body=iteration)
    whole = (ir.Assign(loop.var, loop.start), *early, steady, *waits, last, *pops)
    return (ir.If(ex.op("lt", loop.start, loop.stop), whole),)
