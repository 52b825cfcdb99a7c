"""The interactive page: one HTML file with its data, styles and scripts inside."""

from __future__ import annotations

import base64
import json
import linecache
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.errors import NOWHERE, DeadlockError, RaceError, Span
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.fabric import Link
from corelane.dataflow.stepping.events import Event, Site
from corelane.dataflow.timing.breakdown import STATES, Activity, Interval
from corelane.dataflow.timing.network import Attachment, LinkPath, Wire
from corelane.viewer import diagrams, summary, svg, tracks, wiring
from corelane.viewer.chip import ChipDrawing
from corelane.viewer.measured import clock_of
from corelane.viewer.provenance import Provenance
from corelane.viewer.study import Scene, Study

PIECES = 400_000
"""How many pieces of timelines a page holds before they are aggregated."""

_BINS = 250  # of time, for the links' loads
_CONTEXT = 3  # lines of source around those that the kernel uses
_DETAILED = 8  # one piece in so many may name its block
_MOST_PARTIES = 12
_STUCK = 0.2  # the share of the timeline that shows a deadlock going on


class _Listing:
    """The source lines that a launch comes from, numbered in the order of showing."""

    def __init__(self, scene: Scene) -> None:
        launch, error = scene.launch, scene.study.verdict.error
        things: list[Any] = [scene.study.kernel, *launch.programs, *launch.rings, *launch.semaphores, *launch.pipes]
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


