"""The stages of a fused launch: what the author calls each, what it writes, and its share of the time."""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.frontend.engine.source import span_of
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.stages import StageId, stage_of
from corelane.dataflow.timing.breakdown import Interval


class FusedStage(NamedTuple):
    title: str  # its number, as in the account of the fusion, and its name
    writes: list[str]
    span: Span
    cycles: float  # of the critical path

    @property
    def text(self) -> str:
        written = ", ".join(f"`{name}`" for name in self.writes)
        return f"stage {self.title}{written and f', which writes {written}'}"


def _name(span: Span) -> str:
    """The operation that a line calls, or else the function in which its `T.Kernel` stands."""
    name = ""
    with suppress(SyntaxError, ValueError):  # as in a notebook's cell with a magic
        for node in ast.walk(ast.parse("".join(linecache.getlines(span.file)))):
            if isinstance(node, ast.FunctionDef) and node.lineno <= span.line <= (node.end_lineno or 0):
                name = node.name
            elif isinstance(node, ast.Call) and span_of(node, span.file) == span:
                callee = ast.unparse(node.func).rpartition(".")[2]
                return name if callee == "Kernel" else callee
    return name


def stages_of(launch: ir.Launch, critical_path: Iterable[Interval]) -> dict[StageId, FusedStage]:
    """In order. A launch that is not fused has none."""
    written: dict[StageId, list[str]] = {}
    for s in walk.launch_statements(launch):
        if stage := stage_of(s.span):
            written.setdefault(stage, []).extend(one.name for one in walk.writes(s) if isinstance(one, ir.Tensor))
    spent: defaultdict[StageId | None, float] = defaultdict(float)
    for start, end, activity, _ in critical_path if written else ():
        spent[stage_of(activity.span)] += end - start
    return {
        one: FusedStage(f"{one.number + 1} {_name(one.span)}".strip(), [*dict.fromkeys(names)], one.span, spent[one])
        for one, names in sorted(written.items(), key=lambda entry: entry[0].number)
    }
