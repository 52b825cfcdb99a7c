"""A program that takes time stamps, from its multiprocessor's cycle counter into a log in global memory.

The first thread of the program writes them. A stamp waits for no memory, and the log's state is three registers,
so products stay in flight across it. Addresses in a header count from the first header. The counters of two
multiprocessors do not agree, so a header also gets the GPU's nanoseconds at its first and last stamps.
"""

from __future__ import annotations

from dataclasses import replace

from corelane.codegen.cuda import compiler, ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.overlap import Drain
from corelane.codegen.cuda.plan import Context
from corelane.codegen.cuda.program import ProgramEmitter
from corelane.codegen.llvm import stamps
from corelane.codegen.llvm.builder import Value, i32
from corelane.dataflow import ir
from corelane.dataflow.passes.manager import run_passes
from corelane.dataflow.passes.marks import STARTED, TRANSFERS, Mark, marks_of, note_origins, origin

BEGAN, ENDED = 4, 6  # words of a header, two each
_FINISHED = Mark(None, "stall", text="waits for its last transfers")
_TURN = Mark(None, "queued", text="waits for its turn on the tensor cores")


class StampedProgramEmitter(ProgramEmitter):
    def __init__(self, team: MemoryEmitter, launch: int) -> None:
        super().__init__(team)
        self.track = stamps.Track(self.plan.launch.programs.index(team.role.program))
        self._first_log = stamps.first_header(self.plan.context.kernel, launch) + self.track.program
        self._marks = marks_of(self.body, keeps_arithmetic=True)
        for (
            s,
            mark,
        ) in self._marks.items():  # a transfer with no handle is awaited at once, and that is most of its time
            if isinstance(s, TRANSFERS) and getattr(s, "transfer", None) is None and s not in self.plan.deferred:
                self._marks[s] = mark._replace(phase="stall")
        self._next, self._end, self._last = (team.place(("log", n), "i32") for n in range(3))

    def _in_logs(self, offset: Value) -> Value:
        f = self.f
        return f.add(self.team.frame.scalars[stamps.LOGS], f.convert("zext", offset, "i64"))

    def _header(self, word: int) -> Value:
        f, frame = self.f, self.team.frame
        log = f.add(f.mul(frame.core, len(self.plan.launch.programs)), self._first_log)
        return self._in_logs(f.add(f.mul(log, 4 * stamps.HEADER_WORDS), 4 * word))

    def _stamp(self, mark: Mark) -> None:
        """A log starts as zeros, so one addition makes a record or adds to the totals."""
        f, number = self.f, self.track.number(mark)
        now = ptx.one(f, "i32", "mov.u32 $0, %clock;")
        record, end, last = (f.load("i32", place) for place in (self._next, self._end, self._last))
        fits = f.compare("ult", record, end)
        words = f.select(fits, i32(number), 1), f.select(fits, now, f.binary("sub", now, last))
        # The leader's number is zero. Without it the address is uniform, and ptxas branches to gather a warp's sums.
        place = self._in_logs(f.add(f.add(record, f.select(fits, i32(0), 8 * number)), self.team.thread))
        text = "{ .reg .b64 pair; mov.b64 pair, {$2, $3}; @$0 red.global.add.u64 [$1], pair; }"
        ptx.asm(f, text, self.team.leader, place, *words)
        f.store(f.add(record, f.select(fits, i32(8), 0)), self._next)
        f.store(now, self._last)

    def _stamp_by_both_clocks(self, mark: Mark, word: int) -> None:
        nanoseconds = ptx.one(self.f, "i64", "mov.u64 $0, %globaltimer;")
        self._stamp(mark)
        ptx.asm(self.f, "@$0 st.global.u64 [$1], $2;", self.team.leader, self._header(word), nanoseconds)

    def emit(self) -> None:
        f = self.f
        for word, place in ((stamps.NEXT, self._next), (stamps.END, self._end)):
            f.store(ptx.one(f, "i32", "ld.global.u32 $0, [$1];", self._header(word)), place)
        self._stamp_by_both_clocks(STARTED, BEGAN)
        super().emit()
        self._stamp_by_both_clocks(_FINISHED, ENDED)
        ptx.asm(
            f, "@$0 st.global.u32 [$1], $2;", self.team.leader, self._header(stamps.NEXT), f.load("i32", self._next)
        )

    def _statement(self, s: ir.Stmt) -> None:
        super()._statement(s)
        if self.team.element is None and (mark := self._marks.get(s)):
            self._stamp(mark)

    def _products_ended(self, last: ir.Matmul) -> None:
        """An asynchronous product takes its time where it is waited for."""
        if source := origin(last):
            self._stamp(Mark(source, "work"))

    def _settle(self, count: int) -> None:
        done = self.running[:count]
        super()._settle(count)
        if done:
            self._products_ended(done[-1])

    def _drain(self, statement: Drain) -> None:
        super()._drain(statement)
        self._products_ended(statement.products[-1])

    def _ping_pong(self, takes: bool) -> None:
        super()._ping_pong(takes)
        if takes:
            self._stamp(_TURN)


def with_origins(context: Context) -> tuple[ir.Kernel, ir.Kernel]:
    """The kernel as it runs, once its loads are forwarded, and the one that `generate` takes for it."""
    code = compiler.PtxModule(context)
    as_run = run_passes(context.kernel, compiler.PASSES[:1], code)
    return as_run, replace(run_passes(as_run, [note_origins], code), scalars=(*as_run.scalars, stamps.LOGS))


def generate(context: Context) -> tuple[compiler.PtxModule, list[list[stamps.Track]]]:
    code, tracks = compiler.PtxModule(context), dict[ir.Program, stamps.Track]()

    def emitter(team: MemoryEmitter) -> ProgramEmitter:
        made = StampedProgramEmitter(team, code.plans.index(team.plan))
        tracks[team.role.program] = made.track
        return made

    run_passes(context.kernel, compiler.PASSES[1:], code)
    compiler.emit_module(code, emitter)
    return code, [[tracks[program] for program in plan.launch.programs] for plan in code.plans]