class _Packer:
    """One scene as JSON. Times are in ticks, and source lines are rows of the listing."""

    def __init__(self, scene: Scene, pieces: int) -> None:
        self.scene, self.study, self.schedule, self.pieces = scene, scene.study, scene.stage.schedule, pieces
        self.listing, self.chip, self.diagram = _Listing(scene), ChipDrawing(scene), diagrams.CoreDiagram(scene.launch)
        self.is_deadlock = bool(scene.sites) and isinstance(self.study.verdict.error, DeadlockError)
        self.length = (self.schedule.cycles or 1) / (1 - _STUCK * bool(scene.stuck))
        self.scale = tracks.TICKS / self.length
        self.activities: list[tuple[str, str, int]] = []
        self._numbers: dict[object, int] = {}
        self.is_aggregated = self.lacks_details = False

    def _activity(self, state: str, words: str, span: Span) -> int:
        if (key := (state, words, span)) not in self._numbers:
            self._numbers[key] = len(self.activities)
            self.activities.append((state, words, self.listing.row(span)))
        return self._numbers[key]

    def _track(self, intervals: Sequence[Interval], ending: Iterable[tracks.Piece] = ()) -> list[int]:
        kinds = {id(interval.activity): interval.activity for interval in intervals}
        numbers, scale = {key: self._activity(*activity) for key, activity in kinds.items()}, self.scale
        return tracks.packed([*((round(one.end * scale), numbers[id(one.activity)]) for one in intervals), *ending])

    def _fitted(self, groups: list[list[list[int]]]) -> list[list[list[int]]]:
        every = [track for group in groups for track in group]
        if sum(map(len, every)) <= 2 * self.pieces:
            return groups
        self.is_aggregated = True
        return [[tracks.aggregated(track, self.pieces // len(every)) for track in group] for group in groups]

    def _timelines(self) -> dict[str, Any]:
        scene, count = self.scene, len(self.scene.launch.programs)
        stuck = {site.event.thread.number: site for site in scene.stuck or ()}
        threads = []
        for number, intervals in enumerate(scene.breakdown.threads):
            site = stuck.get(number)
            state = "fault" if site in scene.culprits else "stuck"
            ending = [(tracks.TICKS, self._activity(state, site.text, site.event.statement.span))] if site else []
            threads.append(self._track(intervals, ending))
        cores = (self.schedule.threads[core * count : (core + 1) * count] for core in range(len(self.chip.cores)))
        rings = [track for core in cores for track in tracks.occupancy(self.schedule, core, self.scale).values()]
        threads, rings, (critical,) = self._fitted([threads, rings, [self._track(scene.breakdown.critical_path)]])
        on_path = tracks.packed(
            (round(one.end * self.scale), one.thread.number) for one in scene.breakdown.critical_path
        )
        on_path = tracks.aggregated(on_path, self.pieces // 4)
        return {"threads": threads, "occupancy": rings, "critical": critical, "criticalThreads": on_path}

    def _details(self) -> dict[str, Any]:
        """For each thread, a track of what sets its steps apart, as far as there is room."""
        schedule, provenance, found = self.schedule, Provenance(self.schedule), []
        numbers: dict[tuple[str, int], int] = {}
        most = self.pieces // _DETAILED // max(len(schedule.threads), 1)

        def piece(end: float, event: Event) -> tracks.Piece:
            text, sender = provenance.describe(event)
            detail = text, -1 if sender is None else self.chip.number_of(sender)
            return round(end * self.scale), numbers.setdefault(detail, len(numbers))

        for events in schedule.threads if not self.is_aggregated else ():
            pieces, clock = [], 0.0
            for event in events:
                start, end = schedule.start[event.index], schedule.end[event.index]
                pieces += [piece(start, schedule.awaited.get(event.index, event))] if start > clock else []
                pieces += [piece(end, event)] if end > start else []
                clock = end
                if len(pieces) > most:
                    self.lacks_details = True
                    break
            found.append(tracks.packed(pieces))
        return {"details": list(numbers), "detailed": found}

    def _heat(self) -> dict[str, Any]:
        network, bins = self.chip.network, min(_BINS, max(self.pieces // (len(self.chip.links) + 1), 8))
        by_route: defaultdict[LinkPath, list[tuple[float, float, float]]] = defaultdict(list)
        for route, start, end, busy in network.passages:
            by_route[route].append((start, end, busy))
        shares: defaultdict[Wire, Any] = defaultdict(lambda: np.zeros(bins))
        for route, spans in by_route.items() if not self.chip.on_hub else ():
            load = tracks.loads(spans, self.length, bins)
            for wire in route.wires:
                shares[wire] += load

        def encoded(load: Any) -> str:
            return base64.b64encode(np.ceil(np.minimum(load, 1) * 255 - 1e-3).astype(np.uint8).tobytes()).decode()

        keys: list[Link | Attachment] = [*self.chip.links, *self.chip.ports]
        wires = {number: network.wires.get(key) for number, key in enumerate(keys)}
        banks = ([(start, end, end - start) for start, end in network.services[bank]] for bank in network.banks)
        return {
            "links": {number: encoded(shares[wire]) for number, wire in wires.items() if wire and wire.nbytes},
            "banks": [encoded(tracks.loads(spans, self.length, bins)) for spans in banks],
        }

    def _flows(self) -> list[dict[str, Any]]:
        found, numbers = [], {link: number for number, link in enumerate(self.chip.links)}
        for flow in self.chip.flows:
            pieces = []
            for movement in sorted(flow.movements, key=lambda one: one.start):
                end = min(movement.end, self.length)
                pieces += [(round(movement.start * self.scale), 0), (round(end * self.scale), 1)]
            core, *receivers = map(self.chip.number_of, (flow.event.core, *flow.receivers))
            row = self.listing.row(flow.event.statement.span)
            active = tracks.aggregated(tracks.packed(pieces), self.pieces // 4 // len(self.chip.flows))
            links = [numbers[link] for link in flow.links if link in numbers]
            found.append({"core": core, "receivers": receivers, "row": row, "active": active, "links": links})
        return found

    def _busiest(self) -> dict[str, Any] | None:
        chip, key = self.chip, self.chip.busiest
        if key is None:
            return None
        keys: list[Link | Attachment] = [*chip.links, *chip.ports]
        end = key.end if isinstance(key, Attachment) and isinstance(key.end, tuple) else None
        link, core = keys.index(key) if key in keys else -1, -1 if end is None else chip.number_of(end)
        return {"name": chip.name(key), "link": link, "core": core}

    def _time_of(self, site: Site) -> int:
        """When the model has a faulty step happen. The checker numbers its events in its own way."""
        if self.is_deadlock:
            return tracks.TICKS - 1
        wanted = {(access.memory, access.origin, access.block) for access in site.event.accesses}
        alike = [e for e in self.schedule.threads[site.event.thread.number] if e.statement is site.event.statement]
        same = [event for event in alike if wanted <= {(a.memory, a.origin, a.block) for a in event.accesses}]
        index = next((event.index for event in same or alike), None)
        if index is None:  # the order that is shown stops before it
            own = self.schedule.threads[site.event.thread.number]
            return min(round(self.schedule.end[own[-1].index] * self.scale), tracks.TICKS - 1) if own else 0
        return round((self.schedule.start[index] + self.schedule.end[index]) / 2 * self.scale)

    def _fault(self) -> dict[str, Any] | None:
        error, scene = self.study.verdict.error, self.scene
        if error is None:
            return None

        def party(site: Site) -> dict[str, Any]:
            event, span = site.event, site.event.statement.span
            subjects = [event.program, *walk.find(event.statement, (ir.Ring, ir.Semaphore, ir.Pipe), nested=False)]
            subjects += [slot.ring for slot in walk.find(event.statement, ir.Slot, nested=False)]
            return {
                "text": f"`{event.program.name}` on core {event.core} {site.text}",
                **{"place": summary.place(span), "row": self.listing.row(span), "time": self._time_of(site)},
                **{"core": self.chip.number_of(event.core), "thread": event.thread.number},
                "nodes": [self.diagram.nodes.index(thing) for thing in subjects if thing in self.diagram.nodes],
            }

        name = type(error).__name__
        heading = f"{name}: {error.message.partition(chr(10))[0]}"
        if self.is_deadlock:
            cycle = "each waits for the next, and the last for the first"
            heading = (
                f"Deadlock: {cycle if scene.culprits[1:] and scene.culprits[0].waits_for else 'a wait never ends'}"
            )
        elif isinstance(error, RaceError) and len(scene.sites) == 2:
            heading = f"Race {error.message.partition(':')[0].removeprefix('race ')}: either of these may come first"
        return {
            "heading": heading,
            "hint": error.hint,
            "message": f"{name}: {error}",
            "row": self.listing.row(error.span),
            "parties": list(map(party, scene.culprits[:_MOST_PARTIES])),
            "unlisted": max(len(scene.culprits) - _MOST_PARTIES, 0),
            "blocked": sum(site not in scene.culprits for site in scene.stuck or ()),
            "cut": scene.stuck is None,
        }

    def _shares(self, cycles: dict[Activity, float]) -> list[tuple[int, float]]:
        return [(self._activity(*one), round(share, 4)) for one, share in summary.shares(self.scene, cycles)]

    def pack(self) -> dict[str, Any]:
        scene, study, launch, listing, diagram = self.scene, self.study, self.scene.launch, self.listing, self.diagram
        uses, prediction = wiring.uses(scene), study.prediction
        counts = [diagram.counts(uses[core]) if core in uses else [0] * len(diagram.arcs) for core in self.chip.cores]
        relayed, clock = wiring.relayed(scene), clock_of(study)
        bounds = prediction.bounds if clock.kind == "predicted" else {}
        return {
            **{
                "call": summary.call(study),
                "columns": launch.grid[1],
                "peak": self.chip.peak,
                "busiest": self._busiest(),
            },
            "relayed": [
                [n for n, found in enumerate(diagram.arcs.values()) if relayed.get(core, set()).issuperset(found)]
                for core in self.chip.cores
            ],
            **{"title": scene.title, "machine": summary.machine(scene), "verdict": summary.verdict(study)},
            **{"status": study.verdict.status, "figures": summary.figures(study), "fault": self._fault()},
            "advice": [(words, listing.row(span)) for words, span in summary.advice(study)],
            "ranking": summary.ranking(study),
            "bounds": [(name, cycles / (prediction.cycles or 1)) for name, cycles in bounds.items()],
            **{"cycles": self.length, "unit": clock.unit, "kind": clock.kind, "cores": self.chip.cores},
            "whole": "whole run" if scene.stage.census is None else "simulated part",
            "programs": [(program.name, program.role, listing.row(program.span)) for program in launch.programs],
            "rings": [(ring.name, ring.depth, diagram.nodes.index(ring)) for ring in launch.rings],
            "nodes": [-1 if isinstance(thing, ir.Tensor) else listing.row(thing.span) for thing in diagram.nodes],
            "arcs": [(arc.verb, [listing.row(s.span) for s in found]) for arc, found in diagram.arcs.items()],
            **{"counts": counts, "source": listing.rows, "flows": self._flows(), **self._timelines(), **self._heat()},
            **self._details(),
            "path": self._shares(scene.breakdown.critical_shares),
            "shares": [self._shares(cycles) for cycles in scene.breakdown.by_program.values()],
            "activities": self.activities,
            "notes": summary.notes(study)
            + ["The timeline is aggregated: totals are exact, but not the order within a short step."]
            * self.is_aggregated
            + ["Only the first steps of each program name their blocks."] * self.lacks_details,
            "pictures": {
                "chip": self.chip.drawing(None),
                "wiring": diagram.drawing(counts[0]),
                "roofline": diagrams.roofline(study) if clock.kind == "predicted" else "",
            },
        }


def page(studies: Sequence[Study], pieces: int = PIECES) -> str:
    scenes = [scene for study in studies for scene in study.scenes]
    states: dict[str, tuple[str, str]] = {state: (words, svg.COLOURS[state]) for state, words in STATES.items()}
    states |= {"fault": ("stuck: the cause", svg.FAULT), "stuck": ("stuck too", "#f5b5b5")}
    packed = [_Packer(scene, pieces // len(scenes)).pack() for scene in scenes]
    data = {"ticks": tracks.TICKS, "heat": svg.HEAT, "states": states, "scenes": packed}
    assets = (
        Path(__file__).with_name(name) for name in ("page.css", "page.html", "timeline.js", "controls.js", "page.js")
    )
    style, body, *scripts = (asset.read_text(encoding="utf-8") for asset in assets)
    # With no "<" in it, the data cannot end its element, whatever the kernel's names and source are.
    content = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    title = escape(", ".join(dict.fromkeys(study.kernel.name for study in studies)))
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>{title} - Corelane</title>\n<style>{style}</style>\n{body}'
        f'<script type="application/json" id="data">{content}</script>\n<script>{"".join(scripts)}</script></html>\n'
    )
