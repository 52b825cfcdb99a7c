"""Program slicing: an operation's body without threads becomes one compute thread and two that move data.

Each side of a buffer, the producer's or the consumer's, goes to the thread that uses its blocks. Sends get a thread
of their own, so that they never wait behind a receive. Loops and index arithmetic go to every thread.

    for i in range(n):                 move:     for i in range(n): copy(x[i], a.reserve()); copy(b.wait(), y[i])
        copy(x[i], a.reserve())        compute:  for i in range(n): b.reserve().store(exp(a.wait()))
        b.reserve().store(exp(a.wait()))
        copy(b.wait(), y[i])
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names

COMPUTE, MOVE, SEND = "compute", "move", "send"
_COMPUTING, _MOVING = (ir.Map, ir.Matmul, ir.Reduce, ir.Scan), (ir.Copy, ir.Send, ir.Receive)
_Side = tuple[ir.Ring, bool]  # True for the producer's


def split(program: ir.Program, names: Names) -> list[ir.Program]:
    owners = _Owners(program.body)
    return [
        ir.Program(names.fresh(thread), "compute" if thread == COMPUTE else "datamovement", body, span=program.span)
        for thread in (COMPUTE, MOVE, SEND)
        if thread in owners.working and (body := owners.sliced(program.body, thread))
    ]


def _steps(body: ir.Body) -> list[ir.Stmt]:
    """Every statement, with a Map as one."""
    inner = {s for loop in walk.find(body, ir.Map) for s in walk.statements(loop.body)}
    return [s for s in walk.statements(body) if s not in inner]


def _own_part(s: ir.Stmt) -> ir.Stmt:
    return s if isinstance(s, ir.Map) else walk.head(s)


class _Owners:
    def __init__(self, body: ir.Body) -> None:
        self.steps = _steps(body)
        self.reserved = {s.slot for s in self.steps if isinstance(s, ir.Reserve)}
        for s in (s for s in self.steps * 2 if isinstance(s, ir.Rebind)):  # twice, for a loop's later iterations
            if any(number.slot in self.reserved for number in walk.find(s, ir.SlotNumber)):
                self.reserved.add(s.slot)
        self.sides = self._place_sides()
        self.threads: dict[ir.Var | ir.Transfer, str] = {}  # of the variables and copies that only one thread has
        known = None
        while known != (known := len(self.threads)):
            self._spread(body, None)
        self.working = set(filter(None, map(self.of, self.steps))) or {MOVE}

    def _side(self, slot: ir.Slot) -> _Side:
        return slot.ring, slot in self.reserved

    def _place_sides(self) -> dict[_Side, str]:
        users: dict[_Side, list[ir.Stmt]] = defaultdict(list)
        for s in self.steps:
            if isinstance(s, _COMPUTING + _MOVING):
                slots = [r.memory for r, _ in walk.regions(s)] if isinstance(s, _MOVING) else walk.find(s, ir.Slot)
                for slot in (slot for slot in slots if isinstance(slot, ir.Slot)):
                    users[self._side(slot)].append(s)
        sides = {}
        for (ring, produces), uses in users.items():
            moves = [s for s in uses if isinstance(s, _MOVING)]
            if moves and len(moves) < len(uses):
                raise CompileError(
                    f"blocks that are {'reserved in' if produces else 'taken from'} `{ring.name}` are both copied and "
                    "computed with, so they belong to no one thread",
                    moves[0].span,
                    "Pass a block from one kind of work to the other through a buffer: reserve it, then wait for it.",
                )
            # A block that is loaded only to be sent is loaded by the sender.
            feeds = produces and not any(isinstance(s, ir.Receive) for s in moves)
            sends = any(isinstance(s, ir.Send) for s in (*moves, *(users.get((ring, False), ()) if feeds else ())))
            sides[ring, produces] = COMPUTE if not moves else SEND if sends else MOVE
        return sides

    def of(self, s: ir.Stmt, around: str | None = None) -> str | None:
        """The thread that runs a statement, or None if every thread that needs it can."""
        part = _own_part(s)
        found = {self.sides.get(self._side(slot), MOVE) for slot in walk.find(part, ir.Slot)}
        found |= {self.threads[each] for each in walk.find(part, (ir.Var, ir.Transfer)) if each in self.threads}
        if isinstance(s, ir.Push | ir.Pop):
            found.add(self.sides.get((s.ring, isinstance(s, ir.Push)), MOVE))
        if isinstance(s, _COMPUTING) or walk.find(part, ir.Buffer):
            found.add(COMPUTE)
        if not found and not around and isinstance(s, ir.Signal | ir.SemaphoreWait | ir.Print):
            return MOVE
        found.update([around] if around else [])
        if len(found) > 1:
            raise CompileError(
                "this needs values from more than one thread, which share only their buffers",
                s.span,
                "Write the threads out, as inner functions marked @ttl.compute() and @ttl.datamovement().",
            )
        return found.pop() if found else None

    def _spread(self, body: ir.Body, around: str | None) -> None:
        for s in body:
            if thread := self.of(s, around):
                part = _own_part(s)
                self.threads.update(dict.fromkeys([*walk.assigned([part]), *walk.find(part, ir.Transfer)], thread))
            if thread and walk.escapes([s]):
                raise CompileError("only one thread could know when to leave this loop", s.span)
            for inner in () if isinstance(s, ir.Map) else walk.bodies(s):
                self._spread(inner, thread)

    def sliced(self, body: ir.Body, thread: str) -> ir.Body:
        result = []
        for s in body:
            if (owner := self.of(s)) == thread:
                result.append(s)
            elif owner is None:
                # Statements compare by identity, so each thread has its own.
                shared = replace(walk.with_bodies(s, lambda inner: self.sliced(inner, thread)))
                result += [shared] if not walk.bodies(s) or any(walk.bodies(shared)) else []
        return tuple(result)
