"""Shows that each semaphore wait ends, and which signals it must have seen, in every order of the threads.

A counter's life falls into phases, each opened by a `set`. Every set must be ordered with all other signals on that
counter, so the value depends only on which signals have landed, not on their order. Then, for each wait:

- It ends. The value satisfied it in the order that was stepped. Any other order can only add later signals that
  need not come after the wait, and none of those may spoil the value.
- It comes after a signal if no set of signals without that one could satisfy it. This is *claimed* from the signals
  seen so far. A later signal that could have stood in refutes the claim, and the launch is analysed again without it.

By induction on the first wait of any execution that broke a claim, no execution does.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.checker.findings import Findings, race
from corelane.dataflow.checker.ordering import Clock, Ordering, Sketch
from corelane.dataflow.errors import RaceError
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import Core, Event, Thread
from corelane.dataflow.stepping.machine import Machine, satisfied

Refuted: TypeAlias = set[tuple[int, int]]
"""Claims known to be false, as the indices of a wait and a signal. With -1 for the signal: the wait is no witness."""

_MOST_COMPARED = 512  # signals; beyond this, only each thread's own order among them is used


@dataclass(slots=True, eq=False)
class _Witness:
    """A wait that could not end until certain multicasts had landed here, unless a later signal overtakes it."""

    wait: Event
    overtaken: bool = False
    trusted: bool = False


@dataclass(slots=True, eq=False)
class _Signal:
    """A signal's arrival at one counter. A multicast reaches its cores one by one, some time after it starts."""

    event: Event
    clock: Clock
    witnesses: list[_Witness] | None  # None unless it is a multicast


@dataclass(slots=True, eq=False)
class _Claim:
    wait: Event
    signal: Event
    margin: int  # how much later signals must add, in this signal's direction, to make it dispensable


@dataclass(slots=True, eq=False)
class _Phase:
    """A phase as one waiting thread sees it: the value that it knows of, and each signaller's further adds."""

    opening: _Signal | None
    value: int
    adds: dict[Thread, list[_Signal]]


@dataclass(slots=True, eq=False)
class _Waiter:
    thread: Thread
    phases: deque[_Phase]
    equal: Event | None = None  # its last wait for equality
    at_least: list[Event] = field(default_factory=list)  # its waits that no later one asks as much as
    witnesses: list[_Witness] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Counter:
    waiters: dict[ir.Program, _Waiter]
    low: int  # the least and the greatest value that any order of the signals since the last set can give
    high: int
    last_set: _Signal | None = None
    last_adds: dict[Thread, _Signal] = field(default_factory=dict)  # since that set
    claims: dict[Thread, list[_Claim]] = field(default_factory=dict)  # by signaller


