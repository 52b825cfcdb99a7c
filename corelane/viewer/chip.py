"""Draws the chip: cores with their programs' time, DRAM banks, links by their load, and multicast trees."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from corelane.dataflow.machine.description import Position
from corelane.dataflow.machine.fabric import HUB, Core, Link
from corelane.dataflow.stepping.events import Event
from corelane.dataflow.timing.breakdown import STATES, transfer_text
from corelane.dataflow.timing.network import Attachment, End, Wire
from corelane.dataflow.timing.transfers import Movement
from corelane.dataflow.timing.units import bytes_text
from corelane.viewer import svg
from corelane.viewer.study import Scene

_PITCH, _SIDE, _MARGIN = 57, 38, 32
_HALF = _SIDE / 2
_BANK = "#f3ead8"

Point = tuple[float, float]


@dataclass
class Flow:
    """All that one statement moves from or to one core, for one set of receivers."""

    event: Event
    movements: list[Movement] = field(default_factory=list)
    links: dict[Link, None] = field(default_factory=dict)
    receivers: tuple[Core, ...] = ()  # none, if it is to or from DRAM


def flows_of(scene: Scene) -> list[Flow]:
    transfers = scene.stage.schedule.transfers
    flows: dict[object, Flow] = {}
    traced: set[object] = set()
    for one in transfers.movements:
        with_dram = isinstance(one.sources[0], int) or isinstance(one.targets[0], int)
        receivers = () if with_dram else tuple(end for end in one.targets if isinstance(end, tuple))
        key = one.event.statement, one.event.thread, receivers
        flow = flows.get(key) or flows.setdefault(key, Flow(one.event, receivers=receivers))
        flow.movements.append(one)
        if (way := (key, one.sources, one.targets)) not in traced:
            traced.add(way)
            for source, target in ((source, target) for source in one.sources for target in one.targets):
                flow.links.update(dict.fromkeys(transfers.network.route(source, (target,), one.network).links))
    return list(flows.values())


class ChipDrawing:
    """Links and banks are numbered by their places in `links`, which `ports` continues, and in the fabric's `banks`."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.fabric = scene, scene.study.mesh.fabric
        self.schedule, self.flows = scene.stage.schedule, flows_of(scene)
        self.network = self.schedule.transfers.network
        self.cores = [(row, column) for row in range(scene.launch.grid[0]) for column in range(scene.launch.grid[1])]
        self.on_hub = self.fabric.topology == "crossbar"
        self.links = [] if self.on_hub else list(dict.fromkeys(self.fabric.links()))
        banks = range(len(self.fabric.banks))
        self.ports = [Attachment(0, bank, outward) for bank in banks for outward in (False, True)]
        rows, columns = scene.launch.grid if self.on_hub else self.fabric.size
        if self.on_hub and max(rows, columns) > 4 * min(rows, columns):  # positions mean nothing there
            columns = math.ceil(math.sqrt(len(self.cores)))
            rows = math.ceil(len(self.cores) / columns)
        in_rows = {core: divmod(n, columns) for n, core in enumerate(self.cores)}
        self._places = in_rows if self.on_hub else self.fabric.place
        self._taken = set(self._places.values())
        beside = not self.fabric.private and any(bank in self._taken for bank in self.fabric.banks)
        self._left = _MARGIN + _PITCH * beside
        self.width = self._left + (columns - 1) * _PITCH + _MARGIN
        self.height = 2 * _MARGIN + (rows - 1 + self.on_hub) * _PITCH
        wires = {key: wire for key, wire in self.network.wires.items() if wire.nbytes}
        self.busiest = max(wires, key=lambda key: wires[key].nbytes * wires[key].slowdown, default=None)
        # The links' colours run up to this load, so that they differ even where all are far from full.
        self.peak = max((self._load(wires[key].busy) for key in (*self.links, *self.ports) if key in wires), default=0)

    def name(self, key: Link | Attachment) -> str:
        if isinstance(key, Attachment):
            end = f"DRAM bank {key.end}" if isinstance(key.end, int) else f"core {key.end}"
            network, text = key.network, f"the port {'out of' if key.outward else 'into'} {end}"
        else:
            network, text = key[0], f"the link from {self._node(key[1])} to {self._node(key[2])}"
        return f"{text} on network {network}" if self.fabric.networks > 1 else text

    def _node(self, place: Position) -> str:
        cores = [f"core {core}" for core, at in self._places.items() if at == place]
        banks = [f"DRAM bank {number}" for number, at in enumerate(self.fabric.banks) if at == place]
        return [*cores, *banks, f"the router at {place}"][0]

    def _at(self, place: Position) -> Point:
        return self._left + place[1] * _PITCH, _MARGIN + place[0] * _PITCH

    def _load(self, busy: float) -> float:
        return min(busy / (self.schedule.cycles or 1), 1.0)

    def _segments(self, link: Link, apart: float) -> list[tuple[Point, Point]]:
        """Where a link is drawn. Traffic keeps to the right, and a link that wraps around is a stub at each edge."""
        network, source, destination = link
        down, right = destination[0] - source[0], destination[1] - source[1]
        wraps = self.fabric.topology == "dual_torus" and (down + right < 0) != bool(network)
        dx, dy = (math.copysign(1, step) * (-1 if wraps else 1) if step else 0 for step in (right, down))
        (ax, ay), (bx, by) = ((x - dy * apart, y + dx * apart) for x, y in map(self._at, (source, destination)))
        if wraps:
            stub = _MARGIN - 6
            return [((ax, ay), (ax + dx * stub, ay + dy * stub)), ((bx - dx * stub, by - dy * stub), (bx, by))]
        return [((ax, ay), (bx, by))]

    def _path(self, links: Iterable[Link], apart: float) -> str:
        segments = (segment for link in links for segment in self._segments(link, apart))
        return "".join(f"M{ax:.0f} {ay:.0f}L{bx:.0f} {by:.0f}" for (ax, ay), (bx, by) in segments)

    def _link(self, number: int, link: Link) -> str:
        (ax, ay), (bx, by) = self._segments(link, 9)[0]
        length = math.dist((ax, ay), (bx, by))
        reach = min(_PITCH / 2 + 6, length + 4) / length
        head = svg.arrowhead(ax + (bx - ax) * reach, ay + (by - ay) * reach, bx - ax, by - ay, 9)
        return self._wire(number, link, self._path([link], 9), head)

    def _wire(self, number: int, key: Link | Attachment, line: str, head: str) -> str:
        wire = self.network.wires.get(key)
        if wire is None or not wire.nbytes:
            return svg.path(line, stroke=svg.HEAT[0], stroke_width=1)
        stroke, point = svg.path(line, stroke="currentColor", stroke_width=3.5), svg.path(head, fill="currentColor")
        colour = svg.heat(max(self._load(wire.busy) / (self.peak or 1), 1e-9))
        return svg.element("g", self._tip(self.name(key), wire), stroke, point, color=colour, data_link=number)

    def _tip(self, name: str, wire: Wire) -> str:
        return svg.tip(f"{name}: {bytes_text(wire.nbytes)}, busy {self._load(wire.busy):.0%} of the time")

    def _bank(self, number: int, place: Position) -> str:
        wire, hardware = self.network.banks[number], self.scene.study.mesh.hardware
        load, (x, y), parts = self._load(wire.busy), self._at(place), []
        width, height, name = float(_SIDE), 26.0, "DRAM"
        if place == HUB:
            x, y, width = self.width / 2, self.height - _MARGIN, max(self.width - 2 * (_MARGIN - _HALF), _SIDE)
            name = "DRAM, behind a shared cache" if hardware.cache_bytes and width > 150 else "DRAM"
        elif self.fabric.private:
            y, height = y + _HALF + 4, 8.0
        elif place in self._taken:
            for side, outward in enumerate((False, True)):
                at, ends = y + (5 if outward else -5), (_MARGIN + _HALF, x - _HALF)
                start, end = ends if outward else ends[::-1]
                key, head = len(self.links) + 2 * number + side, svg.arrowhead(end, at, end - start, 0, 9)
                line = f"M{start} {at}H{(start + end) / 2 + (4 if outward else -4)}"
                parts.append(self._wire(key, Attachment(0, number, outward), line, head))
            x = float(_MARGIN)
        left, bottom = x - width / 2, y + height / 2
        parts.append(svg.box(left, y - height / 2, width, height, _BANK, stroke="#b59f6f", rx=3))
        parts.append(svg.text(name, x, y + 2, 11.5) if height > 10 else "")
        full = width - 4
        parts.append(svg.box(left + 2, bottom - 6, full * load, 4, svg.HEAT[-2], data_bank=number, data_full=full))
        return svg.element("g", self._tip(f"DRAM bank {number}", wire), *parts)

    def _core(self, number: int, core: Core) -> str:
        (x, y), programs = self._at(self._places[core]), self.scene.launch.programs
        left, top, width, height = x - _HALF + 3, y - _HALF + 15, _SIDE - 6.0, (_SIDE - 17) / max(len(programs), 1)
        parts = [svg.box(x - _HALF, y - _HALF, _SIDE, _SIDE, "white", stroke=svg.FAINT, rx=4, class_="frame")]
        label = f"{core[0]},{core[1]}"
        parts.append(svg.text(label, x, y - _HALF + 12.5, 12 if len(label) < 5 else 11))
        for row in range(len(programs)):
            thread, start = number * len(programs) + row, left
            for state in STATES:
                spent = sum(t for one, t in self.scene.breakdown.by_thread[thread].items() if one.state == state)
                if (length := width * self._load(spent)) >= 0.1:
                    parts.append(svg.box(start, top + row * height, length, height - 1, svg.COLOURS[state]))
                    start += length
            parts.append(svg.box(left, top + row * height, width, height - 1, "none", data_thread=thread))
        return svg.element("g", svg.tip(f"core {core}"), *parts, data_core=number, class_="core")

    def _flow(self, number: int, flow: Flow, shown: Core | None) -> str:
        core, is_tree = flow.event.core, bool(flow.receivers)
        if not is_tree:
            path = self._path(flow.links, 9) if not self.on_hub else ""
            parts = [svg.path(path, stroke=svg.TREE, stroke_width=1.3, stroke_dasharray="3 3", fill="none")]
        else:
            x, y = self._at(self._places[core])
            ends = [self._at(self._places[receiver]) for receiver in flow.receivers if receiver != core]
            path = "".join(f"M{x} {y}L{a} {b}" for a, b in ends) if self.on_hub else self._path(flow.links, 0)
            parts = [svg.path(path, stroke=svg.TREE, stroke_width=3, fill="none")]
            parts += [self._halo(end, "none", 2) for end in ends]
            parts.append(self._halo((x, y), svg.TREE, 4))
        nbytes = bytes_text(sum(movement.nbytes for movement in flow.movements))
        visible = is_tree and shown is not None and shown in (core, *flow.receivers)
        tip = svg.tip(f"{transfer_text(flow.event.statement)}, by core {core}: {nbytes}")
        return svg.element("g", tip, *parts, data_flow=number, display=None if visible else "none")

    def _halo(self, at: Point, fill: str, margin: float, colour: str = svg.TREE) -> str:
        side = _SIDE + 2 * margin
        return svg.box(at[0] - side / 2, at[1] - side / 2, side, side, fill, stroke=colour, stroke_width=2, rx=6)

    def _busiest(self) -> str:
        """A mark on the link, or round the core or bank whose port it is."""
        key = self.busiest
        if key is None or self.on_hub or self.scene.culprits:
            return ""
        if isinstance(key, Attachment):
            place = self.fabric.banks[key.end] if isinstance(key.end, int) else self._places[key.end]
            mark = self._halo(self._at(place), "none", 6, svg.BUSIEST)
        else:
            mark = svg.path(self._path([key], 9), stroke=svg.BUSIEST, stroke_width=14, fill="none")
        return svg.element(
            "g", self._tip(f"the busiest, {self.name(key)}", self.network.wires[key]), mark, class_="busiest"
        )

    def _fault(self) -> str:
        culprits, parts = self.scene.culprits, []
        numbers: dict[Core, list[str]] = {}
        for number, site in enumerate(culprits, 1):
            numbers.setdefault(site.event.core, []).append(str(number))
            if site.waits_for:
                following = culprits[number % len(culprits)].event.core
                parts.append(self._arrow(site.event.core, following))
        for core, listed in numbers.items():
            (x, y), label = self._at(self._places[core]), svg.shortened(",".join(listed), 7)
            parts.append(self._halo((x, y), "none", 2, svg.FAULT))
            width = 12 + 6 * len(label)
            parts.append(svg.box(x + _HALF - width / 2, y - _HALF - 11, width, 18, svg.FAULT, rx=9))
            parts.append(svg.text(label, x + _HALF, y - _HALF + 2.5, 13, fill=svg.PALE, font_weight=700))
        return svg.element("g", *parts, class_="fault", pointer_events="none")

    def _arrow(self, source: Core, target: Core) -> str:
        if source == target:
            return ""
        (ax, ay), (bx, by) = self._at(self._places[source]), self._at(self._places[target])
        length = math.dist((ax, ay), (bx, by))
        u, v = (bx - ax) / length, (by - ay) / length
        inset, bend = _HALF + 2, 4 + (length - _PITCH) * 1.1
        ax, ay, bx, by = ax + u * inset - v * 8, ay + v * inset + u * 8, bx - u * inset - v * 8, by - v * inset + u * 8
        cx, cy = (ax + bx) / 2 - v * min(bend, 64), (ay + by) / 2 + u * min(bend, 64)
        curve = f"M{ax:.1f} {ay:.1f}Q{cx:.1f} {cy:.1f} {bx:.1f} {by:.1f}"
        line = svg.path(curve, stroke=svg.FAULT, stroke_width=2, fill="none")
        return line + svg.path(svg.arrowhead(bx + u, by + v, bx - cx, by - cy, 9), fill=svg.FAULT)

    def drawing(self, shown: Core | None, **attributes: object) -> str:
        """With the trees that reach the core `shown`. Every other flow is there too, but hidden."""
        used = set(self.cores)
        spare = [self._at(place) for core, place in self._places.items() if core not in used]
        banks = [(n, at) for n, at in enumerate(self.fabric.banks) if not self.fabric.private or at in self._taken]
        unused = svg.tip("an unused core")
        return svg.picture(
            self.width,
            self.height,
            self._busiest(),
            *(self._link(number, link) for number, link in enumerate(self.links)),
            *(svg.box(x - 12, y - 12, 24, 24, "#f8fafc", unused, stroke="#cbd5e1", rx=4) for x, y in spare),
            *(self._flow(number, flow, shown) for number, flow in enumerate(self.flows)),
            *(self._bank(number, place) for number, place in banks),
            *(self._core(number, core) for number, core in enumerate(self.cores)),
            self._fault(),
            **attributes,
        )

    def number_of(self, end: End) -> int:
        assert isinstance(end, tuple)
        return end[0] * self.scene.launch.grid[1] + end[1]
