"""A program that takes time stamps, from its multiprocessor's cycle counter into a log in global memory.

The lanes of the program's first warp keep its latest 32 stamps in two registers, and write 16 or more at a time.
So a stamp takes no branch and waits for no memory, and products stay in flight across it.

Addresses in a header count from the first header. The counters of two multiprocessors do not agree, so a
header also gets the GPU's nanoseconds at its first and last stamps.
"""

from __future__ import annotations

from dataclasses import replace

from corelane.codegen.cuda import compiler, ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.overlap import Drain, PingPong
from corelane.codegen.cuda.plan import Context
from corelane.codegen.cuda.program import ProgramEmitter
from corelane.codegen.llvm import stamps
from corelane.codegen.llvm.builder import Value, i32
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import run_passes
from corelane.dataflow.passes.marks import STARTED, TRANSFERS, Mark, marks_of, note_origins, origin

BEGAN, ENDED = 4, 6  # words of a header, two each
_BATCH = 16  # stamps that are worth writing, and the most between two looks at whether they are
_OWN = ir.Matmul | Drain | PingPong  # may take a stamp without a mark
_FINISHED = Mark(None, "stall", text="waits for its last transfers")
_TURN = Mark(None, "queued", text="waits for its turn on the tensor cores")


class StampedProgramEmitter(ProgramEmitter):
    def __init__(self, team: MemoryEmitter, launch: int) -> None:
        super().__init__(team)
        self.track = stamps.Track(self.plan.launch.programs.index(team.role.program))
        self._first_log = stamps.first_header(self.plan.context.kernel, launch) + self.track.program
        self._marks = marks_of(self.body, keeps_arithmetic=True)
        # A transfer with no handle is awaited at once, and that is most of its time.
        for s, mark in self._marks.items():
            if isinstance(s, TRANSFERS) and getattr(s, "transfer", None) is None and s not in self.plan.deferred:
                self._marks[s] = mark._replace(phase="stall")
        self._next, self._written, self._end, self._mark, self._time = (team.place(("log", n), "i32") for n in range(5))
        self._unchecked = 0  # the most stamps since the last look, on any way to here

    def _in_logs(self, offset: Value) -> Value:
        f = self.f
        return f.add(self.team.frame.scalars[stamps.LOGS], f.convert("zext", offset, "i64"))

    def _header(self, word: int) -> Value:
        f, frame = self.f, self.team.frame
        log = f.add(f.mul(frame.core, len(self.plan.launch.programs)), self._first_log)
        return self._in_logs(f.add(f.mul(log, 4 * stamps.HEADER_WORDS), 4 * word))

    def _stamp(self, mark: Mark) -> None:
        """Records have 8 bytes, and each lane keeps every 32nd."""
        if self._unchecked >= _BATCH:
            self._write(_BATCH)
        f, now = self.f, ptx.one(self.f, "i32", "mov.u32 $0, %clock;")
        record = f.load("i32", self._next)
        is_mine = f.compare("eq", f.binary("and", record, 8 * 31), f.mul(self.team.lane, 8))
        for place, word in ((self._mark, i32(self.track.number(mark))), (self._time, now)):
            f.store(f.select(is_mine, word, f.load("i32", place)), place)
        f.store(f.add(record, 8), self._next)
        self._unchecked += 1

    def _write(self, least: int) -> None:
        """If so many are waiting. A log starts as zeros, so one addition makes a record or adds to the totals."""
        f, lane = self.f, self.team.lane
        stop, start, end = (f.load("i32", place) for place in (self._next, self._written, self._end))
        with f.when(f.compare("uge", f.binary("sub", stop, start), 8 * least)):
            mark, time = f.load("i32", self._mark), f.load("i32", self._time)
            taken = f.binary("sub", time, ptx.shuffle(f, "idx", time, f.binary("and", f.add(lane, -1), 31)))
            record = f.add(start, f.binary("and", f.binary("sub", f.mul(lane, 8), start), 8 * 31))
            fits = f.compare("ult", record, end)
            place = self._in_logs(f.select(fits, record, f.add(end, f.mul(mark, 8))))
            writes = f.binary("and", f.compare("ult", record, stop), f.compare("eq", self.team.warp, 0))
            text = "{ .reg .b64 pair; mov.b64 pair, {$2, $3}; @$0 red.global.add.u64 [$1], pair; }"
            ptx.asm(f, text, writes, place, f.select(fits, mark, 1), f.select(fits, time, taken))
            f.store(stop, self._written)
        self._unchecked = 0

    def _stamp_by_both_clocks(self, mark: Mark, word: int) -> None:
        nanoseconds = ptx.one(self.f, "i64", "mov.u64 $0, %globaltimer;")
        self._stamp(mark)
        ptx.asm(self.f, "@$0 st.global.u64 [$1], $2;", self.team.leader, self._header(word), nanoseconds)

    def emit(self) -> None:
        f = self.f
        for word, place in ((stamps.NEXT, self._next), (stamps.NEXT, self._written), (stamps.END, self._end)):
            f.store(ptx.one(f, "i32", "ld.global.u32 $0, [$1];", self._header(word)), place)
        self._stamp_by_both_clocks(STARTED, BEGAN)
        super().emit()
        self._write(_BATCH)
        self._stamp_by_both_clocks(_FINISHED, ENDED)
        self._write(1)
        used = f.intrinsic("umin", f.load("i32", self._next), f.load("i32", self._end))
        ptx.asm(f, "@$0 st.global.u32 [$1], $2;", self.team.leader, self._header(stamps.NEXT), used)

    def _block(self, body: ir.Body) -> None:
        before = self._unchecked
        super()._block(body)
        self._unchecked = max(self._unchecked, before)

    def _iteration(self, body: ir.Body, end: str) -> None:
        is_stamped = self.team.element is None and any(
            s in self._marks or isinstance(s, _OWN) for s in walk.statements(body)
        )
        if is_stamped:
            self._write(_BATCH)
        super()._iteration(body, end)
        self._unchecked = _BATCH if is_stamped else self._unchecked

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
