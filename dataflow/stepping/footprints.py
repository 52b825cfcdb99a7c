"""The boxes of memory that a statement may touch, worked out without running it or seeing any data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import is_dense
from corelane.dataflow.analysis.dependence import Dependence, constant_iterations, controls, iteration_count, operands
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, int64
from corelane.dataflow.ir.walk import Mode


@dataclass(frozen=True, slots=True)
class Footprint:
    """An `events.BoxAccess` whose numbers are expressions that need no data."""

    memory: ir.Memory
    mode: Mode
    origin: tuple[ir.Expr, ...]
    extents: tuple[ir.Expr, ...]
    exact: ir.Expr


@dataclass(frozen=True, slots=True)
class _Values:
    """The integers `base + sum(stride * n)`, each term's n ranging over `range(count)`, provided that `valid` holds."""

    base: ir.Expr
    terms: tuple[tuple[object, int, int], ...] = ()  # (the index that it follows, or None if any; stride; count)
    valid: ir.Expr = ex.TRUE

    @property
    def low(self) -> int:
        return sum(min(stride * (count - 1), 0) for _, stride, count in self.terms)

    @property
    def high(self) -> int:
        return sum(max(stride * (count - 1), 0) for _, stride, count in self.terms)

    def is_small(self) -> bool:
        """Whether it can be followed further. Each use of a variable repeats its terms, so they may double."""
        size = max(len(self.terms), walk.tree_size(self.base), walk.tree_size(self.valid))
        return size <= walk.LARGEST_TREE and self.high - self.low < 1 << 60

    def scaled(self, factor: int) -> _Values:
        terms = tuple((index, stride * factor, count) for index, stride, count in self.terms)
        return _Values(ex.mul(self.base, factor), terms, self.valid)

    def plus(self, other: _Values) -> _Values:
        return _Values(ex.add(self.base, other.base), self.terms + other.terms, ex.all_of(self.valid, other.valid))

    def fitting(self, dtype: DType) -> _Values:
        """The same values, on condition that `dtype` holds them without wrapping."""
        low, high = max(dtype.limits[0], -(1 << 62)), min(dtype.limits[1], 1 << 62)
        fits = ex.le(low - self.low, self.base), ex.le(self.base, high - self.high)
        return replace(self, valid=ex.all_of(self.valid, *fits))


def _counting(index: object, start: ir.Expr, count: int, stride: int = 1) -> _Values:
    return _Values(start, ((index, stride, count),) if count > 1 else ())


def footprints(statement: ir.Stmt, dependence: Dependence) -> list[Footprint]:
    """All that a statement and its bodies may touch, in order."""
    scan = _Scan(dependence, set(walk.assigned([statement])) if walk.bodies(statement) else set())
    scan.statement(statement, True)
    return scan.found


def load_footprints(nodes: Sequence[ir.Expr], dependence: Dependence) -> list[Footprint]:
    scan = _Scan(dependence, set())
    scan.loads(nodes, True)
    return scan.found


def region_footprint(region: ir.Region, mode: Mode, dependence: Dependence) -> Footprint:
    scan = _Scan(dependence, set())
    scan.touch(region.memory, mode, region.origin, True, region.extents)
    return scan.found[0]


