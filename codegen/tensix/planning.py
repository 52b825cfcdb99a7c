"""Tiling and vectorisation: the compute program's Maps and Reduces become steps, and single elements are fenced.

All three processors run the program's control flow. What has no step runs on the unpacker's processor, element by
element.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import count
from typing import cast

from corelane.codegen.tensix import runs
from corelane.codegen.tensix.flattening import Flattening
from corelane.codegen.tensix.lanes import Unsupported
from corelane.codegen.tensix.layout import TILE, held_as, local_layout
from corelane.codegen.tensix.steps import ON_UNPACKER, Barrier, Close, Fence, Page, PageLanes, Scatter, Sink
from corelane.codegen.tensix.vectors import Crowded, VectorStep, fold, matching_page
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import strided
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.ranges import Values
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.errors import NOWHERE
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, bool_, int64
from corelane.dataflow.ir.operations import identity

_PAGES_AT_ONCE = 3  # of a reduction's source: with the running total, they fill half of Dst
_READS_AT_ONCE = 4  # of a part of an expression that does not fit in Dst
Element = Callable[[Sequence[ir.Expr]], ir.Expr]
Counts = dict[ir.Var, ir.Expr]


def local(region: ir.Region) -> ir.Local:
    assert not isinstance(region.memory, ir.Tensor)
    return region.memory


def read(region: ir.Region, at: Sequence[ir.Expr], dtype: DType) -> ir.Expr:
    return ex.cast(ir.Load(region.memory, ex.element(region, at)), dtype)


class StepPlanner:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.fresh = facts, partial(facts.fresh, "lane")
        self._scratches = count(1)
        self.out: list[ir.Stmt] = []
        self.notes: dict[str, None] = {}
        self.span = NOWHERE

    # Building the new program.

    def emit(self, *statements: ir.Stmt) -> None:
        self.out += [replace(statement, span=self.span) for statement in statements]

    def note(self, text: str) -> None:
        self.notes[f"line {self.span.line}: {text}"] = None

    def nested(self, fill: Callable[[], None]) -> ir.Body:
        outer, self.out = self.out, []
        try:
            with self.facts.scope():
                fill()
            return tuple(self.out)
        finally:
            self.out = outer

    @contextmanager
    def iterations(self, count: int) -> Iterator[ir.Expr]:
        if count == 1:
            yield ex.ZERO
            return
        var, outer, self.out = self.fresh(interval=(0, count - 1)), self.out, []
        try:
            yield var
        finally:
            body, self.out = tuple(self.out), outer
        self.emit(ir.For(var, ex.ZERO, ex.index(count), ex.ONE, body))

    def scratch(self, dtype: DType, shape: Sequence[int]) -> ir.Region:
        name = f"scratch {next(self._scratches)} for line {self.span.line}"
        return ex.whole(ir.Buffer(name, dtype, tuple(shape), span=self.span))

    def assign(self, region: ir.Region, value: Element) -> None:
        """Give every element of a region a value."""
        indices = tuple(self.fresh() for _ in region.shape)
        store = ir.Store(region.memory, ex.element(region, indices), ex.cast(value(indices), region.dtype))
        self.map(ir.Map(indices, region.shape, (store,)))

    # Statements.

    def planned(self, body: ir.Body) -> ir.Body:
        return self.nested(lambda: self.body(body))

    def body(self, body: ir.Body) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, s: ir.Stmt) -> None:
        self.span = self.span if s.span == NOWHERE else s.span
        match s:
            case ir.Map():
                self.map(s)
            case ir.Store() | ir.Print() | ir.Atomic(old=None):
                self._alone((s,))
            case ir.Atomic(old=ir.Var() as old):
                seen = self._shared_loads(ir.Load(s.memory, s.indices))
                self._alone((replace(s, old=None),))
                self.emit(ir.Assign(old, seen))
            case ir.While() if walk.find(s.condition, ir.Load):
                leave = ir.If(ex.op("not", s.condition), (ir.Break(),))
                self.statement(replace(s, condition=ex.TRUE, body=(leave, *s.body)))
            case _:
                head = self._shared_loads(walk.head(s))
                if isinstance(head, ir.Reduce):
                    self._reduce(head)
                elif isinstance(head, ir.Scan):
                    self._scan(head)
                else:
                    self.other(head, s)

    def other(self, head: ir.Stmt, whole: ir.Stmt) -> None:
        """A statement whose `head` reads no elements, and has lost its bodies."""
        span, bodies = self.span, iter(walk.bodies(whole))
        planned = self.facts.with_bodies(head, lambda _: self.planned(next(bodies)))
        self.span = span
        self.emit(planned)
        self.facts.passed(head)

    def _shared_loads(self, node: walk.T, varying: Sequence[ir.Var] = ()) -> walk.T:
        """Let all three processors read the elements that do not depend on `varying`, while nothing can change them."""
        reads: dict[ir.Load, ir.Var] = {}

        def variable(item: object) -> ir.Var | None:
            if not isinstance(item, ir.Load) or not walk.variables(item).isdisjoint(varying):
                return None
            return reads.setdefault(item, self.fresh(item.dtype))

        node = walk.rewrite(node, variable)
        if reads:
            self.emit(Barrier(), *(ir.Assign(var, load) for load, var in reads.items()), Barrier())
        return node

    def _alone(self, body: ir.Body) -> None:
        self.emit(Barrier(), ir.If(ON_UNPACKER, body), Barrier())

    # Maps.

    def map(self, s: ir.Map) -> None:
        if 0 in s.shape:
            return
        try:
            self.out += self.nested(lambda: self._map_in_steps(s))
        except Unsupported as reason:
            self.note(f"a processor does this element by element, since the vector unit cannot handle {reason}")
            self._alone(walk.as_loops(s))

    def _map_in_steps(self, s: ir.Map) -> None:
        sizes = {index: size for index, size in zip(s.indices, s.shape, strict=True) if size > 1}
        self.facts.enter(s)
        flat = Flattening({index: ex.ZERO for index in s.indices if index not in sizes})
        flat.body(s.body, ex.TRUE)
        for check in flat.checks:  # a failure ends the launch, so it may come first, and once for the indices it uses
            used = [(var, size) for var, size in sizes.items() if var in walk.variables(check)]
            self._alone(walk.loop_nest(used, (check,), check.span))
        stores = tuple(flat.stores.values())
        if not stores:
            return
        if any(held_as(store.memory.dtype).bits > 32 for store in stores):
            raise Unsupported("64-bit results")
        in_page = self._page_indices(stores[0], list(sizes))
        self.emit(Fence(tuple({cast(ir.Local, load.memory): None for load in walk.find(stores, ir.Load)})))
        with ExitStack() as loops:
            fixed = {var: loops.enter_context(self.iterations(n)) for var, n in sizes.items() if var not in in_page}
            stores = self._shared_loads(walk.substitute(stores, fixed), in_page)
            extents = [sizes[index] for index in in_page] or [1]
            lanes, at, counts = self._pages(loops, extents)
            stores = walk.substitute(stores, dict(zip(in_page, at, strict=False)))
            stores = tuple(simplify(_without_shifts(store), self.facts) for store in stores)
            stores = self._shared_loads(stores, lanes.variables)
            sinks = [self._sink(store, lanes, counts, extents, flat.branches) for store in stores]
            self._step(VectorStep(lanes, counts, self.facts, not flat.branches), [x.value for x in stores], [], sinks)

    def _page_indices(self, store: ir.Store, indices: list[ir.Var]) -> list[ir.Var]:
        """The one or two indices to spread over lanes: those that walk along the pages of the result, if any do."""
        axes = local_layout(cast(ir.Local, store.memory).shape).axes
        slopes = [strided(store.indices[axis], indices, self.facts) for axis in axes]
        chosen = [var for each in slopes if each and list(each.strides.values()) == [1] for var in each.strides]
        return chosen if axes and len(set(chosen)) == len(axes) else indices[-2:]

    def _pages(
        self, loops: ExitStack, extents: Sequence[int], folded: int | None = None
    ) -> tuple[PageLanes, list[ir.Expr], Counts]:
        """Loop over the pages of one or two dimensions, except that number `folded` takes one page, in full.

        It gives the lanes, each dimension's index, and how many lanes matter along each.
        """
        variables = [self.fresh() for _ in extents]
        side = PageLanes(variables[0] if len(extents) > 1 else None, variables[-1], 1, 1).side
        used = [side if d == folded else min(extent, side) for d, extent in enumerate(extents)]
        at, counts = [], {}
        for d, (var, extent) in enumerate(zip(variables, extents, strict=True)):
            self.facts.assume(var, Values(0, used[d] - 1))
            start = ex.ZERO if d == folded else ex.mul(loops.enter_context(self.iterations(-(-extent // side))), side)
            at.append(ex.add(start, var))
            counts[var] = ex.minimum(ex.sub(extent, start), side) if extent % side and d != folded else ex.index(side)
        if len(extents) > 1:
            return PageLanes(variables[0], variables[1], *used), at, counts
        return PageLanes(None, variables[0], 1, used[0]), at, counts

    def _sink(self, store: ir.Store, lanes: PageLanes, counts: Counts, extents: list[int], branches: bool) -> Sink:
        memory = cast(ir.Local, store.memory)
        page = matching_page(memory, store.indices, lanes, self.facts)
        if page and not page.transposed and not store.guarded:
            # The rest of a last page may be overwritten only if it is padding.
            ends = zip(local_layout(memory.shape).axes, extents, strict=True)
            if all(n % lanes.side == 0 or n == memory.shape[axis] for axis, n in ends):
                if not branches or self.facts.inside(page.at, memory.shape) == ex.TRUE:
                    return page
        if branches or walk.find(store.indices, ir.Load):
            raise Unsupported("a store that depends on data or on a condition, and is not of whole tiles")
        run = runs.longest(ir.Load(memory, store.indices), lanes.column, counts, self.facts)
        if lanes.row and run == 1:
            self.note(f"`{memory.name}` is written element by element, since the elements are not whole tiles")
        return Scatter(memory, store.indices, store.guarded, lanes.element, tuple(counts.items()), run)

    def _step(
        self, step: VectorStep, values: Sequence[ir.Expr], then: Sequence[ir.Stmt], sinks: Sequence[Sink]
    ) -> None:
        while True:
            try:
                self.emit(*step.statements(values), *then, Close(tuple(sinks)))
                break
            except Crowded:
                alone = (load for load in step.rearranged if len(set(walk.find(tuple(values), ir.Load))) > 1)
                if (part := _half(values, step.lanes) or next(alone, None)) is None:
                    raise
                values = self._set_aside(part, values, step)
                step = VectorStep(step.lanes, step.counts, self.facts, step.trusted)
        for what in step.slow:
            self.note(f"a processor prepares {what}, element by element")

    def _set_aside(self, part: ir.Expr, values: Sequence[ir.Expr], step: VectorStep) -> Sequence[ir.Expr]:
        """Compute part of some values in a step of its own, and give them with a read of its page in its place."""
        lanes, dtype = step.lanes, part.dtype.widened
        page = self.scratch(dtype, (TILE, TILE) if lanes.row else (lanes.side,))
        own = VectorStep(lanes, step.counts, self.facts, step.trusted)
        self._step(own, [ex.cast(part, dtype)], [], [Page(local(page), page.origin)])
        self.emit(Fence((local(page),)))
        kept = read(page, lanes.variables, part.dtype)
        return walk.rewrite(tuple(values), lambda node: kept if node is part else None)

    # Reductions and scans.

    def _reduce(self, s: ir.Reduce) -> None:
        dtype, combine = s.dst.dtype.widened, partial(ex.op, s.op)
        total = s.dst if s.dst.dtype is dtype and not s.accumulate else self.scratch(dtype, s.dst.shape)
        try:
            self.out += self.nested(lambda: self._fold(s, total))
        except Unsupported:
            self.assign(total, lambda _: ex.const(identity(s.op, dtype), dtype))
            with self.iterations(s.src.shape[s.axis]) as k:
                self.assign(total, lambda at: combine(read(total, at, dtype), read(s.src, _with(at, s.axis, k), dtype)))
        if s.accumulate:
            self.assign(s.dst, lambda at: combine(read(s.dst, at, dtype), read(total, at, dtype)))
        elif total is not s.dst:
            self.assign(s.dst, lambda at: read(total, at, dtype))

    def _fold(self, s: ir.Reduce, total: ir.Region) -> None:
        """Combine the pages along the axis element for element, and then the elements of the last one."""
        src, dtype, layout = s.src, total.dtype, local_layout(local(s.src).shape)
        in_page = [src.axes.index(axis) for axis in layout.axes if src.extents[axis] > 1]
        if s.axis not in in_page or dtype.bits > 32 or 0 in src.shape:
            raise Unsupported("this reduction")
        # Truths are folded as the integers that they are held as.
        work = held_as(dtype) if dtype is bool_ else dtype
        self.emit(Fence((local(src),)))
        with ExitStack() as loops:
            at = [ex.ZERO if d in in_page else loops.enter_context(self.iterations(n)) for d, n in enumerate(src.shape)]
            folded = in_page.index(s.axis)
            lanes, inner, counts = self._pages(loops, [src.shape[d] for d in in_page], folded)
            for d, index in zip(in_page, inner, strict=True):
                at[d] = index
            length, side = src.shape[s.axis], lanes.side

            def part(page: int | ir.Expr) -> ir.Expr:
                index = ex.add(ex.mul(page, side), at[s.axis])
                value = read(src, [index if d == s.axis else x for d, x in enumerate(at)], dtype)
                return ex.where(self.facts.le(index, length - 1), value, ex.const(identity(s.op, dtype), dtype))

            def step(parts: list[ir.Expr], then: Sequence[ir.Stmt], sink: Sink) -> None:
                value = ex.cast(reduce(lambda a, b: ex.op(s.op, a, b), parts), work)
                self._step(VectorStep(lanes, counts, self.facts), [value], then, [sink])

            pages = -(-length // side)
            rounds = (pages - 1) // _PAGES_AT_ONCE
            last = [part(page) for page in range(rounds * _PAGES_AT_ONCE, pages)]
            if rounds:
                running = self.scratch(dtype, (TILE, TILE) if lanes.row else (side,))
                sink = Page(local(running), running.origin)
                step(last, [], sink)
                last = [read(running, lanes.variables, dtype)]
                with self.iterations(rounds) as iteration:
                    self.emit(Fence((sink.memory,)))
                    first = ex.mul(iteration, _PAGES_AT_ONCE)
                    step([*last, *(part(ex.add(first, n)) for n in range(_PAGES_AT_ONCE))], [], sink)
                self.emit(Fence((sink.memory,)))
            ways = (folded == 1,) if lanes.row else (True, False)
            gone = lanes.variables[folded]
            indices = ex.element(total, [x for d, x in enumerate(at) if d != s.axis])
            left = tuple((var, count) for var, count in counts.items() if var != gone)
            scatter = Scatter(local(total), indices, False, walk.substitute(lanes.element, {gone: ex.ZERO}), left)
            step(last, [sweep for across in ways for sweep in fold(s.op, work, lanes, across)], scatter)

    def _scan(self, s: ir.Scan) -> None:
        self.note("a processor does the scan element by element")
        dtype, length = s.dst.dtype.widened, s.src.shape[s.axis]

        def lines() -> None:
            with ExitStack() as loops:
                others = [loops.enter_context(self.iterations(n)) for d, n in enumerate(s.src.shape) if d != s.axis]
                total = self.fresh(dtype)
                self.emit(ir.Assign(total, ex.const(identity(s.op, dtype), dtype)))
                with self.iterations(length) as iteration:
                    at = _with(others, s.axis, ex.sub(length - 1, iteration) if s.reverse else iteration)
                    self.emit(ir.Assign(total, ex.op(s.op, total, read(s.src, at, dtype))))
                    self.emit(ir.Store(s.dst.memory, ex.element(s.dst, at), ex.cast(total, s.dst.dtype)))

        self._alone(self.nested(lines))


def _with(indices: Sequence[ir.Expr], axis: int, index: ir.Expr) -> list[ir.Expr]:
    return [*indices[:axis], index, *indices[axis:]]


def _without_shifts(store: ir.Store) -> ir.Store:
    """Indices with their shifts and masks as the arithmetic that `simplify` knows."""

    def plain(node: object) -> ir.Expr | None:
        if not isinstance(node, ir.Op) or node.dtype is not int64 or (known := ex.constant(node.args[-1])) is None:
            return None
        if node.name in ("shl", "shr") and 0 <= known < 32:
            return (ex.mul if node.name == "shl" else ex.floordiv)(node.args[0], 1 << known)
        is_mask = node.name == "and" and 0 < known < 1 << 32 and (known + 1).bit_count() == 1
        return ex.mod(node.args[0], known + 1) if is_mask else None

    return walk.rewrite(store, plain)


def _half(values: Sequence[ir.Expr], lanes: PageLanes) -> ir.Expr | None:
    """The part of some values with the most reads that are likely to fit one step, if it has more than one."""
    reads: dict[int, tuple[ir.Expr, frozenset[int]]] = {}
    numbers: dict[ir.Expr, int] = {}

    def visit(node: ir.Expr) -> frozenset[int]:
        if id(node) not in reads:
            if isinstance(node, ir.Load | ir.Var) and node not in lanes.variables:
                reads[id(node)] = node, frozenset([numbers.setdefault(node, len(numbers))])
            else:
                reads[id(node)] = node, frozenset[int]().union(*map(visit, walk.operands(node)))
        return reads[id(node)][1]

    limit = min(len(frozenset[int]().union(*map(visit, values))) - 1, _READS_AT_ONCE)
    parts = [(node, found) for node, found in reads.values() if 1 < len(found) <= limit and node.dtype.bits <= 32]
    return max(reversed(parts), key=lambda part: len(part[1]))[0] if parts else None
