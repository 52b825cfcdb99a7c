"""A copy as NoC requests.

It moves whole pages where both ends allow. Elsewhere it moves runs of adjacent elements: several rows of a face if
only the rows are out of line, and else part of one. Those whose two addresses are not aligned alike go through a small
buffer, where the processor shifts them unless a write can. Where a tensor's columns are out of line, a whole face is
read before any is shifted.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from corelane.codegen.llvm.builder import Value, i32, literal
from corelane.codegen.tensix.block_floats import Section, sections
from corelane.codegen.tensix.layout import (
    FACE,
    TILE,
    PageLayout,
    local_bytes,
    local_layout,
    pad_of,
    page_bytes,
)
from corelane.codegen.tensix.noc import READS, WRITES, Receivers
from corelane.codegen.tensix.noc_processor import SHIFTED_BYTES, NocProcessor
from corelane.codegen.tensix.processor import Word
from corelane.dataflow import ir
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.ir import expressions as ex

WRITE_ALIGNMENT = 16


class Copying:
    """The code of one Copy. `offsets` are places in the regions, one for each dimension."""

    def __init__(self, mover: NocProcessor, copy: ir.Copy) -> None:
        self.m, self.f, self.noc, self.facts, self.copy = mover, mover.f, mover.noc, mover.facts, copy
        self.src, self.dst = (replace(end, origin=tuple(map(mover.once, end.origin))) for end in (copy.src, copy.dst))
        self.reading = isinstance(self.src.memory, ir.Tensor)
        self.near, self.far = (self.src, self.dst) if isinstance(self.dst.memory, ir.Tensor) else (self.dst, self.src)
        self.tensor = self.far.memory if isinstance(self.far.memory, ir.Tensor) else None
        self.receivers = self.noc.receivers(copy.cores) if copy.cores else Receivers(self.noc.here)
        self.sections = sections(copy.src.dtype)

    def _layout(self, region: ir.Region) -> PageLayout:
        memory = region.memory
        return self.m.shared.paging[memory].layout if isinstance(memory, ir.Tensor) else local_layout(memory.shape)

    def _dimensions(self, region: ir.Region) -> tuple[int | None, int | None]:
        """Those of the region that run down and across its memory's pages."""
        layout, dimensions = self._layout(region), {axis: d for d, axis in enumerate(region.axes)}
        down, across = (None if a is None else dimensions.get(a) for a in (layout.row_axis, layout.column_axis))
        return down, across

    def _local(self, region: ir.Region, offsets: Sequence[ir.Expr], section: Section | None = None) -> Value:
        assert not isinstance(region.memory, ir.Tensor)
        return self.m.address(region.memory, ex.element(region, offsets), section)

    @property
    def is_whole_block(self) -> bool:
        return not self.tensor and self.src.is_whole and self.dst.is_whole

    @property
    def directions(self) -> tuple[int | None, int | None]:
        """The dimensions down and across the tiles that both ends have. With no first, it goes line by line."""
        down, across = self._dimensions(self.near)
        return down if self._dimensions(self.far) == (down, across) else None, across

    @property
    def alignment(self) -> int:
        """A run whose two addresses differ modulo this has to be shifted."""
        return self.noc.network.read_alignment if self.reading else WRITE_ALIGNMENT

    @property
    def is_in_line(self) -> ir.Expr:
        """Not so where it reads a tensor's tiles into columns at which no request can put them."""
        (down, across), item = self.directions, self.sections[0].size
        if not self.reading or down is None or across is None or self.src.dtype.is_packed or item > 4:
            return ex.TRUE
        apart = ex.sub(*(end.origin[end.axes[across]] for end in (self.src, self.dst)))
        return simplify(self.facts.is_multiple(apart, WRITE_ALIGNMENT // item), self.facts)

    def emit(self) -> None:
        m, shape = self.m, self.src.shape
        if self.is_whole_block:
            return self._whole_block()
        down, across = self.directions
        if down is None or across is None:
            with m.nest([1 if d == across else n for d, n in enumerate(shape)]) as offsets:
                self._line(offsets, across, ex.ONE if across is None else ex.index(shape[across]))
            return
        for is_in_line in m.cases(self.is_in_line):
            (self._tiles if is_in_line else self._faces)(down, across)

    def _tiles(self, down: int, across: int) -> None:
        m, shape = self.m, self.src.shape
        sides = [TILE if d in (down, across) else 1 for d in range(len(shape))]
        with m.nest([-(-n // side) for n, side in zip(shape, sides, strict=True)]) as tile:
            offsets = list(map(ex.mul, tile, sides))
            for whole in m.cases(ex.all_of(*(self._moves_whole(d, offsets) for d in (down, across)))):
                if whole:
                    self._page(offsets)
                    continue
                rows, columns = (ex.minimum(ex.sub(shape[d], offsets[d]), TILE) for d in (down, across))
                if self._has_whole_faces(across):
                    with m.iterations(ex.floordiv(columns, FACE)) as face:
                        start = [ex.add(x, ex.mul(face, FACE)) if d == across else x for d, x in enumerate(offsets)]
                        self._runs(start, down, rows, self.sections[0], FACE)
                    continue
                with m.iterations(rows) as row:
                    self._line([ex.add(x, row) if d == down else x for d, x in enumerate(offsets)], across, columns)

    def _whole_block(self) -> None:
        src, dst = self.src.memory, self.dst.memory
        assert not isinstance(src, ir.Tensor) and not isinstance(dst, ir.Tensor)
        size, largest = local_bytes(src), self.noc.network.largest_packet
        with self.m.iterations(-(-size // largest)) as packet:
            start = ex.mul(packet, largest)
            source, destination = (self.f.add(self.m.base(end), self.m.word(start)) for end in (src, dst))
            length = self.m.word(ex.minimum(ex.sub(size, start), largest))
            more = self.m.word(ex.index(ex.lt(ex.add(start, largest), size)))
            self.noc.write(source, self.receivers, destination, length, more)

    def _has_whole_faces(self, across: int) -> bool:
        """Whether it surely moves all of a face's columns or none, so that the rows which it moves are adjacent."""
        edges = [ex.index(self.src.shape[across]), *(end.origin[end.axes[across]] for end in (self.src, self.dst))]
        edges += [self.tensor.shape[self.far.axes[across]]] if self.tensor else []
        return not self.src.dtype.is_packed and all(self.facts.divides(FACE, edge) for edge in edges)

    def _moves_whole(self, dimension: int, offsets: Sequence[ir.Expr]) -> ir.Expr:
        """Whether, along one dimension, moving the whole tile changes only what should change, or does not matter."""
        facts, length = self.facts, self.src.shape[dimension]
        starts = [end.origin[end.axes[dimension]] for end in (self.src, self.dst)]
        full = ex.TRUE if length % TILE == 0 else facts.le(ex.add(offsets[dimension], TILE), length)
        to_the_edge = facts.le(self.dst.memory.shape[self.dst.axes[dimension]], ex.add(starts[1], length))
        conditions = [ex.op("or", full, to_the_edge), *(facts.is_multiple(start, TILE) for start in starts)]
        if self.tensor:
            paging, axis = self.m.shared.paging[self.tensor], self.far.axes[dimension]
            size, at = self.tensor.shape[axis], ex.element(self.far, offsets)[axis]
            if self._pads_differently if self.reading else paging.keeps_padding:
                conditions.append(ex.op("or", facts.is_multiple(size, TILE), facts.le(ex.add(at, TILE), size)))
            if self._pads_differently:
                conditions.append(facts.inside(ex.element(self.far, offsets), self.tensor.shape))
        return ex.all_of(*conditions)

    @property
    def _pads_differently(self) -> bool:
        if not (self.reading and self.tensor):
            return False
        if (padding := self.m.shared.paging[self.tensor].padding) is None:
            return True
        pads = pad_of(self.copy), padding
        wanted, held = (
            repr(ex.const(pad, self.tensor.dtype.computed).value) for pad in pads
        )  # as text, so that NaN equals NaN
        return wanted != held

    def _page(self, offsets: Sequence[ir.Expr]) -> None:
        m, tensor, size = self.m, self.tensor, page_bytes(self.src.dtype)
        near = self._local(self.near, offsets)
        if tensor is None:
            return self.noc.write(self._local(self.src, offsets), self.receivers, near, size)
        layout, at = self._layout(self.far), ex.element(self.far, offsets)
        inside, page = self.facts.inside(at, tensor.shape), layout.page(tensor.shape, at)
        if self.reading:
            return m.read_tensor(
                tensor, *m.in_dram(tensor, ex.where(inside, page, layout.pages(tensor.shape))), near, size
            )
        for taken in m.cases(inside):
            if taken:
                bank, address = m.in_dram(tensor, page)
                m.write_tensor(tensor, near, bank, address, size)

    @contextmanager
    def _stretches(
        self, start: Sequence[ir.Expr], along: int, length: ir.Expr, end: ir.Region
    ) -> Iterator[tuple[list[ir.Expr], ir.Expr]]:
        """Loop over the parts of a stretch that lie in one face at one end: where each starts, and how long it is."""
        m, position, again = self.m, object(), self.f.fresh("stretch")
        m.set(position, 0)
        self.f.place(again)
        done = m.named(m.get(position), (0, max(self.facts.interval(length)[1] - 1, 0)))
        offsets = [ex.add(at, done) if d == along else at for d, at in enumerate(start)]
        count = m.named(m.word(self._run(offsets, along, ex.sub(length, done), FACE, [end])), (1, FACE))
        yield offsets, count
        self.f.jump_unless(self.f.compare("sge", m.count(position, m.word(count)), m.word(length)), again)

    @contextmanager
    def _patches(
        self, start: Sequence[ir.Expr], rows: ir.Expr, columns: ir.Expr, end: ir.Region
    ) -> Iterator[tuple[list[ir.Expr], ir.Expr, ir.Expr]]:
        down, across = self.directions
        assert down is not None and across is not None
        with self._stretches(start, down, rows, end) as (top, height):
            with self._stretches(top, across, columns, end) as (corner, width):
                yield corner, height, width

    def _faces(self, down: int, across: int) -> None:
        shape = self.src.shape
        with self.m.nest([1 if d in (down, across) else n for d, n in enumerate(shape)]) as start:
            with self._patches(start, ex.index(shape[down]), ex.index(shape[across]), self.src) as patch:
                self._face(*patch)

    def _face(self, corner: Sequence[ir.Expr], rows: ir.Expr, columns: ir.Expr) -> None:
        """Read part of one face with a single wait, and deal it out to the faces that it falls in."""
        m, f, tensor, (down, across) = self.m, self.f, self.tensor, self.directions
        assert tensor and down is not None and across is not None
        at, item = ex.element(self.src, corner), self.sections[0].size
        pitch, alignment = FACE * item, self.noc.network.read_alignment
        for inside in m.cases(self.facts.inside(at, tensor.shape)):
            if inside:
                bank, source = m.element_in_dram(tensor, at, self.sections[0])
                room = m.memory.place(("face", m.hart), FACE * FACE * 4 + alignment)
                staged, size = f.add(f.binary("and", source, alignment - 1), room), m.word(ex.mul(columns, item))
                with m.iterations(rows) as row:
                    offset = m.word(ex.mul(row, pitch))
                    m.read_tensor(tensor, bank, f.add(source, offset), f.add(staged, offset), size)
                self.noc.finish(READS)
            with self._patches(corner, rows, columns, self.dst) as (part, height, width):
                first, size = self._local(self.dst, part, self.sections[0]), m.word(ex.mul(width, item))
                above, before = (ex.sub(part[d], corner[d]) for d in (down, across))
                with m.iterations(height) as row:
                    landing = f.add(first, m.word(ex.mul(row, pitch)))
                    if inside:
                        skipped = ex.add(ex.mul(ex.add(above, row), pitch), ex.mul(before, item))
                        self._shift(f.add(staged, m.word(skipped)), landing, size, item)
                    else:
                        m.set("moved", size)
                        self._fill(landing, item, 1)

    def _line(self, start: Sequence[ir.Expr], across: int | None, length: ir.Expr) -> None:
        """Move `length` elements along one dimension, a run at a time."""
        for section in self.sections:
            self._runs(start, across, length, section)

    def _runs(
        self, start: Sequence[ir.Expr], along: int | None, length: ir.Expr, section: Section, width: int = 1
    ) -> None:
        """Down a tile, each of the `length` places has the `width` of a face."""
        m, f, position = self.m, self.f, object()
        again = f.fresh("run")
        m.set(position, 0)
        f.place(again)
        done = m.named(m.get(position), (0, max(self.facts.interval(length)[1] - 1, 0)))
        offsets = [ex.add(at, done) if d == along else at for d, at in enumerate(start)]
        count = m.once(ex.ONE if along is None else self._run(offsets, along, ex.sub(length, done), width))
        m.set("moved", m.word(section.nbytes(ex.mul(count, width))))
        inside = self.facts.inside(ex.element(self.far, offsets), self.tensor.shape) if self.tensor else ex.TRUE
        for taken in m.cases(inside):
            if taken:
                self._move(offsets, section)
            elif self.reading:
                self._fill(self._local(self.dst, offsets, section), section.size, width)
        moved = m.count(position, f.mul(f.binary("udiv", m.get("moved"), section.size * width), section.elements))
        f.jump_unless(f.compare("sge", moved, m.word(length)), again)

    def _run(
        self, offsets: Sequence[ir.Expr], along: int, left: ir.Expr, width: int, ends: Sequence[ir.Region] = ()
    ) -> ir.Expr:
        """How many elements or rows are adjacent at some `ends` or both, and on one side of the tensor's edges."""
        limits = [left]
        for end in ends or (self.src, self.dst):
            axis = end.axes[along]
            at = ex.element(end, offsets)[axis]
            # This also ends a run where the tensor starts.
            limits.append(self._layout(end).run(axis, at) if width == 1 else ex.sub(FACE, ex.mod(at, FACE)))
            if isinstance(end.memory, ir.Tensor):
                size = end.memory.shape[axis]
                limits.append(ex.where(self.facts.le(size, at), left, ex.sub(size, at)))
        return reduce(ex.minimum, limits)

    def _fill(self, address: Value, item: int, width: int) -> None:
        """Each step fills `width` elements."""
        m, dtype, size = self.m, self.dst.dtype, self.m.get("moved")
        pad = literal("i8", 0) if dtype.is_packed else m.held(m.constant(ex.const(pad_of(self.copy), dtype)), dtype)
        step = item * width
        if width > 1 and item == 2:
            pad, item = self.f.mul(self.f.convert("zext", pad, "i32"), 0x10001), 4
        with self.f.loop(0, size, step, type="i32") as at:
            for offset in range(0, step, item):
                m.poke(self.f.add(self.f.add(address, at), offset), pad)
        for back in range(item, 0, -4):
            m.settle(self.f.add(address, self.f.add(size, -back)))

    def _move(self, offsets: Sequence[ir.Expr], section: Section) -> None:
        """Move the variable `moved` bytes, or fewer, saying so there."""
        m, f, noc, receivers = self.m, self.f, self.noc, self.receivers
        near = self._local(self.near, offsets, section)
        if self.tensor:
            bank, far = m.element_in_dram(self.tensor, ex.element(self.far, offsets), section)
            receivers = Receivers(bank)
        else:
            far = self._local(self.far, offsets, section)
        source, destination = (near, far) if self.near is self.src else (far, near)
        for direct in f.branches(self._agree(near, far, self.alignment)):
            if not direct:
                m.set("moved", f.intrinsic("umin", m.get("moved"), i32(SHIFTED_BYTES)))
            size = m.get("moved")
            if self.reading and self.tensor:
                landing = destination if direct else m.spare_like(source)
                m.read_tensor(self.tensor, receivers.place, source, landing, size)
                if not direct:
                    noc.finish(READS)
                    self._pass_on(landing, destination, size, section.size)
            elif direct:
                self._write(source, receivers, destination, size)
            else:
                staged = m.spare_like(destination)
                self._shift(source, staged, size, section.size)
                self._write(staged, receivers, destination, size)
                noc.finish(WRITES)

    def _agree(self, first: Value, second: Value, modulus: int) -> Value:
        return self.f.compare("eq", self.f.binary("and", self.f.binary("xor", first, second), modulus - 1), 0)

    def _pass_on(self, landing: Value, destination: Value, size: Value, item: int) -> None:
        """From the spare buffer. A write asks less of its addresses than a read from DRAM does."""
        for is_written in self.f.branches(self._agree(landing, destination, WRITE_ALIGNMENT)):
            if is_written:
                self.noc.write(landing, Receivers(self.noc.here), destination, size)
                self.noc.finish(WRITES)
            else:
                self._shift(landing, destination, size, item)

    def _write(self, source: Value, receivers: Receivers, destination: Value, size: Value) -> None:
        if self.tensor:
            self.m.write_tensor(self.tensor, source, receivers.place, destination, size)
        else:
            self.noc.write(source, receivers, destination, size)

    def _shift(self, source: Word, destination: Value, size: Value, item: int) -> None:
        m, f, step = self.m, self.f, min(item, 4)
        with f.loop(0, size, step, type="i32") as at:
            m.poke(f.add(destination, at), m.peek(f.add(at, source), f"i{8 * step}"))
        m.settle(f.add(destination, f.add(size, -step)))
