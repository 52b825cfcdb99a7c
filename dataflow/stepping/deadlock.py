"""Deadlock diagnosis from the wait-for graph: who waits for whom, with the counts, and where it starts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice

from corelane.dataflow import ir
from corelane.dataflow.errors import DeadlockError, Error, ProtocolError
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping import loose_ends
from corelane.dataflow.stepping.events import Core, Event, Incomplete, Site, Thread
from corelane.dataflow.stepping.machine import Machine, is_unmet
from corelane.dataflow.stepping.wording import blaming, count, name_cores, on_cores, quote

_LOOKAHEAD = 100_000  # events, shared among the blocked threads
_MOST_LINES = 12
_BREAK_THE_CYCLE = "Have one of these programs push its block before it waits for another."


@dataclass(eq=False)
class _Stall:
    event: Event
    text: str
    hint: str = ""
    helpers: list[Thread] = field(default_factory=list)  # blocked threads that could end it, if only they went on


def explain(machine: Machine, look_ahead: bool) -> DeadlockError:
    """`look_ahead` runs the blocked threads' streams on, to see what they would have done. They must have no data."""
    stalls = _Inquiry(machine, look_ahead).stalls()
    chain = _cause(stalls)
    lines: dict[tuple[ir.Stmt, str], list[_Stall]] = {}
    ordered = list(dict.fromkeys([*chain, *stalls.values()]))
    for stall in ordered:
        lines.setdefault(_fault(stall), []).append(stall)
    leading = len({_fault(stall) for stall in chain})
    (first, *others), more = list(lines.values())[:_MOST_LINES], len(lines) - _MOST_LINES
    parts = [f"deadlock: {_describe(first)}"]
    for n, alike in enumerate(others, 1):
        if n == 1 and leading > 1:
            parts.append("The cycle of waits goes on, each waiting for the next and the last for the first:")
        if n == leading:
            parts.append("Also blocked:")
        parts.append(quote(alike[0].event.statement.span, _describe(alike)))
    if more > 0:
        parts.append(f"... and {more} more")
    hint = next((stall.hint for stall in chain if stall.hint), _BREAK_THE_CYCLE)
    error = DeadlockError("\n".join(parts), first[0].event.statement.span, hint)
    error.sites = tuple(Site(stall.event, stall.text, tuple(stall.helpers)) for stall in ordered)
    error.cycle = len(chain)
    return error


def _fault(stall: _Stall) -> tuple[ir.Stmt, str]:
    """Equal for stalls that differ only in their numbers."""
    return stall.event.statement, "".join(letter for letter in stall.text if not letter.isdigit())


def _describe(alike: list[_Stall]) -> str:
    return f"`{alike[0].event.program.name}` {on_cores({stall.event.core: stall.text for stall in alike})}"


def _cause(stalls: dict[Thread, _Stall]) -> list[_Stall]:
    """A wait that nobody could end, on every core that is stuck alike, or else a cycle of waits."""
    # A semaphore or channel is more often to blame than a ring that it starves.
    ranked = sorted(stalls.values(), key=lambda stall: stall.event.kind in ("reserve", "wait"))
    if hopeless := [stall for stall in ranked if not stall.helpers]:
        return [stall for stall in hopeless if _fault(stall) == _fault(hopeless[0])]
    path: dict[Thread, _Stall] = {}
    thread = ranked[0].event.thread
    while thread not in path:
        path[thread] = stalls[thread]
        thread = stalls[thread].helpers[0]
    cycle = list(path.values())[list(path).index(thread) :]
    # A counter that has got part of the way is the likeliest to be miscounted.
    start = min(range(len(cycle)), key=lambda n: "will only ever get 0" in cycle[n].text or not cycle[n].hint)
    return cycle[start:] + cycle[:start]


