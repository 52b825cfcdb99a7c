"""The five ways to place a tensor on a grid of cores with private memories."""

from __future__ import annotations

from numbers import Integral

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir import Placement

__all__ = ["col_shard", "full_shard", "mesh_as_line", "replicated", "row_shard"]


def _axis(dim: object) -> int:
    if isinstance(dim, bool) or not isinstance(dim, Integral) or int(dim) < 0:
        raise ArgumentError(f"a placement names an axis by its number, from 0, not by {dim!r}", caller_span())
    return int(dim)


def full_shard(row_dim: int, col_dim: int) -> Placement:
    """One axis over the grid's rows and one over its columns. If they are the same, rows split it first."""
    return Placement(_axis(row_dim), _axis(col_dim))


def row_shard(dim: int) -> Placement:
    """An axis over the grid's rows. The cores of a row hold the same elements."""
    return Placement(rows=_axis(dim))


def col_shard(dim: int) -> Placement:
    """An axis over the grid's columns. The cores of a column hold the same elements."""
    return Placement(columns=_axis(dim))


def replicated() -> Placement:
    return Placement()


def mesh_as_line(dim: int) -> Placement:
    """An axis over all the cores, row by row."""
    return Placement(_axis(dim), _axis(dim), line=True)
