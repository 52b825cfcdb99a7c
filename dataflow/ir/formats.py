"""Storage formats in the IR: the bits of each as formulas.

An element is a code of 4 or 8 bits. In a scaled format, each group along the last axis shares a byte, which is an
exponent. Codes and scales are int32 here. `runtime/memory/quantisation.py` has the same rules for arrays.
"""

from __future__ import annotations

import math

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DTYPES, Format, float32, int32, uint8
from corelane.dataflow.ir.formulas import Term, call, where


def packed_memories(kernel: ir.Kernel) -> list[ir.Tensor | ir.Ring | ir.Buffer]:
    found: list[ir.Tensor | ir.Ring | ir.Buffer] = [*kernel.tensors]
    for launch in kernel.launches:
        found += [*launch.rings, *walk.find([program.body for program in launch.programs], ir.Buffer)]
    return [memory for memory in found if memory.dtype.is_packed]


def _number(byte: Term, bits: int, shift: Term | int = 0, signed: bool = False) -> Term:
    """A field as a float, with no shift or conversion: it goes under the exponent at which its last bit counts 1."""
    one = Term(ex.const(1, int32))
    zero = one * 150 - shift << 23 | one * (signed << bits - 1) << shift
    return call("xor", byte & one * (2**bits - 1) << shift, zero).bits(float32) - zero.bits(float32)


def _power(scale: Term, shift: int) -> Term:
    """2^(scale - 127 - shift), which may be subnormal."""
    subnormal = Term(ex.const(1, int32)) << scale + (22 - shift)
    return where(scale > shift, scale - shift << 23, subnormal).bits(float32)


def scale_value(scale: Term, dtype: Format) -> Term:
    """What the codes of a group are multiplied by."""
    return where(scale.equals(255), math.nan, _power(scale, 0)) if dtype.element else _power(scale, dtype.bits - 2)


def unit_value(scale: Term, dtype: Format) -> Term:
    """Like `scale_value`, for e2m1 codes that are counted in halves, and so are integers."""
    is_e2m1 = dtype.bits == 4 and dtype.element
    return where(scale.equals(255), math.nan, _power(scale, 1)) if is_e2m1 else scale_value(scale, dtype)


def _signed(size: Term, byte: Term, bit: Term | int) -> Term:
    return (byte << 31 - bit & -(2**31) | size.bits(int32)).bits(float32)


def _e2m1_times_four(byte: Term, shift: Term | int) -> Term:
    normal = (byte << 22 - shift & 7 << 22 | 1 << 30).bits(float32)  # 2, 3, 4, 6, 8, ...: the first two are too large
    return _signed(call("fmin", normal, normal * 2.0 - 4.0), byte, shift + 3)


def integer_value(byte: Term, shift: Term | int, dtype: Format) -> Term:
    code = byte >> shift & 15
    return (call("xor", code, 8) - 8 if dtype.kind == "int" else code).to(dtype.computed)


def float_value(byte: Term, shift: Term | int, scale: Term | None, dtype: Format) -> Term:
    """What the element that starts at bit `shift` of a byte stands for, as a float32."""
    if dtype.is_integer:
        return _number(byte, 4, shift, signed=dtype.kind == "int")
    if scale is None:
        return _e2m1_times_four(byte, shift) * 0.25
    if dtype.element is None:
        size = _number(byte, dtype.bits - 1, shift)
        return _signed(size, byte, shift + dtype.bits - 1) * scale_value(scale, dtype)
    if dtype.bits == 4:
        return _e2m1_times_four(byte, shift) * where(scale.equals(255), math.nan, _power(scale, 2))
    element = byte.to(uint8).bits(DTYPES[dtype.element]).to(float32)
    return element * scale_value(scale, dtype)


def exponent(value: Term) -> Term:
    return value.bits(int32) >> 23 & 255


def scale_of(greatest: Term, dtype: Format) -> Term:
    """A group's scale, from the greatest `exponent` in it."""
    if dtype.element is None:
        return greatest
    return where(greatest.equals(255), 255, call("max", greatest - dtype.headroom, 0))


def code_of(value: Term, scale: Term | None, dtype: Format) -> Term:
    if dtype.is_integer:
        return value.to(int32) & 15
    if scale is None:
        return _e2m1_code(where(value.differs(value), 0.0, value))
    if dtype.element is None:
        return _mantissa_code(value, scale, dtype.bits)
    element = where(scale.equals(255), 0.0, value * (254 - scale << 23).bits(float32))
    if dtype.bits == 4:
        return _e2m1_code(element)
    within = call("fmin", call("fmax", element, -dtype.largest), dtype.largest)
    return within.to(DTYPES[dtype.element]).bits(uint8).to(int32)


def _e2m1_code(value: Term) -> Term:
    size = call("fmin", abs(value), 6.0)
    # Adding 2^22 rounds to a multiple of 0.5, which the last bits then count. Likewise for steps of 1 and of 2.
    halves, ones, twos = ((size + 2.0**power).bits(int32) for power in (22, 23, 24))
    return where(size < 2.0, halves, where(size < 4.0, ones + 2, twos + 4)) & 7 | value.bits(int32) >> 28 & 8


def _mantissa_code(value: Term, scale: Term, bits: int) -> Term:
    """Align the significand, dropping bits; round to nearest even; saturate. Zero has no sign."""
    raw, own, dropped = value.bits(int32), exponent(value), 25 - bits
    aligned = where(own > 0, raw & 2**23 - 1 | 2**23, 0) >> call("min", scale - own, 31)
    rounded = aligned + (2 ** (dropped - 1) - 1) + (aligned >> dropped & 1) >> dropped
    size = call("min", rounded, 2 ** (bits - 1) - 1)
    return where(size > 0, size | raw >> 31 & 2 ** (bits - 1), 0)
