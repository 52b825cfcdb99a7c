"""The native runtime that every kernel shares: threads, the queue of ready cores, pipes and the print log.

A core's programs run on one thread at a time, so rings need no atomics. A core runs until none of its programs can,
and is queued again when another core signals it. No cores running and none queued is the end, or a deadlock.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.records import FRAME, HANDLE, LOG, LOG_BYTES, MESSAGE, PLAN, STATE, WORKER, Outcome
from corelane.codegen.llvm.builder import Function, Module, Value, i32, i64

ENTRY = "corelane_run"
SERVICES = ("corelane_poll", "corelane_wake", "corelane_fault", "corelane_log", "corelane_post")
PYTHON_CALLS = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals")
MOST_THREADS = 256

NULL = Value("ptr", "null")
_AWAKE, _POKED, _ASLEEP = range(3)  # a core's status
_FUEL = 1 << 16  # roughly vector instructions between polls
_SPAWN_AFTER, _SIGNALS_EVERY = 100_000, 50_000_000  # nanoseconds


def scheduler_module(cpu: Cpu) -> Module:
    module = Module(cpu.triple)
    for part in (_relax, _lock, _now, _wake, _fault, _log, _move, _post, _spawn, _poll, _work, _run):
        part(module, cpu)
    return module


def _peek(f: Function, record: Value, field: str) -> Value:
    """A field of the state that other threads may be changing."""
    return f.op("i64", f"load atomic i64, {STATE.at(f, record, field)} acquire, align 8")


def _is(f: Function, value: Value, number: int | Value) -> Value:
    return f.compare("eq", value, number)


def _is_not(f: Function, value: Value, number: int | Value) -> Value:
    return f.compare("ne", value, number)


def _claim(f: Function, place: Value, value: int) -> Value:
    """Change a word from zero, and say whether this thread was the one that did."""
    pair = f.op("{i64, i1}", f"cmpxchg {place}, i64 0, i64 {int(value)} acq_rel acquire")
    return f.op("i1", f"extractvalue {pair}, 1")


def _unlock(f: Function, state: Value) -> None:
    f.emit(f"store atomic i64 0, {STATE.at(f, state, 'lock')} release, align 8")


@contextmanager
def _locked(f: Function, state: Value) -> Iterator[None]:
    f.call("void", "lock", state)
    yield
    _unlock(f, state)


def frame_of(f: Function, state: Value, core: Value) -> Value:
    return f.offset(STATE.get(f, state, "frames", "ptr"), f.mul(core, STATE.get(f, state, "frame_bytes")))


def _relax(module: Module, cpu: Cpu) -> None:
    """Wait a moment, less eagerly after many tries."""
    f = module.function("relax", ["i64"], prefix="internal")
    for brief in f.branches(f.compare("slt", f.args[0], 200)):
        if brief and cpu.is_x86:
            f.call("void", "llvm.x86.sse2.pause")
        elif not brief:
            for short in f.branches(f.compare("slt", f.args[0], 5000)):
                if short:
                    f.call("i32", "sched_yield")
                else:
                    f.call("i32", "usleep", i32(50))
    f.emit("ret void")


def _lock(module: Module, cpu: Cpu) -> None:
    f = module.function("lock", ["ptr"], prefix="internal", suffix="noinline")
    with f.loop(0, 1 << 62) as tries:
        with f.when(_claim(f, STATE.at(f, f.args[0], "lock"), 1)):
            f.terminate("ret void")
        f.call("void", "relax", tries)
    f.emit("unreachable")


def _now(module: Module, cpu: Cpu) -> None:
    f = module.function("now", ["ptr"], "i64", "internal")
    time = f.variable("[2 x i64]")
    f.call("i32", "clock_gettime", f.convert("trunc", STATE.get(f, f.args[0], "clock"), "i32"), time)
    f.emit(f"ret {f.add(f.mul(f.load('i64', time), 10**9), f.load('i64', f.offset(time, 8)))}")


def _enqueue(f: Function, state: Value, frame: Value) -> None:
    FRAME.put(f, frame, "status", _AWAKE)
    FRAME.put(f, frame, "next", NULL)
    empty = _is(f, STATE.get(f, state, "head", "ptr"), NULL)
    f.store(frame, f.select(empty, STATE.at(f, state, "head"), FRAME.at(f, STATE.get(f, state, "tail", "ptr"), "next")))
    STATE.put(f, state, "tail", frame)


def _wake(module: Module, cpu: Cpu) -> None:
    f = module.function("corelane_wake", ["ptr", "ptr"], suffix="noinline")
    state, frame = f.args
    with _locked(f, state):
        for asleep in f.branches(_is(f, FRAME.get(f, frame, "status"), _ASLEEP)):
            if asleep:
                _enqueue(f, state, frame)
            else:
                FRAME.put(f, frame, "status", _POKED)
    f.emit("ret void")


def _fault(module: Module, cpu: Cpu) -> None:
    """Stop the launch, blaming a site on a core. It says whether this fault is the first, which gets reported."""
    f = module.function("corelane_fault", ["ptr", "i64", "i64"], "i1", suffix="noinline")
    state, site, core = f.args
    first = _claim(f, STATE.at(f, state, "outcome"), Outcome.FAULT)
    with f.when(first):
        STATE.put(f, state, "site", site)
        STATE.put(f, state, "core", core)
    f.emit(f"ret {first}")


def _log(module: Module, cpu: Cpu) -> None:
    """Room for one print's record, or null if the log is full."""
    f = module.function("corelane_log", ["ptr", "i64"], "ptr")
    state, size = f.args
    with _locked(f, state):
        used = STATE.get(f, state, "log_used")
        fits = f.compare("sle", f.add(used, size), LOG_BYTES)
        STATE.bump(f, state, "log_used", f.select(fits, size, 0))
        STATE.bump(f, state, "log_lost", f.select(fits, i64(0), 1))
    f.emit(f"ret {f.select(fits, f.offset(state, f.add(used, LOG)), NULL)}")


