"""Register promotion and layout inference: which buffers live in registers, and each block statement's layout.

Matrix products fix their own layouts, which spread to the maps and reductions that share buffers with them. What is
left gets a layout for coalesced access. A buffer that would need two layouts, or too many registers, goes to memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from corelane.codegen.cuda import layouts
from corelane.codegen.cuda.layouts import LayoutAxis, RegisterLayout
from corelane.codegen.cuda.products import MatmulPlan
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

Dimensions = tuple[int | None, ...]  # for each axis of a buffer, the statement's dimension along it
_MOST_UNROLLED = 256  # elements a thread, in one statement


@dataclass
class _Site:
    """A statement's index space, and the buffers that it could use as registers."""

    statement: ir.Stmt
    shape: tuple[int, ...]
    uses: list[tuple[ir.Buffer, Dimensions]]


@dataclass
class Fragments:
    registers: dict[ir.Buffer, RegisterLayout] = field(default_factory=dict)
    layouts: dict[ir.Stmt, RegisterLayout] = field(default_factory=dict)
    products: dict[ir.Matmul, MatmulPlan] = field(default_factory=dict)
    in_memory: dict[ir.Buffer, str] = field(default_factory=dict)  # with the reason
    peak: int = 0  # the most registers that buffers take at once


class _DemotedError(Exception):
    def __init__(self, buffer: ir.Buffer, reason: str) -> None:
        self.buffer, self.reason = buffer, reason


def is_packed(buffer: ir.Buffer, layout: RegisterLayout) -> bool:
    """Whether neighbouring 16-bit elements share a register."""
    last = next((axis for axis in reversed(layout) if axis.size > 1), None)
    return buffer.dtype.bits == 16 and last is not None and layouts.neighbours(last) % 2 == 0


def _cost(buffer: ir.Buffer, layout: RegisterLayout) -> int:
    return layouts.count(layout) * max(buffer.dtype.itemsize, 2 if is_packed(buffer, layout) else 4) // 4


def outside_maps(body: ir.Body) -> Iterator[ir.Stmt]:
    for statement in body:
        yield statement
        if not isinstance(statement, ir.Map):
            for inner in walk.bodies(statement):
                yield from outside_maps(inner)


def element_accesses(statement: ir.Stmt) -> list[ir.Load | ir.Store]:
    return [*walk.find(statement, ir.Load), *walk.find(statement, ir.Store)]


def region_dimensions(region: ir.Region, dimensions: list[int]) -> Dimensions:
    along = dict(zip(region.axes, dimensions, strict=True))
    return tuple(along.get(axis) if size != 1 else None for axis, size in enumerate(region.memory.shape))


class _Survey:
    """Finds the sites, and the buffers whose elements are reached in ways that registers cannot be."""

    def __init__(self, body: ir.Body) -> None:
        self.sites: list[_Site] = []
        self.in_memory: dict[ir.Buffer, str] = {}
        for statement in outside_maps(body):
            if isinstance(statement, ir.Map):
                self._map(statement)
                continue
            for access in element_accesses(walk.head(statement)):
                if isinstance(buffer := access.memory, ir.Buffer):
                    if math.prod(buffer.shape) != 1 or set(access.indices) - {ex.ZERO}:
                        self._refuse(buffer, "single elements of it are used")
            self._other(statement)

    def _refuse(self, memory: ir.Memory, reason: str) -> None:
        if isinstance(memory, ir.Buffer):
            self.in_memory.setdefault(memory, reason)

    def _other(self, statement: ir.Stmt) -> None:
        regions = walk.find(statement, ir.Region, nested=False)
        for region in regions:
            if not region.is_whole:
                self._refuse(region.memory, "a part of it is used")
        match statement:
            case ir.Reduce():
                every = list(range(len(statement.src.shape)))
                ends = (statement.src, every), (statement.dst, [d for d in every if d != statement.axis])
                uses = [(r.memory, region_dimensions(r, d)) for r, d in ends if isinstance(r.memory, ir.Buffer)]
                self.sites.append(_Site(statement, statement.src.shape, uses))
            case ir.Matmul():
                self._refuse(statement.b.memory, "it is the right operand of a product")
            case ir.Atomic():
                self._refuse(statement.memory, "an atomic acts on it")
            case ir.TargetStatement():
                for region in regions:
                    self._refuse(region.memory, "tensor cores multiply by packed weights there")
            case _:
                for region in regions:
                    self._refuse(region.memory, "it is scanned or printed")

    def _map(self, statement: ir.Map) -> None:
        site = _Site(statement, statement.shape, [])
        long = {d for d, size in enumerate(statement.shape) if size != 1}
        for access in element_accesses(statement):
            if not isinstance(buffer := access.memory, ir.Buffer):
                continue
            dimensions = _dimensions(statement, buffer, access.indices)
            if dimensions is None or (isinstance(access, ir.Store) and not long <= set(dimensions)):
                self._refuse(buffer, "it is indexed by more than a loop's own indices")
            else:
                site.uses.append((buffer, dimensions))
        for atomic in walk.find(statement.body, ir.Atomic):
            self._refuse(atomic.memory, "an atomic acts on it")
        self.sites.append(site)


