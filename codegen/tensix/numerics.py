"""Float32 functions from what the chip has: addition, multiplication, comparison, and operations on bits.

Subnormal numbers count as zero. What is not here comes from the formulas that every target shares.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

from corelane.codegen.llvm import maths
from corelane.codegen.llvm.formulas import Term, call, polynomial, where
from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import DType, float32, uint32

SIGN, EXPONENT, MANTISSA = 0x80000000, 0x7F800000, 0x007FFFFF
Formula = tuple[tuple[ir.Var, ...], ir.Expr]


def _divide(a: Term, b: Term) -> Term:
    # b is m / scale, with m from 2 to 4. The scale is infinite for a zero, and zero for an infinity.
    bits = b.bits(uint32)
    m = (bits & MANTISSA | 0x40000000).bits(float32)
    scaled = a * (EXPONENT - (bits & EXPONENT) | bits & SIGN).bits(float32)
    y = m * (-2 / 17) + 12 / 17
    for _ in range(3):
        y = y * (1 - m * y) + y
    rough = scaled * y
    refined = (scaled - rough * m) * y + rough
    return where(b.differs(b), b, where(refined.differs(refined), rough, refined))


def _inverse_root(x: Term, iterations: int) -> Term:
    y = (0x5F375A86 - (x.bits(uint32) >> 1)).bits(float32)
    for _ in range(iterations):
        y = (y * 0.5) * (1 - (x * y) * y) + y
    return y


def _rsqrt(x: Term) -> Term:
    y = where(x.equals(math.inf), 0, _inverse_root(x, 3))
    return where(x < 0, math.nan, where(x.equals(0), math.inf, y))


def _sqrt(x: Term) -> Term:
    y = _inverse_root(x, 2)
    rough = x * y
    return where(x < 0, math.nan, where(x.equals(0) | x.equals(math.inf), x, (x - rough * rough) * (y * 0.5) + rough))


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
    return where(abs(x) < 2.0**23, call("copysign", abs(x) + 2.0**23 - 2.0**23, x), x)


def _floor(x: Term) -> Term:
    nearest = call("round", x)
    return where(nearest > x, nearest - 1, nearest)


def _sine(x: Term, cosine: bool) -> Term:
    halves = call("round", x * (1 / math.pi) + (0.5 if cosine else 0))
    n, r = halves - 0.5 if cosine else halves, x
    pieces = (3.140625, 0.0009675025939941406)  # so short that their products with n are exact
    for piece in (*pieces, math.pi - sum(pieces)):
        r = r - n * piece
    result = r * polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return where(call("floor", halves * 0.5).differs(halves * 0.5), -result, result)


def _power(x: Term, y: Term) -> Term:
    size = call("exp2", call("log2", abs(x)) * y)
    signed = where(call("floor", y * 0.5).equals(y * 0.5), size, call("copysign", size, x))
    result = where(call("floor", y).equals(y), signed, where((x < 0) & (x > -math.inf), math.nan, size))
    return where(y.equals(0) | x.equals(1), 1, result)


def _rounded_bits(x: Term, dropped: int) -> Term:
    bits = x.bits(uint32)
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) & -(1 << dropped)).bits(float32)


def _to_float16(x: Term) -> Term:
    size = where(abs(x) < 2.0**-14, abs(x) + 0.5 - 0.5, _rounded_bits(abs(x), 13))
    return where(x.differs(x), x, call("copysign", where(size > 65504, math.inf, size), x))


_FORMULAS: dict[str, Callable[..., Term]] = {
    "abs": lambda x: (x.bits(uint32) & ~SIGN).bits(float32),
    "copysign": lambda x, y: (x.bits(uint32) & ~SIGN | y.bits(uint32) & SIGN).bits(float32),
    "fmin": lambda a, b: where((a < b) | b.differs(b), a, b),
    "fmax": lambda a, b: where((a > b) | b.differs(b), a, b),
    "div": _divide,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "exp": partial(_exponential, base_two=False),
    "exp2": partial(_exponential, base_two=True),
    "round": _round,
    "floor": _floor,
    "ceil": lambda x: -call("floor", -x),
    "trunc": lambda x: call("copysign", call("floor", abs(x)), x),
    "fmod": lambda a, b: where(abs(a) < abs(b), a, a - call("trunc", a / b) * b),
    "sin": partial(_sine, cosine=False),
    "cos": partial(_sine, cosine=True),
    "pow": _power,
    # A narrow float is held as the float32 of the same value, so a cast to one only rounds.
    "bfloat16": lambda x: where(x.differs(x), math.nan, _rounded_bits(x, 16)),
    "float16": _to_float16,
}


def applied(function: Callable[..., Term], *dtypes: DType) -> Formula:
    parameters = tuple(ir.Var(f".{n}", dtype) for n, dtype in enumerate(dtypes))
    return parameters, function(*map(Term, parameters)).expr


@cache
def formula(name: str, arity: int) -> Formula:
    """A float32 function's parameters and body."""
    return applied(_FORMULAS[name], *[float32] * arity) if name in _FORMULAS else maths.formula(name, float32, arity)
