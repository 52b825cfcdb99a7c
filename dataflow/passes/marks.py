"""Where a measured kernel takes time stamps, and what the time before each was spent on.

Stamps are no statements, so they cannot change a back end's decisions. Its emitter takes one after each statement
that has a mark. What it made of a statement is traced back through the span, as with DWARF's discriminators:

    shared load a -> p   (line 7)     ->     copy a -> p      (line 7, from the shared load)   stamp: work
                                             await            (line 7, from the shared load)   stamp: stall
"""

from __future__ import annotations

from dataclasses import astuple, replace
from typing import Literal, NamedTuple, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext

Phase: TypeAlias = Literal[
    "work",
    "stall",  # on what the statement itself waits for
    "queued",  # for a processor, which is busy with something else
]

STALLS = (ir.Reserve, ir.Wait, ir.Await, ir.SemaphoreWait)
TRANSFERS = (ir.Copy, ir.SharedLoad, ir.Send, ir.Receive)
_COUNTED = (*STALLS, *TRANSFERS, ir.Push, ir.Pop, ir.Signal, ir.Matmul)
_CONTROL = (ir.If, ir.For, ir.While)


class Origin(Span):
    """A statement's span, which remembers that statement. To all other code it is the span that it was."""

    statement: ir.Stmt

    def __init__(self, statement: ir.Stmt) -> None:
        super().__init__(*astuple(statement.span))
        object.__setattr__(self, "statement", statement)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Span) and astuple(self) == astuple(other)

    __hash__ = Span.__hash__


class Mark(NamedTuple):
    """What a program has been doing since its last stamp."""

    statement: ir.Stmt | None  # of the kernel that `note_origins` was given; None before the program's first
    phase: Phase
    ends: bool = False  # it is taken exactly once each time that the statement runs, and last
    text: str = ""  # completes "the program ...", if the statement alone would mislead


STARTED = Mark(None, "queued", text="has yet to start")


def note_origins(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """Give each statement outside the maps an `Origin`, which later passes hand on to what they make of it."""

    def noted(body: ir.Body) -> ir.Body:
        inner = (s if isinstance(s, ir.Map) else walk.with_bodies(s, noted) for s in body)
        return tuple(replace(new, span=Origin(s)) for s, new in zip(body, inner, strict=True))

    return walk.with_programs(kernel, lambda _, program: noted(program.body))


def origin(s: ir.Statement) -> ir.Stmt | None:
    return s.span.statement if isinstance(s.span, Origin) else None


def _takes_time(s: ir.Stmt) -> bool:
    if isinstance(s, (ir.Assign, ir.Check, ir.Rebind, ir.Break, ir.Continue, ir.If)):
        return any(isinstance(load.memory, ir.Tensor) for load in walk.find(s, ir.Load, nested=False))
    return True


def _is_one_step(s: ir.Stmt) -> bool:
    """Whether a statement is timed as a whole: a loop of scalars is, and so is one that a back end made of one step."""
    if not isinstance(s, _CONTROL):
        return _takes_time(s)
    inner = list(walk.statements([s]))
    if not isinstance(s, ir.If) and all(isinstance(each, ir.ScalarStmt) for each in inner):
        return True
    is_made = not isinstance(origin(s), _CONTROL) and all(origin(each) in (origin(s), None) for each in inner)
    return is_made and any(map(_takes_time, inner)) and not any(isinstance(each, _COUNTED) for each in inner)


def marks_of(body: ir.Body, keeps_arithmetic: bool = False) -> dict[ir.Statement, Mark]:
    """The statements of a back end's program that a stamp follows. A run of them with one meaning has one stamp.

    Any back end keeps the statements that synchronise. One that `keeps_arithmetic` makes one run of each such step too.
    """
    marks: dict[ir.Statement, Mark] = {}

    def visit(inner: ir.Body) -> None:
        last: ir.Stmt | None = None
        for s in inner:
            if (source := origin(s)) is not None and _is_one_step(s):
                is_kept = isinstance(s, _COUNTED) and type(s) is type(source)
                ends = is_kept or (keeps_arithmetic and isinstance(source, ir.Map | ir.Reduce | ir.Scan))
                mark = Mark(source, "stall" if isinstance(s, STALLS) else "work", ends)
                if last is not None and marks.get(last) == mark and not is_kept:
                    del marks[last]
                marks[last := s] = mark
            elif isinstance(s, _CONTROL):
                last = None
                for each in walk.bodies(s):
                    visit(each)

    visit(body)
    return marks
