"""Rectangles of cores that communicate, as expressions of the core that asks."""

from __future__ import annotations

from collections.abc import Sequence

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.sharding import HERE

SPANS = {"all": (True, True), "row": (False, True), "column": (True, False)}
"""Whether a group stretches over all the grid's rows, and over all its columns."""


def group_of(core: Sequence[ir.Expr], spans: Sequence[bool], grid: tuple[int, int]) -> ir.Cores:
    corner = [ex.ZERO if whole else at for at, whole in zip(core, spans, strict=True)]
    return ir.Cores(*corner, *(ex.index(size if whole else 1) for size, whole in zip(grid, spans, strict=True)))


def default_sender(across: str, grid: tuple[int, int]) -> ir.Cores | None:
    """Who reads for a row or a column. Senders on a diagonal share no links; in one column they would share a few."""
    row, column = HERE
    if across == "row":
        return ir.Cores(row, ex.mod(row, grid[1]))
    return ir.Cores(ex.mod(column, grid[0]), column) if across == "column" else None


def size_of(group: ir.Cores) -> int:
    size = ex.constant(ex.mul(group.rows, group.columns))
    assert size is not None
    return size


def member(group: ir.Cores, rank: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The core that comes `rank`-th in a group, counting row by row."""
    if group.rows == ex.ONE:
        return group.row, ex.add(group.column, rank)
    return ex.add(group.row, ex.floordiv(rank, group.columns)), ex.add(group.column, ex.mod(rank, group.columns))


def is_here(core: Sequence[ir.Expr], here: Sequence[ir.Expr] = HERE) -> ir.Expr:
    return ex.all_of(*(ex.eq(own, at) for own, at in zip(here, core, strict=True) if own != at))


def around(cores: ir.Cores) -> tuple[ir.Cores, ...]:
    """A rectangle that covers this core, without it: the parts above, to the left, to the right and below."""
    row, column = HERE
    bottom, right = ex.add(cores.row, cores.rows), ex.add(cores.column, cores.columns)
    below, beyond = ex.add(row, 1), ex.add(column, 1)
    return (
        ir.Cores(cores.row, cores.column, ex.sub(row, cores.row), cores.columns),
        ir.Cores(row, cores.column, ex.ONE, ex.sub(column, cores.column)),
        ir.Cores(row, beyond, ex.ONE, ex.sub(right, beyond)),
        ir.Cores(below, cores.column, ex.sub(bottom, below), cores.columns),
    )
