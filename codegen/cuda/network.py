"""Traffic between cores: semaphores, remote copies, and the general path for pipes. `links` chooses their ways."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from corelane.codegen.cuda import bulk, copies, ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.frame import ELEMENT_BYTES, PAIR_HEADER
from corelane.codegen.llvm.builder import Value, i64, memory_type
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE

PATIENCE, NEAR_PATIENCE = 64, 4096  # polls of global and of shared memory between looks at the clock
_TAKE_TICKET = "atom.global.add.u64 $0, [$1], 1;"
_MOST_AXES = 5
_POSTING_BYTES = 8 * (2 + _MOST_AXES)  # a block's address, its transfer's counter, and its strides


def _counter(team: MemoryEmitter, key: object, core: Value) -> Value:
    f, frame = team.f, team.frame
    return f.offset(frame.workspace, f.add(f.mul(f.convert("zext", core, "i64"), 32), frame.layout.counters[key]))


def _acquire(team: MemoryEmitter, address: Value) -> Value:
    return ptx.one(team.f, "i64", "ld.acquire.gpu.global.b64 $0, [$1];", address)


def _await(team: MemoryEmitter, statement: ir.Stmt, ready: Callable[[], Value]) -> None:
    team.wait(statement, ready, PATIENCE, by_one_warp=True)


@contextmanager
def each_core(team: MemoryEmitter, cores: ir.Cores, shared_out: bool = False) -> Iterator[Value]:
    """Loop over the numbers of a rectangle's cores, in every thread or distributed over the threads."""
    f = team.f
    row, column = (f.convert("trunc", team.value(at), "i32") for at in (cores.row, cores.column))
    rows, columns = (f.convert("trunc", team.value(ex.maximum(n, 0)), "i32") for n in (cores.rows, cores.columns))
    start, step = (team.thread, team.threads) if shared_out else (0, 1)
    with f.loop(start, f.mul(rows, columns), step, "i32") as n:
        line = f.mul(f.add(row, f.binary("udiv", n, columns)), team.plan.launch.grid[1])
        yield f.add(line, f.add(column, f.binary("urem", n, columns)))


def _scope(team: MemoryEmitter, semaphore: ir.Semaphore) -> str:
    return "gpu" if semaphore not in team.plan.links.near else "cluster" if team.plan.links.cluster else "cta"


def signal(team: MemoryEmitter, statement: ir.Signal) -> None:
    """A counter is kept less its initial value, so that all start as zeros."""
    semaphore, adds, scope = statement.semaphore, statement.op == "add", _scope(team, statement.semaphore)
    value = team.value(statement.value if adds else ex.sub(statement.value, semaphore.initial))
    uses = (s for s in team.plan.statements if isinstance(s, ir.Signal | ir.SemaphoreWait) and s.semaphore is semaphore)
    elsewhere = set(map(type, set(uses).difference(walk.statements(team.role.program.body))))  # in other programs
    # A release is most of a signal's cost, and a program that signals only itself needs none.
    is_own = statement.cores is None and ir.SemaphoreWait not in elsewhere
    cores = statement.cores or ir.Cores(*HERE)
    if semaphore in team.plan.links.common:
        cores = ir.Cores(cores.row, cores.column, ex.minimum(cores.rows, 1), ex.minimum(cores.columns, 1))
    loops = team.facts.interval(ex.mul(cores.rows, cores.columns))[1] > team.threads
    order = f"{'relaxed' if is_own or loops else 'release'}.{scope}"
    order += {"gpu": ".global", "cluster": ".shared::cluster", "cta": ".shared"}[scope]
    team.barrier()  # the release then covers what the other threads did
    if loops:
        ptx.asm(team.f, f"fence.acq_rel.{scope};")
    with each_core(team, cores, shared_out=True) as core:
        if scope == "gpu":
            counter = _counter(team, semaphore, core)
        else:
            counter = team.in_shared(team.plan.tables[semaphore], core if scope == "cluster" else None)
        if adds and scope == "cta" and ir.Signal not in elsewhere:  # an atomic sum of 64 bits would be a loop there
            adds, value = False, team.f.add(team.f.load("i64", counter), value)
        ptx.asm(team.f, f"red.{order}.add.u64 [$0], $1;" if adds else f"st.{order}.b64 [$0], $1;", counter, value)
    team.barrier()


def _awaited(team: MemoryEmitter, semaphore: ir.Semaphore) -> Value:
    """The counter in global memory that this core waits on."""
    if (cores := team.plan.links.common.get(semaphore)) is None:
        return _counter(team, semaphore, team.frame.core)
    sides = zip(HERE, (cores.row, cores.column), (cores.rows, cores.columns), strict=True)
    inside = ex.all_of(*(ex.all_of(ex.le(first, at), ex.lt(at, ex.add(first, size))) for at, first, size in sides))
    first = team.value(ex.add(ex.mul(cores.row, team.plan.launch.grid[1]), cores.column))
    keeper = team.f.select(team.value(inside), team.f.convert("trunc", first, "i32"), team.frame.core)
    return _counter(team, semaphore, keeper)


