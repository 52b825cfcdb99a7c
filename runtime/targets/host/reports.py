"""Reading what a launch on the host left in its workspace: its prints, and why it stopped early."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from corelane.codegen.host.layout import sites
from corelane.codegen.host.movement import printed_values
from corelane.codegen.host.records import FAULT_VALUES, FRAME, LOG, LOG_BYTES, PROGRAM, STATE, Outcome
from corelane.dataflow import ir
from corelane.dataflow.errors import CapacityError, DeadlockError, Error, ProtocolError
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import Thread
from corelane.dataflow.stepping.wording import count, failed, on_cores, quote
from corelane.runtime.targets.printing import format_value


def _word(memory: mmap.mmap, offset: int) -> int:
    return int.from_bytes(memory[offset : offset + 8], sys.byteorder, signed=True)


def report(kernel: ir.Kernel, facts: Sequence[Mapping[str, Any]], memory: mmap.mmap, prints: bool) -> None:
    state = {field: _word(memory, STATE[field]) for field in STATE.fields if field}
    if prints:
        _show_log(kernel, memory[LOG : LOG + state["log_used"]])
    if prints and state["log_lost"]:
        print(f"[{state['log_lost']:,} more prints did not fit the launch's log of {LOG_BYTES >> 20} MiB]")
    launch = kernel.launches[state["launch"]]
    match state["outcome"]:
        case Outcome.FAULT:
            values = [state[f"value{n}"] for n in range(FAULT_VALUES)]
            raise _fault(launch, sites(launch)[state["site"]], divmod(state["core"], launch.grid[1]), values)
        case Outcome.DEADLOCK:
            raise _deadlock(launch, facts[state["launch"]], memory)
        case Outcome.NO_MEMORY:
            raise CapacityError("this machine ran out of memory for sends and receives in flight", kernel.span)


def _show_log(kernel: ir.Kernel, log: bytes) -> None:
    statements, at, pieces = [sites(launch) for launch in kernel.launches], 0, []
    while at < len(log):
        launch, site = divmod(int.from_bytes(log[at : at + 8], sys.byteorder), 1 << 32)
        statement, texts = statements[launch][site], []
        assert isinstance(statement, ir.Print)
        at += 8
        for value, room in printed_values(statement):
            shape = value.shape if isinstance(value, ir.Region) else ()
            texts.append(format_value(np.frombuffer(log, value.dtype.numpy, math.prod(shape), at).reshape(shape)))
            at += room
        pieces += [part if isinstance(part, str) else texts.pop(0) for part in statement.parts]
    sys.stdout.write("".join(pieces))


def _fault(launch: ir.Launch, statement: ir.Stmt, core: tuple[int, int], values: Sequence[int]) -> Error:
    program = next(each for each in launch.programs if statement in walk.statements(each.body))
    who = f"`{program.name}` on core {core}"
    match statement:
        case ir.Check():
            return failed(statement, Thread.of(launch, core, program), *values)
        case ir.Push():
            return ProtocolError(f"{who} pushes `{statement.ring.name}` with no slot reserved", statement.span)
        case ir.Pop():
            return ProtocolError(f"{who} pops `{statement.ring.name}` with no block waited for", statement.span)
    send = sites(launch)[values[0]]
    assert isinstance(statement, ir.Receive) and isinstance(send, ir.Send)
    return ProtocolError(
        f"{who} receives {statement.dst.dtype} of shape {statement.dst.shape}\n"
        + quote(send.span, f"but this sends {send.src.dtype} of shape {send.src.shape}"),
        statement.span,
    )


def _waiting(statement: ir.Stmt, has: int, wants: int) -> str:
    match statement:
        case ir.Reserve():
            return f"waits for a free slot of `{statement.slot.ring.name}`, whose depth is {statement.slot.ring.depth}"
        case ir.Wait():
            pushed = count(has, "block")
            return f"waits for block {wants} of `{statement.slot.ring.name}`, which has had {pushed} pushed"
        case ir.SemaphoreWait():
            goal = f"{'equal' if statement.test == 'eq' else 'reach'} {wants}"
            return f"waits for `{statement.semaphore.name}` to {goal}, and it is {has}"
    return f"waits for the other end of {count(has, 'transfer')} through a pipe"


def _deadlock(launch: ir.Launch, facts: Mapping[str, Any], memory: mmap.mmap) -> DeadlockError:
    statements = sites(launch)
    blocked: dict[tuple[ir.Program, ir.Stmt], dict[tuple[int, int], str]] = {}
    for index in range(math.prod(launch.grid)):
        frame = LOG + LOG_BYTES + index * facts["frame"]
        assert _word(memory, frame + FRAME["index"]) == index
        for program, record in zip(launch.programs, facts["programs"], strict=True):
            resume, has, wants = (_word(memory, frame + record + PROGRAM[field]) for field in PROGRAM.fields)
            if resume > 0:
                statement, core = statements[resume // 2 - 1], divmod(index, launch.grid[1])
                blocked.setdefault((program, statement), {})[core] = _waiting(statement, has, wants)
    lines = [(statement.span, f"`{program.name}` {on_cores(texts)}") for (program, statement), texts in blocked.items()]
    (span, first), *others = lines
    return DeadlockError("\n".join([f"deadlock: {first}", *(quote(*line) for line in others)]), span)
