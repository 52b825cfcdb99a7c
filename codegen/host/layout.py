"""Where a launch keeps things: control state in each core's frame, blocks in its data, and packed blocks in a cache."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.forwarding import ForwardedOutput
from corelane.codegen.host.records import FRAME, LINE, aligned
from corelane.codegen.host.references import Reference, TensorBlocks
from corelane.codegen.host.tiling import Packing
from corelane.codegen.llvm.builder import Module
from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

CACHE_BYTES = 72 << 20
_MOST_CACHED = 8192  # blocks of one tensor; each has a byte to clear at every launch


class Area:
    """Hands out offsets. Asking again with the same key gives the same one."""

    def __init__(self, unit: int, start: int = 0) -> None:
        self.size, self._unit = start, unit
        self._offsets: dict[Hashable, int] = {}

    def offset(self, key: Hashable, size: int = 8) -> int:
        if key not in self._offsets:
            self._offsets[key] = self.size
            self.size += aligned(size, self._unit)
        return self._offsets[key]


class Shelf(NamedTuple):
    """The cache's part for one tensor's packed blocks. Blocks past `capacity` are packed again at each use."""

    marks: int
    blocks: int
    capacity: int


RingPlan: TypeAlias = tuple[dict[ir.Ring, Reference], dict[ir.Ring, ForwardedOutput]]


def sites(launch: ir.Launch) -> list[ir.Stmt]:
    """Native code names a statement by its place in this list."""
    return list(walk.launch_statements(launch))


class LaunchLayout:
    """One launch's code generation. The areas grow as code asks for room."""

    def __init__(self, module: Module, cpu: Cpu, kernel: ir.Kernel, number: int, rings: RingPlan) -> None:
        self.module, self.cpu, self.kernel, self.number = module, cpu, kernel, number
        self.launch = kernel.launches[number]
        self.references, self.forwarded_outputs = rings
        self.notes: list[str] = []
        self.site = {statement: n for n, statement in enumerate(sites(self.launch))}
        self.frame, self.data, self.scratch = Area(8, FRAME.size), Area(LINE), Area(LINE)
        self.marks, self.cache = Area(LINE), Area(LINE)
        self.program = self.launch.programs[0]  # the one whose code is being made
        self.signatures: dict[object, int] = {}
        self.isolated = not any(map(walk.communicates, self.site))
        self.shelves = self._shelves()
        self._facts: dict[ir.Program, Facts] = {}

    def facts(self) -> Facts:
        """Those of the program whose code is being made."""
        if self.program not in self._facts:
            self._facts[self.program] = Facts.throughout(self.kernel, self.launch.grid, self.program.body)
        return self._facts[self.program]

    def _shelves(self) -> dict[Hashable, Shelf]:
        wanted: dict[tuple[TensorBlocks, tuple[Packing, tuple[int, ...]]], int] = {}
        for reference in self.references.values():
            if reference.packed:
                box = reference.source.region
                sizes = [ex.constant(size) for size in reference.source.tensor.shape]
                counts = [_MOST_CACHED if n is None else -(-n // e) for n, e in zip(sizes, box.extents, strict=True)]
                wanted[reference.source, reference.packed] = min(math.prod(counts), _MOST_CACHED)
        shelves: dict[Hashable, Shelf] = {}
        for done, (key, count) in enumerate(sorted(wanted.items(), key=lambda item: item[1] * item[0][1][0].nbytes)):
            size = key[1][0].nbytes
            capacity = min(count, (CACHE_BYTES - self.cache.size) // (len(wanted) - done) // size)
            shelves[key] = Shelf(self.marks.offset(key, capacity), self.cache.offset(key, capacity * size), capacity)
        return shelves
