"""The register-blocked matmul.

A strip of a's rows stays in the first-level cache while b's panels stream past it from the second. Meanwhile the
blocks that the next matmul will want are prefetched, a line or two at each step.
"""

from __future__ import annotations

from collections.abc import Iterator

from corelane.codegen.host.boxes import chunks
from corelane.codegen.host.core import Core, Index, Place
from corelane.codegen.host.dots import add_dots
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.packing import pack, packed_place
from corelane.codegen.host.prefetching import Stream
from corelane.codegen.host.records import LINE
from corelane.codegen.host.reductions import across_lanes
from corelane.codegen.host.tiling import Packing, packing, reads_right_once, tiling
from corelane.codegen.llvm.builder import Value, i64, lane_numbers, literal, register_type, vector
from corelane.dataflow import ir

_UNROLL = 4
_AHEAD = 512  # bytes along a row that is read once
_FEW_ROWS = 4


class MatmulCode(Core):
    def __init__(self, layout: LaunchLayout, name: str, s: ir.Matmul) -> None:
        super().__init__(layout, name)
        self._s, self._tiling, self._dtype = s, tiling(s, self.cpu), s.dst.dtype.widened
        (m, n), self._depth = s.dst.shape, packing(s, "left", self.cpu).steps
        self._unroll = self._unrolling()
        self._streams: list[Stream] = []
        self._steps = -(-m // self._tiling.rows) * -(-n // self._tiling.width) * (self._depth // self._unroll)
        self._a, self._c = self._left(), self.region_place(s.dst)
        self._next_b: Value | None = None  # from b's place in a tensor to the next block's, in bytes
        if self._tiling.dot:
            layout.notes.append(f"{s.span}: this product uses `{self._tiling.dot.instruction}`.")
        if self._wants_dot_products():
            self._dot_products()
        else:
            self._b = self._right()
            self._multiply()
        self.f.emit("ret i1 0")

    def _unrolling(self) -> int:
        return next(steps for steps in (_UNROLL, 2, 1) if self._depth % steps == 0)

    def _multiply(self) -> None:
        f, width, caches = self.f, self._tiling.width, self.cpu.caches
        panels, rest = divmod(self._s.dst.shape[1], width)
        size = self._depth * width * self._b.dtype.itemsize
        group = max(1, caches.second // 4 // size)  # the sums, a, and the next blocks need the rest
        if panels:
            with f.loop(0, panels, group) as first:
                for row, height in self._strips():
                    with f.loop(first, f.intrinsic("smin", f.add(first, group), panels)) as panel:
                        self._tile(row, height, panel, width)
        if rest:
            for row, height in self._strips():
                self._tile(row, height, i64(panels), rest)

    def _wants_dot_products(self) -> bool:
        """Whether b is dense along k and meets so few rows that transposing it would take longer than the sums."""
        s = self._s
        if s.dst.shape[0] > _FEW_ROWS or not reads_right_once(s, self.cpu) or self._depth < 2 * self._tiling.lanes:
            return False
        return self._a.strides[1] == 1 and self.region_place(s.b).strides[0] == 1

    def _dot_products(self) -> None:
        f, (m, n), lanes, b = self.f, self._s.dst.shape, self._tiling.lanes, self.region_place(self._s.b)
        type, whole = vector(register_type(self._dtype), lanes), self._depth - self._depth % lanes
        for first, count in chunks(self, n, min(8, 1 << (self.cpu.registers // 2 // m).bit_length() - 1)):
            columns = self.moved(b, [0, first])
            sums = [[f.variable(type, literal(type, 0)) for _ in range(count)] for _ in range(m)]
            with f.loop(0, whole, lanes) as k:
                self._add_products(sums, columns, k, lanes)
            if whole < self._depth:
                self._add_products(sums, columns, whole, self._depth - whole)
            for r, cells in enumerate(sums):
                for column, cell in enumerate(cells):
                    total = across_lanes(self, "add", self._dtype, f.load(type, cell))
                    self._finish(f.splat(total, 1), self.moved(self._c, [0, first]), [r, column], 1)

    def _add_products(self, sums: list[list[Value]], b: Place, k: Index, count: int) -> None:
        f, lanes = self.f, self._tiling.lanes

        def piece(place: Place, at: list[Index]) -> Value:
            value = self.cast(self.read(self.address(place, at), place.dtype, count), place.dtype, self._dtype)
            return f.shuffle(value, literal(value.type, 0), [min(lane, count) for lane in range(lanes)])

        lefts = [piece(self._a, [r, k]) for r in range(len(sums))]
        for column in range(len(sums[0])):
            self.prefetch(f.offset(self.address(b, [k, column]), _AHEAD))
            right = piece(b, [k, column])
            for left, cells in zip(lefts, sums, strict=True):
                f.store(self._multiply_add(left, right, f.load(right.type, cells[column])), cells[column])

    def _streamed_right(self) -> Place:
        """b where it lies, for reading once."""
        slot = self._s.b.memory
        if isinstance(slot, ir.Slot) and self.looks_ahead(slot.ring):
            upcoming, present = (self.f.load("i64", self.word((slot, part))) for part in ("upcoming", "pointer"))
            self._next_b = self.f.binary("sub", upcoming, present)
        return self.region_place(self._s.b)

    def _prefetch_next_b(self, pointer: Value) -> None:
        if self._next_b:
            self.prefetch(self.f.offset(pointer, self._next_b), 2)

    def _strips(self) -> Iterator[tuple[Value, int]]:
        """Give the code of loops over the rows, in strips whose heights differ by at most one."""
        m = self._s.dst.shape[0]
        height, taller = divmod(m, -(-m // self._tiling.rows))
        split = taller * (height + 1)
        for start, stop, step in ((0, split, height + 1), (split, m, height)):
            if start < stop:
                with self.f.loop(start, stop, step) as row:
                    yield row, step

    def _packed(self, operand: ir.Region, form: Packing) -> Value | None:
        """The operand, if its ring has packed it already."""
        slot = operand.memory
        reference = self.layout.references.get(slot.ring) if isinstance(slot, ir.Slot) else None
        if not (reference and reference.packed):
            return None
        assert isinstance(slot, ir.Slot)
        if self.looks_ahead(slot.ring):
            self._streams.append(Stream(self, slot, form.nbytes, self._steps))
        return self.recall((slot, "pointer"), "ptr")

    def _repacked(self, place: Place, form: Packing) -> Value:
        pointer = self.scratch(form.side, form.nbytes)
        pack(self, pointer, place, form)
        return pointer

    def _left(self) -> Place:
        form = packing(self._s, "left", self.cpu)
        pointer = self._packed(self._s.a, form)
        if pointer is None:
            place = self.region_place(self._s.a)
            if place.dtype is self._dtype and not form.dot and all(isinstance(stride, int) for stride in place.strides):
                return place
            pointer = self._repacked(place, form)
        return packed_place(pointer, form)

    def _right(self) -> Place:
        """b, indexed by step, panel and column."""
        form = packing(self._s, "right", self.cpu)
        pointer = self._packed(self._s.b, form)
        if pointer is None:
            place = self.region_place(self._s.b)
            down, across = place.strides
            near = isinstance(down, int) and down * place.dtype.itemsize <= 256 and place.dtype is self._dtype
            if across == 1 and not form.dot and (near or reads_right_once(self._s, self.cpu)):
                return self._streamed_right()._replace(strides=(down, form.width, 1))
            pointer = self._repacked(place, form)
        return packed_place(pointer, form)

    def _tile(self, row: Value, height: int, panel: Value, width: int) -> None:
        f, dtype, lanes, dot = self.f, self._dtype, self._tiling.lanes, self._tiling.dot
        a, b = self.moved(self._a, [row, 0]), self.moved(self._b, [0, panel, 0])
        c = self.moved(self._c, [row, f.mul(panel, self._tiling.width)])
        columns = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
        loads = [(start, lanes if dot else count) for start, count in columns]  # a dot takes only whole vectors
        firsts = [literal(vector(register_type(dtype), count), 0) for _, count in loads]
        if dot and dot.is_biased:
            firsts = [self.read(self.address(b, [self._depth, 0, start]), dtype, lanes) for start, _ in loads]
        sums = [[f.variable(first.type, first) for first in firsts] for _ in range(height)]
        for r in range(height) if c.strides[1] == 1 and height > 2 else ():  # they may have left the second level
            for start in range(0, width, LINE // c.dtype.itemsize):
                self.prefetch(self.address(c, [r, start]))
        with f.loop(0, self._depth, self._unroll) as k:
            a_here, b_here = self.moved(a, [0, k]), self.moved(b, [k, 0, 0])
            self._prefetch_upcoming()
            for step in range(self._unroll):
                loaded = [self.read(self.address(b_here, [step, 0, start]), b.dtype, count) for start, count in loads]
                right = loaded if dot else [self.cast(value, b.dtype, dtype) for value in loaded]
                for start in range(0, width, LINE // b.dtype.itemsize) if self._next_b else ():
                    self._prefetch_next_b(self.address(b_here, [step, 0, start]))
                for r, cells in enumerate(sums):
                    left = self.read(self.address(a_here, [r, step]), a.dtype)
                    for cell, first, value in zip(cells, firsts, right, strict=True):
                        f.store(self._multiply_add(left, value, f.load(first.type, cell)), cell)
        for r, cells in enumerate(sums):
            for cell, first, (start, count) in zip(cells, firsts, columns, strict=True):
                self._finish(f.shuffle(f.load(first.type, cell), None, range(count)), c, [r, start], count)

    def _multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        f = self.f
        if self._tiling.dot:
            return add_dots(f, self._tiling.dot, total, a, b)
        return f.intrinsic("fmuladd", a, b, total) if self._dtype.is_float else f.add(f.mul(a, b), total)

    def _prefetch_upcoming(self) -> None:
        for stream in self._streams:
            stream.advance()

    def _finish(self, total: Value, c: Place, at: list[Index], lanes: int) -> None:
        pointer = self.address(c, at)
        if c.strides[1] != 1:
            pointer = self.address(c._replace(pointer=pointer), [0, lane_numbers(lanes)])
        if self._s.accumulate:
            old = self.cast(self.read(pointer, c.dtype, lanes), c.dtype, self._dtype)
            total = self.operation("add", self._dtype, [old, total])
        self.write(self.cast(total, self._dtype, c.dtype), pointer, c.dtype)
