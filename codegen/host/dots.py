"""Dot-product instructions: each 32-bit lane multiplies a group of narrow elements, and adds them to its sum."""

from __future__ import annotations

from typing import NamedTuple

from corelane.codegen.host.cpu import Cpu
from corelane.codegen.llvm.builder import Function, Value, vector
from corelane.dataflow.ir.dtypes import DType, bfloat16, float32, int8, int16, int32, uint8

TILE_ROWS, TILE_BYTES = 16, 64  # an AMX register, and one row of it
BIAS = 0x80808080 - (1 << 32)  # 128 in each byte of a word


class Dot(NamedTuple):
    instruction: str
    left: DType  # what the operands are converted to
    right: DType
    is_tiled: bool = False  # it is AMX's, and works on whole matrices
    is_biased: bool = False  # it wants `left` unsigned, which gets 128 added, and that is taken off the sums again

    @property
    def group(self) -> int:
        return 4 // self.left.itemsize

    @property
    def depth(self) -> int:
        """Elements along the sum that one instruction takes."""
        return TILE_BYTES // self.left.itemsize if self.is_tiled else self.group


def find_dot(a: DType, b: DType, sums: DType, cpu: Cpu, fills_tiles: bool) -> Dot | None:
    """The quickest instruction that this processor has for such a product."""
    tiled = fills_tiles and "amx" in cpu.dots
    if a is b is bfloat16 and sums is float32:
        return Dot("tdpbf16ps", a, b, True) if tiled else Dot("vdpbf16ps", a, b) if "bf16" in cpu.dots else None
    if sums is not int32 or not {a, b} <= {int8, uint8, int16}:
        return None
    if tiled and int16 not in (a, b):
        return Dot(f"tdpb{''.join('s' if each is int8 else 'u' for each in (a, b))}d", a, b, True)
    if "vnni" in cpu.dots and a is not int16 and b is int8:
        return Dot("vpdpbusd", a, b, is_biased=a is int8)
    return Dot("pmaddwd", int16, int16) if cpu.is_x86 else None


def add_dots(f: Function, dot: Dot, total: Value, a: Value, b: Value) -> Value:
    """`a` and `b` are words, each of which holds a group. LLVM makes VNNI's `vpdpwssd` of `pmaddwd` and its sum."""
    bits, element = 32 * total.lanes, "bfloat" if dot.left is bfloat16 else f"i{dot.left.bits}"
    type = vector(element, total.lanes * dot.group)
    a, b = (f.op(type, f"bitcast {f.splat(words, total.lanes)} to {type}") for words in (a, b))
    if dot.instruction == "pmaddwd":
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        return f.add(total, f.call(total.type, f"llvm.x86.{name}", a, b))
    name = "avx512bf16.dpbf16ps" if dot.left is bfloat16 else "avx512.vpdpbusd"
    return f.call(total.type, f"llvm.x86.{name}.{bits}", total, a, b)
