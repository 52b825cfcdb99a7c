"""Splitting a core's serial program into its reader, compute and writer programs.

Each takes its own steps in the serial order, so whatever one of them waits for comes earlier in that order, on this
core or on another of its group. That is why derived programs cannot deadlock, at any depth of their rings.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from corelane.dataflow import expressions as ex
from corelane.dataflow import ir, walk
from corelane.dataflow.frontend.builder import Names
from corelane.dataflow.passes.dead_code import remove_dead_code
from corelane.polyhedral.foresight import place_inputs, serial, sliced
from corelane.polyhedral.reuse import Plan
from corelane.polyhedral.rounds import Rounds

Steps = Callable[[ir.Stmt], ir.Body | None]
"""What a program does for a statement that concerns a ring. None for the other statements."""


class _Split:
    def __init__(self, plan: Plan, names: Names) -> None:
        self.plan, self.names = plan, names
        rounds = Rounds(plan, names)
        self.body, self.feeds = rounds.body, rounds.feeds
        self.direct = {ring for ring, feed in self.feeds.items() if feed.ring in plan.space.prepared.slots.direct}
        self.stacked = {s.slot.ring for s in walk.statements(self.body) if isinstance(s, ir.Reserve)} & {*self.feeds}
        named = {ring: replace(ring, name=self._ring_name(ring)) for ring in dict.fromkeys(plan.rings.values())}
        self.rings = {ring: named[final] for ring, final in plan.rings.items()}
        self.rings |= {ring: self.rings[feed.ring] for ring, feed in self.feeds.items()}

    def _ring_name(self, ring: ir.Ring) -> str:
        return self.names.fresh(f"{ring.name.removesuffix('_shared').removesuffix('_tile')}_ring")

    def reader(self, s: ir.Stmt) -> ir.Body | None:
        match s:
            case ir.Copy(dst=ir.Region(ir.Slot() as slot)):
                if slot.ring in self.stacked:
                    return (self._load(s, slot.ring),)
                return ir.Reserve(slot, span=s.span), self._load(s, slot.ring), ir.Push(slot.ring, span=s.span)
            case ir.Reserve(slot=ir.Slot(ring=ring)) | ir.Push(ring=ring) if ring in self.stacked:
                return (s,)
        return () if isinstance(s, ir.Copy | ir.Reserve | ir.Push | ir.Pop) else None

    def _load(self, copy: ir.Copy, ring: ir.Ring) -> ir.Stmt:
        grid = self.plan.schedule.grid
        shape = self.plan.reuses[self.feeds[ring]].group(self.plan.schedule)
        if shape == (1, 1):
            return copy
        row, column = (
            ex.ZERO if size == grid[axis] else ex.mul(ex.floordiv(ir.CoreIndex(axis), size), size)
            for axis, size in enumerate(shape)
        )
        return ir.SharedLoad(copy.src, copy.dst, ir.Cores(row, column, *map(ex.index, shape)), copy.pad, span=copy.span)

    def _consume(self, s: ir.Stmt, mine: Callable[[ir.Ring], bool]) -> ir.Body | None:
        match s:
            case ir.Copy(dst=ir.Region(ir.Slot() as slot)) if mine(slot.ring) and slot.ring not in self.stacked:
                return (ir.Wait(slot, span=s.span),)
            case ir.Reserve() if s.slot.ring in self.stacked and mine(s.slot.ring):
                return (ir.Wait(s.slot, span=s.span),)
            case ir.Pop() if mine(s.ring):
                return (s,)
        return () if isinstance(s, ir.Copy | ir.Reserve | ir.Push | ir.Pop) else None

    def compute(self, s: ir.Stmt) -> ir.Body | None:
        match s:
            case ir.Reserve() if s.slot.ring not in self.feeds:
                return (s,)
            case ir.Copy(src=ir.Region(ir.Slot() as slot)) if slot.ring not in self.direct:
                return (ir.Push(slot.ring, span=s.span),)
        return self._consume(s, lambda ring: ring not in self.direct)

    def writer(self, s: ir.Stmt) -> ir.Body | None:
        match s:
            case ir.Copy(src=ir.Region(ir.Slot() as slot)):
                if slot.ring in self.direct:
                    return (s,)
                return ir.Wait(slot, span=s.span), s, ir.Pop(slot.ring, span=s.span)
        return self._consume(s, self.direct.__contains__)

    def program(self, name: str, role: Literal["compute", "datamovement"], steps: Steps) -> ir.Program | None:
        def expanded(body: ir.Body) -> ir.Body:
            parts = ((walk.with_bodies(s, expanded),) if (own := steps(s)) is None else own for s in body)
            return tuple(s for part in parts for s in part)

        body = expanded(self.body)
        fresh: dict[object, object] = dict(self.rings.items())
        if role == "compute":
            body = remove_dead_code(body)
        else:
            body = serial(sliced(body, _movement_inputs))
            fresh |= {b: replace(b, name=self.names.fresh(b.name)) for b in walk.find(body, ir.Buffer)}
        if not any(
            not walk.bodies(s) and not isinstance(s, ir.Assign | ir.Break | ir.Continue) for s in walk.statements(body)
        ):
            return None
        for slot in walk.find(body, ir.Slot):
            fresh[slot] = ir.Slot(self.names.fresh(slot.name), self.rings[slot.ring], span=slot.span)
        span = self.plan.space.block.launch.span
        return ir.Program(self.names.fresh(name), role, walk.substitute(body, fresh), span=span)


def _movement_inputs(s: ir.Stmt) -> set[object] | None:
    if isinstance(s, ir.Copy | ir.SharedLoad):
        return place_inputs(s)
    return set() if isinstance(s, ir.Reserve | ir.Push | ir.Wait | ir.Pop) else None


def split(plan: Plan, names: Names) -> ir.Launch:
    parts = _Split(plan, names)
    made = (
        parts.program("read", "datamovement", parts.reader),
        parts.program("compute", "compute", parts.compute),
        parts.program("write", "datamovement", parts.writer),
    )
    programs = tuple(filter(None, made)) or (ir.Program(names.fresh("compute"), "compute", ()),)
    return ir.Launch(plan.schedule.grid, programs, tuple(dict.fromkeys(parts.rings.values())))
