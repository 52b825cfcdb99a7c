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


class Network(NamedTuple):
    """An interface to a NoC. Registers are offsets from its base."""

    coordinates: tuple[int, int]  # how far past an address its tile's register is, and the shift within it
    unused: tuple[int, ...]  # registers of a request that stay zero
    data: int
    go: int
    own_coordinates: int
    largest_packet: int
    read_alignment: int  # the two addresses of a read from DRAM agree modulo this


class Coprocessor(NamedTuple):
    """Where a chip's Tensix unit has the fields and registers that moved between generations."""

    conditions: tuple[int, ...]  # STALLWAIT's bits for those of `isa`, in their order
    signed_zeros: bool  # whether a multiply-add can give -0
    mode_shift: int  # of the address mode in a matrix instruction
    # Each stream's own registers, for SETC16.
    srca_addressing: int
    source_modes: tuple[int, ...]
    dst_modes: tuple[int, ...]
    pack_modes: tuple[int, ...]
    implied_formats: tuple[int, ...]  # 1 in these makes the matrix unit take its formats from the configuration
    # Words of the configuration that the streams share.
    unpackers: tuple[int, int]  # the first of those for SrcA and for SrcB
    packers: tuple[int, ...]  # the first of each. Four take a face each, and one takes four rows at a time
    accumulation: tuple[int, int] | None  # the bits of a packer's third and fourth words that make it add to L1
    row_stride: int
    dst_width: int
    edge_mask: int
    face_rows: int  # this and the next have a word for each packer
    first_row: int
    # What other programs set, and we need to be zero. ttsim, which runs Tenstorrent's own, refuses most of the rest.
    stale_registers: tuple[int, ...]
    stale_words: tuple[int, ...]


class Window(NamedTuple):
    """The host's way into the chip: the start of its PCI memory, which a setting aims at a tile and an address."""

    bits: int  # of an address within it
    x_shift: int  # y follows
    ordering_shift: int
    setting_bytes: int


class Guest(NamedTuple):
    """Where code stands that Metalium calls, on a chip that ttnn has opened. It must return, even after an error."""

    base: int  # of the part of L1 that the firmware leaves free


class Chip(NamedTuple):
    title: str
    machine: str  # the hardware file of its default mesh
    variable: str  # of the environment, which chooses the device
    pci_id: int
    window: Window
    harts: tuple[Hart, ...]  # by their numbers
    start_registers: tuple[tuple[int, int], ...]  # what to write where, for the processors to start as they say
    cache_bits: int  # those of CSR 0x7C0 that turn off a processor's data cache, if it has one
    l1_bytes: int
    columns: tuple[int, ...]  # the cores' x. Coordinates are translated, so they are the same on both NoCs,
    rows: tuple[int, ...]  # and the rows or columns that a card has disabled come last
    dram_banks: tuple[tuple[int, int], ...]  # as (x, y) on NoC 0
    bank_offsets: tuple[int, ...]  # where each starts: the tiles of a group reach the same two, one after the other
    bank_bytes: int
    last_router: tuple[int, int] | None  # if the banks' coordinates are not translated, NoC 1 counts them from here
    network: Network
    coprocessor: Coprocessor
    guest: Guest | None = None

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def worker(self, row: int, column: int) -> tuple[int, int]:
        """A core's (x, y)."""
        return self.columns[column], self.rows[row]

    def banks_on(self, network: int) -> tuple[tuple[int, int], ...]:
        if network == 0 or self.last_router is None:
            return self.dram_banks
        right, bottom = self.last_router
        return tuple((right - x, bottom - y) for x, y in self.dram_banks)


BRISC, UNPACK, MATH, PACK, NCRISC = range(5)


