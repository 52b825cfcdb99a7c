"""Every decision about one launch: its threads, where its memories live, and how its copies are made."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations

from corelane.codegen.cuda import (
    allocation,
    depths,
    fragments,
    layouts,
    pairs,
    precision,
    products,
    storage,
    transfers,
)
from corelane.codegen.cuda.architecture import MOST_THREADS, Architecture
from corelane.codegen.cuda.fragments import Fragments
from corelane.codegen.cuda.links import Links
from corelane.codegen.cuda.sites import outside_maps
from corelane.codegen.cuda.storage import Owner, Storage, owner, round_up
from corelane.codegen.cuda.threads import compute_threads, exchange_bytes, register_limit, steered_by_data
from corelane.codegen.cuda.transfers import Boxes, Move
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects, privacy
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.rings import RingUse
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import walk

_AMPLE, _DEEPEST = 4, 8  # slots of an innermost ring: before other rings get any, and at most
_MOST_OVERLAID = 64  # memories; comparing more, each with each, would take long
_MOST_PROGRAMS = 15  # a block has 16 barriers
WORKING_REGISTERS = 32  # what a thread needs besides its buffers
_MOST_BUFFER_REGISTERS = 208
_WARPGROUP = 128  # threads that make one wgmma together, and that trade registers together
# The registers that a moving thread keeps, by the number of computing threads: if TMA moves all the data, and if not.
# It keeps the second number only if the computing threads are short of registers.
_LIGHT_MOVER, _HEAVY_MOVER = {256: [40, 24], 384: [32]}, {256: [88], 384: [80]}
_CROWDED_MOVER = {2: 40, 3: 32, 4: 32}  # beside one computing warpgroup, by the number of blocks on a multiprocessor
_LIGHT_COPY_BYTES = 512  # one instruction of one warp
_LEAST_STORED_BYTES = 128  # TMA takes longer stores, for which its fences pay
_RESERVED_BYTES = 1024  # of shared memory, which the system takes for each block
_SLOT_BARRIER_BYTES, BROADCAST_BYTES = 16, 16  # a slot's two barriers; a program's word from its leader, and inbox
_RESIDENT_THREADS = 2048  # of a multiprocessor
_PARAMETER_BYTES, _MAP_BYTES = 4096, 128  # of a launch, and of a TMA descriptor among them


@dataclass(frozen=True)
class Context:
    """What all the launches of a kernel are compiled for."""

    kernel: ir.Kernel
    architecture: Architecture
    aliased: frozenset[str] = frozenset()
    irregular: frozenset[str] = frozenset()  # tensors whose address or dynamic strides rule out vectors and TMA
    unmapped: frozenset[str] = frozenset()  # those whose dynamic sizes or strides rule out TMA alone
    timeout: float = 10.0  # seconds


@dataclass
class Role:
    """The threads that run one program."""

    program: ir.Program
    facts: Facts
    threads: int = 32
    first: int = 0
    fragments: Fragments = field(default_factory=Fragments)
    leaves: bool = True  # whether its threads stop at a failed wait. Else they run on, over garbage
    body: ir.Body = ()  # the program's, once its loops are pipelined
    barriers: set[ir.Stmt] = field(default_factory=set)  # those of its statements before which the threads meet

    @property
    def computes(self) -> bool:
        return self.program.role == "compute"


class LaunchPlan:
    def __init__(self, context: Context, launch: ir.Launch) -> None:
        self.context, self.launch, self.architecture = context, launch, context.architecture
        if len(launch.programs) > _MOST_PROGRAMS:
            raise CompileError(f"a GPU runs at most {_MOST_PROGRAMS} programs on a core", launch.programs[-1].span)
        self.cores = math.prod(launch.grid)
        self.statements = list(walk.launch_statements(launch))
        self.communicates = any(map(walk.communicates, self.statements))
        programs = sorted(launch.programs, key=lambda program: program.role != "compute")
        self.roles = [Role(p, Facts.throughout(context.kernel, launch.grid, p.body)) for p in programs]
        self.compute = next((role for role in self.roles if role.computes), None)
        self.movers = [role for role in self.roles if not role.computes]
        unaliased = {tensor for tensor in context.kernel.tensors if tensor.name not in context.aliased}
        self.constant = unaliased - walk.written_tensors(launch)
        if self.compute:
            self.compute.leaves = steered_by_data(self.compute.program, self.constant)
        self.ring_use = RingUse(launch, self.constant)
        self.fast_math = precision.fast_math(launch)
        self.storage: dict[Owner, Storage] = {}
        self.boxes: dict[Move, Boxes] = {}
        self.deferred: set[ir.Stmt] = set()  # loads that complete on their ring's barrier
        self.bulk: set[ir.Stmt] = set()  # remote copies and ends of pipes that move their blocks byte for byte
        self.direct: set[ir.Pipe] = set()  # those that need no staging
        self.registers: tuple[int, int] | None = None  # of a computing and of a moving thread, where they differ
        self.exchange_bytes = 0
        self.blocks = 1  # how many should fit on a multiprocessor
        self.notes: list[str] = []
        self.private = self.communicates and privacy.writes_privately(context.kernel, launch, context.aliased)
        self.links = Links(launch, self.architecture, self.private)
        self._column_axes = transfers.column_axes(launch)
        self._global = {memory: why for memory, (why, _) in self.links.in_global.items()}
        self._lifetimes = allocation.Lifetimes(context.kernel, self.ring_use, self.constant)
        self._overlays = False  # whether memories that are never live together share their bytes
        self._fewest_slots = 2
        self._settle()
        self._deepen()
        self._allocate()
        self.pairing = self._pair_up()

    # Memories.

    @property
    def cluster(self) -> tuple[int, int] | None:
        """The rectangles of cores that can reach each other's shared memory."""
        return self.links.cluster or (self.pairing and ((2, 1), (1, 2))[self.pairing.axis])

    def home(self, memory: ir.Memory) -> Storage:
        """Where this core's own statements find a buffer or slot."""
        found = self.storage[owner(memory)]
        return self.mirrors.get(owner(memory), found) if memory in self.links.mirror_slots else found

    def _storage(self, memory: Owner, swizzle: bool) -> Storage:
        if memory in self._global:
            return replace(storage.plain(memory), shared=False)
        result = storage.plain(memory, self._column_axes.get(memory))
        result = result.with_swizzle() if swizzle else result
        return result.in_boxes() if self.architecture.tma and memory in self._column_axes else result

    def _swizzled(self, memory: ir.Memory) -> Storage:
        return self._storage(owner(memory), True)

    def _settle(self) -> None:
        """Registers, layouts and copies depend on what fits in shared memory, and the other way round.

        While it is full: rings shrink to two slots, memories share bytes by lifetime, results keep one slot, and then
        the one that is least missed goes to global memory. Before that is an operand or a loaded ring, all keep one.
        """
        light, given = self.architecture.tma, dict(self._global)
        while True:
            self.notes = []
            self._place_compute(light)
            self._place_memories()
            if self._is_full():
                victim = self._least_missed()
                is_loaded = isinstance(victim, ir.Ring) and self.compute not in self.users(victim, ir.Push)
                if (is_loaded or victim in self.operands) and self._fewest_slots > 1:
                    self._fewest_slots, self._global = 1, dict(given)
                else:
                    self._global[victim] = "shared memory is full"
                continue
            heavy = self._choose_copies()
            if not (light and heavy):
                break
            light = False
        self._place_movers(heavy)
        self.notes += [f"`{m.name}` is in global memory: {why}" for m, why in self._global.items()]
        self.notes += [f"`{ring.name}` gets its blocks through a mirror" for ring in self.mirrors]
        self.notes += self.links.notes(self.direct)

    def _place_memories(self) -> None:
        placed = self.compute.fragments if self.compute else Fragments()
        fragmented = {owner(s.b.memory) for s in placed.products if products.reads_across_rows(s, self._swizzled)}
        for statement, layout in placed.layouts.items():
            if any(isinstance(axis, layouts.RowPairs) for axis in layout) and len(layout) > 1:
                fragmented |= {owner(m) for m in effects.touched([statement]) if not isinstance(m, ir.Tensor)}
        buffers = [b for role in self.roles for b in walk.find(role.program.body, ir.Buffer)]
        memories: list[Owner] = [*self.launch.rings, *(b for b in buffers if b not in placed.registers)]
        alike = [pair for ends in self.links.alike() for pair in (ends, ends[::-1])]
        for a, b in alike * len(alike):
            fragmented |= {b} if a in fragmented else set()
            if a in self._column_axes:
                self._column_axes.setdefault(b, self._column_axes[a])
        self.storage = {memory: self._storage(memory, memory in fragmented) for memory in memories}
        mirrored = (r for r in self.launch.rings if r in self.links.mirrored and self.storage[r].shared)
        self.mirrors: dict[Owner, Storage] = {ring: replace(self.storage[ring], shared=False) for ring in mirrored}
        self._overlays = False
        least = depths.may_shrink(self.ring_use, self.constant) if self._is_full() else {}
        for depth in reversed(range(2, max((ring.depth for ring in least), default=0))):
            if self._is_full():
                self.storage |= {r: replace(self.storage[r], depth=min(r.depth, depth)) for r in least}
        self._overlays = self._is_full()
        for ring in sorted(least, key=lambda ring: -ring.slot_bytes):
            is_result = self.compute in self.users(ring, ir.Push)
            if least[ring] == 1 and (is_result or self._fewest_slots == 1) and self._is_full():
                self.storage[ring] = replace(self.storage[ring], depth=1)

    def _is_full(self) -> bool:
        return self._shared_bytes() > self.architecture.shared_bytes

    @cached_property
    def operands(self) -> set[Owner]:
        return {owner(r.memory) for s in self.statements if isinstance(s, ir.Matmul) for r in (s.a, s.b)}

    def _least_missed(self) -> Owner:
        operands = self.operands
        excess = self._shared_bytes() - self.architecture.shared_bytes
        places = self._places()

        def worth(memory: Owner) -> tuple[bool, bool, int]:
            own, others = places[memory], (at for other, at in places.items() if other is not memory)
            is_guest = any(at.start <= own.start and own.stop <= at.stop for at in others)  # it takes no room
            return not is_guest, memory not in operands and 4 * len(own) >= excess, len(own)

        return max(places, key=worth)

    def _may_share(self, a: Owner, b: Owner) -> bool:
        lifetimes = self._lifetimes
        if self.communicates and lifetimes.are_on_different_cores(a, b):
            return True
        if not self._overlays:
            return False
        handed = any(pair in lifetimes.hand_overs and self.storage[pair[1]].depth == 1 for pair in ((a, b), (b, a)))
        return handed or lifetimes.take_turns(a, b) or lifetimes.are_on_different_cores(a, b)

    def _places(self) -> dict[Owner, range]:
        homes = {memory: home for memory, home in self.storage.items() if home.shared}
        shares = (self._overlays or self.communicates) and len(homes) <= _MOST_OVERLAID
        return allocation.first_fit(homes, self._may_share if shares else None)

    def _shared_bytes(self) -> int:
        blocks = max((place.stop for place in self._places().values()), default=0)
        barriers = sum(_SLOT_BARRIER_BYTES * self.storage[ring].depth for ring in self.launch.rings)
        small = barriers + BROADCAST_BYTES * (len(self.roles) + 1) + sum(self.links.tables.values())
        return blocks + small + self.exchange_bytes

    def _allocate(self) -> None:
        places = self._places()
        self.storage |= {memory: replace(self.storage[memory], offset=at.start) for memory, at in places.items()}
        self.overlaid: dict[Owner, list[Owner]] = {memory: [] for memory in self.storage}  # on some of its bytes
        for (a, here), (b, there) in permutations(places.items(), 2):
            if here.start < there.stop and there.start < here.stop:
                self.overlaid[a].append(b)
        pairs = ((a, b) for a, others in self.overlaid.items() for b in others if a.name < b.name)
        self.notes += [f"`{a.name}` and `{b.name}` share memory" for a, b in pairs]
        self.core_bytes = 0
        for homes in (self.storage, self.mirrors):
            for memory, home in homes.items():
                if not home.shared:
                    homes[memory] = replace(home, offset=self.core_bytes)
                    self.core_bytes += home.nbytes
        self.exchange_offset = max((place.stop for place in places.values()), default=0)
        at = self.exchange_offset + self.exchange_bytes
        self.barriers: dict[ir.Ring, int] = {}  # `depth` full ones, then as many empty ones
        for ring in self.launch.rings:
            self.barriers[ring] = at
            at += _SLOT_BARRIER_BYTES * self.storage[ring].depth
        self.broadcast_offset = at
        at += BROADCAST_BYTES * len(self.roles)
        self.tables: dict[object, int] = {}  # they come last, and start as zeros
        for key, nbytes in self.links.tables.items():
            self.tables[key], at = at, at + nbytes
        self.shared_bytes = at

    @cached_property
    def gates(self) -> list[tuple[ir.Stmt, ir.Ring]]:
        """The loaders' statements that must wait for a ring of results, whose bytes they reuse, to be empty."""
        pairs = [(a, b) for a, others in self.overlaid.items() for b in others if isinstance(b, ir.Ring)]
        return list(dict.fromkeys((gate, b) for a, b in pairs if (gate := self._lifetimes.hand_overs.get((a, b)))))

    def inbox(self, role: Role) -> int:
        """The offset of the barrier at which a program's messages land."""
        return self.broadcast_offset + BROADCAST_BYTES * self.roles.index(role) + 8

    def users(self, ring: ir.Ring, kind: type[ir.Push | ir.Pop]) -> list[Role]:
        """The programs that push to a ring, or those that pop from it."""
        return [role for role in self.roles if role.program in self.ring_use.users(kind, ring)]

    def _deepen(self) -> None:
        """Give spare shared memory to the rings, those of the innermost loops first."""
        unshared = self.constant | privacy.single_users(self.launch, self.context.aliased)
        in_order = self.links.publishes or bool(self.launch.semaphores)
        inner, *outer = depths.may_grow(self.ring_use, unshared, in_order) or [[]]
        wishes = [(inner, depth) for depth in range(2, _DEEPEST + 1)]
        wishes[_AMPLE - 1 : _AMPLE - 1] = [([ring], 2) for rings in outer for ring in rings]
        # ptxas may need fewer registers than were feared. All the grid's blocks then run at once, if memory lets them.
        room = self._room(-(-self.cores // self.architecture.multiprocessors))
        room = room if not self.operands and self._shared_bytes() <= room else self._room(self.blocks)
        for wanted, depth in wishes:
            rings = {r for r in wanted if self.storage[r].shared and self.storage[r].depth == depth - 1}
            before, self.storage = (
                self.storage,
                self.storage | {r: replace(self.storage[r], depth=depth) for r in rings},
            )
            if rings and self._shared_bytes() > room:
                self.storage = before
        changed = [r for r in self.launch.rings if self.storage[r].depth != r.depth]
        self.notes += [f"`{r.name}` has {self.storage[r].depth} slots instead of {r.depth}" for r in changed]

    # Threads.

    def _place_compute(self, light_movers: bool) -> None:
        role, wgmma = self.compute, self.architecture.wgmma
        if role is None:
            return
        body = role.program.body
        block_statements = list(outside_maps(body))
        matmuls = [s for s in block_statements if isinstance(s, ir.Matmul)]
        role.threads = compute_threads(block_statements, wgmma)
        by_rows = len({s.dst.shape for s in matmuls}) > 1 or any(isinstance(s, ir.Reduce) for s in block_statements)
        columns = 1 if any(products.reads_across_rows(s, self._swizzled) for s in matmuls) else 4
        chooser = products.Chooser(role.threads, self._swizzled, role.facts, wgmma, by_rows, columns)
        sizes = [m.dtype.itemsize for m in effects.touched(body) if not isinstance(m, ir.Buffer)]
        run = min(16 // min(sizes, default=4), 8)  # neighbouring elements a thread: a vector of the narrowest type
        start = register_limit(role.threads + _WARPGROUP * bool(self.movers))
        trades = self.architecture.trades_registers and 0 < 32 * len(self.movers) <= _WARPGROUP
        trades &= role.threads in _LIGHT_MOVER and any(not products.tensor_core_obstacle(s) for s in matmuls)
        for moving in (_LIGHT_MOVER if light_movers else _HEAVY_MOVER)[role.threads] if trades else [start]:
            limit = start + (start - moving) * _WARPGROUP // role.threads // 8 * 8
            self.registers = (limit, moving) if trades else None
            budget = min(limit - WORKING_REGISTERS, _MOST_BUFFER_REGISTERS)
            role.fragments = fragments.assign(body, role.threads, budget, run, chooser.choose)
            if role.fragments.peak + WORKING_REGISTERS * 3 // 2 <= limit:
                break
        is_roomy = role.fragments.peak + 2 * WORKING_REGISTERS <= register_limit(role.threads + _WARPGROUP)
        # If one block is all that a multiprocessor gets, its registers are there for the taking.
        if is_roomy and self.cores > self.architecture.multiprocessors:
            self.registers = None
        self.exchange_bytes = exchange_bytes(role.fragments, role.threads)
        self._describe(role)

    def _describe(self, role: Role) -> None:
        for statement, product in role.fragments.products.items():
            method = {"wgmma": "wgmma", "mma": "mma.sync", "fma": "scalar multiply-adds"}[product.method]
            why = f": {product.why}" if product.why else ""
            self.notes.append(f"the product into `{statement.dst.memory.name}` uses {method}{why}")
        if role.fragments.registers:
            self.notes.append("in registers: " + ", ".join(f"`{b.name}`" for b in role.fragments.registers))
        self.notes += [f"`{b.name}` is not in registers: {why}" for b, why in role.fragments.in_memory.items()]

    def _choose_copies(self) -> list[Role]:
        """Returns the data movers whose own threads move data."""
        self.boxes, self.deferred, heavy = {}, set(), []
        self.bulk = self.links.in_bulk(self.home, self.storage) if self.architecture.tma else set()
        self.direct = set(self.links.direct(self.home))
        reads = effects.read(s for program in self.launch.programs for s in program.body)
        for role in self.movers:
            body = role.program.body
            self.deferred |= transfers.deferrable(role.program, self.constant)
            for statement, far, near in transfers.moves(body) if self.architecture.tma else ():
                name = far.memory.name
                if name in self.context.irregular | self.context.unmapped:
                    found: Boxes | str = "the tensor's address or strides are not multiples of 16 bytes"
                elif far.memory in reads and far.memory not in self.constant and name not in self.context.aliased:
                    found = "the launch also writes what it reads"
                elif name in self.context.aliased:
                    found = "the tensor shares memory with another"
                elif not transfers.is_load(statement) and near.nbytes <= _LEAST_STORED_BYTES:
                    found = "it is so short that a warp stores it sooner"
                elif transfers.is_load(statement) and statement not in self.deferred:
                    found = "its own program uses the block"
                else:
                    found = transfers.boxes(statement, self.home(near.memory), role.facts)
                if isinstance(found, Boxes) and len({found, *self.boxes.values()}) > self._most_maps():
                    found = "the launch's parameters have no room for another descriptor"
                if isinstance(found, Boxes):
                    self.boxes[statement] = found
                outcome = "uses TMA" if isinstance(found, Boxes) else f"cannot use TMA: {found}"
                self.notes.append(f"a copy of `{name}` {outcome}")
            copies = (s for s in walk.statements(body) if isinstance(s, ir.Copy | ir.SharedLoad | ir.Send | ir.Receive))
            by_threads = (
                s.src if isinstance(s, ir.Send) else s.dst for s in copies if s not in {*self.boxes, *self.bulk}
            )
            if any(region.nbytes > _LIGHT_COPY_BYTES for region in by_threads):
                heavy.append(role)
        return heavy

    def _most_maps(self) -> int:
        kernel = self.context.kernel
        return (_PARAMETER_BYTES - round_up(8 * (3 + len(kernel.tensors) + len(kernel.scalars)), 64)) // _MAP_BYTES

    def _pair_up(self) -> pairs.Pairing | None:
        """Cores that wait for each other in no other way may load the operands of their products in pairs."""
        if self.communicates or any(isinstance(s, ir.While) for s in self.statements):
            return None
        operands = self.operands
        rings = [r for r in self.launch.rings if r in operands and self._has_two_ends(r) and not self.overlaid[r]]
        loads = {s: owner(s.dst.memory) for s, boxes in self.boxes.items() if s in self.deferred and pairs.gains(boxes)}
        candidates = {s: ring for s, ring in loads.items() if isinstance(ring, ir.Ring) and ring in rings}
        for role in self.movers if candidates else ():
            if pairing := pairs.best(role.program, self.launch.grid, role.facts, candidates):
                names = ", ".join(f"`{ring.name}`" for ring in rings if ring in pairing.loads.values())
                self.notes.append(f"pairs of cores fill {names} by multicast")
                return pairing
        self.notes += ["no load is multicast, since no two neighbouring cores make one alike"] * bool(candidates)
        return None

    def _has_two_ends(self, ring: ir.Ring) -> bool:
        return len(self.users(ring, ir.Push)) == len(self.users(ring, ir.Pop)) == 1

    def is_paired(self, ring: ir.Ring) -> bool:
        return self.pairing is not None and ring in self.pairing.loads.values()

    def _place_movers(self, heavy: list[Role]) -> None:
        computing = self.compute.threads if self.compute else 0
        # The compute program's registers were shared out for one more warpgroup.
        spare = max((_WARPGROUP if computing else 2 * _WARPGROUP) // 32 - len(self.movers), 0)
        for warps in (2, 4):  # those that move data themselves double, while there are warps to spare
            for role in heavy:
                if spare >= warps // 2 and role.threads == 16 * warps:
                    role.threads, spare = 32 * warps, spare - warps // 2
        self.threads = 0
        for role in self.roles:
            role.first = self.threads
            self.threads += role.threads
        if not self.registers:
            self._crowd(may_trade=not heavy)
        self.threads = round_up(self.threads, _WARPGROUP) if self.registers else max(self.threads, 32)
        assert self.threads <= MOST_THREADS

    def _crowd(self, may_trade: bool) -> None:
        """Fit as many blocks on a multiprocessor as the grid has for it, if memory and registers allow."""
        role, threads, overlays = self.compute, max(self.threads, 32), self._overlays
        needed = max((role.fragments.peak if role else 0) + WORKING_REGISTERS, 40)
        results = [layouts.count(product.layout) for product in role.fragments.products.values()] if role else []
        may_trade &= self.architecture.trades_registers and bool(results) and _WARPGROUP < threads <= 2 * _WARPGROUP
        wanted = min(-(-self.cores // self.architecture.multiprocessors), _RESIDENT_THREADS // threads)
        # Long products should come in whole waves.
        for blocks in (n for n in range(wanted, 1, -1) if not results or wanted % n == 0 or wanted > 2 * n):
            limit, trade = register_limit(threads * blocks), None
            start = register_limit(2 * _WARPGROUP * blocks)  # ptxas wants each product to fit these too
            if may_trade and blocks in _CROWDED_MOVER and limit < needed + WORKING_REGISTERS:
                if max(results) + WORKING_REGISTERS <= start:
                    trade = (limit := 2 * start - _CROWDED_MOVER[blocks]), _CROWDED_MOVER[blocks]
            for self._overlays in (overlays, overlays or bool(results)) if limit >= needed else ():
                if self._shared_bytes() <= self._room(blocks):
                    self.blocks, self.registers = blocks, trade
                    return
            self._overlays = overlays

    def _room(self, blocks: int) -> int:
        return (self.architecture.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES

    @property
    def register_limit(self) -> int:
        """Of a computing thread."""
        return self.registers[0] if self.registers else register_limit(self.threads * self.blocks)
