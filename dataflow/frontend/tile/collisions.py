"""Exact dependence testing by enumeration, for small parallel loops whose indices are not affine, as in a butterfly."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping import arithmetic

_MOST_POINTS = 1 << 20
Guards = tuple[tuple[ir.Expr, bool], ...]  # conditions, and the truth that each must have


def _accesses(node: ir.Stmt | ir.Expr, guards: Guards) -> Iterator[tuple[ir.Load | ir.Store, Guards]]:
    if isinstance(node, ir.Load | ir.Store):
        yield node, guards
    if isinstance(node, ir.If | ir.Where):
        yield from _accesses(node.condition, guards)
        for side, truth in ((node.then, True), (node.otherwise, False)):
            for part in side if isinstance(side, tuple) else [side]:
                yield from _accesses(part, (*guards, (node.condition, truth)))
    else:
        for part in walk.operands(node):
            yield from _accesses(part, guards)


class _Points:
    """Every iteration of a loop, for every value that the variables from outside it may have."""

    def __init__(self, loop: ir.Map, outer: dict[ir.Var, range]) -> None:
        ranges = outer | dict(zip(loop.indices, map(range, loop.shape), strict=True))
        grids = np.meshgrid(*ranges.values(), indexing="ij")
        self.values = {var: grid.ravel().astype(var.dtype.numpy) for var, grid in zip(ranges, grids, strict=True)}
        self.run, self.iteration = np.divmod(np.arange(grids[0].size), math.prod(loop.shape))

    def value(self, node: ir.Expr) -> Any:
        if isinstance(node, ir.Var):
            return self.values[node]
        assert isinstance(node, ir.Const | ir.Op | ir.Where | ir.Cast)
        return arithmetic.compute(node, [self.value(part) for part in walk.operands(node)])

    def knows(self, node: object) -> bool:
        return self.values.keys() >= set(walk.find(node, (ir.Var, ir.Load)))

    def may_be(self, condition: ir.Expr, truth: bool) -> Any:
        if self.knows(condition):
            return self.value(condition) == truth
        if isinstance(condition, ir.Where):
            sides = (condition.then, True), (condition.otherwise, False)
            return np.logical_or(*(self.may_be(condition.condition, way) & self.may_be(x, truth) for x, way in sides))
        return np.True_


def never_collides(loop: ir.Map, definitions: Definitions, facts: Facts) -> bool:
    """Whether each element of what it writes is surely touched by one iteration at most."""
    inside, written = list(walk.statements(loop.body)), effects.written(loop.body)
    if not all(isinstance(s, ir.Assign | ir.Store | ir.If) for s in inside):
        return False
    if any(not definitions.is_small(part) for s in inside for part in walk.operands(s)):
        return False
    found = [each for s in loop.body for each in _accesses(s, ()) if each[0].memory in written]
    places = [definitions.expanded(access.indices) for access, _ in found]
    outer = [var for var in walk.find(places, ir.Var) if var not in loop.indices]
    if walk.find(places, ir.Load) or not set(outer).isdisjoint(walk.assigned(loop.body)):
        return False
    if not (all(var.dtype.is_integer for var in outer) and set(loop.indices) <= walk.variables(places)):
        return False
    limits = {var: facts.interval(var) for var in outer}
    if math.prod(high - low + 1 for low, high in limits.values()) * math.prod(loop.shape) > _MOST_POINTS:
        return False
    points = _Points(loop, {var: range(low, high + 1) for var, (low, high) in limits.items()})
    touches: dict[ir.Memory, list[Any]] = {memory: [] for memory in written}
    with np.errstate(all="ignore"):
        for (access, guards), place in zip(found, places, strict=True):
            live = np.ones_like(points.run, bool)
            for condition, truth in guards:
                live &= points.may_be(definitions.expanded(condition), truth)
            columns = np.broadcast_arrays(points.iteration, points.run, *map(points.value, place))
            touches[access.memory].append(np.stack(columns)[:, live])
    for table in map(np.hstack, touches.values()):
        steps = np.diff(table[:, np.lexsort(table)]) != 0
        if (steps[0] & ~steps[1:].any(0)).any():
            return False
    return True
