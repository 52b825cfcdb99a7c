"""Float32 functions from what the chip has: addition, multiplication, comparison, and operations on bits.

Subnormal numbers count as zero. What is not here comes from the formulas that every target shares.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

from corelane.codegen.llvm import maths
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    int32,
    integer,
    uint32,
)
from corelane.dataflow.ir.formulas import Term, call, polynomial, where

SIGN, EXPONENT, MANTISSA = 0x80000000, 0x7F800000, 0x007FFFFF
STORED_DIGITS = {bfloat16: 7, float16: 10, float8_e4m3fn: 3, float8_e5m2: 2}  # of a mantissa
_LARGEST = {float16: 65504, float8_e4m3fn: 448, float8_e5m2: 57344}
_ONE = 0x3F800000
Formula = tuple[tuple[ir.Var, ...], ir.Expr]


def _divide(a: Term, b: Term, small: bool = False) -> Term:
    # b is m / scale, with m from 2 to 4. The scale is infinite for a zero, and zero for an infinity.
    bits = b.bits(uint32)
    m = (bits & MANTISSA | 0x40000000).bits(float32)
    scale = (EXPONENT - (bits & EXPONENT) | bits & SIGN).bits(float32)
    scaled = a * scale
    y = m * (-2 / 17) + 12 / 17
    for _ in range(3):
        y = y * (1 - m * y) + y
    rough = scaled * y
    refined = (scaled - rough * m) * y + rough
    if not small:  # unless a is below 2, `scaled` may overflow where the quotient does not
        rough = where((bits << 1).bits(int32) < 0, rough, a * (y * scale))
    return where(b.differs(b), b, where(refined.differs(refined), rough, refined))


def _inverse_root(x: Term, iterations: int) -> Term:
    y = (0x5F375A86 - (x.bits(uint32) >> 1)).bits(float32)
    for _ in range(iterations):
        y = (y * 0.5) * (1 - (x * y) * y) + y
    return y


def _rsqrt(x: Term) -> Term:
    y = where(x.equals(math.inf), 0, _inverse_root(x, 3))
    return where(x < 0, math.nan, where(x.equals(0), (x.bits(uint32) & SIGN | EXPONENT).bits(float32), y))


def _sqrt(x: Term) -> Term:
    # x is m * scale**2, with m from 1/2 to 2, so that the last step's residual cannot underflow.
    m, scale = (
        (x.bits(uint32) & 0x00FFFFFF | 0x3F000000).bits(float32),
        ((x.bits(uint32) >> 24) + 64 << 23).bits(float32),
    )
    y = _inverse_root(m, 2)
    rough = m * y
    root = ((m - rough * rough) * (y * 0.5) + rough) * scale
    return where(x > 0, where(x < math.inf, root, x), where(x < 0, math.nan, x))


def _exponential(x: Term, base_two: bool) -> Term:
    unit = 1 if base_two else math.log(2)
    x = where(x < -126 * unit, -126 * unit, x)
    x = where(x > 129 * unit, 129 * unit, x)
    magic = 1.5 * 2**23 + 126  # the sum's low bits are the biased exponent of 2 ** (n - 1): 0 and 255 at the ends
    shifted = (x if base_two else x * (1 / unit)) + magic
    n = shifted - magic
    r = x - n if base_two else x - n * 0.693359375 - n * (unit - 0.693359375)
    twice = polynomial(r, [2 * (math.log(2) / unit) ** k / math.factorial(k) for k in range(7)])
    return twice * (shifted.bits(uint32) << 23).bits(float32)


def _round(x: Term) -> Term:
    whole = 2.0 ** (23 if x.dtype is float32 else 52)  # from here on, every number is
    return where(abs(x) < whole, call("copysign", abs(x) + whole - whole, x), x)


def _with_sign(x: Term, y: Term | None = None) -> Term:
    """The size of x, with the sign of y if there is one."""
    word, sign = integer(x.dtype.bits, signed=False), 1 << x.dtype.bits - 1
    size = x.bits(word) & ~sign
    return (size if y is None else size | y.bits(word) & sign).bits(x.dtype)


def _floor(x: Term) -> Term:
    nearest = call("round", x)
    return where(nearest > x, nearest - 1, nearest)


def _remainder(a: Term, b: Term) -> Term:
    """C's fmod by long division of the mantissas, twelve bits a step. Every step is exact."""
    # These share no step with what comes after the division, which would hold a register all through it.
    exponents = [x.bits(uint32) << 1 >> 24 for x in (a, b)]
    rest, divisor = (((x.bits(uint32) | _ONE) & 0x3FFFFFFF).bits(float32) for x in (a, b))
    high, inverse = (divisor.bits(uint32) & -(1 << 12)).bits(float32), 1 / divisor
    gap = (exponents[0] - exponents[1]).to(int32)
    steps = (gap.to(uint32) * 171 >> 11).to(int32)  # gap // 12
    scale = (gap - steps * 12 + 127 << 23).bits(float32)
    for step in range(22):
        rest = rest * scale
        quotient = maths.nearest(rest * inverse)
        rest = rest - quotient * high - quotient * (divisor - high)
        scale = where(call("sub", step, steps) < 0, Term(ex.const(4096, float32)), 1)
    size = where(rest < 0, rest + divisor, rest) * (b.bits(uint32) & EXPONENT).bits(float32)
    defined = (abs(a) < math.inf) & (abs(b) > 0)
    return where(defined, where(abs(a) < abs(b), a, call("copysign", size, a)), math.nan)


