"""A mesh as the search for a mapping sees it: a few rates, and the load that reading puts on its links."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.cost import CoreCosts
from corelane.dataflow.machine.fabric import Link
from corelane.dataflow.machine.mesh import Mesh

# A GPU's shared memory holds the rings, and what is beyond it spills to main memory. Buffers are registers.
_CONTROL_BYTES = 1 << 10  # of it go to barriers and counters
_EPILOGUE_BYTES = 16 << 10
_CROWDED_SHARE, _MOST_CROWDED = 0.885, 8  # several blocks on a multiprocessor leave room for their own overheads


class Rates:
    """Rates are for a cycle. Where the description lacks one, a round figure stands in."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.hardware = mesh, mesh.hardware
        self.capacity = mesh.memories[0][1]
        # Without links between cores there is no multicast, and the cache in front of main memory does the sharing.
        self.shares_by_cache = not mesh.multicast
        # A cache keeps a tile that is read again as well as a ring could.
        self.has_caches = self.shares_by_cache or mesh.private_caches
        self.oversubscribes = mesh.shared_bytes > 0  # the grid may have any size, and cores take turns
        self.ring_capacity = mesh.shared_bytes - _CONTROL_BYTES if self.oversubscribes else self.capacity
        self.cores = mesh.grid[0] * mesh.grid[1]
        self.link_rate = self.hardware.link_rate or 32.0
        self.dram_rate = self.hardware.dram_rate or 256.0
        if self.shares_by_cache and mesh.description is None:
            self.dram_rate = 4.0 * self.cores  # the generic rates, in a GPU's proportions
        if mesh.private_dram:
            self.dram_rate = max(self.dram_rate, self.link_rate)
        self._vector, matrix = self.hardware.vector or 32.0, self.hardware.matrix or {"fp32": 1024.0}
        self._costs = CoreCosts(replace(self.hardware, vector=self._vector, matrix=matrix), self.hardware.passes)
        self._route = cache(lambda *ends: mesh.fabric.route(*ends))
        self._loads: dict[object, Counter[Link]] = {}

    def staging_room(self, body: ir.Body) -> int:
        """The bytes that boxes of element accesses may take. On a GPU, a matmul's operands need them more."""
        if self.oversubscribes and any(isinstance(s, ir.Matmul) for s in walk.statements(body)):
            return _EPILOGUE_BYTES
        return min(self.capacity - sum(buffer.nbytes for buffer in walk.find(body, ir.Buffer)), self.ring_capacity) // 2

    def crowded_grid(self, nbytes: int) -> tuple[int, int]:
        """A GPU hides the latency of small blocks by running several on each multiprocessor."""
        fitting = int(_CROWDED_SHARE * self.ring_capacity) // max(nbytes, 1)
        return max(1, min(fitting, _MOST_CROWDED)), self.cores

    def cycles(self, statement: ir.Stmt) -> float:
        """How long a core takes at its peak rates for a statement, or for one element of a Map.

        Moving a box or an element of a tensor gets a small weight, so that a block that does only that has one.
        """
        move = 1 / self._vector / 4
        match statement:
            case ir.Matmul() | ir.Reduce() | ir.Scan() | ir.Store() | ir.Atomic() | ir.Assign():
                return self._costs.element(statement).ideal or move * bool(walk.find(statement, ir.Tensor))
            case ir.Copy():
                return move * math.prod(statement.src.shape)
        return 0.0

    def link_loads(self, grid: tuple[int, int], group: tuple[int, int], writing: bool = False) -> Counter[Link]:
        """The share of some traffic that each link carries, when groups of this shape make equal parts of it.

        Tensors are spread over all the banks. A core on the diagonal reads, and multicasts to the others.
        """
        key = grid, group, writing
        if key not in self._loads:
            fabric, loads = self.mesh.fabric, Counter[Link]()
            firsts = list(product(range(0, grid[0], group[0]), range(0, grid[1], group[1])))
            step = math.ceil(len(firsts) * len(fabric.banks) / 256)  # a large mesh is sampled
            network = fabric.networks - 1 if writing else 0
            for n, (row, column) in enumerate(firsts):
                sender = fabric.place[row + column // group[1] % group[0], column + row // group[0] % group[1]]
                banks = fabric.banks[n % step :: step] or fabric.banks[:1]
                for bank in banks:
                    for link in self._route(*((sender, bank) if writing else (bank, sender)), network):
                        loads[link] += 1 / len(firsts) / len(banks)  # type: ignore[assignment]
                members = product(range(row, row + group[0]), range(column, column + group[1]))
                routes = (self._route(sender, fabric.place[core], 0) for core in members)
                for link in dict.fromkeys(link for route in routes for link in route):
                    loads[link] += 1 / len(firsts)  # type: ignore[assignment]
            self._loads[key] = loads
        return self._loads[key]
