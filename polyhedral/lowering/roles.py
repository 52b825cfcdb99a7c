"""Decoupled access and execute: a core's serial program as reader, compute and writer programs.

Each takes its own steps in the serial order, so whatever one of them waits for comes earlier in that order, on this
core or on another of its group. That is why derived programs cannot deadlock, at any depth of their rings.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Literal, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.slices import backward_slice
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names
from corelane.dataflow.passes.dead_code import without_dead_code
from corelane.polyhedral.lowering.rounds import Rounds, loaded_ring
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.staging.address_slice import AddressSlice, place_inputs, serial

Steps: TypeAlias = Callable[[ir.Body], Iterator[ir.Stmt]]
_ON_RINGS = (ir.Copy, ir.Reserve, ir.Pop)


class _Split:
    def __init__(self, plan: MappingPlan, names: Names) -> None:
        self.plan, self.names = plan, names
        rounds = Rounds(plan, names)
        self.body, self.prefetches = rounds.body, rounds.prefetches
        direct = plan.space.prepared.slots.direct
        self.direct = {ring for ring, prefetch in self.prefetches.items() if prefetch.ring in direct}
        named = {ring: replace(ring, name=self._ring_name(ring)) for ring in dict.fromkeys(plan.rings.values())}
        self.rings = {ring: named[final] for ring, final in plan.rings.items()}
        self.rings |= {ring: self.rings[prefetch.ring] for ring, prefetch in self.prefetches.items()}

    def _ring_name(self, ring: ir.Ring) -> str:
        return self.names.fresh(f"{ring.name.removesuffix('_shared').removesuffix('_tile')}_ring")

    def reader(self, body: ir.Body) -> Iterator[ir.Stmt]:
        for is_load, run in groupby(body, lambda s: loaded_ring(s) is not None):
            if not is_load:
                yield from (_within(s, self.reader) for s in run if not isinstance(s, _ON_RINGS))
                continue
            loads = [self._load(s) for s in run if isinstance(s, ir.Copy)]
            # Multicasts that are needed together start together, so that their handshakes overlap.
            together = sum(isinstance(load, ir.SharedLoad) for load in loads) > 1
            for batch in [loads] if together else [[load] for load in loads]:
                slots = [(slot, load.span) for load in batch if isinstance(slot := load.dst.memory, ir.Slot)]
                yield from (ir.Reserve(slot, span=span) for slot, span in slots)
                yield from batch
                yield from (ir.Push(slot.ring, span=span) for slot, span in reversed(slots))

    def _load(self, copy: ir.Copy) -> ir.Copy | ir.SharedLoad:
        assert isinstance(copy.dst.memory, ir.Slot)
        schedule = self.plan.schedule
        shape = self.plan.reuses[self.prefetches[copy.dst.memory.ring]].group(schedule)
        if shape == (1, 1):
            return copy
        # The groups' places in the grid of groups. Senders lie on a diagonal, so that their reads take different links.
        down, across = (
            ex.ZERO if size == schedule.grid[axis] else ex.floordiv(ir.CoreIndex(axis), size)
            for axis, size in enumerate(shape)
        )
        group = ir.Cores(ex.mul(down, shape[0]), ex.mul(across, shape[1]), *map(ex.index, shape))
        sender = ir.Cores(ex.add(group.row, ex.mod(across, shape[0])), ex.add(group.column, ex.mod(down, shape[1])))
        first = sender == ir.Cores(group.row, group.column)
        return ir.SharedLoad(copy.src, copy.dst, group, copy.pad, None if first else sender, span=copy.span)

    def compute(self, body: ir.Body) -> Iterator[ir.Stmt]:
        due: dict[ir.Ring, ir.Wait] = {}  # a tile is waited for only when it is needed
        for s in body:
            needed = [slot.ring for slot in walk.find(s, ir.Slot)] + walk.find(s, ir.Ring) if due else []
            yield from [due.pop(ring) for ring in list(due) if ring in needed]
            match s:
                case ir.Copy(dst=ir.Region(ir.Slot() as slot)) if slot.ring not in self.direct:
                    if s.src.memory in self.plan.space.prepared.changing:
                        yield ir.Wait(slot, span=s.span)  # at once, to keep later writes behind the load
                    else:
                        due[slot.ring] = ir.Wait(slot, span=s.span)
                case ir.Copy(src=ir.Region(ir.Slot() as slot)) if slot.ring not in self.direct:
                    yield ir.Push(slot.ring, span=s.span)
                case _ if not (isinstance(s, ir.Copy) or (isinstance(s, ir.Pop) and s.ring in self.direct)):
                    yield _within(s, self.compute)

    def writer(self, body: ir.Body) -> Iterator[ir.Stmt]:
        for s in body:
            match s:
                case ir.Copy(dst=ir.Region(ir.Slot() as slot)) if slot.ring in self.direct:
                    yield ir.Wait(slot, span=s.span)
                case ir.Copy(src=ir.Region(ir.Slot(ring=ring))) | ir.Pop(ring=ring) if ring in self.direct:
                    yield s
                case ir.Copy(src=ir.Region(ir.Slot() as slot)):
                    yield from (ir.Wait(slot, span=s.span), s, ir.Pop(slot.ring, span=s.span))
                case _ if not isinstance(s, _ON_RINGS):
                    yield _within(s, self.writer)

    def only_checks(self) -> bool:
        """Whether the compute program would do nothing but test assertions that the reader can test as well."""
        if not any(isinstance(s, ir.Check) for s in walk.statements(self.body)):
            return False
        body = without_dead_code(tuple(self.compute(self.body)))
        if walk.find(body, (ir.Print, ir.Wait, ir.Reserve)) or effects.tensors(effects.written(body)):
            return False
        return AddressSlice(body, self.plan.space.prepared.changing).execute_only.isdisjoint(walk.find(body, ir.Check))

    def program(
        self, name: str, role: Literal["compute", "datamovement"], steps: Steps, checks: bool = False
    ) -> ir.Program | None:
        body = tuple(steps(self.body))
        fresh: dict[object, object] = dict(self.rings.items())
        if role == "compute":
            body = without_dead_code(body)
        else:
            body = serial(backward_slice(body, _checked_inputs if checks else _movement_inputs))
            fresh |= {b: replace(b, name=self.names.fresh(b.name)) for b in walk.find(body, ir.Buffer)}
        if all(walk.bodies(s) or isinstance(s, ir.Assign | ir.Break | ir.Continue) for s in walk.statements(body)):
            return None
        for slot in walk.find(body, ir.Slot):
            fresh[slot] = ir.Slot(self.names.fresh(slot.name), self.rings[slot.ring], span=slot.span)
        span = self.plan.space.block.launch.span
        return ir.Program(self.names.fresh(name), role, walk.substitute(body, fresh), span=span)


def _within(statement: ir.Stmt, steps: Steps) -> ir.Stmt:
    if isinstance(statement, ir.Map):
        return statement
    return walk.with_bodies(statement, lambda body: tuple(steps(body)))


def _movement_inputs(s: ir.Stmt) -> set[object] | None:
    if isinstance(s, ir.Copy | ir.SharedLoad):
        return place_inputs(s)
    return set() if isinstance(s, ir.Reserve | ir.Push | ir.Wait | ir.Pop) else None


def _checked_inputs(s: ir.Stmt) -> set[object] | None:
    return effects.inputs(s) if isinstance(s, ir.Check) else _movement_inputs(s)


def split(plan: MappingPlan, names: Names) -> ir.Launch:
    parts = _Split(plan, names)
    only_checks = parts.only_checks()
    made = (
        parts.program("read", "datamovement", parts.reader, checks=only_checks),
        None if only_checks else parts.program("compute", "compute", parts.compute),
        parts.program("write", "datamovement", parts.writer),
    )
    programs = tuple(filter(None, made)) or (ir.Program(names.fresh("compute"), "compute", ()),)
    return ir.Launch(plan.schedule.grid, programs, tuple(dict.fromkeys(parts.rings.values())))
