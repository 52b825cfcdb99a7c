"""Symbolic values: an integer, or a sum of multiples of atoms. Equal values stand for equal numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Bounds: TypeAlias = tuple[Any, Any]  # both included; an integer or an infinity
UNBOUNDED: Bounds = -math.inf, math.inf


@dataclass(frozen=True, slots=True, eq=False)
class Atom:
    """A symbol, which has no `function`, or a function of values. There is one atom for each of the latter."""

    number: int
    function: Any
    args: tuple[Value, ...]
    bounds: Bounds
    symbols: frozenset[int]  # the numbers of those that it depends on
    height: int


Multiples: TypeAlias = tuple[tuple[Atom, int], ...]  # the newest atom first


class Sum(NamedTuple):
    multiples: Multiples
    offset: int


Value: TypeAlias = int | Sum
"""A truth is 0 or 1, and a float is some integer that identifies it."""


def parts(value: Value) -> tuple[Multiples, int]:
    return ((), value) if isinstance(value, int) else value


def summed(multiples: Multiples, offset: int = 0) -> Value:
    return Sum(multiples, offset) if multiples else offset


def add(a: Value, b: Value, factor: int = 1) -> Value:
    """`a + factor * b`, which never wraps."""
    if isinstance(b, int):
        return a + factor * b if isinstance(a, int) else Sum(a.multiples, a.offset + factor * b)
    multiples, offset = parts(a)
    factors = dict(multiples)
    for atom, n in b.multiples:
        factors[atom] = factors.get(atom, 0) + factor * n
    kept = sorted((item for item in factors.items() if item[1]), key=lambda item: -item[0].number)
    return summed(tuple(kept), offset + factor * b.offset)


def sub(a: Value, b: Value) -> Value:
    return add(a, b, -1)


def scaled(value: Value, factor: int) -> Value:
    return add(0, value, factor)


def divided(value: Value, divisor: int) -> tuple[Value, Value]:
    """A quotient and a rest. The rest has the multiples that the divisor does not go into."""
    multiples, offset = parts(value)
    quotient = tuple((atom, n // divisor) for atom, n in multiples if not n % divisor)
    rest = tuple((atom, n) for atom, n in multiples if n % divisor)
    return summed(quotient, offset // divisor), summed(rest, offset % divisor)


def stride(value: Value) -> int:
    """What any two of its values differ by a multiple of."""
    return math.gcd(*(n for _, n in parts(value)[0]))


def primitive(value: Sum) -> tuple[Multiples, int]:
    """Its multiples with no common factor and the first one positive, and the factor that this takes out."""
    factor = stride(value) * (1 if value.multiples[0][1] > 0 else -1)
    return value.multiples if factor == 1 else tuple((atom, n // factor) for atom, n in value.multiples), factor


def sole_atom(value: Value) -> Atom | None:
    return value.multiples[0][0] if isinstance(value, Sum) and len(value.multiples) == 1 else None


def symbols_of(value: Value) -> frozenset[int]:
    return frozenset().union(*(atom.symbols for atom, _ in parts(value)[0]))


def stretched(bounds: Bounds, factor: int, offset: int = 0) -> Bounds:
    """Those of `factor * x + offset`, for a factor that is not zero."""
    low, high = bounds if factor > 0 else bounds[::-1]
    return factor * low + offset, factor * high + offset


def shrunk(bounds: Bounds, factor: int, offset: int = 0) -> Bounds:
    """Those of the integer x, given those of `factor * x + offset`."""
    low, high = stretched((bounds[0] - offset, bounds[1] - offset), 1 if factor > 0 else -1)
    return low if low == -math.inf else -(-low // abs(factor)), high if high == math.inf else high // abs(factor)


def common(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


def clamped(bounds: Bounds, limits: Bounds) -> Bounds:
    return min(max(bounds[0], limits[0]), limits[1]), min(max(bounds[1], limits[0]), limits[1])


def hull(a: Bounds, b: Bounds) -> Bounds:
    return min(a[0], b[0]), max(a[1], b[1])


def within(inner: Bounds, outer: Bounds) -> bool:
    return bool(outer[0] <= inner[0] and inner[1] <= outer[1])
