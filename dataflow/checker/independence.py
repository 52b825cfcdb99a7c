"""Checks that no iteration of a Map touches an element that another of its iterations writes.

Most Maps show that by the form of their indices. For the others the elements of all iterations are listed in NumPy:
once for any values of the variables around the Map, and if that fails, for each set of values that the program reaches
it with. An iteration that reads what another writes is a fault. Iterations that only overwrite each other are a doubt,
since the tile language allows that, and they may well write one value.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, permutations
from typing import Any, TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Leaf, iteration_count
from corelane.dataflow.checker.arrivals import Inputs, arrivals
from corelane.dataflow.checker.boxes import MODES, contested
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.elements import ElementAccess, Elements, by_memory, elements_of, may_conflict
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.checker.history import VERBS
from corelane.dataflow.checker.tensors import ByteLayout
from corelane.dataflow.checker.unrolling import LANES_PER_EVENT, Array, Iterations
from corelane.dataflow.errors import Error, RaceError
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.stepping import arithmetic
from corelane.dataflow.stepping.events import Event, Site, Thread, Visit
from corelane.dataflow.stepping.machine import ITERATIONS_PER_EVENT, threads_of
from corelane.dataflow.stepping.translation import ITERATIONS, Scalars, Translation
from corelane.dataflow.stepping.wording import place, quote

_MOST_ELEMENTS = 1 << 22  # that are listed for one memory of one Map
_HINT = (
    "The iterations of a parallel loop run in any order, or all at once. Write to another block than the one "
    "that is read, or use an ordinary loop, a reduction or an atomic."
)

Suspects: TypeAlias = dict[ir.Map, list[list[ElementAccess]]]
"""Maps whose iterations are not plainly independent, with the elements of each memory that is in question."""


def suspects(program: ir.Program, aliased: Collection[ir.Tensor], alike: bool = False) -> Suspects:
    """`aliased` tensors may share memory. `alike` says that those that do have the same element at the same indices."""
    memories: dict[ir.Memory, object] = {**dict.fromkeys(aliased, "aliased"), **_rebound(program)}
    found: Suspects = {}
    for loop in walk.statements(program.body):
        if isinstance(loop, ir.Map) and math.prod(loop.shape) > 1:
            elements = elements_of(loop)
            for group in by_memory(elements.found, memories):
                first = group[0]
                comparable = alike or isinstance(first.memory, ir.Slot) or all(e.memory is first.memory for e in group)
                same = comparable and all(each.indices == first.indices for each in group)
                if not (same and elements.separate_iterations(first.indices)):
                    found.setdefault(loop, []).append(group)
    return found


def steering_scalars(program: ir.Program, parameters: Sequence[ir.Var], aliased: Collection[ir.Tensor]) -> set[str]:
    """The scalar parameters that may decide whether the program's Maps are independent."""
    found = suspects(program, aliased)
    return set(arrivals(program, parameters, _inputs(found)).inputs) if found else set()


def _inputs(found: Suspects) -> Inputs:
    return tuple((loop, tuple(elements_of(loop).inputs(chain(*groups)))) for loop, groups in found.items())


def _rebound(program: ir.Program) -> dict[ir.Memory, object]:
    """The handles that may name the same block as another."""
    rings = {s.slot.ring for s in walk.statements(program.body) if isinstance(s, ir.Rebind)}
    return {slot: slot.ring for slot in walk.find(program.body, ir.Slot) if slot.ring in rings} if rings else {}