class _Inquiry:
    def __init__(self, machine: Machine, look_ahead: bool) -> None:
        self.machine = machine
        self.blocked = {event.thread: event for event in machine.blocked()}
        self.on_core: defaultdict[Core, list[Thread]] = defaultdict(list)
        self.futures: dict[Thread, list[Event] | None] = {}  # None: not known
        self.signallers: defaultdict[tuple[ir.Semaphore, Core], dict[Thread, None]] = defaultdict(dict)
        self.signals: dict[ir.Semaphore, list[ir.Signal]] = {}
        self.statements = {program: list(walk.statements(program.body)) for program in machine.launch.programs}
        for thread in self.blocked:
            self.on_core[thread.core].append(thread)
            self.futures[thread] = self._future(thread) if look_ahead else None

    def _future(self, thread: Thread) -> list[Event] | None:
        most = max(_LOOKAHEAD // len(self.blocked), 16)
        events, complete = [], False
        try:
            steps = 0
            for steps, event in enumerate(islice(self.machine.states[thread].stream, most), 1):  # noqa: B007
                if event is not None:
                    events.append(event)
            complete = steps < most
        except (Error, Incomplete):
            pass
        for cores, semaphore in {(e.cores, e.statement.semaphore) for e in events if e.kind == "signal"}:
            if cores is not None and cores.size <= len(self.machine.states):
                for core in cores.members():
                    self.signallers[semaphore, core][thread] = None
        return events if complete else None

    def may_do(self, thread: Thread, kind: type[ir.Stmt], subject: str, declared: ir.Named) -> bool:
        """Whether a blocked thread might yet run such a statement on this ring, pipe or semaphore."""
        future = self.futures[thread]
        statements = self.statements[thread.program] if future is None else (event.statement for event in future)
        return any(isinstance(s, kind) and getattr(s, subject) is declared for s in statements)

    def stalls(self) -> dict[Thread, _Stall]:
        return {thread: getattr(self, f"_{event.kind}")(event) for thread, event in self.blocked.items()}

    def _reserve(self, event: Event) -> _Stall:
        declared = event.statement.slot.ring
        ring = self.machine.rings[declared, event.core]
        held = ring.reserved - ring.pushed
        text = f"waits for a free slot in `{declared.name}`, which has {declared.depth}: "
        text += f"{ring.reserved} reserved so far, {ring.pushed} pushed, {ring.popped} popped"
        helpers = [t for t in self.on_core[event.core] if self.may_do(t, ir.Pop, "ring", declared)]
        if helpers or held == declared.depth:
            hint = f"`{declared.name}` is too shallow for this order. Give it a depth of {declared.depth + 1} or more, "
            hint += "or push and pop its blocks sooner."
        else:
            text += ", and no more pops will come"
            hint = f"Every block pushed to `{declared.name}` must be waited for and popped."
        return _Stall(event, text, hint, helpers)

    def _wait(self, event: Event) -> _Stall:
        declared = event.statement.slot.ring
        ring = self.machine.rings[declared, event.core]
        helpers = [t for t in self.on_core[event.core] if self.may_do(t, ir.Push, "ring", declared)]
        text = f"waits for {count(ring.waited + 1, 'block')} of `{declared.name}`, "
        if helpers:
            return _Stall(event, f"{text}and has had {ring.pushed}", "", helpers)
        hint = f"Push `{declared.name}` as many times as it is waited for."
        return _Stall(event, f"{text}will only ever get {ring.pushed}", hint)

    def _semaphore_wait(self, event: Event) -> _Stall:
        semaphore = event.statement.semaphore
        counter = self.machine.counter(semaphore, event.core)
        helpers = [t for t in self.signallers[semaphore, event.core] if t is not event.thread]
        if not helpers:
            unknown = (t for t, future in self.futures.items() if future is None and t is not event.thread)
            helpers = list(islice((t for t in unknown if self.may_do(t, ir.Signal, "semaphore", semaphore)), 1))
        text = f"waits for {'at least ' * (event.statement.test == 'ge')}{event.value} on `{semaphore.name}`, "
        if any(value == event.value for _, value in counter.signals):
            text += f"but can miss that value: the counter has gone on to {counter.value}"
            hint = "Hold the next signal back until this wait is over, "
            return _Stall(event, text, f"{hint}or wait for at least the value of a rising count.")
        hint = self._miscount(event, bool(helpers))
        if counter.value > event.value:
            return _Stall(event, f"{text}but the counter has gone past it to {counter.value}", hint)
        return _Stall(event, f"{text}will only ever get {counter.value}", hint, helpers)

    def _miscount(self, wait: Event, has_helpers: bool) -> str:
        semaphore = wait.statement.semaphore
        if semaphore not in self.signals:
            self.signals[semaphore] = loose_ends.signals(self.machine.launch, semaphore)
        name, where = f"`{semaphore.name}`", loose_ends.lines(self.signals[semaphore])
        if not where:
            return f"Nothing ever sets or increments {name}. Signal it from the program that this one waits for."
        counter = self.machine.counter(semaphore, wait.core)
        if not (has_helpers or counter.signals or counter.paired >= 0):
            return f"No signal of {name} reaches core {wait.core}. See which cores run {where}, and which it names."
        return f"Compare the value waited for with the signals that {name} gets on this core, from {where}."

    def _await(self, event: Event) -> _Stall:
        start = next(filter(is_unmet, self.machine.states[event.thread].started[event.statement.transfer]))
        assert start.cores is not None
        pipe, sending = start.statement.pipe, start.kind == "send"
        absent = sorted(set(start.cores.members()) - {partner.core for partner in start.partners})
        wanted = ir.Receive if sending else ir.Send
        helpers = [t for core in absent for t in self.on_core[core] if self.may_do(t, wanted, "pipe", pipe)]
        text = f"waits for {name_cores(absent)} to {'receive from' if sending else 'send through'} `{pipe.name}`"
        if helpers:
            hint = "A send ends only once its receive has begun. Start both before waiting for either."
            return _Stall(event, text, hint, helpers)
        return _Stall(event, f"{text}, which will never happen", "Each send needs one receive on each of its cores.")

    def _shared_load(self, event: Event) -> _Stall:
        assert event.cores is not None
        absent = sorted(set(event.cores.members()) - {member.core for member in event.partners})
        helpers = [t for core in absent for t in self.on_core[core] if t.program is event.program]
        text = f"waits for {name_cores(absent)} to join a shared load: {len(event.partners)} of {event.cores.size} have"
        return _Stall(event, text, "Every core of a group must make the same shared loads, in the same order.", helpers)


def unmatched(machine: Machine) -> ProtocolError | None:
    """The error for a send or receive that has no partner and never will, since the other core has finished."""
    alive = {event.core for event in machine.blocked()}
    for (pipe, sender, receiver), queue in machine.pipes.items():
        if queue and (receiver if queue[0].kind == "send" else sender) not in alive:
            event = queue[0]
            if event.kind == "send":
                what = f"sends a block through `{pipe.name}` that core {receiver} never receives"
            elif machine.states[event.thread].blocked is None:
                what = f"starts a receive through `{pipe.name}` for which core {sender} never sends"
            else:
                continue
            message = f"`{event.program.name}` on core {event.core} {what}"
            error = ProtocolError(message, event.statement.span, "Each send needs one receive on each of its cores.")
            return blaming(error, (event, what))
    return None
