"""A processor that has a NoC to itself, and so can reach the pages and elements of tensors."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import starmap

from corelane.codegen.llvm.builder import Function, Value
from corelane.codegen.tensix import chips
from corelane.codegen.tensix.block_floats import Section, sections
from corelane.codegen.tensix.layout import (
    held_as,
    page_bytes,
)
from corelane.codegen.tensix.noc import READS, WRITES, Noc, Receivers
from corelane.codegen.tensix.processor import Processor, Shared, Word, as_word
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.sharding import Core

SHIFTED_BYTES = 256  # that the spare buffer holds


class NocProcessor(Processor):
    def __init__(
        self, shared: Shared, hart: chips.Hart, body: ir.Body, network: int, function: Function | None = None
    ) -> None:
        super().__init__(shared, hart, body, function)
        self.noc = Noc(self, network)
        self._spare = self.memory.place(("spare", hart), SHIFTED_BYTES + self.chip.network.read_alignment)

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