def _move(module: Module, cpu: Cpu) -> None:
    """Copy between two boxes of one shape, given the counts and strides that remain of each."""
    f = module.function("move", ["ptr", "ptr", "ptr", "ptr", "i64", "i64"], prefix="internal")
    to, to_axes, source, source_axes, rank, item = f.args
    with f.when(_is(f, rank, 0)):
        f.call("ptr", "memmove", to, source, item)
        f.terminate("ret void")
    count = f.load("i64", to_axes)
    to_step, source_step = (f.load("i64", f.offset(axes, 8)) for axes in (to_axes, source_axes))
    with f.when(f.binary("and", _is(f, rank, 1), f.binary("and", _is(f, to_step, item), _is(f, source_step, item)))):
        f.call("ptr", "memmove", to, source, f.mul(count, item))
        f.terminate("ret void")
    with f.loop(0, count) as n:
        ends = f.offset(to, f.mul(n, to_step)), f.offset(to_axes, 16), f.offset(source, f.mul(n, source_step))
        f.call("void", "move", *ends, f.offset(source_axes, 16), f.add(rank, -1), item)
    f.emit("ret void")


def _post(module: Module, cpu: Cpu) -> None:
    """Start one send or receive, which waits in the receiver's list. The second of a pair moves the data."""
    f = module.function("corelane_post", ["ptr", "ptr", "ptr"])
    state, receiver, mine = f.args

    def count(message: Value, change: int) -> None:
        f.op("i64", f"atomicrmw add {MESSAGE.get(f, message, 'pending', 'ptr')}, i64 {change} acq_rel")

    sends, link = MESSAGE.get(f, mine, "sends"), f.variable("ptr", FRAME.at(f, receiver, "messages"))
    f.call("void", "lock", state)
    f.place("search")
    other = f.load("ptr", f.load("ptr", link))
    with f.when(_is(f, other, NULL)):
        kept = f.call("ptr", "malloc", i64(MESSAGE.size))
        for failed in f.branches(_is(f, kept, NULL)):
            if failed:
                _claim(f, STATE.at(f, state, "outcome"), Outcome.NO_MEMORY)
            else:
                f.call("ptr", "memmove", kept, mine, i64(MESSAGE.size))
                MESSAGE.put(f, kept, "next", NULL)
                f.store(kept, f.load("ptr", link))
        count(mine, 1)
        _unlock(f, state)
        f.terminate("ret void")
    same = _is(f, MESSAGE.get(f, other, "match"), MESSAGE.get(f, mine, "match"))
    with f.when(f.binary("xor", f.binary("and", same, _is_not(f, MESSAGE.get(f, other, "sends"), sends)), -1)):
        f.store(MESSAGE.at(f, other, "next"), link)
        f.jump("search")
    f.store(MESSAGE.get(f, other, "next", "ptr"), f.load("ptr", link))
    _unlock(f, state)
    send, receive = f.select(_is(f, sends, 1), mine, other), f.select(_is(f, sends, 1), other, mine)
    (to, box), (source, source_box) = ([MESSAGE.get(f, m, x, "ptr") for x in ("base", "box")] for m in (receive, send))
    for agree in f.branches(_is(f, f.load("i64", box), f.load("i64", source_box))):
        if agree:
            rank, item = (f.load("i64", f.offset(box, at)) for at in (8, 16))
            f.call("void", "move", to, f.offset(box, 24), source, f.offset(source_box, 24), rank, item)
            count(other, -1)
            f.call("void", "corelane_wake", state, MESSAGE.get(f, other, "owner", "ptr"))
        else:
            count(mine, 1)
            site, core = MESSAGE.get(f, receive, "site"), FRAME.get(f, receiver, "index")
            with f.when(f.call("i1", "corelane_fault", state, site, core)):
                STATE.put(f, state, "value0", MESSAGE.get(f, send, "site"))
    f.call("void", "free", other)
    f.emit("ret void")


