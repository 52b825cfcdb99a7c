"""Streaming stores, which write whole cache lines to memory without reading them first.

They suit a result that the launch never reads and that no cache could keep. The locked instructions with which a
thread leaves a launch put them in order, so they need no fence.
"""

from __future__ import annotations

from collections.abc import Iterator

from corelane.codegen.host.core import Core, Place
from corelane.codegen.host.records import LINE
from corelane.codegen.llvm.builder import Value, i64
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_ALIGNMENT = 16  # of the narrowest such store, and of NumPy's arrays
_LONG_ROW = 2048  # bytes, of which the two lines that are only written in part cost little
_MOST_KEPT = 32 << 20  # of a last-level cache, which is shared with other programs


class Streaming:
    """Decides, once in a function, how it stores the rows of a box in a tensor."""

    def __init__(self, core: Core, region: ir.Region, corner: Place) -> None:
        self._core, tensor, f = core, region.memory, core.f
        assert isinstance(tensor, ir.Tensor)
        self._misfits: Value | None = None  # the bits of an address that rule it out
        least, item = min(core.cpu.caches.last // 2, _MOST_KEPT), tensor.dtype.itemsize
        nbytes, row = ex.index(item), item * (ex.squeezed(region).shape or (1,))[-1]
        for size in tensor.shape:
            nbytes = ex.op("mul", nbytes, size)
        known = ex.constant(nbytes)
        if not core.cpu.is_x86 or (known is not None and known < least) or (row < _LONG_ROW and row % LINE):
            return
        if tensor in effects.read(walk.launch_statements(core.layout.launch)):
            return
        pays = f.compare("sge", core.value(nbytes), least)
        if row < _LONG_ROW:
            bits = f.convert("ptrtoint", corner.pointer, "i64")
            for stride in corner.strides:
                bits = bits if stride == 1 else f.binary("or", bits, f.mul(i64(stride), item))
            pays = f.binary("and", pays, f.compare("eq", f.binary("and", bits, LINE - 1), 0))
        self._misfits = f.select(pays, i64(_ALIGNMENT - 1), -1)

    def only_if(self, condition: Value) -> None:
        if self._misfits:
            self._misfits = self._core.f.select(condition, self._misfits, -1)

    def unless_streamed(self, value: Value, pointer: Value, itemsize: int) -> Iterator[None]:
        """Store a vector if it can be streamed, and give the code for when it cannot."""
        f = self._core.f
        if not self._misfits or value.element == "i1" or value.lanes * itemsize not in (16, 32, 64, 128):
            yield
            return
        for fits in f.branches(
            f.compare("eq", f.binary("and", f.convert("ptrtoint", pointer, "i64"), self._misfits), 0)
        ):
            if fits:
                f.emit(f"store {value}, {pointer}, align {_ALIGNMENT}, !nontemporal !{{i32 1}}")
            else:
                yield
