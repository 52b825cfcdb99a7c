"""Every decision about one launch: its threads, where its memories live, and how its copies are made."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from corelane.codegen.cuda import arithmetic, depths, fragments, layouts, pairs, products, storage, transfers
from corelane.codegen.cuda.architecture import MOST_THREADS, REGISTER_FILE, Architecture
from corelane.codegen.cuda.fragments import Fragments
from corelane.codegen.cuda.storage import Owner, Storage, owner, round_up
from corelane.codegen.cuda.transfers import Boxes, Move
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.rings import RingUse
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import walk

EXCHANGE_BYTES = 4096  # where the compute program's warps combine their parts of a reduction
_AMPLE, _DEEPEST = 4, 8  # slots of an innermost ring: before other rings get any, and at most
_LARGEST_CLUSTER = 8
_MOST_PROGRAMS = 15  # a block has 16 barriers
WORKING_REGISTERS = 32  # what a thread needs besides its buffers
_MOST_BUFFER_REGISTERS = 208
_WARPGROUP = 128  # threads that make one wgmma together, and that trade registers together
# The registers that a moving thread keeps, by the number of computing threads: if TMA moves all the data, and if not.
_LIGHT_MOVER, _HEAVY_MOVER = {256: 40, 384: 32}, {256: 88, 384: 80}
_LIGHT_COPY_BYTES = 512  # one instruction of one warp
_RESERVED_BYTES = 1024  # of shared memory, which the system takes for each block
_SLOT_BARRIER_BYTES, BROADCAST_BYTES = 16, 16  # a slot's two barriers; where a leader tells its program a value
_RESIDENT_THREADS = 2048  # of a multiprocessor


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
    body: ir.Body = ()  # the program's, once its loops are pipelined
    barriers: set[ir.Stmt] = field(default_factory=set)  # those of its statements before which the threads meet

    @property
    def computes(self) -> bool:
        return self.program.role == "compute"

    @property
    def leaves(self) -> bool:
        """Whether its threads stop at a failed wait. Else they run on, over garbage."""
        return not self.computes or _steered_by_data(self.program)


class LaunchPlan:
    def __init__(self, context: Context, launch: ir.Launch) -> None:
        self.context, self.launch, self.architecture = context, launch, context.architecture
        if len(launch.programs) > _MOST_PROGRAMS:
            raise CompileError(f"a GPU runs at most {_MOST_PROGRAMS} programs on a core", launch.programs[-1].span)
        self.cores = math.prod(launch.grid)
        self.statements = list(walk.launch_statements(launch))
        self.ring_use = RingUse(launch)
        self.communicates = any(map(walk.communicates, self.statements))
        programs = sorted(launch.programs, key=lambda program: program.role != "compute")
        self.roles = [Role(p, Facts.throughout(context.kernel, launch.grid, p.body)) for p in programs]
        self.compute = next((role for role in self.roles if role.computes), None)
        self.movers = [role for role in self.roles if not role.computes]
        unaliased = {tensor for tensor in context.kernel.tensors if tensor.name not in context.aliased}
        self.constant = unaliased - walk.written_tensors(launch)
        self.fast_math = arithmetic.fast_math(launch)
        self.storage: dict[Owner, Storage] = {}
        self.boxes: dict[Move, Boxes] = {}
        self.deferred: set[ir.Stmt] = set()  # loads that complete on their ring's barrier
        self.registers: tuple[int, int] | None = None  # of a computing and of a moving thread, where they differ
        self.blocks = 1  # how many should fit on a multiprocessor
        self.notes: list[str] = []
        copies_across = any(isinstance(s, ir.Copy) and s.cores is not None for s in self.statements)
        # The blocks of a cluster can write each other's shared memory.
        self.clustered = self.architecture.clusters and copies_across and self.cores <= _LARGEST_CLUSTER
        self._column_axes = transfers.column_axes(launch)
        self._global = self._reached_by_others()
        self._settle()
        self._deepen()
        self._allocate()
        self.pairing = self._pair_up()

    # Memories.

    def _reached_by_others(self) -> dict[Owner, str]:
        found = {}
        for s in self.statements:
            if isinstance(s, ir.Send | ir.Receive) or (isinstance(s, ir.Copy) and s.cores and not self.clustered):
                found[owner((s.src if isinstance(s, ir.Send) else s.dst).memory)] = "other cores reach it"
        return found

    def _storage(self, memory: Owner, swizzle: bool) -> Storage:
        if memory in self._global:
            return replace(storage.plain(memory), shared=False)
        result = storage.plain(memory, self._column_axes.get(memory))
        result = result.with_swizzle() if swizzle else result
        return result.in_boxes() if self.architecture.tma and memory in self._column_axes else result

    def _settle(self) -> None:
        """Registers, layouts and copies depend on what fits in shared memory, and the other way round."""
        light = self.architecture.tma
        while True:
            self.notes = []
            self._place_compute(light)
            self._place_memories()
            if self._shared_bytes() > self.architecture.shared_bytes:
                self._global[self._least_missed()] = "shared memory is full"
                continue
            heavy = self._choose_copies()
            if not (light and heavy):
                break
            light = False
        self._place_movers(heavy)
        self.notes += [f"`{m.name}` is in global memory: {why}" for m, why in self._global.items()]

    def _place_memories(self) -> None:
        placed = self.compute.fragments if self.compute else Fragments()
        fragmented = set()
        for statement, layout in placed.layouts.items():
            if any(isinstance(axis, layouts.RowPairs) for axis in layout) and len(layout) > 1:
                fragmented |= {owner(m) for m in effects.touched([statement]) if not isinstance(m, ir.Tensor)}
        buffers = [b for role in self.roles for b in walk.find(role.program.body, ir.Buffer)]
        memories: list[Owner] = [*self.launch.rings, *(b for b in buffers if b not in placed.registers)]
        self.storage = {memory: self._storage(memory, memory in fragmented) for memory in memories}
        if self._shared_bytes() > self.architecture.shared_bytes:  # a slot fewer costs far less than global memory
            rings = depths.may_shrink(self.ring_use, self.constant)
            for depth in reversed(range(2, max((ring.depth for ring in rings), default=0))):
                if self._shared_bytes() > self.architecture.shared_bytes:
                    self.storage |= {r: replace(self.storage[r], depth=min(r.depth, depth)) for r in rings}

    def _operands(self) -> set[Owner]:
        return {owner(r.memory) for s in self.statements if isinstance(s, ir.Matmul) for r in (s.a, s.b)}

    def _least_missed(self) -> Owner:
        operands = self._operands()
        excess = self._shared_bytes() - self.architecture.shared_bytes
        sizes = {memory: home.nbytes for memory, home in self.storage.items() if home.shared}
        return max(sizes, key=lambda m: (m not in operands and 4 * sizes[m] >= excess, sizes[m]))

    @property
    def exchanges(self) -> bool:
        """Whether some reduction runs across warps."""
        placed = self.compute.fragments.layouts if self.compute else {}
        reduced = [layout[s.axis] for s, layout in placed.items() if isinstance(s, ir.Reduce)]
        return any(digit >= layouts.LANE_DIGITS for digit in layouts.used_digits(reduced))

    def _shared_bytes(self) -> int:
        blocks = sum(home.nbytes for home in self.storage.values() if home.shared)
        barriers = sum(_SLOT_BARRIER_BYTES * self.storage[ring].depth for ring in self.launch.rings)
        return blocks + barriers + BROADCAST_BYTES * (len(self.roles) + 1) + EXCHANGE_BYTES * self.exchanges

    def _allocate(self) -> None:
        used = {True: 0, False: 0}
        for memory, home in sorted(self.storage.items(), key=lambda item: -item[1].align):
            self.storage[memory] = replace(home, offset=used[home.shared])
            used[home.shared] += home.nbytes
        self.core_bytes, at = used[False], used[True]
        self.exchange_offset = at
        at += EXCHANGE_BYTES * self.exchanges
        self.barriers: dict[ir.Ring, int] = {}  # `depth` full ones, then as many empty ones
        for ring in self.launch.rings:
            self.barriers[ring] = at
            at += _SLOT_BARRIER_BYTES * self.storage[ring].depth
        self.broadcast_offset = at
        self.shared_bytes = at + BROADCAST_BYTES * len(self.roles)

    def users(self, ring: ir.Ring, kind: type[ir.Push | ir.Pop]) -> list[Role]:
        """The programs that push to a ring, or those that pop from it."""
        return [role for role in self.roles if role.program in self.ring_use.users(kind, ring)]

    def _deepen(self) -> None:
        """Give spare shared memory to the rings, those of the innermost loops first."""
        room = (self.architecture.shared_bytes + _RESERVED_BYTES) // self.blocks - _RESERVED_BYTES
        inner, *outer = depths.may_grow(self.ring_use, self.constant) or [[]]
        wishes = [(inner, depth) for depth in range(2, _DEEPEST + 1)]
        wishes[_AMPLE - 1 : _AMPLE - 1] = [([ring], 2) for rings in outer for ring in rings]
        for wanted, depth in wishes:
            rings = {r for r in wanted if self.storage[r].shared and self.storage[r].depth == depth - 1}
            if self._shared_bytes() + sum(self.storage[r].slot_bytes + _SLOT_BARRIER_BYTES for r in rings) <= room:
                self.storage |= {ring: replace(self.storage[ring], depth=depth) for ring in rings}
        changed = [r for r in self.launch.rings if self.storage[r].depth != r.depth]
        self.notes += [f"`{r.name}` has {self.storage[r].depth} slots instead of {r.depth}" for r in changed]

    # Threads.

    def _place_compute(self, light_movers: bool) -> None:
        role, wgmma = self.compute, self.architecture.wgmma
        if role is None:
            return
        body = role.program.body
        block_statements = list(fragments.outside_maps(body))
        matmuls = [s for s in block_statements if isinstance(s, ir.Matmul)]
        role.threads = _compute_threads(block_statements, wgmma)
        limit = _register_limit(role.threads + _WARPGROUP * bool(self.movers))
        self.registers = None
        may_trade = self.architecture.trades_registers and 0 < 32 * len(self.movers) <= _WARPGROUP
        if may_trade and role.threads in _LIGHT_MOVER:
            if any(not products.tensor_core_obstacle(s) for s in matmuls):  # the movers give up registers for them
                moving = (_LIGHT_MOVER if light_movers else _HEAVY_MOVER)[role.threads]
                limit += (limit - moving) * _WARPGROUP // role.threads
                self.registers = limit, moving
        by_rows = len({s.dst.shape for s in matmuls}) > 1 or any(isinstance(s, ir.Reduce) for s in block_statements)
        chooser = products.Chooser(role.threads, lambda m: self._storage(owner(m), True), role.facts, wgmma, by_rows)
        sizes = [m.dtype.itemsize for m in effects.touched(body) if not isinstance(m, ir.Buffer)]
        run = min(16 // min(sizes, default=4), 8)  # neighbouring elements a thread: a vector of the narrowest type
        budget = min(limit - WORKING_REGISTERS, _MOST_BUFFER_REGISTERS)
        role.fragments = fragments.assign(body, role.threads, budget, run, chooser.choose)
        is_roomy = role.fragments.peak + 2 * WORKING_REGISTERS <= _register_limit(role.threads + _WARPGROUP)
        # If one block is all that a multiprocessor gets, its registers are there for the taking.
        if is_roomy and self.cores > self.architecture.multiprocessors:
            self.registers = None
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
        reads = effects.read(s for program in self.launch.programs for s in program.body)
        for role in self.movers:
            body = role.program.body
            self.deferred |= transfers.deferrable(role.program, self.constant)
            for statement, far, near in transfers.moves(body) if self.architecture.tma else ():
                name = far.memory.name
                if name in self.context.irregular | self.context.unmapped:
                    found: Boxes | str = "the tensor's address or strides are not multiples of 16 bytes"
                elif statement not in self.deferred if transfers.is_load(statement) else far.memory in reads:
                    found = "the launch also writes what it reads"
                elif name in self.context.aliased:
                    found = "the tensor shares memory with another"
                else:
                    found = transfers.boxes(statement, self.storage[owner(near.memory)], role.facts)
                if isinstance(found, Boxes):
                    self.boxes[statement] = found
                outcome = "uses TMA" if isinstance(found, Boxes) else f"cannot use TMA: {found}"
                self.notes.append(f"a copy of `{name}` {outcome}")
            copies = (s for s in walk.statements(body) if isinstance(s, ir.Copy | ir.SharedLoad | ir.Send | ir.Receive))
            by_threads = (s.src if isinstance(s, ir.Send) else s.dst for s in copies if s not in self.boxes)
            if any(region.nbytes > _LIGHT_COPY_BYTES for region in by_threads):
                heavy.append(role)
        return heavy

    def _pair_up(self) -> pairs.Pairing | None:
        """Cores that wait for each other in no other way may load the operands of their products in pairs."""
        if self.communicates or any(isinstance(s, ir.While) for s in self.statements):
            return None
        operands = self._operands()
        rings = [r for r in self.launch.rings if r in operands and self._has_two_ends(r)]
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
        self.threads = round_up(self.threads, _WARPGROUP) if self.registers else max(self.threads, 32)
        assert self.threads <= MOST_THREADS
        self.blocks = 1 if self.registers else self._blocks_that_fit()

    def _blocks_that_fit(self) -> int:
        needed = max((self.compute.fragments.peak if self.compute else 0) + WORKING_REGISTERS, 40)
        wanted = -(-self.cores // self.architecture.multiprocessors)
        room = (self.architecture.shared_bytes + _RESERVED_BYTES) // (self._shared_bytes() + _RESERVED_BYTES)
        counts = range(1, min(wanted, room, _RESIDENT_THREADS // self.threads) + 1)
        return max((n for n in counts if _register_limit(self.threads * n) >= needed), default=1)

    @property
    def register_limit(self) -> int:
        """Of a computing thread."""
        return self.registers[0] if self.registers else _register_limit(self.threads * self.blocks)


def _register_limit(threads: int) -> int:
    """Registers are allocated by quarters of a multiprocessor, eight at a time."""
    return min(REGISTER_FILE // round_up(threads, 128) // 8 * 8, 248)


def _compute_threads(statements: list[ir.Stmt], wgmma: bool) -> int:
    """Enough that the largest result fits their registers, and so few that each has several elements of it."""
    matmuls = [s for s in statements if isinstance(s, ir.Matmul)]
    if fast := [s.dst.shape for s in matmuls if not products.tensor_core_obstacle(s)]:
        rows, columns = max(fast, key=math.prod)
        if wgmma and rows % 192 == 0 and rows % 128:
            return 384
        return 256 if rows * columns >= (8192 if rows % 128 == 0 else 16384) else 128
    shapes = [s.shape for s in statements if isinstance(s, ir.Map)] + [s.dst.shape for s in matmuls]
    shapes += [s.src.shape for s in statements if isinstance(s, ir.Reduce | ir.Scan)]
    largest = max(map(math.prod, shapes), default=1)
    if matmuls:
        return 256 if largest >= 4096 else 128
    return next((threads for threads, cells in ((32, 4), (128, 32), (256, 32)) if largest <= threads * cells), 512)


def _steered_by_data(program: ir.Program) -> bool:
    """Whether garbage in a slot could send threads different ways, or round a loop for ever."""
    uniform = set(fragments.outside_maps(program.body))
    for s in walk.statements(program.body):
        scalar = isinstance(s, ir.For | ir.If | ir.Check | ir.Rebind | ir.Assign)
        loads = walk.find(s, ir.Load, nested=False) if scalar else []
        if isinstance(s, ir.While) or any(s in uniform or not load.dtype.is_float for load in loads):
            return True
    return False