def _worker(f: Function, state: Value, number: Value, main: bool) -> Value:
    worker = f.variable(f"[{len(WORKER.fields)} x i64]")
    for field, value in (("state", state), ("fuel", _FUEL), ("main", int(main))):
        WORKER.put(f, worker, field, value)
    for area in ("scratch", "data"):
        start = f.mul(number, STATE.get(f, state, f"{area}_bytes"))
        WORKER.put(f, worker, area, f.offset(STATE.get(f, state, area, "ptr"), start))
    return worker


def _handle(f: Function, state: Value, number: Value) -> Value:
    return f.offset(STATE.get(f, state, "handles", "ptr"), f.mul(number, HANDLE.size))


def _spawn(module: Module, cpu: Cpu) -> None:
    """Start the other threads. They live for one launch, so a fork or a second Python thread finds nothing shared."""
    f = module.function("thread", ["ptr"], "ptr", "internal")
    state = HANDLE.get(f, f.args[0], "state", "ptr")
    f.call("void", "work", _worker(f, state, HANDLE.get(f, f.args[0], "number"), main=False))
    f.emit("ret ptr null")

    # A thread of an OpenMP team, which the one that started the launch belongs to.
    f = module.function("member", ["ptr"], prefix="internal")
    state = f.args[0]
    caller = _is(f, f.call("ptr", "pthread_self"), HANDLE.get(f, _handle(f, state, i64(0)), "thread", "ptr"))
    for main in f.branches(caller):
        number = i64(0)
        if not main:
            number = f.add(f.op("i64", f"atomicrmw add {STATE.at(f, state, 'members')}, i64 1 monotonic"), 1)
        f.call("void", "work", _worker(f, state, number, main))
    f.emit("ret void")

    f = module.function("spawn", ["ptr"], prefix="internal", suffix="noinline")
    state = f.args[0]
    STATE.put(f, state, "spawned", 1)
    with f.loop(1, STATE.get(f, state, "threads")) as number:
        handle = _handle(f, state, number)
        HANDLE.put(f, handle, "state", state)
        HANDLE.put(f, handle, "number", number)
        status = f.call("i32", "pthread_create", HANDLE.at(f, handle, "thread"), NULL, Value("ptr", "@thread"), handle)
        with f.when(_is_not(f, status, 0)):  # fewer threads give the same result
            f.terminate("ret void")
        STATE.bump(f, state, "spawned", 1)
    f.emit("ret void")


