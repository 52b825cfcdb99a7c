"""Handshakes between stages on cores of their own, by which the later starts on tiles while the earlier makes more.

Both outer loops are cut into as many chunks. isl bounds how many chunks ahead a tile may have been written.

    write: for t in range(64):                          read: for u in range(32):
               h_ready = t // 8 on the next stage                 wait h_ready >= u // 4 + 1
               ..iteration t..                                    ..iteration u..
           h_ready = 8
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.polyhedral.fusion.dependences import between, conflicts
from corelane.polyhedral.fusion.handshakes import Handshake, Protocol, cheapest
from corelane.polyhedral.fusion.stages import Role, Stage, Touch
from corelane.polyhedral.model.accesses import NestLoop
from corelane.polyhedral.model.dependences import Aliases
from corelane.polyhedral.model.polyhedra import access_relation
from corelane.polyhedral.model.relations import Relation, Solver

_MOST_CHUNKS, _LONGEST = 16, 1 << 20


class _Loop(NamedTuple):
    var: ir.Var
    length: int  # on the core where it is longest

    def chunk(self, loop: ir.For | NestLoop, chunks: int) -> ir.Expr:
        iteration = ex.floordiv(affine.collected(ex.sub(loop.var, loop.start)), loop.step)
        return ex.floordiv(iteration, -(-self.length // chunks))


@dataclass(frozen=True, kw_only=True)
class Stream(Handshake):
    """The target's chunk n needs the source's chunks up to n + `lag`."""

    writing: _Loop
    reading: _Loop
    chunks: int
    lag: int

    @property
    def is_repeated(self) -> bool:
        return True


def streams(stages: Sequence[Stage], aliases: Aliases, solver: Solver) -> list[Handshake]:
    """No core is in two stages, so no dependence is left to others.

    Gathering makes a stage's writers wait for each other, and those with fewer iterations would do so in another order.
    So a stage has at most one stream that is gathered, and ends that before its other handshakes.
    """
    found, gathering = list[Handshake](), set[Stage]()
    for source, target in combinations(stages, 2):
        if dependence := between(source, target, aliases, solver):
            whole = cheapest(Handshake(source, target, dependence))
            stream = _streamed(whole, list(conflicts(source, target, aliases)), solver)
            if stream and stream.is_gathered:
                stream = None if source in gathering else stream
                gathering.add(source)
            found.append(stream or whole)
    return sorted(found, key=lambda each: not isinstance(each, Stream))


def _streamed(whole: Handshake, pairs: Sequence[tuple[Touch, Touch]], solver: Solver) -> Stream | None:
    if any(a.access.tensor is not b.access.tensor for a, b in pairs):
        return None
    writing = _around(whole.source, "write", [a for a, _ in pairs])
    reading = _around(whole.target, "read", [b for _, b in pairs])
    if not writing or not reading:
        return None
    chunks, lag = min(writing.length, reading.length, _MOST_CHUNKS), 0

    def touched(touch: Touch, loop: _Loop) -> Relation:
        own = next(each for each in touch.access.loops if each.var is loop.var)
        return access_relation(touch.program, touch.access, [loop.chunk(own, chunks)])

    for a, b in pairs:
        if not solver.is_empty(needs := touched(a, writing).then(touched(b, reading).reverse())):
            ((least, _),) = solver.distances(needs, 1)
            lag = max(lag, chunks if least is None else -least)
    if (lag + 1) * -(-writing.length // chunks) >= writing.length:
        return None
    # One sum of several cores' signals would not tell which of them is behind.
    gathered = whole.senders > 1
    return Stream(
        whole.source, whole.target, whole.dependence, gathered, writing=writing, reading=reading, chunks=chunks, lag=lag
    )


def _around(stage: Stage, role: Role, touches: Sequence[Touch]) -> _Loop | None:
    """The outermost loop that repeats, if all these accesses are in it, and are copies that end within an iteration."""
    body, found = stage.bodies.get(role, ()), set[_Loop | None]()
    facts = Facts.throughout(stage.kernel, stage.grid, body)
    loops = {s.var: s for s in walk.statements(body) if isinstance(s, ir.For) and (ex.constant(s.step) or 0) > 0}

    def measured(loop: NestLoop) -> _Loop:
        s = loops.get(loop.var)
        return _Loop(loop.var, facts.interval(ex.cdiv(ex.sub(s.stop, s.start), s.step))[1] if s else _LONGEST)

    for touch in touches:
        is_late = role == "write" and getattr(touch.access.statement, "transfer", None)
        if touch.role != role or not touch.access.is_copy or is_late:
            return None
        found.add(next((loop for loop in map(measured, touch.access.loops) if loop.length > 1), None))
    loop = found.pop()
    return loop if loop and not found and loop.length < _LONGEST else None


class StreamProtocol(Protocol):
    """A core that has fewer iterations, or none, makes up its signals at the stage's end."""

    def __init__(self, stream: Stream, names: Names) -> None:
        super().__init__(stream, names)
        self.stream, self._sent, self._chunk = stream, ir.Var(names.fresh("sent")), ir.Var(names.fresh("chunk"))
        self._before = self._chunk

    def waits(self) -> Iterator[ir.Stmt]:
        yield from ()

    def signals(self) -> Iterator[ir.Stmt]:
        yield self._reporting(ex.index(self.stream.chunks))

    def within(self, stage: Stage, role: Role, body: ir.Body) -> ir.Body:
        stream = self.stream

        def report(loop: ir.For) -> ir.Body:
            chunk = stream.writing.chunk(loop, stream.chunks)
            return self._reporting(chunk), ir.Assign(self._sent, chunk, span=stage.span)

        def wait(loop: ir.For) -> ir.Body:
            needed = ex.add(stream.reading.chunk(loop, stream.chunks), stream.lag + 1)
            return (self._waiting(ex.minimum(needed, stream.chunks)),)

        if (stage, role) == (self.source, "write"):
            return ir.Assign(self._sent, ex.ZERO, span=stage.span), *_prefixed(body, stream.writing.var, report)
        return _prefixed(body, stream.reading.var, wait) if (stage, role) == (self.target, "read") else body

    def _reporting(self, stop: ir.Expr) -> ir.Stmt:
        return ir.For(self._chunk, self._sent, stop, ex.ONE, tuple(super().signals()), span=self.source.span)


def _prefixed(body: ir.Body, var: ir.Var, first: Callable[[ir.For], ir.Body]) -> ir.Body:
    """With more statements at the start of each iteration of one loop."""
    return tuple(
        replace(s, body=(*first(s), *s.body))
        if isinstance(s, ir.For) and s.var is var
        else walk.with_bodies(s, lambda inner: _prefixed(inner, var, first))
        for s in body
    )
