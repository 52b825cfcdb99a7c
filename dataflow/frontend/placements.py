"""The five ways to place a tensor on a grid of cores. With `local`, each shard lies in its core's local memory."""

from __future__ import annotations

from numbers import Integral

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir import Placement
from corelane.dataflow.ir.sharding import LocalPlacement

__all__ = ["col_shard", "full_shard", "mesh_as_line", "replicated", "row_shard"]


def _axis(dim: object) -> int:
    if isinstance(dim, bool) or not isinstance(dim, Integral) or int(dim) < 0:
        raise ArgumentError(f"a placement names an axis by its number, from 0, not by {dim!r}", caller_span())
    return int(dim)


def _kind(local: object) -> type[Placement]:
    if not isinstance(local, bool):
        raise ArgumentError(f"`local` is True or False, not {local!r}", caller_span())
    return LocalPlacement if local else Placement


def full_shard(row_dim: int, col_dim: int, *, local: bool = False) -> Placement:
    """One axis over the grid's rows and one over its columns. If they are the same, rows split it first."""
    return _kind(local)(_axis(row_dim), _axis(col_dim))


def row_shard(dim: int, *, local: bool = False) -> Placement:
    """An axis over the grid's rows. The cores of a row hold the same elements."""
    return _kind(local)(rows=_axis(dim))


def col_shard(dim: int, *, local: bool = False) -> Placement:
    """An axis over the grid's columns. The cores of a column hold the same elements."""
    return _kind(local)(columns=_axis(dim))


def replicated(*, local: bool = False) -> Placement:
    return _kind(local)()


def mesh_as_line(dim: int, *, local: bool = False) -> Placement:
    """An axis over all the cores, row by row."""
    return _kind(local)(_axis(dim), _axis(dim), line=True)
