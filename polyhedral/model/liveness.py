"""Liveness of buffers: whether statements may need a buffer's present values, or surely replace them all."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Literal, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

Use: TypeAlias = Literal["needs", "replaces"] | None


def filling_store(statement: ir.Stmt, buffer: ir.Buffer) -> ir.Store | None:
    """The one Store by which a Map gives every element of the buffer a value that it does not then read."""
    if not isinstance(statement, ir.Map) or walk.escapes(statement.body):
        return None
    writers = [s for s in walk.statements(statement.body) if buffer in walk.writes(s)]
    if len(writers) != 1 or not isinstance(store := writers[0], ir.Store) or store not in statement.body:
        return None
    if buffer in walk.find(statement.body[statement.body.index(store) + 1 :], ir.Buffer):
        return None
    sizes: dict[ir.Expr, int] = dict(zip(statement.indices, statement.shape, strict=True))
    for index, size in zip(store.indices, buffer.shape, strict=True):
        if not (index == ex.ZERO and size == 1) and sizes.pop(index, None) != size:
            return None
    return store if all(size == 1 for size in sizes.values()) else None


class Uses:
    def __init__(self) -> None:
        self.mentions = cache(lambda statement: set(walk.find(statement, ir.Buffer)))

    def use(self, s: ir.Stmt, buffer: ir.Buffer) -> Use:
        """Whether a statement may need the buffer's present values, or surely replaces them all."""
        if buffer not in self.mentions(s):
            return None
        if isinstance(s, ir.Map):
            reads = any(load.memory is buffer for load in walk.find(s, ir.Load))
            return "replaces" if filling_store(s, buffer) and not reads else "needs"
        if buffer in walk.reads(s):
            return "needs"
        if isinstance(s, ir.If | ir.For | ir.While):
            uses = {self.first_use(body, buffer) for body in walk.bodies(s)}
            return "needs" if "needs" in uses else "replaces" if isinstance(s, ir.If) and None not in uses else None
        whole = isinstance(s, ir.Copy | ir.Matmul | ir.Reduce | ir.Scan) and s.dst.is_whole
        return "replaces" if whole else "needs"

    def first_use(self, body: Sequence[ir.Stmt], buffer: ir.Buffer) -> Use:
        for n, s in enumerate(body):
            if use := self.use(s, buffer):
                return None if use == "replaces" and walk.escapes(body[:n]) else use
        return None
