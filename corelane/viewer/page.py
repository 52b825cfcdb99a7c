"""The interactive page: one HTML file with its data, styles and scripts inside."""

from __future__ import annotations

import base64
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir.stages import stage_of
from corelane.dataflow.machine.fabric import Link
from corelane.dataflow.timing.breakdown import STATES, Activity, Interval
from corelane.dataflow.timing.network import Attachment, LinkPath, Wire
from corelane.viewer import diagrams, summary, svg, tracks, wiring
from corelane.viewer.chip import ChipDrawing
from corelane.viewer.labels import labelled
from corelane.viewer.listing import Listing
from corelane.viewer.measured import clock_of
from corelane.viewer.page_findings import FindingPacker
from corelane.viewer.page_tiles import TilePacker
from corelane.viewer.study import Scene, Study

PIECES = 400_000
"""How many pieces of timelines a page holds before they are aggregated."""

_BINS = 250  # of time, for the links' loads
_FOLLOWED = 4  # tiles are followed for one step to so many pieces
_STUCK = 0.2  # the share of the timeline that shows a deadlock going on
# In this order the panels hear of a choice, so the followed tile's journey is known when the pictures are drawn.
_SCRIPTS = (
    *("dom", "controls", "track", "timeline", "state"),
    *("header", "findings", "follow", "chip", "core", "source", "rows", "player", "tables", "start"),
)


class _Packer:
    """One scene as JSON. Times are in ticks, and source lines are rows of the listing."""

    def __init__(self, scene: Scene, pieces: int) -> None:
        self.scene, self.study, self.schedule, self.pieces = scene, scene.study, scene.stage.schedule, pieces
        self.listing, self.chip, self.diagram = Listing(scene), ChipDrawing(scene), diagrams.CoreDiagram(scene.launch)
        self.length = (self.schedule.cycles or 1) / (1 - _STUCK * bool(scene.stuck))
        self.scale = tracks.TICKS / self.length
        self.activities: list[tuple[str, str, int]] = []
        self._numbers: dict[object, int] = {}
        self.clock, self.is_aggregated = clock_of(self.study), False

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

    def _stages(self) -> dict[str, Any]:
        """Those of a fused launch, and the one that each thread is in, and last the critical path."""
        fused, breakdown, whole = self.scene.fused, self.scene.breakdown, self.schedule.cycles or 1
        numbers: dict[object, int] = {stage: number for number, stage in enumerate(fused)}
        bands = [
            tracks.packed((round(one.end * self.scale), numbers.get(stage_of(one.activity.span), -1)) for one in own)
            for own in ([*breakdown.threads, breakdown.critical_path] if fused else ())
        ]
        stages = [
            {"title": one.title, "text": one.text, "row": self.listing.row(one.span), "share": one.cycles / whole}
            for one in fused.values()
        ]
        return {"stages": stages, "bands": self._fitted([bands])[0]}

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

    def _shares(self, cycles: dict[Activity, float]) -> list[tuple[int, float]]:
        return [(self._activity(*one), round(share, 4)) for one, share in summary.shares(self.scene, cycles)]

    def _headline(self) -> dict[str, Any]:
        scene, study = self.scene, self.study
        return {
            **{"title": scene.title, "call": summary.call(study), "machine": summary.machine(scene)},
            **{"verdict": summary.verdict(study), "status": study.verdict.status, "figures": summary.figures(study)},
            **{"cycles": self.length, "unit": self.clock.unit, "kind": self.clock.kind},
            "whole": "whole run" if scene.stage.census is None else "simulated part",
        }

    def _wiring(self) -> dict[str, Any]:
        launch, diagram, row, cores = self.scene.launch, self.diagram, self.listing.row, self.chip.cores
        uses, relayed, statements = wiring.uses(self.scene), wiring.relayed(self.scene), list(diagram.arcs.values())
        return {
            "programs": [(program.name, program.role, row(program.span)) for program in launch.programs],
            "rings": [(ring.name, ring.depth, diagram.nodes.index(ring)) for ring in launch.rings],
            "nodes": [-1 if isinstance(thing, ir.Tensor) else row(thing.span) for thing in diagram.nodes],
            "arcs": [(arc.verb, [row(s.span) for s in found]) for arc, found in diagram.arcs.items()],
            "counts": [diagram.counts(uses.get(core, Counter())) for core in cores],
            "relayed": [[n for n, own in enumerate(statements) if relayed.get(c, set()) >= {*own}] for c in cores],
        }

    def _tables(self) -> dict[str, Any]:
        breakdown, prediction = self.scene.breakdown, self.study.prediction
        bounds = prediction.bounds if self.clock.kind == "predicted" else {}
        return {
            "bounds": [(name, cycles / (prediction.cycles or 1)) for name, cycles in bounds.items()],
            "path": self._shares(breakdown.critical_shares),
            "shares": [self._shares(cycles) for cycles in breakdown.by_program.values()],
            "ranking": summary.ranking(self.study),
        }

    def pack(self) -> dict[str, Any]:
        scene, study, chip, most = self.scene, self.study, self.chip, self.pieces // _FOLLOWED
        tiles = TilePacker(scene, chip, self.listing.row, self.scale, most)
        findings = FindingPacker(scene, self.listing, self.diagram, tiles, self.scale)
        packed = self._headline() | self._wiring() | self._timelines() | self._stages()
        packed |= self._heat() | self._tables()
        notes = summary.notes(study)
        if len(self.schedule.events) > most:
            notes.append(f"Tiles are followed, and steps name them, for the first {most:,} steps.")
        if self.is_aggregated:
            notes.append("The timeline is aggregated: totals are exact, but not the order within a short step.")
        pictures = {
            "chip": chip.drawing(None),
            "wiring": self.diagram.drawing(list(map(max, zip(*packed["counts"], strict=True)))),
            "roofline": diagrams.roofline(study) if self.clock.kind == "predicted" else "",
        }
        return {
            **packed,
            **tiles.pack(with_details=not self.is_aggregated),
            **{"cores": chip.cores, "flows": self._flows(), "peak": chip.peak, "busiest": self._busiest()},
            **{"fault": findings.fault(), "findings": findings.findings(), "notes": notes, "pictures": pictures},
            **{"activities": self.activities, "source": self.listing.rows},
        }


