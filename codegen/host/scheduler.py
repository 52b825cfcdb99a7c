"""The native runtime that every kernel shares: sharing out a launch, the queue of ready cores, pipes and the print log.

A core's programs run on one thread at a time, so rings need no atomics. A core runs until none of its programs can,
and is queued again when another core signals it. No cores running and none queued is the end, or a deadlock.
"""

from __future__ import annotations

from corelane.codegen.host import atomics
from corelane.codegen.host.atomics import NULL, equal, fetch_add, locked, peek, swap_if, unequal, unlock
from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.pool import define_pool
from corelane.codegen.host.records import ENTRY, FRAME, LOG, LOG_BYTES, MESSAGE, PLAN, STATE, WORKER, Outcome
from corelane.codegen.llvm.builder import Function, Module, Value, i32, i64

_AWAKE, _POKED, _ASLEEP = range(3)  # a core's status
_FUEL = 1 << 16  # roughly vector instructions between polls
_SHARE = 6_000  # nanoseconds of work that repay one more thread
_HANDOVER = 700  # nanoseconds, to take a core whose frame another CPU had last
_LONG, _SIGNALS_EVERY = 60_000, 50_000_000  # nanoseconds


def scheduler_module(cpu: Cpu) -> Module:
    module = Module(cpu.triple)
    waiting = atomics.define_relax, atomics.define_lock, atomics.define_now, define_pool
    for part in (*waiting, _wake, _fault, _log, _move, _post, _poll, _work_alone, _work_together, _work, _run):
        part(module, cpu)
    return module


def _stop(f: Function, state: Value, outcome: Outcome) -> Value:
    """It says whether this is the launch's first reason to stop."""
    return swap_if(f, STATE.at(f, state, "outcome"), 0, int(outcome))


def _is_stopping(f: Function, state: Value) -> Value:
    return unequal(f, peek(f, STATE.at(f, state, "outcome")), 0)


def frame_of(f: Function, state: Value, core: Value) -> Value:
    return f.offset(STATE.get(f, state, "frames", "ptr"), f.mul(core, STATE.get(f, state, "frame_bytes")))


def _enqueue(f: Function, state: Value, frame: Value) -> None:
    FRAME.put(f, frame, "status", _AWAKE)
    FRAME.put(f, frame, "next", NULL)
    empty = equal(f, STATE.get(f, state, "head", "ptr"), NULL)
    f.store(frame, f.select(empty, STATE.at(f, state, "head"), FRAME.at(f, STATE.get(f, state, "tail", "ptr"), "next")))
    STATE.put(f, state, "tail", frame)


def _wake(module: Module, cpu: Cpu) -> None:
    f = module.function("corelane_wake", ["ptr", "ptr"], suffix="noinline")
    state, frame = f.args
    with locked(f, state):
        for asleep in f.branches(equal(f, FRAME.get(f, frame, "status"), _ASLEEP)):
            if asleep:
                _enqueue(f, state, frame)
            else:
                FRAME.put(f, frame, "status", _POKED)
    f.emit("ret void")


def _fault(module: Module, cpu: Cpu) -> None:
    """Stop the launch, blaming a site on a core. It says whether this fault is the first, which gets reported."""
    f = module.function("corelane_fault", ["ptr", "i64", "i64"], "i1", suffix="noinline")
    state, site, core = f.args
    first = _stop(f, state, Outcome.FAULT)
    with f.when(first):
        STATE.put(f, state, "site", site)
        STATE.put(f, state, "core", core)
    f.emit(f"ret {first}")


def _log(module: Module, cpu: Cpu) -> None:
    """Room for one print's record, or null if the log is full."""
    f = module.function("corelane_log", ["ptr", "i64"], "ptr")
    state, size = f.args
    with locked(f, state):
        used = STATE.get(f, state, "log_used")
        fits = f.compare("sle", f.add(used, size), LOG_BYTES)
        STATE.bump(f, state, "log_used", f.select(fits, size, 0))
        STATE.bump(f, state, "log_lost", f.select(fits, i64(0), 1))
    f.emit(f"ret {f.select(fits, f.offset(state, f.add(used, LOG)), NULL)}")


