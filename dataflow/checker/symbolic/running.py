"""Runs the threads of a state in one order, until each has ended, is blocked, or has a question about the data."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import controls, iteration_count
from corelane.dataflow.checker.symbolic import sums, transfers
from corelane.dataflow.checker.symbolic.code import Instruction
from corelane.dataflow.checker.symbolic.signals import Signals
from corelane.dataflow.checker.symbolic.states import FOLDED, Box, State
from corelane.dataflow.checker.symbolic.sums import Value
from corelane.dataflow.checker.symbolic.threads import Setting, ThreadView
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import Core, Rectangle, Thread

_SHORT = 3  # iterations; a loop of no more is not worth folding


class Runner:
    def __init__(self, setting: Setting, threads: Sequence[Thread]) -> None:
        """The threads are numbered from zero."""
        self.setting, self.threads = setting, threads
        self.signals = Signals(setting, threads)
        self.on_core: dict[Core, list[Thread]] = {}
        for thread in threads:
            self.on_core.setdefault(thread.core, []).append(thread)
        self._ready: deque[Thread] = deque()

    def instruction(self, state: State, thread: Thread) -> Instruction | None:
        """The thread's next, or None if it has ended."""
        instructions, at = self.setting.code[thread.program].instructions, state.threads[thread.number].at
        return instructions[at] if at < len(instructions) else None

    def question(self, view: ThreadView, instruction: Instruction) -> tuple[Value, ...]:
        """The values that must be numbers before the instruction can be done."""
        s = instruction.statement
        if instruction.kind == "test":
            assert isinstance(s, ir.For)
            return (view.before_end(s, view.values[s, "at"], view.values[s, "stop"]),)
        if not instruction.asks or (isinstance(s, ir.SharedLoad) and self.setting.alone):
            return ()
        return tuple(map(view.exact, instruction.asks))

    def run(self, state: State, woken: Iterable[Thread], answered: Thread | None = None, answer: Any = None) -> None:
        """`answered` goes first, with the numbers for its question."""
        self._ready.clear()
        self._ready.extend(woken)
        if answered is not None:
            self._advance(state, answered, answer, True)
        released = set(self._ready)
        while self._ready:
            thread = self._ready.popleft()
            if self.instruction(state, thread) is not None:
                if thread in released or state.threads[thread.number].question is None:
                    self._advance(state, thread, None, thread in released and answered is not None)
            released.discard(thread)
        self.rest(state)

    def rest(self, state: State) -> None:
        """Put the threads that have moved into the form in which states are compared."""
        for number in state.moved:
            progress, instruction = state.threads[number], self.instruction(state, self.threads[number])
            live, loops = (instruction.live, instruction.loops) if instruction else (set(), ())
            kept = progress.values.items()
            progress.values = {name: value for name, value in kept if name in live or isinstance(name, ir.CoreIndex)}
            progress.flights = transfers.merged(progress.flights, state.conditions)
            flights = tuple([flight[:5] for flight in progress.flights])
            progress.key = progress.at, progress.iterations, flights, progress.group, progress.question is None
            progress.position = (
                *(n for pair in zip(loops, progress.iterations, strict=True) for n in pair),
                progress.at,
            )
        state.moved.clear()

    def _advance(self, state: State, thread: Thread, answer: tuple[int, ...] | None, released: bool) -> None:
        """A thread that is not `released` stops at the top of a folded loop, where its iterations are joined."""
        view = ThreadView(self.setting, state, thread)
        progress, instructions = view.progress, view.code.instructions
        progress.question = None
        while progress.at < len(instructions) and progress.group is None:
            instruction = instructions[progress.at]
            self.setting.budget.spend(1)
            if answer is None:
                question = self.question(view, instruction)
                numbers = tuple(map(state.conditions.constant, question))
                at_top = instruction.kind == "test" and progress.iterations[-1] == FOLDED and not released
                if None in numbers or (at_top and isinstance(question[0], int)):
                    progress.question = question
                    if instruction.kind == "test":
                        progress.iterations = (*progress.iterations[:-1], FOLDED)
                    return
                answer = numbers  # type: ignore[assignment]
            assert answer is not None
            waiters = self._do(view, instruction, answer)
            if waiters is None:
                return
            answer, released = None, False
            if waiters:  # they go first, so that a counter is seen at each of its values
                self._ready.extendleft([thread, *waiters])
                return
            if isinstance(instruction.statement, ir.SemaphoreWait):  # and so do the others at a barrier
                self._ready.append(thread)
                return

    def _do(self, view: ThreadView, instruction: Instruction, answer: tuple[int, ...]) -> list[Thread] | None:
        """None if the thread is blocked. Otherwise the threads that should run before it goes on."""
        s, progress, onward = instruction.statement, view.progress, view.progress.at + 1
        waiters: list[Thread] | None = []
        view.certain = not walk.bodies(s) or instruction.kind != "quiet"
        for memory, mode in instruction.touches:
            view.use(s, view.place(s, memory), mode, Box())
        view.certain = True
        if instruction.kind in ("branch", "enter", "step") and self.setting.relevance.accesses[s]:
            view.touch(s)
        match instruction.kind:
            case "quiet":
                view.run([s])
            case "step":
                waiters = self._step(view, s, answer)
            case "await":
                waiters = [] if transfers.finish(view, None) else None
            case "jump":
                onward = instruction.target
            case "branch":
                onward = onward if answer[0] else instruction.target
            case _:
                assert isinstance(s, ir.For)
                if not self._count(view, instruction, s, answer):
                    onward = instruction.target
        if waiters is not None:
            progress.at = onward
        return waiters

    def _count(self, view: ThreadView, instruction: Instruction, s: ir.For, answer: tuple[int, ...]) -> bool:
        """One of a For's instructions. False if it jumps."""
        values, progress = view.values, view.progress
        match instruction.kind:
            case "enter":
                start, stop, step = map(view.exact, controls(s))
                if not isinstance(s.step, ir.Const) and view.conditions.bounds(step)[0] <= 0:
                    raise view.doubt(s, "loop in steps that are not positive")
                values[s, "at"], values[s, "stop"], values[s, "step"] = start, stop, step
                unrolled = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
                if unrolled and self.setting.folding:
                    unrolled = iteration_count(range(start, stop, step)) <= _SHORT  # type: ignore[arg-type]
                progress.iterations += (0 if unrolled else FOLDED,)
            case "test":
                values[s.var] = values[s, "at"] if answer[0] else view.terms.symbol(s.var.dtype.limits)
                return bool(answer[0])
            case "next":
                values[s, "at"] = sums.add(values[s, "at"], values[s, "step"])
                *outer, own = progress.iterations
                progress.iterations = (*outer, own + (own != FOLDED))
                return False
            case "leave":
                progress.iterations = progress.iterations[:-1]
        return True

    def _step(self, view: ThreadView, s: ir.Stmt, answer: tuple[int, ...]) -> list[Thread] | None:
        match s:
            case ir.Reserve() | ir.Push() | ir.Wait() | ir.Pop():
                neighbours = self.on_core[view.thread.core]
                if not transfers.ring_step(view, s, neighbours):
                    return None
                if isinstance(s, ir.Push | ir.Pop):
                    self._ready.extend(
                        each for each in neighbours if each is not view.thread and each not in self._ready
                    )
            case ir.Rebind():
                transfers.rebind(view, s)
            case ir.Copy() if s.cores is not None:
                transfers.remote_copy(view, s, self._cores(view, s, answer, True))
            case ir.SharedLoad() if not self.setting.alone:
                return self._share(view, s, answer)
            case ir.Copy() | ir.SharedLoad():
                transfers.local_copy(view, s)
            case ir.Send() | ir.Receive():
                self._ready.extend(transfers.offer(view, s, self._cores(view, s, answer, isinstance(s, ir.Receive))))
            case ir.Await():
                return [] if transfers.finish(view, s.transfer) else None
            case ir.Signal():
                cores = self._cores(view, s, answer, True) if s.cores else [view.thread.core]
                woken = self.signals.signal(view, s, answer[-1] if s.op == "add" else view.exact(s.value), cores)
                return [thread for thread in woken if thread is not view.thread]
            case ir.SemaphoreWait():
                return [] if self.signals.wait(view, s) else None
            case _:
                raise view.doubt(s, "do something that is not followed")
        return []

    def _cores(self, view: ThreadView, s: ir.Stmt, answer: Sequence[int], some: bool) -> Sequence[Core]:
        cores, grid = Rectangle(*answer[:4]), Rectangle(0, 0, *self.setting.launch.grid)
        last = cores.row + cores.rows - 1, cores.column + cores.columns - 1
        if not (grid.covers(cores[:2]) and grid.covers(last)) if cores.size else some:
            raise view.doubt(s, "name no cores, or some outside the grid")
        return cores.members()

    def _share(self, view: ThreadView, s: ir.SharedLoad, answer: tuple[int, ...]) -> list[Thread] | None:
        """The last core of a group to arrive makes the load for them all."""
        state, program, group = view.state, view.thread.program, Rectangle(*answer[:4])
        cores = self._cores(view, s, answer, True)
        if not group.covers(view.thread.core):
            raise view.doubt(s, "make a shared load for a group that it is not in")
        view.progress.group = group
        members = [thread for core in cores for thread in self.on_core[core] if thread.program is program]
        self.setting.budget.spend(len(members) // 16)
        if any(state.threads[thread.number].group != group for thread in members):
            return None
        calls = set()
        for thread in members:
            member = view if thread is view.thread else ThreadView(self.setting, state, thread)
            instruction = member.code.instructions[member.progress.at]
            load = instruction.statement
            assert isinstance(load, ir.SharedLoad)
            sender = tuple(map(state.conditions.constant, map(member.exact, instruction.asks[4:])))
            source = load.src.memory, load.src.extents, member.origin(load.src)
            calls.add((source, walk.storage(load.dst.memory), repr(load.pad), sender))
            if len(calls) > 1 or sender not in cores:
                raise member.doubt(load, "disagree with the other cores of a shared load")
            transfers.local_copy(member, load)
            member.progress.group = None
            if member is not view:
                member.progress.at += 1
                self._ready.append(thread)
        return []
