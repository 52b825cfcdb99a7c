"""Point-to-point synchronisation in place of barriers: a semaphore for each dependence that others do not imply.

A core's writer signals once that core has finished a stage, and with it all its earlier ones. Both its movers make a
stage's waits before they start it. So a core that has waited for all of a stage's cores also knows what those knew.

    write: ..stage 1..; h_ready += 1 on this row          read: wait h_ready >= 8; ..stage 2..
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from corelane.dataflow import ir
from corelane.dataflow.ir import affine
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.sharding import HERE
from corelane.polyhedral.fusion.dependences import Dependence, any_distances, between
from corelane.polyhedral.fusion.stages import Role, Stage
from corelane.polyhedral.model.dependences import Aliases
from corelane.polyhedral.model.relations import Solver

_MOST_SIGNALS = 16  # from each core, beyond which it is quicker for one core to gather them and answer all


@dataclass(frozen=True)
class Handshake:
    source: Stage
    target: Stage
    dependence: Dependence
    is_gathered: bool = False  # the first core hears from all of the source's, and then tells the others

    @property
    def is_total(self) -> bool:
        """Whether each of the target's cores waits for all of the source's."""
        return self.is_gathered or self.dependence.distances == any_distances(self.source, self.target)

    @property
    def is_repeated(self) -> bool:
        return self.source.repeat is not None and self.source.repeat is self.target.repeat

    def _most(self, grid: tuple[int, int]) -> int:
        return math.prod(min(len(reach), size) for reach, size in zip(self.dependence.distances, grid, strict=True))

    @property
    def senders(self) -> int:
        """The most that one core hears from."""
        return self._most(self.source.grid)

    @property
    def receivers(self) -> int:
        return self._most(self.target.grid)


def handshakes(stages: Sequence[Stage], aliases: Aliases, solver: Solver, on_gpu: bool) -> list[Handshake]:
    """Two iterations of a loop of stages show all the dependences that it carries."""
    choose = _broadest if on_gpu else cheapest
    runs = ([*run] * (2 if repeat else 1) for repeat, run in groupby(stages, lambda stage: stage.repeat))
    visits = [stage for run in runs for stage in run]
    found: dict[tuple[Stage, Stage], Handshake | None] = {}
    known: list[set[int]] = []  # for each visit, those that its cores know to be over, once they have made its waits
    for now, target in enumerate(visits):
        over = {n for before in range(now) if target.is_within(visits[before]) for n in known[before]}
        for then in sorted({stage: n for n, stage in enumerate(visits[:now])}.values(), reverse=True):
            source = visits[then]
            if then not in over and (source, target) not in found:
                dependence = between(source, target, aliases, solver)
                found[source, target] = choose(Handshake(source, target, dependence)) if dependence else None
            if (handshake := found.get((source, target))) and handshake.is_total:
                over |= known[then] | {n for n in range(then + 1) if visits[n].is_within(source)}
        known.append(over)

    def may_overtake(handshake: Handshake) -> bool:
        """Whether one core's signal of the next iteration could be counted in place of another's of this one."""
        again = max(n for n, stage in enumerate(visits) if stage is handshake.source)
        waited = max((n for n in range(again) if visits[n] is handshake.target), default=None)
        is_ordered = handshake.source is not handshake.target and waited in known[again]
        return handshake.is_repeated and handshake.senders > 1 and not is_ordered

    return [replace(each, is_gathered=True) if may_overtake(each) else each for each in found.values() if each]


def cheapest(handshake: Handshake) -> Handshake:
    return replace(handshake, is_gathered=handshake.senders > 1 and handshake.receivers > _MOST_SIGNALS)


def _broadest(handshake: Handshake) -> Handshake:
    """On a GPU, signals to all of a stage's cores share one counter, and so cost as much as a signal to one core."""
    if handshake.receivers <= _MOST_SIGNALS:
        return handshake
    distances = any_distances(handshake.source, handshake.target)
    return replace(handshake, dependence=replace(handshake.dependence, distances=distances))