def _move(module: Module, cpu: Cpu) -> None:
    """Copy between two boxes of one shape, given the counts and strides that remain of each."""
    f = module.function("move", ["ptr", "ptr", "ptr", "ptr", "i64", "i64"], prefix="internal")
    to, to_axes, source, source_axes, rank, item = f.args
    with f.when(equal(f, rank, 0)):
        f.call("ptr", "memmove", to, source, item)
        f.terminate("ret void")
    count = f.load("i64", to_axes)
    to_step, source_step = (f.load("i64", f.offset(axes, 8)) for axes in (to_axes, source_axes))
    with f.when(
        f.binary("and", equal(f, rank, 1), f.binary("and", equal(f, to_step, item), equal(f, source_step, item)))
    ):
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
    with f.when(equal(f, other, NULL)):
        kept = f.call("ptr", "malloc", i64(MESSAGE.size))
        for failed in f.branches(equal(f, kept, NULL)):
            if failed:
                _stop(f, state, Outcome.NO_MEMORY)
            else:
                f.call("ptr", "memmove", kept, mine, i64(MESSAGE.size))
                MESSAGE.put(f, kept, "next", NULL)
                f.store(kept, f.load("ptr", link))
        count(mine, 1)
        unlock(f, state)
        f.terminate("ret void")
    same = equal(f, MESSAGE.get(f, other, "match"), MESSAGE.get(f, mine, "match"))
    with f.when(f.binary("xor", f.binary("and", same, unequal(f, MESSAGE.get(f, other, "sends"), sends)), -1)):
        f.store(MESSAGE.at(f, other, "next"), link)
        f.jump("search")
    f.store(MESSAGE.get(f, other, "next", "ptr"), f.load("ptr", link))
    unlock(f, state)
    send, receive = f.select(equal(f, sends, 1), mine, other), f.select(equal(f, sends, 1), other, mine)
    (to, box), (source, source_box) = ([MESSAGE.get(f, m, x, "ptr") for x in ("base", "box")] for m in (receive, send))
    for agree in f.branches(equal(f, f.load("i64", box), f.load("i64", source_box))):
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


def _poll(module: Module, cpu: Cpu) -> None:
    """Refuel, and say whether to stop.

    The caller's thread also calls for help if the launch has turned out long, and lets Python handle a pending signal.
    """
    f = module.function("corelane_poll", ["ptr"], "i1", suffix="noinline")
    worker = f.args[0]
    state = WORKER.get(f, worker, "state", "ptr")
    WORKER.put(f, worker, "fuel", _FUEL)
    with f.when(_is_stopping(f, state)):
        f.terminate("ret i1 1")
    with f.when(equal(f, WORKER.get(f, worker, "number"), 0)):
        now, threads = f.call("i64", "now"), STATE.get(f, state, "threads")
        long = f.compare("sgt", f.binary("sub", now, STATE.get(f, state, "weighed")), _LONG)
        with f.when(f.binary("and", long, f.compare("slt", STATE.get(f, state, "recruited"), threads))):
            STATE.put(f, state, "weighed", now)
            f.call("void", "recruit", state, threads)
        with f.when(f.compare("sgt", f.binary("sub", now, STATE.get(f, state, "polled")), _SIGNALS_EVERY)):
            f.call("void", "PyEval_RestoreThread", STATE.get(f, state, "python", "ptr"))
            raised = unequal(f, f.call("i32", "PyErr_CheckSignals"), 0)
            STATE.put(f, state, "python", f.call("ptr", "PyEval_SaveThread"))
            STATE.put(f, state, "polled", f.call("i64", "now"))
            with f.when(raised):
                _stop(f, state, Outcome.INTERRUPTED)
    f.emit(f"ret {_is_stopping(f, state)}")


