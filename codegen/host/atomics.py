"""What threads use to meet: atomic words, a spin lock, and the clock."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.records import STATE
from corelane.codegen.llvm.builder import Function, Module, Value, i32, i64

NULL = Value("ptr", "null")
_PAUSES, _YIELDS = 200, 5000  # tries, after which waiting grows less eager


def peek(f: Function, place: Value) -> Value:
    """A word that other threads may be changing."""
    return f.op("i64", f"load atomic i64, {place} seq_cst, align 8")


def poke(f: Function, place: Value, value: Value | int) -> None:
    f.emit(f"store atomic {i64(value)}, {place} seq_cst, align 8")


def fetch_add(f: Function, place: Value, amount: Value | int) -> Value:
    return f.op("i64", f"atomicrmw add {place}, {i64(amount)} seq_cst")


def swap_if(f: Function, place: Value, old: Value | int, new: Value | int) -> Value:
    """Compare and swap. It says whether this thread was the one that changed the word."""
    pair = f.op("{i64, i1}", f"cmpxchg {place}, {i64(old)}, {i64(new)} seq_cst seq_cst")
    return f.op("i1", f"extractvalue {pair}, 1")


def equal(f: Function, value: Value, other: Value | int) -> Value:
    return f.compare("eq", value, other)


def unequal(f: Function, value: Value, other: Value | int) -> Value:
    return f.compare("ne", value, other)


def unlock(f: Function, state: Value) -> None:
    f.emit(f"store atomic i64 0, {STATE.at(f, state, 'lock')} release, align 8")


@contextmanager
def locked(f: Function, state: Value) -> Iterator[None]:
    f.call("void", "lock", state)
    yield
    unlock(f, state)


def define_relax(module: Module, cpu: Cpu) -> None:
    """Wait a moment, less eagerly after many tries."""
    f = module.function("relax", ["i64"], prefix="internal")
    for brief in f.branches(f.compare("slt", f.args[0], _PAUSES)):
        if brief and cpu.is_x86:
            f.call("void", "llvm.x86.sse2.pause")
        elif brief and cpu.is_arm:
            f.call("void", "llvm.aarch64.isb", i32(15))  # `yield` takes no time on most cores
        elif not brief:
            for short in f.branches(f.compare("slt", f.args[0], _YIELDS)):
                if short:
                    f.call("i32", "sched_yield")
                else:
                    f.call("i32", "usleep", i32(50))
    f.emit("ret void")


def define_lock(module: Module, cpu: Cpu) -> None:
    f = module.function("lock", ["ptr"], prefix="internal", suffix="noinline")
    word = STATE.at(f, f.args[0], "lock")
    with f.loop(0, 1 << 62) as tries:
        with f.when(equal(f, peek(f, word), 0)), f.when(swap_if(f, word, 0, 1)):
            f.terminate("ret void")
        f.call("void", "relax", tries)
    f.emit("unreachable")


def define_now(module: Module, cpu: Cpu) -> None:
    """Nanoseconds."""
    f = module.function("now", [], "i64", "internal")
    moment = f.variable("[2 x i64]")
    f.call("i32", "clock_gettime", i32(time.CLOCK_MONOTONIC), moment)
    f.emit(f"ret {f.add(f.mul(f.load('i64', moment), 10**9), f.load('i64', f.offset(moment, 8)))}")
