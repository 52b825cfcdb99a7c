"""Lists the single elements that one iteration of a Map touches, as expressions that hold wherever they are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Dependence, constant_iterations, iteration_count, operands
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, bool_
from corelane.dataflow.ir.walk import Mode
from corelane.dataflow.stepping.events import Visit

_LONGEST = 1024  # range that stands in for a loop of varying length


@dataclass(frozen=True, eq=False)
class ElementAccess:
    """A load, store or atomic, which happens if all its conditions hold."""

    memory: ir.Memory
    mode: Mode
    indices: tuple[ir.Expr, ...]
    conditions: tuple[ir.Expr, ...]
    span: Span


class Elements:
    """SSA form for a Map: each assignment gets a variable, which has one value in an iteration of its loops."""

    def __init__(self, loop: ir.Map) -> None:
        self.loop = loop
        self.found: list[ElementAccess] = []
        # The Map's indices, and the counters of the loops of bounded length in it.
        self.counters = {index: range(size) for index, size in zip(loop.indices, loop.shape, strict=True)}
        self.definitions: dict[ir.Var, ir.Expr | None] = {}  # in order; None is a value that is not followed
        self._varying = set(loop.indices)
        self._forms: dict[ir.Expr, affine.Linear] = {}
        self._current: dict[ir.Var, ir.Var] = {}
        self._leaves = Dependence(()).leaves
        self._forget(walk.assigned(loop.body))
        self._body(loop.body, ())

    def form(self, index: ir.Expr) -> affine.Linear:
        """An index as a sum, looking through the Map's variables."""
        direct = affine.linear(index)
        result = affine.Linear({}, direct.offset)
        for term, factor in direct.terms.items():
            result = result.plus(self._forms.get(term, affine.Linear({term: 1}, 0)), factor)
        return result

    def varies(self, node: ir.Expr) -> bool:
        """Whether it may differ between iterations. If a load of one element does, the load is in a conflict."""
        return not self._varying.isdisjoint(self._leaves(node))

    def separate_iterations(self, indices: Sequence[ir.Expr]) -> bool:
        """Whether the iteration can be read off an element's indices, as digits can off a number."""
        known: set[ir.Var] = set()
        for index in indices:
            varying = [(term, factor) for term, factor in self.form(index).terms.items() if self.varies(term)]
            digits = [(term, factor) for term, factor in varying if isinstance(term, ir.Var) and term in self.counters]
            ranges = [
                (abs(factor * self.counters[var].step), iteration_count(self.counters[var])) for var, factor in digits
            ]
            if len(digits) == len(varying) and are_digits(ranges):
                known.update(var for var, _ in digits)
        return all(index in known or len(self.counters[index]) < 2 for index in self.loop.indices)

    def variables(self, elements: Iterable[ElementAccess]) -> list[ir.Var]:
        """All that decide whether and where these elements touch memory, of the Map and from outside it."""
        found = dict.fromkeys(walk.find([(each.indices, each.conditions) for each in elements], ir.Var))
        for var, value in reversed(self.definitions.items()):
            if var in found:
                found.update(dict.fromkeys(walk.find(value, ir.Var)))
        return list(found)

    def inputs(self, elements: Iterable[ElementAccess]) -> list[ir.Var]:
        """Those of `variables` that come from outside the Map."""
        return [var for var in self.variables(elements) if var not in self.definitions and var not in self.counters]

    def _define(self, value: ir.Expr | None, dtype: DType) -> ir.Var:
        var = ir.Var(f"<{len(self.definitions) + len(self.counters)}>", dtype)
        self.definitions[var] = value
        if value is None or self.varies(value):
            self._varying.add(var)
        if value is not None and dtype.is_integer and None not in self._leaves(value):
            self._forms[var] = self.form(value)
        return var

    def _forget(self, variables: Iterable[ir.Var]) -> None:
        self._current.update({var: self._define(None, var.dtype) for var in variables})

    def _renamed(self, node: ir.Expr) -> ir.Expr:
        return walk.substitute(node, self._current) if self._current.keys() & self._leaves(node) else node

    def _body(self, body: ir.Body, conditions: tuple[ir.Expr, ...]) -> None:
        if walk.escapes(body):
            conditions += (self._define(None, bool_),)
        for s in body:
            match s:
                case ir.Assign():
                    (value,) = self._read([s.value], conditions, s)
                    self._current[s.var] = self._define(value, s.var.dtype)
                case ir.Store() | ir.Atomic():
                    *indices, _ = self._read([*s.indices, s.value], conditions, s)
                    mode: Mode = "write" if isinstance(s, ir.Store) else "atomic"
                    self.found.append(ElementAccess(s.memory, mode, tuple(indices), conditions, self._span(s)))
                    self._forget(walk.assigned([s]))
                case ir.If():
                    self._branch(s, conditions)
                case ir.For() | ir.While():
                    self._repeat(s, conditions)
                case ir.Check():
                    self._read([s.condition], conditions, s)

    def _branch(self, s: ir.If, conditions: tuple[ir.Expr, ...]) -> None:
        (test,), before = self._read([s.condition], conditions, s), dict(self._current)
        self._body(s.then, (*conditions, test))
        then, self._current = self._current, before
        self._body(s.otherwise, (*conditions, ex.op("not", test)))
        for var in dict.fromkeys(walk.assigned([s])):
            self._current[var] = self._define(ex.where(test, then[var], self._current[var]), var.dtype)

    def _repeat(self, s: ir.For | ir.While, conditions: tuple[ir.Expr, ...]) -> None:
        bounds = self._read([s.start, s.stop, s.step], conditions, s) if isinstance(s, ir.For) else []
        self._forget(walk.assigned([s]))
        if isinstance(s, ir.For) and (iterations := constant_iterations(s) or self._enclosing_range(s, *bounds[:2])):
            counter = self._current[s.var]
            del self.definitions[counter]
            self.counters[counter] = iterations
            if not constant_iterations(s):  # such as a triangle, which is listed as part of a rectangle
                start, stop, step = bounds
                tests = ex.le(start, counter), ex.lt(counter, stop), ex.eq(ex.mod(ex.sub(counter, start), step), 0)
                conditions += tests
        else:
            conditions += (self._define(None, bool_),)
        if isinstance(s, ir.While):
            self._read([s.condition], conditions, s)
        self._body(s.body, conditions)
        self._forget(walk.assigned([s]))

    def _enclosing_range(self, s: ir.For, start: ir.Expr, stop: ir.Expr) -> range | None:
        """Of a rising loop's counter in all iterations of the loops around it, if that is short."""
        if (ex.constant(s.step) or 0) <= 0:
            return None
        facts = Facts({var: (min(r[0], r[-1]), max(r[0], r[-1])) for var, r in self.counters.items() if r})
        for var, value in self.definitions.items():
            if value is not None:
                facts.passed(ir.Assign(var, value))
        first, end = facts.interval(start)[0], facts.interval(stop)[1]
        return range(first, end) if end - first <= _LONGEST else None

    def _read(self, nodes: Sequence[ir.Expr], conditions: tuple[ir.Expr, ...], s: ir.Stmt) -> list[ir.Expr]:
        """Note the loads in some expressions, and give these in the new variables."""
        renamed = list(map(self._renamed, nodes))
        reached: dict[int, tuple[ir.Expr, ...]] = {}

        def visit(node: ir.Expr, conditions: tuple[ir.Expr, ...]) -> None:
            if None not in self._leaves(node):
                return
            if id(node) in reached:
                if reached[id(node)] is conditions or reached[id(node)] is anyhow:
                    return
                conditions = anyhow  # a shared subtree is visited at most twice
            reached[id(node)] = conditions
            if isinstance(node, ir.Where) and conditions is not anyhow:
                visit(node.condition, conditions)
                visit(node.then, (*conditions, node.condition))
                visit(node.otherwise, (*conditions, ex.op("not", node.condition)))
                return
            for operand in operands(node):
                visit(operand, conditions)
            if isinstance(node, ir.Load):
                self.found.append(ElementAccess(node.memory, "read", node.indices, conditions, self._span(s)))

        anyhow = (*conditions, self._define(None, bool_))
        for node in renamed:
            visit(node, conditions)
        return renamed

    def _span(self, s: ir.Stmt) -> Span:
        return s.span if s.span.line else self.loop.span


elements_of = lru_cache(maxsize=1024)(Elements)


def by_memory(elements: Iterable[ElementAccess], memories: Mapping[ir.Memory, object]) -> list[list[ElementAccess]]:
    """The elements of each memory on which two iterations could conflict. `memories` has the aliases."""
    groups: dict[object, list[ElementAccess]] = {}
    for element in elements:
        groups.setdefault(memories.get(element.memory, element.memory), []).append(element)
    return [group for group in groups.values() if may_conflict(group)]


def may_conflict(group: Sequence[ElementAccess | Visit]) -> bool:
    """Of the accesses to one memory. Tensors that are flagged as overlapping are exempt."""
    changes = (each.memory for each in group if each.mode != "read")
    watched = any(not (isinstance(memory, ir.Tensor) and memory.overlapping) for memory in changes)
    return watched and any(each.mode != "atomic" for each in group)


def are_digits(ranges: Iterable[tuple[int, int]]) -> bool:
    """Whether sums of `step * n`, with each n below its count, are all different, even when they wrap."""
    reach = 0
    for step, count in sorted(ranges):
        if count > 1 and step <= reach:
            return False
        reach += step * (count - 1)
    return reach < 1 << 64
