"""Which stage of a fused launch a statement belongs to. Its span says so, as LLVM's `inlinedAt` tells of a call."""

from __future__ import annotations

from dataclasses import astuple, replace
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import walk


class StageId(NamedTuple):
    number: int  # of its launch in the tile program, from 0
    span: Span  # of that launch


class InStage(Span):
    """Passes hand it on, and to all other code it is the span that it was. Several stages may have one line."""

    stage: StageId | None = None

    def __init__(self, span: Span, stage: StageId) -> None:
        super().__init__(span.file, span.line, span.start, span.end)
        object.__setattr__(self, "stage", stage)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Span) and astuple(self) == astuple(other)

    __hash__ = Span.__hash__


def in_stage(body: ir.Body, stage: StageId) -> ir.Body:
    return tuple(
        replace(walk.with_bodies(s, lambda inner: in_stage(inner, stage)), span=InStage(s.span, stage)) for s in body
    )


def stage_of(span: Span) -> StageId | None:
    return span.stage if isinstance(span, InStage) else None
