"""The thread pool, which all of a process's launches share.

A launch offers itself to idle threads, and at its end takes back the offers that none has answered. So it never waits
for a thread to start or to wake, and callers that come together each get the threads that the others have left.
A thread without a job spins for a moment, since launches come in runs, and then sleeps.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from corelane.codegen.host.atomics import NULL, equal, fetch_add, peek, poke, swap_if, unequal
from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.records import POOL, POOL_BYTES, STATE, THREAD
from corelane.codegen.llvm.builder import Function, Module, Value, i64

_SPINS_FOR = 300_000  # nanoseconds
_TAKEN = 1  # is added to the job, which is the address of a launch's state


def define_pool(module: Module, cpu: Cpu) -> None:
    module.lines.append(f"@{POOL} = global [{POOL_BYTES} x i8] zeroinitializer, align 128")
    for part in (_await_job, _serve, _recruit, _dismiss):
        part(module)


@contextmanager
def _holding(f: Function, thread: Value) -> Iterator[None]:
    f.call("i32", "pthread_mutex_lock", THREAD.at(f, thread, "mutex"))
    yield
    f.call("i32", "pthread_mutex_unlock", THREAD.at(f, thread, "mutex"))


@contextmanager
def _each_thread(f: Function, state: Value) -> Iterator[Value]:
    """Loop over those that a launch may use. Its caller is one more."""
    with f.loop(0, f.add(STATE.get(f, state, "threads"), -1)) as number:
        yield f.offset(Value("ptr", f"@{POOL}"), f.mul(number, THREAD.size))


def _await_job(module: Module) -> None:
    """The thread says that it sleeps before it looks for a job, and a launch gives the job before it looks at that."""
    f = module.function("await_job", ["ptr"], prefix="internal")
    thread, deadline = f.args[0], f.add(f.call("i64", "now"), _SPINS_FOR)
    job = THREAD.at(f, thread, "job")
    with f.loop(0, 1 << 62) as tries:
        with f.when(unequal(f, peek(f, job), 0)):
            f.terminate("ret void")
        f.call("void", "relax", tries)
        f.jump_unless(f.compare("slt", f.call("i64", "now"), deadline), "sleep")
    f.place("sleep")
    with _holding(f, thread):
        poke(f, THREAD.at(f, thread, "asleep"), 1)
        with f.when(equal(f, peek(f, job), 0)):
            f.call("i32", "pthread_cond_wait", THREAD.at(f, thread, "condition"), THREAD.at(f, thread, "mutex"))
        poke(f, THREAD.at(f, thread, "asleep"), 0)
    f.emit("ret void")


def _serve(module: Module) -> None:
    """A thread's whole life. It rounds and flushes as the launch's caller does, or the bits would depend on it."""
    f = module.function("serve", ["ptr"], "ptr", "internal")
    thread = f.args[0]
    job = THREAD.at(f, thread, "job")
    f.place("again")
    f.call("void", "await_job", thread)
    offer = peek(f, job)
    with f.when(unequal(f, offer, 0)), f.when(swap_if(f, job, offer, f.add(offer, _TAKEN))):
        state = f.convert("inttoptr", offer, "ptr")
        f.call("i32", "fesetenv", STATE.at(f, state, "rounding"))
        f.call("void", "help", state)
        poke(f, job, 0)
        fetch_add(f, STATE.at(f, state, "guests"), -1)  # from here on, the state may be gone
    f.emit("br label %again")


def _recruit(module: Module) -> None:
    """Offer a launch to idle threads until it has so many, its caller included. Fewer give the same result."""
    f = module.function("recruit", ["ptr", "i64"], prefix="internal", suffix="noinline")
    state, wanted = f.args
    with f.when(equal(f, STATE.get(f, state, "recruited"), 1)):
        f.call("i32", "fegetenv", STATE.at(f, state, "rounding"))
    with _each_thread(f, state) as thread:
        with f.when(f.compare("sge", STATE.get(f, state, "recruited"), wanted)):
            f.terminate("ret void")
        job = THREAD.at(f, thread, "job")
        with f.when(equal(f, peek(f, job), 0)), f.when(swap_if(f, job, 0, f.convert("ptrtoint", state, "i64"))):
            STATE.bump(f, state, "recruited", 1)
            fetch_add(f, STATE.at(f, state, "guests"), 1)
            _rouse(f, thread)
    f.emit("ret void")


def _rouse(f: Function, thread: Value) -> None:
    """Start or wake a thread. Only the launch that has made it an offer does so."""
    with f.when(equal(f, THREAD.get(f, thread, "started"), 0)):
        f.call("i32", "pthread_mutex_init", THREAD.at(f, thread, "mutex"), NULL)
        f.call("i32", "pthread_cond_init", THREAD.at(f, thread, "condition"), NULL)
        THREAD.put(f, thread, "started", 1)
        status = f.call("i32", "pthread_create", THREAD.at(f, thread, "handle"), NULL, Value("ptr", "@serve"), thread)
        with f.when(unequal(f, status, 0)):
            THREAD.put(f, thread, "started", 0)
    with f.when(unequal(f, peek(f, THREAD.at(f, thread, "asleep")), 0)):
        with _holding(f, thread):
            pass  # it is waiting by now
        f.call("i32", "pthread_cond_signal", THREAD.at(f, thread, "condition"))


def _dismiss(module: Module) -> None:
    """Take back the open offers, and wait until the threads that came have left."""
    f = module.function("dismiss", ["ptr"], prefix="internal", suffix="noinline")
    state = f.args[0]
    guests, offer = STATE.at(f, state, "guests"), f.convert("ptrtoint", state, "i64")
    with f.when(unequal(f, peek(f, guests), 0)), _each_thread(f, state) as thread:
        job = THREAD.at(f, thread, "job")
        with f.when(equal(f, peek(f, job), offer)), f.when(swap_if(f, job, offer, i64(0))):
            fetch_add(f, guests, -1)
    with f.loop(0, 1 << 62) as tries:
        with f.when(equal(f, peek(f, guests), 0)):
            f.terminate("ret void")
        f.call("void", "relax", tries)
    f.emit("unreachable")
