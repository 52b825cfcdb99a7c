"""Maps: each thread runs the body for its share of the indices, a statement at a time, with vector accesses."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from corelane.codegen.cuda import copies, layouts, ptx, subscripts, sweeps, transfers
from corelane.codegen.cuda.access import MapPoint, MemoryEmitter
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.effects import combine
from corelane.codegen.cuda.sites import element_accesses
from corelane.codegen.cuda.sweeps import Run, ThreadShare
from corelane.codegen.llvm.builder import Value, literal, register_type
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.accesses import repetition
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.dependence import Dependence
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex

_FILL_RUN = 8


class _Group(NamedTuple):
    run: Run
    elements: list[MapPoint]  # one for each of its elements


class MapEmitter:
    """`scalar` emits a statement for the team's current element. Its writes to memory need the given condition."""

    def __init__(self, team: MemoryEmitter, statement: ir.Map, scalar: Callable[[ir.Stmt, Value | None], None]) -> None:
        self.team, self.statement, self.scalar = team, statement, scalar
        # A data mover's only maps are fills, which have no registers to agree with.
        planned = team.role.fragments.layouts if team.role.computes else {}
        self.layout = planned[statement] if planned else layouts.blocked(statement.shape, team.threads, _FILL_RUN)
        self.definitions = definitions = Definitions(statement.body)
        self.single = {s.var for s in statement.body if isinstance(s, ir.Assign) and definitions.is_single(s.var)}
        self.mutable = [var for var in definitions.counts if var not in self.single]
        self.written = effects.written(statement.body)
        self._varying: dict[ir.Var, Dependence] = {}
        self.branches = not all(map(_is_straight, statement.body))
        self.owner: Value | None = None
        self._loads = {s: list(_loads(s)) if _is_straight(s) else [] for s in walk.statements(statement.body)}
        self.gathered = transfers.gathered(statement, team.plan.constant)
        self._axes: dict[int, int | None] = {}

    def emit(self) -> None:
        team, statement = self.team, self.statement
        team.define(subscripts.index_formulas(statement))
        in_registers = (access for access in element_accesses(statement) if access.memory in team.registers)
        held = {index for access in in_registers for at in access.indices for index in team.form(at).terms}
        loose = [d for d, index in enumerate(statement.indices) if index not in held]
        first = team.is_first(layouts.spare_digits(self.layout, team.threads))
        everyone = any(memory in team.registers for memory in self.written)
        self.owner = first if everyone else None
        size = len(walk.find(statement.body, ir.Op))  # the longer the body, the fewer copies of it
        most = 4 if self.branches else 8 if size > 40 else sweeps.BATCH
        with team.only(None if everyone else first), sweeps.sweep(team, self.layout, loose, most) as share:
            for batch in _batches(share):
                with team.only(share.exists(team, batch[0])):
                    self._body(statement.body, [_Group(run, self._elements(run)) for run in batch])
        team.enter(None)
        team.define({})

    def _elements(self, run: Run) -> list[MapPoint]:
        f, indices, result = self.team.f, self.statement.indices, []
        for n, cell in enumerate(run.cells()):
            at = [index.plus(n * (d == run.dimension)) for d, index in enumerate(run.at)]
            element = MapPoint(dict(zip(indices, at, strict=True)), dict(zip(indices, cell, strict=True)))
            for var in self.mutable:
                element.places[var] = f.variable(register_type(var.dtype), literal(register_type(var.dtype), 0))
            result.append(element)
        return result

    def _body(self, body: ir.Body, groups: list[_Group]) -> None:
        for statement in body:
            is_gathered = statement is self.gathered and self._gathers(statement, groups)
            if not is_gathered and not self._stores_quads(statement, groups):
                self._statement(statement, groups)
            for _, elements in groups:
                for element in elements:
                    element.loaded.clear()

    def _statement(self, statement: ir.Stmt, groups: list[_Group]) -> None:
        team = self.team
        if isinstance(statement, ir.If) and self._has_vectors(statement, groups[0].run):
            for group in groups:
                self._guarded(statement, group)
            return
        team.begin(statement)
        for load in self._loads[statement]:  # all the loads first, so that they are in flight together
            self._load(load, groups)
        for run, elements in groups:
            if isinstance(statement, ir.Store | ir.Atomic) and _is_straight(statement):
                if self._store(statement, run, elements):
                    continue
            for element in elements:
                team.enter(element)
                if isinstance(statement, ir.Assign) and statement.var in self.single:
                    element.values[statement.var] = team.value(statement.value)
                else:
                    self.scalar(statement, self.owner)

    def _gathers(self, store: ir.Store, groups: list[_Group]) -> bool:
        """By cp.async, if it can be. Then no registers limit what is in flight, and the program awaits it later."""
        team, load, first = self.team, store.value, groups[0].run
        assert isinstance(load, ir.Load)
        if store.memory in team.registers or not team.storage(store.memory).shared:
            return False
        ends: list[ir.Load | ir.Store] = [load, store]
        starts = (elements[0] for _, elements in groups)
        vectors = [[copies.Vector(x.memory, self._indices(x, at), self._axis(x, first)) for x in ends] for at in starts]
        width = min(team.width(*vector, first.length) for pair in vectors for vector in pair)
        if width < first.length or width * load.dtype.itemsize < 4:
            return False
        for source, target in vectors:
            copies.by_cp_async(team, source, target, width, load.pad)
        return True

    def _has_vectors(self, branch: ir.If, run: Run) -> bool:
        """Whether it guards accesses to memory that a run could make together."""
        accesses = (a for s in branch.then if _is_straight(s) for a in walk.find(s, (ir.Load, ir.Store, ir.Atomic)))
        return any(a.memory not in self.team.registers and self._axis(a, run) is not None for a in accesses) or any(
            isinstance(s, ir.If) and self._has_vectors(s, run) for s in branch.then
        )

    def _guarded(self, branch: ir.If, group: _Group) -> None:
        """A run takes the branch as one if all its elements do. LLVM drops the other way where they always agree."""
        team = self.team
        team.begin(branch)
        conditions = [self._value(branch.condition, element) for element in group.elements]
        for together in team.f.branches(team.both(*conditions) or conditions[0]):
            if together:
                self._body(branch.then, [group])
            for element in () if together else group.elements:
                team.enter(element)
                self.scalar(branch, self.owner)

    def _axis(self, access: ir.Load | ir.Store | ir.Atomic, run: Run) -> int | None:
        """The memory's axis along which a run's elements are neighbours, if nothing else differs between them."""
        if run.dimension is None:
            return None
        if id(access) not in self._axes:
            index, axes = self.statement.indices[run.dimension], []
            for axis, at in enumerate(access.indices):
                terms = affine.linear(at, self.team.definitions).terms
                others = [term for term in terms if term != index]
                if terms.get(index, 1) != 1 or any(self._varies(term, index) for term in others):
                    axes += [axis, axis]
                axes += [axis] * (index in terms)
            self._axes[id(access)] = axes[0] if len(axes) == 1 else None
        return self._axes[id(access)]

    def _is_overwritten(self, node: ir.Expr) -> bool:
        return any(load.memory in self.written for load in walk.find(node, ir.Load))

    def _varies(self, term: ir.Expr, index: ir.Var) -> bool:
        if index not in self._varying:
            unsteady = [var for var, value in self.definitions.values.items() if self._is_overwritten(value)]
            self._varying[index] = Dependence(self.statement.body, [index, *self.mutable, *unsteady], loads=False)
        return self._is_overwritten(term) or self._varying[index].on_data(term)

    def _load(self, load: ir.Load, groups: list[_Group]) -> None:
        if load.memory in self.team.registers:
            return
        if (axis := self._axis(load, groups[0].run)) is None:
            self._load_repeated(load, groups)
            return
        for quad in self._quads(load, groups):
            self._load_quad(load, axis, quad)
        for run, elements in groups:
            if id(load) not in elements[0].loaded:
                values = self.team.read(load.memory, self._indices(load, elements[0]), axis, run.length, load.pad)
                for element, value in zip(elements, values, strict=True):
                    element.loaded[id(load)] = value

    def _load_repeated(self, load: ir.Load, groups: list[_Group]) -> None:
        """For `x[i, j // 2]`, a run loads each of its distinct elements once, as one vector."""
        team, dimension = self.team, groups[0].run.dimension
        if dimension is None or not load.indices:
            return
        index = self.statement.indices[dimension]
        found = repetition(load.indices[-1], index, team.definitions)
        if not found or any(self._varies(term, index) for term in (*load.indices[:-1], *found.terms)):
            return
        for run, elements in groups:
            if run.at[dimension].alignment % run.length == 0 and found.suits(run.length, team.facts):
                at, count = self._indices(load, elements[0]), -(-run.length // found.times)
                values = team.read(load.memory, at, len(at) - 1, count, load.pad)
                for n, element in enumerate(elements):
                    element.loaded[id(load)] = values[n // found.times]

    def _indices(self, access: ir.Load | ir.Store | ir.Atomic, element: MapPoint) -> list[Index]:
        self.team.enter(element)
        return [self.team.index(at) for at in access.indices]

    def _quads(self, access: ir.Load | ir.Store, groups: list[_Group]) -> Iterator[list[_Group]]:
        """In a product's layout four lanes share 32 elements of a row, in pairs. These are such sets of four runs."""
        memory = access.memory
        if not isinstance(memory, ir.Tensor) or memory.dtype.bits != 16 or not layouts.is_fragment(self.layout):
            return
        by_corner = {group.run.offsets: group for group in groups}
        for row, column in by_corner:
            quad = [by_corner[corner] for n in range(4) if (corner := (row, column + 8 * n)) in by_corner]
            if column % 32 == 0 and len(quad) == 4:
                yield quad

    def _eight(self, access: ir.Load | ir.Store, quad: list[_Group]) -> list[Index]:
        """Where this lane's eight neighbours start, once the four have swapped words."""
        team, columns, first = self.team, self.statement.indices[1], quad[0].elements[0]
        lane = team.digits([1, 2] + [0] * (len(self.layout[1].strides) - 2))
        start = team.sum(first.indices[columns], lane, 6)._replace(multiple=8)  # from 2 * lane to 8 * lane
        return self._indices(access, replace(first, indices={**first.indices, columns: start}))

    def _load_quad(self, load: ir.Load, axis: int, quad: list[_Group]) -> None:
        """Each lane loads eight neighbours and the four swap words, which takes a quarter of the requests."""
        team, at = self.team, self._eight(load, quad)
        if team.width(load.memory, at, axis, 8) == 8:
            words = ptx.transposed(team.f, team.pack(team.read(load.memory, at, axis, 8, load.pad)), team.lane)
            elements = [element for group in quad for element in group.elements]
            for element, value in zip(elements, team.unpack(words, 16, "i16"), strict=True):
                element.loaded[id(load)] = value

    def _stores_quads(self, statement: ir.Stmt, groups: list[_Group]) -> bool:
        """Store 16-bit elements by the reverse of `_load_quad`, if it is such a store, perhaps of only some rows."""
        team, store = self.team, statement
        condition: ir.Expr = ex.TRUE
        if isinstance(statement, ir.If) and len(statement.then) == 1 and not statement.otherwise:
            store, condition = statement.then[0], statement.condition
        if not isinstance(store, ir.Store) or 4 * len(quads := list(self._quads(store, groups))) != len(groups):
            return False
        loads = list(_loads(replace(store, indices=())))  # lanes swap their values before some of them drop out
        if statement is not store and not all(load.pad or load.memory in team.registers for load in loads):
            return False
        if (axis := self._axis(store, groups[0].run)) is None or self._varies(condition, self.statement.indices[1]):
            return False
        with team.f.when(Value("i1", "0")):  # only to learn the alignment
            width = team.width(store.memory, self._eight(store, quads[0]), axis, 8)
        if width < 8:
            return False
        team.begin(store)
        for load in loads:
            self._load(load, groups)
        for quad in quads:
            team.begin(store)
            values = [self._value(store.value, element) for group in quad for element in group.elements]
            values = team.unpack(ptx.transposed(team.f, team.pack(values), team.lane), 16, "i16")
            team.begin(statement)
            with team.only(team.both(self.owner, self._value(condition, quad[0].elements[0]))):
                team.write(store.memory, self._eight(store, quad), values, axis, store.guarded)
        return True

    def _value(self, node: ir.Expr, element: MapPoint) -> Value:
        self.team.enter(element)
        return self.team.value(node)

    def _store(self, store: ir.Store | ir.Atomic, run: Run, elements: list[MapPoint]) -> bool:
        """Store or combine a whole run, if that can be done."""
        team, axis = self.team, self._axis(store, run)
        if store.memory not in team.registers and axis is None:
            return False
        values, cells = [], []
        for element in elements:
            values.append(self._value(store.value, element))
            cells += [team.cell(store.indices)] if store.memory in team.registers else []
        if store.memory in team.registers:
            team.put(store.memory, dict(zip(cells, values, strict=True)))
            return True
        at = self._indices(store, elements[0])
        with team.only(self.owner):
            if isinstance(store, ir.Atomic):
                combine(team, store, at, values, axis)
            else:
                team.write(store.memory, at, values, axis, store.guarded)
        return True


def _is_straight(statement: ir.Stmt) -> bool:
    """Whether it needs no branches of its own, so that a run of elements can do it together."""
    if isinstance(statement, ir.Atomic):
        return statement.old is None and statement.op == "add" and statement.value.dtype.is_float
    return isinstance(statement, ir.Assign | ir.Store)


def _batches(share: ThreadShare) -> Iterator[list[Run]]:
    """Runs that exist together, a few at a time."""
    runs = sorted(share.runs(), key=lambda run: run.doubts)
    for _, group in itertools.groupby(runs, key=lambda run: run.doubts):
        alike = list(group)
        size = max(sweeps.BATCH // alike[0].length, 1)
        yield from (alike[n : n + size] for n in range(0, len(alike), size))


def _loads(statement: ir.Stmt) -> Iterator[ir.Load]:
    """Every Load object of a statement, even if an equal one came before, and inner ones first."""
    seen: set[int] = set()

    def visit(node: ir.Expr) -> Iterator[ir.Load]:
        if id(node) not in seen:
            seen.add(id(node))
            for part in walk.operands(node):
                yield from visit(part)
            if isinstance(node, ir.Load):
                yield node

    for operand in walk.operands(statement):
        yield from visit(operand)