def _twin(scene: Scene, scenes: Sequence[Scene]) -> int:
    """The prediction of a measured launch, or the other way round."""
    own = scene.study
    alike = (n for n, one in enumerate(scenes) if one.study.prediction is own.prediction and one.number == scene.number)
    return next((n for n in alike if scenes[n].study is not own), -1)


def _asset(name: str) -> str:
    return (Path(__file__).with_name("assets") / name).read_text(encoding="utf-8")


def page(studies: Sequence[Study], pieces: int = PIECES) -> str:
    labels = dict(labelled(studies))
    states: dict[str, tuple[str, str]] = {state: (words, svg.COLOURS[state]) for state, words in STATES.items()}
    states |= {"fault": ("stuck: the cause", svg.FAULT), "stuck": ("stuck too", "#f5b5b5")}
    packed = [
        _Packer(scene, pieces // len(labels)).pack() | {"label": label, "twin": _twin(scene, list(labels))}
        for scene, label in labels.items()
    ]
    colours = {"heat": svg.HEAT, "dark": svg.DARK, "colours": {"held": svg.HELD, "busiest": svg.BUSIEST}}
    data = {"ticks": tracks.TICKS, "states": states, **colours, "scenes": packed}
    # With no "<" in it, the data cannot end its element, whatever the kernel's names and source are.
    content = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    title = escape(", ".join(dict.fromkeys(study.kernel.name for study in studies)))
    style, body = _asset("page.css") + svg.dark_rules(), _asset("page.html")
    script = "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>{title} - Corelane</title>\n<style>{style}</style>\n{body}'
        f'<script type="application/json" id="data">{content}</script>\n<script>{script}</script></html>\n'
    )
