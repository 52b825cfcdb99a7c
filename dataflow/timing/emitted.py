"""The timeline of a back end's own code: its prices, its requests, and its protocols for channels and tensors."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.machine.cost import CoreCosts
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.passes.shared_loads import around
from corelane.dataflow.stepping.events import BoxAccess, Core, Event, Rectangle, Thread
from corelane.dataflow.timing.code import Code, Price, Requests, Slowness
from corelane.dataflow.timing.schedule import Timeline, Working, far_bytes, is_far

_FREE = Price()
_HAVE_THEIR_OWN = (ir.Matmul, ir.Reduce, ir.Scan, ir.Copy, ir.Send, ir.Receive, ir.SharedLoad, ir.Signal)
"""Their loads of single elements are an event too, which their price covers."""


class EmittedTimeline(Timeline):
    def __init__(
        self, launch: ir.Launch, events: Sequence[Event], mesh: Mesh, processor: CoreCosts, code: Code
    ) -> None:
        self.code = code
        self.slow: defaultdict[tuple[ir.Stmt, Slowness], Counter[Thread]] = defaultdict(Counter)  # cycles
        self._free: dict[tuple[Thread, int | None], float] = {}  # when a thread's processor can start anything more
        self._ahead: dict[Thread, float] = {}  # the same, for the mover that reaches tensors for a compute program
        self._last_start: dict[tuple[Thread, ir.Stmt], float] = {}
        self._unlocked: dict[ir.Memory, float] = {}
        super().__init__(launch, events, mesh, processor, code.networks)

    def least_cycles(self, statement: ir.Stmt) -> float:
        return 0.0 if statement in self.code.networks else self.code.prices.get(statement, _FREE).cycles

    def _begin(self, time: float, event: Event) -> float:
        return max(time, self._free.get((event.thread, self.code.networks.get(event.statement)), self.code.start))

    def _occupy(self, until: float, event: Event) -> None:
        self._free[event.thread, self.code.networks.get(event.statement)] = until

    def _price(self, event: Event) -> Price:
        return self.code.prices.get(event.statement, _FREE)

    def _note(self, event: Event, slow: Slowness | None, cycles: float) -> None:
        if slow:
            self.slow[event.statement, slow][event.thread] += round(cycles)

    # Arithmetic, and single elements of tensors.

    def _compute(self, time: float, ready: float, event: Event) -> Working:
        if event.kind == "scalar" and isinstance(event.statement, _HAVE_THEIR_OWN):
            price = _FREE
        else:
            price = self._price(event)
        end = begin = self._begin(time, event)
        if far := [access for access in event.accesses if is_far(event, access)]:
            end = ready = yield from self._reach(begin, event, far, price)
        end = max(end + price.cycles, max(ready, self.code.start) + price.latency)
        if price.locked and far:
            tensor = next((access.memory for access in far if access.mode != "read"), far[0].memory)
            taken = end - price.locked * (end - begin)
            end = self._unlocked[tensor] = end + max(self._unlocked.get(tensor, 0.0) - taken, 0.0)
        if price.lockstep:
            self._ahead[event.thread] = end
        self._note(event, price.slow, end - begin)
        return end

    def _reach(self, time: float, event: Event, far: Sequence[BoxAccess], price: Price) -> Working:
        """A compute program's mover is up to one execution of the statement ahead of it, or for writes, behind."""
        key, clock, reads = (event.thread, event.statement), time, any(access.mode == "read" for access in far)
        if price.moving and not price.lockstep and (reads or key in self._last_start):
            clock = min(max(self._ahead.get(event.thread, self.code.start), self._last_start.get(key, 0.0)), time)
        self._last_start[key] = time
        boxes: dict[tuple[ir.Memory, bool], tuple[BoxAccess, int]] = {}
        for access in far:
            first, nbytes = boxes.get(kind := (access.memory, access.mode == "read"), (access, 0))
            boxes[kind] = first, nbytes + far_bytes(event, access)
        trips = max(price.trips / len(boxes) - 1, 0)
        for access, nbytes in boxes.values():
            clock = yield from self._fetch(
                clock, event, access, nbytes, Requests(0, nbytes, price.moving / len(boxes), trips)
            )
        self._ahead[event.thread] = clock if reads else max(clock, time)
        return max(clock, time)

    # Transfers.

    def _signal(self, time: float, event: Event) -> float:
        """The processor goes on once the signal is acknowledged, which only its next request need wait for here."""
        sent = self._begin(time, event) + self._price(event).cycles
        if event.cores and event.cores.size and (event.statement.cores or event.statement.op == "add"):
            self._occupy(sent + self.transfers.round_trip(event, event.cores.members()[-1]), event)
        return sent

    def _copy(self, time: float, event: Event, requests: Requests | None = None) -> float:
        begin, requests = self._begin(time, event) + self._price(event).cycles, self.code.requests(event)
        issued = super()._copy(begin, event, requests)
        self._occupy(issued, event)
        self._note(event, requests.slow, issued - begin)
        return issued

    def _shared_load(self, time: float, event: Event) -> float:
        """Its program goes on at once, since a load on the other network has a processor of its own."""
        begin, source = self._begin(time, event) + self._price(event).cycles, event.accesses[0]
        is_alone = event.statement in self.code.unshared
        if not (is_alone or event.value):
            self._occupy(self._offer_room(begin, event, next((x for x in event.partners if x.value), None)), event)
            return time
        done = partial(self._arrive, [event], event.index) if is_alone else partial(self._gather, event, event)
        requests, nbytes = self.code.requests(event), min(source.nbytes, event.nbytes)
        self._occupy(issued := self.transfers.tensor(begin, event, source, nbytes, True, done, requests), event)
        self._note(event, requests.slow, issued - begin)
        return time

    def _offer_room(self, time: float, event: Event, sender: Event | None) -> float:
        time += self.code.signal
        if sender is not None:
            self._gather(sender, event, time + self.transfers.signal_delay(event, sender.core))
        return time

    def _send(self, time: float, event: Event) -> float:
        self._occupy(entered := self._begin(time, event) + self._price(event).cycles, event)
        self._gather(event, event, entered)
        return entered

    def _receive(self, time: float, event: Event) -> float:
        """It writes its destination to the sender, waits for that, and then counts the offer."""
        offered = self._begin(time, event) + self._price(event).cycles + self.code.serve
        if sender := next(iter(event.partners), None):
            offered += self.transfers.round_trip(event, sender.core)
        self._occupy(offered := self._offer_room(offered, event, sender), event)
        return offered

    def _hand_over(self, time: float, sender: Event, receivers: list[Event], served: list[Event], gate: int) -> None:
        if not receivers:
            return self._arrive(served, gate, time)
        requests, transfers = self.code.delivery(sender, receivers[0]), self.transfers
        if sender.kind == "shared_load":
            assert sender.cores is not None
            parts = _parts(sender.core, sender.cores)
            return self._multicast(sender, receivers, gate, requests, parts, time + self.code.signal)

        def counted(end: float) -> None:
            for receiver in receivers:
                end += self.code.signal
                delay = transfers.signal_delay(sender, receiver.core) + self.code.serve / 2
                self._arrive([receiver], gate, end + delay)
            self._arrive(served[len(receivers) :], gate, end + self.code.serve / 2)

        begin, cores = self._begin(time, sender) + self.code.serve, [receiver.core for receiver in receivers]
        issued = transfers.to_cores(begin, sender, cores, counted, requests)
        self._occupy(issued + transfers.round_trip(sender, cores[-1]), sender)
        self._note(sender, requests.slow, issued - begin)

    def _multicast(
        self,
        sender: Event,
        receivers: list[Event],
        gate: int,
        requests: Requests,
        left: Sequence[Rectangle],
        time: float,
    ) -> None:
        """The sender has each part of the group acknowledge its data before the next, and then likewise its signal."""
        assert sender.cores is not None
        if left:
            rest = partial(self._multicast, sender, receivers, gate, requests, left[1:])
            self._note(
                sender, requests.slow, self.transfers.to_cores(time, sender, left[0].members(), rest, requests) - time
            )
            return
        sent = time
        for part in _parts(sender.core, sender.cores):
            sent, last = time + self.code.signal, part.members()[-1]
            told = [receiver for receiver in receivers if part.covers(receiver.core)]
            self._arrive(told, gate, sent + self.transfers.signal_delay(sender, last) + self.code.signal)
            time = sent + self.transfers.round_trip(sender, last)
        self._arrive([sender], gate, sent)


@lru_cache(maxsize=1024)
def _parts(sender: Core, group: Rectangle) -> list[Rectangle]:
    """The rectangles that a shared load's sender multicasts to."""
    found = around(ir.Cores(*map(ex.index, sender)), ir.Cores(*map(ex.index, group)))
    parts = (Rectangle(*(ex.constant(x) or 0 for x in (p.row, p.column, p.rows, p.columns))) for p in found)
    return [part for part in parts if part.size]
