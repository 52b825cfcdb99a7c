"""Barrier placement: the statements before which a program's threads must meet, by data-flow analysis."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from corelane.codegen.cuda.conversions import Discard
from corelane.codegen.cuda.plan import LaunchPlan, Role
from corelane.dataflow import ir
from corelane.dataflow.ir import walk

Pending: TypeAlias = frozenset[tuple[object, bool]]  # what was touched since the last barrier, and if it was written
_NOTHING: Pending = frozenset()


def barriers(plan: LaunchPlan, role: Role, body: ir.Body) -> set[ir.Stmt]:
    finder = _Finder(plan, role)
    finder.body(body, _NOTHING, [])
    return finder.found


class _Finder:
    def __init__(self, plan: LaunchPlan, role: Role) -> None:
        self.plan, self.role = plan, role
        self.found: set[ir.Stmt] = set()
        self.rebound = {s.slot.ring for s in walk.statements(role.program.body) if isinstance(s, ir.Rebind)}
        self._touched: dict[ir.Stmt, Pending] = {}

    def _places(self, memories: Iterable[ir.Memory]) -> Iterable[object]:
        for memory in memories:
            if isinstance(memory, ir.Slot) and memory.ring in self.rebound:
                yield memory.ring
            elif isinstance(memory, ir.Tensor) and memory.name in self.plan.context.aliased:
                yield "aliased"
            elif memory not in self.role.fragments.registers and memory not in self.plan.constant:
                yield memory
                yield from self.plan.overlaid.get(memory, ()) if isinstance(memory, ir.Buffer) else ()

    def _touches(self, statement: ir.Stmt) -> Pending:
        if statement not in self._touched:
            parts = list(walk.statements([statement])) if isinstance(statement, ir.Map) else [statement]
            read = [memory for s in parts for memory in walk.reads(s)]
            parts = [s for s in parts if s not in self.plan.deferred and not isinstance(s, Discard)]
            written = [memory for s in parts for memory in walk.writes(s)]
            touched = [(p, False) for p in self._places(read)] + [(p, True) for p in self._places(written)]
            self._touched[statement] = frozenset(touched)
        return self._touched[statement]

    def _step(self, statement: ir.Stmt, pending: Pending) -> Pending:
        touches = self._touches(statement)
        if any((place, True) in pending or (writes and (place, False) in pending) for place, writes in touches):
            self.found.add(statement)
        return touches if statement in self.found else pending | touches

    def body(self, body: ir.Body, pending: Pending, jumps: list[Pending]) -> Pending:
        """`jumps` gathers what is pending at each Break and Continue."""
        for statement in body:
            if not isinstance(statement, ir.While):
                pending = self._step(statement, pending)
            match statement:
                case ir.If():
                    pending = self.body(statement.then, pending, jumps) | self.body(statement.otherwise, pending, jumps)
                case ir.For() | ir.While():
                    pending = self._loop(statement, pending)
                case ir.Break() | ir.Continue():
                    jumps.append(pending)
                case ir.Reserve(slot=slot) | ir.Wait(slot=slot):  # the ring's own barriers order the slot's earlier use
                    pending -= {(slot, False), (slot, True)}
        return pending

    def _loop(self, loop: ir.For | ir.While, pending: Pending) -> Pending:
        while True:
            jumps: list[Pending] = []
            head = self._step(loop, pending) if isinstance(loop, ir.While) else pending  # before every test
            after = pending.union(head, self.body(loop.body, head, jumps), *jumps)
            if after == pending:
                return pending
            pending = after