def _harts(private_bytes: int) -> tuple[Hart, ...]:
    """The data movers have this much private memory, and the others half as much."""
    return (
        Hart("brisc", BRISC, 0x00000, 0x6000, 11, private_bytes),
        Hart("unpack", UNPACK, 0x06000, 0x4000, 12, private_bytes // 2),
        Hart("math", MATH, 0x0A000, 0x4000, 13, private_bytes // 2),
        Hart("pack", PACK, 0x0E000, 0x4000, 14, private_bytes // 2),
        Hart("ncrisc", NCRISC, 0x12000, 0x4000, 18, private_bytes),
    )


def _start_registers(first: int) -> tuple[tuple[int, int], ...]:
    """Six registers: where the three compute processors start, which of them do, and the same for NCRISC."""
    _, unpack, math, pack, ncrisc = (hart.start for hart in _harts(0))
    return tuple(zip(range(first, first + 24, 4), (unpack, math, pack, 7, ncrisc, 1), strict=True))


WORMHOLE = Chip(
    title="Wormhole",
    machine="n150",
    variable="CORELANE_WORMHOLE",
    pci_id=0x401E1E52,
    window=Window(bits=20, x_shift=16, ordering_shift=42, setting_bytes=8),
    harts=_harts(4096),
    start_registers=_start_registers(0xFFEF0278),
    cache_bits=0,
    l1_bytes=1464 << 10,
    columns=tuple(range(18, 26)),
    rows=tuple(range(18, 28)),
    dram_banks=((0, 11), (0, 1), (0, 5), (0, 7), (5, 1), (5, 11), (5, 2), (5, 9), (5, 8), (5, 3), (5, 5), (5, 7)),
    bank_offsets=(0, 1 << 30) * 6,
    bank_bytes=1 << 30,
    last_router=(9, 11),
    network=Network(
        coordinates=(4, 4),
        unused=(0x18,),
        data=0x24,
        go=0x28,
        own_coordinates=0x2C,
        largest_packet=8192,
        read_alignment=32,
    ),
    coprocessor=Coprocessor(
        conditions=(0x80, 0x4000, 0x2000, 0x6, 0x78, 0x1),
        signed_zeros=False,
        mode_shift=15,
        srca_addressing=3,
        source_modes=(7, 9, 11, 13),
        dst_modes=(23, 24, 25, 26),
        pack_modes=(31, 32),
        implied_formats=(),
        unpackers=(52, 92),
        packers=(56, 84, 96, 124),
        accumulation=(0, 3 << 21),
        row_stride=8,
        dst_width=14,
        edge_mask=20,
        face_rows=24,
        first_row=152,
        stale_registers=(0, 1, 2, 3, 5, 6, *range(7, 15, 2), *range(23, 27), 31, 32, 39, *range(48, 52)),
        stale_words=(0, 2, 9, 16, 17, 21, 22, 23, 41, 44, 45, 47, 80),
    ),
)

BLACKHOLE = Chip(
    title="Blackhole",
    machine="p150",
    variable="CORELANE_BLACKHOLE",
    pci_id=0xB1401E52,
    window=Window(bits=21, x_shift=43, ordering_shift=70, setting_bytes=12),
    harts=_harts(8192),
    start_registers=_start_registers(0xFFB12228),
    cache_bits=1 << 3 | 1 << 18,  # the second keeps Tensix instructions from being fused
    l1_bytes=1536 << 10,
    columns=(*range(1, 8), *range(10, 17)),
    rows=tuple(range(2, 12)),
    dram_banks=((17, 14), (17, 15), (17, 18), (17, 21), (18, 14), (18, 17), (18, 20), (18, 23)),
    bank_offsets=(0,) * 8,
    bank_bytes=4 << 30,
    last_router=None,
    network=Network(
        coordinates=(8, 0),
        unused=(0x04, 0x10, 0x18),
        data=0x28,
        go=0x40,
        own_coordinates=0x148,
        largest_packet=16384,
        read_alignment=64,
    ),
    coprocessor=Coprocessor(
        conditions=(0x10, 0x800, 0x400, 0x6, 0x8, 0x1),
        signed_zeros=True,
        mode_shift=14,
        srca_addressing=5,
        source_modes=(12, 13, 14, 15),
        dst_modes=(28, 29, 30, 31),
        pack_modes=(37, 38),
        implied_formats=(2, 3),
        unpackers=(64, 112),
        packers=(68,),
        accumulation=(1 << 2, 1 << 19),
        row_stride=12,
        dst_width=18,
        edge_mask=24,
        face_rows=28,
        first_row=180,
        stale_registers=(0, 1, 5, 7, *range(12, 16), *range(28, 32), 37, 38, 41, *range(47, 51)),
        stale_words=(0, 2, 13, 14, 15, 17, 20, 21, 25, 50, 56, 57, 59, 92, 119, 220),
    ),
)

CHIPS = {"wormhole": WORMHOLE, "blackhole": BLACKHOLE}
"""By the name of the target that compiles for each."""
