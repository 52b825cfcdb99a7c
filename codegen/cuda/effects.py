"""Atomics and printing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.access import MemoryEmitter, moved
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.frame import LOG_BYTES
from corelane.codegen.cuda.storage import round_up
from corelane.codegen.llvm.builder import Value, i64, literal, register_type
from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import bfloat16, float16, float32

_ORDER = 'syncscope("device") monotonic'
_SUMS = {float32: "f32", float16: "noftz.f16", bfloat16: "noftz.bf16"}


def combine(
    team: MemoryEmitter, statement: ir.Atomic, at: list[Index], values: Sequence[Value], axis: int | None = None
) -> None:
    """Do it for neighbours along an axis, whose old values nobody wants. Sums in a tensor go as vectors."""
    memory, vectors = statement.memory, team.plan.architecture.vector_atomics
    native = memory.dtype in _SUMS and (vectors or memory.dtype is not bfloat16)
    if statement.op != "add" or not isinstance(memory, ir.Tensor) or not native:
        for n, value in enumerate(values):
            atomic(team, statement, moved(at, axis, n), value)
        return
    width = min(team.width(memory, at, axis, len(values)), 8 if vectors else 4 // memory.dtype.itemsize)
    width = 1 if team.straddles(memory, axis, width) else width
    for first in range(0, len(values), width):
        start, part, kind = moved(at, axis, first), values[first : first + width], _SUMS[memory.dtype]
        if memory.dtype.is_narrow and width > 1:
            part, kind = team.pack(part), kind + "x2"
        order, _, name = kind.rpartition(".")
        shape = f".v{len(part)}.{name} [$0], {ptx.operands(1, len(part))}" if len(part) > 1 else f".{name} [$0], $1"
        with team.only(team.inside(memory, start)):
            text = f"red.relaxed.gpu.global.add{f'.{order}' * bool(order)}{shape};"
            ptx.asm(team.f, text, team.address(memory, start), *part)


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
