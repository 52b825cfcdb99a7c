"""Encodings of the Tensix instructions that we use, and the registers that configure them.

A word from here is the same for every chip, unless its function takes a `Coprocessor`. `encoded` finishes it for one.
"""

from __future__ import annotations

from enum import IntEnum

from corelane.codegen.tensix.chips import Coprocessor


class Opcode(IntEnum):
    NOP = 0x02
    REPLAY = 0x04
    ZEROACC = 0x10
    MOVA2D = 0x12
    MVMUL = 0x26
    SETRWC = 0x37
    INCRWC = 0x38
    PACR = 0x41
    UNPACR = 0x42
    SETDMAREG = 0x45
    SETADCXY = 0x51
    SETADCZW = 0x54
    ADDDMAREG = 0x58
    SETADCXX = 0x5E
    SFPLOAD = 0x70
    SFPLOADI = 0x71
    SFPSTORE = 0x72
    SFPIADD = 0x79
    SFPSHFT = 0x7A
    SFPSETCC = 0x7B
    SFPMOV = 0x7C
    SFPABS = 0x7D
    SFPAND = 0x7E
    SFPOR = 0x7F
    SFPNOT = 0x80
    SFPMAD = 0x84
    SFPENCC = 0x8A
    SFPTRANSP = 0x8C
    SFPXOR = 0x8D
    SFPNOP = 0x8F
    SFPCAST = 0x90
    SFPCONFIG = 0x91
    SFPSWAP = 0x92
    SFPSHFT2 = 0x94
    STALLWAIT = 0xA2
    WRCFG = 0xB0
    SETC16 = 0xB2


PUSH = 0xFFE40000  # a word stored here joins the processor's stream of Tensix instructions
DONE_CHECK = 0xFFE80004  # a load from here returns once that stream has finished
CONFIG = 0xFFEF0000  # the configuration words, which the three streams share

UNPACKER_ADDRESS = 12  # among an unpacker's words: its tile's address in units of 16 bytes, less one for a header

FP32, TF32, BF16, BFP8, BFP4, INT32 = 0, 4, 5, 6, 7, 8

# Dst, the register file that results go to, is eight tiles of 32-bit elements. A tile is 64 rows of 16: four faces.
DST_TILES, TILE_ROWS = 8, 64

# What STALLWAIT holds back, and what it waits for.
HOLD_SYNC, HOLD_PACK, HOLD_UNPACK, HOLD_FPU, HOLD_CONFIG, HOLD_SFPU = 2, 4, 8, 64, 128, 256
FPU_IDLE, SFPU_IDLE, CONFIG_STORED, UNPACKERS_IDLE, PACKERS_IDLE, SCALAR_IDLE = 1, 2, 4, 8, 16, 32

DST_OFFSET = 1  # one of each stream's own registers, for SETC16

# The vector unit's read-only registers. We put -1.0 in MINUS_ONE; lane i of TWICE_LANE holds 2 * i.
ZERO, ONE, MINUS_ONE, TWICE_LANE = 9, 10, 11, 15
SPARE_CONSTANTS = (12, 13, 14)
NO_MINUS_ZERO = 1 << 23  # our own flag on a multiply-add


def word(op: Opcode, operands: int = 0) -> int:
    return op << 24 | operands


def encoded(unit: Coprocessor, instruction: int) -> list[int]:
    """With a STALLWAIT's conditions as the chip numbers them, and a multiply-add's NO_MINUS_ZERO seen to."""
    if instruction >> 24 == Opcode.STALLWAIT:
        return [instruction & ~0x7FFF | sum(bits for n, bits in enumerate(unit.conditions) if instruction >> n & 1)]
    if instruction >> 24 == Opcode.SFPMAD and instruction & NO_MINUS_ZERO:
        plain, target = instruction ^ NO_MINUS_ZERO, instruction >> 4 & 15
        return [plain, NOP, mad(target, target, ONE, ZERO)] if unit.signed_zeros else [plain]
    return [instruction]


def embedded(instruction: int) -> int:
    """The RISC-V instruction that pushes this one."""
    return (instruction << 2 | instruction >> 30) & 0xFFFFFFFF


def stallwait(hold: int, until: int) -> int:
    # A stream latches one wait at a time, so each one also holds back the next.
    return word(Opcode.STALLWAIT, (hold | HOLD_SYNC) << 15 | until)


SETTLE = stallwait(HOLD_FPU | HOLD_SFPU | HOLD_CONFIG, FPU_IDLE | SFPU_IDLE)
"""Lets the matrix and vector units finish before either goes on, or is configured."""


def setc16(register: int, value: int) -> int:
    return word(Opcode.SETC16, register << 16 | value)


def replay(first: int, count: int, record: bool = False) -> int:
    """Run instructions from the stream's buffer of 32, or put those that follow there in place of running them."""
    return word(Opcode.REPLAY, first << 14 | count << 4 | record)


