"""RISC-V code, written as words, that puts a core in the state which everything else assumes."""

from __future__ import annotations

import struct

from corelane.codegen.tensix import mailbox
from corelane.codegen.tensix.chips import Chip

_T0, _T1 = 5, 6
_STORE, _PARK = 0x0062A023, 0x0000006F  # sw t1, (t0); j .
_SET_CACHE_BITS = 0x7C02A073  # csrs 0x7C0, t0


def _constant(register: int, value: int) -> list[int]:
    """`lui` and `addi`."""
    return [
        value + 0x800 & 0xFFFFF000 | register << 7 | 0x37,
        (value & 0xFFF) << 20 | register << 15 | register << 7 | 0x13,
    ]


def cache_off(chip: Chip) -> list[int]:
    """A data cache would not see what the other processors and the NoC write."""
    return [*_constant(_T0, chip.cache_bits), _SET_CACHE_BITS]


def boot_code(chip: Chip) -> bytes:
    """For BRISC, which always starts at zero: it says where the others start, and then that it is done.

    Those registers outlast a reset, and Tenstorrent's firmware points them at itself. Wormhole's are not on the NoC.
    """
    words: list[int] = []
    for address, value in (*chip.start_registers, (mailbox.STATUS, mailbox.DONE)):
        words += [*_constant(_T0, address), *_constant(_T1, value), _STORE]
    return struct.pack(f"<{len(words) + 1}I", *words, _PARK)
