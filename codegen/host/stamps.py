"""A program that takes time stamps. It is emitted from the same decisions as one that does not."""

from __future__ import annotations

from corelane.codegen.host.atomics import define_now
from corelane.codegen.host.core import Core
from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.programs import ProgramCode
from corelane.codegen.host.records import WORKER
from corelane.codegen.host.slots import Resolution
from corelane.codegen.llvm import stamps
from corelane.codegen.llvm.builder import Module, i64
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.marks import STARTED, Mark, marks_of, origin

CLOCK = "corelane_clock"  # the function that gives the ticks which stamps count
_INSTANT = (ir.Push, ir.Pop)  # a count in the frame


def _define_stamp(module: Module, cpu: Cpu) -> None:
    """x86's own counter takes a third of the time of the system's clock, and does not drain the pipeline."""
    define_now(module, cpu)
    f = module.function(CLOCK, [], "i64")
    f.emit(f"ret {f.call('i64', 'llvm.readcyclecounter' if cpu.is_x86 else 'now')}")
    f = module.function("stamp", ["i64", "i64", "ptr"], prefix="internal", suffix="noinline")
    header, mark, worker = f.args
    thread = f.binary("shl", WORKER.get(f, worker, "number"), stamps.PROCESSOR_SHIFT)
    stamps.append(f, header, mark, f.call("i64", CLOCK), thread)
    f.emit("ret void")


class StampedProgramCode(ProgramCode):
    def __init__(self, layout: LaunchLayout, program: ir.Program) -> None:
        if "stamp" not in layout.module.functions:
            _define_stamp(layout.module, layout.cpu)
        self.track = stamps.Track(layout.launch.programs.index(program))
        marks = marks_of(program.body, keeps_arithmetic=True)
        self._marks = {s: mark for s, mark in marks.items() if not isinstance(s, _INSTANT)}
        self._mark: Mark | None = None  # that which will follow the statement that is being emitted
        super().__init__(layout, program)

    def _stamp(self, mark: Mark) -> None:
        f, layout = self.f, self.layout
        first = stamps.first_header(layout.kernel, layout.number) + self.track.program
        log = f.add(f.mul(self.index, len(layout.launch.programs)), first)
        header = f.add(self.leaf(stamps.LOGS), f.mul(log, 8 * stamps.HEADER_WORDS))
        f.call("void", "stamp", header, i64(self.track.number(mark)), self.worker)

    def body(self, body: ir.Body) -> None:
        if not self.track.marks:
            self._stamp(STARTED)
        super().body(body)

    def statement(self, s: ir.Stmt) -> None:
        outer, self._mark = self._mark, self._marks.get(s)
        if self._mark and isinstance(s, ir.Copy | ir.SharedLoad):
            self._mark = self._mark._replace(text=self._copying(s))
        elif isinstance(s, ir.Await) and s.transfer not in self._piped:  # its copies were made at once
            self._mark = None
        super().statement(s)
        if self._mark:
            self._stamp(self._mark)
        self._mark = outer

    def _copying(self, s: ir.Copy | ir.SharedLoad) -> str:
        source, target = walk.storage(s.src.memory), walk.storage(s.dst.memory)
        if target in self.layout.references:
            return f"puts a reference to a block of `{source.name}` in `{target.name}`, and copies nothing"
        if source in self.layout.forwarded_outputs:
            return f"copies only those blocks of `{source.name}` that were not computed in `{target.name}` itself"
        return f"copies `{source.name}` to `{target.name}`" + " on other cores" * walk.communicates(s)

    def _run(self, code: Core) -> None:
        """The work that an elided copy leaves to do falls to the consumer, after its wait."""
        if isinstance(code, Resolution) and self._mark and isinstance(wait := self._mark.statement, ir.Wait):
            self._stamp(self._mark._replace(ends=False))
            reference = self.layout.references[wait.slot.ring]
            block = f"a block of `{reference.source.tensor.name}`"
            if reference.packed:
                text = f"packs {block} for its product, or finds it packed"
            else:
                text = f"finds {block} where it lies" if self.is_viewed(wait.slot.ring) else f"gathers {block}"
            self._mark = Mark(wait, "work", True, text)
        super()._run(code)

    def _await(self, s: ir.Stmt, transfer: object) -> None:
        if self._mark and not isinstance(s, ir.Await):
            self._stamp(self._mark._replace(ends=False))
            self._mark = self._mark._replace(phase="stall")
        super()._await(s, transfer)

    def _step_aside(self, s: ir.Stmt) -> None:
        """A loop that watches a tensor gives up its thread, and must not be charged with what others then do."""
        if not isinstance(s, ir.While) or (source := origin(s)) is None:
            return super()._step_aside(s)
        self._stamp(Mark(source, "work"))
        super()._step_aside(s)
        self._stamp(Mark(source, "queued", text="lets other cores run"))
