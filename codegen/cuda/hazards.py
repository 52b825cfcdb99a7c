"""Barrier placement: the statements before which a program's threads must meet, by data-flow analysis."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import TypeAlias

from corelane.codegen.cuda.conversions import Discard
from corelane.codegen.cuda.plan import LaunchPlan, Role
from corelane.dataflow import ir
from corelane.dataflow.ir import walk

Pending: TypeAlias = frozenset[tuple[object, str]]  # what was touched since the last barrier, and how
_NOTHING: Pending = frozenset()
_READ, _WRITE = "read", "write"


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

    def _commutes(self, s: ir.Atomic) -> bool:
        """With others of its operation."""
        return s.old is None and s.op != "exchange" and s.memory.name not in self.plan.context.aliased

    def _touches(self, statement: ir.Stmt) -> Pending:
        if statement not in self._touched:
            parts = list(walk.statements([statement])) if isinstance(statement, ir.Map) else [statement]
            parts = [s for s in parts if not isinstance(s, Discard)]
            touched: list[tuple[object, str]] = []
            for s in parts:
                if isinstance(s, ir.Atomic) and self._commutes(s):
                    touched += [(place, s.op) for place in self._places([s.memory])]
                    touched += [(place, _READ) for place in self._places(x.memory for x in walk.find(s, ir.Load))]
                    continue
                touched += [(place, _READ) for place in self._places(walk.reads(s))]
                touched += [(place, _WRITE) for place in self._places(walk.writes(s)) if s not in self.plan.deferred]
            self._touched[statement] = frozenset(touched)
        return self._touched[statement]

    def _step(self, statement: ir.Stmt, pending: Pending) -> Pending:
        touches = self._touches(statement)
        if any(a == b and (one != other or one == _WRITE) for (a, one), (b, other) in product(touches, pending)):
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
                    pending = frozenset(touch for touch in pending if touch[0] is not slot)
        return pending

    def _loop(self, loop: ir.For | ir.While, pending: Pending) -> Pending:
        while True:
            jumps: list[Pending] = []
            head = self._step(loop, pending) if isinstance(loop, ir.While) else pending  # before every test
            after = pending.union(head, self.body(loop.body, head, jumps), *jumps)
            if after == pending:
                return pending
            pending = after
