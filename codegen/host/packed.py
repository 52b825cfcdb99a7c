"""A product of a few rows and packed weights, which are unpacked in registers.

Codes become small integers, or halves, a whole vector of bytes at a time, and only then widen to floats. The low and
the high codes of those bytes are not interleaved again: `x` is sorted into even and odd elements once instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from corelane.codegen.host.boxes import chunks
from corelane.codegen.host.core import Core, Index, Place
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.records import LINE
from corelane.codegen.host.reductions import across_lanes
from corelane.codegen.llvm.builder import Value, lane_numbers, literal, vector
from corelane.dataflow import ir
from corelane.dataflow.ir import formats
from corelane.dataflow.ir.dtypes import Format, float16, float32, int32, mxfp8, uint8
from corelane.dataflow.ir.formulas import Term
from corelane.dataflow.passes.packed_products import PlaneProduct

_CHUNK = 32  # bytes of codes that are decoded together
_MOST_ROWS, _STRIP = 16, 4  # of `x`: in all, and at one pass over the weights
_SCALE = ir.Var(".scale", int32)


def parts(x: ir.Region, weights: ir.Region) -> int:
    """One, or 0 if the product takes the general way. With many rows, unpacking once for all of them is quicker."""
    dtype = weights.dtype
    assert isinstance(dtype, Format)
    return int(x.shape[0] <= _MOST_ROWS and not x.dtype.is_packed and weights.shape[1] * dtype.bits % (8 * _CHUNK) == 0)


class PlaneProductCode(Core):
    def __init__(self, layout: LaunchLayout, name: str, s: PlaneProduct) -> None:
        super().__init__(layout, name)
        self._s, self._dtype, self._lanes = s, s.dtype, self.cpu.lanes(4)
        self._per_byte, (rows, _), (columns, self._nbytes) = 8 // s.dtype.bits, s.x.shape, s.planes[0].shape
        self._codes, self._sums = self.region_place(s.planes[0]), self.region_place(s.sums)
        self._x, self._scales = self._sorted_x(), self._scale_values() if s.dtype.is_scaled else None
        for row, height in chunks(self, rows, _STRIP):
            for column, width in chunks(self, columns, 4 if height <= 2 else 2):
                self._tile(row, height, column, width)
        self.f.emit("ret i1 0")

    def _floats(self, key: str, rows: int, length: int) -> Place:
        pitch = length + LINE // 4  # or rows would fight over the same cache sets
        return Place(self.scratch(key, 4 * rows * pitch), (pitch, 1), float32)

    def _sorted_x(self) -> Place:
        """In float32. For each vector of bytes, the elements that meet its low codes, and then the others."""
        f, (rows, depth), count = self.f, self._s.x.shape, self._lanes * self._per_byte
        x, result = self.region_place(self._s.x), self._floats("x", rows, depth)
        order = sorted(range(count), key=lambda lane: lane % self._per_byte)
        with f.loop(0, rows) as row, f.loop(0, depth, count) as k:
            along = k if x.strides[1] == 1 else f.add(k, lane_numbers(count))
            values = self.cast(self.read(self.address(x, [row, along]), x.dtype, count), x.dtype, float32)
            self.write(f.shuffle(values, None, order), self.address(result, [row, k]), float32)
        return result

    def _scale_values(self) -> Place:
        f, (rows, groups), scales = self.f, self._s.planes[1].shape, self.region_place(self._s.planes[1])
        result, formula = self._floats("scales", rows, groups), formats.unit_value(Term(_SCALE), self._dtype).expr
        with f.loop(0, rows) as row:
            for start, count in chunks(self, groups, self._lanes):
                self._fetch_upcoming(self._s.planes[1], pointer := self.address(scales, [row, start]))
                values = self.expand(([_SCALE], formula), [self.cast(self.read(pointer, uint8, count), uint8, int32)])
                self.write(values, self.address(result, [row, start]), float32)
        return result

    def _fetch_upcoming(self, plane: ir.Region, pointer: Value) -> None:
        """The same place in the ring's next block."""
        if isinstance(slot := plane.memory, ir.Slot) and self.looks_ahead(slot.ring):
            ends = (
                self.f.convert("ptrtoint", self.recall((slot, part), "ptr"), "i64") for part in ("upcoming", "pointer")
            )
            self.prefetch(self.f.offset(pointer, self.f.binary("sub", *ends)), 2)

    def _tile(self, row: Index, height: int, column: Index, width: int) -> None:
        f, type = self.f, vector("float", self._lanes)
        sums = [[f.variable(type, literal(type, 0)) for _ in range(width)] for _ in range(height)]
        x, codes = self.moved(self._x, [row, 0]), self.moved(self._codes, [column, 0])
        with f.loop(0, self._nbytes, _CHUNK) as byte:
            k = f.mul(byte, self._per_byte)
            for n in range(width):
                self._fetch_upcoming(self._s.planes[0], pointer := self.address(codes, [n, byte]))
                scales = self._scales and self.moved(self._scales, [column, f.binary("udiv", k, self._dtype.group)])
                for at, weights in self._weights(
                    self.read(pointer, uint8, _CHUNK), scales and self.moved(scales, [n, 0])
                ):
                    for r, cells in enumerate(sums):
                        left = self.read(self.address(self.moved(x, [0, k]), [r, at]), float32, self._lanes)
                        f.store(f.intrinsic("fmuladd", left, weights, f.load(type, cells[n])), cells[n])
        totals = self.moved(self._sums, [0, row, column])
        for r, cells in enumerate(sums):
            for n, cell in enumerate(cells):
                pointer, total = self.address(totals, [0, r, n]), across_lanes(self, "add", float32, f.load(type, cell))
                self.write(f.binary("fadd", self.read(pointer, float32), total), pointer, float32)

    def _weights(self, codes: Value, scales: Place | None) -> Iterator[tuple[int, Value]]:
        """A chunk's values in vectors, each with the place of its elements in the sorted `x`."""
        f, dtype, lanes = self.f, self._dtype, self._lanes
        decoded = self._decoded(codes)
        for start in range(0, _CHUNK, lanes):
            groups = [(start + lane) * self._per_byte // dtype.group for lane in range(lanes)]
            for half, numbers in enumerate(decoded):
                values = self._widened(f.shuffle(numbers, None, range(start, start + lanes)))
                if scales:
                    found = self.read(self.address(scales, [0, groups[0]]), float32, groups[-1] - groups[0] + 1)
                    values = f.binary("fmul", values, f.shuffle(found, None, [group - groups[0] for group in groups]))
                elif dtype.is_float:
                    values = f.binary("fmul", values, 0.5)
                yield start * self._per_byte + half * lanes, values

    def _widened(self, numbers: Value) -> Value:
        if numbers.element == "i8":
            return self.f.convert("sitofp", numbers, "float")
        values = self.cast(numbers, float16, float32)
        return self.f.binary("fmul", values, 256.0) if self._dtype is mxfp8 else values

    def _decoded(self, codes: Value) -> Sequence[Value]:
        """The low and the high codes, or the only ones: as int8 that count the format's unit, or as float16."""
        f, dtype = self.f, self._dtype
        if dtype.bits == 4:
            halves = f.binary("and", codes, 15), f.binary("lshr", codes, 4)
            if not (self.cpu.is_x86 and self.cpu.vector_bytes >= _CHUNK):
                return list(map(self._integers, halves))
            table = self._integers(f.convert("trunc", f.binary("and", lane_numbers(_CHUNK), 15), "i8"))  # a constant
            return [f.call(codes.type, "llvm.x86.avx2.pshuf.b", table, half) for half in halves]
        if dtype.element is None:
            return [self._integers(codes)]
        wide = f.convert("sext", codes, "i16")
        if dtype is not mxfp8:
            return [f.binary("shl", wide, 8)]
        # Its exponent has a bit fewer than a half's, so this is 256 times too small. Only NaN carries into that bit.
        placed = f.binary("and", f.binary("shl", wide, 7), 0xBF80)
        return [f.binary("or", placed, f.binary("and", f.add(placed, 0x80), 0x4000))]

    def _integers(self, codes: Value) -> Value:
        f, dtype, sign = self.f, self._dtype, 1 << self._dtype.bits - 1
        if dtype.is_integer:
            return f.binary("sub", f.binary("xor", codes, sign), sign) if dtype.kind == "int" else codes
        size = f.binary("and", codes, sign - 1)
        for knee in (4, 8) if dtype.element else ():  # in halves, e2m1 has 0, 1, 2, 3, 4, 6, 8 and 12
            size = f.add(size, f.intrinsic("usub.sat", size, knee))
        negative = f.convert("sext", f.compare("uge", codes, sign), "i8")
        return f.binary("sub", f.binary("xor", size, negative), negative)
