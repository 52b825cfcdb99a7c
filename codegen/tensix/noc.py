"""Requests to the network on chip, through the registers of one of a core's two interfaces."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from corelane.codegen.llvm.builder import Value, i32
from corelane.codegen.tensix.multicasts import is_multicast
from corelane.codegen.tensix.processor import Processor, Word, as_word
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex

_TARGET, _RETURN, _CONTROL, _LENGTH = 0x00, 0x0C, 0x1C, 0x20
ATOMICS, WRITES, READS = 0x200, 0x204, 0x208  # the counters of responses
_KINDS = {ATOMICS: "an atomic", WRITES: "a write", READS: "a read"}
EXPECTED = [("expected", counter) for counter in (ATOMICS, WRITES, READS)]  # variables: what each will come to
_READ, _ATOMIC, _WRITE = 0x2090, 0x2091, 0x2092  # acknowledged, on virtual channel 1
_MULTICAST = 0x201B2  # with its path reserved; the sender is included if the rectangle covers it
_LINKED, _CHANNEL = 1 << 6, 1 << 13
_ADD_32_BITS = 0x107C


class Receivers(NamedTuple):
    """Where a write goes. `number` is None for a single place."""

    place: Value
    number: Value | None = None


class Noc:
    """The counters belong to the interface, so it must have one user."""

    def __init__(self, processor: Processor, number: int) -> None:
        self.p, self.f, self.number = processor, processor.f, number
        self.network = processor.chip.network
        self.channel: int | None = None  # the virtual channel of the multicast that is being written
        self.base = 0xFFB20000 + 0x10000 * number
        self.here = self.f.binary("and", processor.peek(self.base + self.network.own_coordinates), 0xFFF)

    def start(self) -> None:
        p = self.p
        for register in self.network.unused:
            p.poke(self.base + register, 0)
        for counter in (ATOMICS, WRITES, READS):  # they survive a reset of the processor
            p.set(("expected", counter), p.peek(self.base + counter))
        banks = p.chip.banks_on(self.number)
        table = ", ".join(f"i32 {x | y << 6}" for x, y in banks)
        p.module.lines.append(f"@banks = internal constant [{len(banks)} x i32] [{table}]")

    def bank(self, number: Value) -> Value:
        return self.f.load("i32", self.f.offset(Value("ptr", "@banks"), number, "i32"))

    def core(self, row: ir.Expr, column: ir.Expr) -> Value:
        xs, ys = self.p.chip.columns, self.p.chip.rows
        place = ex.add(ex.add(column, ex.mul(row, 64)), xs[0] | ys[0] << 6)
        for number in range(1, min(len(xs), self.p.shared.launch.grid[1])):
            if gap := xs[number] - xs[number - 1] - 1:
                place = ex.add(place, ex.mul(ex.index(ex.le(number, column)), gap))
        return self.p.word(place)

    def receivers(self, cores: ir.Cores) -> Receivers:
        first = self.core(cores.row, cores.column)
        if not is_multicast(cores):
            return Receivers(first)
        last = self.core(ex.add(cores.row, ex.sub(cores.rows, 1)), ex.add(cores.column, ex.sub(cores.columns, 1)))
        start, end = (last, first) if self.number else (first, last)  # NoC 1 flows up and left
        corners = self.f.binary("or", end, self.f.binary("shl", start, 12))
        return Receivers(corners, self.p.word(ex.mul(cores.rows, cores.columns)))

    def _request(self, control: Word, target: tuple[Value, Word], back: tuple[Value, Word], length: Word) -> None:
        p, (offset, shift) = self.p, self.network.coordinates
        for register, (place, address) in ((_TARGET, target), (_RETURN, back)):
            p.poke(self.base + register, address)
            p.poke(self.base + register + offset, self.f.binary("shl", place, shift))
        p.poke(self.base + _CONTROL, control)
        p.poke(self.base + _LENGTH, length)
        p.poke(self.base + self.network.go, 1)

    def _await_registers(self) -> None:
        p, what = self.p, f"NoC {self.number} to take a request"
        p.await_hardware(lambda: self.f.compare("eq", p.peek(self.base + self.network.go), 0), what)

    def read(self, bank: Value, source: Word, destination: Word, length: Word) -> None:
        """The addresses agree modulo the network's `read_alignment`."""
        self._await_registers()
        self._request(_READ, (bank, source), (self.here, destination), length)
        self.p.count(("expected", READS))

    def write(self, source: Word, to: Receivers, destination: Word, length: Word, more: Word = 0) -> None:
        """The addresses agree modulo 16. With `more` at 1, a multicast keeps its path for the very next request.

        Any other multicast waits for the last to end, since that may hold the path that it needs: see `multicasts`.
        """
        control: Word = _WRITE
        if to.number:
            assert self.channel is not None
            with self.f.when(self.f.compare("eq", self.p.get("linked"), 0)):
                self.finish(WRITES)
            self.p.set("linked", more)
            control = self.f.add(self.f.mul(as_word(more), _LINKED), _MULTICAST | self.channel * _CHANNEL)
        self._await_registers()
        self._request(control, (self.here, source), (to.place, destination), length)
        self.p.count(("expected", WRITES), to.number or i32(1))

    def add(self, core: Value, address: Word, amount: Value) -> None:
        self._await_registers()
        self.p.poke(self.base + self.network.data, amount)
        unwanted = self.p.memory.place(("old value", self.number), 16)
        self._request(_ATOMIC, (core, address), (self.here, unwanted), _ADD_32_BITS)
        self.p.count(("expected", ATOMICS))

    def finish(self, counter: int) -> None:
        """Wait for the responses to all requests of one kind."""
        p, what = self.p, f"NoC {self.number} to answer {_KINDS[counter]}"
        with p.timed_wait(what):
            expected = partial(p.get, ("expected", counter))
            p.await_hardware(lambda: self.f.compare("eq", p.peek(self.base + counter), expected()), what)
