"""Conversions between float32 and the narrow floats, as integer arithmetic on their bits."""

from __future__ import annotations

import math
from functools import cache

from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import DType, bfloat16, float8_e4m3fn, float32, int32, integer
from corelane.dataflow.ir.formulas import Term, where

_MANTISSA = {"float16": 10, "bfloat16": 7, "float8_e4m3fn": 3, "float8_e5m2": 2}


def _shape(dtype: DType) -> tuple[int, int, int, int]:
    """A format's mantissa bits, its bias, its first code that is not finite, and its code for NaN."""
    digits, nan = _MANTISSA[dtype.name], (1 << dtype.bits - 1) - 1
    bias = (1 << dtype.bits - digits - 2) - 1
    return digits, bias, nan if dtype is float8_e4m3fn else nan >> digits << digits, nan


@cache
def widening(dtype: DType) -> tuple[tuple[ir.Var], ir.Expr]:
    source = ir.Var(".0", dtype)
    code = Term(source).bits(integer(dtype.bits, signed=False)).to(int32)
    if dtype is bfloat16:
        return (source,), (code << 16).bits(float32).expr
    digits, bias, special, nan = _shape(dtype)
    size = code & nan
    normal = ((size << 23 - digits) + (127 - bias << 23)).bits(float32)
    value = where(size < 1 << digits, size.to(float32) * 2.0 ** (1 - bias - digits), normal)
    value = where(size >= special, math.nan, value)
    if special != nan:
        value = where(size.equals(special), math.inf, value)
    return (source,), (value.bits(int32) | code >> dtype.bits - 1 << 31).bits(float32).expr


@cache
def narrowing(dtype: DType) -> tuple[tuple[ir.Var], ir.Expr]:
    """Round to nearest even. What is too large becomes infinity, or saturates in a format without one."""
    source = ir.Var(".0", float32)
    x = Term(source)
    bits = x.bits(int32)
    digits, bias, special, nan = _shape(dtype)
    dropped = 23 - digits

    def rounded(value: Term) -> Term:
        return (value + ((1 << dropped - 1) - 1) + (value >> dropped & 1)) >> dropped

    if dtype is bfloat16:
        code = rounded(bits)
    else:
        magic = 2.0 ** (dropped + 1 - bias)  # adding it rounds a subnormal into the low bits
        subnormal = (abs(x) + magic).bits(int32) - (127 + dropped + 1 - bias << 23)
        size = where(abs(x) < 2.0 ** (1 - bias), subnormal, rounded(abs(x).bits(int32) - (127 - bias << 23)))
        most = special - (special == nan)
        code = where(size > most, most, size) | bits >> 31 << dtype.bits - 1
    return (source,), where(x.differs(x), nan, code).to(integer(dtype.bits)).bits(dtype).expr
