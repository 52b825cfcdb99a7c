"""One launch from several stages: each program does its part of them in order, with the handshakes in between.

Whatever a program waits for is in an earlier stage, or earlier in this one, so the result cannot deadlock.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import int32
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.passes.scopes import with_storage
from corelane.polyhedral.fusion.dependences import conflicts
from corelane.polyhedral.fusion.handshakes import Handshake, Protocol
from corelane.polyhedral.fusion.stages import ROLES, Role, Stage
from corelane.polyhedral.fusion.storage import Allocation
from corelane.polyhedral.fusion.streams import Stream, StreamProtocol
from corelane.polyhedral.lowering.roles import from_corner
from corelane.polyhedral.model.dependences import Aliases


def common_grid(stages: Sequence[Stage]) -> tuple[int, int]:
    return max(stage.top + stage.grid[0] for stage in stages), max(stage.grid[1] for stage in stages)


class _Joiner:
    """The compute program has no semaphores. Where it touches tensors itself, it trades tokens with the movers."""

    def __init__(self, stages: Sequence[Stage], shakes: Sequence[Handshake], aliases: Aliases, names: Names) -> None:
        self.stages, self.names, self.grid, span = stages, names, common_grid(stages), stages[0].span
        self.protocols = [StreamProtocol(x, names) if isinstance(x, Stream) else Protocol(x, names) for x in shakes]
        self.leading: set[tuple[Stage, Role]] = set()  # those that some later access must follow
        self.following: set[tuple[Stage, Role]] = set()
        for first in stages:
            for second in (s for s in stages if s.number > first.number or (s.repeat and s.repeat is first.repeat)):
                for a, b in conflicts(first, second, aliases):
                    self.leading.add((first, a.role))
                    self.following.add((second, b.role))
        self.started, self.finished = (
            ir.Ring(names.fresh(name), int32, (1,), 2, span=span) for name in ("started", "finished")
        )
        self.loaded = {
            stage: ir.Semaphore(names.fresh("loaded"), span=stage.span)
            for stage in stages
            if (stage, "read") in self.leading
        }

    def body(self, role: Role) -> Iterator[ir.Stmt]:
        for repeat, run in groupby(self.stages, lambda stage: stage.repeat):
            body = tuple(s for stage in run for s in self._on_its_cores(stage, tuple(self._part(stage, role))))
            yield from walk.loop_nest([(repeat.var, repeat.count)], body, repeat.span) if repeat and body else body

    def _on_its_cores(self, stage: Stage, body: ir.Body) -> ir.Body:
        room = self.grid[0] - stage.top, self.grid[1]
        short = [ex.lt(at, own) for at, own, size in zip(HERE, stage.grid, room, strict=True) if own < size]
        body = (ir.If(ex.all_of(*short), body, span=stage.span),) if short and body else body
        return from_corner(body, (stage.top, 0), stage.span) if stage.top and body else body

    def _part(self, stage: Stage, role: Role) -> Iterator[ir.Stmt]:
        if role in ("read", "write"):
            yield from (s for protocol in self.protocols if protocol.target is stage for s in protocol.waits())
        if (stage, "compute") in self.following:
            yield from self._token(self.started, stage, role == "read", role == "compute")
        yield from reduce(lambda body, each: each.within(stage, role, body), self.protocols, stage.bodies.get(role, ()))
        if (stage, "compute") in self.leading:
            yield from self._token(self.finished, stage, role == "compute", role == "write")
        if stage in self.loaded and role == "read":
            yield ir.Signal(self.loaded[stage], "add", ex.ONE, span=stage.span)
        if stage in self.loaded and role == "write":
            times = ex.add(stage.repeat.var if stage.repeat else 0, 1)
            yield ir.SemaphoreWait(self.loaded[stage], "ge", times, span=stage.span)
        if role == "write":
            yield from (s for protocol in self.protocols if protocol.source is stage for s in protocol.signals())

    def _token(self, ring: ir.Ring, stage: Stage, gives: bool, takes: bool) -> ir.Body:
        if not gives and not takes:
            return ()
        span = stage.span
        slot = ir.Slot(self.names.fresh("token"), ring, span=span)
        if takes:
            return ir.Wait(slot, span=span), ir.Pop(ring, span=span)
        fill = ir.Store(slot, (ex.ZERO,), ex.const(0, int32), span=span)
        return ir.Reserve(slot, span=span), fill, ir.Push(ring, span=span)


def _with_common_senders(body: ir.Body) -> ir.Body:
    """One core sends for each row, and one for each column, in all the stages. Two would have to take turns."""

    def line(s: object) -> tuple[int, int] | None:
        """The axis along which a group lies, from the grid's edge, and its length."""
        if not isinstance(s, ir.SharedLoad):
            return None
        ends = (s.group.row, s.group.rows), (s.group.column, s.group.columns)
        along = (axis for axis in (0, 1) if ends[axis][0] == ex.ZERO and ends[1 - axis] == (HERE[1 - axis], ex.ONE))
        return next(((axis, ex.constant(ends[axis][1]) or 1) for axis in along), None)

    lines = set(filter(None, map(line, walk.statements(body))))

    def changed(s: object) -> ir.Stmt | None:
        if not isinstance(s, ir.SharedLoad) or not (own := line(s)):
            return None
        lengths = [length for axis, length in lines if axis == own[0]]
        at = ex.mod(HERE[1 - own[0]], min(lengths))
        return replace(s, sender=ir.Cores(HERE[0], at) if own[0] else ir.Cores(at, HERE[1])) if lengths[1:] else None

    return walk.rewrite(body, changed)


def joined(
    stages: Sequence[Stage], shakes: Sequence[Handshake], allocation: Allocation, aliases: Aliases, names: Names
) -> ir.Launch:
    joiner, programs = _Joiner(stages, shakes, aliases, names), []
    for role in ROLES:
        if body := tuple(joiner.body(role)):
            body = body if stages[-1].top else _with_common_senders(body)
            name = next((p.name for stage in stages for p in stage.launch.programs if p.name.startswith(role)), None)
            kind = "compute" if role == "compute" else "datamovement"
            programs.append(ir.Program(name or names.fresh(role), kind, body, span=stages[0].span))  # type: ignore[arg-type]
    launch = with_storage(ir.Launch(joiner.grid, tuple(programs) or stages[0].launch.programs), allocation.final)
    bodies = [program.body for program in launch.programs]
    rings = tuple(dict.fromkeys(slot.ring for slot in walk.find(bodies, ir.Slot)))
    semaphores, pipes = tuple(walk.find(bodies, ir.Semaphore)), tuple(walk.find(bodies, ir.Pipe))
    return ir.Launch(launch.grid, launch.programs, rings, semaphores, pipes)
