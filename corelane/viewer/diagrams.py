"""Draws one core's wiring, and the roofline."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.ir.sharding import is_local
from corelane.dataflow.timing.roofline import roofline_of
from corelane.dataflow.timing.units import scaled
from corelane.viewer import summary, svg, wiring
from corelane.viewer.layout import TALL, WIDE, Layout, Point
from corelane.viewer.study import Study

_LETTER = 6.2  # the width of one in a label
_FILLS = {"program": "#334155", "buffer": "#fff7e6", "semaphore": "#fdeef6", "pipe": "#f3e8ff", "tensor": "#f3ead8"}
_MOST_SLOTS = 12


def _caption(thing: ir.Named) -> str:
    match thing:
        case ir.Program():
            return "compute" if thing.role == "compute" else "data movement"
        case ir.Ring():
            return f"{'x'.join(map(str, thing.shape))} {thing.dtype}"
        case ir.Tensor():
            return f"{summary.shape_text(thing, {})} in {'the cores' if is_local(thing) else 'DRAM'}"
    return wiring.kind_of(thing)


def _lateness(arc: wiring.Arc) -> int:
    if isinstance(arc.source, ir.Semaphore | ir.Pipe) or isinstance(arc.target, ir.Semaphore | ir.Pipe):
        return 2
    return isinstance(arc.source, ir.Ring) and getattr(arc.target, "role", "") == "datamovement"


class CoreDiagram:
    """Every core has the same nodes. The arcs that a core uses, and how often, are its own."""

    def __init__(self, launch: ir.Launch) -> None:
        import networkx as nx

        self.arcs = wiring.launch_arcs(launch)
        flow: nx.DiGraph[ir.Named] = nx.DiGraph()
        flow.add_nodes_from([*launch.programs, *launch.rings])
        # Data runs down the page. An arc that would close a loop does not count, so the likeliest to do so come last.
        for source, target, _ in sorted(self.arcs, key=_lateness):
            flow.add_nodes_from((source, target))
            if not nx.has_path(flow, target, source):
                flow.add_edge(source, target)
        levels = {thing: n for n, row in enumerate(nx.topological_generations(flow)) for thing in row}
        for thing in reversed(list(nx.topological_sort(flow))):
            if not flow.in_degree(thing) and flow.out_degree(thing):
                levels[thing] = min(levels[after] for after in flow.successors(thing)) - 1
        self.nodes = list(flow)
        self.layout = Layout({thing: levels[thing] for thing in flow}, [arc[:2] for arc in self.arcs])

    def counts(self, uses: Counter[ir.Stmt]) -> list[int]:
        return [sum(uses[statement] for statement in statements) for statements in self.arcs.values()]

    def _node(self, number: int, thing: ir.Named) -> str:
        (x, y), kind = self.layout.centres[thing], wiring.kind_of(thing)
        ink = svg.PALE if kind == "program" else svg.INK
        corner = {"program": 3, "semaphore": 20, "pipe": 20}.get(kind, 8)
        lift, size = 3 * isinstance(thing, ir.Ring), 13 if len(thing.name) < 14 else 10.5
        left, top = x - WIDE / 2, y - TALL / 2
        parts = [
            svg.box(left, top, WIDE, TALL, _FILLS[kind], stroke=svg.FAINT, rx=corner, class_="frame"),
            svg.text(svg.shortened(thing.name, 18), x, y - 3 - lift, size, fill=ink, font_weight=600),
            svg.text(svg.shortened(_caption(thing), 20), x, y + 12 - 2 * lift, 10.5, fill=ink, opacity=0.8),
        ]
        if isinstance(thing, ir.Ring):
            slots = min(thing.depth, _MOST_SLOTS)
            pitch = min(22, (WIDE - 16) / slots)
            for slot in range(slots):
                left = x + (slot - slots / 2) * pitch + 1
                parts.append(svg.box(left, y + 10, pitch - 2, 8, "white", stroke=svg.HELD, data_slot=slot))
        depth = f", {thing.depth} deep" if isinstance(thing, ir.Ring) else ""
        about = f": {_caption(thing)}{depth}" if isinstance(thing, ir.Ring | ir.Tensor) else ""
        return svg.element("g", svg.tip(f"{kind} {thing.name}{about}"), *parts, data_node=number, class_="node")

    def _arc(self, number: int, label: str, at: Point, is_used: bool) -> str:
        *_, (ax, ay), (bx, by) = route = self.layout.routes[number]
        halo: dict[str, Any] = {"stroke": "white", "stroke_width": 4, "paint_order": "stroke", "fill": "currentColor"}
        line = "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in route)
        return svg.element(
            "g",
            svg.path(line, stroke="currentColor", stroke_width=1.4, stroke_linejoin="round", fill="none"),
            svg.path(svg.arrowhead(bx, by, bx - ax, by - ay, 7), fill="currentColor"),
            svg.text(label, at[0], at[1] + 3.5, 11, **halo),
            **{"color": svg.FAINT, "data_arc": number, "class_": "arc" if is_used else "arc unused"},
        )

    def drawing(self, counts: list[int], **attributes: object) -> str:
        labels = [f"{arc.verb} x{n:,}" if n else arc.verb for arc, n in zip(self.arcs, counts, strict=True)]
        places = self.layout.labels([_LETTER * (len(label) + 2 * ("share" in label)) for label in labels])
        arcs = (self._arc(n, labels[n], places[n], bool(count)) for n, count in enumerate(counts))
        nodes = (self._node(number, thing) for number, thing in enumerate(self.nodes))
        return svg.picture(self.layout.width, self.layout.height, *arcs, *nodes, **attributes)


def _ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    steps = (1, 3) if high / low < 500 else (1,)
    return [value for power in powers for step in steps if low <= (value := step * 10.0**power) <= high]


def _short(value: float) -> str:
    return scaled(value, {"M": 1e6, "k": 1e3, "": 1}).replace(" ", "")


def roofline(study: Study, **attributes: object) -> str:
    """Nothing, for a kernel with no arithmetic, no traffic, or no known roof."""
    roof, cycles, hertz = roofline_of(study.prediction), study.prediction.cycles, study.mesh.hardware.hertz
    if not (roof.operations and roof.nbytes and cycles and 0 < roof.ridge < math.inf) or study.verdict.error:
        return ""
    scale, unit = (hertz / 1e12, "TFLOP/s") if hertz else (1, "FLOP/cycle")
    peak, achieved = roof.peak * scale, roof.operations / cycles * scale
    x_low, x_high = min(roof.ridge, roof.intensity) / 12, max(roof.ridge, roof.intensity) * 20
    y_low, y_high = min(x_low * roof.bandwidth * scale, achieved / 4), peak * 2.5
    left, right, top, bottom = 52, 412, 8, 206

    def x(value: float) -> float:
        return left + (right - left) * math.log(value / x_low) / math.log(x_high / x_low)

    def y(value: float) -> float:
        return bottom - (bottom - top) * math.log(value / y_low) / math.log(y_high / y_low)

    parts = [svg.box(left, top, right - left, bottom - top, "none", stroke="#cbd5e1")]
    for value in _ticks(x_low, x_high):
        parts.append(svg.path(f"M{x(value):.1f} {top}V{bottom}", stroke=svg.HEAT[0]))
        parts.append(svg.text(_short(value), x(value), bottom + 14, 11, fill=svg.FAINT))
    for value in _ticks(y_low, y_high):
        parts.append(svg.path(f"M{left} {y(value):.1f}H{right}", stroke=svg.HEAT[0]))
        parts.append(svg.text(_short(value), left - 5, y(value) + 4, 11, "end", fill=svg.FAINT))
    start, ridge, here = y(x_low * roof.bandwidth * scale), x(roof.ridge), x(roof.intensity)
    slope = math.degrees(math.atan2(y(peak) - start, ridge - left))
    along = f"translate({(left + ridge) / 2:.1f} {(start + y(peak)) / 2:.1f}) rotate({slope:.1f})"
    flip = here > right - 100
    label_at: dict[str, Any] = {"x": here + (6 if flip else -6), "anchor": "end" if flip else "start"}
    label_y = min(y(achieved) + 20, bottom - 20)
    shortfall = f"M{here:.1f} {y(achieved):.1f}V{y(roof.attainable * scale):.1f}"
    parts += [
        svg.path(f"M{left} {start:.1f}L{ridge:.1f} {y(peak):.1f}H{right}", stroke=svg.INK, stroke_width=2, fill="none"),
        svg.text("DRAM limit", 0, -6, 11, transform=along),
        svg.text(f"compute limit {_short(peak)}", right - 5, y(peak) - 6, 11, "end"),
        svg.path(shortfall, stroke=svg.FAINT, stroke_dasharray="2 2"),
        svg.element("circle", cx=here, cy=y(achieved), r=5, fill=svg.COLOURS["compute"]),
        svg.text("this kernel", y=label_y, size=11, font_weight=600, **label_at),
        svg.text(f"{achieved / scale / roof.attainable:.0%} of its roof", y=label_y + 13, size=11, **label_at),
        svg.text("FLOP for each byte of DRAM traffic", (left + right) / 2, bottom + 30, 11, fill=svg.FAINT),
        svg.text(unit, 0, 0, 11, fill=svg.FAINT, transform=f"translate(11 {(top + bottom) / 2}) rotate(-90)"),
    ]
    return svg.picture(420, 242, *parts, **attributes)
