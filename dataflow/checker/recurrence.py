"""Skips the iterations of loops that would only repeat what has been checked.

The counters of loops that do not steer synchronisation are hidden, as if they were data, so every iteration looks the
same. Threads stop at the top of each such iteration. When all have stopped or are blocked, the state of the machine and
of the analysis is compared with earlier ones. If it is the same but for the iterations left, then the steps in between
can be repeated and lead here again, with nothing new found, so as many repeats as fit are struck off the loops.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Leaf, iteration_count
from corelane.dataflow.checker.analysis import Analysis
from corelane.dataflow.checker.blocks import remote_slots
from corelane.dataflow.checker.findings import Findings
from corelane.dataflow.checker.ordering import Sketch
from corelane.dataflow.checker.semaphores import Refuted
from corelane.dataflow.stepping.events import Rectangle
from corelane.dataflow.stepping.machine import CONSUMER, PRODUCER, Machine, ThreadState, threads_of
from corelane.dataflow.stepping.translation import Scalars, Translation, Translator

_LOOPS = "<loops>"  # where a stream finds its list of running loops, among the scalars
_SHORTEST = 3  # iterations; shorter loops are not worth stopping at
_REMEMBERED = 16  # earlier states that look alike at a glance


@dataclass(slots=True, eq=False)
class _Loop:
    """One run of a For."""

    values: range | None  # None if the counter is hidden
    left: int = 0  # iterations not yet begun, if it is
    at_gate: bool = False  # its thread should stop before this iteration
    rested: bool = False  # it has stopped in a loop inside this iteration


def _running(loops: list[_Loop], values: range, hidden: bool) -> Iterator[int]:
    loop = _Loop(None if hidden else values)
    loops.append(loop)
    try:
        if not hidden:
            yield from values
            return
        loop.left = iteration_count(values)
        gated, loop.rested = loop.left >= _SHORTEST, True
        while loop.left:
            loop.left -= 1
            loop.at_gate, loop.rested = gated and not loop.rested, False
            yield 0
    finally:
        loops.pop()


class _GatedTranslator(Translator):
    def iterations(self, loop: ir.For, values: str) -> str:
        self.emit(f"loops = scalars[{_LOOPS!r}][thread.number]")
        return f"{self.constant(_running)}(loops, {values}, {loop.var in self.dependence.unknown})"

    def begin_turn(self, loop: ir.For | ir.While) -> None:
        if isinstance(loop, ir.For):
            self.emit("if loops[-1].at_gate: yield None")
        super().begin_turn(loop)


@lru_cache(maxsize=256)
def _translated(
    program: ir.Program, parameters: Sequence[ir.Var], hidden: frozenset[Leaf]
) -> tuple[Translation, list[str], list[tuple[ir.Slot, str]]]:
    """With the names of the variables and the slots that make up a stream's state."""
    translator = _GatedTranslator(program, False, (), hidden)
    translation = translator.finish(parameters)
    kept = [(key, name) for key, name in translation.variables.items() if key not in translator.dependence.unknown]
    slots = [(key, name) for key, name in kept if isinstance(key, ir.Slot)]
    return translation, [name for key, name in kept if isinstance(key, ir.Var)], slots


IterationsLeft: TypeAlias = list[list[tuple[_Loop, int]]]
"""For each thread, its running loops from the outermost in, with the iterations that they have left."""


@dataclass(slots=True)
class _Visit:
    iterations: IterationsLeft
    events: int
    detail: Hashable | None  # the full state, if it was worth taking


