"""Turning a table with an entry for each core into a short expression of the core's row and column."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import reduce

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex

Core = tuple[int, int]
ROW, COLUMN = ir.CoreIndex(0), ir.CoreIndex(1)


def membership(cores: Collection[Core], grid: Core) -> ir.Expr:
    """Whether this core is one of `cores`."""
    if not cores:
        return ex.FALSE
    (top, bottom), (left, right) = ((min(axis), max(axis)) for axis in zip(*cores, strict=True))
    if len(cores) < (bottom - top + 1) * (right - left + 1):
        table = {(row, column): int((row, column) in cores) for row in range(grid[0]) for column in range(grid[1])}
        return ex.eq(lookup(table, grid), 1)
    return ex.all_of(_between(ROW, top, bottom, grid[0]), _between(COLUMN, left, right, grid[1]))


def _between(index: ir.Expr, low: int, high: int, size: int) -> ir.Expr:
    if low == high and size > 1:
        return ex.eq(index, low)
    return ex.all_of(ex.le(low, index) if low else ex.TRUE, ex.le(index, high) if high < size - 1 else ex.TRUE)


def lookup(table: Mapping[Core, int], grid: Core) -> ir.Expr:
    """This core's entry. A core without one gets any value."""
    for modulus in (None, *grid):  # rings of cores wrap around
        if (formula := _affine(table, modulus)) is not None:
            return formula
    entries = sorted((row * grid[1] + column, value) for (row, column), value in table.items())
    runs = [entry for n, entry in enumerate(entries) if n == 0 or entry[1] != entries[n - 1][1]]
    return _search(ex.add(ex.mul(ROW, grid[1]), COLUMN), runs)


def _affine(table: Mapping[Core, int], modulus: int | None) -> ir.Expr | None:
    (row, column), value = min(table.items())
    down = next((table[r + 1, c] - v for (r, c), v in table.items() if (r + 1, c) in table), 0)
    across = next((table[r, c + 1] - v for (r, c), v in table.items() if (r, c + 1) in table), 0)
    start = value - down * row - across * column
    for (r, c), wanted in table.items():
        predicted = start + down * r + across * c
        if (predicted % modulus if modulus else predicted) != wanted:
            return None
    formula = reduce(ex.add, (ex.mul(ROW, down), ex.mul(COLUMN, across), ex.index(start)))
    return ex.mod(formula, modulus) if modulus else formula


def _search(number: ir.Expr, runs: Sequence[tuple[int, int]]) -> ir.Expr:
    if len(runs) == 1:
        return ex.index(runs[0][1])
    half = len(runs) // 2
    return ex.where(ex.lt(number, runs[half][0]), _search(number, runs[:half]), _search(number, runs[half:]))