class _Scan:
    """Walks a statement with a set of values for each variable that it assigns. `sure` means certainly reached."""

    def __init__(self, dependence: Dependence, inner: set[ir.Var]) -> None:
        self.dependence, self.inner = dependence, inner
        self.bound: dict[ir.Var, _Values | None] = {}
        self.found: list[Footprint] = []
        self.known: dict[int, _Values | None] = {}

    def bind(self, variables: Sequence[ir.Var], values: _Values | None = None) -> None:
        self.bound.update(dict.fromkeys(variables, values))
        self.known.clear()

    def body(self, body: ir.Body, sure: bool) -> None:
        sure = sure and not walk.escapes(body)
        for statement in body:
            self.statement(statement, sure)

    def statement(self, s: ir.Stmt, sure: bool) -> None:
        match s:
            case ir.Map():
                for index, count in zip(s.indices, s.shape, strict=True):
                    self.bind([index], _counting(index, ex.ZERO, count))
                if all(s.shape):
                    self.body(s.body, sure)
            case ir.If():
                self.loads([s.condition], sure)
                for body in (s.then, s.otherwise):
                    self.body(body, False)
                    self.bind(walk.assigned(body))
            case ir.For() | ir.While():
                self.loop(s, sure)
            case ir.Assign():
                self.loads([s.value], sure)
                self.bind([s.var], self.values(s.value))
            case ir.Store() | ir.Atomic():
                self.loads([*s.indices, s.value], sure)
                self.touch(s.memory, "write" if isinstance(s, ir.Store) else "atomic", s.indices, sure)
                self.bind(walk.assigned([s]))
            case ir.Check():
                self.loads([s.condition, *s.values], sure)
            case _:
                self.loads(walk.find(s, ir.Load), sure)
                for region, mode in walk.regions(s):
                    self.touch(region.memory, mode, region.origin, sure, region.extents)

    def loop(self, s: ir.For | ir.While, sure: bool) -> None:
        iterations = None
        if isinstance(s, ir.For):
            self.loads(controls(s), sure)
            iterations = constant_iterations(s)
        self.bind(walk.assigned([s]))
        if isinstance(s, ir.While):
            self.loads([s.condition], False)
        elif iterations:
            self.bind(
                [s.var], _counting(s.var, ex.index(iterations.start), iteration_count(iterations), iterations.step)
            )
        self.body(s.body, sure and bool(iterations))
        self.bind(walk.assigned([s]))

    def loads(self, nodes: Sequence[ir.Expr], sure: bool) -> None:
        seen: set[tuple[int, bool]] = set()

        def visit(node: ir.Expr, sure: bool) -> None:
            if None in self.dependence.leaves(node) and (id(node), sure) not in seen:
                seen.add((id(node), sure))
                for n, operand in enumerate(operands(node)):
                    visit(operand, sure and not (n and isinstance(node, ir.Where)))
                if isinstance(node, ir.Load):
                    self.touch(node.memory, "read", node.indices, sure)

        for node in nodes:
            visit(node, sure)

    def touch(
        self, memory: ir.Memory, mode: Mode, at: Sequence[ir.Expr], sure: bool, sizes: Sequence[int] | None = None
    ) -> None:
        origin, extents, conditions = [], [], []
        followed: list[object] = []
        for axis, index in enumerate(at):
            values, whole = self.values(index), ex.index(memory.shape[axis])
            if values is None:
                values = _Values(ex.ZERO, valid=ex.FALSE)
            elif index.dtype is not int64:
                values = values.fitting(index.dtype)
            values = values.plus(_counting(axis, ex.ZERO, sizes[axis] if sizes else 1))
            extent = values.high - values.low + 1 if not sizes or sizes[axis] else 0
            origin.append(ex.where(values.valid, ex.add(values.base, values.low), ex.ZERO))
            extents.append(ex.where(values.valid, ex.index(extent), whole))
            conditions.append(values.valid)
            followed += [term[0] for term in values.terms]
            sure = sure and is_dense(term[1:] for term in values.terms)
        sure = sure and None not in followed and len(set(followed)) == len(followed)
        exact = ex.all_of(*conditions) if sure else ex.FALSE
        footprint = Footprint(memory, mode, tuple(origin), tuple(extents), exact)
        if footprint not in self.found:
            self.found.append(footprint)

    def values(self, node: ir.Expr) -> _Values | None:
        """The values of an integer expression, up to wrapping in its own type; None if they could be anything."""
        if id(node) not in self.known:
            found = self._values(node) if node.dtype.is_integer else None
            self.known[id(node)] = found if found and found.is_small() else None
        return self.known[id(node)]

    def _values(self, node: ir.Expr) -> _Values | None:
        if self.dependence.leaves(node).isdisjoint(self.inner) and not self.dependence.on_data(node):
            return _Values(ex.index(node))
        if isinstance(node, ir.Var):
            return self.bound.get(node)
        if isinstance(node, ir.Cast):
            values = self.values(node.value)
            return values and (values if node.value.dtype is int64 else values.fitting(node.value.dtype))
        if not isinstance(node, ir.Op):
            return None
        a, b = self.values(node.args[0]), self.values(node.args[-1])
        right = ex.constant(ex.index(node.args[-1]))
        if node.name == "mod" and right is not None and right > 0:
            return _counting(None, ex.ZERO, right)
        if a is None or b is None:
            return None
        match node.name:
            case "add" | "sub":
                return a.plus(b if node.name == "add" else b.scaled(-1))
            case "neg":
                return a.scaled(-1)
            case "mul" if right is not None:
                return a.scaled(right)
            case "mul" if (left := ex.constant(ex.index(node.args[0]))) is not None:
                return b.scaled(left)
            case "floordiv" if right is not None and right > 0:
                first = ex.floordiv(ex.add(a.base, a.low), right)
                aligned = (base := ex.constant(a.base)) is not None and (base + a.low) % right == 0
                count = (a.high - a.low + (0 if aligned else right - 1)) // right + 1
                return _Values(first, ((None, 1, count),), a.fitting(node.dtype).valid)
        return None
