"""Packed weights on tensor cores: they are unpacked in registers, two at a time, as the left operand of mma.sync.

The order of a dot product's terms is free. So a lane takes 16 adjacent bytes of a row, and `x` is put in its order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.packed_shapes import CHUNK_BYTES, LANE_BYTES, rows_a_warp
from corelane.codegen.llvm.builder import Value, i32, literal
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import formats
from corelane.dataflow.ir.dtypes import Format, bfloat16, float32, int32, uint8
from corelane.dataflow.ir.formulas import Term
from corelane.dataflow.passes.packed_products import PlaneProduct

_SIGN = 0x8000


def _twice(bits: int) -> Value:
    return i32(ex.wrapped(bits * 0x10001, int32))


class _Pairs:
    """Arithmetic on both halves of a word, as 16-bit floats."""

    def __init__(self, team: MemoryEmitter, dtype: Format, is_bfloat16: bool) -> None:
        self.team, self.f, self.dtype = team, team.f, dtype
        self.name, self.digits, self.bias = ("bf16", 7, 127) if is_bfloat16 else ("f16", 10, 15)

    def _power(self, exponent: int) -> int:
        return self.bias + exponent << self.digits

    def _fma(self, a: Value, b: Value, c: Value | None = None) -> Value:
        return ptx.one(self.f, "i32", f"fma.rn.{self.name}x2 $0, $1, $2, $3;", a, b, c or _twice(_SIGN), pure=True)

    def _field(self, word: Value, start: int, bits: int, to: int, beside: Value) -> Value:
        """So many bits of each half, moved from `start` to `to`, in exclusive or with another word."""
        moved = self.f.binary("shl" if to > start else "lshr", word, abs(to - start))
        return ptx.masked_xor(self.f, moved, _twice(2**bits - 1 << to), beside)

    def scale(self, byte: Value) -> Value:
        code = ir.Var(".0", uint8)
        bits = formats.scale_value(Term(code).to(int32), self.dtype).bits(int32)
        return self.team.expand(((code,), ((bits >> 16) * 0x10001).expr), [byte])

    def values(self, word: Value, start: int, scale: Value | None) -> Value:
        """Of the two elements that start at this bit of each half."""
        dtype, size = self.dtype, self.dtype.bits - 1
        if dtype.is_integer or dtype.element is None:  # under this exponent, the last bit counts 1
            zero = self._power(self.digits) | 8 * (dtype.kind == "int")
            biased = self._field(word, start, size + dtype.is_integer, 0, _twice(zero))
            value = self._fma(biased, _twice(self._power(0)), _twice(zero | _SIGN))
            value = value if dtype.is_integer else self._field(word, start + size, 1, 15, value)
        else:  # its exponent goes in the last bits of a wider one, so that subnormals stay subnormal
            digits, bias = (1, 1) if dtype.bits == 4 else (3, 7)
            tiny = self._field(word, start, size, self.digits - digits, i32(0))
            value = self._fma(self._field(word, start + size, 1, 15, tiny), _twice(self._power(self.bias - bias)))
            if dtype.bits == 8:  # the code for NaN came out as 480, which alone overflows when times 1.125 * 2^119
                value = self._fma(self._fma(value, _twice(self._power(119) | 1 << 4)), i32(0), value)
        return self._fma(value, scale) if scale else value


class PlaneProductEmitter:
    """A warp takes some rows of the weights, and one part of the inner dimension."""

    def __init__(self, team: MemoryEmitter, statement: PlaneProduct) -> None:
        self.team, self.f, self.s, self.dtype = team, team.f, statement, statement.dtype
        self.pairs = _Pairs(team, self.dtype, statement.x.dtype is bfloat16)
        self.origins = {box: team.origin(box) for box in (statement.x, statement.sums, *statement.planes)}
        self.quad, self.member = team.digits([0, 0, 1, 2, 4] + [0] * 8), team.digits([1, 2] + [0] * 11)

    def _read(self, box: ir.Region, at: Sequence[Index], count: int, ragged: bool = False) -> list[Value]:
        team, pad = self.team, ex.const(0, box.dtype) if ragged else None
        return team.read(box.memory, team.within(box, self.origins[box], at), box.axes[-1], count, pad)

    def emit(self) -> None:
        team, f, (parts, columns, rows) = self.team, self.f, self.s.sums.shape
        height, chunks = rows_a_warp(rows), self.s.planes[0].shape[1] // CHUNK_BYTES // parts
        with f.loop(team.warp, parts * rows // height, team.threads // 32, "i32") as unit:
            group, part = team.unravel(unit, [rows // height, parts])
            row, tiles = team.sum(self.quad, group, height), product(range(0, height, 16), range(0, columns, 8))
            totals = {tile: [f.variable("float", literal("float", 0)) for _ in range(4)] for tile in tiles}
            with team.count(chunks) as step:
                chunk = team.sum(step, part, chunks)
                self._multiply(row, team.sum(team.sum(Index(), chunk, 4), self.member), totals)
            for (top, left), places in totals.items():
                for n, place in enumerate(places):
                    if left + n % 2 < columns:
                        column = team.sum(Index(offset=left + n % 2), self.member, 2)
                        self._add([part, column, row.plus(top + n // 2 * 8)], f.load("float", place))

    def _add(self, at: Sequence[Index], value: Value) -> None:
        team, sums = self.team, self.s.sums
        with team.only(team.below(at[1], sums.shape[1])):
            total = team.operation("add", float32, [self._read(sums, at, 1)[0], value])
            team.write(sums.memory, team.within(sums, self.origins[sums], at), [total])

    def _multiply(self, row: Index, piece: Index, totals: dict[tuple[int, int], list[Value]]) -> None:
        """`piece` counts a lane's bytes along the row."""
        f, name = self.f, self.pairs.name
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        text += f"{ptx.operands(0, 4)}, {ptx.operands(4, 4)}, {ptx.operands(8, 2)}, {ptx.operands(0, 4)};"
        rights = {left: list(self._x(left, piece)) for top, left in totals if top == 0}
        weights = {
            top + n: list(self._weights(row.plus(top + n), piece)) for top, left in totals if not left for n in (0, 8)
        }
        for k in range(0, len(rights[0]), 2):
            for (top, left), places in totals.items():
                fragment = (weights[top + n][k + step] for step in (0, 1) for n in (0, 8))
                sums = ptx.asm(f, text, *fragment, *rights[left][k : k + 2], tied=[f.load("float", p) for p in places])
                for place, value in zip(places, sums, strict=True):
                    f.store(value, place)

    def _x(self, first: int, piece: Index) -> Iterator[Value]:
        """In pairs whose weights lie half a word apart."""
        count, half = LANE_BYTES * 8 // self.dtype.bits, 16 // self.dtype.bits
        at = self.quad.plus(first), self.team.sum(Index(), piece, count)
        values = self._read(self.s.x, at, count, ragged=first + 8 > self.s.x.shape[0])
        for word, n in product(range(0, count, 2 * half), range(half)):
            yield from self.team.pack([values[word + n], values[word + n + half]])

    def _weights(self, row: Index, piece: Index) -> Iterator[Value]:
        team, (codes, *rest), bits = self.team, self.s.planes, self.dtype.bits
        words = team.pack(self._read(codes, [row, team.sum(Index(), piece, LANE_BYTES)], LANE_BYTES))
        scales: Sequence[Value | None] = [None]
        if rest:
            count, group = LANE_BYTES * 8 // bits, self.dtype.group
            if count >= group:
                first = team.sum(Index(), piece, count // group)
            else:
                first = Index(self.f.binary("udiv", team.whole(piece, "i32"), group // count), 0, 0, piece.high, 1)
            scales = [self.pairs.scale(byte) for byte in self._read(rest[0], [row, first], max(count // group, 1))]
        for (n, word), start in product(enumerate(words), range(0, 16, bits)):
            yield self.pairs.values(word, start, scales[n * len(scales) // len(words)])
