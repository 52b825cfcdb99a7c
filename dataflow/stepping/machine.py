"""Interleaves the threads of one launch: it holds the rings, semaphores and pipes, and blocks whoever must wait."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, ProtocolError
from corelane.dataflow.ir.dtypes import int64
from corelane.dataflow.ir.expressions import wrapped
from corelane.dataflow.stepping.events import Core, Event, Rectangle, Thread, TooManyEvents
from corelane.dataflow.stepping.translation import ITERATIONS, Stream
from corelane.dataflow.stepping.wording import blaming, place

PRODUCER, CONSUMER = 0, 1
ITERATIONS_PER_EVENT = 4  # idle iterations of a loop that cost as much as an event
_LEAST, _MOST = int64.limits  # of a semaphore


@dataclass(slots=True, eq=False)
class ThreadState:
    thread: Thread
    stream: Stream
    blocked: Event | None = None
    asleep: bool = False  # blocked, and not woken since
    started: dict[ir.Transfer | None, list[Event]] = field(default_factory=dict)  # transfers not yet awaited


@dataclass(slots=True, eq=False)
class RingState:
    """One ring on one core. The counts are of blocks since the launch began."""

    reserved: int = 0
    pushed: int = 0
    waited: int = 0
    popped: int = 0
    ends: list[Event | None] = field(default_factory=lambda: [None, None])  # the PRODUCER's and CONSUMER's first events
    pushes: deque[int] = field(default_factory=deque)  # event indices that no wait has used yet
    pops: deque[int] = field(default_factory=deque)
    loads: list[Event] = field(default_factory=list)  # shared loads into slots that are not pushed yet

    def holds(self, thread: Thread, block: int, end: int) -> bool:
        """Whether the thread has taken this block at that end, and not yet let it go."""
        first = self.ends[end]
        within = self.pushed <= block < self.reserved if end == PRODUCER else self.popped <= block < self.waited
        return within and first is not None and first.thread is thread


@dataclass(slots=True, eq=False)
class Counter:
    """One semaphore on one core."""

    value: int
    signals: deque[tuple[int, int]] = field(default_factory=deque)  # event index and value left, of unpaired signals
    rising_from: int = -1  # the last signal that may have lowered the value
    paired: int = -1  # the last signal that a wait was paired with
    paired_value: int = 0
    waiters: list[ThreadState] = field(default_factory=list)


def satisfied(wait: Event, value: int) -> bool:
    return value == wait.value or (value > wait.value and wait.statement.test == "ge")


def threads_of(launch: ir.Launch) -> list[Thread]:
    places = [(core, program) for core in Rectangle(0, 0, *launch.grid).members() for program in launch.programs]
    return [Thread(number, core, program) for number, (core, program) in enumerate(places)]


class Machine:
    """`run` gives the events in one possible order. Each thread runs until it blocks or has had its turn."""

    def __init__(
        self,
        launch: ir.Launch,
        threads: Sequence[Thread],
        streams: Sequence[Stream],
        limit: int | None = None,
        groups_wait: bool = True,
    ) -> None:
        """`limit` bounds the events, and idle loop iterations. `groups_wait` makes a shared load wait for its group."""
        self.launch, self.limit, self.groups_wait = launch, limit, groups_wait
        self.states = {thread: ThreadState(thread, stream) for thread, stream in zip(threads, streams, strict=True)}
        self.ready = deque(self.states.values())
        self.count = 0
        self.iterations = 0
        self.charged = 0
        self.rings: defaultdict[tuple[ir.Ring, Core], RingState] = defaultdict(RingState)
        self.counters: dict[tuple[ir.Semaphore, Core], Counter] = {}
        # What has no partner yet, by pipe, sender and receiver. A queue holds sends or receives, never both.
        self.pipes: defaultdict[tuple[ir.Pipe, Core, Core], deque[Event]] = defaultdict(deque)
        self.groups: defaultdict[tuple[ir.Program, Rectangle], list[Event]] = defaultdict(list)

    def run(self) -> Iterator[Event]:
        """Step until every thread has finished or is blocked."""
        handlers: dict[str, Callable[[ThreadState, Event], bool]] = {
            name: getattr(self, f"_{name}")
            for name in (
                *("reserve", "push", "wait", "pop", "copy", "send", "receive", "shared_load", "await"),
                *("signal", "semaphore_wait"),
            )
        }
        ready = self.ready
        while ready:
            state = ready.popleft()
            if (event := state.blocked) is not None:
                event.index = self.count
                if not handlers[event.kind](state, event):
                    state.asleep = True
                    continue
                state.blocked = None
                self.count += 1
                yield event
            for event in state.stream:
                if event is None:
                    self.pause(state)
                    break
                event.index = self.count
                handler = handlers.get(event.kind)
                if handler is not None and not handler(state, event):
                    state.blocked, state.asleep = event, True
                    break
                self.count += 1
                yield event
                if state.asleep:  # in a shared load, which is an event first and blocks afterwards
                    break
            self.enforce_limit()

    def pause(self, state: ThreadState) -> None:
        """A thread has had its turn."""
        self.iterations += ITERATIONS
        self.ready.append(state)

    def charge(self, events: int) -> None:
        """Count other work towards the limit, as so many events' worth."""
        self.charged += events

    def spent(self) -> int:
        return max(self.count, self.iterations // ITERATIONS_PER_EVENT) + self.charged

    def enforce_limit(self) -> None:
        if self.limit is not None and self.spent() > self.limit:
            raise TooManyEvents(self.limit)

    def blocked(self) -> list[Event]:
        """What each thread that cannot go on is trying to do."""
        return [state.blocked for state in self.states.values() if state.blocked is not None]

    def counter(self, semaphore: ir.Semaphore, core: Core) -> Counter:
        if (counter := self.counters.get((semaphore, core))) is None:
            counter = self.counters[semaphore, core] = Counter(semaphore.initial, paired_value=semaphore.initial)
        return counter

    def _wake(self, state: ThreadState) -> None:
        if state.asleep and state.blocked is not None and state.blocked.kind != "shared_load":
            state.asleep = False
            self.ready.append(state)

    # Rings. Each handler says whether its event could happen.

    def _ring(self, declared: ir.Ring, event: Event, end: int) -> RingState:
        """The ring on the event's core, once its thread is seen to be the only one at that end."""
        ring = self.rings[declared, event.thread.core]
        if (first := ring.ends[end]) is None:
            ring.ends[end] = event
        elif first.thread is not event.thread:
            raise _shared_end(declared, end, first, event)
        return ring

    def _reserve(self, _: ThreadState, event: Event) -> bool:
        declared = event.statement.slot.ring
        ring = self._ring(declared, event, PRODUCER)
        if ring.reserved >= declared.depth:
            if not ring.pops:
                return False
            event.after = (ring.pops.popleft(),)
        ring.reserved += 1
        return True

    def _push(self, _: ThreadState, event: Event) -> bool:
        ring = self._ring(event.statement.ring, event, PRODUCER)
        if ring.pushed == ring.reserved:
            raise _nothing_held(event, "is pushed with no block reserved", "reserve")
        event.value = ring.pushed
        if ring.loads:
            event.completes = [load for load in ring.loads if load.accesses[1].block <= ring.pushed]
            ring.loads = [load for load in ring.loads if load.accesses[1].block > ring.pushed]
            event.after = [member.index for load in event.completes for member in load.partners]
        ring.pushed += 1
        ring.pushes.append(event.index)
        if (consumer := ring.ends[CONSUMER]) is not None:
            self._wake(self.states[consumer.thread])
        return True

    def _wait(self, _: ThreadState, event: Event) -> bool:
        ring = self._ring(event.statement.slot.ring, event, CONSUMER)
        if not ring.pushes:
            return False
        event.after = (ring.pushes.popleft(),)
        ring.waited += 1
        return True

    def _pop(self, _: ThreadState, event: Event) -> bool:
        ring = self._ring(event.statement.ring, event, CONSUMER)
        if ring.popped == ring.waited:
            raise _nothing_held(event, "is popped with no block waited for", "wait")
        event.value = ring.popped
        ring.popped += 1
        ring.pops.append(event.index)
        if (producer := ring.ends[PRODUCER]) is not None:
            self._wake(self.states[producer.thread])
        return True

    # Transfers.

    def _on_grid(self, event: Event) -> Rectangle:
        assert event.cores is not None
        row, column, rows, columns = cores = event.cores
        height, width = self.launch.grid
        if rows > 0 and columns > 0 and (row < 0 or column < 0 or row + rows > height or column + columns > width):
            named = f"cores ({row}:{row + rows}, {column}:{column + columns}) reach"
            if cores.size == 1:
                named = f"core {(row, column)} is"
            message = f"{named} outside the {height} x {width} grid\nin {place(event.thread)}"
            hint = "Skip this on the cores at the edge, or wrap the coordinate round with `%`."
            raise blaming(BoundsError(message, event.statement.span, hint), (event, "names a core outside the grid"))
        return cores

    def _copy(self, state: ThreadState, event: Event) -> bool:
        if event.cores is not None:
            self._on_grid(event)
        state.started.setdefault(event.statement.transfer, []).append(event)
        return True

    def _send(self, state: ThreadState, event: Event) -> bool:
        event.partners = []
        for receiver in self._on_grid(event).members():
            self._meet(event, self.pipes[event.statement.pipe, event.thread.core, receiver])
        state.started.setdefault(event.statement.transfer, []).append(event)
        return True

    def _receive(self, state: ThreadState, event: Event) -> bool:
        event.partners = []
        self._meet(event, self.pipes[event.statement.pipe, self._on_grid(event)[:2], event.thread.core])
        state.started.setdefault(event.statement.transfer, []).append(event)
        return True

    def _meet(self, event: Event, queue: deque[Event]) -> None:
        if not queue or queue[0].kind == event.kind:
            queue.append(event)
            return
        other = queue.popleft()
        send, receive = (event, other) if event.kind == "send" else (other, event)
        src, dst = send.statement.src, receive.statement.dst
        if src.shape != dst.shape or src.dtype is not dst.dtype:
            error = ProtocolError(
                f"{place(receive.thread)} receives {dst.dtype}{list(dst.shape)} through `{send.statement.pipe.name}`, "
                f"but {place(send.thread)} sends {src.dtype}{list(src.shape)} at {send.statement.span}",
                receive.statement.span,
                "Give both ends one shape and dtype, or give each kind of block a pipe of its own.",
            )
            received, sent = (f"{end.dtype}{list(end.shape)}" for end in (dst, src))
            raise blaming(error, (receive, f"receives {received}"), (send, f"sends {sent}"))
        assert isinstance(event.partners, list) and isinstance(other.partners, list)
        event.partners.append(other)
        other.partners.append(event)
        self._wake(self.states[other.thread])

    def _await(self, state: ThreadState, event: Event) -> bool:
        started = state.started.get(event.statement.transfer, ())
        after = []
        for start in started:
            after.append(start.index)
            if start.kind != "copy":
                if is_unmet(start):
                    return False
                after += [partner.index for partner in start.partners]
        event.completes, event.after = state.started.pop(event.statement.transfer, ()), after
        return True

    def _shared_load(self, state: ThreadState, event: Event) -> bool:
        group = self._on_grid(event)
        if not group.covers(event.thread.core):
            message = f"{place(event.thread)} is not in the group that it names for a shared load"
            error = ProtocolError(message, event.statement.span, "Name a rectangle that holds the caller.")
            raise blaming(error, (event, "names a group that it is not in"))
        self.rings[event.statement.dst.memory.ring, event.thread.core].loads.append(event)
        if not self.groups_wait:
            return True
        key = event.thread.program, group
        event.partners = members = self.groups[key]
        members.append(event)
        if len(members) < group.size:
            state.blocked, state.asleep = event, True
            return True
        del self.groups[key]
        _same_source(members)
        for member in members[:-1]:
            other = self.states[member.thread]
            other.blocked, other.asleep = None, False
            self.ready.append(other)
        return True

    # Semaphores.

    def _signal(self, _: ThreadState, event: Event) -> bool:
        semaphore, setting = event.statement.semaphore, event.statement.op == "set"
        for core in self._on_grid(event).members():
            counter = self.counters.get((semaphore, core)) or self.counter(semaphore, core)
            counter.value = event.value if setting else counter.value + event.value
            wraps = not _LEAST <= counter.value <= _MOST
            if wraps:
                counter.value = wrapped(counter.value)
            if setting or wraps or event.value < 0:
                counter.rising_from = event.index
            counter.signals.append((event.index, counter.value))
            if counter.waiters:
                for waiter in counter.waiters:
                    self._wake(waiter)
                counter.waiters.clear()
        return True

    def _semaphore_wait(self, state: ThreadState, event: Event) -> bool:
        counter = self.counter(event.statement.semaphore, event.thread.core)
        if not satisfied(event, counter.value):
            counter.waiters.append(state)
            return False
        after = []
        while counter.paired < counter.rising_from or not satisfied(event, counter.paired_value):
            counter.paired, counter.paired_value = counter.signals.popleft()
            after.append(counter.paired)
        event.after = after or [counter.paired] * (counter.paired >= 0)
        return True


def is_unmet(start: Event) -> bool:
    """Whether a send or receive still lacks a partner."""
    return start.kind != "copy" and start.cores is not None and len(start.partners) < start.cores.size


def _shared_end(ring: ir.Ring, end: int, first: Event, second: Event) -> ProtocolError:
    ends = "producers" if end == PRODUCER else "consumers"
    error = ProtocolError(
        f"`{ring.name}` has two {ends} on core {second.core}: `{second.program.name}` here, "
        f"and `{first.program.name}` at {first.statement.span}",
        second.statement.span,
        "A circular buffer has one producer and one consumer on each core. Give each program a buffer of its own.",
    )
    does = f"{'fills' if end == PRODUCER else 'empties'} `{ring.name}`"
    return blaming(error, (second, does), (first, f"{does} too"))


def _nothing_held(event: Event, complaint: str, missing: str) -> ProtocolError:
    message = f"`{event.statement.ring.name}` {complaint}\nin {place(event.thread)}"
    error = ProtocolError(message, event.statement.span, f"Each {event.kind} needs a {missing} of its own before it.")
    return blaming(error, (event, f"makes a {event.kind} with no {missing} before it"))


def _same_source(members: list[Event]) -> None:
    first = members[0]
    a = first.accesses[0]
    for other in members:
        b = other.accesses[0]
        same_call = other.statement is first.statement or (
            other.statement.pad == first.statement.pad
            and other.statement.dst.memory.ring is first.statement.dst.memory.ring
            and (b.memory, b.extents) == (a.memory, a.extents)
        )
        if not same_call or (a.origin != b.origin and a.exact and b.exact):
            error = ProtocolError(
                f"the cores of a shared load disagree: core {other.core} loads `{b.memory.name}` at {list(b.origin)} "
                f"into `{other.statement.dst.memory.ring.name}`, but core {first.core} loads `{a.memory.name}` at "
                f"{list(a.origin)} into `{first.statement.dst.memory.ring.name}` ({first.statement.span})",
                other.statement.span,
                "Every core of the group must ask for the same block, in the same order.",
            )
            ours, theirs = (f"loads `{each.memory.name}` at {list(each.origin)}" for each in (b, a))
            raise blaming(error, (other, ours), (first, theirs))
    if sum(member.value for member in members) != 1:
        message = f"the group of core {first.core} does not agree on one of its cores as the sender of a shared load"
        error = ProtocolError(message, first.statement.span, "Give every core of the group the same `sender`, or none.")
        senders = [(member, "takes itself for the sender") for member in members if member.value]
        raise blaming(error, *senders[:2] or [(first, "names a sender that does not send")])
