"""Proves a long launch without stepping all of it, by taking apart what repeats and what does not.

Synchronisation repeats. It is checked for one iteration of each loop (see `lockstep`), or else until it recurs (see
`recurrence`). Addresses do not repeat. The accesses to written tensors are all listed, and must not need any ordering
between threads. This can fail where the full check succeeds, but never the other way round.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from corelane.dataflow import ir, stepping
from corelane.dataflow.analysis.dependence import Dependence, Leaf, constant_iterations, iteration_count
from corelane.dataflow.analysis.slices import sliced
from corelane.dataflow.checker.analysis import Analysis
from corelane.dataflow.checker.boxes import MODES, collide
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Findings, Inconclusive
from corelane.dataflow.checker.lockstep import single_iteration
from corelane.dataflow.checker.recurrence import SkippingMachine
from corelane.dataflow.checker.sharing import check_shared_loads
from corelane.dataflow.checker.tensors import ByteLayout, Coverage, contended
from corelane.dataflow.checker.unrolling import LANES_PER_EVENT, Array, unroll
from corelane.dataflow.errors import Error
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.stepping.footprints import Footprint, footprints
from corelane.dataflow.stepping.machine import Machine, threads_of
from corelane.dataflow.stepping.translation import Scalars


@dataclass
class Summary:
    """Its methods raise Inconclusive where there is no proof this way."""

    kernel: ir.Kernel
    launch: ir.Launch
    scalars: Scalars
    layouts: Mapping[ir.Tensor, ByteLayout]
    coverage: Coverage
    budget: Budget

    def prove(self) -> list[str]:
        """Give the warnings. A fault that is raised is a real one, but its counts leave out the skipped iterations."""
        everything, tensors = tuple(p.body for p in self.launch.programs), contended(self.launch, self.layouts)
        if any(walk.find(everything, kind) for kind in (ir.SlotNumber, ir.Rebind)):
            raise Inconclusive("blocks are chosen by number")
        if any(load.src.memory in tensors for load in walk.find(everything, ir.SharedLoad)):
            raise Inconclusive("a shared load reads what the launch writes")
        try:
            findings = self.in_lockstep()
        except (Inconclusive, Error):
            findings = self.by_recurrence()
        self.keep_apart(tensors)
        return list(findings.warnings.values())

    # Synchronisation.

    def in_lockstep(self) -> Findings:
        once = single_iteration(self.launch, self.kernel.scalars)
        findings = self.skipping(once, [frozenset((*walk.find(p.body, ir.Var), *HERE)) for p in once.programs])
        check_shared_loads(self.launch, self.kernel.scalars, self.scalars, self.budget, in_order=True)
        return findings

    def by_recurrence(self) -> Findings:
        hidden = [_steady_counters(program.body) for program in self.launch.programs]
        programs = tuple(
            replace(program, body=_merged(program.body, Dependence(program.body, counters)))
            for program, counters in zip(self.launch.programs, hidden, strict=True)
        )
        findings = self.skipping(replace(self.launch, programs=programs), hidden)
        check_shared_loads(self.launch, self.kernel.scalars, self.scalars, self.budget, in_order=False)
        return findings

    def skipping(self, launch: ir.Launch, hidden: Sequence[frozenset[Leaf]]) -> Findings:
        findings = Findings(None, None)
        with self.budget.metering(SkippingMachine(launch, self.kernel.scalars, self.scalars, hidden)) as machine:
            machine.analyse(findings)
        return findings

    # Addresses.

    def keep_apart(self, tensors: frozenset[ir.Tensor]) -> None:
        offers = (s for s in walk.launch_statements(self.launch) if isinstance(s, ir.Send | ir.Receive))
        if any(not tensors.isdisjoint(walk.reads(s) + walk.writes(s)) for s in offers):
            raise Inconclusive("a pipe reaches what the launch writes")
        if tensors:
            alone = sliced(self.launch, lambda s: not tensors.isdisjoint(walk.reads(s) + walk.writes(s)))
            try:
                self.compare_boxes(alone, tensors)
            except Inconclusive:
                self.step_accesses(alone, tensors)

    def compare_boxes(self, launch: ir.Launch, tensors: frozenset[ir.Tensor]) -> None:
        """Show that no element is written by one thread or transfer and touched by another."""
        views = {self.layouts[tensor] for tensor in tensors}
        if len({view.memory for view in views}) < len(views) or not all(v.shape and v.is_injective() for v in views):
            raise Inconclusive("tensors overlap")
        touched: dict[ir.Stmt, list[Footprint]] = {}

        def wanted(s: ir.Stmt, dependence: Dependence) -> Sequence[ir.Expr] | None:
            if any(isinstance(each, ir.Copy) and each.transfer for each in walk.statements([s]) if each is not s):
                raise Inconclusive("data decides whether a copy is started")
            touched[s] = [footprint for footprint in footprints(s, dependence) if footprint.memory in tensors]
            return [n for footprint in touched[s] for n in (*footprint.origin, *footprint.extents)] or None

        parts: dict[ByteLayout, list[tuple[Array, Array, Array]]] = {view: [] for view in views}
        cores = launch.grid[0] * launch.grid[1]
        transfers = cores * len(launch.programs)  # the owners below this are threads
        for n, program in enumerate(launch.programs):
            for found in unroll(program.body, launch.grid, self.kernel.scalars, self.scalars, wanted, self.budget):
                s, owners, numbers = found.statement, found.core + n * cores, iter(found.numbers)
                if isinstance(s, ir.Copy) and s.transfer is not None:
                    owners, transfers = transfers + np.arange(len(owners)), transfers + len(owners)
                for footprint in touched[s]:
                    assert isinstance(footprint.memory, ir.Tensor)
                    self.budget.spend(len(owners) // LANES_PER_EVENT * 2)
                    view = self.layouts[footprint.memory]
                    origin, extents = (np.stack([next(numbers) for _ in view.shape], axis=1) for _ in range(2))
                    corners = np.clip(np.stack([origin, origin + extents], axis=1), 0, view.shape)
                    some = (corners[:, 0] < corners[:, 1]).all(axis=1)
                    parts[view].append((corners[some], owners[some], np.full(some.sum(), MODES.index(footprint.mode))))
                    self.coverage.note_all(footprint.memory, corners[some], s.span)
        for view, found_parts in parts.items():
            if any(len(corners) for corners, _, _ in found_parts):
                corners, owners, modes = map(np.concatenate, zip(*found_parts, strict=True))
                if collide(corners, view.shape, owners, modes, self.budget):
                    raise Inconclusive("accesses need ordering")

    def step_accesses(self, launch: ir.Launch, tensors: frozenset[ir.Tensor]) -> None:
        """The slower way, which follows any loop and knows when a transfer has been waited for."""
        threads = threads_of(launch)
        streams = stepping.streams(self.kernel, threads, self.scalars, None, tensors)
        with self.budget.metering(Machine(launch, threads, streams)) as machine:
            analysis = Analysis(machine, Findings(None, None), self.layouts, self.coverage, set(), with_locals=False)
            try:
                analysis.feed(machine.run())
            except Error as error:
                raise Inconclusive(error.message) from None  # the orderings that were left out may well rule it out


def _can_hide(body: ir.Body, hidden: Iterable[Leaf]) -> bool:
    """Whether synchronisation, and where transfers land in local memory, are the same whatever these values are."""
    dependence = Dependence(body, hidden)
    for s in walk.statements(body):
        if dependence.obstacle(s):
            return False
        if isinstance(s, ir.Copy | ir.Send | ir.Receive | ir.SharedLoad):
            places = (
                at for region, _ in walk.regions(s) if not isinstance(region.memory, ir.Tensor) for at in region.origin
            )
            if any(dependence.on_data(at) and not Dependence(body).on_data(at) for at in places):
                return False
    return True


def _steady_counters(body: ir.Body) -> frozenset[Leaf]:
    counters = [s.var for s in walk.statements(body) if isinstance(s, ir.For)]
    return frozenset(counters if _can_hide(body, counters) else (v for v in counters if _can_hide(body, [v])))


def _merged(body: ir.Body, dependence: Dependence) -> ir.Body:
    """With each nest of loops whose counters are hidden made one loop, which comes round sooner."""
    result = []
    for s in body:
        if isinstance(s, ir.Map) or dependence.is_opaque(s):
            result.append(s)
            continue
        s = walk.with_bodies(s, lambda inner: _merged(inner, dependence))
        if isinstance(s, ir.For) and s.body and isinstance(inner := s.body[-1], ir.For):
            steps = all(
                isinstance(each, ir.Assign) and each.var in dependence.unknown and not walk.reads(each)
                for each in s.body[:-1]
            )
            iterations = [
                iteration_count(constant_iterations(loop) or range(0))
                for loop in (s, inner)
                if loop.var in dependence.unknown
            ]
            if (
                steps
                and len(iterations) == 2
                and 0 < iterations[0] * iterations[1] < 1 << 62
                and not walk.escapes(inner.body)
            ):
                stop = ex.index(iterations[0] * iterations[1])
                s = replace(inner, start=ex.ZERO, stop=stop, step=ex.ONE, body=s.body[:-1] + inner.body)
        result.append(s)
    return tuple(result)
