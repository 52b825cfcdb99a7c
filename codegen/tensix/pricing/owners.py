"""Provenance through the passes. They all keep spans, so each statement is given a span that is its own."""

from __future__ import annotations

from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Dependence
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import walk

_FILE = "<statement>"
_WORKING = (
    *(ir.Map, ir.Matmul, ir.Reduce, ir.Scan, ir.Store, ir.Atomic, ir.Print),
    *(ir.Copy, ir.Send, ir.Receive, ir.SharedLoad, ir.Signal),
)


class Owners:
    """A statement that is stepped as one event owns all that is inside it, and all that the passes make of that."""

    def __init__(self, kernel: ir.Kernel, with_data: bool) -> None:
        self._statements: list[ir.Stmt] = []
        self.timed: set[ir.Stmt] = set()  # those whose events take time
        self._with_data = with_data
        self.kernel = walk.with_programs(kernel, lambda _, p: self._tagged(p.body, Dependence(p.body)))

    def __getitem__(self, s: ir.Stmt) -> ir.Stmt | None:
        """Of a statement of `kernel`, or of what has been made of that."""
        return self._statements[s.span.line - 1] if s.span.file == _FILE else None

    def _tagged(self, body: ir.Body, data: Dependence) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in body:
            self._statements.append(s)
            span = Span(_FILE, len(self._statements))
            is_opaque = not self._with_data and data.is_opaque(s) and bool(walk.find(s, (ir.Load, *_WORKING)))
            if is_opaque or isinstance(s, _WORKING) or (isinstance(s, ir.Assign) and walk.find(s, ir.Load)):
                self.timed.add(s)
            if s in self.timed or not walk.find(s, (ir.Load, ir.Ring, ir.Slot, ir.Semaphore, *_WORKING)):
                result += _all_at((s,), span)
            else:
                result.append(replace(walk.with_bodies(s, lambda inner: self._tagged(inner, data)), span=span))
        return tuple(result)


def _all_at(body: ir.Body, span: Span) -> ir.Body:
    return tuple(replace(walk.with_bodies(s, lambda inner: _all_at(inner, span)), span=span) for s in body)