def _poll(module: Module, cpu: Cpu) -> None:
    """Refuel, and say whether to stop. The caller's thread also lets Python handle a pending signal, such as Ctrl-C."""
    f = module.function("corelane_poll", ["ptr"], "i1", suffix="noinline")
    worker = f.args[0]
    state = WORKER.get(f, worker, "state", "ptr")
    WORKER.put(f, worker, "fuel", _FUEL)
    with f.when(f.binary("and", _is(f, WORKER.get(f, worker, "main"), 1), _is(f, _peek(f, state, "outcome"), 0))):
        now = f.call("i64", "now", state)
        long = f.compare("sgt", f.binary("sub", now, STATE.get(f, state, "started")), _SPAWN_AFTER)
        with f.when(f.binary("and", long, _is(f, STATE.get(f, state, "spawned"), 0))):
            f.call("void", "spawn", state)
        with f.when(f.compare("sgt", f.binary("sub", now, STATE.get(f, state, "polled")), _SIGNALS_EVERY)):
            f.call("void", "PyEval_RestoreThread", STATE.get(f, state, "python", "ptr"))
            raised = _is_not(f, f.call("i32", "PyErr_CheckSignals"), 0)
            STATE.put(f, state, "python", f.call("ptr", "PyEval_SaveThread"))
            STATE.put(f, state, "polled", f.call("i64", "now", state))
            with f.when(raised):
                _claim(f, STATE.at(f, state, "outcome"), Outcome.INTERRUPTED)
    f.emit(f"ret {_is_not(f, _peek(f, state, 'outcome'), 0)}")


def _work(module: Module, cpu: Cpu) -> None:
    f = module.function("work", ["ptr"], prefix="internal", suffix="noinline")
    worker = f.args[0]
    state = WORKER.get(f, worker, "state", "ptr")
    isolated, chosen, idle = _is(f, STATE.get(f, state, "isolated"), 1), f.variable("ptr"), f.variable("i64", i64(0))
    f.place("again")
    with f.when(f.call("i1", "corelane_poll", worker)):
        f.terminate("ret void")
    with _locked(f, state):
        fresh, head = STATE.get(f, state, "unstarted"), STATE.get(f, state, "head", "ptr")
        for starts in f.branches(f.compare("slt", fresh, STATE.get(f, state, "cores"))):
            f.store(frame_of(f, state, fresh) if starts else head, chosen)
            if starts:
                STATE.bump(f, state, "unstarted", 1)
            else:
                with f.when(_is_not(f, head, NULL)):
                    STATE.put(f, state, "head", FRAME.get(f, head, "next", "ptr"))
        frame = f.load("ptr", chosen)
        with f.when(_is_not(f, frame, NULL)):
            FRAME.put(f, frame, "status", _AWAKE)
            STATE.bump(f, state, "running", 1)
        over = _is(f, STATE.get(f, state, "running"), 0)
    with f.when(_is(f, frame, NULL)):
        with f.when(f.binary("or", over, f.binary("and", isolated, _is(f, WORKER.get(f, worker, "main"), 0)))):
            f.terminate("ret void")
        f.call("void", "relax", f.load("i64", idle))
        f.store(f.add(f.load("i64", idle), 1), idle)
        f.jump("again")
    f.store(i64(0), idle)
    start, index = STATE.get(f, state, "data", "ptr"), FRAME.get(f, frame, "index")
    own = f.offset(start, f.mul(index, STATE.get(f, state, "data_bytes")))
    data = f.select(isolated, WORKER.get(f, worker, "data", "ptr"), own)
    done = f.op("i1", f"call i1 {STATE.get(f, state, 'step', 'ptr').ref}({state}, {worker}, {frame}, {data})")
    with _locked(f, state):
        STATE.bump(f, state, "running", -1)
        for finished in f.branches(done):
            if finished:
                STATE.bump(f, state, "finished", 1)
            else:
                for poked in f.branches(_is(f, FRAME.get(f, frame, "status"), _POKED)):
                    if poked:
                        _enqueue(f, state, frame)
                    else:
                        FRAME.put(f, frame, "status", _ASLEEP)
    f.emit("br label %again")


