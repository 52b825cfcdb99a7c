"""Where a compute program uses its buffers, and what each use asks of a buffer that is to stay in registers."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from corelane.codegen.cuda import subscripts
from corelane.codegen.cuda.subscripts import Subscript
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.packed_products import PlaneProduct

Dimensions = tuple[int | None, ...]  # for each axis of a buffer, the statement's dimension along it
SUBSCRIPTED = "it is indexed by more than a loop's own indices"


@dataclass
class Site:
    """A statement's index space, and the buffers that it could use as registers."""

    statement: ir.Stmt | None  # None stands for a buffer's own space, in case no statement has that
    shape: tuple[int, ...]
    uses: list[tuple[ir.Buffer, Dimensions]]
    views: list[tuple[ir.Buffer, list[Subscript]]] = field(default_factory=list)  # with other subscripts

    def axes(self) -> list[tuple[ir.Buffer, int, int]]:
        """Each long axis of the buffers in `uses`, with the dimension along it."""
        return [(b, axis, d) for b, dimensions in self.uses for axis, d in enumerate(dimensions) if d is not None]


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


class Survey:
    """Finds the sites, and the buffers whose elements are reached in ways that registers cannot be."""

    def __init__(self, body: ir.Body) -> None:
        self.sites: list[Site] = []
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

    @property
    def viewed(self) -> dict[ir.Buffer, str]:
        """Those that only some layouts of registers serve."""
        return {b: SUBSCRIPTED for site in self.sites for b, _ in site.views if b not in self.in_memory}

    def sites_without(self, in_memory: Container[ir.Buffer]) -> list[Site]:
        found = []
        for site in self.sites:
            uses = [use for use in site.uses if use[0] not in in_memory]
            found.append(Site(site.statement, site.shape, uses, [v for v in site.views if v[0] not in in_memory]))
        for buffer in dict.fromkeys(buffer for site in found for buffer, _ in site.views):
            own = tuple(axis if size > 1 else None for axis, size in enumerate(buffer.shape))
            found.append(Site(None, buffer.shape, [(buffer, own)]))
        return found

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
                self.sites.append(Site(statement, statement.src.shape, uses))
            case ir.Matmul():
                self._refuse(statement.b.memory, "it is the right operand of a product")
            case ir.Atomic():
                self._refuse(statement.memory, "an atomic acts on it")
            case PlaneProduct():
                for region in regions:
                    self._refuse(region.memory, "tensor cores multiply by packed weights there")
            case ir.TargetStatement():
                pass
            case _:
                for region in regions:
                    self._refuse(region.memory, "it is scanned or printed")

    def _map(self, statement: ir.Map) -> None:
        site = Site(statement, statement.shape, [])
        long, formulas = (
            {d for d, size in enumerate(statement.shape) if size != 1},
            subscripts.index_formulas(statement),
        )
        for access in element_accesses(statement):
            if not isinstance(buffer := access.memory, ir.Buffer):
                continue
            found = subscripts.of(statement, access, formulas)
            used = [d for subscript in found or () for d in subscript.weights]
            if found is None or len(set(used)) < len(used) or (isinstance(access, ir.Store) and long != set(used)):
                self._refuse(buffer, SUBSCRIPTED)
            elif (dimensions := _dimensions(statement, buffer, found)) is None:
                site.views.append((buffer, found))
            else:
                site.uses.append((buffer, dimensions))
        for atomic in walk.find(statement.body, ir.Atomic):
            self._refuse(atomic.memory, "an atomic acts on it")
        self.sites.append(site)


def needed_in_memory(statement: ir.Stmt) -> list[ir.Buffer]:
    """The buffers that a statement itself uses in a way that not every layout of registers serves."""
    survey = Survey((statement if isinstance(statement, ir.Map) else walk.head(statement),))
    return [*survey.in_memory, *survey.viewed]


def _dimensions(statement: ir.Map, buffer: ir.Buffer, found: list[Subscript]) -> Dimensions | None:
    """If the subscripts are the map's own indices, and cover the buffer."""
    dimensions = tuple(next(iter(subscript.weights), None) for subscript in found)
    return dimensions if buffer.shape == tuple(1 if d is None else statement.shape[d] for d in dimensions) else None


class Spans:
    """Threads may differ only within the first so many elements of an axis, if subscripts are to stay in a thread."""

    def __init__(self, sites: list[Site]) -> None:
        self._of: dict[tuple[ir.Buffer, int], int] = {}
        for site in sites:
            for buffer, found in site.views:
                for axis, subscript in enumerate(found):
                    self._narrow(buffer, axis, subscript.span(site.shape))
        before: dict[tuple[ir.Buffer, int], int] = {}
        while before != self._of:
            before = dict(self._of)
            for site in sites:
                spans = self.of(site)
                for buffer, axis, d in site.axes():
                    self._narrow(buffer, axis, spans[d])

    def _narrow(self, buffer: ir.Buffer, axis: int, span: int) -> None:
        self._of[buffer, axis] = min(self._of.get((buffer, axis), span), span)

    def of(self, site: Site) -> list[int]:
        spans = list(site.shape)
        for buffer, axis, d in site.axes():
            spans[d] = min(spans[d], self._of.get((buffer, axis), spans[d]))
        return spans
