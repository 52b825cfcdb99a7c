"""Traffic between cores: semaphores, remote copies and pipes, through global memory or within a cluster."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from corelane.codegen.cuda import copies, ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.frame import ELEMENT_BYTES, PAIR_HEADER
from corelane.codegen.llvm.builder import Value, i64, memory_type
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import expressions as ex

_PATIENCE = 64
_TAKE_TICKET = "atom.global.add.u64 $0, [$1], 1;"
_MOST_AXES = 5
_POSTING_BYTES = 8 * (2 + _MOST_AXES)  # a block's address, its transfer's counter, and its strides


def _counter(team: MemoryEmitter, key: object, core: Value) -> Value:
    f, frame = team.f, team.frame
    return f.offset(frame.workspace, f.add(f.mul(f.convert("zext", core, "i64"), 32), frame.layout.counters[key]))


def _acquire(team: MemoryEmitter, address: Value) -> Value:
    return ptx.one(team.f, "i64", "ld.acquire.gpu.global.b64 $0, [$1];", address)


def _await(team: MemoryEmitter, statement: ir.Stmt, ready: Callable[[], Value]) -> None:
    team.wait(statement, ready, _PATIENCE, team.leader)


@contextmanager
def _each_core(team: MemoryEmitter, cores: ir.Cores, shared_out: bool = False) -> Iterator[Value]:
    """Loop over the numbers of a rectangle's cores, in every thread or distributed over the threads."""
    f = team.f
    row, column = (f.convert("trunc", team.value(at), "i32") for at in (cores.row, cores.column))
    rows, columns = (f.convert("trunc", team.value(ex.maximum(n, 0)), "i32") for n in (cores.rows, cores.columns))
    start, step = (team.thread, team.threads) if shared_out else (0, 1)
    with f.loop(start, f.mul(rows, columns), step, "i32") as n:
        line = f.mul(f.add(row, f.binary("udiv", n, columns)), team.plan.launch.grid[1])
        yield f.add(line, f.add(column, f.binary("urem", n, columns)))


def signal(team: MemoryEmitter, statement: ir.Signal) -> None:
    """A counter is kept less its initial value, so that all start as zeros."""
    semaphore, adds = statement.semaphore, statement.op == "add"
    value = team.value(statement.value if adds else ex.sub(statement.value, semaphore.initial))
    text = "red.release.gpu.global.add.u64 [$0], $1;" if adds else "st.release.gpu.global.b64 [$0], $1;"
    team.barrier()  # the release then covers what the other threads did
    with _each_core(team, statement.cores or ir.Cores(ir.CoreIndex(0), ir.CoreIndex(1)), shared_out=True) as core:
        ptx.asm(team.f, text, _counter(team, semaphore, core), value)
    team.barrier()


def wait(team: MemoryEmitter, statement: ir.SemaphoreWait) -> None:
    f, semaphore = team.f, statement.semaphore
    wanted, counter = team.value(statement.value), _counter(team, semaphore, team.frame.core)
    test = "eq" if statement.test == "eq" else "sge"
    _await(team, statement, lambda: f.compare(test, f.add(_acquire(team, counter), semaphore.initial), wanted))


def remote_copy(team: MemoryEmitter, statement: ir.Copy, cores: ir.Cores) -> None:
    with _each_core(team, cores) as core:
        copies.by_threads(team, statement, core)
    if team.plan.clustered:
        ptx.asm(team.f, "fence.proxy.async;")  # wgmma or TMA may read it there


def post(team: MemoryEmitter, statement: ir.Send | ir.Receive) -> None:
    """Each end of a message posts its block in the pair's queue, and whichever comes second makes the copy.

    So a message moves as soon as both ends have started, whatever either program waits for next.
    """
    team.barrier()
    with _each_core(team, statement.cores if isinstance(statement, ir.Send) else statement.sender) as other:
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
