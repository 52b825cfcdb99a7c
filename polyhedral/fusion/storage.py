"""Reuse of local memory between stages: rings and buffers that are alike become one."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from types import UnionType
from typing import cast

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.occupancy import Storage
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.machine import paging
from corelane.polyhedral.fusion.stages import Stage
from corelane.polyhedral.model.rates import Rates

_TOKENS, _TOKEN_BYTES = 2, 8  # rings by which the compute program takes part in handshakes, and the size of each
_DEEPEST = 32
_OWN_BYTES = 16 << 10  # for a GPU's back end: barriers, reductions, and small buffers that leave the registers


class Reuse(IntEnum):
    NOTHING = 0
    UNSHARED = 1  # a multicast needs its ring at the same slot on all its cores, so that ring is best left alone
    ALL = 2


def held_bytes(memories: Iterable[Storage], machine: Rates) -> int:
    return sum(paging.storage_bytes(each) if machine.mesh.tiled else each.nbytes for each in memories)


def room(machine: Rates) -> int:
    """A core's bytes, less the tokens, or what a chip needs for those, for code and for blocks of its own."""
    return machine.capacity - (2 * machine.hardware.reserved_bytes if machine.mesh.tiled else _TOKENS * _TOKEN_BYTES)


@dataclass(frozen=True)
class Allocation:
    final: dict[Storage, Storage]  # for each of the stages' rings and buffers
    machine: Rates
    bands: Sequence[Sequence[Storage]]  # the stages' own, by the cores that hold them

    @property
    def rings(self) -> list[ir.Ring]:
        return [each for each in dict.fromkeys(self.final.values()) if isinstance(each, ir.Ring)]

    @property
    def nbytes(self) -> int:
        return self._most(ir.Ring | ir.Buffer)

    def _most(self, kind: type | UnionType) -> int:
        held = ({self.final[each] for each in band if isinstance(each, kind)} for band in self.bands)
        return max((held_bytes(each, self.machine) for each in held), default=0)

    def obstacle(self, besides: int) -> str:
        """Why it does not fit a core that holds some more bytes, if it does not."""
        machine, rings = self.machine, self.rings
        if len(rings) + _TOKENS > (most := machine.mesh.max_rings or math.inf):
            return f"they would need {len(rings) + _TOKENS} circular buffers, and a core has {most}"
        limits = (self.nbytes + besides, room(machine)), (self._most(ir.Ring), machine.ring_capacity)
        return next((f"they would need {n:,} bytes of a core's {most:,}" for n, most in limits if n > most), "")

    def left_on_gpu(self, stages: Sequence[Stage]) -> int:
        """The bytes of a GPU's shared memory that are surely left, even if all products' operands are there."""
        products = walk.find([stage.bodies.get("compute", ()) for stage in stages], ir.Matmul)
        operands = {self.final[each] for each in walk.find([(s.a, s.b) for s in products], ir.Buffer)}
        return self.machine.ring_capacity - held_bytes([*self.rings, *operands], self.machine) - _OWN_BYTES

    def deepened(self, stages: Sequence[Stage], spare: int) -> Allocation:
        """With more slots for the fetcher, one for each ring in turn, as far as it has loads and `spare` bytes go."""
        loads = Counter[ir.Ring]()
        for ring, count in (each for stage in stages for each in _fetched(stage)):
            loads[cast(ir.Ring, self.final[ring])] += count
        grown = {ring: ring for ring in loads}
        for depth in range(1, _DEEPEST):
            for final, ring in grown.items():
                slot = held_bytes([replace(ring, depth=1)], self.machine)
                if ring.depth == depth < loads[final] and slot <= spare:
                    grown[final], spare = replace(ring, depth=depth + 1), spare - slot
        changed: dict[Storage, Storage] = dict(grown.items())
        return replace(self, final={old: changed.get(final, final) for old, final in self.final.items()})


def _fetched(stage: Stage) -> Iterator[tuple[ir.Ring, int]]:
    """The rings that its fetcher fills, each with the most blocks."""
    body = stage.bodies.get("fetch", ())
    facts = Facts.throughout(stage.kernel, stage.grid, body)
    for s, around in walk.nested(body):
        if isinstance(s, ir.Reserve):
            trips = (ex.cdiv(ex.sub(o.stop, o.start), o.step) for o, _ in around if isinstance(o, ir.For))
            yield s.slot.ring, math.prod(facts.interval(count)[1] for count in trips)


def allocate(stages: Sequence[Stage], reuse: Reuse, machine: Rates) -> Allocation:
    """Each stage leaves its rings empty, so the next may go on with any that has the same two ends."""
    keys: dict[Storage, object] = {}
    first: dict[object, Storage] = {}
    bands = defaultdict[int, list[Storage]](list)
    for stage in stages:
        taken = Counter[object]()
        for memory, kind in _kinds(stage, reuse):
            taken[kind] += 1
            bands[stage.top].append(memory)
            known = first.setdefault(keys.setdefault(memory, (kind, taken[kind])), memory)
            if isinstance(memory, ir.Ring) and isinstance(known, ir.Ring) and memory.depth > known.depth:
                first[keys[memory]] = replace(known, depth=memory.depth)
    return Allocation({memory: first[key] for memory, key in keys.items()}, machine, list(bands.values()))


def _kinds(stage: Stage, reuse: Reuse) -> Iterator[tuple[Storage, object]]:
    ends: dict[Storage, dict[object, None]] = {ring: {} for ring in stage.launch.rings}
    multicast: set[object] = set()
    for role, body in stage.bodies.items():
        ends |= {buffer: {role: None} for buffer in walk.find(body, ir.Buffer)}
        for s in walk.statements(body):
            if isinstance(s, ir.Reserve | ir.Wait):
                ends[s.slot.ring][role, type(s)] = None
            elif isinstance(s, ir.SharedLoad) and reuse < Reuse.ALL:
                multicast.add(walk.storage(s.dst.memory))
    for memory, users in ends.items():
        is_alone = reuse is Reuse.NOTHING or memory in multicast
        yield memory, memory if is_alone else (memory.dtype, memory.shape, memory.space, frozenset(users))
