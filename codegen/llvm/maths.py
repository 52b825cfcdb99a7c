"""Maths functions as branch-free arithmetic, which vectorises and needs no library.

The polynomials are fitted when first needed. float32 results are within a few units in the last place, and float64
results within about 1e-14, except that `pow` loses more as its result's logarithm grows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, float32, float64, integer
from corelane.dataflow.ir.formulas import Term, call, helper, polynomial, where

INF, NAN, LN2 = math.inf, math.nan, math.log(2)
_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = -2.1219444005469058e-4


def _mantissa(x: Term) -> int:
    return 23 if x.dtype is float32 else 52


def _bias(x: Term) -> int:
    return 127 if x.dtype is float32 else 1023


def _fitted(function: Callable[[float], float], z: Term, low: float, high: float, slack: float = 1) -> Term:
    """The shortest Chebyshev polynomial that matches `function` on [low, high] to `slack` rounding errors."""
    import numpy as np
    from numpy.polynomial import Chebyshev, Polynomial

    series = Chebyshev.interpolate(np.vectorize(function), 48, domain=[low, high])
    tolerance = slack * (2.0**-25 if z.dtype is float32 else 2.0**-49)
    length = next(n for n in range(2, 48) if np.abs(series.coef[n : n + 2]).max() < tolerance)
    series = series.truncate(length)
    if length > 14:  # powers of z itself would cancel each other
        z, series = (z - (low + high) / 2) * (2 / (high - low)), Chebyshev(series.coef)
    return polynomial(z, list(map(float, series.convert(kind=Polynomial).coef)))


def _series(term: Callable[[int], float], z: Term, low: float, high: float, slack: float = 1) -> Term:
    return _fitted(lambda at: sum(term(k) * at**k for k in reversed(range(30))), z, low, high, slack)


def _ldexp(x: Term, n: Term) -> Term:
    """`x * 2**n` for a whole n, in two steps so that subnormal results round once."""
    whole = integer(x.dtype.bits)
    magic = 1.5 * 2.0 ** _mantissa(x)  # adding it leaves the integer in the low bits
    count = (n + magic).bits(whole) << 14 >> 14
    half = count >> 1
    first, second = (((part + _bias(x)) << _mantissa(x)).bits(x.dtype) for part in (half, count - half))
    return x * first * second


def _exponential(x: Term, base_two: bool) -> Term:
    unit = 1 if base_two else LN2
    vanishes = x < -(_bias(x) + _mantissa(x)) * unit  # an underflow is slow, so these lanes compute exp(0)
    largest = (_bias(x) + 2) * unit
    y = where(vanishes, 0, where(x > largest, largest, x))
    n = call("round", y if base_two else y * (1 / LN2))
    r = (y - n) * LN2 if base_two else y - n * _LN2_HIGH - n * _LN2_LOW
    tail = _series(lambda k: 1 / math.factorial(k + 1), r, -0.35, 0.35, 2)
    return where(vanishes, 0, helper("ldexp", tail * r + 1, n))


def _expm1(x: Term) -> Term:
    return where(abs(x) < 0.7, x * _series(lambda k: 1 / math.factorial(k + 1), x, -0.7, 0.7), call("exp", x) - 1)


def _logarithm(x: Term, base_two: bool) -> Term:
    whole, digits = integer(x.dtype.bits), _mantissa(x)
    subnormal = x < 2.0 ** (1 - _bias(x))
    bits = where(subnormal, x * 2.0**digits, x).bits(whole)
    root_half = ((_bias(x) - 1) << digits) + int((math.sqrt(2) - 1) * 2**digits)
    exponent = (bits - root_half) >> digits
    m = (bits - (exponent << digits)).bits(x.dtype)  # from sqrt(1/2) to sqrt(2)
    e = exponent.to(integer(32)).to(x.dtype)
    e = where(subnormal, e - digits, e)
    s = (m - 1) / (m + 1)
    part = s * _series(lambda k: 2 / (2 * k + 1), s * s, 0, 0.03)
    result = e + part * (1 / LN2) if base_two else e * _LN2_HIGH + (part + e * _LN2_LOW)
    return where(x > 0, where(x < INF, result, x), where(x.equals(0), -INF, x * 0 + NAN))


def _log1p(x: Term) -> Term:
    u = x + 1
    return where(u.equals(1) | u.equals(INF), x, call("log", u) * (x / (u - 1)))  # the ratio undoes u's rounding


@cache
def _inverse_two_pi(precision: int) -> int:
    """`2**precision / 2pi`, from Machin's formula."""
    guarded = precision + 64

    def arccot(n: int) -> int:
        return sum((-1) ** k * ((1 << guarded) // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(guarded // 4))

    return (1 << precision + guarded) // (8 * (4 * arccot(5) - arccot(239)))


def nearest(x: Term, unit: float = 1) -> Term:
    """The nearest multiple of a power of two, in two additions. In float32, x is at most 2**22 units."""
    magic = 1.5 * 2.0 ** _mantissa(x) * unit
    return x + magic - magic


def _window(x: Term) -> list[Term]:
    """Three words of the fraction of `ulp(x) / 2pi`, for |x| of 1 or more, chosen by a barrel shifter."""
    word, width = integer(x.dtype.bits, signed=False), x.dtype.bits
    count = (_bias(x) + 1) // width + 3
    table = _inverse_two_pi(count * width - _mantissa(x))
    words = [Term(ex.const(table >> width * n, word)) for n in reversed(range(count))]
    exponent = (x.bits(word) >> _mantissa(x)) - _bias(x)
    while skip := (len(words) - 3) // 2:
        far = (exponent << width - (skip * width).bit_length()).bits(integer(width)) < 0
        words = [where(far, later, first) for first, later in zip(words, words[skip:], strict=False)]
    # Each stage ends before the next begins, which frees its registers.
    shift = helper("after", *words, exponent & width - 1)
    first, *others = (helper("funnel", high, low, shift) for high, low in pairwise(words))
    return [helper("after", *others, first), *others]


def _turns(x: Term) -> list[Term]:
    """Payne and Hanek's reduction: exact products, the largest first, whose sum is `|x| / 2pi` less a whole number."""
    words, digits, width = _window(x), _mantissa(x), x.dtype.bits
    size = (digits + 1) // 2  # of a piece, in bits

    def piece(end: int) -> Term:
        n, spare = (end - 1) // width, -end % width
        field = words[n] >> spare if spare + size <= width else words[n] >> spare | words[n - 1] << width - spare
        return (field & (1 << size) - 1 | _bias(x) + digits - end << digits).bits(x.dtype) - 2.0 ** (digits - end)

    mantissa = (x.bits(words[0].dtype) & (1 << digits) - 1 | _bias(x) + digits << digits).bits(x.dtype)
    high = nearest(mantissa, 2.0**size)
    pieces = pairwise(map(piece, range(size, 8 * size, size)))
    return [term for first, second in pieces for term in (high * second, (mantissa - high) * first)]


def _quadrant(x: Term) -> tuple[Term, Term]:
    """|x| as a whole number of quarter turns and an angle. The sum is exact as long as its terms can cancel."""
    terms, small = _turns(x), abs(x) < 1
    whole = nearest(terms[0] + terms[1] + (terms[2] + terms[3]), 0.25)
    angle = sum(terms, -whole) * math.tau
    quarters = (whole + 1.5 * 2.0 ** (_mantissa(x) - 2)).bits(integer(x.dtype.bits))  # in its low bits
    return where(small, 0, quarters), where(small, abs(x), where(abs(x) < INF, angle, NAN))


def _sine(x: Term, cosine: bool) -> Term:
    quarters, angle = _quadrant(x)
    quarters, whole, top = quarters + int(cosine), quarters.dtype, x.dtype.bits - 1
    odd = quarters << top
    r = where(odd < 0, math.pi / 2 + (angle.bits(whole) | odd).bits(x.dtype), angle)  # the complement of |angle|
    y = r * _series(lambda k: (-1) ** k / math.factorial(2 * k + 1), r * r, 0, 2.47)
    sign = quarters << top - 1 if cosine else call("xor", quarters << top - 1, x.bits(whole))
    return call("xor", where(y > 1, 1, y).bits(whole), sign & -(1 << top)).bits(x.dtype)


def _atan2(y: Term, x: Term) -> Term:
    small, large = call("min", abs(x), abs(y)), call("max", abs(x), abs(y))
    t = where(large.equals(0), 0, where(small.equals(large), 1, small / large))
    angle = t * _fitted(lambda z: math.atan(math.sqrt(z)) / math.sqrt(z), t * t, 0, 1)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return call("copysign", where(call("copysign", 1, x) < 0, math.pi - angle, angle), y)


def _cathetus(x: Term) -> Term:
    return call("sqrt", (1 - x) * (1 + x))


def _tanh(x: Term) -> Term:
    e = call("expm1", 2 * where(abs(x) > 20, 20, abs(x)))
    return call("copysign", e / (e + 2), x)


def _half_exp(a: Term) -> Term:
    root = call("exp", a * 0.5)  # exp(a) itself would overflow first
    return root * 0.5 * root


def _sinh(x: Term) -> Term:
    e = call("expm1", abs(x))
    return call("copysign", where(abs(x) > 20, _half_exp(abs(x)), (e + e / (e + 1)) * 0.5), x)


def _cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _asinh(x: Term) -> Term:
    a = abs(x)
    huge = a > 2.0**28
    result = call("log1p", where(huge, a - 1, a + a * a / (1 + call("sqrt", 1 + a * a))))
    return call("copysign", where(huge, result + LN2, result), x)


def _acosh(x: Term) -> Term:
    t, huge = x - 1, x > 2.0**28
    result = call("log1p", where(huge, t, t + call("sqrt", t * (t + 2))))
    return where(x < 1, NAN, where(huge, result + LN2, result))


def _erf(x: Term) -> Term:
    last = 4.0 if x.dtype is float32 else 6.0  # where it has rounded to 1
    a = where(abs(x) > last, last, abs(x))
    near = x * _series(lambda k: 2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1), x * x, 0, 1)
    rest = call("exp", _fitted(lambda at: math.log(math.erfc(at)) + at * at, a, 1, last, 8) - a * a)
    return where(a < 1, near, call("copysign", 1 - rest, x))


def _gelu(x: Term) -> Term:
    if x.dtype is float64:
        return 0.5 * x * (1 + call("erf", x * math.sqrt(0.5)))
    a = abs(x)
    tail = call("exp", _fitted(lambda at: math.log(math.erfc(at * math.sqrt(0.5)) / 2), a, 0, 6, 4))
    tail = where(a > 6, 0, tail)
    return x * where(x > 0, 1 - tail, tail)


def power(x: Term, y: Term, wide: DType = float64) -> Term:
    size = call("exp2", call("log2", abs(x).to(wide)) * y.to(wide)).to(x.dtype)
    whole = call("floor", y).equals(y)
    odd = whole & call("floor", y * 0.5).differs(y * 0.5)
    result = where((x < 0) & (x > -INF) & call("not", whole), NAN, where(odd, call("copysign", size, x), size))
    return where(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(INF)), 1, result)


