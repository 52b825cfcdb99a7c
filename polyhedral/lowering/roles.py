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
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.ports import as_message
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.passes.dead_code import without_dead_code
from corelane.polyhedral.lowering.loads import Loads
from corelane.polyhedral.lowering.rounds import Rounds, loaded_ring
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.staging.address_slice import AddressSlice, place_inputs, serial

Steps: TypeAlias = Callable[[ir.Body], Iterator[ir.Stmt]]
_STEPS = (ir.Reserve, ir.Push, ir.Wait, ir.Pop, ir.Send, ir.Receive, ir.Await)
_ON_RINGS = (ir.Copy, ir.Reserve, ir.Pop)


class _Split:
    def __init__(self, plan: MappingPlan, names: Names) -> None:
        self.plan, self.names = plan, names
        rounds = Rounds(plan, names)
        self.body, self.prefetches = rounds.body, rounds.prefetches
        direct = plan.space.prepared.slots.direct
        self.direct = {ring for ring, prefetch in self.prefetches.items() if prefetch.ring in direct}
        self.frames = {
            ring for ring, prefetch in self.prefetches.items() if prefetch.ring in plan.space.prepared.slots.frames
        }
        self.loads = Loads(plan, names)
        named = {ring: replace(ring, name=self._ring_name(ring)) for ring in dict.fromkeys(plan.rings.values())}
        self.rings = {ring: named[final] for ring, final in plan.rings.items()}
        self.rings |= {ring: self.rings[prefetch.ring] for ring, prefetch in self.prefetches.items()}

    def _ring_name(self, ring: ir.Ring) -> str:
        return self.names.fresh(f"{ring.name.removesuffix('_shared').removesuffix('_tile')}_ring")

    def reader(self, body: ir.Body) -> Iterator[ir.Stmt]:
        for is_load, run in groupby(body, lambda s: loaded_ring(s) is not None):
            if not is_load:
                yield from (step for s in run for step in self._between_loads(s))
                continue
            copies = [(s, self.prefetches[ring]) for s in run if isinstance(s, ir.Copy) and (ring := loaded_ring(s))]
            for batch, steps in self.loads.batches(copies):
                slots = [(slot, copy.span) for copy in batch if isinstance(slot := copy.dst.memory, ir.Slot)]
                yield from (ir.Reserve(slot, span=span) for slot, span in slots)
                yield from steps
                yield from (ir.Push(slot.ring, span=span) for slot, span in reversed(slots))
                yield from (ir.Wait(slot, span=span) for slot, span in slots if slot.ring in self.frames)

    def _between_loads(self, s: ir.Stmt) -> Iterator[ir.Stmt]:
        match s:
            case ir.Copy(dst=ir.Region(ir.Slot() as slot)):  # cut from a frame
                yield from (ir.Reserve(slot, span=s.span), s, ir.Push(slot.ring, span=s.span))
            case ir.Pop() if s.ring in self.frames:
                yield s
            case _ if not isinstance(s, _ON_RINGS):
                yield _within(s, self.reader)

    def compute(self, body: ir.Body) -> Iterator[ir.Stmt]:
        due: dict[ir.Ring, ir.Wait] = {}  # a tile is waited for only when it is needed
        for s in body:
            if loaded_ring(s) in self.frames or (isinstance(s, ir.Pop) and s.ring in self.frames):
                continue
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
                case ir.Copy(src=ir.Region(ir.Slot() as slot), dst=ir.Region(ir.Tensor())):
                    yield from (ir.Wait(slot, span=s.span), s, ir.Pop(slot.ring, span=s.span))
                case _ if not isinstance(s, _ON_RINGS):
                    yield _within(s, self.writer)

    def _message(self, node: object) -> ir.Send | ir.Receive | None:
        """What a copy of a partial result stands for, now that parts have cores."""
        message = as_message(node)
        if isinstance(message, ir.Send):
            return replace(message, cores=self.plan.part_at(message.cores.row))
        return message and replace(message, sender=self.plan.part_at(message.sender.row))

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
            body = walk.rewrite(body, self._message) if self.plan.space.split else body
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
    return {*walk.variables(s)} if isinstance(s, _STEPS) else None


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
    pipes = tuple(walk.find([program.body for program in programs], ir.Pipe))
    launch = ir.Launch(plan.schedule.grid, programs, tuple(dict.fromkeys(parts.rings.values())), pipes=pipes)
    if (corner := plan.schedule.corner) == (0, 0):
        return launch
    programs = tuple(replace(program, body=from_corner(program.body, corner, program.span)) for program in programs)
    return replace(launch, grid=(launch.grid[0] + corner[0], launch.grid[1] + corner[1]), programs=programs)


def from_corner(body: ir.Body, corner: tuple[int, int], span: Span) -> ir.Body:
    """A program on the cores from `corner` on. Those before it do nothing."""

    def change(node: object) -> object:
        if isinstance(node, ir.Cores):
            row, column = (
                affine.collected(ex.add(*pair)) for pair in zip((node.row, node.column), corner, strict=True)
            )
            return replace(node, row=row, column=column)
        return ex.sub(node, corner[node.axis]) if isinstance(node, ir.CoreIndex) else None

    inside = ex.all_of(*(ex.le(start, at) for start, at in zip(corner, HERE, strict=True) if start))
    return (ir.If(inside, walk.rewrite(body, change), span=span),)
