"""Bitcasts of narrow floats as arithmetic. The chip holds such a float in a wider one, so its own bits are not there.

y[i] = float32(bitcast(code[i], float8_e5m2))   ->   y[i] = bitcast(sign | (size << 21) + bias, float32)
                                                     with other formulas for subnormal numbers, infinities and NaN
"""

from __future__ import annotations

import math

from corelane.codegen.tensix.numerics import EXPONENT, SIGN, STORED_DIGITS, least_exponent
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, bfloat16, float32, int32, uint32
from corelane.dataflow.ir.formulas import Term, where
from corelane.dataflow.passes.manager import PassContext


def expand_bitcasts(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """After this, only integers and 32-bit floats are reinterpreted."""
    exact: dict[int, ir.Cast] = {}  # the narrowing casts made here, which lose nothing

    def expanded(node: object) -> ir.Expr | None:
        if not isinstance(node, ir.Cast):
            return None
        source, target = node.value.dtype, node.dtype
        if not node.bitwise:
            return ex.cast(exact[id(node.value)].value, target) if id(node.value) in exact else None
        if not (source.is_narrow or target.is_narrow):
            return None
        code = _encoded(Term(node.value).to(float32), source) if source.is_narrow else Term(node.value).to(int32)
        if not target.is_narrow:
            return code.to(target).expr
        result = ir.Cast(_decoded(code, target).expr, target)
        exact[id(result)] = result
        return result

    return walk.with_programs(kernel, lambda _, program: walk.rewrite(program.body, expanded))


def _decoded(code: Term, dtype: DType) -> Term:
    """The float32 that the low bits of an int32 stand for."""
    if dtype is bfloat16:
        return (code << 16).bits(float32)
    digits, least, ones = STORED_DIGITS[dtype], least_exponent(dtype), (1 << dtype.bits - 1) - 1
    size = code & ones
    moved = size << 23 - digits
    normal = moved + (least + 126 << 23)
    subnormal = ((moved + (least + 127 << 23)).bits(float32) - 2.0**least).bits(int32)
    if math.isinf(dtype.ceiling):
        normal = where(size - (ones >> digits << digits) < 0, normal, moved | EXPONENT)
    else:
        normal = where(size - ones < 0, normal, EXPONENT | 1 << 22)
    return (where(size - (1 << digits) < 0, subnormal, normal) | code << 32 - dtype.bits & SIGN).bits(float32)


def _encoded(x: Term, dtype: DType) -> Term:
    """The bits, in an int32, of a float32 that the type holds exactly. Every NaN becomes the quiet one."""
    if dtype is bfloat16:
        return (x.bits(uint32) >> 16).bits(int32)
    digits, least, ones = STORED_DIGITS[dtype], least_exponent(dtype), (1 << dtype.bits - 1) - 1
    size, infinity = x.bits(int32) & ~SIGN, ones >> digits << digits
    normal = (size - (least + 126 << 23)).bits(uint32) >> 23 - digits
    subnormal = (size.bits(float32) + 2.0 ** (least + 23 - digits)).bits(int32) & ones
    finite = where(size - (least + 127 << 23) < 0, subnormal, normal.bits(int32))
    if math.isinf(dtype.ceiling):
        finite = where(size - EXPONENT < 0, finite, infinity)
        code = where(size - (EXPONENT + 1) < 0, finite, infinity | 1 << digits - 1)
    else:
        code = where(size - EXPONENT < 0, finite, ones)
    return code | ((x.bits(uint32) & SIGN) >> 32 - dtype.bits).bits(int32)
