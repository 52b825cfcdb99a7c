"""One core's serial program: the loops of rounds around a block's body, with resident tiles loaded outside them.

A multicast needs every core of its group, and their rings to advance together. So a core that has no block in a round,
or whose loop is shorter than a neighbour's, still takes the shared tiles, and drops them without any arithmetic.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import groupby

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.polyhedral.mapping.reuse import MappingPlan, hull
from corelane.polyhedral.model.prefetches import Prefetch


def loaded_ring(statement: ir.Stmt) -> ir.Ring | None:
    """The ring that a statement loads into, if it is a load from a tensor."""
    match statement:
        case ir.Copy(src=ir.Region(ir.Tensor()), dst=ir.Region(ir.Slot(ring=ring))):
            return ring
    return None


class Rounds:
    def __init__(self, plan: MappingPlan, names: Names) -> None:
        self.plan, self.space, self.schedule, self.names = plan, plan.space, plan.schedule, names
        self.span = self.space.block.launch.span
        self._resident: dict[Prefetch, ir.Slot] = {}
        for prefetch, reuse in plan.reuses.items():
            if reuse.level is not None:
                ring = replace(prefetch.ring, shape=plan.rings[prefetch.ring].shape)
                self._resident[prefetch] = ir.Slot(ring.name, ring, span=ring.span)
        self.prefetches = {self._ring(prefetch): prefetch for prefetch in plan.reuses}
        self.body = self._level(0)

    def _ring(self, prefetch: Prefetch) -> ir.Ring:
        return self._resident[prefetch].ring if prefetch in self._resident else prefetch.ring

    def _assign(self, var: ir.Var, value: ir.Expr) -> ir.Body:
        return () if var == value else (ir.Assign(var, value, span=self.span),)

    def _level(self, level: int) -> ir.Body:
        """What happens inside this many distributions' loops."""
        innermost = level == len(self.schedule.distributions)
        inner = self._block() if innermost else self._distribution(level, self._level(level + 1))
        held = [prefetch for prefetch in self._resident if self.plan.reuses[prefetch].level == level]
        loads = (self._loading(prefetch, level) for prefetch in held)
        return (*loads, *inner, *(ir.Pop(self._ring(prefetch), span=prefetch.ring.span) for prefetch in reversed(held)))

    def _distribution(self, level: int, inner: ir.Body) -> ir.Body:
        distribution = self.schedule.distributions[level]
        axes, grid, span = self.space.axes, self.schedule.grid, self.span
        cores, count, place = distribution.cores(grid), distribution.count(axes), distribution.place(grid)
        rounds, end = distribution.rounds(count, grid), distribution.end(count, grid)
        ragged = cores > 1 and (ex.mod(count, cores) != ex.ZERO or distribution.style == "aligned")
        shared = [self._ring(prefetch) for prefetch, reuse in self.plan.reuses.items() if reuse.widths[level] == cores]
        idle = self._relayed(inner, shared) if ragged else ()
        stem = {"rows": "row_", "columns": "column_"}.get(distribution.over, "")
        first, *others = distribution.axes
        number = ir.Var(self.names.fresh(f"{stem}block")) if others else axes[first].var

        def indices(of: ir.Expr) -> ir.Body:
            digits = zip(distribution.axes, distribution.digits(of, axes), strict=True)
            return tuple(s for axis, digit in digits for s in self._assign(axes[axis].var, digit))

        body = (*indices(number), *inner)
        in_step = idle or self.space.shards  # an idle core may have to serve the others
        if rounds != ex.ONE and (cores == 1 or (ragged and not in_step and distribution.style == "cyclic")):
            return (ir.For(number, place, count, ex.index(cores), body, span=span),)
        if rounds == ex.ONE and not ragged:
            return (*indices(place), *inner)
        iteration = ex.ZERO if rounds == ex.ONE else ir.Var(self.names.fresh(f"{stem}round"))
        if idle:  # an idle core follows the last block
            wanted, number = number, ir.Var(self.names.fresh(f"{stem}iteration"))
            clamped = self._assign(wanted, ex.minimum(number, affine.collected(ex.sub(count, 1))))
            body = (*clamped, *indices(wanted), ir.If(ex.lt(number, count), inner, idle, span=span))
        elif ragged:
            body = (ir.If(ex.lt(number, end), body, span=span),)
        body = (*self._assign(number, distribution.number(iteration, rounds, grid)), *body)
        return walk.loop_nest([(iteration, rounds)], body, span) if isinstance(iteration, ir.Var) else body

    def _block(self) -> ir.Body:
        blocks = self.space.grid.blocks
        constant = {var: index for var, index in blocks.items() if isinstance(index, ir.Const)}
        indices = (s for var, index in blocks.items() if var not in constant for s in self._assign(var, index))
        return (*indices, *walk.substitute(self._statements(self.space.block.launch.body), constant))

    def _statements(self, body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        rest = list(body)
        resident = {prefetch.ring: prefetch for prefetch in self._resident}
        while rest:
            s = rest.pop(0)
            if isinstance(s, ir.Copy) and isinstance(slot := s.dst.memory, ir.Slot) and slot.ring in resident:
                prefetch = resident[slot.ring]
                assert prefetch.panel
                rest = [prefetch.panel.redirected(later, slot, self._resident[prefetch]) for later in rest]
            elif isinstance(s, ir.For):
                plain = ir.For(
                    s.var, s.start, s.stop, s.step, self._statements(s.body), unordered=s.unordered, span=s.span
                )
                result += self._in_step(plain)
            elif not (isinstance(s, ir.Pop) and s.ring in resident):
                result.append(s if isinstance(s, ir.Map) else walk.with_bodies(s, self._statements))
        return tuple(result)

    def _in_step(self, loop: ir.For) -> ir.Body:
        """The loop, between the iterations that only its neighbours in a group take."""
        paced = [
            (prefetch, reuse.lockstep, level)
            for prefetch, reuse in self.plan.reuses.items()
            if reuse.lockstep
            for level in prefetch.trends[reuse.lockstep.axis]
            if level.var == loop.var and any(slot.ring is prefetch.ring for slot in walk.find(loop, ir.Slot))
        ]
        if not paced:
            return (loop,)
        prefetch, lockstep, own = paced[0]
        start, stop = hull(self.space, prefetch, lockstep, own)
        rings = [prefetch.ring for prefetch, _, _ in paced]
        facts = Facts({axis.var: (0, (axis.size or 1 << 30) - 1) for axis in self.space.axes})
        forward = facts.interval(ex.sub(own.stop, own.start))[0] >= 0
        before = replace(loop, start=start, stop=loop.start if forward else ex.minimum(loop.start, stop))
        after = replace(loop, start=loop.stop if forward else ex.maximum(loop.stop, loop.start), stop=stop)
        earlier = self._relayed((before,), rings) if start != own.start else ()
        later = self._relayed((after,), rings) if stop != own.stop else ()
        return (*earlier, loop, *later)

    def _relayed(self, body: ir.Body, rings: Collection[ir.Ring]) -> ir.Body:
        """The body with nothing but its loads into these rings, each dropped at once, and with names of its own."""

        def skeleton(statements: ir.Body) -> ir.Body:
            kept: list[ir.Stmt] = []
            for is_load, run in groupby(statements, lambda s: loaded_ring(s) is not None):
                if is_load:  # loads that start together must do so on every core
                    loads = {s: ring for s in run if (ring := loaded_ring(s)) and ring in rings}
                    kept += [*loads, *(ir.Pop(ring, span=s.span) for s, ring in loads.items())]
                    continue
                for s in run:
                    if isinstance(s, ir.If | ir.For) and walk.find(shell := walk.with_bodies(s, skeleton), ir.Copy):
                        kept.append(shell)
                    elif isinstance(s, ir.Assign) and not walk.find(s, ir.Load):
                        kept.append(s)
            return tuple(kept)

        relay = skeleton(body)
        if not walk.find(relay, ir.Copy):
            return ()
        own = dict.fromkeys(walk.assigned(relay))
        fresh: dict[object, object] = {var: ir.Var(self.names.fresh(var.name), var.dtype) for var in own}
        fresh |= {slot: replace(slot) for slot in walk.find(relay, ir.Slot)}
        return walk.substitute(relay, fresh)

    def _loading(self, prefetch: Prefetch, level: int) -> ir.Copy:
        """Load a prefetch's panel, for any block of the distributions from `level` on."""
        copy, panel = prefetch.access.statement, prefetch.panel
        assert isinstance(copy, ir.Copy) and panel
        inner = self.schedule.distributions[level:]
        anywhere = {self.space.axes[n].var: ex.ZERO for distribution in inner for n in distribution.axes}
        origin = tuple(map(affine.collected, walk.substitute(panel.source.origin, anywhere)))
        dst = panel.destination(copy.dst, self._resident[prefetch])
        return replace(copy, src=replace(panel.source, origin=origin), dst=dst)
