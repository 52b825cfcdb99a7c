"""Register promotion and layout inference: which buffers live in registers, and each block statement's layout.

Matrix products fix their own layouts, which spread to the maps and reductions that share buffers with them. What is
left gets a layout for coalesced access. A buffer that would need two layouts, or too many registers, goes to memory.
One with other subscripts than a map's own indices starts there, and is promoted if that costs no other its place.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from corelane.codegen.cuda import layouts, subscripts
from corelane.codegen.cuda.layouts import LayoutAxis, RegisterLayout
from corelane.codegen.cuda.products import MatmulPlan
from corelane.codegen.cuda.sites import SUBSCRIPTED, Dimensions, Site, Spans, Survey, outside_maps, region_dimensions
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import walk

_MOST_UNROLLED = 256  # elements a thread, in one statement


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


def assign(
    body: ir.Body, threads: int, budget: int, run: int, choose: Callable[[ir.Matmul, bool], MatmulPlan]
) -> Fragments:
    """`budget` is in registers a thread. `choose` is told whether the product's result is in registers."""
    survey, lives = Survey(body), _lifetimes(body)
    matmuls = [s for s in outside_maps(body) if isinstance(s, ir.Matmul)]

    def solved(viewed: dict[ir.Buffer, str]) -> Fragments:
        in_memory = survey.in_memory | viewed
        while True:
            try:
                attempt = _Attempt(threads, run, in_memory, survey)
                attempt.products(matmuls, choose)
                attempt.spread()
                attempt.fit(lives, budget)
                return attempt.result
            except _DemotedError as demoted:
                in_memory[demoted.buffer] = demoted.reason

    best = solved(left := survey.viewed)
    for buffer in survey.viewed:
        trial = solved(fewer := {b: why for b, why in left.items() if b is not buffer})
        if trial.registers.keys() >= {*best.registers, buffer} and _work(trial) <= 2 * _work(best):
            best, left = trial, fewer
    return best


def _work(placed: Fragments) -> int:
    """The elements that a thread visits, which grow where threads cannot share an axis."""
    return sum(layouts.count(layout) for s, layout in placed.layouts.items() if not isinstance(s, ir.Matmul))


def peak(body: ir.Body, registers: dict[ir.Buffer, RegisterLayout]) -> int:
    """The most registers that these buffers take at once."""
    lives = [(life, _cost(b, registers[b])) for b, life in _lifetimes(body).items() if b in registers]
    return max((sum(cost for life, cost in lives if first.start in life) for first, _ in lives), default=0)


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
    def __init__(self, threads: int, run: int, in_memory: dict[ir.Buffer, str], survey: Survey) -> None:
        self.threads, self.run = threads, run
        self.result = Fragments(in_memory=in_memory)
        self.accumulators: set[ir.Memory] = set()
        self.reduced = {site.shape for site in survey.sites if isinstance(site.statement, ir.Reduce)}
        self.sites = survey.sites_without(in_memory)
        self.spans = Spans(self.sites)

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
                if product.method == "fma" or a.dtype.bits == 8 or a.axes[0] > a.axes[1] or not whole_rows:
                    raise _DemotedError(a.memory, "a product needs it in memory")
                wanted = layouts.left_operand(product.layout[0], a.shape[1], a.dtype.bits)
                self._bind(a.memory, region_dimensions(a, [0, 1]), wanted)

    def spread(self) -> None:
        registers, waiting = self.result.registers, sorted(self.sites, key=lambda site: -math.prod(site.shape))
        while waiting:
            ready = [site for site in waiting if all(buffer in registers for buffer, _ in site.views)]
            site = next((site for site in ready if self._is_settled(site)), ready[0])
            waiting = [other for other in waiting if other is not site]
            layout = self._layout(site)
            for buffer, dimensions in site.uses:
                self._bind(buffer, dimensions, layout)
            for buffer, found in site.views:
                if not all(subscripts.reaches(*pair, layout) for pair in zip(found, registers[buffer], strict=True)):
                    raise _DemotedError(buffer, SUBSCRIPTED)
            if layouts.count(tuple(layout[d] for d in self._held(site))) > _MOST_UNROLLED:
                buffers = (buffer for buffer, _ in (*site.uses, *site.views))
                raise _DemotedError(max(buffers, key=lambda b: b.nbytes), "it is too large for registers")
            if site.statement:
                self.result.layouts[site.statement] = layout
            if isinstance(site.statement, ir.Map) and layouts.spare_digits(layout, self.threads):
                self._check_repeatable(site.statement)

    def _held(self, site: Site) -> set[int]:
        """The dimensions along which it uses buffers that have their layouts."""
        used = {d for b, dimensions in site.uses if b in self.result.registers for d in dimensions if d is not None}
        return used | {d for _, found in site.views for subscript in found for d in subscript.weights}

    def _is_settled(self, site: Site) -> bool:
        held = self._held(site)
        return all(size == 1 or d in held for d, size in enumerate(site.shape))

    def _layout(self, site: Site) -> RegisterLayout:
        given: list[LayoutAxis | None] = [None] * len(site.shape)
        placed = [use for use in site.uses if use[0] in self.result.registers]
        for buffer, dimensions in sorted(placed, key=lambda use: (use[0] not in self.accumulators, -use[0].nbytes)):
            for d, axis in zip(dimensions, self.result.registers[buffer], strict=True):
                if d is not None and given[d] != axis:
                    if given[d] or set(layouts.used_digits([axis])) & set(layouts.used_digits(given)):
                        raise _DemotedError(buffer, "its uses want different layouts")
                    given[d] = axis
        for buffer, found in site.views:
            for subscript, whole in zip(found, self.result.registers[buffer], strict=True):
                for d, axis in subscripts.implied(subscript, whole, site.shape):
                    if given[d]:
                        continue
                    clashes = set(layouts.used_digits([axis])) & set(layouts.used_digits(given))
                    if clashes or not (axis == whole or subscripts.is_partition(axis, layouts.radices(self.threads))):
                        raise _DemotedError(buffer, SUBSCRIPTED)
                    given[d] = axis
        spans = self.spans.of(site)
        return layouts.blocked(site.shape, self.threads, self._run(site, spans), given, spans=spans)

    def _run(self, site: Site, spans: list[int]) -> int:
        """Vectors get shorter if that gives idle threads work. But a reduction is quickest within one warp."""
        last = max((d for d, size in enumerate(site.shape) if size > 1), default=None)
        if last is None or spans[last] == 1:
            return self.run
        each = math.prod(spans) // (32 if site.shape in self.reduced else self.threads)
        return min(self.run, 1 << max(each, 1).bit_length() - 1)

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
