"""Finds every execution of some statements, on every core, with NumPy: one lane for each iteration of the loops around.

It is some fifty times quicker than stepping, but cannot follow a value from one iteration of a loop into the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Dependence, Leaf, controls, operands
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping import arithmetic
from corelane.dataflow.stepping.translation import Scalars

Array: TypeAlias = Any
LANES_PER_EVENT = 64  # that cost as much as stepping one event
_MOST_LANES = 1 << 24


class Iterations:
    """Executions of one place in a program. A variable's value is a scalar, an array over the lanes, or None."""

    def __init__(self, size: int, outer: Iterations | None = None, source: Array = None) -> None:
        self.size, self.outer, self.source = size, outer, source  # `source` has each lane's lane in `outer`
        self.values: dict[Leaf, Array] = {}

    @classmethod
    def of_grid(cls, grid: tuple[int, int]) -> Iterations:
        """One lane for each core, row by row."""
        lanes = cls(grid[0] * grid[1])
        lanes.values[ir.CoreIndex(0)], lanes.values[ir.CoreIndex(1)] = np.divmod(np.arange(lanes.size), grid[1])
        return lanes

    def forget(self, s: ir.Stmt) -> None:
        self.values.update((var, None) for var in walk.assigned([s]))

    def lookup(self, leaf: Leaf) -> Array:
        if leaf not in self.values:
            value = self.outer.lookup(leaf) if self.outer else arithmetic.typed(0, leaf.dtype)
            self.values[leaf] = value[self.source] if np.ndim(value) else value
        return self.values[leaf]

    def evaluate(self, root: ir.Expr) -> Array:
        """None if it is not known."""
        done: dict[int, Array] = {}

        def visit(node: ir.Expr) -> Array:
            if id(node) not in done:
                if isinstance(node, Leaf):
                    done[id(node)] = self.lookup(node)
                elif isinstance(node, ir.Load | ir.SlotNumber):
                    done[id(node)] = None
                else:
                    args = [visit(operand) for operand in operands(node)]
                    done[id(node)] = None if any(arg is None for arg in args) else arithmetic.compute(node, args)
            return done[id(node)]

        with np.errstate(all="ignore"):
            return visit(root)

    def numbers(self, node: ir.Expr) -> Array:
        """An integer or bool expression's value in each lane."""
        value = self.evaluate(node)
        if value is None or np.any(np.abs(value := np.asarray(value, np.int64)) >> 61):
            raise Inconclusive("a value depends on data, or on an earlier iteration of a loop")
        return np.broadcast_to(value, self.size)


@dataclass
class Executions:
    """Those of one statement. `place` counts the wanted executions that come before each on its core."""

    statement: ir.Stmt
    numbers: list[Array]
    core: Array  # row by row
    place: Array


def unroll(
    body: ir.Body,
    grid: tuple[int, int],
    parameters: Sequence[ir.Var],
    scalars: Scalars,
    wanted: Callable[[ir.Stmt, Dependence], Sequence[ir.Expr] | None],
    budget: Budget,
) -> list[Executions]:
    """`wanted` gives the expressions to evaluate at a statement, or None. It sees Maps and opaque statements whole."""
    lanes = Iterations.of_grid(grid)
    lanes.values.update({var: arithmetic.typed(scalars[var.name], var.dtype) for var in parameters})
    return _Unroller(Dependence(body), wanted, budget).body(body, lanes)[0]


def spread(counts: Array, budget: Budget) -> tuple[Array, Array]:
    """For each of `counts[n]` iterations of every n: that n, and the iteration's number."""
    total = int(counts.sum(dtype=np.float64))
    if total > _MOST_LANES or (budget.left is not None and total // LANES_PER_EVENT > budget.left):
        raise Inconclusive("there are too many iterations")
    budget.spend(total // LANES_PER_EVENT)
    source = np.repeat(np.arange(len(counts)), counts)
    return source, np.arange(total) - (np.cumsum(counts) - counts)[source]


class _Unroller:
    """Each method gives the executions, whose `core` and `place` go by its lanes, and their number in each lane."""

    def __init__(
        self, dependence: Dependence, wanted: Callable[[ir.Stmt, Dependence], Sequence[ir.Expr] | None], budget: Budget
    ) -> None:
        self.dependence, self.wanted, self.budget = dependence, wanted, budget

    def body(self, body: ir.Body, lanes: Iterations) -> tuple[list[Executions], Array]:
        found, counts = [], np.zeros(lanes.size, np.int64)
        for s in body:
            if isinstance(s, ir.If | ir.For | ir.While) and not self.dependence.is_opaque(s):
                inner, more = self.branch(s, lanes) if isinstance(s, ir.If) else self.loop(s, lanes)
                for each in inner:
                    each.place += counts[each.core]
                found += inner
                counts += more
                continue
            if (nodes := self.wanted(s, self.dependence)) is not None:
                self.budget.spend(5 + lanes.size // LANES_PER_EVENT)
                found.append(Executions(s, list(map(lanes.numbers, nodes)), np.arange(lanes.size), counts.copy()))
                counts += 1
            if isinstance(s, ir.Assign):
                lanes.values[s.var] = lanes.evaluate(s.value)
            else:
                lanes.forget(s)
        return found, counts

    def branch(self, s: ir.If, lanes: Iterations) -> tuple[list[Executions], Array]:
        condition, found, counts = lanes.numbers(s.condition), [], np.zeros(lanes.size, np.int64)
        sides = []
        for body, chosen in ((s.then, np.flatnonzero(condition)), (s.otherwise, np.flatnonzero(condition == 0))):
            sides.append(side := Iterations(len(chosen), lanes, chosen))
            inner, counts[chosen] = self.body(body, side)
            for each in inner:
                each.core = chosen[each.core]
            found += inner
        for var in set(walk.assigned([s])):
            values, merged = [side.lookup(var) for side in sides], None
            if all(value is not None for value in values):
                merged = np.empty(lanes.size, var.dtype.numpy)
                merged[sides[0].source], merged[sides[1].source] = values
            lanes.values[var] = merged
        return found, counts

    def loop(self, s: ir.For | ir.While, lanes: Iterations) -> tuple[list[Executions], Array]:
        if isinstance(s, ir.While) or walk.escapes(s.body):
            raise Inconclusive("a loop's iterations are not known at its start")
        start, stop, step = map(lanes.numbers, controls(s))
        if not isinstance(s.step, ir.Const) and (step <= 0).any():
            raise Inconclusive("a loop's step is not positive")
        iterations = np.maximum(-((start - stop) // step), 0)
        source, iteration = spread(iterations, self.budget)
        inside = Iterations(len(source), lanes, source)
        inside.forget(s)
        inside.values[s.var] = (start[source] + iteration * step[source]).astype(s.var.dtype.numpy, copy=False)
        found, counts = self.body(s.body, inside)
        before = np.concatenate(([0], np.cumsum(counts)))
        ends = np.cumsum(iterations)
        first = before[ends - iterations]
        for each in found:
            each.place += before[each.core]
            each.core = source[each.core]
            each.place -= first[each.core]
        lanes.forget(s)
        return found, before[ends] - first
