"""Tensix chips as data: the facts that generated code and the host must agree on."""

from __future__ import annotations

from typing import NamedTuple

PRIVATE_RAM = 0xFFB00000  # each processor's own; it holds the stack
SOFT_RESET = 0xFFB121B0
LARGEST_SIZE = 1 << 30  # of a tensor along one axis


class Hart(NamedTuple):
    """One of a core's five RISC-V processors."""

    name: str
    number: int
    start: int  # where it begins after a reset
    room: int  # bytes from there to whatever comes next
    reset_bit: int
    private_bytes: int


class Chip(NamedTuple):
    title: str
    machine: str  # the hardware file of its default mesh
    harts: tuple[Hart, ...]  # by their numbers
    grid: tuple[int, int]  # a card has some of these rows or columns disabled
    l1_bytes: int
    dram_banks: tuple[tuple[int, int], ...]  # as (x, y) on NoC 0
    bank_bytes: int
    last_router: tuple[int, int]  # as (x, y) on NoC 0. NoC 1 counts from there
    first_worker: tuple[int, int]  # the NoC translates coordinates from here on, so cores are contiguous on both

    def worker(self, row: int, column: int) -> tuple[int, int]:
        """A core's (x, y)."""
        return self.first_worker[0] + column, self.first_worker[1] + row


BRISC, UNPACK, MATH, PACK, NCRISC = range(5)

WORMHOLE = Chip(
    title="Wormhole",
    machine="n150",
    harts=(
        Hart("brisc", BRISC, 0x00000, 0x6000, 11, 4096),
        Hart("unpack", UNPACK, 0x06000, 0x4000, 12, 2048),
        Hart("math", MATH, 0x0A000, 0x4000, 13, 2048),
        Hart("pack", PACK, 0x0E000, 0x4000, 14, 2048),
        Hart("ncrisc", NCRISC, 0x12000, 0x4000, 18, 4096),
    ),
    grid=(10, 8),
    l1_bytes=1464 << 10,
    dram_banks=((0, 11), (0, 5), (5, 1), (5, 2), (5, 8), (5, 5)),
    bank_bytes=2 << 30,
    last_router=(9, 11),
    first_worker=(18, 18),
)

CHIPS = {"wormhole": WORMHOLE}
"""By the name of the target that compiles for each."""
