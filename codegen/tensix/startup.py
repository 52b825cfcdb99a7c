"""RISC-V code, written as words, that puts a core in the state which everything else assumes."""

from __future__ import annotations

import struct

from corelane.codegen.tensix import mailbox
from corelane.codegen.tensix.chips import Chip

_RA, _SP, _T0, _T1, _A0 = 1, 2, 5, 6, 10
_KEPT = (_RA, _SP, 8, 9, *range(18, 28))  # across a call
ENTER_BYTES = 80
_STORE, _PARK = 0x0062A023, 0x0000006F  # sw t1, (t0); j .
_SET_CACHE_BITS = 0x7C02A073  # csrs 0x7C0, t0


def _constant(register: int, value: int) -> list[int]:
    """`lui` and `addi`."""
    return [
        value + 0x800 & 0xFFFFF000 | register << 7 | 0x37,
        (value & 0xFFF) << 20 | register << 15 | register << 7 | 0x13,
    ]


def store(register: int, base: int, offset: int) -> int:
    return offset >> 5 << 25 | register << 20 | base << 15 | 2 << 12 | (offset & 31) << 7 | 0x23


def load(register: int, base: int, offset: int) -> int:
    return offset << 20 | base << 15 | 2 << 12 | register << 7 | 0x03


def enter(frame: int, stack: int, main: int) -> bytes:
    """What Metalium calls. As `setjmp` does, it saves the caller's registers; it then starts `main` on a new stack."""
    words = [*_constant(_T0, frame), *(store(register, _T0, 4 * n) for n, register in enumerate(_KEPT))]
    upper, lower = _constant(_T0, main)
    words += [*_constant(_SP, stack), upper, lower & 0xFFF00000 | _T0 << 15 | 0x67]  # jr
    return struct.pack(f"<{ENTER_BYTES // 4}I", *words)


def leave(frame: int) -> list[int]:
    """As `longjmp` does, from any depth: the return that follows these goes to the caller of `enter`, with zero."""
    words = [*_constant(_T0, frame), *(load(register, _T0, 4 * n) for n, register in enumerate(_KEPT))]
    return [*words, *_constant(_A0, 0), *_constant(_T1, 1), store(_T1, _T0, mailbox.LEFT)]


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
