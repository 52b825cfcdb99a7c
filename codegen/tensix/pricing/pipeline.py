"""The time of planned statements on a core's processors, which work on successive steps at once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from math import prod

from corelane.codegen.tensix import products, steps
from corelane.codegen.tensix.layout import TILE, page_bytes
from corelane.codegen.tensix.pricing.counting import Typical
from corelane.codegen.tensix.pricing.tally import ITERATION, Count, Tally
from corelane.codegen.tensix.steps import Gather, Multiply, Page, Source
from corelane.codegen.tensix.threads import through_srca
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, float32

# The Tensix unit's cycles, from measurements of Blackhole: `python benchmarks/own_code.py --silicon`.
UNPACK, UNPACK_TO_DST, MOVE_TO_DST = 55.4, 126.6, 21.4  # a tile
UNPACKED_BYTES = 73.6  # in a cycle
PHASE, PRODUCTS = 16.2, 18.6  # each pass over a pair of tiles, and to start a series of them
_PACK, _PACKED_BYTES = 18.4, 164.0

_HANDOVER = 20  # for one processor to see that another has finished
_FOLLOWED = 3  # the iterations of a loop after which each takes as long as the last


def packing(dtype: DType) -> float:
    """The packer takes no less for a block float than for bfloat16."""
    return _PACK + max(page_bytes(dtype), 2 * TILE * TILE) / _PACKED_BYTES


def serial(body: Sequence[ir.Stmt], count: Callable[[ir.Stmt], Count], typical: Typical) -> Count:
    """On one processor. A branch counts as its longer side, unless the other copies a whole box."""
    cycles = trips = 0.0
    for s in body:
        sides = [serial(inner, count, typical) for inner in walk.bodies(s)]
        if isinstance(s, ir.For | ir.While):
            times = typical.iterations(s)
            own = Count((sides[0].cycles + ITERATION) * times, sides[0].trips * times)
        else:
            boxed = isinstance(s, ir.If) and any(isinstance(inner, ir.Copy) for inner in s.then)
            parts = count(s), sides[0] if boxed else max(sides, default=Count())
            own = Count(*map(sum, zip(*parts, strict=True)))
        cycles, trips = cycles + own.cycles, trips + own.trips
    return Count(cycles, trips)


class Pipeline:
    """The clocks of the unpack, math and pack processors, while no ring holds them up."""

    def __init__(self, tallies: Sequence[Tally], typical: Typical) -> None:
        self._counts, self._typical = [tally.counts for tally in tallies], typical
        self._scalar: dict[ir.Stmt, list[float]] = {}
        self._reset()

    def _reset(self) -> None:
        self.unpack = self.math = self.pack = 0.0
        self._packed = [0.0, 0.0]  # when the last two steps gave up their Dst
        self._was_wide = False
        self._written: dict[object, float] = {}

    def idle(self) -> Pipeline:
        """Another, with nothing under way."""
        other = copy(self)
        other._reset()
        return other

    @property
    def clock(self) -> float:
        return max(self.unpack, self.math, self.pack)

    def cycles(self, part: Hashable) -> list[float]:
        """Each processor's own."""
        return [counts.get(part, Count()).cycles for counts in self._counts]

    def executions(self, around: Sequence[ir.Stmt]) -> float:
        """Of a statement inside these."""
        return prod(self._typical.iterations(s) for s in around if isinstance(s, ir.For | ir.While))

    def run(self, body: Sequence[ir.Stmt]) -> None:
        for s in body:
            if not walk.bodies(s):
                self._statement(s)
            elif s in self._scalar or not any(isinstance(x, ir.TargetStatement) for x in walk.statements([s])):
                self._advance(*self._scalar_cycles(s))
            elif isinstance(s, ir.For | ir.While):
                self._loop(s.body, self._typical.iterations(s))
            else:
                self.run(max(walk.bodies(s), key=self.latency))

    def latency(self, body: Sequence[ir.Stmt]) -> float:
        (other := self.idle()).run(body)
        return other.clock

    def _scalar_cycles(self, s: ir.Stmt) -> list[float]:
        if s not in self._scalar:
            counted = (serial([s], lambda x, c=c: c.get(x, Count()), self._typical) for c in self._counts)  # type: ignore[misc]
            self._scalar[s] = [count.cycles for count in counted]
            if isinstance(s, ir.If) and s.condition == steps.ON_UNPACKER:
                self._scalar[s][1:] = 0.0, 0.0
        return self._scalar[s]

    def _advance(self, unpack: float, math: float, pack: float) -> None:
        self.unpack, self.math, self.pack = self.unpack + unpack, self.math + math, self.pack + pack

    def _loop(self, body: ir.Body, times: float) -> None:
        """Steps alternate between the halves of Dst, so the rate is taken over two iterations."""
        clocks = [self.clock]
        for _ in range(min(round(times), _FOLLOWED + 1)):
            self.run(body)
            self._advance(ITERATION, ITERATION, ITERATION)
            clocks.append(self.clock)
        if (left := times - _FOLLOWED - 1) > 0:
            more = (clocks[-1] - clocks[-3]) / 2 * left
            self._advance(more, more, more)
            self._packed = [time + more for time in self._packed]
            self._written = {storage: time + more * (time > clocks[0]) for storage, time in self._written.items()}

    def _statement(self, s: ir.Statement) -> None:
        unpack, math, pack = self.cycles(s)
        match s:
            case steps.Open():
                return self._open(s, unpack, math, pack)
            case Multiply():
                return self._multiply(s, unpack, math)
            case steps.Close():
                return self._close(s, unpack, math, pack)
            case steps.Barrier():
                self.unpack = self.math = self.pack = self.clock + _HANDOVER
            case steps.Fence():
                self._await([walk.storage(memory) for memory in s.memories])
            case ir.Pop():
                self._await([s.ring])
        self._advance(unpack, math, pack)

    def _await(self, storages: Sequence[object]) -> None:
        self.unpack = max([self.unpack, *(self._written.get(storage, 0.0) for storage in storages)])

    def _unpacking(self, source: Source) -> float:
        return UNPACK if through_srca(source) else UNPACK_TO_DST

    def _open(self, s: steps.Open, unpack: float, math: float, pack: float) -> None:
        """The unpacker can gather a page, or fill SrcA, before Dst is free."""
        free, self._was_wide = self._packed[s.wide or self._was_wide], s.wide
        fetched = [source for source in s.sources if isinstance(source, Page | Gather)]
        self._advance(0 if fetched else unpack, 0, pack)
        self.math = max(self.math, free) + math
        for source in fetched:
            self.unpack += unpack / len(fetched) + self.cycles(id(source))[0] * isinstance(source, Gather)
            self.unpack = max(self.unpack, 0 if through_srca(source) and source is fetched[0] else free)
            self.unpack += self._unpacking(source)
        if fetched:
            self.math = max(self.math, self.unpack + (MOVE_TO_DST if through_srca(fetched[-1]) else _HANDOVER))

    def _multiply(self, s: Multiply, unpack: float, math: float) -> None:
        rows, columns, inner = -(-s.a.shape[0] // TILE), -(-s.b.shape[1] // TILE), products.inner_tiles(s)
        fetching = products.fetched_bytes(rows, columns, s.a, s.b) * inner / UNPACKED_BYTES
        count, first = rows * columns * inner, page_bytes(s.b.dtype) / UNPACKED_BYTES
        each = max(PHASE * s.phases * count, fetching, unpack, math) / count
        self.math = max(self.math, self.unpack + first) + PRODUCTS + each * count
        self.unpack = self.math - each

    def _close(self, s: steps.Close, unpack: float, math: float, pack: float) -> None:
        self._advance(unpack, math, 0)
        self.pack = max(self.pack, self.math + _HANDOVER) + pack
        for sink in s.sinks:
            self.pack += (
                packing(sink.memory.dtype) if isinstance(sink, Page) else packing(float32) + self.cycles(id(sink))[2]
            )
        self._packed = [self._packed[1], self.pack + _HANDOVER]
        self._written |= {walk.storage(sink.memory): self._packed[1] for sink in s.sinks}