class Protocol:
    """One handshake's semaphores, and the statements at its two ends."""

    def __init__(self, handshake: Handshake, names: Names) -> None:
        self.handshake, self.source, self.target = handshake, handshake.source, handshake.target
        stem, span = handshake.dependence.tensors[0].name, self.source.span
        self.ready = ir.Semaphore(names.fresh(f"{stem}_ready"), span=span)
        self.gathered = ir.Semaphore(names.fresh(f"{stem}_gathered"), span=span) if handshake.is_gathered else None
        repeat = self.source.repeat
        self._before: ir.Expr = repeat.var if repeat and handshake.is_repeated else ex.ZERO  # earlier iterations

    def waits(self) -> Iterator[ir.Stmt]:
        """At the start of the target."""
        yield self._waiting(ex.add(self._before, int(self.source.number < self.target.number)))

    def within(self, stage: Stage, role: Role, body: ir.Body) -> ir.Body:
        """A stage's program, with whatever the handshake does in the middle of it."""
        return body

    def _waiting(self, times: ir.Expr) -> ir.Stmt:
        count = ex.ONE if self.gathered else ex.product([size for _, size in self._rectangle(self.source, -1)])
        return ir.SemaphoreWait(self.ready, "ge", ex.mul(times, count), span=self.target.span)

    def signals(self) -> Iterator[ir.Stmt]:
        """At the end of the source."""
        repeat, span = self.source.repeat, self.source.span
        statements = tuple(self._gathering(self.gathered) if self.gathered else self._direct())
        if repeat and not self.handshake.is_repeated:
            statements = (ir.If(ex.eq(repeat.var, repeat.count - 1), statements, span=span),)
        yield from statements

    def _direct(self) -> Iterator[ir.Stmt]:
        (row, rows), (column, columns) = self._rectangle(self.target, 1)
        cores, span = ir.Cores(ex.add(row, self.target.top - self.source.top), column, rows, columns), self.source.span
        signal = ir.Signal(self.ready, "add", ex.ONE, None if cores == ir.Cores(*HERE) else cores, span=span)
        if self.handshake.senders == 1:  # which the network can multicast
            signal = replace(signal, op="set", value=ex.add(self._before, 1))
        has_any = ex.all_of(ex.lt(0, rows), ex.lt(0, columns))
        yield signal if has_any == ex.TRUE else ir.If(has_any, (signal,), span=span)

    def _gathering(self, gathered: ir.Semaphore) -> Iterator[ir.Stmt]:
        span, times, own = self.source.span, ex.add(self._before, 1), self.source.grid
        told = {self.target.top - self.source.top: self.target.grid}  # by their first row
        if self.handshake.is_repeated:  # no core reports twice before all have reported once
            told[0] = max(told.get(0, own)[0], own[0]), max(told.get(0, own)[1], own[1])
            yield ir.SemaphoreWait(self.ready, "ge", self._before, span=span)
        yield ir.Signal(gathered, "add", ex.ONE, ir.Cores(ex.ZERO, ex.ZERO), span=span)
        rectangles = (ir.Cores(ex.index(top), ex.ZERO, *map(ex.index, grid)) for top, grid in told.items())
        answer: ir.Body = (
            ir.SemaphoreWait(gathered, "ge", ex.mul(times, math.prod(own)), span=span),
            *(ir.Signal(self.ready, "set", times, cores, span=span) for cores in rectangles),
        )
        yield ir.If(ex.all_of(*(ex.eq(at, 0) for at in HERE)), answer, span=span)

    def _rectangle(self, far: Stage, direction: int) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Along each axis, the first of the far stage's cores at a distance of the dependence, and their number."""
        near = self.source if direction > 0 else self.target
        for at, reach, own, size in zip(HERE, self.handshake.dependence.distances, near.grid, far.grid, strict=True):
            low, high = sorted((direction * reach[0], direction * reach[-1]))
            first = ex.ZERO if own - 1 + low <= 0 else ex.add(at, low) if low >= 0 else ex.maximum(ex.add(at, low), 0)
            stop = ex.add(at, high + 1) if own + high <= size else ex.minimum(ex.add(at, high + 1), size)
            count = affine.collected(ex.sub(size if high + 1 >= size else stop, first))
            yield first, count if own + low <= size and high >= 0 else ex.maximum(count, 0)
