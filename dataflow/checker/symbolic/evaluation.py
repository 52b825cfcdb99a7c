"""Symbolic execution of expressions, and of the statements that do not synchronise.

Such a statement is never split into cases. Both sides of a branch are run, each under its condition, and one iteration
of a loop, with a symbol for its counter, stands for all of them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import product

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import controls, iteration_count
from corelane.dataflow.analysis.slices import control_slice
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.conditions import Conditions
from corelane.dataflow.checker.symbolic.sums import Value
from corelane.dataflow.checker.symbolic.terms import Terms, limits, negation
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import printer, walk
from corelane.dataflow.ir.dtypes import bool_
from corelane.dataflow.ir.sharding import HERE

MOST_UNROLLED = 64  # iterations of a nest whose results are wanted


class Evaluator(ABC):
    """A subclass says what memory holds, and what to do about each access."""

    def __init__(self, terms: Terms, conditions: Conditions, values: dict[Hashable, Value]) -> None:
        """`values` has the variables and the core's indices. One that is missing may be anything."""
        self.terms, self.conditions, self.values = terms, conditions, values
        self.certain = True  # that the statement in hand runs, and only once
        self._unrolled = 1

    @abstractmethod
    def load(self, node: ir.Load, indices: Sequence[Value]) -> Value: ...

    @abstractmethod
    def slot_number(self, slot: ir.Slot) -> Value: ...

    @abstractmethod
    def touch(self, s: ir.Stmt) -> None:
        """Consider the accesses of the statement itself."""

    @abstractmethod
    def write(self, s: ir.Stmt) -> None:
        """Change what memory holds, for a statement that has no bodies."""

    def is_wanted(self, s: ir.Stmt) -> bool:
        return True

    def is_unchanging(self, memory: ir.Memory) -> bool:
        return False

    def carries(self, s: ir.Stmt) -> bool:
        """Whether a loop or Map leaves results that are worth unrolling it for."""
        return False

    def forget_writes(self, s: ir.Stmt) -> None:  # noqa: B027
        """What the statement and its bodies write may hold anything."""

    # Expressions.

    def value(self, root: ir.Expr) -> Value:
        done: dict[int, Value] = {}
        terms, conditions = self.terms, self.conditions

        def visit(node: ir.Expr) -> Value:
            if isinstance(node, ir.Const):
                return terms.constant(node)
            if isinstance(node, ir.Var | ir.CoreIndex):
                if (found := self.values.get(node)) is None:
                    found = self.values[node] = terms.symbol(limits(node.dtype))
                return found
            if id(node) not in done:
                done[id(node)] = compute(node)
            return done[id(node)]

        def compute(node: ir.Op | ir.Cast | ir.Where | ir.Load | ir.SlotNumber) -> Value:
            match node:
                case ir.Op():
                    return terms.operation(node, list(map(visit, node.args)), conditions)
                case ir.Cast():
                    return terms.cast(node, visit(node.value), conditions)
                case ir.Where():
                    truth = terms.exact(visit(node.condition), bool_, conditions)
                    return terms.choice(truth, visit(node.then), visit(node.otherwise), node.dtype, conditions)
                case ir.Load():
                    return self.load(node, [terms.exact(visit(at), at.dtype, conditions) for at in node.indices])
            return self.slot_number(node.slot)

        return visit(root)

    def exact(self, node: ir.Expr) -> Value:
        return self.terms.exact(self.value(node), node.dtype, self.conditions)

    def before_end(self, loop: ir.For, at: Value, stop: Value) -> Value:
        falling = (ex.constant(loop.step) or 1) < 0
        return self.terms.less(stop, at) if falling else self.terms.less(at, stop)

    # Statements.

    def run(self, body: Sequence[ir.Stmt]) -> None:
        for s in filter(self.is_wanted, body):
            self.touch(s)
            match s:
                case ir.Assign():
                    self.values[s.var] = self.value(s.value)
                case ir.If():
                    self._branch(s)
                case ir.For():
                    self._count(s)
                case ir.While():
                    with self._any_iteration(s):
                        self.touch(s)
                        self._under(self.exact(s.condition), s.body)
                case ir.Map():
                    self.map(s)
                case _:
                    self.write(s)
                    self._forget(walk.defined(s))

    def _forget(self, variables: Collection[ir.Var]) -> None:
        self.values.update((var, self.terms.symbol(limits(var.dtype))) for var in variables)

    def _under(self, truth: Value, body: ir.Body) -> None:
        before = self.conditions, self.certain
        if (inside := self.conditions.given(truth, 1, 1)) is not None:
            self.conditions, self.certain = inside, False
            self.run(body)
            self.conditions, self.certain = before

    def _branch(self, s: ir.If) -> None:
        truth = self.exact(s.condition)
        # Another thread may have fewer conditions to go by, and should come to the same values.
        only_assigns = all(isinstance(each, ir.Assign | ir.If) for each in walk.statements([s]))
        if (known := self.conditions.constant(truth)) is not None and (isinstance(truth, int) or not only_assigns):
            self.run(s.then if known else s.otherwise)
            return
        before, conditions, sides = self.values, self.conditions, []
        for test, body in ((truth, s.then), (negation(truth), s.otherwise)):
            self.values = dict(before)
            sides.append(self.values)
            if conditions.given(test, 1, 1) is None:
                self._imagine(body)
            else:
                self._under(test, body)
        self.values = before
        for var in _assigned(s):
            a, b = (side.get(var) for side in sides)
            if a is None or b is None:
                before.pop(var, None)
            else:
                before[var] = self.terms.choice(truth, a, b, var.dtype, conditions)

    def _imagine(self, body: ir.Body) -> None:
        """The assignments of a side that is not taken, whose values only keep the form of a choice."""
        for s in filter(self.is_wanted, body):
            if isinstance(s, ir.Assign) and not walk.find(s, ir.Load):
                self.values[s.var] = self.value(s.value)

    def _count(self, s: ir.For) -> None:
        start, stop, step = map(self.exact, controls(s))
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and step:
            counted = range(start, stop, step)
            if not counted or (not walk.escapes(s.body) and self.can_unroll(s, iteration_count(counted))):
                self._unroll((s.var,), [counted], s.body)
                return
        with self._any_iteration(s):
            if isinstance(step, int) and step:
                low, high = sums.shrunk(self.conditions.bounds(sums.sub(stop, start)), step, 1 if step > 0 else -1)
                at = sums.add(start, self.terms.symbol((0, max(low, high, 0))), step)
            else:  # it is positive, or the launch stops
                at = sums.add(start, self.terms.symbol((0, math.inf)))
            self.values[s.var] = at
            self._under(self.before_end(s, at, stop), s.body)

    def map(self, s: ir.Map) -> None:
        if not all(s.shape):
            return
        if self.can_unroll(s, math.prod(s.shape)) and not rounds(s):
            self._unroll(s.indices, list(map(range, s.shape)), s.body)
            return
        with self._any_iteration(s):
            self.values.update((var, self.terms.symbol((0, n - 1))) for var, n in zip(s.indices, s.shape, strict=True))
            self._under(1, s.body)

    def can_unroll(self, s: ir.Stmt, iterations: int) -> bool:
        return self._unrolled * iterations <= MOST_UNROLLED and self.carries(s)

    def _unroll(self, counters: Sequence[ir.Var], counted: Sequence[range], body: ir.Body) -> None:
        outer = self._unrolled
        self._unrolled *= math.prod(map(len, counted))
        for point in product(*counted):
            self.values.update(zip(counters, point, strict=True))
            self.run(body)
        self._unrolled = outer

    @contextmanager
    def _any_iteration(self, s: ir.For | ir.While | ir.Map) -> Iterator[None]:
        results = self._results(s) if self.carries(s) and not isinstance(s, ir.Map) else {}
        self._forget(_assigned(s))
        self.forget_writes(s)
        yield
        self._forget(_assigned(s))
        self.forget_writes(s)
        self.values.update(results)

    def _results(self, s: ir.For | ir.While) -> dict[Hashable, Value]:
        """What a loop leaves in variables, where that is a function of its inputs. Loops that read alike are one."""
        found: dict[Hashable, Value] = {}
        for var in _assigned(s):
            text, inputs, memories = _function(s, var)
            if text and all(map(self.is_unchanging, memories)):
                found[var] = self.terms.applied(("loop", text), list(map(self.exact, inputs)), limits(var.dtype))
        return found


