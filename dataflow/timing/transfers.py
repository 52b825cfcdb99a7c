"""Turns a trace's copies, sends and shared loads into traffic on the network."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir.sharding import is_local
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.stepping.events import BoxAccess, Core, Event
from corelane.dataflow.timing.code import Requests
from corelane.dataflow.timing.network import End, Flight, Network

_TILE = 32  # a tensor lies in pages of 32 x 32 elements, interleaved over the banks

Done = Callable[[float], None]


@dataclass(slots=True, eq=False)
class Movement:
    """One block on its way. One side is a single core; the other may be several cores, or banks."""

    event: Event
    sources: tuple[End, ...]
    targets: tuple[End, ...]
    network: int
    nbytes: int
    start: float
    end: float = math.inf


@lru_cache(maxsize=4096)
def _interleaved(first: int, stride: int, rows: int, columns: int, banks: int) -> tuple[tuple[End, int], ...]:
    counts: Counter[End] = Counter()
    for row in range(min(rows, banks)):
        for column in range(min(columns, banks)):
            times = len(range(row, rows, banks)) * len(range(column, columns, banks))
            counts[(first + row * stride + column) % banks] += times
    return tuple(counts.items())


def pages(access: BoxAccess, nbytes: int, banks: int) -> tuple[tuple[End, int], ...]:
    """How many of a block's pages each bank has."""
    *_, top, left = 0, 0, *access.origin
    *_, width = 1, *access.bounds
    *_, height, length = 1, 1, *access.extents
    count, stride = -(-nbytes // access.memory.dtype.nbytes(_TILE * _TILE)), -(-width // _TILE)
    columns = min(length // _TILE, count) if min(height, length) >= _TILE else count
    first = top // _TILE * stride + left // _TILE + sum(access.origin[:-2])
    return _interleaved(first % banks, stride % banks, count // columns, columns, banks)


def _networks(launch: ir.Launch, count: int) -> dict[ir.Program, int]:
    """Each data mover has a network to itself, and the one that reads main memory has the first, which suits reads."""
    ranked = sorted(launch.programs, key=lambda p: (p.role == "compute", not effects.tensors(effects.read(p.body))))
    return {program: number % count for number, program in enumerate(ranked)}


class TransferModel:
    """Each method starts a transfer, calls `done` with its end, and returns when the processor is free again.

    Without a back end's `requests`, a block goes in as few packets as it can, which are issued as the vendor's are.
    """

    def __init__(self, launch: ir.Launch, mesh: Mesh, networks: Mapping[ir.Stmt, int]) -> None:
        self.network, self.mesh, self.timing = Network(mesh), mesh, mesh.hardware.timing
        self._usual_networks, self._networks = _networks(launch, mesh.fabric.networks), networks
        self.movements: list[Movement] = []
        self.read = self.written = self.cache_hits = 0
        self._own_bank = {core: number for number, core in enumerate(mesh.fabric.place)} if mesh.fabric.private else {}
        self._cache: OrderedDict[object, int] = OrderedDict()
        self._cache_left = mesh.cache_bytes or mesh.hardware.cache_bytes or 0
        self._has_cache = self._cache_left > 0

    def _flight(self, movement: Movement, done: Done) -> Flight:
        def landed(time: float) -> None:
            movement.end = time
            done(time)

        self.movements.append(movement)
        return Flight(landed)

    def _network(self, event: Event) -> int:
        return self._networks.get(event.statement, self._usual_networks[event.program])

    def _packets(self, event: Event, nbytes: int, end: End, requests: Requests | None) -> tuple[int, int, float]:
        """How many, of what size, and how many cycles apart."""
        count, size = self.network.packets(requests.nbytes if requests else nbytes)
        if requests is None:
            return count, size, self.timing.issue
        count = max(count, requests.packets)
        return count, -(-requests.nbytes // count), self._issuing(event, end, requests) / count

    def _issuing(self, event: Event, end: End, requests: Requests) -> float:
        return requests.cycles + (requests.trips and requests.trips * self.round_trip(event, end))

    def tensor(
        self,
        time: float,
        event: Event,
        access: BoxAccess,
        nbytes: int,
        reading: bool,
        done: Done,
        requests: Requests | None = None,
    ) -> float:
        """To or from main memory, or the shard in a core's local memory."""
        if not nbytes:  # all overhang
            done(time := time + (requests.cycles if requests else 0))
            return time
        if not is_local(access.memory):
            return self._dram(time, event, access, nbytes, reading, done, requests)
        core, owner, network = event.core, (access.origin[0], access.origin[1]), self._network(event)
        if owner == core:
            return self.within_core(time, event, done, requests)
        source, target = (owner, core) if reading else (core, owner)
        flight = self._flight(Movement(event, (source,), (target,), network, nbytes, time), done)
        count, size, gap = self._packets(event, nbytes, owner, requests)
        return self.network.unicast(time, flight, core, [(owner, count)], size, network, reading=reading, gap=gap)

    def _dram(
        self,
        time: float,
        event: Event,
        access: BoxAccess,
        nbytes: int,
        reading: bool,
        done: Done,
        requests: Requests | None,
    ) -> float:
        core, network, banks = event.core, self._network(event), len(self.network.banks)
        legs: Sequence[tuple[End, int]]
        if self._own_bank or banks == 1:
            legs = [(self._own_bank.get(core, 0), self.network.packets(nbytes)[0])]
        else:
            legs = pages(access, nbytes, banks)
        cached = self._has_cache and self._was_cached(access, nbytes) and reading
        self.cache_hits += nbytes * cached
        self.read += nbytes * (reading and not cached)
        self.written += nbytes * (not reading)
        ends = tuple([end for end, _ in legs])
        sources, targets = (ends, (core,)) if reading else ((core,), ends)
        flight = self._flight(Movement(event, sources, targets, network, nbytes, time), done)
        count, gap = sum(count for _, count in legs), self.timing.issue + self.timing.interleave
        if requests is not None:
            if (each := requests.packets // count) > 1:
                legs, count = [(end, share * each) for end, share in legs], count * each
            nbytes, gap = max(requests.nbytes, nbytes), self._issuing(event, ends[0], requests) / count
        size = -(-nbytes // count)
        return self.network.unicast(time, flight, core, legs, size, network, reading=reading, gap=gap, cached=cached)

    def _was_cached(self, access: BoxAccess, nbytes: int) -> bool:
        """Touch a block in the shared cache, which keeps the most recently used."""
        key = (access.memory, access.origin, access.extents) if access.exact else object()
        if key in self._cache:
            self._cache.move_to_end(key)
            return True
        self._cache[key] = nbytes
        self._cache_left -= nbytes
        while self._cache_left < 0:
            self._cache_left += self._cache.popitem(last=False)[1]
        return False

    def to_cores(
        self, time: float, event: Event, targets: Sequence[Core], done: Done, requests: Requests | None = None
    ) -> float:
        """From the event's own core."""
        if not targets or not event.nbytes:
            done(time)
            return time
        core, network, ends = event.core, self._network(event), tuple(targets)
        flight = self._flight(Movement(event, (core,), ends, network, event.nbytes, time), done)
        count, size, gap = self._packets(event, event.nbytes, ends[-1], requests)
        if len(ends) > 1 and self.mesh.multicast:
            if requests is not None:  # it cannot end before its last packet has been issued
                if not requests.is_linked:  # and then each packet waits for the one before
                    gap += self.round_trip(event, ends[-1]) * (count - 1) / count
                time += max(gap * count - size * (count - 1) / (self.network.link_rate or math.inf), gap)
            return self.network.multicast(time, flight, core, ends, count, size, network)
        legs = [(end, count) for end in ends]
        return self.network.unicast(time, flight, core, legs, size, network, reading=False, gap=gap)

    def within_core(self, time: float, event: Event, done: Done, requests: Requests | None = None) -> float:
        rate = self.network.link_rate or math.inf
        if requests is None:
            done((issued := time + self.timing.issue) + event.nbytes / rate)
            return issued
        issued = time + self._issuing(event, event.core, requests)
        done(max(issued, time + requests.nbytes / rate) + self.timing.transfer)
        return issued

    def signal_delay(self, sender: Event, target: Core) -> float:
        return self.network.signal_delay(sender.core, target, self._network(sender))

    def round_trip(self, event: Event, end: End) -> float:
        """How long a short request takes to be answered."""
        hops = self.network.route(event.core, (end,), self._network(event)).round_trip
        return self.timing.transfer + self.timing.hop * hops + self.timing.dram * isinstance(end, int)
