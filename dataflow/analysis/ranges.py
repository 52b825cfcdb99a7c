"""Interval and congruence analysis of single operations: what a result can be, given what its operands can be."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from corelane.dataflow.ir.dtypes import DType

Interval: TypeAlias = tuple[int, int]  # both ends included
ANY_POWER = 1 << 20  # stands for the alignment of zero


def alignment(number: int) -> int:
    """The largest power of two that divides a number."""
    return math.gcd(number, ANY_POWER)


class Values(NamedTuple):
    """The multiples of `multiple` from `low` to `high`. The only multiple of zero is zero."""

    low: int
    high: int
    multiple: int = 1

    def union(self, other: Values) -> Values:
        return Values(min(self.low, other.low), max(self.high, other.high), math.gcd(self.multiple, other.multiple))

    def wrapped(self, dtype: DType) -> Values:
        """As an integer type holds them. Overflow loses the bounds, and every divisor but the powers of two."""
        low, high = dtype.limits
        if low <= self.low and self.high <= high:
            return self
        return Values(low, high, math.gcd(self.multiple, 1 << dtype.bits))


def exactly(value: int) -> Values:
    return Values(value, value, abs(value))


def _corners(numbers: list[int], multiple: int) -> Values:
    return Values(min(numbers), max(numbers), multiple)


def apply(name: str, x: Values, y: Values) -> Values | None:
    """An integer operation's results before they wrap, or None if nothing is known. A unary one gets `x` twice."""
    (a, b, m), (c, d, n) = x, y
    match name:
        case "neg":
            return Values(-b, -a, m)
        case "abs":
            return Values(max(a, -b, 0), max(-a, b), m)
        case "add":
            return Values(a + c, b + d, math.gcd(m, n))
        case "sub":
            return Values(a - d, b - c, math.gcd(m, n))
        case "min":
            return Values(min(a, c), min(b, d), math.gcd(m, n))
        case "max":
            return Values(max(a, c), max(b, d), math.gcd(m, n))
        case "mul":
            return _corners([a * c, a * d, b * c, b * d], m * n)
        case "floordiv" if c > 0:
            return _corners([a // c, a // d, b // c, b // d], m // c if c == d and m % c == 0 else 1)
        case "floordiv" if c == 0:  # a divisor of zero gives zero
            return Values(min(a, 0), max(b, 0))
        case "mod" if c >= 0:
            return Values(0, max(d - 1, 0) if a < 0 else min(b, max(d - 1, 0)), math.gcd(m, n))
        case "mod":
            return Values(c + 1, max(d - 1, 0), math.gcd(m, n))
        case "shl" | "shr" if c >= 0 and d < 64:
            return apply("mul" if name == "shl" else "floordiv", x, Values(1 << c, 1 << d, 1 << c))
        case "and" if a >= 0 or c >= 0:
            return Values(0, min(high for low, high, _ in (x, y) if low >= 0), max(m & -m, n & -n))
        case "or" | "xor" if a >= 0 and c >= 0:
            return Values(0, (1 << max(b, d).bit_length()) - 1, (m | n) & -(m | n))
    return None
