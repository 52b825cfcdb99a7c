"""Shards for a target that keeps them in main memory: what a statement takes in place goes through a buffer.

                                            map (i, j): w_block[i, j] = w[core.row, core.column, i, j]
matmul acc = x @ w[core.row, core.column]   ->   matmul acc = x @ w_block
"""

from __future__ import annotations

from collections.abc import Callable

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex


def element_copy(src: ir.Region, dst: ir.Region, fresh: Callable[[str], ir.Var], span: Span) -> ir.Stmt:
    """A copy between regions of one shape, as the compute program makes it."""
    at = tuple(fresh("i") for _ in src.shape)
    store = ir.Store(dst.memory, ex.element(dst, at), ir.Load(src.memory, ex.element(src, at)), span=span)
    return ir.Map(at, src.shape, (store,), span=span) if at else store
