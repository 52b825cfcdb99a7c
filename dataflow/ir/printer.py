"""The IR as text. It shows all that gives a kernel its meaning, so it also keys the compile cache."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import assert_never

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bool_, int64
from corelane.dataflow.ir.operations import OPERATIONS


def expression(node: ir.Expr, inner: bool = False) -> str:
    match node:
        case ir.Const():
            sign = "-" * (node.value != node.value and math.copysign(1, node.value) < 0)  # which repr drops from a NaN
            return repr(node.value) if node.dtype in (int64, bool_) else f"{sign}{node.value!r}:{node.dtype}"
        case ir.Var():
            return node.name
        case ir.CoreIndex():
            return ("core.row", "core.column")[node.axis]
        case ir.SlotNumber():
            return f"{node.slot.name}.number"
        case ir.Op():
            symbol = OPERATIONS[node.name].symbol
            if not symbol:
                return f"{node.name}({_listed(node.args)})"
            parts = [expression(arg, True) for arg in node.args]
            text = f" {symbol} ".join(parts) if len(parts) == 2 else symbol + parts[0]
            return f"({text})" if inner else text
        case ir.Where():
            return f"where({_listed((node.condition, node.then, node.otherwise))})"
        case ir.Cast():
            return f"{'bits_as_' if node.bitwise else ''}{node.dtype}({expression(node.value)})"
        case ir.Load():
            return f"{node.memory.name}[{_listed(node.indices)}{_pad(node.pad)}]"
        case _:
            assert_never(node)


def _listed(nodes: Iterable[ir.Expr]) -> str:
    return ", ".join(map(expression, nodes))


def _pad(pad: ir.Const | None) -> str:
    return f" else {expression(pad)}" if pad else ""


def region(node: ir.Region) -> str:
    """`x[i, j +: 8]` is row i, and 8 columns from j."""
    order = "" if list(node.axes) == sorted(node.axes) else f".permute{node.axes}"
    if node.is_whole and len(node.axes) == len(node.origin):
        return node.memory.name + order
    sizes = dict(zip(node.axes, node.shape, strict=True))
    parts = (expression(at) + (f" +: {sizes[axis]}" if axis in sizes else "") for axis, at in enumerate(node.origin))
    return f"{node.memory.name}[{', '.join(parts)}]{order}"


def _cores(word: str, node: ir.Cores | None) -> str:
    if node is None:
        return ""
    if node == ir.Cores(node.row, node.column):
        return f" {word} core({_listed((node.row, node.column))})"
    rows, columns = (
        f"{expression(a)} +: {expression(n)}" for a, n in ((node.row, node.rows), (node.column, node.columns))
    )
    return f" {word} cores({rows}, {columns})"


def _under(transfer: ir.Transfer | None) -> str:
    return f" under {transfer.name}" if transfer else ""


def headline(s: ir.Stmt) -> str:
    """One statement without its bodies."""
    match s:
        case ir.Assign():
            return f"{s.var.name} = {expression(s.value)}"
        case ir.Store():
            return f"{s.memory.name}[{_listed(s.indices)}{' if in range' * s.guarded}] = {expression(s.value)}"
        case ir.Atomic():
            old = f"{s.old.name} = " if s.old else ""
            return f"{old}atomic {s.op} {s.memory.name}[{_listed(s.indices)}], {expression(s.value)}"
        case ir.If():
            return f"if {expression(s.condition)}:"
        case ir.For():
            return f"for {s.var.name} in range({_listed((s.start, s.stop, s.step))}){', unordered' * s.unordered}:"
        case ir.While():
            return f"while {expression(s.condition)}:"
        case ir.Break() | ir.Continue():
            return type(s).__name__.lower()
        case ir.Check():
            return f"check {s.kind} {expression(s.condition)}, {s.message!r} ({_listed(s.values)})"
        case ir.Print():
            return "print " + ", ".join(
                repr(p) if isinstance(p, str) else region(p) if isinstance(p, ir.Region) else expression(p)
                for p in s.parts
            )
        case ir.Map():
            return f"map ({_listed(s.indices)}) in {s.shape}:"
        case ir.Matmul():
            return f"{region(s.dst)} {'+' * s.accumulate}= {region(s.a)} @ {region(s.b)}{' in tf32' * s.tf32}"
        case ir.Reduce():
            return f"{region(s.dst)} = reduce {s.op} {region(s.src)} along {s.axis}{' accumulating' * s.accumulate}"
        case ir.Scan():
            return f"{region(s.dst)} = scan {s.op} {region(s.src)} along {s.axis}{' reversed' * s.reverse}"
        case ir.Reserve() | ir.Wait():
            return f"{s.slot.name} = {type(s).__name__.lower()} {s.slot.ring.name}"
        case ir.Push() | ir.Pop():
            return f"{type(s).__name__.lower()} {s.ring.name}"
        case ir.Rebind():
            return f"{s.slot.name} = block {expression(s.number)} of {s.slot.ring.name}"
        case ir.Copy():
            return f"copy {region(s.src)}{_pad(s.pad)} -> {region(s.dst)}{_cores('on', s.cores)}{_under(s.transfer)}"
        case ir.Await():
            return f"await {s.transfer.name}"
        case ir.SemaphoreWait():
            return f"wait until {s.semaphore.name} {'==' if s.test == 'eq' else '>='} {expression(s.value)}"
        case ir.Signal():
            return f"signal {s.semaphore.name} {'+' * (s.op == 'add')}= {expression(s.value)}{_cores('on', s.cores)}"
        case ir.Send():
            return f"send {region(s.src)} through {s.pipe.name}{_cores('to', s.cores)}{_under(s.transfer)}"
        case ir.Receive():
            return f"receive {region(s.dst)} through {s.pipe.name}{_cores('from', s.sender)}{_under(s.transfer)}"
        case ir.SharedLoad():
            cores = _cores("among", s.group) + _cores("from", s.sender)
            return f"shared load {region(s.src)}{_pad(s.pad)} -> {region(s.dst)}{cores}"
        case ir.TargetStatement():
            return _by_field(s)
        case _:
            assert_never(s)


def _by_field(value: object) -> str:
    if isinstance(value, ir.Expr | ir.Region):
        return region(value) if isinstance(value, ir.Region) else expression(value)
    if isinstance(value, ir.Named):
        return value.name
    if isinstance(value, ir.Stmt) and not isinstance(value, ir.TargetStatement):
        return f"<{headline(value)}>"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_by_field, value))}]"
    if not is_dataclass(value):
        return repr(value)
    parts = (f"{f.name}={_by_field(getattr(value, f.name))}" for f in fields(value) if f.name != "span")
    return f"{type(value).__name__}({', '.join(parts)})"


def body(statements: ir.Body, depth: int = 0) -> Iterator[str]:
    for statement in statements:
        yield "  " * depth + headline(statement)
        for n, inner in enumerate(walk.bodies(statement)):
            if n and inner:
                yield "  " * depth + "else:"
            yield from body(inner, depth + 1)


def _local(memory: ir.Buffer | ir.Ring) -> str:
    return f"{memory.name}: {memory.dtype}{list(memory.shape)}" + (f" in {memory.space}" if memory.space else "")


def kernel(node: ir.Kernel) -> str:
    lines = [f"kernel {node.name}:"]
    for t in node.tensors:
        flags = (f" {t.placement}" if t.placement else "") + " overlapping" * t.overlapping
        lines.append(f"  tensor {t.name}: {t.dtype}[{_listed(t.shape)}] strides [{_listed(t.strides)}]{flags}")
    lines += [f"  scalar {var.name}: {var.dtype}" for var in node.scalars]
    for launch in node.launches:
        lines.append(f"  launch on {launch.grid[0]} x {launch.grid[1]}:")
        lines += [f"    ring {_local(ring)} depth {ring.depth}" for ring in launch.rings]
        lines += [f"    semaphore {s.name} = {s.initial}" for s in launch.semaphores]
        lines += [f"    pipe {pipe.name}" for pipe in launch.pipes]
        for program in launch.programs:
            lines.append(f"    {program.role} {program.name}:")
            lines += [f"      buffer {_local(buffer)}" for buffer in walk.find(program.body, ir.Buffer)]
            lines += body(program.body, 3)
    return "\n".join(lines) + "\n"
