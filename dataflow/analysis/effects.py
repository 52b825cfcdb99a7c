"""Effect analysis: what statements read and change. `walk.reads` and `walk.writes` answer for one statement alone."""

from __future__ import annotations

from collections.abc import Iterable

from corelane.dataflow import ir
from corelane.dataflow.ir import walk


def read(body: Iterable[ir.Stmt]) -> set[ir.Memory]:
    return {memory for s in walk.statements(body) for memory in walk.reads(s)}


def written(body: Iterable[ir.Stmt]) -> set[ir.Memory]:
    return {memory for s in walk.statements(body) for memory in walk.writes(s)}


def touched(body: Iterable[ir.Stmt]) -> set[ir.Memory]:
    return {memory for s in walk.statements(body) for memory in (*walk.reads(s), *walk.writes(s))}


def tensors(memories: Iterable[ir.Memory]) -> set[ir.Tensor]:
    return {memory for memory in memories if isinstance(memory, ir.Tensor)}


def inputs(statement: ir.Stmt) -> set[object]:
    """The variables and memories that a statement itself reads."""
    return {*walk.variables_read(statement), *walk.reads(statement)}


def results(statement: ir.Stmt) -> set[object]:
    """The variables, buffers and handles that a statement itself changes. No other program can see those."""
    if isinstance(statement, ir.Rebind):
        return {statement.slot}
    return {*walk.defined(statement), *(memory for memory in walk.writes(statement) if isinstance(memory, ir.Buffer))}


def synchronises(statement: ir.Stmt) -> bool:
    """Whether the statement itself does more than compute or move data within its own thread, there and then."""
    if isinstance(statement, ir.Copy):
        return statement.transfer is not None or statement.cores is not None
    ring = isinstance(statement, ir.Reserve | ir.Push | ir.Wait | ir.Pop | ir.Rebind)
    channel = isinstance(statement, ir.Send | ir.Receive | ir.SharedLoad)
    return ring or channel or isinstance(statement, ir.Await | ir.SemaphoreWait | ir.Signal)
