"""What the host puts in a core's L1 for one launch: each processor's code, and the control words."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from corelane.codegen.tensix import chips, elf, mailbox
from corelane.codegen.tensix.layout import held_as
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.sharding import Core
from corelane.runtime.memory.resident import count_traffic

Piece = tuple[int, bytes]  # an address, and what goes there


class Code:
    """One processor's. Unless it has a `base` among the launch's blocks, it may lie anywhere."""

    def __init__(self, hart: chips.Hart, data: bytes, base: int | None, stack: int | None) -> None:
        self.hart, self.data, self.base, self.stack = hart, data, base, stack
        self.object = elf.Relocatable(data)
        self.size = len(self.object.image)
        self._linked: dict[int, list[Piece]] = {}

    def linked(self, base: int) -> list[Piece]:
        """The stub that starts it, and the code itself."""
        if base not in self._linked:
            self._linked = {base: elf.segments(self.object.link(self.hart, base, self.stack))}
        return self._linked[base]


class LaunchImage:
    def __init__(self, chip: chips.Chip, launch: ir.Launch, facts: dict[str, Any], files: Mapping[str, bytes]) -> None:
        self.facts, self.grid, self.cores = (
            facts,
            launch.grid,
            list(product(range(launch.grid[0]), range(launch.grid[1]))),
        )
        self.codes = [Code(chip.harts[number], files[name], *rest) for number, name, *rest in facts["objects"]]
        self.end: int = facts["end"]  # of its use of L1
        self.traffic: tuple[int, int] = facts["traffic"], mailbox.TRAFFIC.size  # the movers' counts, and their size
        first = mailbox.moved(chip, mailbox.STATUS)
        self._control = bytearray(-(-(facts["control_end"] - first) // 32) * 32)
        for address, value in facts["initial"]:
            struct.pack_into("<I", self._control, address - first, value & 0xFFFFFFFF)

    def control(self, core: Core, arguments: bytes) -> bytes:
        start, own = mailbox.ARGUMENTS - mailbox.STATUS, struct.pack("<QQ", *core) + arguments
        return bytes(self._control[:start] + own + self._control[start + len(own) :])

    def count_traffic(self, replies: Iterable[bytes]) -> None:
        for counts in map(mailbox.TRAFFIC.unpack, replies):
            count_traffic(dram_read=sum(counts[::2]), dram_written=sum(counts[1::2]))


def packed_arguments(kernel: ir.Kernel, starts: Iterable[int], scalars: Sequence[int | float]) -> bytes:
    """The tensors' addresses and the scalars, as `mailbox.ARGUMENTS` has them."""
    words = [struct.pack("<Q", start) for start in starts]
    for var, value in zip(kernel.scalars, scalars, strict=True):
        held = np.array(ex.const(value, var.dtype).value, held_as(var.dtype.widened).numpy)
        words.append(held.tobytes().ljust(8, b"\0"))
    return b"".join(words)
