"""Predication for threads that leave a block early: what follows runs only in those that have not.

if t >= n: leave                left = False
y[t] = x[t]             ->      if t >= n: left = True
                                if not left: y[t] = x[t]
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.tile.phases import GridBarrier
from corelane.dataflow.ir import dtypes, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names


@dataclass(frozen=True, slots=True, eq=False)
class Leave(ir.Statement):
    """The thread does nothing more."""


def _leaves(s: ir.Stmt) -> bool:
    return any(isinstance(each, Leave) for each in walk.statements([s]))


def predicated(body: ir.Body, names: Names) -> ir.Body:
    first = next((s for s in walk.statements(body) if isinstance(s, Leave)), None)
    if first is None:
        return body
    if any(isinstance(s, GridBarrier) for s in body):
        raise CompileError("a thread cannot leave a kernel that has a barrier across the grid", first.span)
    left = ir.Var(names.fresh("left"), dtypes.bool_)

    def lowered(inner: ir.Body) -> ir.Body:
        at = next((n for n, s in enumerate(inner) if _leaves(s)), None)
        if at is None:
            return inner
        s, rest = inner[at], lowered(inner[at + 1 :])
        if isinstance(s, Leave):
            return (*inner[:at], ir.Assign(left, ex.TRUE, span=s.span))
        if isinstance(s, ir.Map):
            raise CompileError("a thread cannot leave from inside T.Parallel", s.span, "Put the work under an `if`.")
        s = walk.with_bodies(s, lowered)
        if isinstance(s, ir.For | ir.While):
            s = replace(s, body=(*s.body, ir.If(left, (ir.Break(span=s.span),), span=s.span)))
        return (*inner[:at], s, *([ir.If(ex.op("not", left), rest, span=s.span)] if rest else []))

    return (ir.Assign(left, ex.FALSE, span=first.span), *lowered(body))
