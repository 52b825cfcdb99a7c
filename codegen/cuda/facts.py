"""What is certain about a program's integers: their ranges, and what they are multiples of."""

from __future__ import annotations

import math
from collections import Counter

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir.affine import Interval

ANY_POWER = 1 << 20  # stands for the alignment of zero
_LARGEST_SIZE = 1 << 48


def alignment(number: int) -> int:
    """The largest power of two that divides a number."""
    return math.gcd(number, ANY_POWER)


class Facts:
    """They hold at every point of the program, so only variables with one definition have any."""

    def __init__(self, kernel: ir.Kernel, launch: ir.Launch, program: ir.Program) -> None:
        self.known = affine.launch_intervals(launch)
        self.known |= {n: (0, _LARGEST_SIZE) for t in kernel.tensors for n in t.shape if isinstance(n, ir.Var)}
        self._multiples: dict[ir.Expr, int] = {}
        self._intervals: dict[int, tuple[ir.Expr, Interval]] = {}
        counts = Counter(walk.assigned(program.body))
        maps = [s for s in walk.statements(program.body) if isinstance(s, ir.Map)]
        as_index = Counter(index for s in maps for index in s.indices)
        for each in maps:
            for index, size in zip(each.indices, each.shape, strict=True):
                if counts[index] == as_index[index]:
                    self.known[index] = (0, max(size - 1, self.known.get(index, (0, 0))[1]))
        for s in walk.statements(program.body):
            if isinstance(s, ir.Assign | ir.For) and counts[s.var] == 1 and s.var.dtype.is_integer:
                if s.var not in kernel.scalars:
                    self._define(s)

    def _define(self, statement: ir.Assign | ir.For) -> None:
        if isinstance(statement, ir.For):
            low, high = affine.loop_interval(statement, self.known)
            multiple = min(self.multiple(statement.start), self.multiple(statement.step))
        else:
            low, high = affine.interval(statement.value, self.known)
            multiple = self.multiple(statement.value)
        self.known[statement.var] = (min(low, 0), max(high, 0))  # a variable starts at zero
        self._multiples[statement.var] = multiple

    def interval(self, node: ir.Expr) -> Interval:
        if id(node) not in self._intervals:
            self._intervals[id(node)] = node, affine.interval(node, self.known)
        return self._intervals[id(node)][1]

    def multiple(self, node: ir.Expr) -> int:
        """A power of two that divides the expression."""
        match node:
            case ir.Const() if node.dtype.is_integer:
                return alignment(int(node.value))
            case ir.Cast(bitwise=False) if node.value.dtype.is_integer:
                return self.multiple(node.value)
            case ir.Op(name="mul", args=(a, b)):
                return min(self.multiple(a) * self.multiple(b), ANY_POWER)
            case ir.Op(name="add" | "sub" | "neg" | "min" | "max" | "mod"):
                return min(map(self.multiple, node.args))
            case ir.Where():
                return min(self.multiple(node.then), self.multiple(node.otherwise))
        return self._multiples.get(node, 1) if isinstance(node, ir.Var) else 1
