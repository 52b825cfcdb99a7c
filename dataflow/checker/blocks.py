"""Checks the cores' own memories: who holds each slot, which transfers are in flight, and which elements are written.

A ring orders the accesses of its producer and consumer by itself, so long as each keeps to the slots that it holds.
Only transfers, and what they might collide with, need a history.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.checker.findings import Findings, race
from corelane.dataflow.checker.history import History, Touch, touch_of
from corelane.dataflow.checker.ordering import Clock, Ordering, Sketch
from corelane.dataflow.errors import ProtocolError, RaceError
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import BoxAccess, Core, Event, Thread
from corelane.dataflow.stepping.machine import CONSUMER, PRODUCER, Machine, RingState
from corelane.dataflow.stepping.wording import blaming, count, name_cores, place, quote


@dataclass(slots=True, eq=False)
class _Elements:
    """A buffer, or one position of a ring."""

    name: str
    written: Any = False  # all or none of the elements, or a mask of them
    history: History | None = None
    reserve: Event | None = None  # kept while other cores may write here
    lent: bool = False  # it has named where a copy lands on other cores, so it may be pushed with nothing in it

    def sketch(self, sketch: Sketch) -> Hashable:
        written = self.written if isinstance(self.written, bool) else self.written.tobytes()
        return written, self.history.sketch(sketch) if self.history else (), sketch.event(self.reserve), self.lent


@dataclass(slots=True, eq=False)
class _Ring:
    counts: RingState
    positions: list[_Elements]
    remote: bool  # other cores copy into it
    pushes: deque[tuple[Event, Clock]] = field(default_factory=deque)
    pops: deque[tuple[Event, Clock]] = field(default_factory=deque)
    last_push: Event | None = None
    last_pop: Event | None = None


class _Rings(dict[tuple[ir.Ring, Core], _Ring]):
    def __init__(self, machine: Machine) -> None:
        self.machine, self.remote = machine, {slot.ring for slot in remote_slots(machine.launch)}

    def __missing__(self, key: tuple[ir.Ring, Core]) -> _Ring:
        positions = [_Elements(f"`{key[0].name}` of core {key[1]}") for _ in range(key[0].depth)]
        ring = self[key] = _Ring(self.machine.rings[key], positions, key[0] in self.remote)
        return ring


def remote_slots(launch: ir.Launch) -> set[ir.Slot]:
    """The handles that name where a copy to other cores lands."""
    targets = (s.dst.memory for s in walk.launch_statements(launch) if isinstance(s, ir.Copy) and s.cores)
    return {target for target in targets if isinstance(target, ir.Slot)}


class LocalMemory:
    def __init__(self, machine: Machine, ordering: Ordering, findings: Findings) -> None:
        self.machine, self.ordering, self.findings = machine, ordering, findings
        self.rings = _Rings(machine)
        self.buffers: dict[tuple[ir.Buffer, Thread], _Elements] = {}
        self.flights: dict[Event, dict[Touch, History | None]] = {}  # with the history to leave when it ends

    # Rings.

    def reserve(self, event: Event) -> None:
        ring = self.rings[event.statement.slot.ring, event.thread.core]
        if event.after:
            self.ordering.acquire(event.thread, *ring.pops.popleft())
        elements = ring.positions[event.value % len(ring.positions)]
        if ring.remote:
            elements.reserve = event
        if elements.history is not None:
            _keep_flights(elements)

    def push(self, event: Event) -> None:
        declared = event.statement.ring
        ring = self.rings[declared, event.thread.core]
        elements = ring.positions[event.value % declared.depth]
        elements.reserve = None
        if elements.history is not None:
            for touch in elements.history.touches():
                if touch.access.mode == "write":
                    if touch.end is None:
                        raise _handed_on(event, touch)
                    if not self.ordering.knows(event.thread, touch.end):
                        self.findings.unordered(touch.end, event, partial(_handed_on, event, touch))
            _keep_flights(elements)
        if elements.written is False and not elements.lent and all(declared.shape):
            hint = "Write the block, or wait until another core has, between its reserve and its push."
            message = f"a block of `{declared.name}` is pushed, but nothing has written it\nin {place(event.thread)}"
            does = f"pushes a block of `{declared.name}` that nothing has written"
            raise blaming(ProtocolError(message, event.statement.span, hint), (event, does))
        ring.pushes.append((event, self.ordering.clocks[event.thread.number]))
        ring.last_push = event

    def wait(self, event: Event) -> None:
        self.ordering.acquire(event.thread, *self.rings[event.statement.slot.ring, event.thread.core].pushes.popleft())

    def pop(self, event: Event) -> None:
        ring = self.rings[event.statement.ring, event.thread.core]
        elements = ring.positions[event.value % len(ring.positions)]
        elements.written = elements.lent = False
        if elements.history is not None:
            for touch in elements.history.touches():
                if touch.end is None and touch.start.thread is event.thread:
                    raise _handed_on(event, touch)
        ring.pops.append((event, self.ordering.clocks[event.thread.number]))
        ring.last_pop = event

    # Accesses.

    def access(self, event: Event, access: BoxAccess, lasting: bool) -> None:
        """An access to this core's memory. `lasting` says that its thread goes on while it is under way."""
        memory, thread = access.memory, event.thread
        if isinstance(memory, ir.Slot):
            ring = self.rings[memory.ring, thread.core]
            counts, block = ring.counts, access.block
            if not counts.holds(thread, block, PRODUCER):
                if not counts.holds(thread, block, CONSUMER) or (
                    event.kind == "shared_load" and access.mode == "write"
                ):
                    return self._not_held(event, access, memory.ring, ring)
            elements = ring.positions[block % len(ring.positions)]
        else:
            assert isinstance(memory, ir.Buffer)
            if (found := self.buffers.get((memory, thread))) is None:
                found = self.buffers[memory, thread] = _Elements(f"`{memory.name}` of core {thread.core}")
            elements = found
        if lasting or elements.history is not None or elements.reserve is not None:
            if (touch := touch_of(event, access, event.kind in ("compute", "scalar"))) is not None:
                self._record(touch, elements, lasting or elements.reserve is not None)
        if elements.written is not True:
            self._follow_writes(event, access, elements)

    def remote_write(self, event: Event) -> None:
        source, access = event.accesses
        assert isinstance(access.memory, ir.Slot) and event.cores is not None
        declared = access.memory.ring
        position, touch = access.block % declared.depth, touch_of(event, access, False)
        own = self.rings.get((declared, event.core))
        if own is not None and own.counts.holds(event.thread, access.block, PRODUCER):
            own.positions[position].lent = True
        for core in event.cores.members():
            if core == event.thread.core and _same_elements(source, access):
                continue  # a multicast that includes its own source changes nothing there
            elements = self.rings[declared, core].positions[position]
            if elements.reserve is None:
                raise _unreserved(event, declared, core, None)
            if not self.ordering.knows(event.thread, elements.reserve):
                self.findings.unordered(
                    elements.reserve, event, partial(_unreserved, event, declared, core, elements.reserve)
                )
            if touch is not None:
                self._record(touch, elements, True)
            if elements.written is not True:
                self._follow_writes(event, access, elements)

    def complete(self, start: Event, end: Event) -> None:
        for touch, history in self.flights.pop(start, {}).items():
            touch.end = end
            if history is not None:
                history.remove(touch)

    def _record(self, touch: Touch, elements: _Elements, keep: bool) -> None:
        if elements.history is None:
            elements.history = History(elements.name)
        elif (looked := elements.history.compare(touch, self.ordering, self.findings, keep)) > 8:
            self.machine.charge(looked // 8)
        if keep:
            elements.history.add(touch)
            if touch.end is None:
                private = isinstance(touch.access.memory, ir.Buffer)
                self.flights.setdefault(touch.start, {})[touch] = elements.history if private else None

    def _not_held(self, event: Event, access: BoxAccess, declared: ir.Ring, ring: _Ring) -> None:
        # A Where does not excuse it, since a target may evaluate both sides. A branch or loop might.
        inner = walk.statements([event.statement])
        if not access.exact and any(isinstance(s, ir.If | ir.For | ir.While) for s in inner):
            self.findings.depends_on_data(f"whether {event.statement.span} uses a block that it has let go")
            return
        pushed = ring.last_push is not None and ring.last_push.thread is event.thread
        popped = ring.last_pop is not None and ring.last_pop.thread is event.thread
        if popped and access.block < ring.counts.popped:
            what, release = "after its pop", ring.last_pop
        elif pushed and access.block < ring.counts.pushed:
            what, release = "after its push", ring.last_push
        else:
            what, release = "without being reserved" + " or waited for" * (event.kind != "shared_load"), None
        message = f"a block of `{declared.name}` is used {what}\nin {place(event.thread)}"
        if release is not None:
            message += "\n" + quote(release.statement.span, f"the last {release.kind}")
        error = ProtocolError(
            message, event.statement.span, "A block is yours from reserve to push, or from wait to pop."
        )
        released = [(release, f"has made its {release.kind}")] if release else []
        raise blaming(error, (event, f"uses a block of `{declared.name}` {what}"), *released)

    def _follow_writes(self, event: Event, access: BoxAccess, elements: _Elements) -> None:
        if access.mode == "write" and access.extents == access.bounds and not any(access.origin):
            if access.elements is None:
                elements.written = True
                return
        box = tuple(slice(low, max(low, high)) for low, high in zip(*access.box(), strict=True))
        if elements.written is False:
            elements.written = np.zeros(access.bounds, bool)
        mask, at = (
            (elements.written, box) if access.elements is None else (elements.written.reshape(-1), access.elements)
        )
        if access.mode != "write" and access.exact and not mask[at].all():
            self._unwritten(event, access, bool(mask[at].any()))
        if access.mode != "read":
            mask[at] = True
        self.machine.charge(1 + elements.written.size // 50_000)
        if (some := bool(elements.written.any())) == elements.written.all():
            elements.written = some

    def _unwritten(self, event: Event, access: BoxAccess, partly: bool) -> None:
        memory = access.memory
        name = f"a block of `{memory.ring.name}`" if isinstance(memory, ir.Slot) else f"`{memory.name}`"
        if isinstance(memory, ir.Slot) and not partly:
            hint = "A reserved block starts undefined. Store to it before reading it or adding to it."
            message = f"{name} is read before it is written\nin {place(event.thread)}"
            raise blaming(
                ProtocolError(message, event.statement.span, hint), (event, f"reads {name} that is undefined")
            )
        # A transfer may carry padding along, and a statement may read what an earlier iteration of its own loop wrote.
        writes_too = any(other.memory is memory and other.mode == "write" for other in event.accesses)
        if not partly or (event.kind == "compute" and not (writes_too and isinstance(event.statement, ir.Map))):
            message = f"{name} is read where nothing has written it\nin {place(event.thread)}"
            self.findings.warn((event.statement, memory), message, event.statement.span)

    def finish(self) -> None:
        """Warn of blocks that were pushed and never popped."""
        left: dict[ir.Ring, list[tuple[Core, _Ring]]] = {}
        for (declared, core), ring in self.rings.items():
            if ring.counts.pushed > ring.counts.popped:
                left.setdefault(declared, []).append((core, ring))
        for declared, rings in left.items():
            _, ring = rings[0]
            assert ring.last_push is not None
            blocks, cores = count(ring.counts.pushed - ring.counts.popped, "block"), name_cores(c for c, _ in rings)
            message = f"{blocks} pushed to `{declared.name}` on {cores} will never be popped"
            self.findings.warn(declared, message, ring.last_push.statement.span)

    def sketch(self, sketch: Sketch) -> Hashable:
        parts: list[Hashable] = [(key, elements.sketch(sketch)) for key, elements in self.buffers.items()]
        for key, ring in self.rings.items():
            first = ring.counts.popped % len(ring.positions)
            positions = [elements.sketch(sketch) for elements in ring.positions[first:] + ring.positions[:first]]
            releases = [sketch.release(*release) for release in (*ring.pushes, *ring.pops)]
            parts.append((key, *positions, *releases))
        return tuple(parts)


def _keep_flights(elements: _Elements) -> None:
    """Forget the touches that are over. The ring orders them before all that comes next."""
    assert elements.history is not None
    flights = [touch for touch in elements.history.touches() if touch.end is None]
    elements.history = History(elements.name) if flights else None
    for touch in flights:
        assert elements.history is not None
        elements.history.add(touch)


def _same_elements(a: BoxAccess, b: BoxAccess) -> bool:
    if not (isinstance(a.memory, ir.Slot) and isinstance(b.memory, ir.Slot) and a.memory.ring is b.memory.ring):
        return False
    same_slot = not (a.block - b.block) % a.memory.ring.depth
    return same_slot and a.exact and b.exact and (a.origin, a.extents) == (b.origin, b.extents)


def _handed_on(event: Event, touch: Touch) -> RaceError:
    if touch.start.thread is event.thread:
        hint = f"That transfer may still be under way. Wait for it before the {event.kind}."
    else:
        hint = "Nothing says that the data has arrived. The sender must wait for its copy and then signal, "
        hint += "and the receiver must wait for that signal before it pushes."
    does = f"{'pushes' if event.kind == 'push' else 'pops'} a block that a transfer may still be using"
    return race(f"`{event.statement.ring.name}` of core {event.core}", event, does, touch.start, touch.describe(), hint)


def _unreserved(event: Event, ring: ir.Ring, core: Core, reserve: Event | None) -> RaceError:
    what, slot = f"`{ring.name}` of core {core}", event.accesses[1].block % ring.depth
    does = f"copies into slot {slot}, which that core {'may not have' if reserve else 'has not'} reserved"
    hint = "The receiver must reserve that same slot and then signal, and the sender must wait for that signal."
    if reserve is None:
        error = RaceError(f"race on {what}: {place(event.thread)} {does}", event.statement.span, hint)
        return blaming(error, (event, does))
    return race(what, event, does, reserve, "reserves it, but nothing makes the copy wait for this", hint)
