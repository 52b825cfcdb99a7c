"""The part of the author's source that the page shows."""

from __future__ import annotations

import linecache
import os
from collections import defaultdict
from typing import Any

from corelane.dataflow.errors import NOWHERE, Span
from corelane.dataflow.ir import walk
from corelane.viewer.study import Scene

_CONTEXT = 3  # lines of source around those that the kernel uses


class Listing:
    """The source lines that a launch comes from, numbered in the order of showing."""

    def __init__(self, scene: Scene) -> None:
        launch, error = scene.launch, scene.study.verdict.error
        things: list[Any] = [scene.study.kernel, *launch.programs, *launch.rings, *launch.semaphores, *launch.pipes]
        things += scene.fused
        spans = [thing.span for thing in (*things, *walk.launch_statements(launch), *([error] if error else []))]
        wanted: defaultdict[str, set[int]] = defaultdict(set)
        for span in spans:
            if span is not None and span != NOWHERE:
                wanted[span.file].add(span.line)
        self.rows: list[tuple[int, str]] = []  # line 0 is a file's name, or a gap
        self._numbers: dict[tuple[str, int], int] = {}
        for file, lines in wanted.items():
            self.rows.append((0, os.path.basename(file)))
            near = {line + step for line in lines for step in range(-_CONTEXT, _CONTEXT + 1)}
            for line in sorted(n for n in near if min(lines) <= n <= max(lines)):
                if line - 1 not in near and self.rows[-1][0]:
                    self.rows.append((0, "⋯"))
                self._numbers[file, line] = len(self.rows)
                self.rows.append((line, linecache.getline(file, line).rstrip()))

    def row(self, span: Span | None) -> int:
        return -1 if span is None else self._numbers.get((span.file, span.line), -1)
