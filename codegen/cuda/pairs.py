"""TMA multicast: finding, by uniformity analysis, the loads that two neighbouring cores both make.

Such a load has the same source on both cores, and they come to it, and to its ring's slots, in the same order. So each
can also wait for the other's consumer to free the slot: that consumer needs only loads which both have already made.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from corelane.codegen.cuda.transfers import Boxes, Move
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import straddles_sectors
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_SMALLEST = 4 << 20  # bytes of a tensor whose loads repay the slower start of a launch in clusters


class Pairing(NamedTuple):
    axis: int  # of the grid. Along it, cores 2n and 2n + 1 are a pair
    loads: Mapping[Move, ir.Ring]  # with the rings that they fill


class _Uniformity(IntEnum):
    """Of a value on the two cores of a pair."""

    NONE = 0
    NEAR = 1  # they differ at most in the lowest bit
    SAME = 2


class _UniformityAnalysis:
    """Uniformity analysis: what a program does alike on both cores."""

    def __init__(self, program: ir.Program, facts: Facts, axis: int) -> None:
        self.facts, self.axis, self.definitions = facts, axis, Definitions(program.body)
        self.known = dict[ir.Var, _Uniformity]()
        self._found: dict[int, _Uniformity] = {}
        self.in_step: set[ir.Stmt] = set()  # the statements that both run, in the same order
        if not any(isinstance(s, ir.Break | ir.Continue) for s in walk.statements(program.body)):
            self._follow(program.body)

    def _follow(self, body: ir.Body) -> None:
        for s in body:
            self.in_step.add(s)
            if isinstance(s, ir.Assign):
                self._define(s.var, self._uniformity(s.value))
            elif isinstance(s, ir.If) and self.same(s.condition):
                self._follow(s.then + s.otherwise)
            elif isinstance(s, ir.For) and self.same(s.stop, s.step):
                start = self._uniformity(s.start)
                if start is _Uniformity.SAME or (start and self._is_even(s.stop) and self._is_stride(s.step)):
                    self._define(s.var, start)
                    self._follow(s.body)

    def _define(self, var: ir.Var, uniformity: _Uniformity) -> None:
        if self.definitions.is_single(var):
            self.known[var] = uniformity

    def same(self, *nodes: ir.Expr) -> bool:
        return all(self._uniformity(node) is _Uniformity.SAME for node in nodes)

    def _is_even(self, node: ir.Expr) -> bool:
        return self.facts.alignment(node) > 1 and self.same(node)

    def _is_stride(self, node: ir.Expr) -> bool:
        return self.facts.interval(node)[0] > 0 and self._is_even(node)

    def _uniformity(self, node: ir.Expr) -> _Uniformity:
        if id(node) not in self._found:  # expressions share subtrees
            self._found[id(node)] = self._judge(node)
        return self._found[id(node)]

    def _judge(self, node: ir.Expr) -> _Uniformity:
        match node:
            case ir.Var():
                return self.known.get(node, _Uniformity.NONE if self.definitions.counts[node] else _Uniformity.SAME)
            case ir.CoreIndex():
                return _Uniformity.NEAR if node.axis == self.axis else _Uniformity.SAME
            case ir.Load() | ir.SlotNumber():
                return _Uniformity.NONE
            case ir.Op(name="add", args=(a, b)) if self._is_even(a) or self._is_even(b):
                return min(self._uniformity(a), self._uniformity(b))
            case ir.Op(name="mod", args=(a, b)) if self._is_stride(b):
                return self._uniformity(a)
            case ir.Op(name="floordiv", args=(a, b)) if self._is_stride(b):
                return _Uniformity.SAME if self._uniformity(a) else _Uniformity.NONE
            case ir.Op(name="lt", args=(a, b)) if self._is_even(b):
                return _Uniformity.SAME if self._uniformity(a) else _Uniformity.NONE
            case ir.Cast(bitwise=False) if node.dtype.is_integer and node.value.dtype.is_integer:
                return self._uniformity(node.value)
            case ir.Where() if self.same(node.condition):
                return min(self._uniformity(node.then), self._uniformity(node.otherwise))
        return _Uniformity.SAME if self.same(*walk.operands(node)) else _Uniformity.NONE


def gains(boxes: Boxes) -> bool:
    """Whether multicast is quicker, which it is where the rows of a large tensor straddle the L2 cache's sectors."""
    tensor, sides = boxes.tensor, dict(zip(boxes.axes[1:], boxes.box[1:], strict=True))
    nbytes = tensor.dtype.itemsize * math.prod(ex.constant(size) or _SMALLEST for size in tensor.shape)
    return nbytes >= _SMALLEST and straddles_sectors(tensor, [axis for axis in sides if sides[axis] > 1])


def best(program: ir.Program, grid: tuple[int, int], facts: Facts, loads: Mapping[Move, ir.Ring]) -> Pairing | None:
    """The pairs that have the most bytes of these loads in common, if any."""
    reserves = [s for s in walk.statements(program.body) if isinstance(s, ir.Reserve)]
    choices = []
    for axis in (axis for axis in (1, 0) if grid[axis] % 2 == 0):
        twins = _UniformityAnalysis(program, facts, axis)
        apart = {s.slot.ring for s in reserves if s not in twins.in_step}
        alike = (s for s in loads if s in twins.in_step and twins.same(*s.src.origin, *s.dst.origin))
        if common := {s: loads[s] for s in alike if loads[s] not in apart}:
            choices.append(Pairing(axis, common))
    return max(choices, key=lambda pairing: sum(s.dst.nbytes for s in pairing.loads), default=None)
