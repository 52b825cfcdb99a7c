"""Atomics and printing."""

from __future__ import annotations

import math

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.frame import LOG_BYTES
from corelane.codegen.cuda.storage import round_up
from corelane.codegen.llvm.builder import Value, i64, literal, register_type
from corelane.dataflow import ir

_ORDER = 'syncscope("device") monotonic'


def atomic(team: MemoryEmitter, statement: ir.Atomic, at: list[Index], value: Value) -> Value:
    """Do it in this thread, and give the old value."""
    f, dtype, op = team.f, statement.memory.dtype, statement.op
    type = register_type(dtype)
    old = f.variable(type, literal(type, 0))
    with team.only(team.inside(statement.memory, at)):
        address = team.address(statement.memory, at)
        if dtype.bits >= 32 and (dtype.is_integer or op in ("add", "exchange")):
            unsigned = "u" * (dtype.kind == "uint" and op in ("min", "max"))
            name = "xchg" if op == "exchange" else "fadd" if dtype.is_float else unsigned + op
            f.store(f.op(type, f"atomicrmw {name} {address}, {value} {_ORDER}"), old)
        else:
            f.store(_by_swapping(team, statement, address, value), old)
    return f.load(type, old)


def _by_swapping(team: MemoryEmitter, statement: ir.Atomic, address: Value, value: Value) -> Value:
    f, dtype = team.f, statement.memory.dtype
    bits, again = f"i{dtype.bits}", f.fresh("again")
    guess = f.variable(bits, f.op(bits, f"load volatile {bits}, {address}"))
    f.place(again)
    expected = f.load(bits, guess)
    old = ptx.from_bits(f, expected, value.type)
    if statement.op != "exchange":
        wide = [team.cast(operand, dtype, dtype.widened) for operand in (old, value)]
        value = team.cast(team.operation(statement.op, dtype.widened, wide), dtype.widened, dtype)
    pair = f.op(f"{{{bits}, i1}}", f"cmpxchg {address}, {expected}, {ptx.to_bits(f, value)} {_ORDER} monotonic")
    f.store(f.op(bits, f"extractvalue {pair}, 0"), guess)
    f.jump_unless(f.op("i1", f"extractvalue {pair}, 1"), again)
    return old


def record_sizes(statement: ir.Print) -> list[int]:
    """The bytes that each part takes in the log."""
    return [
        0 if isinstance(p, str) else round_up(p.nbytes, 8) if isinstance(p, ir.Region) else 8 for p in statement.parts
    ]


def log(team: MemoryEmitter, statement: ir.Print) -> None:
    f, frame, sizes = team.f, team.frame, record_sizes(statement)
    values = {n: team.value(part) for n, part in enumerate(statement.parts) if isinstance(part, ir.Expr)}
    origins = {n: team.origin(part) for n, part in enumerate(statement.parts) if isinstance(part, ir.Region)}
    with f.when(team.leader):
        start = ptx.one(f, "i64", "atom.global.add.u64 $0, [$1], $2;", frame.workspace, i64(16 + sum(sizes)))
        record = f.offset(f.offset(frame.workspace, frame.layout.log), start)
        with f.when(f.compare("sle", start, LOG_BYTES - 16)):  # the host sees from the site whether the rest fitted
            f.store(i64(frame.sites[statement]), record)
            f.store(f.convert("zext", frame.core, "i64"), f.offset(record, 8))
        with f.when(f.compare("sle", start, LOG_BYTES - 16 - sum(sizes))):
            for n, part in enumerate(statement.parts):
                place = f.offset(record, 16 + sum(sizes[:n]))
                if n in values:
                    f.store(ptx.to_bits(f, values[n]), place)
                elif isinstance(part, ir.Region):
                    with f.loop(0, math.prod(part.shape), 1, "i32") as number:
                        at = team.within(part, origins[n], team.unravel(number, part.shape))
                        bits = ptx.to_bits(f, team.read(part.memory, at)[0])
                        f.store(bits, f.offset(place, number, bits.type))