def set_half(register: int, upper: bool, half: int = 0) -> int:
    """Of one of the scalar unit's registers."""
    return word(Opcode.SETDMAREG, half << 8 | register << 1 | upper)


def set_register(register: int, value: int) -> list[int]:
    return [set_half(register, False, value & 0xFFFF), set_half(register, True, value >> 16 & 0xFFFF)]


def add_registers(target: int, addend: int) -> int:
    return word(Opcode.ADDDMAREG, target << 12 | addend << 6 | target)


def configure_from(register: int, number: int) -> list[int]:
    """Copy a register to a word of the configuration, in order with the stream. The write takes two cycles."""
    return [stallwait(HOLD_CONFIG, SCALAR_IDLE), word(Opcode.WRCFG, register << 16 | number), word(Opcode.NOP)]


def zero_dst(whole: bool) -> int:
    """Mark all of Dst as zero, or the half that the lowest bit names."""
    return word(Opcode.ZEROACC, (3 if whole else 2) << 19)


def reset_counters(release_a: bool = False, release_b: bool = False) -> int:
    """Zero the row and fidelity counters, perhaps handing SrcA and SrcB back to the unpackers."""
    return word(Opcode.SETRWC, release_b << 23 | release_a << 22 | 0xF)


def advance(rows: int) -> list[int]:
    """Add to the counter that every Dst address is relative to."""
    return [word(Opcode.INCRWC, min(rows - done, 8) << 14) for done in range(0, rows, 8)]


def address_counters(units: int, last_datum: int) -> list[int]:
    """Make the units (1: unpacker A, 2: unpacker B, 4: the packers) move data 0 to `last_datum`."""
    chosen = units << 21
    return [
        word(Opcode.SETADCXY, chosen | 15),
        word(Opcode.SETADCZW, chosen | 15),
        word(Opcode.SETADCXX, chosen | last_datum << 10),
    ]


def address_mode(unit: Coprocessor, mode: int, a: int = 0, b: int = 0, next_phase: bool = False) -> list[int]:
    """Set what an instruction that names `mode` adds to the SrcA and SrcB counters. A new phase clears them."""
    steps = a | b << 8 | 0x8080 * next_phase
    return [setc16(unit.source_modes[mode], steps), setc16(unit.dst_modes[mode], next_phase << 13)]


def mvmul(unit: Coprocessor, mode: int, row: int) -> int:
    return word(Opcode.MVMUL, mode << unit.mode_shift | row)


def unpack(unpacker: int, hand_over: bool) -> int:
    return word(Opcode.UNPACR, unpacker << 23 | 1 << 7 | hand_over << 6 | 1)


def start_packers(unit: Coprocessor) -> list[int]:
    """Set the counters and the address modes that `pack_tile` relies on."""
    if len(unit.packers) == 4:
        return address_counters(4, 255)
    onward, rewind = unit.pack_modes
    return [setc16(onward, 4), setc16(rewind, 1 << 5), *address_counters(4, 15)]


def pack_tile(unit: Coprocessor) -> list[int]:
    if len(unit.packers) == 4:
        return [word(Opcode.PACR, 15 << 8 | 1)]
    return [*[word(Opcode.PACR)] * 15, word(Opcode.PACR, 1 << 15 | 1)]


def sfpu(op: Opcode, target: int = 0, source: int = 0, mode: int = 0, immediate: int = 0) -> int:
    return word(op, (immediate & 0xFFF) << 12 | source << 8 | target << 4 | mode)


def mad(target: int, a: int, b: int, c: int) -> int:
    return word(Opcode.SFPMAD, a << 16 | b << 12 | c << 8 | target << 4)


def load(register: int, address: int) -> int:
    """32 elements of Dst, as they are: four rows from `address & ~3`, in the odd columns if `address & 2`."""
    return word(Opcode.SFPLOAD, register << 20 | 4 << 16 | address)


def store(register: int, address: int) -> int:
    return word(Opcode.SFPSTORE, register << 20 | 4 << 16 | address)


def load_half(register: int, upper: bool, half: int = 0) -> int:
    """The lower half clears the upper, so it goes first."""
    return word(Opcode.SFPLOADI, register << 20 | (8 if upper else 2) << 16 | half)


def load_constant(register: int, bits: int) -> list[int]:
    upper, lower = bits >> 16 & 0xFFFF, bits & 0xFFFF
    if not lower:
        return [word(Opcode.SFPLOADI, register << 20 | upper)]
    return [load_half(register, False, lower), *([load_half(register, True, upper)] if upper else [])]


def set_constant(register: int, bits: int) -> list[int]:
    """Fill a read-only register, by way of register 0."""
    return [*load_constant(0, bits), sfpu(Opcode.SFPCONFIG, register), NOP]


NOP = word(Opcode.SFPNOP)
ALL_LANES = sfpu(Opcode.SFPENCC, mode=10, immediate=3)
PLAIN_LANES = sfpu(Opcode.SFPCONFIG, 15, mode=1)  # clears the lanes' configuration