def _step(f: Function, state: Value, worker: Value, frame: Value, owner: Value) -> Value:
    """Run a core on the data of this core or thread, and say whether it has ended."""
    data = f.offset(STATE.get(f, state, "data", "ptr"), f.mul(owner, STATE.get(f, state, "data_bytes")))
    return f.op("i1", f"call i1 {STATE.get(f, state, 'step', 'ptr').ref}({state}, {worker}, {frame}, {data})")


def _net(f: Function, spent: Value, steps: Value) -> Value:
    """Less what it costs to pass cores between threads. Counted as work, that would keep an idle grid shared out."""
    return f.intrinsic("smax", f.binary("sub", spent, f.mul(steps, _HANDOVER)), 0)


def _work_alone(module: Module, cpu: Cpu) -> None:
    """Run isolated cores, each to its end. No queue is needed, and the next core reuses its thread's data."""
    f = module.function("work_alone", ["ptr", "ptr"], prefix="internal")
    state, worker = f.args
    number, cores = WORKER.get(f, worker, "number"), STATE.get(f, state, "cores")
    finished, started = f.variable("i64", i64(0)), f.call("i64", "now")
    with f.loop(0, 1 << 62) as taken:
        index = fetch_add(f, STATE.at(f, state, "unstarted"), 1)
        f.jump_unless(f.compare("slt", index, cores), "none_left")
        # A core may end without ever asking for fuel, so the clock is read here too, ever more rarely.
        with f.when(f.compare("ugt", f.binary("xor", taken, f.add(taken, -1)), taken)):
            f.call("i1", "corelane_poll", worker)
        f.jump_unless(f.binary("xor", _is_stopping(f, state), -1), "none_left")
        frame = frame_of(f, state, index)
        f.call("ptr", "memset", frame, i32(0), STATE.get(f, state, "frame_bytes"))
        FRAME.put(f, frame, "index", index)
        done = _step(f, state, worker, frame, number)
        f.store(f.add(f.load("i64", finished), f.convert("zext", done, "i64")), finished)
        WORKER.put(f, worker, "taken", f.add(taken, 1))
    f.place("none_left")
    with f.when(unequal(f, WORKER.get(f, worker, "taken"), 0)):
        spent = f.binary("sub", f.call("i64", "now"), started)
        fetch_add(f, STATE.at(f, state, "busy"), _net(f, spent, WORKER.get(f, worker, "taken")))
        fetch_add(f, STATE.at(f, state, "finished"), f.load("i64", finished))
        fetch_add(f, STATE.at(f, state, "stepped"), WORKER.get(f, worker, "taken"))
    with f.when(equal(f, number, 0)), f.loop(0, 1 << 62) as tries:  # the caller stays, for Ctrl-C
        f.jump_unless(f.compare("slt", peek(f, STATE.at(f, state, "stepped")), cores), "over")
        f.jump_unless(f.binary("xor", f.call("i1", "corelane_poll", worker), -1), "over")
        f.call("void", "relax", tries)
    f.place("over")
    f.emit("ret void")


