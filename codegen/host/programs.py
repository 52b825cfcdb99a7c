"""A program as a stackless coroutine. All that it must remember is in its core's frame, so blocking is a return."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from corelane.codegen.host.amx import TileMatmulCode
from corelane.codegen.host.core import Core
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.maps import MapCode
from corelane.codegen.host.matmul import MatmulCode
from corelane.codegen.host.movement import MovementCode, shared_word
from corelane.codegen.host.packed import PlaneProductCode
from corelane.codegen.host.records import FRAME, PROGRAM
from corelane.codegen.host.reductions import reduction_code
from corelane.codegen.host.scheduler import frame_of
from corelane.codegen.host.slots import Resolution, announce, bind_forwarded, slot_address
from corelane.codegen.host.statements import Statements
from corelane.codegen.host.tiling import tiling
from corelane.codegen.llvm.builder import Value, i64
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.packed_products import PlaneProduct


class ProgramCode(Statements):
    def __init__(self, layout: LaunchLayout, program: ir.Program) -> None:
        super().__init__(layout, f"program{layout.launch.programs.index(program)}")
        f, layout.program = self.f, program
        self.record = layout.frame.offset(program, PROGRAM.size)
        self._resumes: list[int] = []
        self._read = effects.read(program.body)
        self._piped = {s.transfer for s in walk.statements(program.body) if isinstance(s, ir.Send | ir.Receive)}
        f.jump("resume")
        f.place("start")
        self.body(program.body)
        self._note("resume", -1)
        f.terminate("ret i1 0")
        f.place("resume")
        cases = " ".join(f"i64 {n}, label %resume{n}" for n in self._resumes)
        where = PROGRAM.get(f, f.offset(self.frame, self.record), "resume")
        f.terminate(f"switch {where}, label %finished [i64 0, label %start {cases}]")
        f.place("finished")
        f.emit("ret i1 0")

    def recall(self, key: Hashable, type: str) -> Value:
        return self.f.load(type, self.word(key))

    def _note(self, field: str, value: Value | int) -> None:
        PROGRAM.put(self.f, self.f.offset(self.frame, self.record), field, value)

    def _resume_point(self, s: ir.Stmt, second: bool) -> int:
        self._resumes.append(2 * self.layout.site[s] + 2 + second)
        return self._resumes[-1]

    def _retry_here(self, s: ir.Stmt) -> None:
        self.f.place(f"resume{self._resume_point(s, False)}")

    def _block_unless(self, ready: Value, has: Value, wants: Value | int) -> None:
        """Return to the scheduler, to go on from the last `_retry_here`."""
        with self.f.when(self.f.binary("xor", ready, -1)):
            for field, value in (("resume", self._resumes[-1]), ("has", has), ("wants", wants)):
                self._note(field, value)
            self.f.terminate("ret i1 0")

    def _step_aside(self, s: ir.Stmt) -> None:
        point = self._resume_point(s, True)
        self._note("resume", point)
        self.f.terminate("ret i1 0")
        self.f.place(f"resume{point}")

    def _progressed(self) -> None:
        FRAME.put(self.f, self.frame, "progress", 1)

    def refuelled(self, loop: ir.For | ir.While) -> None:
        """A `while` that watches a tensor may be waiting for another core, which must then get a turn."""
        scalar = (s for s in walk.statements([loop]) if not isinstance(s, ir.Copy | ir.SharedLoad))
        reads = [memory for s in scalar for memory in walk.reads(s)]
        if isinstance(loop, ir.While) and not walk.written_tensors(self.layout.launch).isdisjoint(reads):
            self.layout.isolated = False
            self.f.call("void", "corelane_wake", self.state, frame_of(self.f, self.state, self.index))
            self._step_aside(loop)

    def _run(self, code: Core) -> None:
        with self.f.when(self.call(code)):
            self.f.terminate("ret i1 1")

    def statement(self, s: ir.Stmt) -> None:
        layout, name = self.layout, f"{type(s).__name__.lower()}{self.layout.site[s]}"
        match s:
            case ir.Map():
                self._run(MapCode(layout, name, s))
            case ir.Matmul():
                dot = tiling(s, self.cpu).dot
                self._run((TileMatmulCode if dot and dot.is_tiled else MatmulCode)(layout, name, s))
            case PlaneProduct():
                self._run(PlaneProductCode(layout, name, s))
            case ir.Reduce() | ir.Scan():
                self._run(reduction_code(layout, name, s))
            case ir.Copy() | ir.SharedLoad() | ir.Print():
                self._run(MovementCode(layout, name, s))
            case ir.Signal() | ir.Send() | ir.Receive():
                self._run(MovementCode(layout, name, s))
                self._progressed()
                if not isinstance(s, ir.Signal) and s.transfer is None:
                    self._await(s, s)
            case ir.Await():
                if s.transfer in self._piped:
                    self._await(s, s.transfer)
            case ir.SemaphoreWait():
                self._retry_here(s)
                has, wants = self.f.add(self._shared(s.semaphore), s.semaphore.initial), self.value(s.value)
                self._block_unless(self.f.compare("eq" if s.test == "eq" else "sge", has, wants), has, wants)
            case ir.Reserve() | ir.Wait():
                self._acquire(s, name)
            case ir.Push() | ir.Pop():
                self._release(s)
            case ir.Rebind():
                self._bind(s.slot, self.value(s.number))
            case _:
                super().statement(s)

    def _shared(self, key: object) -> Value:
        return self.f.op("i64", f"load atomic i64, {shared_word(self, key)} acquire, align 8")

    def _await(self, s: ir.Stmt, transfer: object) -> None:
        self._retry_here(s)
        pending = self._shared(transfer)
        self._block_unless(self.f.compare("eq", pending, 0), pending, 0)

    def _count(self, ring: ir.Ring, counter: str) -> Value:
        return self.recall((ring, counter), "i64")

    def _bind(self, slot: ir.Slot, number: Value) -> None:
        self.f.store(number, self.word((slot, "number")))
        if slot.ring not in self.layout.references:
            self.f.store(slot_address(self, slot.ring, number), self.word((slot, "pointer")))

    def _acquire(self, s: ir.Reserve | ir.Wait, name: str) -> None:
        f, ring, waits = self.f, s.slot.ring, isinstance(s, ir.Wait)
        own, other, lead = ("waited", "pushed", 0) if waits else ("reserved", "popped", ring.depth)
        reference = self.layout.references.get(ring) if waits else None
        if reference and self.looks_ahead(ring):
            # Letting the producer run first shows which block to prefetch.
            with f.when(f.compare("eq", f.add(self._count(ring, own), 1), self._count(ring, other))):
                self._progressed()
                self._step_aside(s)
        if (forwarded := self.layout.forwarded_outputs.get(ring)) and waits:
            announce(self, forwarded)
        elif forwarded:  # and letting the consumer run first shows where the block will go
            with f.when(f.compare("sle", self._count(ring, "announced"), self._count(ring, own))):
                self._progressed()
                self._step_aside(s)
        self._retry_here(s)
        number, released = self._count(ring, own), self._count(ring, other)
        self._block_unless(f.compare("slt", number, f.add(released, lead)), released, f.add(number, 1 - lead))
        f.store(f.add(number, 1), self.word((ring, own)))
        self._bind(s.slot, number)
        if forwarded:
            bind_forwarded(self, s.slot, number, reserved=not waits)
        if reference and s.slot in self._read:
            self._run(Resolution(self.layout, name, s.slot))

    def _release(self, s: ir.Push | ir.Pop) -> None:
        f = self.f
        own, held = ("pushed", "reserved") if isinstance(s, ir.Push) else ("popped", "waited")
        done = self._count(s.ring, own)
        with f.when(f.compare("sge", done, self._count(s.ring, held))):
            self.fault(s)
        f.store(f.add(done, 1), self.word((s.ring, own)))
        self._progressed()


def step_code(layout: LaunchLayout, programs: Sequence[ProgramCode]) -> Core:
    """The function that runs a core's programs in turn until none can go on, and returns whether all have ended."""
    step = Core(layout, "step", prefix="")
    f = step.f
    f.place("again")
    FRAME.put(f, step.frame, "progress", 0)
    for program in programs:
        with f.when(step.call(program)):
            f.terminate("ret i1 0")
    f.jump_unless(f.compare("eq", FRAME.get(f, step.frame, "progress"), 0), "again")
    ends = i64(-1)
    for program in programs:
        ends = f.binary("and", ends, PROGRAM.get(f, f.offset(step.frame, program.record), "resume"))
    f.emit(f"ret {f.compare('eq', ends, -1)}")
    return step