class SkippingMachine(Machine):
    def __init__(
        self,
        launch: ir.Launch,
        parameters: Sequence[ir.Var],
        scalars: Scalars,
        hidden: Sequence[frozenset[Leaf]],
    ) -> None:
        """`hidden` has an entry for each program. No program may use a SlotNumber, since skipping keeps those."""
        threads = threads_of(launch)
        self.loops: list[list[_Loop]] = [[] for _ in threads]
        self.programs = {p: _translated(p, parameters, h) for p, h in zip(launch.programs, hidden, strict=True)}
        values = {**scalars, _LOOPS: self.loops}
        super().__init__(launch, threads, [self.programs[t.program][0].start(t, values, None) for t in threads])
        self.remote = remote_slots(launch)
        self.stopped: list[ThreadState] = []
        self.visits: dict[Hashable, deque[_Visit]] = {}
        self.skipped = 0  # events

    def pause(self, state: ThreadState) -> None:
        loops = self.loops[state.thread.number]
        if loops and loops[-1].at_gate:
            loops[-1].at_gate = False
            for outer in loops[:-1]:
                outer.rested = True
            self.stopped.append(state)
        else:
            super().pause(state)

    def analyse(self, findings: Findings) -> None:
        refuted: Refuted = set()
        analysis = Analysis(self, findings, None, None, refuted)
        while self.ready:
            analysis.feed(self.run())
            if refuted:
                findings.doubt("a semaphore wait can pair with different signals")
            if self.stopped:
                self._visit(analysis)
                self.ready.extend(sorted(self.stopped, key=lambda state: state.thread.number))
                self.stopped.clear()
        analysis.finish()
        if (analysis.semaphores.farthest + analysis.semaphores.largest * self.skipped) >> 63:
            findings.doubt("the signals that were skipped may take a semaphore beyond 64 bits")

    def _visit(self, analysis: Analysis) -> None:
        self.charge(1 + len(self.states) // 2)
        iterations = [[(loop, loop.left) for loop in loops] for loops in self.loops]
        now = _Visit(iterations, self.count + self.skipped, None)
        earlier = self.visits.setdefault(self._glance(), deque(maxlen=_REMEMBERED))
        options = [(visit, *found) for visit in earlier if (found := _repeats(visit.iterations, iterations))]
        earlier.append(now)
        # Unless an earlier visit was taken in detail, one more repeat goes by before any can be skipped.
        if any(repeats > (visit.detail is None) for visit, repeats, _ in options):
            now.detail = self._detail(analysis)
            proved = [option for option in options if option[0].detail == now.detail]
            if proved:
                visit, repeats, strides = max(proved, key=lambda option: (now.events - option[0].events) * option[1])
                self.skipped += (now.events - visit.events) * repeats
                for loop, stride in strides:
                    loop.left -= stride * repeats

    def _glance(self) -> Hashable:
        """All the state that holds no events. Block numbers count from the oldest slot of their ring."""
        parts: list[Hashable] = []
        for thread, state in self.states.items():
            frame = state.stream.gi_frame  # type: ignore[attr-defined]
            if frame is None:
                parts.append(None)
                continue
            _, variables, slots = self.programs[thread.program]
            values = frame.f_locals
            parts += frame.f_lasti, state.blocked is None
            parts += [loop.values for loop in self.loops[thread.number]]
            parts += [_bits(values[name]) for name in variables]
            for slot, name in slots:
                ahead = values[name] - self.rings[slot.ring, thread.core].popped
                if ahead < 0:  # it has been popped, so it can only name a position on other cores
                    ahead = -1 - ahead % slot.ring.depth * (slot in self.remote)
                parts.append(None if values[name] < 0 else ahead)
        for (declared, _), ring in self.rings.items():
            held = ring.reserved - ring.popped, ring.pushed - ring.popped, ring.waited - ring.popped
            parts += *held, min(ring.reserved, declared.depth), ring.ends[PRODUCER] is None, ring.ends[CONSUMER] is None
        for declared in {slot.ring for slot in self.remote}:  # copies between cores rely on their rings being in step
            popped = [self.rings[declared, core].popped for core in Rectangle(0, 0, *self.launch.grid).members()]
            parts += [(count - popped[0]) % declared.depth for count in popped]
        return len(self.rings), *parts, *(counter.value for counter in self.counters.values())

    def _detail(self, analysis: Analysis) -> Hashable:
        sketch = Sketch(analysis.ordering)
        parts: list[Hashable] = [analysis.sketch(sketch)]
        for state in self.states.values():
            if (event := state.blocked) is not None and event.kind == "semaphore_wait":
                parts.append((state.thread, event.value))
            for starts in state.started.values():
                parts += [(sketch.event(start), *map(sketch.event, start.partners)) for start in starts]
        for ring in self.rings.values():
            parts += [(sketch.event(load), load.accesses[1].block - ring.popped) for load in ring.loads]
        for key, members in self.groups.items():
            parts += [(key, sketch.event(load), load.value, load.accesses[0].origin) for load in members]
        parts += [(key, *map(sketch.event, queue)) for key, queue in self.pipes.items() if queue]
        self.charge(len(sketch.events) // 2 + len(sketch.events) * len(sketch.clocks) // 5000)
        self.enforce_limit()
        return tuple(parts), sketch.finish()


def _bits(value: Any) -> Hashable:
    return value if isinstance(value, int) else repr(value)  # 0.0 equals -0.0


def _repeats(before: IterationsLeft, after: IterationsLeft) -> tuple[int, list[tuple[_Loop, int]]] | None:
    """How often the steps between two visits fit again, and how many iterations of which loops they take.

    Each thread may have moved on in one run of one loop. Loops inside that one must stand where they stood.
    """
    strides = []
    for old, new in zip(before, after, strict=True):
        moved = False
        for (was, had), (loop, left) in zip(old, new, strict=True):
            if had != left:
                if moved or was is not loop:
                    return None
                strides.append((loop, had - left))
                moved = True
    repeats = min((loop.left // stride for loop, stride in strides), default=0)
    return (repeats, strides) if repeats else None