def wait(team: MemoryEmitter, statement: ir.SemaphoreWait) -> None:
    f, semaphore, scope = team.f, statement.semaphore, _scope(team, statement.semaphore)
    wanted, test, far = team.value(statement.value), "eq" if statement.test == "eq" else "sge", scope == "gpu"
    counter = _awaited(team, semaphore) if far else team.in_shared(team.plan.tables[semaphore])

    def reached() -> Value:
        count = ptx.one(f, "i64", f"ld.acquire.{scope}.{'global' if far else 'shared'}.b64 $0, [$1];", counter)
        return f.compare(test, f.add(count, semaphore.initial), wanted)

    team.wait(statement, reached, PATIENCE if far else NEAR_PATIENCE, by_one_warp=True)


def remote_copy(team: MemoryEmitter, statement: ir.Copy, cores: ir.Cores) -> None:
    """`copies.finish` must follow."""
    slot, in_bulk = statement.dst.memory, statement in team.plan.bulk
    assert isinstance(slot, ir.Slot)
    home = team.plan.mirrors.get(slot.ring) or team.plan.storage[slot.ring]
    if in_bulk:
        bulk.prepare(team)
    with each_core(team, cores) as core:
        start = team.start(home, team.position(slot), core)
        if in_bulk:
            bulk.store(team, team.base(statement.src.memory), start, statement.src.nbytes)
        else:
            theirs = team.view(ir.Buffer(slot.name, slot.dtype, slot.shape), home, start)
            copies.by_threads(team, ir.Copy(statement.src, replace(statement.dst, memory=theirs)))
    if home.shared:
        ptx.asm(team.f, "fence.proxy.async.shared::cluster;")  # wgmma or TMA may read it there


def post(team: MemoryEmitter, statement: ir.Send | ir.Receive) -> None:
    """Each end of a message posts its block in the pair's queue, and whichever comes second makes the copy.

    So a message moves as soon as both ends have started, whatever either program waits for next.
    """
    team.barrier()
    with each_core(team, statement.cores if isinstance(statement, ir.Send) else statement.sender) as other:
        _meet(team, statement, other)


def _meet(team: MemoryEmitter, statement: ir.Send | ir.Receive, other: Value) -> None:
    f, layout, sends = team.f, team.frame.layout, isinstance(statement, ir.Send)
    region = ex.squeezed(statement.src if isinstance(statement, ir.Send) else statement.dst)
    if len(region.shape) > _MOST_AXES:
        raise CompileError(f"on a GPU a pipe carries blocks of at most {_MOST_AXES} dimensions", statement.span)
    key = statement.transfer or team.role.program
    started = team.place((key, "started"), "i64")
    f.store(f.add(f.load("i64", started), 1), started)
    sender, receiver = (team.frame.core, other) if sends else (other, team.frame.core)
    number = f.convert("zext", f.add(f.mul(sender, team.plan.cores), receiver), "i64")
    pair_bytes = PAIR_HEADER + layout.queue * ELEMENT_BYTES
    pair = f.offset(team.frame.workspace, f.add(f.mul(number, pair_bytes), layout.pipes[statement.pipe]))
    ticket = team.by_leader("i64", lambda: ptx.one(f, "i64", _TAKE_TICKET, f.offset(pair, 8 * sends)))
    # An element's state goes up by three for each message: once for each end, and once when the copy is made.
    cell = f.offset(pair, f.add(f.mul(f.binary("urem", ticket, layout.queue), ELEMENT_BYTES), PAIR_HEADER))
    free = f.mul(f.binary("udiv", ticket, layout.queue), 3)
    _await(team, statement, lambda: f.compare("uge", _acquire(team, cell), free))
    mine, theirs = (f.offset(cell, 8 + _POSTING_BYTES * side) for side in (sends, not sends))
    home, origin = team.storage(region.memory), team.origin(region)
    done = _counter(team, key, team.frame.core)

    def announce() -> Value:
        strides = [i64(1 if axis == home.column_axis else home.row_stride(axis) * home.columns) for axis in region.axes]
        for n, word in enumerate([team.address(region.memory, origin), done, *strides]):
            f.store(word, f.offset(mine, 8 * n))
        return f.compare("ne", ptx.one(f, "i64", "atom.acq_rel.gpu.global.add.u64 $0, [$1], 1;", cell), free)

    with f.when(team.by_leader("i1", announce)):
        team.barrier()
        start, their_done = (f.load(ptx.GLOBAL, f.offset(theirs, 8 * n)) for n in (0, 1))
        strides = [f.load("i64", f.offset(theirs, 16 + 8 * d)) for d in range(len(region.shape))]
        type = memory_type(region.dtype)
        with f.loop(team.thread, math.prod(region.shape), team.threads, "i32") as n:
            at, far = team.unravel(n, region.shape), start
            for index, stride in zip(at, strides, strict=True):
                far = f.offset(far, f.mul(team.whole(index), stride), type)
            near = team.address(region.memory, team.within(region, origin, at))
            f.store(f.load(type, near if sends else far), far if sends else near)
        team.barrier()
        with f.when(team.leader):
            ptx.asm(f, "fence.acq_rel.gpu;")
            for counter in (done, their_done, cell):
                ptx.asm(f, "red.relaxed.gpu.global.add.u64 [$0], 1;", counter)


def await_messages(team: MemoryEmitter, statement: ir.Stmt, key: object) -> None:
    if key in team.frame.layout.counters:
        f, done = team.f, _counter(team, key, team.frame.core)
        started = f.load("i64", team.place((key, "started"), "i64"))
        _await(team, statement, lambda: f.compare("uge", _acquire(team, done), started))
