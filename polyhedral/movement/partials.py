"""Split reductions: each block becomes several, which take turns at its loop and then combine up a binomial tree.

for k in range(64):               for k in range(part, 64, 4):
    acc += a[k] @ b[k]                acc += a[k] @ b[k]
out[block] = acc           ->     for distance in 1, 2:
                                      if part % (2 * distance) == 0: acc += receive(from part + distance)
                                  if part == 0: out[block] = acc
                                  else: send(acc, to part - its lowest bit)

The order of the sum follows from the number of parts alone. A channel's far end is given as a distance in parts, and
becomes a core once the schedule is known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.operations import identity
from corelane.dataflow.ir.ports import Channel
from corelane.dataflow.ir.tile import TileLaunch
from corelane.polyhedral.model.liveness import filling_store
from corelane.polyhedral.model.reductions import Reduction

_IDEMPOTENT = ("min", "max", "fmin", "fmax", "and", "or")  # every part may start from the block's own initial value
Indices = tuple[ir.Expr, ...]


@dataclass(frozen=True)
class Split:
    """The parts are the last axis of the new `launch`."""

    reduction: Reduction
    parts: int
    launch: TileLaunch
    level: ir.Var  # counts the tree's levels

    @property
    def levels(self) -> int:
        return levels(self.parts)


def levels(parts: int) -> int:
    """The height of the tree."""
    return (parts - 1).bit_length()


def _finite(peak: ir.Expr) -> ir.Expr:
    return ex.where(ex.op("eq", peak, ex.const(-math.inf, peak.dtype)), ex.const(0, peak.dtype), peak)


class _Splitter:
    def __init__(self, reduction: Reduction, parts: int, names: Names) -> None:
        assert isinstance(reduction.loop.statement, ir.For)
        self.reduction, self.parts, self.names = reduction, parts, names
        self.loop, self.span = reduction.loop.statement, reduction.loop.statement.span
        self.part, self.level = ir.Var(names.fresh("part")), ir.Var(names.fresh("level"))
        self.is_root = ex.eq(self.part, 0)
        self.channels = {
            buffer: Channel(buffer.name, buffer.dtype, buffer.shape, names, self.span) for buffer in reduction.combiners
        }

    def _fill(self, buffer: ir.Buffer, value: Callable[[Indices], ir.Expr]) -> ir.Map:
        at = tuple(ir.Var(self.names.fresh("ijk"[min(axis, 2)])) for axis in range(len(buffer.shape)))
        return ir.Map(at, buffer.shape, (ir.Store(buffer, at, value(at), span=self.span),), span=self.span)

    def _like(self, buffer: ir.Buffer, role: str) -> ir.Buffer:
        return ir.Buffer(self.names.fresh(f"{buffer.name}_{role}"), buffer.dtype, buffer.shape, span=self.span)

    def prologue(self, body: ir.Body) -> Iterator[ir.Stmt]:
        """Only the first part does what the loop does not need. The others' sums start from nothing."""
        combiners = self.reduction.combiners.items()
        starts = {b: ex.const(identity(op, b.dtype), b.dtype) for b, op in combiners if op not in _IDEMPOTENT}
        for buffer, start in list(starts.items()):
            last = next((s for s in reversed(body) if buffer in effects.written([s])), None)
            if last and (store := filling_store(last, buffer)) and store.value == start:
                del starts[buffer]
        needed = set[object]([*effects.read([self.loop]), *self.reduction.combiners]).difference(starts)
        common = set()
        for s in reversed(body):
            if walk.variables(self.loop).intersection(walk.assigned([s])) or self._gives(s, needed):
                common.add(s)
                needed |= {*effects.read([s]), *walk.variables(s)}
        for is_common, run in groupby(body, common.__contains__):
            statements = tuple(run)
            yield from statements if is_common else [ir.If(self.is_root, statements, span=self.span)]
        if resets := tuple(self._fill(buffer, lambda _, start=start: start) for buffer, start in starts.items()):  # type: ignore[misc]
            yield ir.If(ex.lt(0, self.part), resets, span=self.span)

    @staticmethod
    def _gives(s: ir.Stmt, needed: set[object]) -> bool:
        """An assignment always stays, since under a condition it would no longer define its variable."""
        results = {result for inner in walk.statements([s]) for result in effects.results(inner)}
        return isinstance(s, ir.Assign) or not needed.isdisjoint(results)

    def share(self, in_runs: bool) -> ir.For:
        """This part's iterations."""
        nest, total = self.reduction.loop, self.reduction.iterations
        turn = ir.Var(self.names.fresh(f"{self.loop.var.name}_turn"))
        count = affine.quotient(total, self.parts) or ex.cdiv(ex.sub(total, self.part), self.parts)
        number = ex.add(ex.mul(turn, self.parts), self.part)
        if in_runs or not walk.find(self.loop, ir.Copy):  # single elements are best read in runs
            run = ex.cdiv(total, self.parts)
            number = ex.add(ex.mul(self.part, run), turn)
            count = affine.quotient(total, self.parts) or ex.minimum(run, ex.sub(total, ex.mul(self.part, run)))
        index = ex.add(nest.start, ex.mul(number, nest.step))
        named = ir.Assign(self.loop.var, ex.cast(index, self.loop.var.dtype), span=self.span)
        body = (named, *(new for s in self.loop.body for new in self._guarded(s)))
        return replace(self.loop, var=turn, start=ex.ZERO, stop=count, step=ex.ONE, body=body)

    def _guarded(self, s: ir.Stmt) -> ir.Body:
        """A part may see nothing but masked scores. Their weights must then be 0, and not exp(-inf + inf)."""
        shifts = self.reduction.rescaling.shifts if self.reduction.rescaling else {}
        if not isinstance(s, ir.Map) or not any(map(shifts.get, s.body)):
            return (s,)
        copies: dict[ir.Buffer, ir.Buffer] = {}

        def finite(peak: ir.Expr) -> ir.Expr:
            """Worked out once for each row, where the Map has more elements than that."""
            if not isinstance(peak, ir.Load) or not isinstance(held := peak.memory, ir.Buffer):
                return _finite(peak)
            if held in effects.written([s]) or math.prod(held.shape) == math.prod(s.shape):
                return _finite(peak)
            return replace(peak, memory=copies.get(held) or copies.setdefault(held, self._like(held, "finite")))

        def guarded(inner: ir.Stmt) -> ir.Stmt:
            def change(node: object) -> ir.Op | None:
                if not isinstance(node, ir.Op) or node.name in _IDEMPOTENT:
                    return None
                return replace(node, args=tuple(finite(x) if x in shifts[inner] else x for x in node.args))

            return walk.rewrite(inner, change)

        body = tuple(map(guarded, s.body))
        return *(self._finite(new, old) for old, new in copies.items()), replace(s, body=body)

    def _finite(self, result: ir.Buffer, peak: ir.Buffer) -> ir.Map:
        return self._fill(result, lambda at: _finite(ir.Load(peak, at)))

    def gather(self) -> ir.Body:
        """Take in the partial results of this part's children, the nearest first."""
        level, distance = self.level, ir.Var(self.names.fresh("distance"))
        theirs = {buffer: self._like(buffer, "partial") for buffer in self.channels}
        receives = [channel.receive(ex.whole(theirs[b]), (distance, ex.ZERO)) for b, channel in self.channels.items()]
        has_child = ex.eq(ex.mod(self.part, ex.mul(distance, 2)), 0)
        if self.parts & (self.parts - 1):
            has_child = ex.all_of(has_child, ex.lt(ex.add(self.part, distance), self.parts))
        body = (
            ir.Assign(distance, ex.op("shl", ex.ONE, level), span=self.span),
            ir.If(has_child, (*receives, *self._merge(theirs)), span=self.span),
        )
        return walk.loop_nest([(level, levels(self.parts))], body, self.span)

    def _merge(self, theirs: dict[ir.Buffer, ir.Buffer]) -> Iterator[ir.Stmt]:
        def combined(buffer: ir.Buffer, into: ir.Buffer) -> ir.Map:
            op = self.reduction.combiners[buffer]
            return self._fill(into, lambda at: ex.op(op, ir.Load(buffer, at), ir.Load(theirs[buffer], at)))

        rescaling = self.reduction.rescaling
        if rescaling:
            peak, top = rescaling.peak, self._like(rescaling.peak, "both")
            yield from (combined(peak, top), self._finite(top, top))

            def fade(of: ir.Buffer, scale: float, into: ir.Buffer) -> ir.Map:
                def exponent(at: Indices) -> ir.Expr:
                    return ex.op("mul", ex.op("sub", ir.Load(of, at), ir.Load(top, at)), ex.const(scale, of.dtype))

                return self._fill(into, lambda at: ex.op("exp", exponent(at)))

            scales = dict.fromkeys(scale for scale, _ in rescaling.sums.values())
            fades = {scale: (self._like(peak, "fade"), self._like(peak, "fade")) for scale in scales}
            for scale, (own, other) in fades.items():
                yield from (fade(peak, scale, own), fade(theirs[peak], scale, other))
            for total, (scale, axes) in rescaling.sums.items():
                yield self._weighted((total, theirs[total]), fades[scale], axes)
        yield from (combined(buffer, buffer) for buffer in theirs if not rescaling or buffer not in rescaling.sums)

    def _weighted(self, sums: tuple[ir.Buffer, ...], fades: tuple[ir.Buffer, ...], axes: tuple[int, ...]) -> ir.Map:
        def value(at: Indices) -> ir.Expr:
            long = (at[axis] for axis in axes)
            row = tuple(next(long) if size > 1 else ex.ZERO for size in fades[0].shape)
            pairs = zip(sums, fades, strict=True)
            return ex.op("add", *(ex.op("mul", ir.Load(s, at), ex.cast(ir.Load(f, row), s.dtype)) for s, f in pairs))

        return self._fill(sums[0], value)

    def finish(self, epilogue: ir.Body) -> ir.If:
        parent = ir.Cores(ex.sub(ex.op("and", self.part, ex.sub(self.part, 1)), self.part), ex.ZERO)
        sends = tuple(channel.send(ex.whole(buffer), parent) for buffer, channel in self.channels.items())
        return ir.If(self.is_root, epilogue, sends, span=self.span)


def split_reduction(launch: TileLaunch, reduction: Reduction, parts: int, names: Names, in_runs: bool) -> Split:
    """`in_runs` gives a part neighbouring iterations, which suits caches and their prefetchers, and not every n-th."""
    splitter, at = _Splitter(reduction, parts, names), reduction.position
    before, after = launch.body[:at], launch.body[at + 1 :]
    body = (*splitter.prologue(before), splitter.share(in_runs), *splitter.gather(), splitter.finish(after))
    blocks, extents = (*launch.blocks, splitter.part), (*launch.extents, ex.index(parts))
    return Split(reduction, parts, replace(launch, blocks=blocks, extents=extents, body=body), splitter.level)