def _work_together(module: Module, cpu: Cpu) -> None:
    """Run cores that signal each other, from the queue."""
    f = module.function("work_together", ["ptr", "ptr"], prefix="internal")
    state, worker = f.args
    chosen, idle = f.variable("ptr"), f.variable("i64", i64(0))
    f.place("again")
    with f.when(f.call("i1", "corelane_poll", worker)):
        f.terminate("ret void")
    with locked(f, state):
        fresh, head = STATE.get(f, state, "unstarted"), STATE.get(f, state, "head", "ptr")
        for starts in f.branches(f.compare("slt", fresh, STATE.get(f, state, "cores"))):
            f.store(frame_of(f, state, fresh) if starts else head, chosen)
            if starts:
                STATE.bump(f, state, "unstarted", 1)
            else:
                with f.when(unequal(f, head, NULL)):
                    STATE.put(f, state, "head", FRAME.get(f, head, "next", "ptr"))
        frame = f.load("ptr", chosen)
        with f.when(unequal(f, frame, NULL)):
            FRAME.put(f, frame, "status", _AWAKE)
            STATE.bump(f, state, "running", 1)
        over = equal(f, STATE.get(f, state, "running"), 0)
    with f.when(equal(f, frame, NULL)):
        with f.when(over):
            f.terminate("ret void")
        f.place("idle")  # without the lock, which those at work need
        f.call("void", "relax", f.load("i64", idle))
        f.store(f.add(f.load("i64", idle), 1), idle)
        with f.when(f.call("i1", "corelane_poll", worker)):
            f.terminate("ret void")
        f.jump_unless(equal(f, peek(f, STATE.at(f, state, "head")), 0), "again")
        f.jump_unless(equal(f, peek(f, STATE.at(f, state, "running")), 0), "idle")
        f.jump("again")
    f.store(i64(0), idle)
    started = f.call("i64", "now")
    done = _step(f, state, worker, frame, FRAME.get(f, frame, "index"))
    spent = _net(f, f.binary("sub", f.call("i64", "now"), started), i64(1))
    with locked(f, state):
        STATE.bump(f, state, "running", -1)
        STATE.bump(f, state, "busy", spent)
        for finished in f.branches(done):
            if finished:
                STATE.bump(f, state, "finished", 1)
            else:
                for poked in f.branches(equal(f, FRAME.get(f, frame, "status"), _POKED)):
                    if poked:
                        _enqueue(f, state, frame)
                    else:
                        FRAME.put(f, frame, "status", _ASLEEP)
    f.emit("br label %again")


def _work(module: Module, cpu: Cpu) -> None:
    """One thread's part in a launch. The caller's thread has the number 0."""
    f = module.function("work", ["ptr", "i64"], prefix="internal")
    (state, number), worker = f.args, f.variable(f"[{len(WORKER.fields)} x i64]")
    scratch = f.offset(STATE.get(f, state, "scratch", "ptr"), f.mul(number, STATE.get(f, state, "scratch_bytes")))
    for field, value in (("state", state), ("fuel", _FUEL), ("number", number), ("scratch", scratch), ("taken", 0)):
        WORKER.put(f, worker, field, value)
    for isolated in f.branches(equal(f, STATE.get(f, state, "isolated"), 1)):
        f.call("void", "work_alone" if isolated else "work_together", state, worker)
    f.emit("ret void")

    f = module.function("help", ["ptr"], prefix="internal")
    f.call("void", "work", f.args[0], f.add(fetch_add(f, STATE.at(f, f.args[0], "helpers"), 1), 1))
    f.emit("ret void")

    # A thread of an OpenMP team, which the one that started the launch belongs to.
    f = module.function("member", ["ptr"], prefix="internal")
    state = f.args[0]
    for is_caller in f.branches(equal(f, f.call("ptr", "pthread_self"), STATE.get(f, state, "caller", "ptr"))):
        f.call("void", *(("work", state, i64(0)) if is_caller else ("help", state)))
    f.emit("ret void")


