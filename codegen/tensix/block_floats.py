"""Block floats as the chip's own pages, which the unpackers read and the packer writes.

A page is 64 exponents, one for each 16 elements, and then the elements' codes: 1,088 bytes, or 576 for four bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import formats, walk
from corelane.dataflow.ir.dtypes import DType, Format
from corelane.dataflow.ir.sharding import is_local, is_own
from corelane.dataflow.machine.paging import BLOCK_FLOATS, PAGE, held_as

Holder = ir.Tensor | ir.Ring | ir.Buffer


class Section(NamedTuple):
    """A part of a page, from byte `start` on, in which so many `elements` take `size` bytes."""

    start: int
    elements: int
    size: int

    def nbytes(self, count: ir.Expr) -> ir.Expr:
        return ex.mul(ex.floordiv(count, self.elements), self.size)

    def offset(self, element: ir.Expr) -> ir.Expr:
        return ex.add(self.nbytes(element), self.start)


def sections(dtype: DType) -> Sequence[Section]:
    """The first starts the page. Only a block float has a second."""
    if not isinstance(dtype, Format):
        return [Section(0, 1, held_as(dtype).itemsize)]
    return [Section(0, dtype.group, 1), Section(PAGE // dtype.group, 8 // dtype.bits, 1)]


def kept(kernel: ir.Kernel) -> list[Holder]:
    """The block floats that need no planes of bytes. Only the packer can write one, and it reaches only its own L1."""
    lost = {walk.storage(m) for launch in kernel.launches for each in launch.programs for m in _out_of_reach(each)}
    return [memory for memory in formats.packed_memories(kernel) if memory.dtype in BLOCK_FLOATS and memory not in lost]


def _out_of_reach(program: ir.Program) -> Iterator[ir.Memory]:
    if program.role != "compute":
        yield from (s.memory for s in walk.find(program.body, ir.Store))
        return
    for node in walk.find(program.body, (ir.Load, ir.Store, ir.Region)):
        box = node if isinstance(node, ir.Region) else ir.Region(node.memory, node.indices, (), ())
        if isinstance(node.memory, ir.Tensor) and not (is_local(node.memory) and is_own(box)):
            yield node.memory
