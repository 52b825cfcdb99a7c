"""Gives every event of one launch its times."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial

from corelane.dataflow import ir
from corelane.dataflow.ir.sharding import is_local
from corelane.dataflow.machine.cost import CoreCosts
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.stepping.events import BoxAccess, Event
from corelane.dataflow.timing.code import Requests
from corelane.dataflow.timing.transfers import TransferModel

_NOT_YET = -1.0

_Runner = Iterator[int]
"""A thread. It yields what it waits for: an event's index, or its complement for that event's transfer."""

Working = Generator[int, None, float]
"""A part of a thread, which gives the time at which it ends."""


class Timeline:
    """Times, by event index. An event is stalled from the end of its thread's previous one until `start`.

    `events` may be any prefix of a launch's. `cause` is the event that decided each start, and -1 if none did.
    """

    def __init__(
        self,
        launch: ir.Launch,
        events: Sequence[Event],
        mesh: Mesh,
        processor: CoreCosts,
        networks: Mapping[ir.Stmt, int] | None = None,
    ) -> None:
        self.launch, self.events, self.processor = launch, events, processor
        self.transfers = TransferModel(launch, mesh, networks or {})
        self.start, self.end, self.cause = [0.0] * len(events), [_NOT_YET] * len(events), [-1] * len(events)
        self.awaited: dict[int, Event] = {}  # the transfer that an event was stalled on
        self.threads: list[list[Event]] = [[] for _ in range(launch.grid[0] * launch.grid[1] * len(launch.programs))]
        for event in events:
            self.threads[event.thread.number].append(event)
        self._multicasts = mesh.multicast
        self._arrivals: dict[int, tuple[float, int]] = {}  # each transfer's end, and the event that let it start
        self._gathered: dict[Event, list[tuple[float, Event]]] = {}  # by sender: who is ready, and since when
        self._unserved: dict[Event, int] = {}  # the receivers that a send has yet to reach
        self._waiting: defaultdict[int, list[_Runner]] = defaultdict(list)
        self._ready = deque(map(self._run, self.threads))
        self._running = False
        self._resume()
        self.transfers.network.run()
        while self._serve_early_receivers():
            self.transfers.network.run()
        self.cycles = max(self.end, default=0.0)

    def least_cycles(self, statement: ir.Stmt) -> float:
        """For which one execution keeps a core's arithmetic units busy."""
        return 0.0 if isinstance(statement, ir.Copy | ir.SharedLoad) else self.processor.work(statement).cycles

    def _resume(self) -> None:
        if self._running:
            return
        self._running = True
        while self._ready:
            runner = self._ready.popleft()
            if (key := next(runner, None)) is not None:
                self._waiting[key].append(runner)
        self._running = False

    def _run(self, events: list[Event]) -> _Runner:
        start, end, cause, waiting = self.start, self.end, self.cause, self._waiting
        clock, ready, previous = 0.0, 0.0, -1
        for event in events:
            kind, index = event.kind, event.index
            if event.completes:
                for transfer in event.completes:
                    if transfer.index not in self._arrivals:
                        yield ~transfer.index
                    time, gate = self._arrivals[transfer.index]
                    if time > clock:
                        clock, previous, self.awaited[index] = time, gate, transfer
            else:
                for other in event.after:
                    if end[other] == _NOT_YET:
                        yield other
                    time = end[other]
                    if kind == "semaphore_wait":
                        time += self.transfers.signal_delay(self.events[other], event.core)
                    if time > ready:
                        ready = time
                    if time > clock:
                        clock, previous = time, other
            start[index], cause[index] = clock, previous
            if kind == "compute" or kind == "scalar":
                clock = yield from self._compute(clock, ready, event)
            elif kind in _STARTS:
                clock = getattr(self, _STARTS[kind])(clock, event)
            end[index], previous = clock, index
            if index in waiting:
                self._ready.extend(waiting.pop(index))

    def _compute(self, time: float, ready: float, event: Event) -> Working:
        """`ready` is when the other threads had done all that this one has waited for."""
        for access in event.accesses:
            if is_far(event, access):
                time = yield from self._fetch(time, event, access, far_bytes(event, access))
        return time + self.processor.work(event.statement).cycles

    def _fetch(
        self, time: float, event: Event, access: BoxAccess, nbytes: int, requests: Requests | None = None
    ) -> Working:
        """Arithmetic's own access to a tensor, in either direction."""
        done = partial(self._arrive, [event], event.index)
        self.transfers.tensor(time, event, access, nbytes, access.mode == "read", done, requests)
        if event.index not in self._arrivals:
            yield ~event.index
        return self._arrivals.pop(event.index)[0]

    def _arrive(self, events: Sequence[Event], gate: int, time: float) -> None:
        for event in events:
            self._arrivals[event.index] = time, gate
            self._ready.extend(self._waiting.pop(~event.index, ()))
        self._resume()

    def _signal(self, time: float, event: Event) -> float:
        return time + self.transfers.timing.issue * (event.statement.cores is not None)

    def _copy(self, time: float, event: Event, requests: Requests | None = None) -> float:
        (source, destination), done = event.accesses, partial(self._arrive, [event], event.index)
        if event.cores is not None:
            return self.transfers.to_cores(time, event, event.cores.members(), done, requests)
        for access in (source, destination):
            if is_far(event, access):
                nbytes = min(access.nbytes, event.nbytes)
                return self.transfers.tensor(time, event, access, nbytes, access is source, done, requests)
        return self.transfers.within_core(time, event, done, requests)

    # Channels. Each receiver tells the sender that it has room, and the sender then multicasts and says so.

    def _shared_load(self, time: float, event: Event) -> float:
        source = event.accesses[0]
        nbytes = min(source.nbytes, event.nbytes)
        if not self._multicasts:
            done = partial(self._arrive, [event], event.index)
            return self.transfers.tensor(time, event, source, nbytes, True, done)
        if event.value:
            return self.transfers.tensor(time, event, source, nbytes, True, partial(self._gather, event, event))
        return self._offer_room(time, event, next((member for member in event.partners if member.value), None))

    def _send(self, time: float, event: Event) -> float:
        self._gather(event, event, time)
        return time + self.transfers.timing.issue

    def _receive(self, time: float, event: Event) -> float:
        return self._offer_room(time, event, event.partners[0] if event.partners else None)

    def _offer_room(self, time: float, event: Event, sender: Event | None) -> float:
        time += self.transfers.timing.issue
        if sender is not None:  # else it lies beyond the prefix
            self._gather(sender, event, time + self.transfers.signal_delay(event, sender.core))
        return time

    def _gather(self, sender: Event, party: Event, time: float) -> None:
        assert sender.cores is not None
        parties = self._gathered.setdefault(sender, [])
        parties.append((time, party))
        if len(parties) > self._unserved.setdefault(sender, sender.cores.size - (sender.kind == "shared_load")):
            self._deliver(sender)

    def _deliver(self, sender: Event) -> None:
        parties = self._gathered.pop(sender)
        time, gate = max(parties, key=lambda party: party[0])
        receivers = sorted((party for _, party in parties if party is not sender), key=lambda party: party.core)
        self._unserved[sender] -= len(receivers)
        served = receivers
        if self._unserved[sender]:
            self._gathered[sender] = [(time, sender)]
        else:
            served = [*receivers, sender]
            del self._unserved[sender]
        self._hand_over(time, sender, receivers, served, gate.index)

    def _hand_over(self, time: float, sender: Event, receivers: list[Event], served: list[Event], gate: int) -> None:
        """`served` has the receivers, and after them the sender if they are its last."""
        cores = [receiver.core for receiver in receivers]
        flag = self.transfers.signal_delay(sender, cores[-1]) if cores else 0.0
        self.transfers.to_cores(time, sender, cores, lambda end: self._arrive(served, gate, end + flag))

    def _serve_early_receivers(self) -> bool:
        """A send need not wait for all of its receivers, and one of them may be waiting for another. False if none."""
        begun = [
            sender
            for sender, parties in self._gathered.items()
            if sender.kind == "send" and len(parties) > 1 and any(party is sender for _, party in parties)
        ]
        for sender in begun:
            if sender in self._gathered:
                self._deliver(sender)
        return bool(begun)


_STARTS = {kind: f"_{kind}" for kind in ("copy", "send", "receive", "shared_load", "signal")}


def is_far(event: Event, access: BoxAccess) -> bool:
    """Whether it is in main memory, or in the shard that another core holds."""
    return access.origin[:2] != event.core if is_local(access.memory) else isinstance(access.memory, ir.Tensor)


def far_bytes(event: Event, access: BoxAccess) -> int:
    """A gather could touch all of a tensor, but only one element for each index of its map."""
    if access.exact:
        return access.nbytes
    count = math.prod(event.statement.shape) if isinstance(event.statement, ir.Map) else 1
    return min(access.nbytes, access.memory.dtype.nbytes(count))