class Semaphores:
    def __init__(self, machine: Machine, ordering: Ordering, findings: Findings, refuted: Refuted) -> None:
        """Claims in `refuted` are not made, and those that turn out false are added to it."""
        self.machine, self.ordering, self.findings, self.refuted = machine, ordering, findings, refuted
        self.counters: dict[tuple[ir.Semaphore, Core], _Counter] = {}
        self.threads = {(thread.core, thread.program): thread for thread in machine.states}
        self.largest = 0  # of the adds, either way
        self.farthest = 0  # from zero, of the counters' lows and highs
        self.waiting: dict[ir.Semaphore, dict[ir.Program, None]] = {}
        for program in machine.launch.programs:
            for s in walk.statements(program.body):
                if isinstance(s, ir.SemaphoreWait):
                    self.waiting.setdefault(s.semaphore, {})[program] = None

    def _counter(self, semaphore: ir.Semaphore, core: Core) -> _Counter:
        if (counter := self.counters.get((semaphore, core))) is None:
            waiters = {
                program: _Waiter(self.threads[core, program], deque([_Phase(None, semaphore.initial, {})]))
                for program in self.waiting[semaphore]
            }
            counter = self.counters[semaphore, core] = _Counter(waiters, semaphore.initial, semaphore.initial)
        return counter

    def _landed(self, thread: Thread, signal: _Signal) -> bool:
        """Whether the signal has changed this counter before the thread's next event."""
        knows = self.ordering.knows
        if signal.witnesses is None:
            return knows(thread, signal.event)
        if knows(thread, signal.event, 1):
            return True
        for witness in signal.witnesses:
            if not witness.overtaken and knows(thread, witness.wait):
                witness.trusted = True
                return True
        return False

    # Signals.

    def signal(self, event: Event) -> None:
        assert event.cores is not None
        setting, semaphore = event.statement.op == "set", event.statement.semaphore
        if semaphore not in self.waiting or not (setting or event.value):
            return  # nobody can tell that it happened
        thread, cores = event.thread, event.cores.members()
        clock, multicast = self.ordering.clocks[thread.number], len(cores) > 1
        if multicast:
            self.machine.charge(len(cores) // 2)
        for core in cores:
            counter = self.counters.get((semaphore, core)) or self._counter(semaphore, core)
            signal = _Signal(event, clock, [] if multicast else None)
            for earlier in (counter.last_set, *counter.last_adds.values()) if setting else (counter.last_set,):
                if earlier is not None and earlier.event.thread is not thread and not self._landed(thread, earlier):
                    self._unordered(earlier.event, event, core)
            for waiter in counter.waiters.values():
                if waiter.thread is not thread and (waiter.equal is not None or waiter.at_least):
                    self._overtake(waiter, event, setting)
            self._widen(counter, event, setting)
            if setting:
                self._open_phase(counter, signal)
                continue
            if counter.claims:
                self._refute(counter, event)
            counter.last_adds[thread] = signal
            for waiter in counter.waiters.values():
                waiter.phases[-1].adds.setdefault(thread, []).append(signal)

    def _widen(self, counter: _Counter, event: Event, setting: bool) -> None:
        """Interval analysis of a counter. All the reasoning here adds whole numbers, so none may wrap."""
        if setting:
            counter.low = counter.high = event.value
        elif event.value > 0:
            counter.high += event.value
        else:
            counter.low += event.value
        self.largest = max(self.largest, 0 if setting else abs(event.value))
        self.farthest = max(self.farthest, counter.high, ~counter.low)
        if self.farthest >> 63:
            name, span = event.statement.semaphore.name, event.statement.span
            self.findings.doubt(f"the signal at {span} may take `{name}` beyond 64 bits")

    def _unordered(self, earlier: Event, later: Event, core: Core) -> None:
        if earlier.statement.op == later.statement.op and earlier.value == later.value:
            spans = f"{earlier.statement.span} and {later.statement.span}"
            self.findings.doubt(f"either of the signals at {spans} may set `{later.statement.semaphore.name}` first")
        else:
            self.findings.unordered(earlier, later, partial(_race, earlier, later, core))

    def _overtake(self, waiter: _Waiter, event: Event, setting: bool) -> None:
        """Consider the waits that are over in this order, but that this signal could have come before."""
        knows, thread = self.ordering.knows, event.thread
        waits = [waiter.equal] if waiter.equal is not None else []
        if setting or event.value < 0:
            waits += waiter.at_least
        for wait in waits:
            if not (setting and satisfied(wait, event.value)) and not knows(thread, wait):
                self.findings.missable(wait, event)
        while not setting and waiter.witnesses and not knows(thread, waiter.witnesses[-1].wait):
            witness = waiter.witnesses.pop()
            witness.overtaken = True
            if witness.trusted:
                self.refuted.add((witness.wait.index, -1))

    def _open_phase(self, counter: _Counter, signal: _Signal) -> None:
        # Every signal from now on comes after this one, and so after all that this one comes after.
        knows, thread = self.ordering.knows, signal.event.thread
        counter.last_set = signal
        counter.last_adds.clear()
        counter.claims.clear()
        for waiter in counter.waiters.values():
            waiter.witnesses.clear()
            if waiter.equal is not None and knows(thread, waiter.equal):
                waiter.equal = None
            if waiter.at_least:
                waiter.at_least = [wait for wait in waiter.at_least if not knows(thread, wait)]
            if waiter.thread is thread:
                waiter.phases.clear()
            waiter.phases.append(_Phase(signal, signal.event.value, {}))
            if len(waiter.phases) > 2:
                self._skip_phases(waiter)

    def _refute(self, counter: _Counter, event: Event) -> None:
        knows, thread = self.ordering.knows, event.thread
        for claims in counter.claims.values():
            kept = []
            while claims and not knows(thread, claims[-1].signal):
                claim = claims.pop()
                if claim.signal.value * event.value > 0 and not knows(thread, claim.wait):
                    claim.margin -= abs(event.value)
                if claim.margin > 0:
                    kept.append(claim)
                else:
                    self.refuted.add((claim.wait.index, claim.signal.index))
            claims += reversed(kept)
        self.machine.charge(len(counter.claims) // 16)

    # Waits.

    def _skip_phases(self, waiter: _Waiter) -> None:
        phases = waiter.phases
        while len(phases) > 1 and phases[1].opening and self._landed(waiter.thread, phases[1].opening):
            phases.popleft()

    def _catch_up(self, waiter: _Waiter) -> None:
        """Fold into the first phase's value all that the thread knows to have landed."""
        self._skip_phases(waiter)
        phase = waiter.phases[0]
        for signaller, adds in list(phase.adds.items()):
            known = 0
            while known < len(adds) and self._landed(waiter.thread, adds[known]):
                phase.value += adds[known].event.value
                known += 1
            if known == len(adds):
                del phase.adds[signaller]
            elif known:
                del adds[:known]

    def wait(self, event: Event) -> None:
        counter = self._counter(event.statement.semaphore, event.thread.core)
        waiter, equal = counter.waiters[event.thread.program], event.statement.test == "eq"
        self._catch_up(waiter)
        phases, opened = waiter.phases, False
        while True:  # to the first phase that could satisfy it; the one that did is the last
            phase = phases[0]
            gap = event.value - phase.value
            needed = _pulling(phase, gap) if gap > 0 or (gap and equal) else []
            if needed is not None or len(phases) == 1:
                break
            phases.popleft()
            opened = True
        if opened and (opening := phase.opening) is not None:
            self.ordering.acquire(event.thread, opening.event, opening.clock)
            if opening.witnesses is not None:
                opening.witnesses.append(_Witness(event))
        if needed:
            self._claim(counter, waiter, event, needed, abs(gap))
        if equal:
            waiter.equal = event
        else:
            while waiter.at_least and waiter.at_least[-1].value <= event.value:
                waiter.at_least.pop()
            waiter.at_least.append(event)

    def _claim(self, counter: _Counter, waiter: _Waiter, wait: Event, signals: list[_Signal], gap: int) -> None:
        """Order the wait after each of these signals without which the others cannot close the gap."""
        self.machine.charge(len(signals) // 2)
        witness, total = _Witness(wait), sum(abs(signal.event.value) for signal in signals)
        complete = len(signals) == sum(map(len, waiter.phases[0].adds.values()))
        for signal, rest in zip(signals, self._without_each(signals, total, gap), strict=True):
            event = signal.event
            if rest < gap and (wait.index, event.index) not in self.refuted:
                self.ordering.acquire(wait.thread, event, signal.clock)
                claims = counter.claims.setdefault(event.thread, [])
                at = len(claims)
                while at and claims[at - 1].signal.index > event.index:  # another thread's wait got further
                    at -= 1
                claims.insert(at, _Claim(wait, event, gap - rest))
            if signal.witnesses is not None and complete and total - abs(event.value) < gap:
                if (wait.index, -1) not in self.refuted:
                    signal.witnesses.append(witness)
                    if witness not in waiter.witnesses[-1:]:
                        waiter.witnesses.append(witness)

    def _without_each(self, signals: list[_Signal], total: int, gap: int) -> list[int]:
        """For each signal, at least as much as the others can add before it has started."""
        sizes = [abs(signal.event.value) for signal in signals]
        rests, later, last = [], 0, None
        for signal, size in zip(reversed(signals), reversed(sizes), strict=True):
            later = size + (later if signal.event.thread is last else 0)
            last = signal.event.thread
            rests.append(total - later)
        rests.reverse()
        several = signals[0].event.thread is not signals[-1].event.thread
        if several and total > gap and len(signals) <= _MOST_COMPARED and total < 1 << 62:
            self.machine.charge(5 + len(signals) ** 2 // 1000)
            entries = np.array([signal.event.thread.number % self.ordering.width for signal in signals])
            indices = np.array([signal.event.index for signal in signals])
            after = np.array([signal.clock[entries] for signal in signals]) > indices
            after |= (entries[:, None] == entries) & (indices[:, None] >= indices)
            rests = (np.array(sizes) @ ~after).tolist()
        return rests

    def sketch(self, sketch: Sketch) -> Hashable:
        signals: dict[_Signal | None, int] = {None: -1}
        witnesses: dict[_Witness, int] = {}

        def number(signal: _Signal | None) -> int:
            return signals.setdefault(signal, len(signals))

        def numbers(found: list[_Witness] | None) -> Hashable:
            return tuple([witnesses.setdefault(witness, len(witnesses)) for witness in found or ()])

        parts: list[Hashable] = []
        for key, counter in self.counters.items():
            parts.append((key, number(counter.last_set), *map(number, counter.last_adds.values())))
            for claims in counter.claims.values():
                parts += [(sketch.event(c.wait), sketch.event(c.signal), c.margin) for c in _weakest(claims)]
            for waiter in counter.waiters.values():
                self._catch_up(waiter)
                waits = [(sketch.event(wait), wait.value) for wait in (waiter.equal, *waiter.at_least) if wait]
                # A signal that overtakes a trusted witness overtakes every later one, and one refutation is enough.
                trusted = [n for n, witness in enumerate(waiter.witnesses) if witness.trusted]
                parts.append(("waiter", numbers(waiter.witnesses[max(trusted, default=0) :]), *waits))
                for phase in waiter.phases:
                    adds = [tuple(map(number, chain)) for chain in phase.adds.values()]
                    parts.append(("phase", number(phase.opening), phase.value, *adds))
        parts += [
            (sketch.event(s.event), s.event.value, sketch.clock(s.clock), numbers(s.witnesses)) for s in signals if s
        ]
        return *parts, tuple([(sketch.event(w.wait), w.overtaken, w.trusted) for w in witnesses])


def _pulling(phase: _Phase, change: int) -> list[_Signal] | None:
    """The adds that could help to change the value by so much, or None if together they fall short."""
    direction, gap = (1, change) if change > 0 else (-1, -change)
    found, total = [], 0
    for adds in phase.adds.values():
        moved = 0
        for signal in adds:
            if (step := signal.event.value * direction) > 0:
                found.append(signal)
                moved += step
                if moved >= gap:
                    break  # its thread's later adds come only after enough has landed
        total += moved
    return found if total >= gap else None


def _weakest(claims: list[_Claim]) -> Iterator[_Claim]:
    """The claims that some signal could refute without refuting a later one."""
    least: dict[tuple[Thread, bool], _Claim] = {}
    for claim in reversed(claims):
        key = claim.wait.thread, claim.signal.value > 0
        if key not in least or claim.margin < least[key].margin or claim.wait.index > least[key].wait.index:
            least[key] = claim
            yield claim


def _race(earlier: Event, later: Event, core: Core) -> RaceError:
    def describe(event: Event) -> str:
        return f"sets it to {event.value}" if event.statement.op == "set" else f"adds {event.value} to it"

    hint = "Either may come first, and the counter ends up different. Let the second one follow a wait that the "
    hint += "first one ends, or count upwards with adds alone."
    what = f"`{later.statement.semaphore.name}` of core {core}"
    return race(what, later, describe(later), earlier, describe(earlier), hint)