def _run(module: Module, cpu: Cpu) -> None:
    """Run a kernel's launches in a workspace. `plans` holds their number, the clock's id, and then each plan.

    `team` is null, or OpenMP's `GOMP_parallel`, to borrow its threads.
    It is called with the GIL, which it gives up meanwhile. The result is nonzero if Python has something to report.
    """
    f = module.function(ENTRY, ["ptr", "ptr", "ptr", "ptr"], "i64")
    plans, arguments, state, team = f.args
    f.call("ptr", "memset", state, i32(0), i64(STATE.size))
    STATE.put(f, state, "arguments", arguments)
    STATE.put(f, state, "clock", f.load("i64", f.offset(plans, 8)))
    STATE.put(f, state, "handles", f.variable(f"[{len(HANDLE.fields) * MOST_THREADS} x i64]"))
    STATE.put(f, state, "python", f.call("ptr", "PyEval_SaveThread"))
    STATE.put(f, state, "polled", f.call("i64", "now", state))
    with f.loop(0, f.load("i64", plans)) as launch:
        _prepare(f, state, f.offset(plans, f.add(f.mul(launch, PLAN.size), 16)))
        STATE.put(f, state, "launch", launch)
        for borrows in f.branches(_is_not(f, team, NULL)):
            if borrows:
                STATE.put(f, state, "spawned", 1)
                HANDLE.put(f, _handle(f, state, i64(0)), "thread", f.call("ptr", "pthread_self"))
                threads = f.convert("trunc", STATE.get(f, state, "threads"), "i32")
                f.emit(f"call void {team.ref}(ptr @member, {state}, {threads}, i32 0)")
            else:
                with f.when(_is(f, STATE.get(f, state, "eager"), 1)):
                    f.call("void", "spawn", state)
                f.call("void", "work", _worker(f, state, i64(0), main=True))
        with f.loop(1, STATE.get(f, state, "spawned")) as number:
            f.call("i32", "pthread_join", HANDLE.get(f, _handle(f, state, number), "thread", "ptr"), NULL)
        _free_messages(f, state)
        with f.when(_is_not(f, STATE.get(f, state, "finished"), STATE.get(f, state, "cores"))):
            _claim(f, STATE.at(f, state, "outcome"), Outcome.DEADLOCK)
        f.jump_unless(_is(f, STATE.get(f, state, "outcome"), 0), "over")
    f.place("over")
    f.call("void", "PyEval_RestoreThread", STATE.get(f, state, "python", "ptr"))
    news = [STATE.get(f, state, field) for field in ("outcome", "log_used", "log_lost")]
    f.emit(f"ret {f.add(news[0], f.add(news[1], news[2]))}")


def _prepare(f: Function, state: Value, plan: Value) -> None:
    for field in PLAN.fields:
        value = PLAN.get(f, plan, field)
        STATE.put(f, state, field, f.offset(state, value) if field in ("frames", "data", "scratch", "cache") else value)
    for field in ("spawned", "members", "unstarted", "head", "running", "finished"):
        STATE.put(f, state, field, 0)
    STATE.put(f, state, "started", f.call("i64", "now", state))
    f.call("ptr", "memset", STATE.get(f, state, "frames", "ptr"), i32(0), STATE.get(f, state, "zeroed"))
    with f.loop(0, STATE.get(f, state, "cores")) as core:
        FRAME.put(f, frame_of(f, state, core), "index", core)


def _free_messages(f: Function, state: Value) -> None:
    with f.loop(0, STATE.get(f, state, "cores")) as core:
        frame = frame_of(f, state, core)
        f.place("leftover")
        message = FRAME.get(f, frame, "messages", "ptr")
        with f.when(_is_not(f, message, NULL)):
            FRAME.put(f, frame, "messages", MESSAGE.get(f, message, "next", "ptr"))
            f.call("void", "free", message)
            f.jump("leftover")
