"""The compute program on its three processors, which feed the unpackers, the arithmetic units and the packers.

They keep in step by counters in L1. A processor raises one only after its Tensix instructions have finished, and
changes the configuration only then too, but for the addresses of a product's operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby

from corelane.codegen.llvm.builder import Value
from corelane.codegen.tensix import chips, isa, mailbox, products, runs, steps
from corelane.codegen.tensix.block_floats import Section, sections
from corelane.codegen.tensix.layout import FACE, PAGE, held_as, page_bytes
from corelane.codegen.tensix.processor import Processor, Shared, Word, as_word
from corelane.codegen.tensix.steps import Gather, Multiply, Page, Scatter, Source, page_of
from corelane.codegen.tensix.vectors import ramp_words
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, bfloat16, float32, int32

_HALF_ROWS = isa.DST_TILES // 2 * isa.TILE_ROWS
_THREADS = (chips.UNPACK, chips.MATH, chips.PACK)
_CONFIGURED, _MEETINGS = 12, 16  # offsets among the counters, which start with each processor's steps


def _format(dtype: DType) -> int:
    if dtype.is_packed:
        return isa.BFP8 if dtype.bits == 8 else isa.BFP4
    return isa.BF16 if held_as(dtype) is bfloat16 else isa.FP32 if dtype.is_float else isa.INT32


def through_srca(source: Source) -> bool:
    """The unpacker writes only 32-bit elements straight to Dst, and cannot transpose those."""
    return isinstance(source, Page) and (held_as(source.memory.dtype).bits < 32 or source.transposed)


def _face_start(section: Section, face: int) -> int:
    """In the packers' units of 16 bytes."""
    return (section.start + face * FACE * FACE // section.elements * section.size) // 16


def _straight_to_dst(source: Source) -> bool:
    return isinstance(source, Page | Gather) and not through_srca(source)


class TensixThread(Processor):
    """Each of the three waits for rings, so none runs ahead of what the program has acquired."""

    def __init__(self, shared: Shared, hart: chips.Hart, body: ir.Body) -> None:
        super().__init__(shared, hart, body)
        self.unit = self.chip.coprocessor
        self.configured = self.memory.counters + _CONFIGURED  # set once the packer's processor has chosen the formats
        self._routines: dict[tuple[int, ...], str] = {}

    def start(self) -> None:
        """Whatever ran before has left its settings behind."""
        with self.on_unit():
            self.issue(*(isa.setc16(register, 0) for register in self.unit.stale_registers))
            self.set_up()
        if self.hart.number != chips.PACK:
            self.wait_for_count(self.configured, 1, "the pack processor")

    def leave(self, words: mailbox.GuestWords) -> None:
        """Metalium's kernels take the registers that they do not set to be zero, as ours do."""
        self.issue(*(isa.setc16(register, 0) for register in (*self.unit.stale_registers, *self.unit.implied_formats)))
        super().leave(words)

    def set_up(self) -> None:
        """This processor's part of the configuration that never changes."""

    def on_unit(self) -> AbstractContextManager[None]:
        """Any instruction may find its queue full, and so hold up the processor."""
        return self.in_hardware("the Tensix unit")

    def issue(self, *words: int) -> None:
        name = self._routines.setdefault(words, f"tensix.{len(self._routines)}")
        self.execute(name, [isa.embedded(part) for word in words for part in isa.encoded(self.unit, word)])

    def push(self, word: int, operands: Word = 0) -> None:
        """Issue one instruction, with operands that are known only now."""
        self.poke(isa.PUSH, word if isinstance(operands, int) else self.f.binary("or", operands, word))

    def configure(self, words: dict[int, Word]) -> None:
        for number, value in words.items():
            self.poke(isa.CONFIG + 4 * number, value)

    def drain(self) -> None:
        self.poke(isa.DONE_CHECK, 0)
        self.settle(isa.DONE_CHECK)

    # Counters: for each processor, the steps that it has finished and the meetings that it has come to.

    def _steps_of(self, hart: int) -> int:
        return self.memory.counters + 4 * _THREADS.index(hart)

    def finish_step(self) -> None:
        self.poke(self._steps_of(self.hart.number), self.get("step"))

    def wait_for(self, hart: int, count: Value, counter: int = 0) -> None:
        self.wait_for_count(self._steps_of(hart) + counter, count, f"the {self.chip.harts[hart].name} processor")

    def wait_for_dst(self) -> None:
        self.wait_for(chips.PACK, self.get("last user"))

    def statement(self, s: ir.Statement) -> None:
        f = self.f
        match s:
            case steps.Barrier():
                meeting = self.count("meetings")
                self.poke(self._steps_of(self.hart.number) + _MEETINGS, meeting)
                for other in _THREADS:
                    if other != self.hart.number:
                        self.wait_for(other, meeting, _MEETINGS)
            case ir.If() if s.condition == steps.ON_UNPACKER:
                if self.hart.number == chips.UNPACK:
                    with self.facts.scope():
                        self.body(s.then)
            case steps.Move():
                runs.move(self, s)
            case steps.Open():
                step = self.count("step")
                self.set("last user", f.add(step, -1) if s.wide else f.add(f.add(step, -2), self.get("was wide")))
                self.set("was wide", int(s.wide))
                self.set("first row", 0 if s.wide else f.mul(f.binary("and", step, 1), _HALF_ROWS))
                self.open(s.sources)
            case steps.Fence() | steps.Sweep() | Multiply() | steps.Close() | ir.Push() | ir.Pop():
                self.own(s)
            case _:
                super().statement(s)

    def open(self, sources: Sequence[Source]) -> None:
        """This processor's part in filling Dst."""

    def own(self, s: ir.Statement) -> None:
        """This processor's part in a statement, if it has one."""


class Unpack(TensixThread):
    def set_up(self) -> None:
        for first in self.unit.unpackers:
            self.configure({first + 1: 1 | 4 << 16, first + 9: 1})  # four faces, uncompressed
        self.configure({self.unit.unpackers[0] + 22: FACE * FACE})
        self.issue(*isa.address_counters(3, PAGE - 1), isa.stallwait(isa.HOLD_UNPACK, isa.CONFIG_STORED))

    def __init__(self, shared: Shared, hart: chips.Hart, body: ir.Body) -> None:
        super().__init__(shared, hart, body)
        self._runs_ahead = bool(walk.find(body, Multiply))
        self._preparations: dict[object, int] = {}  # the variable `prepared` has the number of the one in force

    def finish(self) -> None:
        self._catch_up()

    def _catch_up(self) -> None:
        """Let the unpackers finish with the operands of products."""
        if self._runs_ahead:
            with self.on_unit():
                self.drain()

    def statement(self, s: ir.Statement) -> None:
        if isinstance(s, steps.Barrier | ir.Pop) or (isinstance(s, ir.If) and s.condition == steps.ON_UNPACKER):
            self._catch_up()
        super().statement(s)

    def _prepare(self, unpacker: int, dtype: DType, transposed: bool = False, dst_row: Value | None = None) -> None:
        self.set("prepared", 0)
        first, format = self.unit.unpackers[unpacker], _format(dtype)
        converted = isa.TF32 if format == isa.FP32 and dst_row is None else format
        self.configure({first: format | 1 << 4 | FACE * FACE << 16, first + 8: converted | 2 << 4 | transposed << 8})
        if unpacker == 0:
            bias = 4 * FACE  # this unpacker's addresses start four rows in
            address = bias if dst_row is None else self.f.add(self.f.mul(dst_row, FACE), bias)
            self.configure({first + 9: 1 | (dst_row is not None) << 4, first + 20: address})
            self.push(isa.setc16(self.unit.srca_addressing, 4 * (dst_row is None)))

    def _units(self, address: Value) -> Value:
        return self.f.add(self.f.binary("lshr", address, 4), -1)

    def _unpack(self, address: Value, hand_over: bool) -> None:
        self.configure({self.unit.unpackers[0] + isa.UNPACKER_ADDRESS: self._units(address)})
        with self.on_unit():
            self.issue(isa.stallwait(isa.HOLD_UNPACK, isa.CONFIG_STORED), isa.unpack(0, hand_over))
            self.drain()

    def _multiply(self, s: Multiply) -> None:
        f, operands, turned = self.f, products.operands(s), products.is_turned(s)
        strides, fetches = products.unpacking(self.unit, s)
        number = self._preparations.setdefault((s.a.dtype, s.b.dtype, turned, strides), 1 + len(self._preparations))
        with f.when(f.compare("ne", self.get("prepared"), number)):
            self.drain()
            for unpacker, operand in enumerate(operands):
                self._prepare(unpacker, operand.dtype, turned and unpacker == 0)
            self.issue(isa.stallwait(isa.HOLD_UNPACK, isa.CONFIG_STORED), *strides)
            self.set("prepared", number)
        for register, first in enumerate(page_of(operand, 0, 0) for operand in operands):
            units = self._units(self.address(first.memory, first.at))
            self.push(isa.set_half(register, False), f.binary("shl", f.binary("and", units, 0xFFFF), 8))
            self.push(isa.set_half(register, True), f.binary("shl", f.binary("lshr", units, 16), 8))
        with self.iterations(products.inner_tiles(s)):
            self.issue(*fetches)

    def open(self, sources: Sequence[Source]) -> None:
        if steps.ZEROS in sources:
            self.set("last zeroed", self.get("step"))
        elif any(isinstance(source, Page | Gather) for source in sources):
            self._catch_up()
        waited = False
        for tile, source in enumerate(sources):
            if isinstance(source, Page):
                address, dtype = self.address(source.memory, source.at), source.memory.dtype
            elif isinstance(source, Gather):
                address, dtype = self._gathered(source), source.value.dtype
            else:
                continue
            if isinstance(source, Page) and through_srca(source):
                self._prepare(0, dtype, source.transposed)
            else:
                if not waited:
                    self.wait_for_dst()
                    if self._runs_ahead:  # on Blackhole, a write to Dst is lost if it meets a ZEROACC in the other half
                        self.wait_for(chips.MATH, self.get("last zeroed"))
                waited = True
                self._prepare(0, dtype, dst_row=self.f.add(self.get("first row"), tile * isa.TILE_ROWS))
            self._unpack(address, hand_over=through_srca(source))
        if waited:
            self.finish_step()

    def _gathered(self, source: Gather) -> Value:
        page = as_word(self.memory.place("gathered", page_bytes(float32)))
        if source.run > 1:
            runs.gather(self, source, page)
            return page
        with self.nest((counts := dict(source.counts)).values()) as lane:
            at = dict.fromkeys(source.lanes.variables, ex.ZERO) | dict(zip(counts, lane, strict=True))
            value, element = walk.substitute((source.value, source.lanes.element), at)
            self.set("last element", address := self.f.add(page, self.word(ex.mul(element, 4))))
            self.poke(address, self.held(self.value(value), value.dtype))
        self.settle(self.get("last element"))
        return page

    def own(self, s: ir.Statement) -> None:
        match s:
            case steps.Fence():
                for storage in dict.fromkeys(map(walk.storage, s.memories)):
                    self._await_writes(storage)
            case Multiply():
                with self.on_unit():
                    self._multiply(s)
            case steps.Close():
                for sink in s.sinks:
                    self.set(("written", walk.storage(sink.memory)), self.get("step"))
            case ir.Pop():
                self._await_writes(s.ring)
                self.release(s.ring, popped=True)

    def _await_writes(self, storage: object) -> None:
        closes = walk.find(self._body, steps.Close)
        if any(walk.storage(sink.memory) is storage for close in closes for sink in close.sinks):
            self.wait_for(chips.PACK, self.get(("written", storage)))


class Math(TensixThread):
    def set_up(self) -> None:
        mode = partial(isa.address_mode, self.unit)
        modes = [*mode(0, b=8), *mode(2, a=48, b=8), *mode(3, next_phase=True)]
        modes += [isa.setc16(register, 1) for register in self.unit.implied_formats]
        self.issue(*modes, isa.reset_counters(), isa.ALL_LANES, isa.PLAIN_LANES, isa.NOP)
        self.issue(*isa.set_constant(isa.MINUS_ONE, 0xBF800000))
        self.issue(isa.SETTLE)
        for turned in sorted(set(map(products.is_turned, walk.find(self._body, Multiply)))):
            self.issue(*products.recording(self.unit, turned))

    def _point_at(self, tile: ir.Expr) -> None:
        self.push(isa.setc16(isa.DST_OFFSET, 0), self.f.add(self.get("first row"), self.word(ex.mul(tile, 64))))

    def open(self, sources: Sequence[Source]) -> None:
        self.wait_for_dst()
        with self.on_unit():
            self._fill(sources)
        if any(map(_straight_to_dst, sources)):
            self.wait_for(chips.UNPACK, self.get("step"))

    def _fill(self, sources: Sequence[Source]) -> None:
        if steps.ZEROS in sources:
            half = self.f.binary("udiv", self.get("first row"), _HALF_ROWS)
            self.push(isa.zero_dst(whole=len(sources) > isa.DST_TILES // 2), half)
        for tile, source in enumerate(sources):
            if isinstance(source, Page) and through_srca(source):
                self._point_at(ex.index(tile))
                faces = (0, 2, 1, 3) if source.transposed else (0, 1, 2, 3)
                pairs = [(FACE * face + half, FACE * n + half) for n, face in enumerate(faces) for half in (0, 8)]
                moves = (isa.word(isa.Opcode.MOVA2D, taken << 17 | 2 << 12 | put) for taken, put in pairs)
                self.issue(*moves, isa.reset_counters(release_a=True))
        self._point_at(ex.ZERO)
        for tile, source in enumerate(sources):
            if isinstance(source, steps.Ramp):
                start = self.held(self.value(source.start), source.start.dtype)
                self.push(isa.load_half(0, upper=False), self.f.binary("and", start, 0xFFFF))
                self.push(isa.load_half(0, upper=True), self.f.binary("lshr", start, 16))
                self.issue(isa.SETTLE, *ramp_words(source, tile))

    def own(self, s: ir.Statement) -> None:
        match s:
            case steps.Sweep():
                with self.on_unit():
                    self._sweep(s)
            case Multiply():
                with self.on_unit():
                    self._multiply(s)
            case steps.Close():
                with self.on_unit():
                    self.drain()
                self.finish_step()

    def _sweep(self, s: steps.Sweep) -> None:
        self.issue(isa.SETTLE, *s.setup, *isa.advance(s.addresses[0]))
        gaps = [after - before for before, after in zip(s.addresses, s.addresses[1:], strict=False)]
        for gap, run in groupby([*gaps, gaps[-1] if gaps else 0]):
            with self.iterations(len(list(run))):
                self.issue(*s.words)
                self.issue(*isa.advance(gap))
        self.issue(isa.reset_counters())

    def _multiply(self, s: Multiply) -> None:
        self.issue(*products.preparation(self.unit, s))
        with self.iterations(products.inner_tiles(s)):
            for tile, words in products.multiplying(s):
                self._point_at(ex.index(tile))
                self.issue(*words)


class Pack(TensixThread):
    def set_up(self) -> None:
        unit = self.unit
        self.configure(dict.fromkeys(unit.stale_words, 0))
        for number in range(len(unit.packers)):
            self.configure({unit.face_rows + number: FACE << 8})
        self.configure({unit.dst_width: 1, unit.edge_mask: 0xFFFF})  # Dst is 32 bits wide; no column is masked
        self._set_format(float32)
        self.issue(*isa.start_packers(unit), isa.stallwait(isa.HOLD_PACK, isa.CONFIG_STORED))
        self.settle(isa.CONFIG + 4)
        self.poke(self.configured, 1)

    def _set_format(self, dtype: DType, adding: bool = False) -> None:
        format, (third, fourth) = _format(dtype), (adding and self.unit.accumulation) or (0, 0)
        read = isa.FP32 if dtype.is_packed else format  # what the packer first makes of Dst's elements
        # The matrix unit reads the rest of word 1, which never changes: a bfloat16 in its registers is a TF32 too.
        self.configure({1: isa.TF32 << 17 | isa.TF32 << 21 | read << 25 | 3 << 29})
        for face, first in enumerate(self.unit.packers):
            starts = [_face_start(section, face) for section in sections(dtype)]  # it is given the first, and the gap
            words = starts[-1] - starts[0] << 16, 1 | format << 4 | read << 8 | third, fourth
            self.configure(dict(zip((first, first + 2, first + 3), words, strict=True)))
        self.configure({self.unit.row_stride: FACE * (2 if read == isa.BF16 else 4) << 16})
        self.set("format", format << 1 | adding)

    def _pack(self, tile: int, address: Word, dtype: DType, adding: bool = False) -> None:
        f = self.f
        with f.when(f.compare("ne", self.get("format"), _format(dtype) << 1 | adding)):
            self._set_format(dtype, adding)
        start = f.binary("lshr", as_word(address), 4)
        for face, first in enumerate(self.unit.packers):
            row, own = (
                f.add(self.get("first row"), tile * isa.TILE_ROWS + face * FACE),
                _face_start(sections(dtype)[0], face),
            )
            self.configure({first + 1: f.add(start, own - 1), self.unit.first_row + face: row})
        with self.on_unit():
            self.issue(isa.stallwait(isa.HOLD_PACK, isa.CONFIG_STORED), *isa.pack_tile(self.unit))
            self.drain()

    def own(self, s: ir.Statement) -> None:
        if isinstance(s, ir.Push):
            self.release(s.ring, popped=False)
        elif isinstance(s, steps.Close):
            self.wait_for(chips.MATH, self.get("step"))
            for tile, sink in enumerate(s.sinks):
                if isinstance(sink, Page):
                    self._pack(tile, self.address(sink.memory, sink.at), sink.memory.dtype, s.adding)
                else:
                    self._scatter(tile, sink)
            self.finish_step()

    def _scatter(self, tile: int, sink: Scatter) -> None:
        page, dtype = self.memory.place("scattered", page_bytes(float32)), sink.memory.dtype
        self._pack(tile, page, dtype if dtype.is_packed else float32 if dtype.is_float else int32)
        if sink.run > 1:
            return runs.scatter(self, sink, page)
        with self.nest((counts := dict(sink.counts)).values()) as lane:
            indices, element = walk.substitute((sink.indices, sink.element), dict(zip(counts, lane, strict=True)))
            if dtype.is_packed:
                return self._scatter_bytes(sink, indices, page, element)
            value = self.read_element(self.f.add(self.word(ex.mul(element, 4)), page), dtype.widened)
            self.store(sink.memory, indices, value, sink.guarded)

    def _scatter_bytes(self, sink: Scatter, at: tuple[ir.Expr, ...], page: int, element: ir.Expr) -> None:
        """A block float is stored in whole groups, which lie in the page as they do in their block."""
        for inside in self.cases(self.facts.inside(at, sink.memory.shape) if sink.guarded else ex.TRUE):
            for section in sections(sink.memory.dtype) if inside else ():
                address = self.address(sink.memory, at, section)
                self.poke(address, self.peek(self.f.add(self.word(section.offset(element)), page), "i8"))
                self.settle(address)