@lru_cache(maxsize=1024)
def _assigned(s: ir.Stmt) -> tuple[ir.Var, ...]:
    return tuple(dict.fromkeys(walk.assigned([s])))


@lru_cache(maxsize=1024)
def rounds(s: ir.Map) -> bool:
    """Whether it computes with floats, which a vector unit may round otherwise than scalar code does."""
    return any(op.args[0].dtype.is_float for op in walk.find(s, ir.Op))


@lru_cache(maxsize=1024)
def _function(s: ir.For | ir.While, result: ir.Var) -> tuple[str, list[ir.Expr], list[ir.Memory]]:
    """The part of a loop that decides a variable: as text without its names, its inputs, and what it loads from."""
    mark = ir.Print((result,))
    body = control_slice((s, mark), lambda each: each is mark)
    if walk.find(body, (ir.Atomic, ir.Map, ir.SlotNumber)):
        return "", [], []
    names = {var: ir.Var(f"{var.dtype}.{n}", var.dtype) for n, var in enumerate(walk.find(body, ir.Var))}
    inputs: list[ir.Expr] = [
        *walk.read_unassigned(body),
        *(axis for axis in HERE if axis in walk.find(body, ir.CoreIndex)),
    ]
    return "\n".join(printer.body(walk.substitute(body, names))), inputs, [x.memory for x in walk.find(body, ir.Load)]
