"""The code of one program: control flow and scalar statements here, and the rest by the module that knows it."""

from __future__ import annotations

from itertools import takewhile
from typing import assert_never

from corelane.codegen.cuda import (
    copies,
    direct_pipes,
    effects,
    matmul,
    network,
    pipes,
    prefetches,
    ptx,
    reductions,
    rings,
    searches,
    transfers,
)
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.conversions import Discard
from corelane.codegen.cuda.links import End
from corelane.codegen.cuda.maps import MapEmitter
from corelane.codegen.cuda.overlap import BARRIERS, Drain, PingPong, adds_in_turn, is_asynchronous
from corelane.codegen.cuda.packed import PlaneProductEmitter
from corelane.codegen.cuda.storage import Owner, owner
from corelane.codegen.cuda.transfers import Move
from corelane.codegen.llvm.builder import Value, i32
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import float32
from corelane.dataflow.passes.packed_products import PlaneProduct

_PROXY_FENCE = "fence.proxy.async.shared::cta;"  # between the threads' accesses and those of TMA or wgmma
_POLL_EVERY = 256  # how often a loop that might be endless looks for a failure elsewhere


class ProgramEmitter:
    def __init__(self, team: MemoryEmitter) -> None:
        self.team, self.f, self.plan = team, team.f, team.plan
        self.groups = team.threads // 128
        self.body, self.barriers = team.role.body, team.role.barriers
        self.prefetched = dict(prefetches.wanted(self.body, self.plan.constant))
        self.loops: list[tuple[str, str]] = []  # where Continue and Break go
        self.running: list[ir.Matmul] = []  # products in flight, oldest first
        self.owner: Value | None = None  # inside a map: whether this thread is the one to write memory
        self.statements = list(walk.statements(self.body))
        ends = (s for s in self.statements if isinstance(s, End) and s.pipe not in self.plan.direct)
        self.staged = [s for s in ends if s.pipe in self.plan.links.staged]
        written = {memory for s in self.statements if s not in self.plan.boxes for memory in walk.writes(s)}
        # What this program's threads write, and TMA or wgmma then read.
        self.fenced = {owner(m) for m in written if not isinstance(m, ir.Tensor)} & self._read_asynchronously()
        # Nobody here sees a deferred cp.async or a remote copy land but its consumer, so the fence is the consumer's.
        copied = [s for s in self.plan.statements if isinstance(s, Move) and s not in self.plan.boxes]
        self.late = {owner(s.dst.memory) for s in copied if s in self.plan.deferred or walk.communicates(s)}
        self.late &= self._read_asynchronously()
        # What its threads read, and TMA then overwrites. A load from shared memory can still be queued at the pop.
        products = team.role.fragments.products
        by_threads = (s for s in self.statements if s not in self.plan.boxes and s not in self.plan.bulk)
        read = (m for s in by_threads if s not in products or products[s].method != "wgmma" for m in walk.reads(s))
        filled = {m for s in (*self.plan.boxes, *self.plan.bulk) for m in map(walk.storage, walk.writes(s))}
        self.overwritten = (
            set(map(walk.storage, read)) & {*filled, *self.plan.mirrors} if self.plan.architecture.tma else set()
        )

    def _needs_fence(self, statement: ir.Stmt) -> bool:
        if isinstance(statement, ir.Pop) and statement.ring in self.overwritten:
            return True
        return isinstance(statement, ir.Push | ir.Pop) and statement.ring in self.fenced

    def _read_asynchronously(self) -> set[Owner]:
        products = self.plan.compute.fragments.products if self.plan.compute else {}
        regions = [region for s, product in products.items() if product.method == "wgmma" for region in (s.a, s.b)]
        regions += [s.src for s in (*self.plan.boxes, *self.plan.bulk) if isinstance(s, ir.Copy | ir.Send)]
        return {owner(r.memory) for r in regions if not isinstance(r.memory, ir.Tensor)} & set(self.plan.storage)

    def emit(self) -> None:
        if any(isinstance(s, PingPong) for s in self.statements):
            with self.f.when(self.f.compare("uge", self.team.warp, 4 * (self.groups - 1))):
                self._ping_pong(takes=False)
        self._block(self.body)
        pipes.close(self.team, self.staged)
        self.team.finish()
        if any(s in self.plan.boxes and s not in self.plan.deferred for s in self.statements):
            ptx.asm(self.f, "cp.async.bulk.wait_group 0;")

    def _block(self, body: ir.Body) -> None:
        outer, self.running = self.running, []  # nothing in here touches what the outer products use
        overlapped: list[ir.Memory] = []  # what was worked on while products ran
        for at, statement in enumerate(body):
            if self.team.element is None:
                needed = max((n + 1 for n, p in enumerate(self.running) if self._needs(statement, p)), default=0)
                if needed and overlapped:
                    matmul.hold_back(self.team, list(dict.fromkeys(overlapped)))
                    overlapped = []
                self._settle(needed)
                if self.running and isinstance(statement, ir.Map | ir.Reduce):
                    written = (memory for s in walk.statements([statement]) for memory in walk.writes(s))
                    overlapped += [m for m in written if m in self.team.registers and m.dtype is float32]
                if not isinstance(statement, ir.While):
                    self._meet(statement)
                if is_asynchronous(self.team.role, statement) and not self.running:
                    self._prepare(body[at + 1 :])
                for gated, ring in self.plan.gates:
                    if gated is statement:
                        rings.gate(self.team, statement, ring)
                if self._needs_fence(statement):
                    releases = takewhile(lambda s: isinstance(s, ir.Push | ir.Pop), reversed(body[:at]))
                    if not any(map(self._needs_fence, releases)):
                        ptx.asm(self.f, _PROXY_FENCE)
            self._statement(statement)
            another = any(self._gathers(s) and s not in self.barriers for s in body[at + 1 : at + 2])
            if self._gathers(statement) and not another:
                ptx.asm(self.f, "cp.async.wait_all;")
        self._settle(len(self.running))
        self.running = outer

    def _gathers(self, statement: ir.Stmt) -> bool:
        return transfers.gathered(statement, self.plan.constant) is not None

    def _prepare(self, following: ir.Body) -> None:
        """ptxas runs products one by one if an accumulator is set up while another is in flight."""
        for statement in takewhile(lambda s: isinstance(s, ir.Wait | ir.Matmul), following):
            if isinstance(statement, ir.Matmul) and statement.accumulate and is_asynchronous(self.team.role, statement):
                matmul.pin(self.team, statement.dst.memory)

    def _drain(self, statement: Drain) -> None:
        if statement.wholly:
            matmul.settle(self.team, statement.products, 0)
        else:
            self.running = []
            ptx.asm(self.f, f"wgmma.wait_group.sync.aligned {len(statement.products)};")

    def _ping_pong(self, takes: bool) -> None:
        f = self.f
        group = f.binary("urem", f.add(f.binary("lshr", self.team.warp, 2), int(not takes)), self.groups)
        ptx.asm(f, f"bar.{'sync' if takes else 'arrive'} $0, 256;", f.add(group, BARRIERS - self.groups))

    def _settle(self, count: int) -> None:
        done, self.running = self.running[:count], self.running[count:]
        matmul.settle(self.team, done, len(self.running))

    def _needs(self, statement: ir.Stmt, product: ir.Matmul) -> bool:
        """Whether a product in flight must end before a statement."""
        operands = {owner(product.a.memory), owner(product.b.memory)}
        operands |= {other for memory in operands for other in self.plan.overlaid.get(memory, ())}
        if statement not in self.barriers and adds_in_turn(self.team.role, product, statement):
            return False
        for s in walk.statements([statement]):
            nested = s is not statement
            if s in self.barriers or isinstance(s, ir.Break | ir.Continue | ir.Check | ir.While):
                return True
            if isinstance(s, ir.Matmul) and (nested or not is_asynchronous(self.team.role, s)):
                return True
            if isinstance(s, ir.Push | ir.Pop) and s.ring in operands:
                return True
            if isinstance(s, ir.Reserve | ir.Wait) and self.team.leaves:
                return True
            changed = {owner(memory) for memory in walk.writes(s) if not isinstance(memory, ir.Tensor)}
            if changed & operands or product.dst.memory in (*changed, *walk.reads(s)):
                return True
        return False

    def _meet(self, statement: ir.Stmt) -> None:
        if statement in self.barriers:
            if self.fenced:
                ptx.asm(self.f, _PROXY_FENCE)
            self.team.barrier()

    def _in_map(self, statement: ir.Stmt, owner: Value | None) -> None:
        self.owner = owner
        self._statement(statement)

    def _statement(self, s: ir.Stmt) -> None:
        team, f = self.team, self.f
        team.begin(s)
        match s:
            case ir.Assign():
                f.store(team.value(s.value), team.variable(s.var))
            case ir.Store():
                self._store(s)
            case ir.Atomic():
                self._atomic(s)
            case ir.If():
                for taken in f.branches(team.value(s.condition)):
                    self._block(s.then if taken else s.otherwise)
            case ir.For():
                self._for(s)
            case ir.While():
                self._while(s)
            case ir.Break() | ir.Continue():
                f.jump(self.loops[-1][isinstance(s, ir.Break)])
            case ir.Check():
                self._check(s)
            case ir.Print():
                effects.log(team, s)
            case ir.Map():
                MapEmitter(team, s, self._in_map).emit()
            case ir.Matmul():
                matmul.MatmulEmitter(team, s).emit()
                self.running += [s] * is_asynchronous(team.role, s)
            case ir.Reduce():
                reductions.reduce(team, s)
            case ir.Scan():
                reductions.scan(team, s)
            case ir.Reserve() | ir.Wait():
                rings.acquire(team, s)
                if isinstance(s, ir.Wait) and s.slot.ring in self.late:
                    ptx.asm(f, _PROXY_FENCE)
            case ir.Push() | ir.Pop():
                rings.release(team, s)
            case ir.Rebind():
                rings.rebind(team, s)
            case ir.Copy(cores=ir.Cores() as cores):
                network.remote_copy(team, s, cores)
                copies.finish(team, [s] * (s.transfer is None))
            case ir.Copy() | ir.SharedLoad():
                copies.start(team, s)
                if isinstance(s, ir.SharedLoad) or s.transfer is None:
                    copies.finish(team, [s])
            case ir.Await():
                own = [c for c in self.statements if isinstance(c, ir.Copy) and c.transfer is s.transfer]
                copies.finish(team, list(own))
                network.await_messages(team, s, s.transfer)
                for end in sorted(
                    self.staged, key=lambda end: isinstance(end, ir.Send)
                ):  # loads overlap the others' waits
                    if end.transfer is s.transfer:
                        pipes.finish(team, end, s)
            case ir.SemaphoreWait():
                network.wait(team, s)
            case ir.Signal():
                network.signal(team, s)
            case ir.Send() | ir.Receive() if s.pipe in self.plan.direct:
                direct_pipes.exchange(team, s)
            case ir.Send() | ir.Receive() if s in self.staged:
                pipes.start(team, s)
                if s.transfer is None:
                    pipes.finish(team, s, s)
            case ir.Send() | ir.Receive():
                network.post(team, s)
                if s.transfer is None:
                    network.await_messages(team, s, team.role.program)
            case PlaneProduct():
                PlaneProductEmitter(team, s).emit()
            case PingPong():
                self._ping_pong(s.takes)
            case Discard():
                pass
            case ir.TargetStatement():
                assert isinstance(s, Drain)
                self._drain(s)
            case _:
                assert_never(s)

    def _store(self, s: ir.Store) -> None:
        team, value = self.team, self.team.value(s.value)
        if s.memory in team.registers:
            team.put(s.memory, {team.cell(s.indices): value})
            return
        at = [team.index(index) for index in s.indices]
        with team.only(self.owner if team.element else team.leader):
            team.write(s.memory, at, [value], guarded=s.guarded)

    def _atomic(self, s: ir.Atomic) -> None:
        team = self.team
        at, value = [team.index(index) for index in s.indices], team.value(s.value)
        if s.old is None:
            with team.only(self.owner if team.element else team.leader):
                effects.combine(team, s, at, [value])
        elif team.element:
            self.f.store(effects.atomic(team, s, at, value), team.variable(s.old))
        else:
            self.f.store(team.by_leader(value.type, lambda: effects.atomic(team, s, at, value)), team.variable(s.old))

    def _check(self, s: ir.Check) -> None:
        """In a map the thread goes on, which is safe since every doubtful access there is also guarded."""
        team = self.team
        failed = self.f.binary("xor", team.value(s.condition), 1)
        with self.f.when(failed):
            team.report(i32(team.frame.sites[s]), [team.value(value) for value in s.values])
        if team.element is None:
            team.leave_if(failed)

    def _iteration(self, body: ir.Body, end: str) -> None:
        self.loops.append((self.f.fresh("next"), end))
        self._block(body)
        self.f.place(self.loops.pop()[0])

    def _for(self, s: ir.For) -> None:
        team, f, end = self.team, self.f, self.f.fresh("end")
        ranges = [team.facts.interval(part) for part in (s.start, s.stop, s.step)]
        type = "i32" if all(abs(bound) < 1 << 30 for bounds in ranges for bound in bounds) else "i64"
        signed = s.var.dtype.kind == "int"
        start, stop, step = (ptx.resized(f, team.value(part), type, signed) for part in (s.start, s.stop, s.step))
        may_wrap = ex.constant(s.step) not in (1, -1) and sum(max(map(abs, bounds)) for bounds in ranges[1:]) >= 1 << 63
        conditions = searches.search_conditions(team, s)
        stride = ex.constant(s.step) or step
        loop = searches.search(team, s, conditions) if conditions else f.loop(start, stop, stride, type, may_wrap)
        with loop as index:
            f.store(ptx.resized(f, index, f"i{s.var.dtype.bits}", signed=True), team.variable(s.var))
            for tile in self.prefetched.get(s, ()):
                prefetches.fetch(team, tile, f.binary("sub", stop, index))
            self._iteration(s.body, end)
        f.place(end)

    def _while(self, s: ir.While) -> None:
        team, f = self.team, self.f
        head, end, iterations = f.fresh("while"), f.fresh("end"), f.variable("i32", Value("i32", "0"))
        f.place(head)
        if team.element is None:
            self._meet(s)
        f.jump_unless(team.value(s.condition), end)
        self._iteration(s.body, end)
        f.store(count := f.add(f.load("i32", iterations), 1), iterations)
        f.jump_unless(f.compare("eq", f.binary("urem", count, _POLL_EVERY), 0), head)
        if team.element is None:
            team.leave_if(team.any(team.aborted()))
        else:
            f.jump_unless(f.binary("xor", team.aborted(), 1), end)
        f.jump(head)
        f.place(end)
