"""What is known of a program's integers at one place in it: their ranges, and what they are multiples of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.affine import Interval
from corelane.dataflow.ir.dtypes import DType, int32, int64

LARGEST_SIZE = 1 << 30
"""Of a tensor along one axis."""


class Ranges:
    def __init__(self, kernel: ir.Kernel, launch: ir.Launch, body: ir.Body, prefix: str) -> None:
        self.known = affine.launch_intervals(launch)
        self.known |= {size: (0, LARGEST_SIZE) for t in kernel.tensors for size in t.shape if isinstance(size, ir.Var)}
        self._powers: dict[ir.Expr, int] = {}
        self._changing = {var for var, times in Counter(walk.assigned(body)).items() if times > 1}
        self._names = (f"{prefix}.{number}" for number in count())

    def fresh(self, dtype: DType = int64, interval: Interval | None = None) -> ir.Var:
        var = ir.Var(next(self._names), dtype)
        if interval:
            self.known[var] = interval
        return var

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is learnt in a branch or a loop does not hold after it."""
        outer = dict(self.known), dict(self._powers)
        try:
            yield
        finally:
            self.known, self._powers = outer

    def assigned(self, var: ir.Var, value: ir.Expr) -> None:
        if var.dtype.is_integer and var not in self._changing:
            self.known[var], self._powers[var] = self.interval(value), self._power(value)

    def entered(self, loop: ir.For) -> None:
        self.known[loop.var] = affine.loop_interval(loop, self.known)
        self._powers[loop.var] = min(self._power(loop.start), self._power(loop.step))

    def interval(self, node: ir.Expr) -> Interval:
        return affine.interval(node, self.known)

    def fits(self, node: ir.Expr, dtype: DType = int32) -> bool:
        low, high = self.interval(node)
        return dtype.limits[0] <= low and high <= dtype.limits[1]

    def _power(self, node: ir.Expr) -> int:
        """A power of two that divides the value."""
        match node:
            case ir.Const():
                return int(node.value) & -int(node.value) or LARGEST_SIZE
            case ir.Var():
                return self._powers.get(node, 1)
            case ir.Cast() if node.value.dtype.is_integer:
                return self._power(node.value)
            case ir.Where():
                return min(self._power(node.then), self._power(node.otherwise))
            case ir.Op(name="mul", args=(a, b)):
                return self._power(a) * self._power(b)
            case ir.Op(name="add" | "sub" | "neg" | "min" | "max" | "mod"):
                return min(map(self._power, node.args))
        return 1

    def divides(self, power: int, node: ir.Expr) -> bool:
        return self._power(node) % power == 0

    # Conditions, folded where the ranges settle them.

    def is_multiple(self, node: ir.Expr, power: int) -> ir.Expr:
        return ex.TRUE if self.divides(power, node) else ex.eq(ex.mod(node, power), 0)

    def le(self, a: int | ir.Expr, b: int | ir.Expr) -> ir.Expr:
        (a_low, a_high), (b_low, b_high) = self.interval(ex.index(a)), self.interval(ex.index(b))
        return ex.TRUE if a_high <= b_low else ex.FALSE if a_low > b_high else ex.le(a, b)

    def inside(self, at: tuple[ir.Expr, ...], shape: tuple[int | ir.Expr, ...]) -> ir.Expr:
        ends = ((self.le(0, index), self.le(index, ex.sub(size, 1))) for index, size in zip(at, shape, strict=True))
        return ex.all_of(*(condition for pair in ends for condition in pair))