def _mod(a: Term, b: Term) -> Term:
    rest = helper("fmod", a, b)
    return where(rest.equals(0), call("copysign", 0, b), where((rest < 0).differs(b < 0), rest + b, rest))


def _floordiv(a: Term, b: Term) -> Term:
    rest = helper("fmod", a, b)
    quotient = call("round", where(b.equals(0), a, a - rest) / b)
    quotient = where(rest.differs(0) & (rest < 0).differs(b < 0), quotient - 1, quotient)
    return call("copysign", quotient, a * call("copysign", 1, b))


FORMULAS: dict[str, Callable[..., Term]] = {
    "ldexp": _ldexp,
    "mod": _mod,
    "floordiv": _floordiv,
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "exp": lambda x: _exponential(x, False),
    "exp2": lambda x: _exponential(x, True),
    "expm1": _expm1,
    "log": lambda x: _logarithm(x, False),
    "log2": lambda x: _logarithm(x, True),
    "log1p": _log1p,
    "pow": power,
    "sin": lambda x: _sine(x, False),
    "cos": lambda x: _sine(x, True),
    "tan": lambda x: call("sin", x) / call("cos", x),
    "atan2": _atan2,
    "atan": lambda x: call("atan2", x, 1),
    "asin": lambda x: call("atan2", x, _cathetus(x)),
    "acos": lambda x: call("atan2", _cathetus(x), x),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: call("copysign", 0.5 * call("log1p", 2 * abs(x) / (1 - abs(x))), x),
    "erf": _erf,
    "gelu": _gelu,
    "sigmoid": lambda x: 1 / (1 + call("exp", -x)),
}


@cache
def formula(name: str, dtype: DType, arity: int) -> tuple[tuple[ir.Var, ...], ir.Expr]:
    """A float function's parameters and body. The body shares subtrees, and may use the other functions."""
    parameters = tuple(ir.Var(f".{n}", dtype) for n in range(arity))
    return parameters, FORMULAS[name](*map(Term, parameters)).expr
