"""Sends and receives, which go on while their program does something else.

Starting one only enters it in a table. The mover serves that table whenever it waits, for whatever reason, and never
blocks on an entry. So a transfer whose two ends have started always finishes, as the checker assumes.

Between two cores, the receiver offers one destination at a time. The sender writes straight to it and counts the block
as arrived, which lets the receiver make its next offer.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from corelane.codegen.llvm.builder import Function, Value, i32
from corelane.codegen.tensix import chips, mailbox
from corelane.codegen.tensix.mover import Mover
from corelane.codegen.tensix.noc import EXPECTED, WRITES, Receivers
from corelane.codegen.tensix.processor import Shared, Word
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.sharding import HERE

End: TypeAlias = ir.Send | ir.Receive

MOST_IN_FLIGHT = 256  # for one mover; a send counts once for each receiver

# A core's record of one peer on one pipe, in bytes. The peer raises the first two counters, and writes the offer.
_OFFERED, _ARRIVED, _SENDS, _RECEIVES, _OFFER = 0, 16, 32, 36, 48

# An entry of the table, in bytes. It has something to do once the counter at the address `_WATCH` reaches `_WANTED`.
_WATCH, _WANTED, _STATE, _PEER_ROW, _PEER_COLUMN = 0, 4, 8, 12, 16
_MIRROR = 20  # the address of the peer's record of this core
_UNFINISHED = 24  # the address of the count that an Await of this transfer waits on
_REGION = 32  # like an offer, it has a word each for the form's number, the memory's address, and the origin
_TO_SEND, _TO_OFFER, _TO_ARRIVE = range(3)


class _Form(NamedTuple):
    """All of a region but its place, which is known only at run time. Each pair of forms has its own copying code."""

    dtype: DType
    within: tuple[int, ...]  # the shape of its memory
    shape: tuple[int, ...]
    axes: tuple[int, ...]


def _region(end: End) -> ir.Region:
    return ex.squeezed(end.src if isinstance(end, ir.Send) else end.dst)


def _form(end: End) -> _Form:
    region = _region(end)
    assert not isinstance(region.memory, ir.Tensor)
    return _Form(region.dtype, region.memory.shape, region.shape, region.axes)


def ends_in(body: ir.Body) -> list[End]:
    return [s for s in walk.statements(body) if isinstance(s, End)]


class Pipework:
    """What both ends of a launch's pipes must agree on."""

    def __init__(self, launch: ir.Launch) -> None:
        self.ends = [end for program in launch.programs for end in ends_in(program.body)]
        self.forms = list(dict.fromkeys(map(_form, self.ends)))
        rank = max((len(form.within) for form in self.forms), default=0)
        self.region_bytes = -(-4 * (2 + rank) // 16) * 16  # the NoC moves it, so records stay aligned
        self.record_bytes = _OFFER + self.region_bytes
        self.entry_bytes = _REGION + self.region_bytes
        self.nbytes = len(launch.pipes) * launch.grid[0] * launch.grid[1] * self.record_bytes

    def destinations(self, send: ir.Send) -> list[_Form]:
        return list(dict.fromkeys(_form(s) for s in self.ends if isinstance(s, ir.Receive) and s.pipe is send.pipe))


class _Piping(Mover):
    """What a program's own code shares with the function that serves its table."""

    def __init__(
        self, shared: Shared, hart: chips.Hart, body: ir.Body, network: int, function: Function | None = None
    ) -> None:
        super().__init__(shared, hart, body, network, function)
        self.work = Pipework(shared.launch)
        self.table = self.memory.place(("transfers", hart), MOST_IN_FLIGHT * self.work.entry_bytes)
        self.in_flight = mailbox.moved(self.chip, mailbox.IN_FLIGHT) + 4 * network

    def entry(self, number: Value) -> Value:
        return self.f.add(self.f.mul(number, self.work.entry_bytes), self.table)

    def field(self, address: Value, offset: int) -> Value:
        return self.peek(self.f.add(address, offset))

    def bump(self, address: Word, amount: int = 1) -> Value:
        """Add to a word that only this processor is changing, and give its old value."""
        old = self.peek(address)
        self.poke(address, self.f.add(old, amount))
        self.settle(address)
        return old

    def is_form(self, described: Value, form: _Form) -> Value:
        return self.f.compare("eq", self.peek(described), self.work.forms.index(form))

    def region_at(self, described: Value, form: _Form) -> ir.Region:
        """The region that some words describe."""
        slot = ir.Slot("piped", ir.Ring("piped", form.dtype, form.within, 1))
        self.point(slot, self.field(described, 4))
        sizes = dict(zip(form.axes, form.shape, strict=True))
        slack = [size - sizes.get(axis, 1) for axis, size in enumerate(form.within)]
        origin = (self.named(self.field(described, 8 + 4 * n), (0, s)) if s else ex.ZERO for n, s in enumerate(slack))
        return ir.Region(slot, tuple(origin), form.shape, form.axes)

    def deliver(self, source: ir.Region, destination: _Form, offer: Value, cores: ir.Cores) -> None:
        """If the offer is of this form, copy to it."""
        with self.f.when(self.is_form(offer, destination)), self.facts.scope():
            if (source.dtype, source.shape) == (destination.dtype, destination.shape):
                self.statement(ir.Copy(source, self.region_at(offer, destination), cores=cores))
            else:
                sent, wanted = (f"{end.dtype} of shape {end.shape}" for end in (source, destination))
                self.fail("protocol", f"this sends {sent}, but its receiver takes {wanted}")


class _Server(_Piping):
    """A function that goes through the table once, and does what can be done."""

    def __init__(self, caller: _Piping, body: ir.Body) -> None:
        function = caller.module.function("serve", ["ptr"] * len(EXPECTED), "void", "internal", "nounwind noinline")
        super().__init__(caller.shared, caller.hart, body, caller.noc.number, function)
        self.variables.update(zip(EXPECTED, function.args, strict=True))
        self._sends = [end for end in ends_in(body) if isinstance(end, ir.Send)]
        f = self.f
        with f.loop(f.add(self.peek(self.in_flight), -1), -1, -1, "i32") as number:  # down, since the last fills a gap
            entry = self.entry(number)
            lead = f.binary("sub", self.peek(self.field(entry, _WATCH)), self.field(entry, _WANTED))
            with f.when(f.compare("sge", lead, 0)), self.busy():
                self._advance(entry)
        f.emit("ret void")

    def _advance(self, entry: Value) -> None:
        f, state, mirror = self.f, self.field(entry, _STATE), self.field(entry, _MIRROR)
        rows, columns = self.shared.launch.grid
        row = self.named(self.field(entry, _PEER_ROW), (0, rows - 1))
        column = self.named(self.field(entry, _PEER_COLUMN), (0, columns - 1))
        peer = self.noc.core(row, column)
        for offering in f.branches(f.compare("eq", state, _TO_OFFER)):
            if offering:
                self.noc.write(f.add(entry, _REGION), Receivers(peer), f.add(mirror, _OFFER), self.work.region_bytes)
                self.noc.finish(WRITES)
                self.noc.add(peer, f.add(mirror, _OFFERED), i32(1))
                self.poke(f.add(entry, _STATE), _TO_ARRIVE)
                self.bump(f.add(entry, _WANTED))
                continue
            with f.when(f.compare("eq", state, _TO_SEND)):
                self._send(entry, ir.Cores(row, column))
                self.noc.add(peer, f.add(mirror, _ARRIVED), i32(1))
            self._retire(entry)

    def _send(self, entry: Value, receiver: ir.Cores) -> None:
        f = self.f
        described, offer = f.add(entry, _REGION), f.add(self.field(entry, _WATCH), _OFFER - _OFFERED)
        pairs = {(_form(send), form): send for send in self._sends for form in self.work.destinations(send)}
        for (source, destination), send in pairs.items():
            self.span = send.span
            with f.when(self.is_form(described, source)):
                self.deliver(self.region_at(described, source), destination, offer, receiver)

    def _retire(self, entry: Value) -> None:
        f = self.f
        self.bump(self.field(entry, _UNFINISHED), -1)
        last = self.entry(f.add(self.bump(self.in_flight, -1), -1))
        with f.when(f.compare("ne", last, entry)):
            with f.loop(0, self.work.entry_bytes, 4, "i32") as at:
                self.poke(f.add(entry, at), self.peek(f.add(last, at)))
            self.settle(f.add(entry, self.work.entry_bytes - 4))


class PipingMover(_Piping):
    """A data-movement program that sends or receives."""

    patience = 64  # how often a sender looks for all of a rectangle's offers, before it gives up the multicast

    def __init__(self, shared: Shared, hart: chips.Hart, body: ir.Body, network: int) -> None:
        super().__init__(shared, hart, body, network)
        self._serve = _Server(self, body).f.name
        handles = dict.fromkeys(end.transfer for end in ends_in(body))  # None stands for those that are awaited at once
        self._unfinished = {handle: self.memory.place(("unfinished", hart, handle), 4) for handle in handles}

    def start(self) -> None:
        super().start()
        for count in self._unfinished.values():
            self.poke(count, 0)

    def idle(self) -> None:
        with self.f.when(self.f.compare("ne", self.peek(self.in_flight), 0)):
            self.f.call("void", self._serve, *map(self.variable, EXPECTED))

    def finish(self) -> None:
        self._await(self.in_flight)
        super().finish()

    def statement(self, s: ir.Statement) -> None:
        if isinstance(s, End):
            self._start(s)
            self.idle()
            if s.transfer is None:
                self._await(self._unfinished[None])
            return
        if isinstance(s, ir.Await) and s.transfer in self._unfinished:
            self._await(self._unfinished[s.transfer])
        super().statement(s)

    def _await(self, count: int) -> None:
        self.wait(lambda: self.f.compare("eq", self.peek(count), 0), "the other end of a transfer through a pipe")

    def _record_of(self, pipe: ir.Pipe, row: ir.Expr, column: ir.Expr) -> Value:
        """The address that every core has for its record of the core at this row and column."""
        launch = self.shared.launch
        number = ex.add(ex.mul(ex.add(launch.pipes.index(pipe) * launch.grid[0], row), launch.grid[1]), column)
        return self.word(ex.add(ex.mul(number, self.work.record_bytes), self.memory.pipes))

    def _start(self, s: End) -> None:
        peers = ir.Cores(*map(self.once, walk.operands(s.cores if isinstance(s, ir.Send) else s.sender)))
        done = self.f.fresh("started")
        if isinstance(s, ir.Send) and (peers.rows, peers.columns) != (ex.ONE, ex.ONE):
            with self.facts.scope():
                self._try_multicast(s, peers, done)
        with self.each_core(peers) as (row, column):
            self._enter(s, row, column)
        self.f.place(done)

    def _enter(self, s: End, row: ir.Expr, column: ir.Expr) -> None:
        f, region, sends = self.f, _region(s), isinstance(s, ir.Send)
        assert not isinstance(region.memory, ir.Tensor)
        crowded = f"room to start a transfer, since a data mover can have {MOST_IN_FLIGHT} unfinished through pipes"
        self.wait(lambda: f.compare("ult", self.peek(self.in_flight), MOST_IN_FLIGHT), crowded, kind="room")
        record = self._record_of(s.pipe, row, column)
        earlier = self.bump(f.add(record, _SENDS if sends else _RECEIVES))
        form = self.work.forms.index(_form(s))
        described: list[Word] = [form, self.base(region.memory), *map(self.word, region.origin)]
        fields: dict[int, Word] = {
            _WATCH: f.add(record, _OFFERED if sends else _ARRIVED),
            _WANTED: f.add(earlier, int(sends)),  # a send needs its own offer, and an offer the earlier arrivals
            _STATE: _TO_SEND if sends else _TO_OFFER,
            _PEER_ROW: self.word(row),
            _PEER_COLUMN: self.word(column),
            _MIRROR: self._record_of(s.pipe, *HERE),
            _UNFINISHED: self._unfinished[s.transfer],
        }
        fields |= {_REGION + 4 * n: word for n, word in enumerate(described)}
        fields |= {_REGION + at: 0 for at in range(4 * len(described), self.work.region_bytes, 4)}  # to compare offers
        entry = self.entry(self.bump(self.in_flight))
        for offset, value in fields.items():
            self.poke(f.add(entry, offset), value)
        self.settle(f.add(entry, max(fields)))
        self.bump(self._unfinished[s.transfer])

    def _try_multicast(self, s: ir.Send, cores: ir.Cores, done: str) -> None:
        """If all the receivers soon offer the same place, send to them at once and go to `done`.

        It must not wait for long: one of them may need another's block, or this program's next step, to get here.
        """
        f = self.f
        late, ready, singly = map(f.fresh, ("late", "ready", "singly"))
        f.jump_unless(self.value(ex.all_of(ex.lt(0, cores.rows), ex.lt(1, ex.mul(cores.rows, cores.columns)))), singly)
        with f.loop(0, self.patience, type="i32"):
            with self.each_core(cores) as core:
                record = self._record_of(s.pipe, *core)
                f.jump_unless(f.compare("eq", self.field(record, _OFFERED), f.add(self.field(record, _SENDS), 1)), late)
            f.jump(ready)
            f.place(late)
            self.idle()
        f.jump(singly)
        f.place(ready)
        offer = f.add(self._record_of(s.pipe, cores.row, cores.column), _OFFER)
        with self.each_core(cores) as core, f.loop(0, self.work.region_bytes, 4, "i32") as at:
            theirs = self.field(f.add(self._record_of(s.pipe, *core), at), _OFFER)
            f.jump_unless(f.compare("eq", theirs, self.peek(f.add(offer, at))), singly)
        with self.multicasting(s):
            for destination in self.work.destinations(s):
                self.deliver(_region(s), destination, offer, cores)
        with self.each_core(cores) as core:
            self.bump(f.add(self._record_of(s.pipe, *core), _SENDS))
            self.noc.add(self.noc.core(*core), f.add(self._record_of(s.pipe, *HERE), _ARRIVED), i32(1))
        f.jump(done)
        f.place(singly)
