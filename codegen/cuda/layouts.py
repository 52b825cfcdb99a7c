"""Register layouts: how a block's elements are distributed over threads.

A thread's number is a row of digits: five binary ones for its lane, then those of its warp. Along each axis an
element's index is a sum of digits times strides, plus an offset that tells the thread's elements apart. Threads that
differ only in digits which no axis uses hold copies of the same elements. Dropping an axis therefore gives the layout
of a reduction's result, and of anything that is broadcast along that axis.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeAlias

LANE_DIGITS = 5


@cache
def radices(threads: int) -> tuple[int, ...]:
    """The base of each digit of a thread's number, lowest first."""
    factor = next((n for n in range(2, threads + 1) if threads % n == 0), None)
    return () if factor is None else (factor, *radices(threads // factor))


@dataclass(frozen=True)
class LayoutAxis:
    size: int
    strides: tuple[int, ...]  # of each digit; 0 if this axis does not use it
    run: int = 1  # a thread holds this many neighbours together
    period: int = 1  # the distance between its runs
    repeats: int = 1

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return tuple(n * self.period + e for n in range(self.repeats) for e in range(self.run))


RegisterLayout: TypeAlias = tuple[LayoutAxis, ...]


def trivial(threads: int) -> LayoutAxis:
    return LayoutAxis(1, (0,) * len(radices(threads)))


def cells(layout: RegisterLayout) -> list[tuple[int, ...]]:
    """The offsets of one thread's elements."""
    return list(itertools.product(*(axis.offsets for axis in layout)))


def count(layout: RegisterLayout) -> int:
    return math.prod(axis.run * axis.repeats for axis in layout)


def used_digits(axes: Sequence[LayoutAxis | None]) -> list[int]:
    return [digit for axis in axes if axis for digit, stride in enumerate(axis.strides) if stride]


def spare_digits(layout: RegisterLayout, threads: int) -> list[int]:
    """The digits in which threads that hold the same elements differ."""
    return sorted(set(range(len(radices(threads)))) - set(used_digits(layout)))


def blocked(
    shape: Sequence[int],
    threads: int,
    run: int,
    given: Sequence[LayoutAxis | None] = (),
    square: bool = False,
    spans: Sequence[int] = (),
) -> RegisterLayout:
    """A layout for coalesced access, around the axes that are `given`.

    Lanes go along the last axis and warps along the first, which keeps a row's reduction inside one warp. With
    `square`, each thread's share is as square as can be instead, as a matrix product wants. Threads differ only
    within the first `spans` elements of each axis.
    """
    given = given or [None] * len(shape)
    free = [d for d, size in enumerate(shape) if given[d] is None and size > 1]
    last = max((d for d, size in enumerate(shape) if size > 1), default=None)
    runs = {d: math.gcd(run, shape[d]) if d == last else 1 for d in free}
    covered, bases = dict(runs), radices(threads)
    strides = {d: [0] * len(bases) for d in free}
    for digit in sorted(set(range(len(bases))) - set(used_digits(given))):
        wanting = [d for d in free if covered[d] < (spans or shape)[d]]
        if not wanting:
            break
        if square and (digit >= 3 or last not in wanting):
            d = max(wanting, key=lambda d: shape[d] / covered[d] * runs[d])
        elif digit < LANE_DIGITS:
            d = wanting[-1]
        else:
            d = next((d for d in wanting if shape[d] % (covered[d] * bases[digit]) == 0), wanting[-1])
        strides[d][digit] = covered[d]
        covered[d] *= bases[digit]
    made = {d: LayoutAxis(shape[d], tuple(strides[d]), runs[d], covered[d], -(-shape[d] // covered[d])) for d in free}
    return tuple(given[d] or made.get(d) or trivial(threads) for d in range(len(shape)))


def accumulator(rows: int, columns: int, threads: int, unit: int, by_rows: bool) -> RegisterLayout:
    """The layout that tensor cores leave their result in. A warp's columns are a multiple of `unit`.

    With `by_rows`, warps share out the rows for as long as there are any, so that each holds whole rows.
    """
    down, across = [0, 0, 1, 2, 4], [2, 4, 0, 0, 0]
    period, width = 16, columns
    for base in radices(threads)[LANE_DIGITS:]:
        has_rows, has_columns = rows % (period * base) == 0, width % (unit * base) == 0
        if has_rows and (by_rows or not has_columns or rows * 16 // period >= width):
            down, across, period = [*down, period], [*across, 0], period * base
        elif has_columns:
            width //= base
            down, across = [*down, 0], [*across, width]
        else:
            down, across = [*down, 0], [*across, 0]
    return RowPairs(rows, tuple(down), 2, period, rows // period), LayoutAxis(columns, tuple(across), 2, 8, width // 8)


@dataclass(frozen=True)
class RowPairs(LayoutAxis):
    """The rows of a tensor core's fragment: a thread's two are eight apart."""

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return tuple(n * self.period + e for n in range(self.repeats) for e in (0, 8))


def left_operand(rows: LayoutAxis, depth: int, bits: int) -> RegisterLayout:
    """The layout in which tensor cores take a left operand from registers: a word for each of four lanes in turn."""
    run, spare = 32 // bits, (0,) * (len(rows.strides) - 2)
    return rows, LayoutAxis(depth, (run, 2 * run, *spare), run, 4 * run, depth // (4 * run))


def is_fragment(layout: RegisterLayout) -> bool:
    """Whether it is a matrix as tensor cores hold one. Every lane then has elements, and all of those exist."""
    if len(layout) != 2 or not isinstance(layout[0], RowPairs):
        return False
    columns = layout[1]
    return (columns.strides[:2], columns.run, columns.period) == ((2, 4), 2, 8) and columns.size % 8 == 0


def neighbours(axis: LayoutAxis) -> int:
    """How many of a thread's elements in a row are next to each other."""
    return 1 if isinstance(axis, RowPairs) else axis.run
