"""Abstract interpretation of a program's integers: their ranges, and what they are multiples of, at one place in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count

from corelane.dataflow import ir
from corelane.dataflow.analysis import ranges
from corelane.dataflow.analysis.definitions import mutable_variables
from corelane.dataflow.analysis.ranges import Interval, Values
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, int32, int64

LARGEST_SIZE = 1 << 48  # of a tensor along one axis


class Facts:
    """Whoever walks a body calls `passed` after each statement, and enters its bodies `within` it."""

    def __init__(self, known: Mapping[ir.Var, Interval] | None = None, mutable: Collection[ir.Var] = ()) -> None:
        """Nothing is ever learnt about the `mutable` variables, so nothing has to be forgotten."""
        self.mutable, self._numbers = mutable, count()
        self._known: dict[ir.Expr, Values | None] = {}
        self._undo: list[tuple[ir.Expr, Values | None]] = []
        self._found: dict[int, tuple[ir.Expr, Values]] = {}  # expressions share subtrees
        for var, interval in (known or {}).items():
            self.assume(var, Values(*interval))

    @classmethod
    def at_start(cls, kernel: ir.Kernel, grid: Sequence[int], body: ir.Body, largest: int = LARGEST_SIZE) -> Facts:
        sizes = {n: (0, largest) for tensor in kernel.tensors for n in tensor.shape if isinstance(n, ir.Var)}
        facts = cls(sizes, mutable_variables(body))
        for axis, size in enumerate(grid):
            facts.assume(ir.CoreIndex(axis), Values(0, size - 1))
        return facts

    @classmethod
    def throughout(cls, kernel: ir.Kernel, grid: Sequence[int], body: ir.Body) -> Facts:
        """What holds wherever a variable is in scope, for a user that moves statements or visits them out of order."""
        facts = cls.at_start(kernel, grid, body)
        found: dict[ir.Var, Values] = {}

        def note(s: ir.Stmt) -> None:
            for var in (var for var in walk.defined(s) if var.dtype.is_integer):
                found[var] = facts.values(var).union(found.get(var, facts.values(var)))

        def visit(inner: ir.Body) -> None:
            for s in inner:
                facts.passed(s)
                for side, part in enumerate(walk.bodies(s) or [()]):
                    with facts.within(s, side):
                        note(s)
                        visit(part)

        with facts.scope():
            visit(body)
        for var, values in found.items():
            facts.assume(var, values)
        return facts

    # Learning.

    def assume(self, leaf: ir.Expr, values: Values) -> None:
        if isinstance(leaf, ir.Var | ir.CoreIndex) and leaf not in self.mutable:
            self._undo.append((leaf, self._known.get(leaf)))
            self._known[leaf], self._found = values, {}

    def fresh(self, prefix: str, dtype: DType = int64, interval: Interval | None = None) -> ir.Var:
        """A variable for code that a back end adds."""
        var = ir.Var(f"{prefix}.{next(self._numbers)}", dtype)
        if interval:
            self.assume(var, Values(*interval))
        return var

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is learnt in a branch or a loop does not hold after it."""
        mark = len(self._undo)
        try:
            yield
        finally:
            self._known.update(reversed(self._undo[mark:]))
            self._undo[mark:], self._found = [], {}

    @contextmanager
    def within(self, statement: ir.Stmt, side: int = 0) -> Iterator[None]:
        """Inside one of a statement's bodies."""
        with self.scope():
            self.enter(statement, side)
            yield

    def enter(self, s: ir.Stmt, side: int = 0) -> None:
        if isinstance(s, ir.If):
            self._given(s.condition, not side)
        elif isinstance(s, ir.For):
            self.assume(s.var, self._counter(s))
        elif isinstance(s, ir.Map):
            for index, size in zip(s.indices, s.shape, strict=True):
                self.assume(index, Values(0, max(size - 1, 0)))

    def passed(self, s: ir.Stmt) -> None:
        if isinstance(s, ir.Assign | ir.Atomic):
            for var in (var for var in walk.defined(s) if var.dtype.is_integer):
                self.assume(var, self.values(s.value) if isinstance(s, ir.Assign) else Values(*var.dtype.limits))

    def with_bodies(self, s: ir.Stmt, change: Callable[[ir.Body], ir.Body]) -> ir.Stmt:
        """`walk.with_bodies`, with each body changed `within` the statement."""
        sides = count()

        def changed(body: ir.Body) -> ir.Body:
            with self.within(s, next(sides)):
                return change(body)

        return walk.with_bodies(s, changed)

    def _counter(self, loop: ir.For) -> Values:
        start, stop, step = map(self.values, (loop.start, loop.stop, loop.step))
        multiple = math.gcd(start.multiple, step.multiple)
        if step.low == step.high < 0:
            return Values(min(stop.low + 1, start.high), start.high, multiple)
        last = max(stop.high - 1, start.low)
        if step.low == step.high > 0 and start.low == start.high:
            last -= (last - start.low) % step.low
        return Values(start.low, last, multiple)

    def _given(self, condition: ir.Expr, truth: bool) -> None:
        match condition, truth:
            case ir.Op(name="not", args=(inner,)), _:
                self._given(inner, not truth)
            case (ir.Op("and", (a, b)) | ir.Where(a, b, ex.FALSE), True) | (ir.Op("or", (a, b)), False):
                self._given(a, truth)
                self._given(b, truth)
            case ir.Op("lt" | "le" as name, (a, b)), _ if a.dtype.is_integer:
                self._order(*((a, b, name == "lt") if truth else (b, a, name == "le")))
            case (ir.Op("eq", (a, b)), True) | (ir.Op("ne", (a, b)), False) if a.dtype.is_integer:
                self._order(a, b, False)
                self._order(b, a, False)

    def _order(self, a: ir.Expr, b: ir.Expr, strictly: bool) -> None:
        x, y = self.values(a), self.values(b)
        if x.low + strictly <= y.high:  # else this is never reached
            self.assume(a, x._replace(high=min(x.high, y.high - strictly)))
            self.assume(b, y._replace(low=max(y.low, x.low + strictly)))

    # Asking.

    def values(self, node: ir.Expr) -> Values:
        """Those that an integer or a bool can have here."""
        if id(node) not in self._found:
            found = self._unwrapped(node)
            self._found[id(node)] = node, found.wrapped(node.dtype) if found else Values(*node.dtype.limits)
        return self._found[id(node)][1]

    def _unwrapped(self, node: ir.Expr) -> Values | None:
        match node:
            case ir.Const():
                return ranges.exactly(int(node.value))
            case ir.Var() | ir.CoreIndex():
                return self._known.get(node)
            case ir.Cast() if node.dtype.is_integer and not node.value.dtype.is_float:
                return self.values(node.value)
            case ir.Where():
                return self.values(node.then).union(self.values(node.otherwise))
            case ir.Op() if node.dtype.is_integer:
                return ranges.apply(node.name, self.values(node.args[0]), self.values(node.args[-1]))
        return None

    def interval(self, node: ir.Expr) -> Interval:
        return self.values(node)[:2]

    def alignment(self, node: ir.Expr) -> int:
        """A power of two that divides it."""
        return ranges.alignment(self.values(node).multiple)

    def divides(self, divisor: int, node: ir.Expr) -> bool:
        return self.values(node).multiple % divisor == 0

    def fits(self, node: ir.Expr, dtype: DType = int32) -> bool:
        low, high = self.interval(node)
        return dtype.limits[0] <= low and high <= dtype.limits[1]

    # Conditions on indices, which are constants where the facts settle them.

    def is_multiple(self, node: ir.Expr, divisor: int) -> ir.Expr:
        return ex.TRUE if self.divides(divisor, node) else ex.eq(ex.mod(node, divisor), 0)

    def le(self, a: int | ir.Expr, b: int | ir.Expr) -> ir.Expr:
        (a_low, a_high), (b_low, b_high) = self.interval(ex.index(a)), self.interval(ex.index(b))
        return ex.TRUE if a_high <= b_low else ex.FALSE if a_low > b_high else ex.le(a, b)

    def inside(
        self, origin: Sequence[ir.Expr], shape: Sequence[int | ir.Expr], extents: Sequence[int | ir.Expr] = ()
    ) -> ir.Expr:
        """Whether a box, or without `extents` one element, lies within a shape."""
        axes = zip(origin, extents or (1,) * len(origin), shape, strict=True)
        return ex.all_of(*(end for at, n, size in axes for end in (self.le(0, at), self.le(at, ex.sub(size, n)))))
