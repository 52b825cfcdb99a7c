"""A data-movement program: copies as NoC requests, and semaphores.

A copy moves whole pages where both ends allow. Elsewhere it moves runs of adjacent elements: several rows of a face if
only the rows are out of line, and else part of one. Those whose two addresses are not aligned alike go through a small
buffer, where the processor shifts them unless a write can.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import starmap

from corelane.codegen.llvm.builder import Function, Value, i32, literal
from corelane.codegen.tensix import chips, locks
from corelane.codegen.tensix.block_floats import Section, sections
from corelane.codegen.tensix.layout import (
    FACE,
    TILE,
    PageLayout,
    held_as,
    local_bytes,
    local_layout,
    pad_of,
    page_bytes,
)
from corelane.codegen.tensix.multicasts import CHANNELS
from corelane.codegen.tensix.noc import ATOMICS, READS, WRITES, Noc, Receivers
from corelane.codegen.tensix.processor import Processor, Shared, Word, as_word
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import filling
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE, Core

SHIFTED_BYTES, _FILLED_BYTES = 256, 32  # at a time
WRITE_ALIGNMENT = 16


def _counter(copy: ir.Copy) -> int:
    return READS if isinstance(copy.src.memory, ir.Tensor) else WRITES


class Mover(Processor):
    def __init__(
        self, shared: Shared, hart: chips.Hart, body: ir.Body, network: int, function: Function | None = None
    ) -> None:
        super().__init__(shared, hart, body, function)
        self.noc = Noc(self, network)
        self._copies = walk.find(body, ir.Copy)
        self._spare = self.memory.place(("spare", hart), SHIFTED_BYTES + self.chip.network.read_alignment)

    def start(self) -> None:
        self.noc.start()

    def statement(self, s: ir.Statement) -> None:
        match s:
            case ir.Copy():
                for anyone in self.cases(self._anyone(s.cores)):
                    if anyone:
                        with self.multicasting(s):
                            Copying(self, s).emit()
                if s.transfer is None:
                    self.noc.finish(_counter(s))
            case ir.Await():
                for counter in sorted({_counter(copy) for copy in self._copies if copy.transfer is s.transfer}):
                    self.noc.finish(counter)
            case ir.SemaphoreWait():
                address, value = self.memory.place(s.semaphore), self._count(s)
                test = "eq" if s.test == "eq" else "sge"
                self.wait(lambda: self.f.compare(test, self.peek(address), value), f"semaphore `{s.semaphore.name}`")
            case ir.Signal():
                self._signal(s)
            case ir.Map():
                self._fill(s)
            case locks.Lock() | locks.Unlock():
                locks.emit(self.noc, s)
            case _:
                super().statement(s)

    def _fill(self, s: ir.Map) -> None:
        """A whole block is filled a word at a time, with its padding."""
        f, found = self.f, filling(s)
        if not found or not found[0].is_whole or found[1].dtype.bits > 32:
            self.body(walk.as_loops(s))
            return
        (box, value), memory = found, found[0].memory
        assert not isinstance(memory, ir.Tensor)
        word, start = self.held(self.value(value), box.dtype), self.base(memory)
        word = f.mul(f.convert("zext", word, "i32"), 0x10001) if word.type == "i16" else word
        with f.loop(0, local_bytes(memory), _FILLED_BYTES, type="i32") as at:
            for offset in range(0, _FILLED_BYTES, 4):
                self.poke(f.add(f.add(start, at), offset), word)
        self.settle(f.add(start, local_bytes(memory) - 4))

    @contextmanager
    def each_core(self, cores: ir.Cores) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        with self.nest([cores.rows, cores.columns]) as (row, column):
            yield ex.add(cores.row, row), ex.add(cores.column, column)

    @contextmanager
    def multicasting(self, s: ir.Stmt) -> Iterator[None]:
        """The code of a statement, on its route if it has one."""
        if (route := self.shared.routes.get(s)) is None:
            yield
            return
        noc = self.noc
        ticket = self.memory.multicast_tickets + 32 * noc.number + 16 * CHANNELS.index(route.channel)

        def rivals() -> Iterator[tuple[Value, locks.Rival]]:
            with self.iterations(len(route.rivals)) as number:
                core = self._one_of(route.rivals, self.word(number))
                if route.axis is not None:  # a place is y above x, in six bits each
                    own = (63 << 6, 63)[route.axis]
                    core = self.f.add(self.f.binary("and", core, ~own), self.f.binary("and", here, own))
                yield self.word(number), locks.Rival(core, core, ticket)

        if route.rivals:  # whoever has the lock waits only for the NoC, so nothing else need be served meanwhile
            here, wait = noc.core(*HERE), partial(self.await_hardware, what="its turn to multicast")
            locks.take(noc, ticket, here, len(route.rivals), rivals, wait)
        noc.channel = route.channel
        yield
        noc.channel = None
        if route.rivals:
            noc.finish(WRITES)
            locks.give_back(noc, ticket)

    def _count(self, s: ir.SemaphoreWait | ir.Signal) -> Value:
        if s.semaphore in self.shared.declared and not self.facts.fits(s.value):
            fits = ex.all_of(ex.le(-(1 << 31), s.value), ex.lt(s.value, 1 << 31))
            message = f"a semaphore on {self.chip.title} has 32 bits, which cannot hold {{}}"
            self.statement(ir.Check(fits, "assert", message, (s.value,), span=s.span))
        return self.word(s.value)

    def _anyone(self, cores: ir.Cores | None) -> ir.Expr:
        return ex.all_of(self.facts.le(1, cores.rows), self.facts.le(1, cores.columns)) if cores else ex.TRUE

    def _signal(self, s: ir.Signal) -> None:
        """The NoC keeps no order between requests, so a program's own signal lands before the program goes on."""
        address, value = self.memory.place(s.semaphore), self._count(s)
        ordered = s.semaphore in self.shared.declared
        if s.op == "add":  # even on this core it must be atomic, and atomics have no multicast
            with self.each_core(s.cores or ir.Cores(ir.CoreIndex(0), ir.CoreIndex(1))) as core:
                self.noc.add(self.noc.core(*core), address, value)
        else:
            staged = address
            if s.cores is not None:
                staged = self._spare if ordered else self.memory.place(("one", self.hart), 16)
            self.poke(staged, value)
            self.settle(staged)
            if s.cores is None:
                return
            for anyone in self.cases(self._anyone(s.cores)):
                if anyone:
                    with self.multicasting(s):
                        self.noc.write(staged, self.noc.receivers(s.cores), address, 4)
        if ordered:
            self.noc.finish(ATOMICS if s.op == "add" else WRITES)

    def finish(self) -> None:
        self.noc.finish(ATOMICS)
        self.noc.finish(WRITES)
        for number, kind in enumerate((READS, WRITES)):
            if ("DRAM", kind) in self.variables:
                self.poke(
                    address := self.memory.traffic + 16 * self.noc.number + 8 * number, self.get(("DRAM", kind), "i64")
                )
                self.settle(address)
                self.settle(address + 4)

    # Tensors.

    def in_dram(self, tensor: ir.Tensor, page: ir.Expr, offset: ir.Expr = ex.ZERO) -> tuple[Value, Value]:
        """The bank or the core that holds a byte of a page, and its address there."""
        f, paging = self.f, self.shared.paging[tensor]
        spread = paging.spread
        number = self.named(self.word(page), (0, (1 << 31) - 1))
        memory, place = map(self.word, spread.locate(number, len(self.chip.dram_banks)))
        start = f.add(f.mul(place, paging.stride or page_bytes(tensor.dtype)), self.start_of(tensor))
        address = f.add(start, self.word(offset))
        if spread.cores:
            return self._one_of(spread.cores, memory), address
        if any(offsets := self.chip.bank_offsets):
            address = f.add(address, self._looked_up(offsets, memory))
        return self.noc.bank(memory), address

    def _one_of(self, cores: Sequence[Core], number: Value) -> Value:
        return self._looked_up([x | y << 6 for x, y in starmap(self.chip.worker, cores)], number)

    def _looked_up(self, table: Sequence[int], number: Value) -> Value:
        words = ", ".join(f"i32 {word}" for word in table)
        name = f"@table.{zlib.crc32(words.encode())}"
        if (line := f"{name} = internal constant [{len(table)} x i32] [{words}]") not in self.module.lines:
            self.module.lines.append(line)
        return self.f.load("i32", self.f.offset(Value("ptr", name), number, "i32"))

    def read_tensor(self, tensor: ir.Tensor, place: Value, source: Word, destination: Word, size: Word) -> None:
        self.noc.read(place, source, destination, size)
        self._tally(tensor, READS, size)

    def write_tensor(self, tensor: ir.Tensor, source: Word, place: Value, destination: Word, size: Word) -> None:
        self.noc.write(source, Receivers(place), destination, size)
        self._tally(tensor, WRITES, size)

    def _tally(self, tensor: ir.Tensor, kind: int, size: Word) -> None:
        if not self.shared.paging[tensor].spread.cores:
            self.set(
                ("DRAM", kind),
                self.f.add(self.get(("DRAM", kind), "i64"), self.f.convert("zext", as_word(size), "i64")),
            )

    def element_in_dram(self, tensor: ir.Tensor, at: Sequence[ir.Expr], section: Section) -> tuple[Value, Value]:
        layout = self.shared.paging[tensor].layout
        return self.in_dram(tensor, layout.page(tensor.shape, at), section.offset(layout.element(at)))

    def spare_like(self, address: Value) -> Value:
        """A place in the spare buffer that is aligned as `address` is."""
        return self.f.add(self.f.binary("and", address, self.chip.network.read_alignment - 1), self._spare)

    def reach(self, memory: ir.Memory, at: tuple[ir.Expr, ...], section: Section) -> Value:
        if not isinstance(memory, ir.Tensor):
            return super().reach(memory, at, section)
        bank, address = self.element_in_dram(memory, at, section)
        self.read_tensor(memory, bank, address, self.spare_like(address), section.size)
        self.noc.finish(READS)
        return self.spare_like(address)

    def deposit(self, memory: ir.Memory, at: tuple[ir.Expr, ...], value: Value) -> None:
        if not isinstance(memory, ir.Tensor):
            return super().deposit(memory, at, value)
        bank, address = self.element_in_dram(memory, at, sections(memory.dtype)[0])
        staged = self.spare_like(address)
        self.poke_element(staged, value, memory.dtype)
        self.write_tensor(memory, staged, bank, address, held_as(memory.dtype).itemsize)
        self.noc.finish(WRITES)


class Copying:
    """The code of one Copy. `offsets` are places in the regions, one for each dimension."""

    def __init__(self, mover: Mover, copy: ir.Copy) -> None:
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

    def emit(self) -> None:
        m, shape = self.m, self.src.shape
        if self.is_whole_block:
            return self._whole_block()
        down, across = self.directions
        if down is None or across is None:
            with m.nest([1 if d == across else n for d, n in enumerate(shape)]) as offsets:
                self._line(offsets, across, ex.ONE if across is None else ex.index(shape[across]))
            return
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

    def _run(self, offsets: Sequence[ir.Expr], along: int, left: ir.Expr, width: int) -> ir.Expr:
        """How many elements or rows are adjacent at both ends, and on one side of the tensor's edges."""
        limits = [left]
        for end in (self.src, self.dst):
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
