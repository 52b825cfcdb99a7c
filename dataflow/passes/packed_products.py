"""How `unpack_formats` multiplies by a packed matrix.

With few rows on the other side, each weight is used about once, so it is unpacked where it is multiplied. That leaves
partial sums, which are added up once, after the loop if they can wait.

                                     sums = 0
for k in range(0, n, 1):             for k in range(0, n, 1):
  acc += x @ w.T               ->      map (i, j): sums[i, j] += x[0, j] * w[i, j] + x[0, j + 256] * w[i, j + 256]
                                     acc = reduce add sums along 1 accumulating
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import affine, dtypes, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, Format
from corelane.dataflow.passes.planes import Planes

_SUMS = 8192  # few enough for a GPU's registers, or for a CPU's first cache
_RUN, _MOST_FOLDED = 128, 16  # the shortest row of sums that is halved, and the most products in one sum


@dataclass(frozen=True, slots=True, eq=False)
class PlaneProduct(ir.TargetStatement):
    """`sums[p] += x @ weights.T`, over the p-th of so many equal parts of the inner dimension."""

    sums: ir.Region
    x: ir.Region
    planes: tuple[ir.Region, ...]  # of the weights
    dtype: Format

    def touched(self) -> list[tuple[ir.Region, walk.Mode]]:
        return [*((region, "read") for region in (self.x, *self.planes, self.sums)), (self.sums, "write")]


Parts: TypeAlias = Callable[[ir.Region, ir.Region], int]
"""For `x` and packed weights, into how many parts a target cuts their PlaneProduct. It gives 0 if it has none."""


def _transposed(region: ir.Region) -> ir.Region:
    return replace(region, shape=region.shape[::-1], axes=region.axes[::-1])


def _operand_type(own: DType, other: DType) -> DType:
    """A type that holds a packed operand's values, and with which the product runs fastest."""
    if not isinstance(own, Format):
        return own
    if own.is_integer and not other.is_float:
        return dtypes.uint8 if own.kind == other.kind == "uint" else dtypes.int8
    if other is dtypes.float16 and not own.is_scaled:
        return other
    return dtypes.bfloat16 if other.is_narrow or other.is_packed else dtypes.float32