def needed_in_memory(statement: ir.Stmt) -> list[ir.Buffer]:
    """The buffers that a statement itself uses in a way that no layout of registers serves."""
    return list(_Survey((statement if isinstance(statement, ir.Map) else walk.head(statement),)).in_memory)


def _dimensions(statement: ir.Map, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Dimensions | None:
    found: list[int | None] = []
    for index, size in zip(indices, buffer.shape, strict=True):
        d = statement.indices.index(index) if index in statement.indices else None
        if (statement.shape[d] != size or d in found) if d is not None else (index != ex.ZERO or size != 1):
            return None
        found.append(d if size != 1 else None)
    return tuple(found)


def assign(
    body: ir.Body, threads: int, budget: int, run: int, choose: Callable[[ir.Matmul, bool], MatmulPlan]
) -> Fragments:
    """`budget` is in registers a thread. `choose` is told whether the product's result is in registers."""
    survey = _Survey(body)
    lives = _lifetimes(body)
    while True:
        try:
            attempt = _Attempt(threads, run, survey.in_memory)
            attempt.products([s for s in outside_maps(body) if isinstance(s, ir.Matmul)], choose)
            attempt.spread(survey.sites)
            attempt.fit(lives, budget)
            return attempt.result
        except _DemotedError as demoted:
            survey.in_memory[demoted.buffer] = demoted.reason


def _lifetimes(body: ir.Body) -> dict[ir.Buffer, range]:
    """Roughly when each buffer holds values, counted in statements."""
    order = list(outside_maps(body))
    mentions: dict[ir.Buffer, list[int]] = {}
    for n, statement in enumerate(order):
        for buffer in walk.find(statement, ir.Buffer, nested=isinstance(statement, ir.Map)):
            mentions.setdefault(buffer, []).append(n)
    loops = [(n, n + len(list(outside_maps(s.body)))) for n, s in enumerate(order) if isinstance(s, ir.For | ir.While)]
    lives = {}
    for buffer, (first, *rest) in mentions.items():
        last = max([first + 1, *rest])
        lives[buffer] = range(first, max([last, *(end + 1 for start, end in loops if first < start < last <= end)]))
    return lives


class _Attempt:
    def __init__(self, threads: int, run: int, in_memory: dict[ir.Buffer, str]) -> None:
        self.threads, self.run = threads, run
        self.result = Fragments(in_memory=in_memory)
        self.accumulators: set[ir.Memory] = set()

    def _is_candidate(self, memory: ir.Memory) -> bool:
        return isinstance(memory, ir.Buffer) and memory not in self.result.in_memory

    def _bind(self, buffer: ir.Memory, dimensions: Dimensions, layout: RegisterLayout) -> None:
        assert isinstance(buffer, ir.Buffer)
        wanted = tuple(layouts.trivial(self.threads) if d is None else layout[d] for d in dimensions)
        if self.result.registers.setdefault(buffer, wanted) != wanted:
            raise _DemotedError(buffer, "its uses want different layouts")

    def products(self, statements: list[ir.Matmul], choose: Callable[[ir.Matmul, bool], MatmulPlan]) -> None:
        for statement in statements:
            dst = statement.dst
            product = self.result.products[statement] = choose(statement, self._is_candidate(dst.memory))
            self.result.layouts[statement] = product.layout
            if self._is_candidate(dst.memory):
                self._bind(dst.memory, region_dimensions(dst, [0, 1]), product.layout)
                self.accumulators.add(dst.memory)
        for statement in statements:
            a, product = statement.a, self.result.products[statement]
            if isinstance(a.memory, ir.Buffer) and self._is_candidate(a.memory):
                whole_rows = product.layout[0].size == a.shape[0]
                if product.method == "fma" or a.dtype.bits != 16 or a.axes[0] > a.axes[1] or not whole_rows:
                    raise _DemotedError(a.memory, "a product needs it in memory")
                self._bind(a.memory, region_dimensions(a, [0, 1]), layouts.left_operand(product.layout[0], a.shape[1]))

    def spread(self, sites: list[_Site]) -> None:
        waiting = sorted(sites, key=lambda site: -math.prod(site.shape))
        while waiting:
            site = next((site for site in waiting if self._is_settled(site)), waiting[0])
            waiting = [other for other in waiting if other is not site]
            layout = self.result.layouts[site.statement] = self._layout(site)
            uses = [(buffer, dimensions) for buffer, dimensions in site.uses if self._is_candidate(buffer)]
            for buffer, dimensions in uses:
                self._bind(buffer, dimensions, layout)
            unrolled = {d for _, dimensions in uses for d in dimensions if d is not None}
            if layouts.count(tuple(layout[d] for d in unrolled)) > _MOST_UNROLLED:
                raise _DemotedError(max((b for b, _ in uses), key=lambda b: b.nbytes), "it is too large for registers")
            if isinstance(site.statement, ir.Map) and layouts.spare_digits(layout, self.threads):
                self._check_repeatable(site.statement)

    def _is_settled(self, site: _Site) -> bool:
        fixed = {d for buffer, dimensions in site.uses if buffer in self.result.registers for d in dimensions}
        return all(size == 1 or d in fixed for d, size in enumerate(site.shape))

    def _layout(self, site: _Site) -> RegisterLayout:
        given: list[LayoutAxis | None] = [None] * len(site.shape)
        placed = [use for use in site.uses if use[0] in self.result.registers]
        for buffer, dimensions in sorted(placed, key=lambda use: (use[0] not in self.accumulators, -use[0].nbytes)):
            for d, axis in zip(dimensions, self.result.registers[buffer], strict=True):
                if d is not None and given[d] != axis:
                    if given[d] or set(layouts.used_digits([axis])) & set(layouts.used_digits(given)):
                        raise _DemotedError(buffer, "its uses want different layouts")
                    given[d] = axis
        return layouts.blocked(site.shape, self.threads, self.run, given)

    def _check_repeatable(self, statement: ir.Map) -> None:
        """Every thread with a copy of a register runs the map, so that must not show in memory."""
        written, read = effects.written(statement.body), effects.read(statement.body)
        kept = [memory for memory in written if isinstance(memory, ir.Buffer) and self._is_candidate(memory)]
        others = written - set(kept)
        # Tensors may alias each other, and so may slots.
        feeds_back = any(a is b or type(a) is type(b) is not ir.Buffer for a in others for b in read)
        if kept and feeds_back:
            raise _DemotedError(min(kept, key=lambda b: b.name), "a small loop writes it and updates memory too")

    def fit(self, lives: dict[ir.Buffer, range], budget: int) -> None:
        registers = self.result.registers
        for buffer in lives:
            if buffer not in registers and self._is_candidate(buffer):  # it has one element, used outside maps
                self._bind(buffer, (None,) * len(buffer.shape), ())
        costs = {buffer: _cost(buffer, layout) for buffer, layout in registers.items()}
        for moment in sorted({lives[buffer].start for buffer in registers}):
            live = [buffer for buffer in registers if moment in lives[buffer]]
            total = sum(costs[buffer] for buffer in live)
            self.result.peak = max(self.result.peak, total)
            if total > budget:
                hopeless = sum(costs[buffer] for buffer in live if buffer in self.accumulators) > budget
                victim = max(live, key=lambda b: ((b in self.accumulators) == hopeless and costs[b] > 4, costs[b]))
                enough = (b for b in live if hopeless and b in self.accumulators and costs[b] >= total - budget)
                raise _DemotedError(min(enough, key=costs.__getitem__, default=victim), "there are too few registers")