class Independence:
    """Its methods raise RaceError for a fault, and give the reason for a doubt or else nothing."""

    def __init__(self, layouts: Mapping[ir.Tensor, ByteLayout], budget: Budget) -> None:
        self.layouts, self.budget = layouts, budget
        self.memories: dict[ir.Memory, object] = {tensor: view.memory for tensor, view in layouts.items()}
        self.aliased = [tensor for tensor, view in layouts.items() if view.memory is not tensor]
        self.alike = len({layouts[t] for t in self.aliased}) == len({layouts[t].memory for t in self.aliased})

    def of_launch(self, launch: ir.Launch, parameters: Sequence[ir.Var], scalars: Scalars) -> str:
        reason = ""
        for program in launch.programs:
            found = self._unexplained(program)
            if not found:
                continue
            translation, seen = arrivals(program, parameters, _inputs(found)), set[object]()
            for thread in (thread for thread in threads_of(launch) if thread.program is program):
                for loop, values, sure in self._run(translation, thread, scalars):
                    if (key := (loop, repr(values), sure)) in seen:
                        continue
                    seen.add(key)
                    for group in found[loop]:
                        doubt = self._compare_listed(elements_of(loop), group, values, sure, thread)
                        reason = reason or doubt
        return reason

    def of_event(self, event: Event) -> str:
        """For a Map that was run with data, and whose visits were recorded."""
        groups: dict[object, list[Visit]] = {}
        for access in event.accesses:
            if (visit := access.visit) is not None:
                memory = access.memory
                shared = (memory.ring, access.block) if isinstance(memory, ir.Slot) else self.memories.get(memory)
                groups.setdefault(shared or memory, []).append(visit)
        doubts = [
            self._compare(event.statement, group, event.thread) for group in groups.values() if may_conflict(group)
        ]
        return next(filter(None, doubts), "")

    def _unexplained(self, program: ir.Program) -> Suspects:
        """The suspects that may conflict for some values of the variables around them."""
        memories: dict[ir.Memory, object] = {**self.memories, **_rebound(program)}
        found: Suspects = {}
        for loop, groups in suspects(program, self.aliased, self.alike).items():
            for group in by_memory(chain(*groups), memories):
                try:
                    visits = self._visits(elements_of(loop), group, None)
                    if not contested(*self._table(visits)[:3]).any():
                        continue
                except Inconclusive:
                    pass
                if not self._have_own_stretches(loop, group):
                    found.setdefault(loop, []).append(group)
        return found

    def _have_own_stretches(self, loop: ir.Map, group: Sequence[ElementAccess]) -> bool:
        from corelane.dataflow.checker.symbolic.iterations import MapAccesses

        memory = group[0].memory
        self.budget.spend(len(group) ** 2 // 8)
        alone = all(each.memory is memory for each in group)
        alone = alone and not (isinstance(memory, ir.Tensor) and not self.layouts[memory].is_injective())
        return alone and MapAccesses(loop, self.aliased).keep_apart(memory)

    def _run(self, translation: Translation, thread: Thread, scalars: Scalars) -> Iterator[Any]:
        try:
            for arrival in translation.start(thread, scalars, None):
                self.budget.spend(1 if arrival else ITERATIONS // ITERATIONS_PER_EVENT)
                if arrival:
                    yield arrival
        except Error:
            return  # the program stops here, and stepping the launch says why

    def _compare_listed(
        self, elements: Elements, group: Sequence[ElementAccess], values: Mapping[Leaf, Any], sure: bool, thread: Thread
    ) -> str:
        try:
            visits = self._visits(elements, group, values)
        except Inconclusive:
            return f"the parallel loop at {elements.loop.span} has too many iterations to compare"
        return self._compare(elements.loop, visits if sure else [v._replace(sure=False) for v in visits], thread)

    def _visits(
        self, elements: Elements, group: Sequence[ElementAccess], values: Mapping[Leaf, Any] | None
    ) -> list[Visit]:
        """Without `values` for the variables around the Map, elements are right only relative to each other."""
        loop, variables = elements.loop, elements.variables(group)
        counters = [var for var in elements.counters if var in loop.indices or var in variables]
        size = math.prod(iteration_count(elements.counters[var]) for var in counters)
        if size * len(group) > _MOST_ELEMENTS or len(counters) > 32:
            raise Inconclusive("there are too many iterations")
        self.budget.spend(len(group) * (5 + size // LANES_PER_EVENT))
        lanes = Iterations(size)
        lanes.values = dict.fromkeys((*variables, *HERE))
        lanes.values.update({leaf: arithmetic.typed(value, leaf.dtype) for leaf, value in (values or {}).items()})
        grids = np.ix_(*(np.array(elements.counters[var], var.dtype.numpy) for var in counters))
        lanes.values.update(zip(counters, grids, strict=True))
        for var, definition in elements.definitions.items():
            if definition is not None and var in lanes.values:
                lanes.values[var] = lanes.evaluate(definition)
        iterations = np.arange(math.prod(loop.shape)).reshape(loop.shape + (1,) * (len(counters) - len(loop.shape)))
        if values is None and not self._by_address(group):
            places = _relative_indices(elements, group, lanes)
        else:
            places = [list(map(lanes.evaluate, each.indices)) for each in group]
        visits = []
        for each, indices in zip(group, places, strict=True):
            sure = all(value is not None for value in (*map(lanes.evaluate, each.conditions), *indices))
            tests = [_may_hold(condition, elements, lanes, {}) for condition in each.conditions]
            if values is not None:
                shape = self.layouts[each.memory].shape if isinstance(each.memory, ir.Tensor) else each.memory.shape
                tests += [(at >= 0) & (at < n) for at, n in zip(indices, shape, strict=True) if at is not None]
            live = np.ones(np.broadcast_shapes(iterations.shape, *map(np.shape, (*tests, *indices))), bool)
            for test in tests:
                live &= test
            own, *at = (None if a is None else np.broadcast_to(a, live.shape)[live] for a in (iterations, *indices))
            visits.append(Visit(each.memory, each.mode, at, own, each.span, sure))
        # Handles of one ring may just as well name different blocks.
        handles = {each.memory for each in group if isinstance(each.memory, ir.Slot)}
        return [visit._replace(sure=False) for visit in visits] if len(handles) > 1 else visits

    def _by_address(self, group: Sequence[ElementAccess | Visit]) -> bool:
        return len({self.layouts[each.memory] for each in group if isinstance(each.memory, ir.Tensor)}) > 1

    def _table(self, visits: Sequence[Visit]) -> tuple[Array, Array, Array, Array]:
        """A row for each element that an iteration touches: its number, the iteration, the mode, and its place."""
        sizes = [len(visit.iterations) for visit in visits]
        iterations, rows = np.concatenate([visit.iterations for visit in visits]), np.arange(sum(sizes))
        modes, elements = np.repeat([MODES.index(visit.mode) for visit in visits], sizes), np.zeros(len(rows), np.int64)
        if not self._by_address(visits):
            for axis in zip(*(visit.indices for visit in visits), strict=True):
                if all(at is not None for at in axis):  # leaving an axis out only makes more elements seem the same
                    elements = _ranks(elements * len(rows) + _ranks(np.concatenate(axis)))
        elif all(at is not None for visit in visits for at in visit.indices):
            views = [self.layouts[visit.memory] for visit in visits if isinstance(visit.memory, ir.Tensor)]
            unit = math.gcd(*(n for view in views for n in (view.offset, view.itemsize, *view.strides)))
            starts = [view.address(v.indices) + 0 * v.iterations for view, v in zip(views, visits, strict=True)]
            pieces = np.repeat([view.itemsize // unit for view in views], sizes)
            rows = np.repeat(rows, pieces)
            within = np.arange(len(rows)) - (np.cumsum(pieces) - pieces)[rows]
            elements = np.concatenate(starts)[rows] // unit + within
        return elements, iterations[rows], modes[rows], rows

    def _compare(self, loop: ir.Map, visits: Sequence[Visit], thread: Thread) -> str:
        if not contested(*self._table(visits)[:3]).any():
            return ""
        if certain := [visit for visit in visits if visit.sure]:
            elements, iterations, modes, rows = self._table(certain)
            bad = contested(elements, iterations, modes)
            if (reading := bad & (modes != MODES.index("write"))).any():
                raise _race(loop, certain, rows[elements == elements[reading.argmax()]], thread)
            if bad.any():
                visit, row = _row(certain, rows[bad.argmax()])
                place = _element(visit, row)
                return f"several iterations of the parallel loop at {loop.span} write {place}, and any may win"
        name = visits[0].memory.name
        return f"whether the iterations of the parallel loop at {loop.span} keep apart in `{name}` depends on data"


def _may_hold(condition: ir.Expr, elements: Elements, lanes: Iterations, done: dict[int, Array]) -> Array:
    """The iterations in which a condition holds for some data. In `i == 0 and x[i] > 0`, `i == 0` counts."""
    if id(condition) not in done:
        inner, value = partial(_may_hold, elements=elements, lanes=lanes, done=done), lanes.evaluate(condition)
        match condition if value is None else None:
            case ir.Var() as var if (definition := elements.definitions.get(var)) is not None:
                value = inner(definition)
            case ir.Op("and" | "or" as name, (left, right)):
                value = arithmetic.apply(name, inner(left), inner(right))
            case ir.Where(test, then, otherwise):
                known = lanes.evaluate(test)
                value = inner(test) & inner(then) | (inner(otherwise) if known is None else ~known & inner(otherwise))
        done[id(condition)] = np.True_ if value is None else value
    return done[id(condition)]


def _ranks(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


def _relative_indices(elements: Elements, group: Sequence[ElementAccess], lanes: Iterations) -> list[list[Array]]:
    """Each access's indices, less the terms that all of them share in all iterations. None is not known."""
    places: list[list[Array]] = [[] for _ in group]
    for axis in zip(*(each.indices for each in group), strict=True):
        forms = list(map(elements.form, axis))
        common = {
            term
            for term, factor in forms[0].terms.items()
            if not elements.varies(term) and all(form.terms.get(term) == factor for form in forms)
        }
        for indices, form in zip(places, forms, strict=True):
            rest = replace(form, terms={term: factor for term, factor in form.terms.items() if term not in common})
            indices.append(lanes.evaluate(rest.expression()))
    return places


# Telling of a fault.


def _row(visits: Sequence[Visit], row: int) -> tuple[Visit, int]:
    """The visit that a row of their table comes from, and the row within it."""
    for visit in visits:
        if row < len(visit.iterations):
            return visit, row
        row -= len(visit.iterations)
    raise IndexError(row)


def _element(visit: Visit, row: int) -> str:
    return f"{visit.memory.name}[{', '.join(str(at[row]) for at in visit.indices)}]"


def _race(loop: ir.Map, visits: Sequence[Visit], rows: Array, thread: Thread) -> RaceError:
    """`rows` are those of one element, which some iteration reads or updates and another changes."""
    examples: dict[str, dict[int, tuple[Visit, int]]] = {mode: {} for mode in MODES}  # two iterations for each mode
    for visit, row in (_row(visits, row) for row in rows):
        if len(examples[visit.mode]) < 2:
            examples[visit.mode][int(visit.iterations[row])] = visit, row
    parties = [(iteration, *found) for by_iteration in examples.values() for iteration, found in by_iteration.items()]
    pair = next((a, b) for a, b in permutations(parties, 2) if a[0] != b[0] and a[1].mode != b[1].mode)
    first, second = (
        f"iteration {', '.join(map(str, np.unravel_index(iteration, loop.shape)))} "
        f"{VERBS[visit.mode]} {_element(visit, row)}"
        for iteration, visit, row in pair
    )
    (_, one, _), (_, other, _) = pair
    names = " and ".join(dict.fromkeys(f"`{visit.memory.name}`" for visit in (one, other)))
    rest = f", and {second}" if one.span == other.span else f"\n{quote(other.span, second)}"
    message = f"race on {names}: in a parallel loop of {place(thread)}, {first}{rest}"
    error = RaceError(message, one.span, _HINT)
    error.sites = (Site(Event("compute", loop, thread), f"has a parallel loop in which {first}, and {second}"),)
    return error
