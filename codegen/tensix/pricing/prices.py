"""Plans a kernel as the compiler does, and charges each planned statement to the author's that it came from."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from corelane.codegen.tensix import chips, locks, multicasts, steps
from corelane.codegen.tensix.block_floats import kept
from corelane.codegen.tensix.compiler import PASSES, Binaries, movers_by_network, phases_of
from corelane.codegen.tensix.layout import Memory, tensor_paging
from corelane.codegen.tensix.pipes import Pipework, ends_in
from corelane.codegen.tensix.pricing import copies, remedies
from corelane.codegen.tensix.pricing.counting import CountingMover, CountingPipingMover, Typical, thread_tallies
from corelane.codegen.tensix.pricing.owners import Owners
from corelane.codegen.tensix.pricing.pipeline import Pipeline, serial
from corelane.codegen.tensix.pricing.tally import Count
from corelane.codegen.tensix.processor import Shared
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.passes.lists import PREPARE
from corelane.dataflow.passes.manager import run_passes
from corelane.dataflow.passes.tensor_routing import SERVER
from corelane.dataflow.passes.unpacking import TargetContext
from corelane.dataflow.stepping.events import BoxAccess, Event
from corelane.dataflow.stepping.translation import Scalars
from corelane.dataflow.timing.code import Price, Requests, Slowness

_TRIP = 300  # cycles, roughly: only for weighing one part of a statement against another
_NOTICING = 0.25  # trips for each core, until the next holder of a lock has read that all before it are done
_MOSTLY = 1 / 3  # of a statement's time, from which a slow path is named
_TRANSFERS = (ir.Copy, ir.SharedLoad)
_Piece = Sequence[ir.Stmt]


class TensixCode:
    """The timing model's `Code`."""

    start, signal, serve = 150.0, 35.0, 120.0

    def __init__(
        self, chip: chips.Chip, mesh: Mesh, kernel: ir.Kernel, scalars: Scalars, fidelity: object, with_data: bool
    ) -> None:
        phases = phases_of(kernel, {} if fidelity is None else {"fidelity": fidelity})
        self.passes = phases or mesh.hardware.passes
        self.prices: dict[ir.Stmt, Price] = {}
        self.networks: dict[ir.Stmt, int] = {}
        self._owners, self._plan = Owners(kernel, with_data), Binaries(chip, phases)
        self._copies: defaultdict[ir.Stmt, list[tuple[CountingMover, ir.Copy]]] = defaultdict(list)
        self._senders: dict[ir.Stmt, CountingMover] = {}
        self._requests: dict[object, Requests] = {}
        context = TargetContext(mesh, kept, has_shards=True)
        planned = run_passes(run_passes(self._owners.kernel, PREPARE, context), PASSES, self._plan)
        self._scalars = {var: ex.const(scalars[var.name], var.dtype) for var in kernel.scalars if var.name in scalars}
        for var, (old, divisor) in zip(
            planned.scalars[len(kernel.scalars) :], context.arguments.quotients, strict=True
        ):
            self._scalars[var] = ex.const(scalars.get(kernel.scalars[old].name, divisor) // divisor, var.dtype)
        paging = tensor_paging(planned, frozenset())
        for before, launch in zip(kernel.launches, planned.launches, strict=True):
            memory = Memory(planned, launch, chip, Pipework(launch).nbytes, held={})
            self._launch(Shared(planned, launch, paging, memory, frozenset(before.semaphores)))
        loads = (s for s in self._copies if isinstance(s, ir.SharedLoad))
        self.unshared: set[ir.Stmt] = {s for s in loads if not any(copy.cores for _, copy in self._copies[s])}

    def _launch(self, shared: Shared) -> None:
        for program in shared.launch.programs:
            if program.role == "compute":
                typical = Typical(program.body, self._scalars)
                self._compute(program.body, Pipeline(thread_tallies(shared, program.body, typical), typical))
        for network, programs in enumerate(movers_by_network(shared.launch)):
            shared.routes |= multicasts.routes(shared.kernel, shared.launch, programs)
            for program in programs:
                kind = CountingPipingMover if ends_in(program.body) else CountingMover
                mover = kind(
                    shared, shared.memory.chip.harts[(chips.BRISC, chips.NCRISC)[network]], program.body, network
                )
                mover.tallied(Typical(program.body, self._scalars))
                (self._server if program.name.endswith(SERVER) else self._mover)(program.body, mover)

    # Finding each statement's owner.

    def _charge(self, body: ir.Body, price: Callable[[ir.Stmt | None, _Piece], Price], keep: bool = True) -> None:
        """What has no event is charged to the next statement beside it that has, or else to the last.

        A loop is gone through twice, so that its first statement is priced as following its last.
        """
        last, loose = None, 0.0
        for owner, piece in self._pieces(body):
            if owner not in self._owners.timed and self._holds_others(piece[0]):
                for inner in walk.bodies(piece[0]):
                    if keep and not isinstance(piece[0], ir.If):
                        self._charge(inner, price, keep=False)
                    self._charge(inner, price, keep)
                continue
            found = price(owner, piece)
            if keep and owner in self._owners.timed:
                self._add(last := owner, found._replace(cycles=found.cycles + loose, latency=found.latency + loose))
                loose = 0.0
            else:
                loose += found.cycles
        if last is not None:
            self._add(last, Price(loose))

    def _pieces(self, body: ir.Body) -> Iterator[tuple[ir.Stmt | None, _Piece]]:
        for (owner, _), piece in groupby(body, lambda s: (self._owners[s], self._holds_others(s) and s)):
            yield owner, list(piece)

    def _holds_others(self, s: ir.Stmt) -> bool:
        return any(self._owners[inner] not in (None, self._owners[s]) for inner in walk.statements([s]))

    def _add(self, owner: ir.Stmt, price: Price) -> None:
        old = self.prices.get(owner, Price())
        self.prices[owner] = Price(
            old.cycles + price.cycles,
            old.latency + price.latency,
            old.moving + price.moving,
            old.trips + price.trips,
            old.lockstep or price.lockstep,
            max(old.locked, price.locked),
            price.slow or old.slow,
        )

    # The three kinds of program.

    def _compute(self, body: ir.Body, pipeline: Pipeline) -> None:
        def price(owner: ir.Stmt | None, piece: _Piece) -> Price:
            before, latency = pipeline.clock, pipeline.latency(piece)
            pipeline.run(piece)
            return Price(pipeline.clock - before, latency, slow=self._slowest(owner, piece, pipeline, latency))

        self._charge(body, price)

    def _slowest(self, owner: ir.Stmt | None, piece: _Piece, pipeline: Pipeline, cycles: float) -> Slowness | None:
        notes = [note for note in self._plan.notes if note.startswith(f"line {piece[0].span.line}:")]
        if any("outer products" in note for note in notes):
            return remedies.OUTER_PRODUCTS
        spent: defaultdict[Slowness, float] = defaultdict(float)
        for s, around in walk.nested(piece):
            times = pipeline.executions([outer for outer, _ in around])
            if isinstance(s, ir.If) and s.condition == steps.ON_UNPACKER:
                why = next((note for note in notes if "a processor does" in note), "")
                spent[remedies.on_processor(why)] += times * pipeline.latency([s])
            for source in s.sources if isinstance(s, steps.Open) else ():
                if isinstance(source, steps.Gather):
                    spent[remedies.of_gather(source)] += times * max(pipeline.cycles(id(source)))
            for sink in s.sinks if isinstance(s, steps.Close) else ():
                if isinstance(sink, steps.Scatter):
                    spent[remedies.of_scatter(sink, isinstance(owner, ir.Reduce))] += times * max(
                        pipeline.cycles(id(sink))
                    )
        return max(spent, key=spent.__getitem__) if sum(spent.values()) > _MOSTLY * cycles > 0 else None

    def _mover(self, body: ir.Body, mover: CountingMover) -> None:
        for s in walk.statements(body):
            if (owner := self._owners[s]) in self._owners.timed:
                self.networks[owner], self._senders[owner] = mover.noc.number, mover
                if isinstance(s, ir.Copy) and isinstance(owner, _TRANSFERS):
                    self._copies[owner].append((mover, s))

        def price(owner: ir.Stmt | None, piece: _Piece) -> Price:
            if isinstance(owner, ir.SharedLoad):  # its protocol is the timeline's
                return Price()
            if isinstance(owner, ir.Copy):
                return Price(self._serial([s for s in piece if not isinstance(s, ir.Copy)], mover).cycles)
            found = self._on_mover(piece, mover)
            slow = found.slow or (remedies.IN_A_MOVER if isinstance(owner, ir.Store | ir.Map | ir.For) else None)
            return found._replace(cycles=found.moving, moving=0.0, slow=slow if owner in self._owners.timed else None)

        self._charge(body, price)

    def _server(self, body: ir.Body, mover: CountingMover) -> None:
        """The mover that reaches tensors for the compute program."""

        def price(owner: ir.Stmt | None, piece: _Piece) -> Price:
            found = self._on_mover(piece, mover)
            both_ways = all(walk.find(piece, kind) for kind in (ir.Wait, ir.Push))
            return found._replace(lockstep=both_ways or found.locked > 0)

        self._charge(body, price)

    def _on_mover(self, piece: _Piece, mover: CountingMover) -> Price:
        cycles, trips = self._serial(piece, mover)
        whole, locked = cycles + _TRIP * trips, 0.0
        copied = [self._typical_requests(mover, s) for s in walk.statements(piece) if isinstance(s, ir.Copy)]
        slow = next((each.slow for each in copied if each.slow), None)
        elements = any(isinstance(x.memory, ir.Tensor) for x in walk.find(piece, (ir.Load, ir.Store)))
        if not slow and (elements or whole > 2 * sum(x.cycles + _TRIP * (x.trips + 2) for x in copied) > 0):
            slow = remedies.TENSOR_CELLS
        if section := _under_lock(piece):
            held = self._serial(piece, mover, only=section)
            noticing = _NOTICING * math.prod(mover.shared.launch.grid)
            locked, slow = min((held.cycles + _TRIP * (held.trips + noticing)) / whole, 1.0), remedies.LOCK
        return Price(moving=cycles, trips=trips, locked=locked, slow=slow)

    def _serial(self, piece: _Piece, mover: CountingMover, only: Container[ir.Stmt] | None = None) -> Count:
        def count(s: ir.Stmt) -> Count:
            if only is not None and s not in only:
                return Count()
            if not isinstance(s, ir.Copy):
                return mover.f.counts.get(s, Count())
            found = self._typical_requests(mover, s)
            return Count(found.cycles, found.trips + (s.transfer is None))

        return serial(piece, count, mover.typical)

    # Copies.

    def _typical_requests(self, mover: CountingMover, copy: ir.Copy) -> Requests:
        return self._placed(mover, copy, None, None)

    def _placed(self, mover: CountingMover, copy: ir.Copy, *accesses: BoxAccess | None) -> Requests:
        """An end whose place is not known, or that the passes have changed, is taken at a typical one."""
        origins = tuple(_origin(end, access) for end, access in zip((copy.src, copy.dst), accesses, strict=True))
        if (copy, origins) not in self._requests:
            ends = zip(origins, (copy.src, copy.dst), strict=True)
            places = (at or tuple(map(mover.typical.value, end.origin)) for at, end in ends)
            self._requests[copy, origins] = copies.requests(mover, copy, *places)
        return self._requests[copy, origins]

    def requests(self, event: Event) -> Requests:
        own = self._copies[event.statement]
        if event.kind == "shared_load":
            own = [(mover, copy) for mover, copy in own if copy.cores is None]
        return _together([self._placed(mover, copy, *event.accesses) for mover, copy in own])

    def delivery(self, sender: Event, receiver: Event) -> Requests:
        if sender.kind == "shared_load":
            sent = {copy.dst.memory: (mover, copy) for mover, copy in self._copies[sender.statement] if copy.cores}
            return _together([self._placed(*each, sender.accesses[1], sender.accesses[1]) for each in sent.values()])
        accesses = sender.accesses[0], receiver.accesses[0]
        key = (
            sender.statement,
            receiver.statement,
            *(copies.representative(x.origin, x.extents, x.bounds) for x in accesses),
        )
        if key not in self._requests:
            self._requests[key] = self._piped(sender.statement, receiver.statement, *key[2:])
        return self._requests[key]

    def _piped(self, send: ir.Send, receive: ir.Receive, *origins: copies.Point) -> Requests:
        """The mover makes this copy once it has the receiver's offer."""
        ends = []
        for region, origin in zip((send.src, receive.dst), origins, strict=True):
            shape = tuple(size if isinstance(size, int) else ex.constant(size) or 1 for size in region.memory.shape)
            slot = ir.Slot("piped", ir.Ring("piped", region.dtype, shape, 1))
            ends.append(ex.squeezed(replace(region, memory=slot, origin=tuple(map(ex.index, origin)))))
        copy, sender = ir.Copy(*ends), self._senders[send]  # type: ignore[arg-type]
        mover = CountingMover(sender.shared, sender.hart, (copy,), sender.noc.number)
        mover.tallied(Typical((copy,), {}))
        return copies.requests(mover, copy, *origins)


def _under_lock(piece: _Piece) -> set[ir.Stmt]:
    """The statements after each Lock, as far as its Unlock."""
    found, is_held = set[ir.Stmt](), False
    for s in walk.statements(piece):
        if is_held:
            found.add(s)
        is_held = isinstance(s, locks.Lock) or (is_held and not isinstance(s, locks.Unlock))
    return found


def _origin(end: ir.Region, access: BoxAccess | None) -> copies.Point | None:
    rank = len(end.origin)  # a core's own shard has lost the two axes of the grid
    if access is None or not access.exact or end.dtype is not access.memory.dtype or len(access.origin) < rank:
        return None
    return copies.representative(access.origin, access.extents, access.bounds)[len(access.origin) - rank :]


def _together(parts: Sequence[Requests]) -> Requests:
    """A storage format that the chip lacks is copied as several planes."""
    if len(parts) == 1:
        return parts[0]
    packets, nbytes = sum(part.packets for part in parts), sum(part.nbytes for part in parts)
    cycles, trips = sum(part.cycles for part in parts), sum(part.trips for part in parts)
    slow = next((part.slow for part in parts if part.slow), None)
    return Requests(packets or 1, nbytes or 1, cycles, trips, all(part.is_linked for part in parts), slow)