def _run(module: Module, cpu: Cpu) -> None:
    """Run a kernel's launches in a workspace. `plans` holds their number, and then each plan.

    `team` is null, or OpenMP's `GOMP_parallel`, to borrow its threads.
    It is called with the GIL, which it gives up meanwhile. The result is nonzero if Python has something to report.
    """
    f = module.function(ENTRY, ["ptr", "ptr", "ptr", "ptr"], "i64")
    plans, arguments, state, team = f.args
    for field in ("outcome", "log_used", "log_lost", "lock", "guests"):
        STATE.put(f, state, field, 0)
    STATE.put(f, state, "arguments", arguments)
    STATE.put(f, state, "python", f.call("ptr", "PyEval_SaveThread"))
    STATE.put(f, state, "polled", f.call("i64", "now"))
    with f.loop(0, f.load("i64", plans)) as launch:
        plan = f.offset(plans, f.add(f.mul(launch, PLAN.size), 8))
        _prepare(f, state, plan)
        STATE.put(f, state, "launch", launch)
        _share_out(f, state, team)
        # The next launch is taken to be as long as the longest of the last few.
        expected = STATE.get(f, state, "expected")
        faded = f.binary("sub", expected, f.binary("ashr", expected, 2))
        PLAN.put(f, plan, "expected", f.intrinsic("smax", STATE.get(f, state, "busy"), faded))
        with f.when(equal(f, STATE.get(f, state, "isolated"), 0)):
            _free_messages(f, state)
        with f.when(unequal(f, STATE.get(f, state, "finished"), STATE.get(f, state, "cores"))):
            _stop(f, state, Outcome.DEADLOCK)
        f.jump_unless(equal(f, STATE.get(f, state, "outcome"), 0), "over")
    f.place("over")
    f.call("void", "PyEval_RestoreThread", STATE.get(f, state, "python", "ptr"))
    news = [STATE.get(f, state, field) for field in ("outcome", "log_used", "log_lost")]
    f.emit(f"ret {f.add(news[0], f.add(news[1], news[2]))}")


def _share_out(f: Function, state: Value, team: Value) -> None:
    """Run one launch, on as many threads as its expected work is worth."""
    threads = STATE.get(f, state, "threads")
    worth = f.intrinsic("smin", f.binary("sdiv", STATE.get(f, state, "expected"), _SHARE), threads)
    is_shared = f.compare("sgt", worth, 1)
    for borrows in f.branches(f.binary("and", is_shared, unequal(f, team, NULL))):
        if borrows:  # all of them, since a team that shrinks ends its other threads
            STATE.put(f, state, "recruited", threads)
            STATE.put(f, state, "caller", f.call("ptr", "pthread_self"))
            f.emit(f"call void {team.ref}(ptr @member, {state}, {f.convert('trunc', threads, 'i32')}, i32 0)")
        else:
            with f.when(is_shared):
                f.call("void", "recruit", state, worth)
            f.call("void", "work", state, i64(0))
            f.call("void", "dismiss", state)


def _prepare(f: Function, state: Value, plan: Value) -> None:
    for field in PLAN.fields:
        value = PLAN.get(f, plan, field)
        STATE.put(f, state, field, f.offset(state, value) if field in ("frames", "data", "scratch", "cache") else value)
    for field in ("helpers", "unstarted", "head", "running", "finished", "stepped", "busy"):
        STATE.put(f, state, field, 0)
    STATE.put(f, state, "recruited", 1)
    STATE.put(f, state, "weighed", f.call("i64", "now"))
    cores = STATE.get(f, state, "cores")
    f.call("ptr", "memset", frame_of(f, state, cores), i32(0), STATE.get(f, state, "marks_bytes"))
    # An isolated core's frame is left to the thread that will use it.
    with f.when(equal(f, STATE.get(f, state, "isolated"), 0)), f.loop(0, cores) as core:
        frame = frame_of(f, state, core)
        f.call("ptr", "memset", frame, i32(0), STATE.get(f, state, "frame_bytes"))
        FRAME.put(f, frame, "index", core)


def _free_messages(f: Function, state: Value) -> None:
    with f.loop(0, STATE.get(f, state, "cores")) as core:
        frame = frame_of(f, state, core)
        f.place("leftover")
        message = FRAME.get(f, frame, "messages", "ptr")
        with f.when(unequal(f, message, NULL)):
            FRAME.put(f, frame, "messages", MESSAGE.get(f, message, "next", "ptr"))
            f.call("void", "free", message)
            f.jump("leftover")
