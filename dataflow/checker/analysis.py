"""One pass over a launch's events, in the order that the machine steps them, handing each to the check it concerns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping

from corelane.dataflow import ir
from corelane.dataflow.checker.blocks import LocalMemory
from corelane.dataflow.checker.findings import Findings, race
from corelane.dataflow.checker.ordering import Clock, Ordering, Sketch
from corelane.dataflow.checker.semaphores import Refuted, Semaphores
from corelane.dataflow.checker.tensors import ByteLayout, Coverage, MainMemory
from corelane.dataflow.errors import ProtocolError
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.deadlock import explain, unmatched
from corelane.dataflow.stepping.events import Core, Event
from corelane.dataflow.stepping.machine import Machine
from corelane.dataflow.stepping.wording import blaming, place


class Analysis:
    """Faults are raised; doubts and warnings go to the findings."""

    def __init__(
        self,
        machine: Machine,
        findings: Findings,
        layouts: Mapping[ir.Tensor, ByteLayout] | None,
        coverage: Coverage | None,
        refuted: Refuted,
        with_locals: bool = True,
    ) -> None:
        """Without `layouts`, tensors and the sources of shared loads are left to the caller."""
        self.machine, self.findings, self.with_tensors = machine, findings, layouts is not None
        self.with_locals = with_locals
        self.ordering = Ordering(machine.launch)
        self.local = LocalMemory(machine, self.ordering, findings)
        self.semaphores = Semaphores(machine, self.ordering, findings, refuted)
        self.main = MainMemory(machine, self.ordering, findings, layouts, coverage) if layouts else None
        self.contended = self.main.histories if self.main else {}
        self.offers: dict[Event, tuple[Clock, int]] = {}  # sends and receives, and how many partners have yet to end
        self.last_use: dict[tuple[str, ir.Pipe, Core, Core], Event] = {}
        self.shared_pipes = _shared_pipes(machine.launch)
        self.handlers: dict[str, Callable[[Event], None]] = {
            "compute": self._touch,
            "scalar": self._touch,
            "reserve": self.local.reserve,
            "push": self._push,
            "wait": self.local.wait,
            "pop": self.local.pop,
            "copy": self._copy,
            "send": self._offer,
            "receive": self._offer,
            "shared_load": self._shared_load,
            "await": self._await,
            "signal": self._signal,
            "semaphore_wait": self.semaphores.wait,
        }

    def feed(self, events: Iterable[Event]) -> None:
        handlers = self.handlers
        for event in events:
            handlers[event.kind](event)

    def finish(self) -> None:
        """What can only be seen once no thread can go on."""
        if error := unmatched(self.machine):
            raise error
        if self.machine.blocked():
            raise explain(self.machine, look_ahead=True)
        for state in self.machine.states.values():
            for starts in state.started.values():
                message = f"this {starts[0].kind} is never waited for\nin {place(state.thread)}"
                hint = "It may not have happened when the kernel ends. Call `.wait()` on it."
                does = f"starts a {starts[0].kind} and never waits for it"
                raise blaming(ProtocolError(message, starts[0].statement.span, hint), (starts[0], does))
        for ring in self.machine.rings.values():
            for load in ring.loads:
                message = f"the block of this shared load is never pushed\nin {place(load.thread)}"
                error = ProtocolError(message, load.statement.span, "The load ends only with that push.")
                raise blaming(error, (load, "makes a shared load and never pushes its block"))
        self.local.finish()

    def _touch(self, event: Event, lasting: bool = False, count: int | None = None) -> None:
        for access in event.accesses[:count]:
            if not isinstance(access.memory, ir.Tensor):
                if self.with_locals:
                    self.local.access(event, access, lasting)
            elif self.main is not None and access.memory in self.contended:
                self.main.access(event, access)

    def _push(self, event: Event) -> None:
        self._complete(event)
        self.local.push(event)

    def _complete(self, event: Event) -> None:
        for start in event.completes:
            self.local.complete(start, event)
            if self.main is not None:
                self.main.complete(start, event)

    def _copy(self, event: Event) -> None:
        s = event.statement
        # Between two local regions, the two ends must be compared with each other.
        lasting = s.transfer is not None or not (
            isinstance(s.src.memory, ir.Tensor) or isinstance(s.dst.memory, ir.Tensor)
        )
        if event.cores is None:
            self._touch(event, lasting)
        else:
            self._to_somebody(event, "copy")
            self.machine.charge(event.cores.size)
            self._touch(event, lasting, count=1)
            self.local.remote_write(event)

    def _shared_load(self, event: Event) -> None:
        if self.with_tensors and not event.accesses[0].exact and event.cores and event.cores.size > 1:
            self.findings.depends_on_data(f"the source of the shared load at {event.statement.span}")
        self._touch(event, True)

    def _offer(self, event: Event) -> None:
        assert event.cores is not None
        if event.cores.size:
            self.offers[event] = self.ordering.clock(event.thread), event.cores.size
        self.machine.charge(event.cores.size - 1)
        if (event.kind, event.statement.pipe) in self.shared_pipes:
            for core in event.cores.members():
                key = event.kind, event.statement.pipe, event.core, core
                if (last := self.last_use.get(key)) is not None and not self.ordering.knows(event.thread, last):
                    self._unordered_use(last, event, core)
                self.last_use[key] = event
        self._touch(event, event.statement.transfer is not None)

    def _unordered_use(self, earlier: Event, later: Event, core: Core) -> None:
        does = f"{'sends to' if later.kind == 'send' else 'receives from'} core {core}"
        hint = "Either may come first, and so meet a different partner. Give each program a pipe of its own."
        what = f"`{later.statement.pipe.name}`"
        self.findings.unordered(earlier, later, lambda: race(what, later, does, earlier, does, hint))

    def _await(self, event: Event) -> None:
        for start in event.completes:
            for partner in start.partners:
                clock, left = self.offers.pop(partner)
                self.ordering.acquire(event.thread, partner, clock)
                if left > 1:
                    self.offers[partner] = clock, left - 1
        self._complete(event)

    def _signal(self, event: Event) -> None:
        self._to_somebody(event, "signal")
        self.semaphores.signal(event)

    def _to_somebody(self, event: Event, what: str) -> None:
        assert event.cores is not None
        if not event.cores.size:
            error = ProtocolError(
                f"this {what} is multicast to nobody: its rectangle has {event.cores.rows} x {event.cores.columns} "
                f"cores\nin {place(event.thread)}",
                event.statement.span,
                "That hangs real chips. Skip it on a grid that is one core wide, or use a shared load or a pipe.",
            )
            raise blaming(error, (event, f"sends a {what} to no cores"))

    def sketch(self, sketch: Sketch) -> Hashable:
        offers = [(sketch.event(event), sketch.clock(clock), left) for event, (clock, left) in self.offers.items()]
        uses = [(key, sketch.event(event)) for key, event in self.last_use.items()]
        return self.local.sketch(sketch), self.semaphores.sketch(sketch), tuple(offers), tuple(uses)


def _shared_pipes(launch: ir.Launch) -> set[tuple[str, ir.Pipe]]:
    """The ends of pipes that more than one program uses."""
    users: dict[tuple[str, ir.Pipe], set[ir.Program]] = {}
    for program in launch.programs:
        for s in walk.statements(program.body):
            if isinstance(s, ir.Send | ir.Receive):
                users.setdefault((type(s).__name__.lower(), s.pipe), set()).add(program)
    return {end for end, programs in users.items() if len(programs) > 1}
