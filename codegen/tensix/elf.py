"""A linker for the one object that LLVM emits for a processor, and the executable ELF files that it makes."""

from __future__ import annotations

import struct
from typing import NamedTuple

from corelane.codegen.tensix.chips import PRIVATE_RAM, Hart

_HEADER, _SEGMENT = struct.Struct("<16sHHIIIIIHHHHHH"), struct.Struct("<8I")
_SYMBOLS, _RELOCATIONS, _ZEROS, _ALLOCATED, _EXECUTABLE = 2, 4, 8, 2, 4
_STUB_BYTES = 16
ENTRY_BYTES = 256  # where a processor starts: for the stub, and for the boot code that runs before a launch


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    align: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    section: int
    value: int


class Relocatable:
    """An ELF32 object whose `main` is to run on one processor."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        header = _HEADER.unpack_from(data)
        self.sections = [_Section(*struct.unpack_from("<10I", data, header[6] + 40 * n)) for n in range(header[12])]
        table = next(section for section in self.sections if section.kind == _SYMBOLS)
        names = self.sections[table.link].offset
        self.symbols = [
            _Symbol(data[names + name : data.index(0, names + name)].decode(), section, value)
            for name, value, _, _, _, section in struct.iter_unpack("<IIIBBH", self._content(table))
        ]
        self.image = bytearray()
        self.offsets: dict[int, int] = {}
        for number, section in enumerate(self.sections):
            if section.flags & _ALLOCATED:
                self.image += bytes(-len(self.image) % max(section.align, 4))
                self.offsets[number] = len(self.image)
                self.image += bytes(section.size) if section.kind == _ZEROS else self._content(section)
        self.image += bytes(-len(self.image) % 16)

    def _content(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    @property
    def undefined(self) -> list[str]:
        return [symbol.name for symbol in self.symbols if symbol.name and not symbol.section]

    def fits(self, hart: Hart) -> bool:
        """Whether the code can lie where the processor starts."""
        return ENTRY_BYTES + len(self.image) <= hart.room

    @property
    def stack_bytes(self) -> int:
        """An upper bound, from every `addi sp, sp, -n`. There is no recursion."""
        words = struct.iter_unpack("<I", self.image)
        frames = [4096 - (word >> 20) for (word,) in words if word & 0x800FFFFF == 0x80010113]
        # LLVM makes a larger frame in two steps. Each word of it is written by an instruction of its own.
        return sum(frames) + len(self.image) * any(size >= 2032 for size in frames)

    def relocated(self, base: int) -> tuple[bytes, int]:
        """The code for an address, and where `main` then is."""
        image = bytearray(self.image)
        for section in self.sections:
            if section.kind == _RELOCATIONS and section.info in self.offsets:
                for place, info, addend in struct.iter_unpack("<IIi", self._content(section)):
                    symbol, at = self.symbols[info >> 8], self.offsets[section.info] + place
                    _relocate(image, at, info & 255, base + self.offsets[symbol.section] + symbol.value + addend, base)
        for number, start in self.offsets.items():
            if self.sections[number].flags & _EXECUTABLE:
                _shorten_calls(image, start, start + self.sections[number].size)
        main = next(base + self.offsets[s.section] + s.value for s in self.symbols if s.name == "main")
        return bytes(image), main

    def link(self, hart: Hart, base: int | None = None, stack: int | None = None) -> bytes:
        """The executable: a stub that starts `main`, and the code. That follows the stub unless it has a `base`, and
        the stack is in private memory unless its top is given."""
        base = hart.start + _STUB_BYTES if base is None else base
        image, main = self.relocated(base)
        stack = stack or PRIVATE_RAM + hart.private_bytes
        stub = (
            _upper(stack) | 0x137,  # lui sp
            (stack & 0xFFF) << 20 | 0x10113,  # addi sp, sp
            _upper(main) | 0x2B7,  # lui t0
            (main & 0xFFF) << 20 | 0x28067,  # jr t0
        )
        return _executable(hart.start, {hart.start: struct.pack("<4I", *stub), base: image})


def _upper(value: int) -> int:
    return (value + 0x800) & 0xFFFFF000


def _jump(d: int) -> int:
    return (d >> 20 & 1) << 31 | (d >> 1 & 0x3FF) << 21 | (d >> 11 & 1) << 20 | d & 0xFF000


def _branch(d: int) -> int:
    return (d >> 12 & 1) << 31 | (d >> 5 & 63) << 25 | (d >> 1 & 15) << 8 | (d >> 11 & 1) << 7


def _relocate(image: bytearray, at: int, kind: int, value: int, base: int) -> None:
    def patch(offset: int, keep: int, bits: int) -> None:
        (old,) = struct.unpack_from("<I", image, offset)
        struct.pack_into("<I", image, offset, (old & keep | bits) & 0xFFFFFFFF)

    distance = value - (base + at)
    match kind:
        case 1:  # R_RISCV_32
            patch(at, 0, value)
        case 16:  # R_RISCV_BRANCH
            patch(at, 0x01FFF07F, _branch(distance))
        case 17:  # R_RISCV_JAL
            patch(at, 0xFFF, _jump(distance))
        case 18 | 19:  # R_RISCV_CALL(_PLT)
            patch(at, 0xFFF, _upper(distance))
            patch(at + 4, 0xFFFFF, distance << 20)
        case 26:  # R_RISCV_HI20
            patch(at, 0xFFF, _upper(value))
        case 27:  # R_RISCV_LO12_I
            patch(at, 0xFFFFF, value << 20)
        case 28:  # R_RISCV_LO12_S
            patch(at, 0x01FFF07F, (value >> 5 & 127) << 25 | (value & 31) << 7)
        case _:
            raise AssertionError(f"RISC-V relocation {kind} is not one that static code needs")


def _shorten_calls(image: bytearray, start: int, end: int) -> None:
    """Make each `auipc ra; jalr ra` a `nop; jal`, which reaches all of L1: wolfpine mistakes `jalr ra, n(ra)`.

    It looks at the code itself, since a call within one section has no relocation.
    """
    for at in range(start, end - 4, 4):
        auipc, jalr = struct.unpack_from("<ii", image, at)
        if auipc & 0xFFF == 0x097 and jalr & 0xFFFFF == 0x080E7:
            distance = (auipc & ~0xFFF) + (jalr >> 20)
            struct.pack_into("<II", image, at, 0x13, _jump(distance - 4) | 0x0EF)


def _executable(entry: int, pieces: dict[int, bytes]) -> bytes:
    identity, executable, risc_v = b"\x7fELF\x01\x01\x01", 2, 243
    sizes = (_HEADER.size, _SEGMENT.size, len(pieces), 0, 0, 0)
    file = _HEADER.pack(identity, executable, risc_v, 1, entry, _HEADER.size, 0, 0, *sizes)
    offset = len(file) + _SEGMENT.size * len(pieces)
    for address, content in pieces.items():
        file += _SEGMENT.pack(1, offset, address, address, len(content), len(content), 5, 4)
        offset += len(content)
    return file + b"".join(pieces.values())


def segments(file: bytes) -> list[tuple[int, bytes]]:
    """What to write where, to load an executable."""
    header = _HEADER.unpack_from(file)
    entries = (_SEGMENT.unpack_from(file, header[5] + _SEGMENT.size * n) for n in range(header[10]))
    return [(address, file[offset : offset + size]) for _, offset, address, _, size, *_ in entries]
