"""The page's data on what is wrong: a fault with its parties, and the findings that lead to a line or a step."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import DeadlockError, Error, RaceError, Span
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping import loose_ends
from corelane.dataflow.stepping.events import Event, Site
from corelane.viewer import summary, tracks
from corelane.viewer.diagrams import CoreDiagram
from corelane.viewer.listing import Listing
from corelane.viewer.measured import clock_of
from corelane.viewer.page_tiles import TilePacker
from corelane.viewer.study import Scene
from corelane.viewer.values import Appearance

_MOST_PARTIES = 12

Record = dict[str, Any]


class FindingPacker:
    def __init__(self, scene: Scene, listing: Listing, diagram: CoreDiagram, tiles: TilePacker, scale: float) -> None:
        self._scene, self._schedule, self._error = scene, scene.stage.schedule, scene.study.verdict.error
        self._row, self._nodes, self._tiles, self._scale = listing.row, diagram.nodes, tiles, scale
        self._is_deadlock = bool(scene.sites) and isinstance(self._error, DeadlockError)

    def _tick(self, cycles: float) -> int:
        return min(round(cycles * self._scale), tracks.TICKS - 1)

    def _at(self, event: Event) -> Record:
        """A step of the timeline, as a place that can be chosen."""
        middle = (self._schedule.start[event.index] + self._schedule.end[event.index]) / 2
        return {"thread": event.thread.number, "time": self._tick(middle), "tile": self._tiles.tile_of(event)}

    def _core(self, event: Event) -> int:
        return event.core[0] * self._scene.launch.grid[1] + event.core[1]

    def _when(self, wanted: Event) -> Record:
        """Where the model has a faulty step. The checker numbers its events in its own way."""
        own, boxes = self._schedule.threads[wanted.thread.number], _boxes(wanted)
        alike = [event for event in own if event.statement is wanted.statement]
        same = [event for event in alike if boxes <= _boxes(event) and event.value == wanted.value]
        if not alike:  # a check is no step of its own
            alike = [event for event in own if _has_line(event.statement, wanted.statement.span)]
        if alike and not self._is_deadlock:
            return self._at((same or alike)[0])
        last = self._tick(self._schedule.end[own[-1].index]) if own else 0  # the order that is shown stops before it
        return {"thread": wanted.thread.number, "time": tracks.TICKS - 1 if self._is_deadlock else last}

    def _party(self, site: Site) -> Record:
        event, span = site.event, site.event.statement.span
        if self._error and self._error.span and _has_line(event.statement, self._error.span):
            span = self._error.span  # inside a parallel loop
        subjects = [event.program, *walk.find(event.statement, (ir.Ring, ir.Semaphore, ir.Pipe), nested=False)]
        subjects += [slot.ring for slot in walk.find(event.statement, ir.Slot, nested=False)]
        return {
            "text": f"`{event.program.name}` on core {event.core} {site.text}",
            **{"place": summary.place(span), "row": self._row(span), "core": self._core(event), **self._when(event)},
            "nodes": [self._nodes.index(thing) for thing in subjects if thing in self._nodes],
        }

    def _heading(self, error: Error) -> str:
        culprits = self._scene.culprits
        if self._is_deadlock:
            cycle = "each waits for the next, and the last for the first"
            return f"Deadlock: {cycle if culprits[1:] and culprits[0].waits_for else 'a wait never ends'}"
        if isinstance(error, RaceError) and len(self._scene.sites) == 2:
            return f"Race {error.message.partition(':')[0].removeprefix('race ')}: either of these may come first"
        return f"{type(error).__name__}: {error.message.partition(chr(10))[0]}"

    def fault(self) -> Record | None:
        error, culprits = self._error, self._scene.culprits
        if error is None:
            return None
        file = (error.span or self._scene.study.kernel.span).file
        return {
            "heading": self._heading(error).replace(file, os.path.basename(file)),
            "hint": error.hint.replace(file, os.path.basename(file)),
            "message": f"{type(error).__name__}: {error}",
            "row": self._row(error.span),
            "parties": list(map(self._party, culprits[:_MOST_PARTIES])),
            "unlisted": max(len(culprits) - _MOST_PARTIES, 0),
            "blocked": sum(site not in culprits for site in self._scene.stuck or ()),
            "cut": self._scene.stuck is None,
        }

    def _appearance(self, found: Appearance) -> Record:
        wanted = found.event
        on_core = (event for event in self._schedule.events if event.core == wanted.core and event.kind == wanted.kind)
        alike = [event for event in on_core if event.statement is wanted.statement][found.execution :]
        step = self._at(alike[0]) if alike else {}
        return {
            "text": summary.appearance(found),
            "row": self._row(wanted.statement.span),
            "core": self._core(wanted),
            **step,
        }

    def _lines(self, found: Iterable[tuple[str, Span]]) -> list[Record]:
        return [{"text": words, "row": self._row(span)} for words, span in found]

    def findings(self) -> list[Record]:
        """The most pressing first. A `flag` is shown beside its lines in the source."""
        scene, study = self._scene, self._scene.study
        appearances = [self._appearance(found) for found in study.appearances if found.launch == scene.number]
        unheard = loose_ends.unawaited(scene.launch) if self._error else []
        signals = ((f"This signals `{s.semaphore.name}`, and nothing waits for it.", s.span) for s in unheard)
        slow = [one for one in self._lines(summary.slow_lines(study)) if one["row"] >= 0]
        is_predicted = clock_of(study).kind == "predicted"
        groups = [
            ("Where a result stops being finite", "not finite", appearances),
            ("Signalled and never awaited", "never awaited", self._lines(signals)),
            ("Slow on this chip", "slow", slow),
            ("Advice, tried in the model" if is_predicted else "Slow cores", "", self._lines(summary.advice(study))),
        ]
        return [
            {"heading": heading, "flag": flag, "items": items, "isUrgent": items is appearances}
            for heading, flag, items in groups
            if items
        ]


def _has_line(statement: ir.Stmt, span: Span) -> bool:
    return any((s.span.file, s.span.line) == (span.file, span.line) for s in walk.statements([statement]))


def _boxes(event: Event) -> set[object]:
    return {(access.memory, access.origin, access.block) for access in event.accesses}
