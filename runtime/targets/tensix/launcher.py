"""One call of a kernel: its tensors go to DRAM, its launches run, and what they wrote comes back."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from corelane.codegen.tensix import chips, elf, mailbox
from corelane.codegen.tensix.chips import LARGEST_SIZE
from corelane.codegen.tensix.compiler import spans
from corelane.codegen.tensix.layout import PAGE, PageLayout, held_as, page_bytes
from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CapacityError, Span, warn
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.tensors import as_array
from corelane.runtime.targets.registry import Job
from corelane.runtime.targets.tensix.connection import Connection, Request, connected
from corelane.runtime.targets.tensix.monitor import Monitor
from corelane.runtime.targets.tensix.pages import Array, page_count, paged, unpaged
from corelane.runtime.targets.tensix.resets import RESET_CLOCKS, boot, reset

_FIRST_ADDRESS = 1 << 20  # the driver has uses for the start of each bank
_warned = False

last_clocks: list[int] = []
"""How long the latest kernel's launches took, in the device's clocks. Only wolfpine's cost model makes them cycles."""


def _warn_of_rounding(chip: chips.Chip, span: Span) -> None:
    global _warned
    if not _warned:
        _warned = True
        text = (
            f"{chip.title}'s matrix unit cuts float32 operands to TF32, which costs about 0.1% of the product. "
            'The kernel setting fidelity="float32" keeps every bit, but is far slower.'
        )
        warn(text, span)


class TensixExecutable:
    def __init__(self, chip: chips.Chip, job: Job, artifact: Artifact) -> None:
        self.chip, self.banks = chip, len(chip.dram_banks)
        self.kernel, self.aliased, self.artifact = job.kernel, job.aliased, artifact
        self.paging = [(PageLayout(*axes), padding) for axes, padding, _ in artifact.facts["tensors"]]
        self.written = walk.written_tensors(*job.kernel.launches)
        if (place := artifact.facts["rounded"]) is not None:
            _warn_of_rounding(chip, spans(job.kernel)[place])

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], objects: Sequence[Any]) -> None:
        kernel, arrays = self.kernel, [as_array(item) for item in objects]
        if not kernel.launches:
            return
        starts = self._allocate(arrays)
        arguments = b"".join(struct.pack("<Q", start) for start in starts)
        for var, value in zip(kernel.scalars, scalars, strict=True):
            held = np.array(ex.const(value, var.dtype).value, held_as(var.dtype.widened).numpy)
            arguments += held.tobytes().ljust(8, b"\0")
        rows, columns = (max(launch.grid[axis] for launch in kernel.launches) for axis in range(2))
        placed = list(zip(kernel.tensors, arrays, starts, self.paging, strict=True))
        with connected(self.chip, (rows, columns)) as device:
            for tensor, array, start, (layout, padding) in placed:
                pages = paged(array, tensor.dtype, layout, padding)
                banks = enumerate(self.chip.dram_banks[: len(pages)])
                device([("write", bank, start, pages[n :: self.banks].tobytes()) for n, bank in banks])
            launches = zip(kernel.launches, self.artifact.facts["launches"], strict=True)
            last_clocks[:] = [self._launch(device, launch, facts, arguments) for launch, facts in launches]
            for tensor, array, start, (layout, _) in placed:
                if tensor in self.written and array.size:
                    pages = np.empty((page_count(array.shape, layout), PAGE), held_as(tensor.dtype).numpy)
                    banks = enumerate(self.chip.dram_banks[: len(pages)])
                    reads = [("read", bank, start, pages[n :: self.banks].nbytes) for n, bank in banks]
                    for n, data in enumerate(device(reads)):
                        pages[n :: self.banks] = np.frombuffer(data, pages.dtype).reshape(-1, PAGE)
                    array[...] = unpaged(pages, array.shape, tensor.dtype, layout)

    def _allocate(self, arrays: Sequence[Array]) -> list[int]:
        """Each tensor's address, which is the same in every bank."""
        tensors, starts, end = self.kernel.tensors, [], _FIRST_ADDRESS
        for tensor, array, (layout, _) in zip(tensors, arrays, self.paging, strict=True):
            starts.append(end)
            end += (page_count(array.shape, layout) // self.banks + 1) * page_bytes(tensor.dtype)
            if end > self.chip.bank_bytes or max(array.shape, default=0) > LARGEST_SIZE:
                message = f"`{tensor.name}` does not fit in {self.chip.title}'s DRAM, in its pages"
                raise CapacityError(message, self.kernel.span)
        for first, second in combinations([n for n, tensor in enumerate(tensors) if tensor.name in self.aliased], 2):
            a, b = arrays[first], arrays[second]
            if (a.ctypes.data, a.shape, a.strides, a.dtype) == (b.ctypes.data, b.shape, b.strides, b.dtype):
                starts[second] = starts[first]
            elif self.written & {tensors[first], tensors[second]} and np.shares_memory(a, b):
                raise ArgumentError(
                    f"`{tensors[first].name}` and `{tensors[second].name}` overlap in part, and one is written",
                    self.kernel.span,
                    "On the chip each tensor has its own pages. Pass the very same view twice, or a copy.",
                )
        return starts

    def _launch(self, device: Connection, launch: ir.Launch, facts: dict[str, Any], arguments: bytes) -> int:
        cores = [(row, column) for row in range(launch.grid[0]) for column in range(launch.grid[1])]
        code = [piece for _, _, name in facts["harts"] for piece in elf.segments(self.artifact.files[name])]
        control = bytearray(-(-(facts["control_end"] - mailbox.STATUS) // 32) * 32)
        for address, value in facts["initial"]:
            struct.pack_into("<I", control, address - mailbox.STATUS, value & 0xFFFFFFFF)
        boot(self.chip, device, cores, self.kernel.span)
        requests: list[Request] = []
        for core in cores:
            start, own = mailbox.ARGUMENTS - mailbox.STATUS, struct.pack("<QQ", *core) + arguments
            control[start : start + len(own)] = own
            pieces = [(mailbox.STATUS, bytes(control)), *code]
            requests += [("write", self.chip.worker(*core), *piece) for piece in pieces]
        # A reset must last some clocks. No core may start before all are ready, since it may signal at once.
        harts = [self.chip.harts[number] for number, _, _ in facts["harts"]]
        device([*requests, ("advance", RESET_CLOCKS), *(reset(self.chip, core, harts) for core in cores)])
        return Monitor(self.chip, device, self.kernel, cores, facts).run()
