"""Circular buffers: each slot has a barrier that says it is full, and one that says it is empty."""

from __future__ import annotations

from corelane.codegen.cuda import bulk, ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.frame import LaunchFrame
from corelane.codegen.cuda.plan import LaunchPlan
from corelane.codegen.llvm.builder import Function, Value, i32
from corelane.dataflow import ir
from corelane.dataflow.ir import walk

_ARRIVE = "@$1 mbarrier.arrive.shared.b64 _, [$0];"


def _arrivals(plan: LaunchPlan, ring: ir.Ring, kind: type[ir.Push | ir.Pop]) -> int:
    """Each warp arrives for itself, unless cores differ in which program does this; then a leader does."""
    users = plan.users(ring, kind)
    return users[0].threads // 32 if len(users) == 1 else 1


def initialise(f: Function, plan: LaunchPlan, frame: LaunchFrame) -> None:
    with f.when(f.compare("eq", frame.thread, 0)):
        for ring, offset in plan.barriers.items():
            depth = plan.storage[ring].depth
            for start, kind in ((offset, ir.Push), (offset + 8 * depth, ir.Pop)):
                with f.loop(start, start + 8 * depth, 8, "i32") as at:
                    count = _arrivals(plan, ring, kind) * (2 if kind is ir.Pop and plan.is_paired(ring) else 1)
                    ptx.asm(f, f"mbarrier.init.shared.b64 [$0], {count};", f.offset(frame.shared, at))
        for role in plan.movers if plan.bulk else ():
            ptx.asm(f, "mbarrier.init.shared.b64 [$0], 1;", f.offset(frame.shared, plan.inbox(role)))
        if plan.boxes or (plan.communicates and plan.architecture.tma):
            ptx.asm(f, "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")
    if plan.tables:
        with f.loop(
            f.add(f.mul(frame.thread, 4), min(plan.tables.values())), plan.shared_bytes, 4 * plan.threads, "i32"
        ) as at:
            f.store(i32(0), f.offset(frame.shared, at))
    ptx.asm(f, "barrier.sync 0;")


def barrier(team: MemoryEmitter, ring: ir.Ring, position: Value, full: bool) -> Value:
    start = team.plan.barriers[ring] + (0 if full else 8 * team.plan.storage[ring].depth)
    return team.f.offset(team.f.offset(team.frame.shared, team.f.mul(position, 8)), i32(start))


def _advance(team: MemoryEmitter, ring: ir.Ring, kind: type[ir.Stmt]) -> tuple[Value, Value]:
    """The position and phase of the cursor that statements of this kind move on."""
    f, depth = team.f, team.plan.storage[ring].depth
    at, lap = team.place((ring, kind, "position"), "i32"), team.place((ring, kind, "phase"), "i32")
    position, phase = f.load("i32", at), f.load("i32", lap)
    wraps = f.compare("eq", position, depth - 1)
    f.store(f.select(wraps, 0, f.add(position, 1)), at)
    f.store(f.binary("xor", phase, f.convert("zext", wraps, "i32")), lap)
    return position, phase


def _await_phase(team: MemoryEmitter, statement: ir.Stmt, address: Value, parity: Value) -> None:
    sleeps = team.plan.architecture.sleeps_at_barriers
    text = f"mbarrier.{'try' if sleeps else 'test'}_wait.parity.shared.b64 $0, [$1], $2;"
    team.wait(statement, lambda: ptx.one(team.f, "i1", text, address, parity), 32 if sleeps else 1024)


def gate(team: MemoryEmitter, statement: ir.Stmt, ring: ir.Ring) -> None:
    """Before a statement's n-th run, wait until n blocks have left a ring of one slot."""
    f, place = team.f, team.place((statement, ring, "gate"), "i32")
    f.store(parity := f.binary("xor", f.load("i32", place), 1), place)
    blamed = next(s for s in walk.statements([statement]) if isinstance(s, ir.Reserve))
    _await_phase(team, blamed, barrier(team, ring, i32(0), full=False), parity)


def acquire(team: MemoryEmitter, statement: ir.Reserve | ir.Wait) -> None:
    f, slot, full = team.f, statement.slot, isinstance(statement, ir.Wait)
    position, phase = _advance(team, slot.ring, type(statement))
    parity = phase if full else f.binary("xor", phase, 1)  # a new barrier counts as having finished an odd phase
    _await_phase(team, statement, barrier(team, slot.ring, position, full), parity)
    if not full and any(ring is slot.ring for _, ring in team.plan.gates):
        team.barrier()  # other warps may still be reading the blocks that were in these bytes
    f.store(position, team.place((slot, "position"), "i32"))
    count = team.place((slot.ring, type(statement), "count"), "i64")
    f.store(number := f.load("i64", count), team.place((slot, "number"), "i64"))
    f.store(f.add(number, 1), count)


def release(team: MemoryEmitter, statement: ir.Push | ir.Pop) -> None:
    f, ring, kind = team.f, statement.ring, type(statement)
    position, _ = _advance(team, ring, kind)
    address = barrier(team, ring, position, kind is ir.Push)
    if kind is ir.Push and ring in team.plan.mirrors:
        _fetch(team, ring, position, address)
    if kind is ir.Pop and team.plan.is_paired(ring):
        # Two lanes tell one core each. A release at the cluster's scope would cost a third of a product's speed.
        core = f.binary("and", team.lane, 1)
        address = ptx.one(f, "i32", "mapa.shared::cluster.u32 $0, $1, $2;", address, core, pure=True)
        text = "bar.warp.sync -1; @$1 mbarrier.arrive.shared::cluster.b64 _, [$0];"
        ptx.asm(f, text, address, f.compare("ult", team.lane, 2))
    elif _arrivals(team.plan, ring, kind) == team.threads // 32:
        ptx.asm(f, f"bar.warp.sync -1; {_ARRIVE}", address, f.compare("eq", team.lane, 0))
    else:
        team.barrier()
        ptx.asm(f, _ARRIVE, address, team.leader)


def _fetch(team: MemoryEmitter, ring: ir.Ring, position: Value, full: Value) -> None:
    """Bring a block from the ring's mirror, where its producer and other cores have put it together."""
    source, target = (team.start(homes[ring], position) for homes in (team.plan.mirrors, team.plan.storage))
    bulk.prepare(team)
    if team.plan.architecture.tma:
        bulk.load(team, source, target, ring.slot_bytes, full)
    else:
        bulk.by_threads(team, source, target, ring.slot_bytes)


def rebind(team: MemoryEmitter, statement: ir.Rebind) -> None:
    f, slot, number = team.f, statement.slot, team.value(statement.number)
    f.store(number, team.place((slot, "number"), "i64"))
    position = team.operation("mod", statement.number.dtype, [number, Value("i64", str(slot.ring.depth))])
    f.store(f.convert("trunc", position, "i32"), team.place((slot, "position"), "i32"))
