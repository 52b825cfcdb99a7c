"""The communication graph: which cores a statement may connect, by abstract interpretation on all cores at once."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import mutable_variables
from corelane.dataflow.analysis.dependence import controls, operands
from corelane.dataflow.analysis.slices import control_slice
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping import arithmetic

Pairs: TypeAlias = set[tuple[int, int]]  # the numbers of a sender and a receiver
_MOST_ITERATIONS = 4096  # of all of a program's loops; beyond these, a counter is unknown


def connections(launch: ir.Launch) -> dict[ir.Stmt, Pairs | None]:
    """For each statement that communicates, no fewer pairs than it has. None stands for any."""
    found: dict[ir.Stmt, Pairs | None] = {}
    for program in launch.programs:
        if body := control_slice(program.body, walk.communicates):
            found |= _Interpreter(launch.grid, body).pairs()
    return found


def _named(statement: ir.Stmt) -> ir.Cores:
    return walk.find(statement, ir.Cores)[0]


class _Interpreter:
    """A value is an array with an element for each core, or None if it is not known."""

    def __init__(self, grid: tuple[int, int], body: ir.Body) -> None:
        self.grid, self.body, self.mutable, self.left = grid, body, mutable_variables(body), _MOST_ITERATIONS
        self.cores = np.arange(math.prod(grid))
        self.values: dict[ir.Expr, Any] = {ir.CoreIndex(n): at for n, at in enumerate(np.divmod(self.cores, grid[1]))}
        self.rectangles: dict[ir.Stmt, set[tuple[int, ...]]] = defaultdict(set)  # each after the core that names it
        self.unknown: set[ir.Stmt] = set()
        self.counters: dict[ir.Expr, tuple[Any, Any]] = {}  # the starts and steps of those whose values are not known
        with np.errstate(all="ignore"):
            self._run(body, self.cores >= 0)

    def pairs(self) -> dict[ir.Stmt, Pairs | None]:
        statements = filter(walk.communicates, walk.statements(self.body))
        return {s: None if s in self.unknown else self._pairs(s) for s in statements}

    def _pairs(self, statement: ir.Stmt) -> Pairs:
        found = {
            (core, row * self.grid[1] + column)
            for core, top, left, rows, columns in self.rectangles[statement]
            for row in range(max(top, 0), min(top + rows, self.grid[0]))
            for column in range(max(left, 0), min(left + columns, self.grid[1]))
        }
        return {(other, core) for core, other in found} if isinstance(statement, ir.Receive) else found

    def _value(self, node: ir.Expr) -> Any:
        if isinstance(node, ir.Var | ir.CoreIndex | ir.Load | ir.SlotNumber):
            return None if node in self.mutable else self.values.get(node)
        if walk.tree_size(node) > walk.LARGEST_TREE:
            return None
        args = [self._value(part) for part in operands(node)]
        if isinstance(node, ir.Op) and node.name == "mod" and args[0] is None and args[1] is not None:
            start, step = self.counters.get(node.args[0], (None, None))  # as where a core keeps one part of a split
            args[0] = start if step is not None and args[1].all() and not (step % args[1]).any() else None
        if any(arg is None for arg in args) or node.dtype.is_float:
            return None
        return np.broadcast_to(arithmetic.compute(node, args), self.cores.shape)

    def _run(self, body: ir.Body, active: Any) -> None:
        for s in body if active.any() else ():
            if isinstance(s, ir.Assign):
                self.values[s.var] = self._value(s.value)
            elif isinstance(s, ir.If):
                taken = self._value(s.condition)
                self._run(s.then, active if taken is None else active & taken)
                self._run(s.otherwise, active if taken is None else active & ~taken)
            elif isinstance(s, ir.For):
                self._loop(s, active)
            elif isinstance(s, ir.While):
                self._run(s.body, active)
            elif walk.communicates(s):
                parts = [self._value(part) for part in walk.operands(_named(s))]
                if any(part is None for part in parts):
                    self.unknown.add(s)
                else:
                    self.rectangles[s].update(map(tuple, np.column_stack([self.cores, *parts])[active].tolist()))
            elif isinstance(s, ir.Atomic) and s.old:
                self.values[s.old] = None

    def _loop(self, loop: ir.For, active: Any) -> None:
        start, stop, step = bounds = [self._value(part) for part in controls(loop)]
        heads = (_named(s) if walk.communicates(s) else walk.head(s) for s in walk.statements(loop.body))
        steers = any(loop.var in walk.variables(head) for head in heads)
        if steers and all(part is not None for part in bounds):
            counts = np.where(active, np.ceil((stop.astype(float) - start) / step), 0)
            if (most := counts.max()) <= self.left:
                self.left -= int(most)
                for n in range(int(most)):
                    self.values[loop.var] = start + n * step
                    self._run(loop.body, active & (n < counts))
                return
        self.values[loop.var], self.counters[loop.var] = None, (start, step)
        self._run(loop.body, active)
        del self.counters[loop.var]