class Products:
    def __init__(self, planes: Planes, parts: Parts) -> None:
        self._planes, self._parts = planes, parts
        self._ends: dict[ir.Stmt, tuple[ir.Stmt, ir.Matmul]] = {}  # that add up sums: what clears those, and for what

    def lowered(self, s: ir.Matmul) -> Iterator[ir.Stmt]:
        for x, weights, swapped in ((s.a, _transposed(s.b), False), (_transposed(s.b), s.a, True)):
            if (
                s.dst.dtype.widened is dtypes.float32
                and self._is_aligned(weights)
                and (parts := self._parts(x, weights))
            ):
                yield from self._by_target(s, x, weights, parts, swapped)
                return
        if 1 in s.dst.shape:
            yield from self._dot_products(s)
            return
        before: list[ir.Stmt] = []
        a = self._planes.unpacked(s.a, _operand_type(s.a.dtype, s.b.dtype), s, before)
        b = self._planes.unpacked(s.b, _operand_type(s.b.dtype, s.a.dtype), s, before)
        yield from (*before, replace(s, a=a, b=b))

    def _is_aligned(self, weights: ir.Region) -> bool:
        """Whether its rows are whole groups."""
        if not isinstance(dtype := weights.dtype, Format) or not self._planes.is_split(weights.memory):
            return False
        whole = weights.axes[1] == len(weights.origin) - 1 and weights.shape[1] % dtype.group == 0
        return whole and affine.quotient(weights.origin[-1], dtype.group) is not None

    def _summed(self, s: ir.Matmul, sums: ir.Buffer, step: ir.Stmt, end: ir.Stmt) -> ir.Body:
        start = self._planes.filled(ex.whole(sums), ex.const(0, sums.dtype), s)
        self._ends[end] = start, s
        return start, step, end

    def _stored_sum(self, terms: Sequence[ir.Expr], memory: ir.Memory, at: tuple[ir.Expr, ...]) -> Iterator[ir.Stmt]:
        """A statement for each term, so that a back end need not load them all at once."""
        total = terms[0]
        for term in terms[1:]:
            yield (
                step := ir.Assign(ir.Var(self._planes.names.fresh("partial"), term.dtype), ex.op("add", term, total))
            )
            total = step.var
        yield ir.Store(memory, at, ex.cast(total, memory.dtype))

    def _by_target(self, s: ir.Matmul, x: ir.Region, weights: ir.Region, parts: int, swapped: bool) -> ir.Body:
        assert isinstance(weights.dtype, Format)
        sums = self._planes.scratch("sums", dtypes.float32, (parts, *s.dst.shape), s)
        box = ir.Region(
            sums, (ex.ZERO,) * 3, (parts, x.shape[0], weights.shape[0]), (0, 2, 1) if swapped else (0, 1, 2)
        )
        step = PlaneProduct(box, x, tuple(self._planes.boxes(weights)), weights.dtype, span=s.span)

        def added(at: Sequence[ir.Var]) -> Iterator[ir.Stmt]:
            terms: list[ir.Expr] = [ir.Load(sums, (ex.index(part), *at)) for part in range(parts)]
            terms += [ex.cast(ir.Load(s.dst.memory, ex.element(s.dst, at)), sums.dtype)] * s.accumulate
            return self._stored_sum(terms, s.dst.memory, ex.element(s.dst, at))

        return self._summed(s, sums, step, self._planes.map(s.dst.shape, added, s))

    def _dot_products(self, s: ir.Matmul) -> ir.Body:
        """A Map adds up the products that lie `length` apart."""
        planes, along, wide = self._planes, int(s.dst.shape[0] == 1), s.dst.dtype.widened
        matrix = (s.a, s.b)[along]
        inner = int((matrix.axes[0] < matrix.axes[1]) != bool(along))  # the sums lie as the matrix does
        outputs, length = s.dst.shape[along], s.a.shape[1]
        while outputs * length > _SUMS and length % _RUN == 0 and s.a.shape[1] < _MOST_FOLDED * length:
            length //= 2
        sums = planes.scratch("sums", wide, (outputs, length)[:: 1 if inner else -1], s)

        def added(at: Sequence[ir.Var]) -> Iterator[ir.Stmt]:
            row, column = (ex.ZERO, at[1 - inner])[:: 1 if along else -1]
            places = (ex.add(at[inner], start) for start in range(0, s.a.shape[1], length))
            terms = (
                ex.op("mul", planes.read(s.a, (row, k), wide), planes.read(s.b, (k, column), wide)) for k in places
            )
            return self._stored_sum([ir.Load(sums, tuple(at)), *terms], sums, tuple(at))

        line = replace(s.dst, shape=(outputs,), axes=(s.dst.axes[along],))
        end = ir.Reduce("add", line, ex.whole(sums), inner, s.accumulate, span=s.span)
        return self._summed(s, sums, planes.map(sums.shape, added, s), end)

    def hoisted(self, loop: ir.For | ir.While) -> ir.Body:
        """The loop, with the sums that only accumulate cleared before it and added up after it."""
        ends = [s for s in loop.body if s in self._ends and _can_wait(s, self._ends[s][1], loop)]
        starts = [self._ends[end][0] for end in ends]
        return *starts, replace(loop, body=tuple(s for s in loop.body if s not in (*starts, *ends))), *ends


def _can_wait(end: ir.Stmt, product: ir.Matmul, loop: ir.For | ir.While) -> bool:
    dst, others = product.dst, replace(loop, body=tuple(s for s in loop.body if s is not end))
    fixed = all(isinstance(at, ir.Const) for at in dst.origin) and isinstance(dst.memory, ir.Buffer)
    return product.accumulate and fixed and not dst.dtype.is_narrow and dst.memory not in effects.touched([others])
