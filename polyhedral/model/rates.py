"""A mesh as the search for a mapping sees it: a few rates and delays."""

from __future__ import annotations

import math
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.cost import CoreCosts
from corelane.dataflow.machine.mesh import Mesh
from corelane.polyhedral.model import pages
from corelane.polyhedral.model.routes import Routes, Tree

# A GPU's shared memory holds the rings, and what is beyond it spills to main memory. Buffers are registers.
_CONTROL_BYTES = 1 << 10  # of it go to barriers and counters
_EPILOGUE_BYTES = 16 << 10
_CROWDED_SHARE, _MOST_CROWDED = 0.885, 8  # several blocks on a multiprocessor leave room for their own overheads
_HOST_THREADS = 16
PLACED_ROOM = 512 << 10
_HANDOVER, _SLOW_COPY = 2000, 4  # a message through memory takes about 2 us, and on a GPU few threads copy it


class Rates:
    """Rates are for a cycle. Where the description lacks one, a round figure stands in.

    If tensors are `placed`, the mesh counts as one of linked cores with private memories, whatever runs the program.
    """

    def __init__(self, mesh: Mesh, placed: bool = False) -> None:
        self.mesh, self.hardware, self.placed = mesh, mesh.hardware, placed
        self.capacity = mesh.memories[0][1]
        # Without links between cores there is no multicast, and the cache in front of main memory does the sharing.
        self.shares_by_cache = not (mesh.multicast or mesh.forwards or placed)
        # A cache keeps a tile that is read again as well as a ring could.
        self.has_caches = self.shares_by_cache or (mesh.private_caches and not placed)
        self.oversubscribes = mesh.shared_bytes > 0 and not placed  # the grid may have any size, and cores take turns
        self.ring_capacity = mesh.shared_bytes - _CONTROL_BYTES if self.oversubscribes else self.capacity
        self.cores = mesh.grid[0] * mesh.grid[1]
        # The host's cores share its threads. A mapping is for a fixed number of those, so results do not vary with it.
        self.workers = min(self.cores, _HOST_THREADS) if mesh.private_caches else self.cores
        self.link_rate = self.hardware.link_rate or 32.0
        self.dram_rate = self.hardware.dram_rate or 256.0
        if self.shares_by_cache and mesh.description is None:
            self.dram_rate = 4.0 * self.cores  # the generic rates, in a GPU's proportions
        self.bank_rate = self.dram_rate / self.hardware.cores if mesh.private_dram else self.link_rate  # of a shard
        self._vector, matrix = self.hardware.vector or 32.0, self.hardware.matrix or {"fp32": 1024.0}
        self._costs = CoreCosts(replace(self.hardware, vector=self._vector, matrix=matrix), self.hardware.passes)
        self.routes, self.is_paged = Routes(mesh), mesh.tiled and not self.has_caches

    def hop(self, nbytes: int) -> float:
        """How long a partial result takes from one core's accumulator to where another can add it."""
        if self.has_caches:  # through memory
            return _HANDOVER + nbytes / self.link_rate * (_SLOW_COPY if self.shares_by_cache else 1)
        return self.message(nbytes) + (pages.copying(nbytes) if self.is_paged else nbytes / 4 / self._vector)

    def merge(self, buffer: ir.Buffer) -> float:
        """How long adding one partial result to another takes."""
        element = ir.Load(buffer, (ex.ZERO,) * len(buffer.shape))
        return self.cycles(ir.Store(buffer, element.indices, ex.op("add", element, element)), math.prod(buffer.shape))

    def multicast(self, nbytes: float, tree: Tree) -> float:
        """How long a block takes from a group's sender to the rest, with its handshake and its signal."""
        timing, data = self.hardware.timing, nbytes * tree.slowdown / self.link_rate
        handshake = timing.transfer + timing.issue + timing.hop * self.routes.round_trip / 2
        data *= tree.crowd if self.hardware.topology == "dual_torus" else 1
        if self.is_paged:  # each rectangle beside the sender gets its data in turn, and then its signal
            return tree.legs * (data + 2 * handshake + timing.multicast * tree.hops) - handshake / 2
        return data + 2 * handshake + timing.multicast * tree.hops

    def message(self, nbytes: float, slowdown: float = 1.0) -> float:
        """How long a block takes to a nearby core, with the handshake before it and the signal after."""
        timing = self.hardware.timing
        return (
            2 * (timing.transfer + timing.issue)
            + timing.hop * self.routes.round_trip
            + nbytes * slowdown / self.link_rate
            + pages.PIPE * self.is_paged
        )

    @property
    def access(self) -> float:
        """The delay of a copy to or from main memory."""
        timing = self.hardware.timing
        issue = timing.issue + pages.REQUEST * self.is_paged
        return timing.transfer + issue + timing.dram + timing.hop * self.routes.round_trip

    def staging_room(self, body: ir.Body) -> int:
        """The bytes that boxes of element accesses may take. On a GPU, a matmul's operands need them more."""
        if self.placed:  # what is not staged cannot reach another core's shard
            return PLACED_ROOM
        if self.oversubscribes and any(isinstance(s, ir.Matmul) for s in walk.statements(body)):
            return _EPILOGUE_BYTES
        return min(self.capacity - sum(buffer.nbytes for buffer in walk.find(body, ir.Buffer)), self.ring_capacity) // 2

    def crowded_grid(self, nbytes: int) -> tuple[int, int]:
        """A GPU hides the latency of small blocks by running several on each multiprocessor."""
        fitting = int(_CROWDED_SHARE * self.ring_capacity) // max(nbytes, 1)
        return max(1, min(fitting, _MOST_CROWDED)), self.cores

    def cycles(self, statement: ir.Stmt, lanes: int) -> float:
        """How long a core takes for a statement, for all the `lanes` of the Map that it is in.

        Moving a box or an element of a tensor gets a small weight, so that a block that does only that has one.
        """
        if self.is_paged and (paged := pages.cycles(statement, lanes)) is not None:
            return paged
        move = lanes / self._vector / 4
        match statement:
            case ir.Matmul() | ir.Reduce() | ir.Scan() | ir.Store() | ir.Atomic() | ir.Assign():
                return lanes * self._costs.element(statement).ideal or move * bool(walk.find(statement, ir.Tensor))
            case ir.Copy():
                return move * math.prod(statement.src.shape)
        return 0.0
