"""Draws one core's wiring, and the roofline."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from corelane.dataflow import expressions as ex
from corelane.dataflow import ir
from corelane.dataflow.timing.roofline import roofline_of
from corelane.viewer import svg, wiring
from corelane.viewer.study import Study

_WIDE, _TALL, _GAP, _ROW = 126, 40, 8, 74
_FILLS = {"program": "#334155", "buffer": "#fff7e6", "semaphore": "#fdeef6", "pipe": "#f3e8ff", "tensor": "#f3ead8"}
_MOST_SLOTS = 12


def _caption(thing: ir.Named) -> str:
    match thing:
        case ir.Program():
            return "compute" if thing.role == "compute" else "data movement"
        case ir.Ring():
            return f"{'x'.join(map(str, thing.shape))} {thing.dtype}"
        case ir.Tensor():
            return f"{'x'.join(str(ex.constant(size) or '?') for size in thing.shape)} in DRAM"
    return wiring.kind_of(thing)


class CoreDiagram:
    """Every core has the same nodes. The arcs that a core uses, and how often, are its own."""

    def __init__(self, launch: ir.Launch) -> None:
        import networkx as nx

        self.arcs = wiring.launch_arcs(launch)
        flow: nx.DiGraph[ir.Named] = nx.DiGraph()
        flow.add_nodes_from([*launch.programs, *launch.rings])
        # Data runs down the page. An arc that would close a loop does not count, and signals come last.
        for source, target, _ in sorted(self.arcs, key=lambda arc: ir.Semaphore in map(type, arc)):
            flow.add_nodes_from((source, target))
            if not nx.has_path(flow, target, source):
                flow.add_edge(source, target)
        levels = {thing: n for n, row in enumerate(nx.topological_generations(flow)) for thing in row}
        for thing in reversed(list(nx.topological_sort(flow))):
            if not flow.in_degree(thing) and flow.out_degree(thing):
                levels[thing] = min(levels[after] for after in flow.successors(thing)) - 1
        self.nodes = list(flow)
        rows = [[thing for thing in flow if levels[thing] == n] for n in range(max(levels.values(), default=0) + 1)]
        self.width = max(max(map(len, rows)), 2) * (_WIDE + _GAP) + 60 * self._has_detours(levels)
        self.height = (len(rows) - 1) * _ROW + _TALL + 12
        self._at = {
            thing: (self.width / 2 + (n - (len(row) - 1) / 2) * (_WIDE + _GAP), 6 + _TALL / 2 + level * _ROW)
            for level, row in enumerate(rows)
            for n, thing in enumerate(row)
        }

    def _has_detours(self, levels: dict[ir.Named, int]) -> bool:
        return any(abs(levels[source] - levels[target]) != 1 for source, target, _ in self.arcs)

    def counts(self, uses: Counter[ir.Stmt]) -> list[int]:
        return [sum(uses[statement] for statement in statements) for statements in self.arcs.values()]

    def _node(self, number: int, thing: ir.Named) -> str:
        (x, y), kind = self._at[thing], wiring.kind_of(thing)
        ink = "white" if kind == "program" else svg.INK
        corner = {"program": 3, "semaphore": 20, "pipe": 20}.get(kind, 8)
        frame = svg.box(
            x - _WIDE / 2, y - _TALL / 2, _WIDE, _TALL, _FILLS[kind], stroke=svg.FAINT, rx=corner, class_="frame"
        )
        parts = [frame, svg.text(svg.shortened(_caption(thing), 23), x, y + 13, 10, fill=ink, opacity=0.8)]
        if isinstance(thing, ir.Ring):
            slots = min(thing.depth, _MOST_SLOTS)
            pitch = min(13, 52 / slots)
            parts.append(svg.text(svg.shortened(thing.name, 9), x - _WIDE / 2 + 9, y - 3, 13, "start", font_weight=600))
            for slot in range(slots):
                left = x + _WIDE / 2 - 7 - (slots - slot) * pitch
                parts.append(svg.box(left, y - 14, pitch - 1.5, 12, "white", stroke="#b7791f", data_slot=slot))
        else:
            parts.append(svg.text(svg.shortened(thing.name, 16), x, y - 3, 13, fill=ink, font_weight=600))
        depth = f", {thing.depth} deep" if isinstance(thing, ir.Ring) else ""
        return svg.element("g", svg.tip(f"{kind} {thing.name}{depth}"), *parts, data_node=number, class_="node")

    def _arc(self, number: int, arc: wiring.Arc, count: int) -> str:
        (ax, ay), (bx, by) = self._at[arc.source], self._at[arc.target]
        if 0 < abs(by - ay) <= _ROW:
            sign = math.copysign(1, by - ay)
            twins = [other for other in self.arcs if {other.source, other.target} == {arc.source, arc.target}]
            shift = (twins.index(arc) - (len(twins) - 1) / 2) * 16
            lean = max(min((bx - ax) * 0.35, 50), -50)
            ax, bx = ax + shift + lean, bx + shift - lean * 0.3
            ay, by = ay + sign * _TALL / 2, by - sign * _TALL / 2
            cx, cy = (ax + bx) / 2, (ay + by) / 2
            side = math.copysign(1, shift or (self._at[arc.source][0] + self._at[arc.target][0] - self.width) or 1)
            nudge, anchor = side * (4 + abs(bx - ax) * 0.15), "start" if side > 0 else "end"
        else:  # around the nodes between them: down on the right, and up on the left
            side, nudge, anchor = 1 if by > ay else -1, 0, "middle"
            ax, bx = ax + side * _WIDE / 2, bx + side * _WIDE / 2
            cx, cy = self.width / 2 + side * (self.width / 2 + 36), (ay + by) / 2
        halo: dict[str, Any] = {"stroke": "white", "stroke_width": 3, "paint_order": "stroke", "fill": "currentColor"}
        label = f"{arc.verb} x{count:,}" if count else arc.verb
        curve = f"M{ax:.1f} {ay:.1f}Q{cx:.1f} {cy:.1f} {bx:.1f} {by:.1f}"
        return svg.element(
            "g",
            svg.element("path", d=curve, stroke="currentColor", stroke_width=1.4, fill="none"),
            svg.element("path", d=svg.arrowhead(bx, by, bx - cx, by - cy, 7), fill="currentColor"),
            svg.text(label, (ax + bx + 2 * cx) / 4 + nudge, (ay + by + 2 * cy) / 4 + 3, 10.5, anchor, **halo),
            **{"color": svg.FAINT, "opacity": None if count else 0.3, "data_arc": number, "class_": "arc"},
        )

    def drawing(self, counts: list[int], **attributes: object) -> str:
        arcs = (self._arc(n, arc, count) for n, (arc, count) in enumerate(zip(self.arcs, counts, strict=True)))
        nodes = (self._node(number, thing) for number, thing in enumerate(self.nodes))
        return svg.picture(self.width, self.height, *arcs, *nodes, **attributes)


def roofline(study: Study, **attributes: object) -> str:
    """Nothing, for a kernel with no arithmetic, no traffic, or no known roof."""
    roof, cycles, hertz = roofline_of(study.prediction), study.prediction.cycles, study.mesh.hardware.hertz
    if not (roof.operations and roof.nbytes and cycles and 0 < roof.ridge < math.inf) or study.verdict.error:
        return ""
    scale, unit = (hertz / 1e12, "TFLOP/s") if hertz else (1, "FLOP/cycle")
    peak, achieved = roof.peak * scale, roof.operations / cycles * scale
    x_low, x_high = min(roof.ridge, roof.intensity) / 12, max(roof.ridge, roof.intensity) * 20
    y_low, y_high = min(x_low * roof.bandwidth * scale, achieved / 2), peak * 2.5
    left, right, top, bottom = 52, 412, 8, 206

    def x(value: float) -> float:
        return left + (right - left) * math.log(value / x_low) / math.log(x_high / x_low)

    def y(value: float) -> float:
        return bottom - (bottom - top) * math.log(value / y_low) / math.log(y_high / y_low)

    def decades(low: float, high: float) -> list[float]:
        return [10.0**power for power in range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)]

    parts = [svg.box(left, top, right - left, bottom - top, "none", stroke="#cbd5e1")]
    for value in decades(x_low, x_high):
        parts.append(svg.element("path", d=f"M{x(value):.1f} {top}V{bottom}", stroke=svg.HEAT[0]))
        parts.append(svg.text(f"{value:,g}", x(value), bottom + 14, 11, fill=svg.FAINT))
    for value in decades(y_low, y_high):
        parts.append(svg.element("path", d=f"M{left} {y(value):.1f}H{right}", stroke=svg.HEAT[0]))
        parts.append(svg.text(f"{value:,g}", left - 5, y(value) + 4, 11, "end", fill=svg.FAINT))
    start, ridge, here = y(x_low * roof.bandwidth * scale), x(roof.ridge), x(roof.intensity)
    slope = math.degrees(math.atan2(y(peak) - start, ridge - left))
    along = f"translate({(left + ridge) / 2:.1f} {(start + y(peak)) / 2:.1f}) rotate({slope:.1f})"
    flip = here > right - 100
    label_at: dict[str, Any] = {"x": here + (6 if flip else -6), "anchor": "end" if flip else "start"}
    label_y = min(y(achieved) + 20, bottom - 20)
    parts += [
        svg.element(
            "path",
            d=f"M{left} {start:.1f}L{ridge:.1f} {y(peak):.1f}H{right}",
            stroke=svg.INK,
            stroke_width=2,
            fill="none",
        ),
        svg.text("DRAM limit", 0, -6, 11, transform=along),
        svg.text(
            f"compute limit {peak:,.3g}" if peak < 1000 else f"compute limit {peak:,.0f}",
            right - 5,
            y(peak) - 6,
            11,
            "end",
        ),
        svg.element(
            "path",
            d=f"M{here:.1f} {y(achieved):.1f}V{y(roof.attainable * scale):.1f}",
            stroke=svg.FAINT,
            stroke_dasharray="2 2",
        ),
        svg.element("circle", cx=here, cy=y(achieved), r=5, fill=svg.COLOURS["compute"]),
        svg.text("this kernel", y=label_y, size=11, font_weight=600, **label_at),
        svg.text(f"{achieved / scale / roof.attainable:.0%} of its roof", y=label_y + 13, size=11, **label_at),
        svg.text("FLOP for each byte of DRAM traffic", (left + right) / 2, bottom + 30, 11, fill=svg.FAINT),
        svg.text(unit, 0, 0, 11, fill=svg.FAINT, transform=f"translate(11 {(top + bottom) / 2}) rotate(-90)"),
    ]
    return svg.picture(420, 242, *parts, **attributes)
