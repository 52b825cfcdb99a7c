"""The facts about a Wormhole that generated code and the host must agree on."""

from __future__ import annotations

from typing import NamedTuple


class Hart(NamedTuple):
    """One of a core's five RISC-V processors."""

    name: str
    number: int
    start: int  # where it begins after a reset
    room: int  # bytes from there to whatever comes next
    reset_bit: int
    private_bytes: int


BRISC = Hart("brisc", 0, 0x00000, 0x6000, 11, 4096)
UNPACK = Hart("unpack", 1, 0x06000, 0x4000, 12, 2048)
MATH = Hart("math", 2, 0x0A000, 0x4000, 13, 2048)
PACK = Hart("pack", 3, 0x0E000, 0x4000, 14, 2048)
NCRISC = Hart("ncrisc", 4, 0x12000, 0x4000, 18, 4096)
HARTS = (BRISC, UNPACK, MATH, PACK, NCRISC)

GRID = (10, 8)  # a card has one or two of these rows disabled
L1_BYTES = 1464 << 10
PRIVATE_RAM = 0xFFB00000  # each processor's own; it holds the stack
SOFT_RESET = 0xFFB121B0

DRAM_BANKS = ((0, 11), (0, 5), (5, 1), (5, 2), (5, 8), (5, 5))  # as (x, y) on NoC 0
BANK_BYTES = 2 << 30
FIRST_WORKER = 18  # the NoC translates coordinates from here on, so that cores are contiguous on both networks

# Our own use of L1, above the code. A processor's status word holds RUNNING, DONE, or FIRST_SITE plus the number of the
# place where it has stopped. The upper half counts its waits, so that the host can tell progress from a hang.
STATUS = 0x16000
RUNNING, DONE, FIRST_SITE = 0, 1, 2
IN_FLIGHT = STATUS + 20  # for each data mover, how many sends and receives it has started and not finished
ARGUMENTS = STATUS + 32  # eight bytes each: the core's row and column, the tensors' addresses, the scalars


def worker(row: int, column: int) -> tuple[int, int]:
    """A core's (x, y)."""
    return FIRST_WORKER + column, FIRST_WORKER + row
