"""A data-movement program: its copies, semaphores and locks, and the routes of its multicasts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

from corelane.codegen.llvm.builder import Value
from corelane.codegen.tensix import locks
from corelane.codegen.tensix.copying import Copying
from corelane.codegen.tensix.layout import (
    local_bytes,
)
from corelane.codegen.tensix.multicasts import CHANNELS
from corelane.codegen.tensix.noc import ATOMICS, READS, WRITES
from corelane.codegen.tensix.noc_processor import NocProcessor
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import filling
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE

_FILLED_BYTES = 32  # at a time


def _counter(copy: ir.Copy) -> int:
    return READS if isinstance(copy.src.memory, ir.Tensor) else WRITES


class Mover(NocProcessor):
    @cached_property
    def _copies(self) -> Sequence[ir.Copy]:
        return walk.find(self._body, ir.Copy)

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