def _rounded_bits(x: Term, dropped: int) -> Term:
    bits = x.bits(uint32)
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) & -(1 << dropped)).bits(float32)


def least_exponent(dtype: DType) -> int:
    """Of a narrow float's normal numbers."""
    return 2 - (1 << dtype.bits - STORED_DIGITS[dtype] - 2)


def _narrowed(dtype: DType, x: Term) -> Term:
    least, dropped = least_exponent(dtype), 23 - STORED_DIGITS[dtype]
    magic = 2.0 ** (least + dropped)  # its last place is the gap between subnormal numbers
    size = where(abs(x) < 2.0**least, abs(x) + magic - magic, _rounded_bits(abs(x), dropped))
    return where(x.differs(x), x, call("copysign", where(size > _LARGEST[dtype], dtype.ceiling, size), x))


def _truncated(dtype: DType, x: Term) -> Term:
    bits, (low, high) = x.bits(uint32), dtype.limits
    size = (bits << 8 | SIGN) >> 158 - (bits >> 23 & 255)  # below one, every bit is shifted out
    whole = where(bits.bits(int32) < 0, -size, size)
    whole = where(x < float(high + 1), where(x > float(low), whole, low), high)
    return where(x.differs(x), 0, whole).bits(int32)


_FOR_ANY_WIDTH: dict[str, Callable[..., Term]] = {
    "abs": _with_sign,
    "copysign": _with_sign,
    "fmin": lambda a, b: where((a < b) | b.differs(b), a, b),
    "fmax": lambda a, b: where((a > b) | b.differs(b), a, b),
    "round": _round,
    "floor": _floor,
    "ceil": lambda x: -call("floor", -x),
    "trunc": lambda x: call("copysign", call("floor", abs(x)), x),
}
_FOR_FLOAT32: dict[str, Callable[..., Term]] = {
    "div": _divide,
    "div_small": partial(_divide, small=True),
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "exp": partial(_exponential, base_two=False),
    "exp2": partial(_exponential, base_two=True),
    "fmod": _remainder,
    "pow": partial(maths.power, wide=float32),
    # A narrow float is held as the float32 of the same value, so a cast to one only rounds.
    "bfloat16": lambda x: where(x.differs(x), math.nan, _rounded_bits(x, 16)),
    **{dtype.name: partial(_narrowed, dtype) for dtype in _LARGEST},
}


def applied(function: Callable[..., Term], *dtypes: DType) -> Formula:
    parameters = tuple(ir.Var(f".{n}", dtype) for n, dtype in enumerate(dtypes))
    return parameters, function(*map(Term, parameters)).expr


@cache
def formula(name: str, arity: int, dtype: DType = float32) -> Formula:
    """A function's parameters and body."""
    own = _FOR_ANY_WIDTH.get(name) or (_FOR_FLOAT32.get(name) if dtype is float32 else None)
    return applied(own, *[dtype] * arity) if own else maths.formula(name, dtype, arity)


@cache
def truncation(dtype: DType) -> Formula:
    """The cast from float32 to an integer of up to 32 bits, as the word that holds it."""
    return applied(partial(_truncated, dtype), float32)
