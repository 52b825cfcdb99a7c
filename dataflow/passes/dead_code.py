"""Removing work whose result nothing reads."""

from __future__ import annotations

from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext


def _needed(body: ir.Body) -> set[object]:
    """The variables, buffers and slot handles that something with an effect depends on."""
    needed: set[object] = set()
    feeds: dict[object, set[object]] = {}
    for statement in walk.statements(body):
        used: set[object] = {
            x for kind in (ir.Var, ir.Buffer, ir.Slot) for x in walk.find(statement, kind, nested=False)
        }
        product = _product(statement)
        (needed if product is None else feeds.setdefault(product, set())).update(used)
    pending = list(needed)
    while pending:
        fresh = feeds.pop(pending.pop(), set()) - needed
        needed |= fresh
        pending += fresh
    return needed


def _product(statement: ir.Stmt) -> object:
    """The one private thing that a statement changes, if that is all it does."""
    match statement:
        case ir.Assign():
            return statement.var
        case ir.Rebind():
            return statement.slot
        case ir.Store() | ir.Matmul() | ir.Reduce() | ir.Scan():
            (memory,) = walk.writes(statement)
            return memory if isinstance(memory, ir.Buffer) else None
    return None


def remove_dead_code(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    return walk.with_programs(kernel, lambda _, program: without_dead_code(program.body))


def without_dead_code(body: ir.Body) -> ir.Body:
    needed = _needed(body)
    read = {var for s in walk.statements(body) for var in walk.find(_operands(s), ir.Var, nested=False)}

    def prune(statements: ir.Body) -> ir.Body:
        kept: list[ir.Stmt] = []
        for original in statements:
            statement = walk.with_bodies(original, prune)
            product = _product(statement)
            hollow = isinstance(statement, ir.If | ir.For | ir.Map) and not any(walk.bodies(statement))
            if isinstance(statement, ir.Atomic) and statement.old not in read:
                statement = replace(statement, old=None)  # a plain reduction is much cheaper on a GPU
            if not hollow and (product is None or product in needed):
                kept.append(statement)
        return tuple(kept)

    return prune(body)


def _operands(statement: ir.Stmt) -> object:
    return (statement.indices, statement.value) if isinstance(statement, ir.Atomic) else statement
