"""Discrete-event simulation of packets in a machine's links and memory banks.

Packets are wormhole-routed: each takes the lanes of its route in order, keeps those it has while it waits for the next,
and frees them all when its tail has passed. That rule, and no fitted table, is what makes congestion. To save time, a
train of packets between two points moves as at most four bursts.

Two tori have the routers that Tenstorrent's ISA documentation describes. Replies have two lanes of their own on each
link, a packet keeps its side of the dateline into its target, and a bank that is slow to take a write stalls its path.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from corelane.dataflow.machine.fabric import HUB, Core, Fabric, Link
from corelane.dataflow.machine.mesh import Mesh

End: TypeAlias = Core | int
"""A core, or a bank of main memory by its number."""

_BURSTS = 4
_SHORT_WRITE = 128
_REPLY_LANES = 2
_BUFFERED = 16  # the flits that a lane holds in a router, off the links


class Attachment(NamedTuple):
    """Where a core or a bank joins a network."""

    network: int
    end: End
    outward: bool


@dataclass(slots=True, eq=False)
class Wire:
    """A link, port or bank: it carries one thing at a time."""

    free: float = 0.0
    busy: float = 0.0
    nbytes: int = 0
    slowdown: float = 1.0


@dataclass(slots=True, eq=False)
class _Lane:
    """Alike virtual channels of a wire. A burst keeps one from when its head gets there until its tail has passed."""

    room: int
    last: _Burst | None = None  # the latest to take one
    issued: float = 0.0  # of a source's: when its processor can have issued all of that one
    waiting: deque[_Burst] = field(default_factory=deque)


@dataclass(slots=True, eq=False)
class LinkPath:
    source: End
    targets: tuple[End, ...]
    links: list[Link]
    lanes: list[_Lane]
    wires: list[Wire]
    hops: int  # to the farthest target
    round_trip: int


@dataclass(slots=True, eq=False)
class Flight:
    """A transfer under way. `done` gets the time at which its last part is known to be complete."""

    done: Callable[[float], None]
    parts: int = 0
    end: float = 0.0


@dataclass(slots=True, eq=False)
class _Burst:
    flight: Flight
    route: LinkPath
    nbytes: int
    length: float  # the cycles for which it uses each wire
    hold: float  # the cycles for which it keeps its lanes, if nothing is in its way
    tail: float  # from then until it is known to be complete
    is_reply: bool = False
    issuing: float = 0.0  # the cycles that its processor takes over it, where that cannot run ahead of the network
    buffered: float = math.inf  # the cycles by which its bank may lag before it holds the burst up
    bank: Wire | None = None
    service: float = 0.0  # the bank's cycles
    taken: int = 0  # how many of the route's lanes it has
    crossed: bool = False  # it waited for traffic that goes elsewhere


class Network:
    """Start transfers in any order, none of them earlier than the last that has completed, and call `run`."""

    def __init__(self, mesh: Mesh) -> None:
        hardware = mesh.hardware
        self.fabric, self.timing = mesh.fabric, hardware.timing
        self.link_rate, self.packet = hardware.link_rate, hardware.packet_bytes
        self.banks = [Wire() for _ in self.fabric.banks]
        # Private memories come with their cores, so a smaller grid has less of the chip's rate.
        sharers = hardware.cores if hardware.private_dram else len(self.banks)
        self.bank_rate = hardware.dram_rate / sharers if hardware.dram_rate else math.inf
        self.wires: defaultdict[Link | Attachment, Wire] = defaultdict(Wire)
        for link in () if self.fabric.is_regular else self.fabric.links():
            self.wires[link].slowdown = self.fabric.slowdown(link)
        self.passages: list[tuple[LinkPath, float, float, float]] = []  # each burst's start, end and cycles on a wire
        self.services: defaultdict[Wire, list[tuple[float, float]]] = defaultdict(list)  # when each bank is busy
        self._is_torus = self.fabric.topology == "dual_torus"
        self._lanes: dict[tuple[tuple[Link | Attachment, int], bool], _Lane] = {}
        self._routes: dict[tuple[End, tuple[End, ...], int, bool], LinkPath] = {}
        self._agenda: list[tuple[float, int, Callable[[float, Any], None], Any]] = []
        self._order = itertools.count()

    def run(self) -> None:
        agenda = self._agenda
        while agenda:
            time, _, action, subject = heapq.heappop(agenda)
            action(time, subject)

    def at(self, time: float, action: Callable[[float, Any], None], subject: object) -> None:
        heapq.heappush(self._agenda, (time, next(self._order), action, subject))

    # Starting transfers. Each method returns the time at which the processor has issued its last request.

    def packets(self, nbytes: int) -> tuple[int, int]:
        """How many packets a contiguous transfer takes, and their size."""
        count = -(-nbytes // self.packet) if self.packet and nbytes else 1
        return count, -(-nbytes // count)

    def unicast(
        self,
        time: float,
        flight: Flight,
        core: Core,
        legs: Sequence[tuple[End, int]],
        size: int,
        network: int,
        *,
        reading: bool,
        gap: float,
        cached: bool = False,
    ) -> float:
        """Packets of `size` bytes between a core and several ends in turn, `gap` cycles apart. Each leg has a count."""
        timing, wire_time = self.timing, self._wire_time(size)
        least = timing.dram_read if reading else timing.dram_short_write * (size < _SHORT_WRITE)
        bank_time = max(size / (self.bank_rate * timing.dram_efficiency), least)
        parts = min(_BURSTS, self.packets(size * max(count for _, count in legs))[0])
        for part in range(parts):
            for end, total in legs:
                count = total * (part + 1) // parts - total * part // parts
                if not count:
                    continue
                route = self.route(end, (core,), network, True) if reading else self.route(core, (end,), network)
                length = count * wire_time if route.wires else 0.0
                burst = _Burst(flight, route, count * size, length, length, timing.transfer, reading)
                if self._is_torus and not reading and wire_time:
                    burst.issuing, burst.buffered = count * gap, count * _BUFFERED * bank_time / wire_time
                if isinstance(end, int) and not cached:
                    burst.bank, burst.service = self.banks[end], count * bank_time
                    burst.tail += timing.dram
                # Requests that come more slowly than they are served leave the wires free until the last moment.
                ready = time + gap + (count - 1) * max(gap - max(length, burst.service * reading) / count, 0)
                request = timing.hop * (route.round_trip - route.hops) * reading
                burst.tail += timing.hop * route.round_trip - request
                flight.parts += 1
                self.at(ready + request, self._fetch if reading and burst.bank else self._advance, burst)
                time += count * gap
        return time

    def multicast(
        self,
        time: float,
        flight: Flight,
        core: Core,
        targets: tuple[Core, ...],
        count: int,
        size: int,
        network: int,
        *,
        linked: bool = True,
    ) -> float:
        """Packets to several cores at once. Linked packets reserve their path once, and others each for itself."""
        timing, route, wire_time = self.timing, self.route(core, targets, network), self._wire_time(size)
        reserve = timing.multicast * route.hops
        # Every receiver acknowledges every packet, a flit each, through the port that the sender's own copy uses.
        returning = len(targets) * (self.link_rate is not None) + wire_time * (core in targets)
        each = max(wire_time + reserve * (not linked), returning, timing.issue)
        parts = 1 if linked else min(_BURSTS, count)
        for part in range(parts):
            packets = count * (part + 1) // parts - count * part // parts
            hold = reserve + wire_time + (packets - 1) * each
            tail = timing.transfer + timing.hop * route.round_trip
            flight.parts += 1
            burst = _Burst(flight, route, packets * size, packets * wire_time, hold, tail)
            self.at(time + timing.issue, self._advance, burst)
        return time + count * timing.issue

    def signal_delay(self, source: Core, target: Core, network: int) -> float:
        """How long one word takes. Words are too small to be worth queueing."""
        if source == target:
            return 0.0
        return self.timing.transfer / 2 + self.timing.hop * self.route(source, (target,), network).hops

    def _wire_time(self, size: int) -> float:
        if self.link_rate is None:
            return 0.0
        return (math.ceil(size / self.link_rate) + 1) / self.timing.link_efficiency  # a header leads the data

    # Routes.

    def route(self, source: End, targets: tuple[End, ...], network: int, is_reply: bool = False) -> LinkPath:
        key = source, targets, network, (apart := is_reply and self._is_torus)
        if (route := self._routes.get(key)) is None:
            links, names, hops, round_trip = _plan(self.fabric, source, targets, network)
            lanes = [self._lane(name, apart, is_source=not n) for n, name in enumerate(names)]
            wires = [self.wires[wire] for wire, _ in names]
            route = self._routes[key] = LinkPath(source, targets, links, lanes, wires, hops, round_trip)
        return route

    def _lane(self, name: tuple[Link | Attachment, int], is_reply: bool, is_source: bool) -> _Lane:
        """A source sends its replies in order."""
        if (lane := self._lanes.get((name, is_reply))) is None:
            lane = self._lanes[name, is_reply] = _Lane(_REPLY_LANES if is_reply and not is_source else 1)
        return lane

    # A burst's life.

    def _fetch(self, time: float, burst: _Burst) -> None:
        self.at(max(self._serve(time, burst) - burst.length, time), self._advance, burst)
        burst.bank = None

    def _serve(self, time: float, burst: _Burst) -> float:
        bank = burst.bank
        assert bank is not None
        bank.free = max(bank.free, time) + burst.service
        self.services[bank].append((bank.free - burst.service, bank.free))
        bank.busy += burst.service
        bank.nbytes += burst.nbytes
        return bank.free

    def _advance(self, time: float, burst: _Burst) -> None:
        route = burst.route
        lanes = route.lanes
        for taken in range(burst.taken, len(lanes)):
            lane = lanes[taken]
            if not lane.room:
                burst.taken = taken + 1
                if taken and not burst.is_reply and lane.last and lane.last.route.targets != route.targets:
                    burst.crossed = True
                lane.waiting.append(burst)
                return
            lane.room, lane.last = lane.room - 1, burst
            if not taken:
                lane.issued = time + burst.issuing
        length = burst.length / self.timing.blocked_efficiency if burst.crossed else burst.length
        end, nbytes = time + burst.hold, burst.nbytes
        for wire in route.wires:
            free = wire.free = (wire.free if wire.free > time else time) + length * wire.slowdown
            wire.busy += length * wire.slowdown
            wire.nbytes += nbytes
            if free > end:
                end = free
        self.passages.append((route, time, end, length))
        if burst.bank is not None:
            served = self._serve(time, burst)
            end = max(end, served - burst.buffered)
            burst.tail += max(served - end, 0)
        self.at(end, self._finish, burst)

    def _finish(self, time: float, burst: _Burst) -> None:
        for lane in reversed(burst.route.lanes):
            if not lane.waiting:
                lane.room += 1
                continue
            following = lane.last = lane.waiting.popleft()
            start = time
            if following.taken == 1 and following.issuing:
                start = max(time, lane.issued)
                lane.issued = start + following.issuing
            if start > time:
                self.at(start, self._advance, following)
            else:
                self._advance(time, following)
        flight = burst.flight
        flight.end = max(flight.end, time + burst.tail)
        flight.parts -= 1
        if not flight.parts:
            flight.done(flight.end)


@lru_cache(maxsize=1 << 14)
def _plan(
    fabric: Fabric, source: End, targets: tuple[End, ...], network: int
) -> tuple[list[Link], list[tuple[Link | Attachment, int]], int, int]:
    """A route's links, its lanes in the order of taking, its hops and those of its round trip."""
    start, *ends = (fabric.banks[end] if isinstance(end, int) else fabric.place[end] for end in (source, *targets))
    if fabric.private and (isinstance(source, int) or isinstance(targets[0], int)) and ends == [start]:
        return [], [], 0, 0
    ways = fabric.branches(start, ends, network)
    links = list(dict.fromkeys(link for way in ways.values() for link in way))
    exits = [Attachment(network, target, False) for target, end in zip(targets, ends, strict=True) if end != HUB]
    lanes: list[tuple[Link | Attachment, int]] = [(Attachment(network, source, True), 0)] if start != HUB else []
    if len(targets) == 1 and links == fabric.usual_route(start, ends[0], network):
        lanes += _dateline_lanes(links)
        lanes += [(port, lanes[-1][1] if fabric.topology == "dual_torus" else 0) for port in exits]
    else:  # multicasts and detours have lanes of their own, taken in one order so that none waits in a circle
        lanes += [(link, 2) for link in sorted(links)] + [(port, 2) for port in sorted(exits)]
    round_trip = max(len(way) + len(fabric.route(end, start, network)) for end, way in ways.items())
    return links, lanes, max(map(len, ways.values())), round_trip


def _dateline_lanes(links: Sequence[Link]) -> list[tuple[Link, int]]:
    """A packet changes lane where a ring wraps around, or the packets on that ring could all wait for each other."""
    lanes, lane, along_row = [], 0, None
    for link in links:
        network, source, destination = link
        if (source[0] == destination[0]) != along_row:
            lane, along_row = 0, source[0] == destination[0]
        if (destination < source) != bool(network):
            lane = 1
        lanes.append((link, lane))
    return lanes
