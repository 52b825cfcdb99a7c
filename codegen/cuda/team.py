"""The threads that run one program: their numbers, variables, barriers, bounded waits and failures.

They all run the program's scalar code alike, and share out the elements of its block statements.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from corelane.codegen.cuda import layouts, ptx
from corelane.codegen.cuda.arithmetic import Arithmetic, Index
from corelane.codegen.cuda.frame import REPORT_VALUES, LaunchFrame
from corelane.codegen.cuda.layouts import LANE_DIGITS
from corelane.codegen.cuda.plan import BROADCAST_BYTES, LaunchPlan, Role
from corelane.codegen.cuda.precision import FastMath
from corelane.codegen.llvm.builder import Function, Value, i32, literal
from corelane.dataflow import ir
from corelane.dataflow.analysis.ranges import alignment


class Team(Arithmetic):
    def __init__(self, function: Function, plan: LaunchPlan, frame: LaunchFrame, role: Role) -> None:
        super().__init__(function, role.facts, plan.architecture.converts_float8)
        self.plan, self.frame, self.role, self.threads = plan, frame, role, role.threads
        self.number = plan.roles.index(role)
        self.lane = frame.lane
        self.warp = function.binary("sub nuw", frame.warp, role.first // 32) if self.threads > 32 else i32(0)
        self.thread = function.binary("or disjoint", function.binary("shl", self.warp, 5), self.lane)
        self.leader = function.compare("eq", self.thread, 0)
        self._exit, self._drain, self._given_up = map(function.fresh, ("exit", "drain", "given_up"))
        self._places: dict[object, Value] = {}
        self.leaves = role.leaves

    def place(self, key: object, type: str, zeroed: bool = True) -> Value:
        """A variable of each thread, made when it is first named."""
        if key not in self._places:
            with self.f.at_entry():
                self._places[key] = self.f.variable(type, literal(type, 0) if zeroed else None)
        return self._places[key]

    def begin(self, statement: ir.Stmt) -> None:
        self.fast_math = self.plan.fast_math.get(statement, FastMath())

    def only(self, condition: Value | None) -> AbstractContextManager[None]:
        return self.f.when(condition) if condition else nullcontext()

    # The digits of a thread's number.

    def digits(self, strides: Sequence[int]) -> Index:
        """The sum of this thread's digits times these strides."""
        f, bases, result, digit = self.f, layouts.radices(self.threads), Index(), 0
        while digit < len(bases):
            first, count = digit, bases[digit]
            digit += 1
            while digit not in (LANE_DIGITS, len(bases)) and strides[digit] == strides[first] * count:
                count *= bases[digit]
                digit += 1
            if strides[first]:
                source, start = (self.lane, 0) if first < LANE_DIGITS else (self.warp, LANE_DIGITS)
                value = f.binary("urem", f.binary("udiv", source, math.prod(bases[start:first])), count)
                result = self.sum(result, Index(value, 0, 0, count - 1, 1), strides[first])
        return result

    def is_first(self, digits: Sequence[int]) -> Value | None:
        """Whether all these digits are zero."""
        bases = layouts.radices(self.threads)
        part = self.digits([math.prod(bases[:n]) * (n in digits) for n in range(len(bases))])
        return self.f.compare("eq", part.value, 0) if part.value else None

    def unravel(self, number: Value, shape: Sequence[int]) -> list[Index]:
        """The indices of the element with this row-major number."""
        quotients = [self.f.binary("udiv", number, math.prod(shape[d + 1 :])) for d in range(len(shape))]
        return [Index(self.f.binary("urem", q, n), 0, 0, n - 1, 1) for q, n in zip(quotients, shape, strict=True)]

    @contextmanager
    def count(self, stop: int, step: int = 1) -> Iterator[Index]:
        """`for index in range(0, stop, step)`, with no loop if there is one iteration."""
        if stop <= step:
            yield Index()
            return
        with self.f.loop(0, stop, step, "i32") as value:
            yield Index(value, 0, 0, (stop - 1) // step * step, alignment(step))

    # Working together.

    def barrier(self) -> None:
        text = f"barrier.sync {self.number + 1}, {self.threads};" if self.threads > 32 else "bar.warp.sync -1;"
        ptx.asm(self.f, text)

    def any(self, condition: Value) -> Value:
        """Whether it holds in any thread. It is a barrier too."""
        if self.threads == 32:
            return ptx.one(self.f, "i1", "bar.warp.sync -1; vote.sync.any.pred $0, $1, -1;", condition)
        return ptx.one(self.f, "i1", f"barrier.red.or.pred $0, {self.number + 1}, {self.threads}, $1;", condition)

    def by_leader(self, type: str, make: Callable[[], Value]) -> Value:
        """What one thread makes, in every thread."""
        f = self.f
        made = f.variable(type, literal(type, 0))
        with f.when(self.leader):
            f.store(make(), made)
        if self.threads == 32:
            return ptx.shuffle(f, "idx", f.load(type, made), 0)
        place = f.offset(self.frame.shared, self.plan.broadcast_offset + BROADCAST_BYTES * self.number)
        bits = ptx.to_bits(f, f.load(type, made))
        with f.when(self.leader):
            f.store(bits, place)
        self.barrier()
        result = f.load(bits.type, place)
        self.barrier()
        return ptx.from_bits(f, result, type)

    # Failing. A trap would spoil the context for everyone in the process, so a kernel reports and drains.

    def report(self, site: Value, values: Sequence[Value] = ()) -> None:
        """Record a failure in this thread, unless another came first."""
        f, frame = self.f, self.frame
        earlier = ptx.one(f, "i32", "atom.global.exch.b32 $0, [$1], 1;", frame.status)
        with f.when(f.compare("eq", earlier, 0)):
            report = f.load(ptx.GLOBAL, f.offset(frame.status, 8))
            words = [*(f.convert("zext", word, "i64") for word in (site, frame.core)), *values[:REPORT_VALUES]]
            for n, word in enumerate(words, 1):
                f.store(word, f.offset(report, 8 * n))
            ptx.asm(f, "fence.acq_rel.sys; st.volatile.global.b64 [$0], $1;", report, frame.number)

    def aborted(self) -> Value:
        return self.f.compare("ne", ptx.one(self.f, "i32", "ld.volatile.global.b32 $0, [$1];", self.frame.status), 0)

    @contextmanager
    def _polling(self, ready: Callable[[], Value], patience: int) -> Iterator[None]:
        """Spin until `ready`. The body runs if time is up or anything has failed, as seen every `patience` tries."""
        f = self.f
        again, end, slow = map(f.fresh, ("again", "end", "slow"))
        f.terminate(f'br {ready()}, label %{end}, label %{slow}, !prof !{{!"branch_weights", i32 2000, i32 1}}')
        f.place(slow)
        tries, since = f.variable("i32", i32(0)), f.variable("i32", i32(0))
        f.place(again)
        f.jump_unless(f.binary("xor", ready(), 1), end)
        count = f.add(f.load("i32", tries), 1)
        f.store(count, tries)
        f.jump_unless(f.compare("eq", f.binary("and", count, patience - 1), 0), again)
        nanoseconds = ptx.one(f, "i64", "mov.u64 $0, %globaltimer;")
        now = f.convert("trunc", f.binary("lshr", nanoseconds, 20), "i32")
        start = f.select(f.compare("eq", count, patience), now, f.load("i32", since))
        f.store(start, since)
        limit = min(math.ceil(self.plan.context.timeout * 1e9 / (1 << 20)), (1 << 31) - 1)
        f.jump_unless(f.binary("or", self.aborted(), f.compare("ugt", f.binary("sub", now, start), limit)), again)
        yield
        f.place(end)

    def wait(self, statement: ir.Stmt, ready: Callable[[], Value], patience: int, by_one_warp: bool = False) -> None:
        """A bounded wait by all threads, or by one warp for all.

        `ready` must agree throughout a warp. If any lane might spin alone, ptxas gives up its uniform registers and
        branches in the whole kernel.

        After a failure a team leaves as one. A compute program whose course no data can change runs on instead, which
        spares it a vote at every wait.
        """
        f, site = self.f, i32(self.frame.sites[statement])
        failed = f.variable("i1", Value("i1", "0"))
        with self.only(f.compare("eq", self.warp, 0) if by_one_warp else None), self._polling(ready, patience):
            f.store(Value("i1", "1"), failed) if self.leaves else self.report(site)
        if self.leaves:
            with f.when(f.load("i1", failed) if self.threads == 32 else self.any(f.load("i1", failed))):
                f.store(site, self.place("site", "i32"))
                f.jump(self._given_up)
            if self.threads == 32:
                self.barrier()

    def leave_if(self, condition: Value) -> None:
        """The condition is the same in every thread, and the failure has been reported."""
        with self.f.when(condition):
            self.f.jump(self._drain)

    def finish(self) -> None:
        """The program's end. All waits share the way here, so that a long loop still fits the instruction cache."""
        f = self.f
        f.jump(self._exit)
        f.place(self._given_up)
        self.report(f.load("i32", self.place("site", "i32")))
        f.place(self._drain)
        ptx.asm(f, "nanosleep.u32 1000000;")  # copies in flight must land before their memory goes
        f.place(self._exit)
