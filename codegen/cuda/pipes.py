"""Staged pipes: a message waits in global memory, so the blocks at both ends can be in shared memory.

Each channel, from one core to another, has a few slots and two counters, `sent` and `begun`.

| | at its start | at its Await |
| --- | --- | --- |
| a send | stores its block in the next slot, and raises `sent` | waits for `begun` |
| a receive | raises `begun` | waits for `sent`, and loads the slot |

So each end waits only for the other's start, whatever that program does next. `links` chooses so many slots that the
next one is always free. Where a message orders nothing but itself, two short cuts apply:

- An eager send does not wait for `begun`, unless its slot is still taken or its program ends.
- A short message has its number beside each element, which spares the fence and `sent`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from corelane.codegen.cuda import bulk, copies, network, ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.frame import CHANNEL_BYTES
from corelane.codegen.cuda.links import End, block_of
from corelane.codegen.cuda.storage import plain
from corelane.codegen.llvm.builder import Value, i32, register_type
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex

_SENT, _BEGUN = 0, CHANNEL_BYTES // 2
_ACQUIRE = "ld.acquire.gpu.global.b32 $0, [$1];"


class _Channel:
    """From the point of view of one end. Messages are numbered from 1, and the numbers may wrap."""

    def __init__(self, team: MemoryEmitter, end: End, other: Value) -> None:
        f, cores, sends = team.f, team.plan.cores, isinstance(end, ir.Send)
        self.team, self.f, self.end, self.layout = team, f, end, team.frame.layout
        self.staging = staging = team.plan.links.staged[end.pipe]
        sender, receiver = (team.frame.core, other) if sends else (other, team.frame.core)
        distance = f.binary("urem", f.add(f.binary("sub", receiver, sender), cores), cores)
        keeper = sender if staging.receivers == staging.channels else receiver
        number = f.add(f.mul(keeper, staging.channels), f.binary("urem", distance, staging.channels))
        self.number = f.convert("zext", number, "i64")
        self.key = f.binary("urem", distance, staging.receivers if sends else staging.senders)

    def entry(self, table: object) -> Value:
        return self.f.offset(self.team.in_shared(self.team.plan.tables[table]), self.key, "i32")

    def count(self) -> Value:
        """Of the messages that this core has started on the channel."""
        return self.f.load("i32", self.entry((self.end.pipe, type(self.end))))

    def take_ticket(self) -> Value:
        """In the leader: count this message, and note its number."""
        ticket = self.f.add(self.count(), 1)
        self.f.store(ticket, self.entry((self.end.pipe, type(self.end))))
        self.f.store(ticket, self.entry(self.end))
        return ticket

    def ticket(self) -> Value:
        return self.f.load("i32", self.entry(self.end))

    def _header(self, offset: int) -> Value:
        start = self.f.mul(self.number, CHANNEL_BYTES + self.staging.depth * self.staging.short_bytes)
        return self.f.offset(self.team.frame.workspace, self.f.add(start, self.layout.pipes[self.end.pipe] + offset))

    def slot(self, ticket: Value) -> Value:
        f, staging = self.f, self.staging
        position = f.convert("zext", f.binary("and", ticket, staging.depth - 1), "i64")
        if self.team.plan.links.is_short(self.end):
            return f.offset(self._header(CHANNEL_BYTES), f.mul(position, staging.short_bytes))
        start = f.mul(f.add(f.mul(self.number, staging.depth), position), staging.slot_bytes)
        return f.offset(self.team.frame.workspace, f.add(start, self.layout.staging[self.end.pipe]))

    def announce(self, which: int, order: str, ticket: Value) -> None:
        ptx.asm(self.f, f"st.{order}.gpu.global.b32 [$0], $1;", self._header(which), ticket)

    def _has_reached(self, count: Value, ticket: Value) -> Value:
        return self.f.compare("sge", self.f.binary("sub", count, ticket), 0)

    def wait(self, statement: ir.Stmt, which: int) -> None:
        """Until the other end has started this message."""

        def reached() -> Value:
            return self._has_reached(ptx.one(self.f, "i32", _ACQUIRE, self._header(which)), self.ticket())

        self.team.wait(statement, reached, network.PATIENCE, by_one_warp=True)

    def look(self) -> None:
        """In an eager sender's leader: note how far the receiver is."""
        self.f.store(ptx.one(self.f, "i32", _ACQUIRE, self._header(_BEGUN)), self.entry((self.end.pipe, "begun")))

    def catch_up(self, lead: int) -> None:
        """Let the receiver begin all of an eager sender's messages but the latest few."""
        f, seen = self.f, self.entry((self.end.pipe, "begun"))

        def is_near() -> Value:
            return self._has_reached(f.add(f.load("i32", seen), lead), self.count())

        def ready() -> Value:
            with f.when(f.binary("xor", is_near(), 1)):
                self.look()
            return is_near()

        self.team.wait(self.end, ready, network.PATIENCE, by_one_warp=True)


def start(team: MemoryEmitter, end: End) -> None:
    f = team.f
    f.store(Value("i1", "1"), team.place((end, "pending"), "i1"))
    if isinstance(end, ir.Send):
        _send(team, end)
        return
    team.barrier()
    with f.when(team.leader), network.each_core(team, end.sender) as other:
        # The slots' earlier loads are over, so a release, which costs as much as a copy, is only for other data.
        channel = _Channel(team, end, other)
        channel.announce(_BEGUN, "release" if team.plan.links.publishes else "relaxed", channel.take_ticket())
    team.barrier()


def _send(team: MemoryEmitter, end: ir.Send) -> None:
    f, staging, is_short = team.f, team.plan.links.staged[end.pipe], team.plan.links.is_short(end)
    bulk.prepare(team) if end in team.plan.bulk else team.barrier()
    with network.each_core(team, end.cores) as other:
        channel = _Channel(team, end, other)
        if staging.lead:
            channel.catch_up(staging.lead - 1)
            with f.when(team.leader):
                f.store(other, channel.entry((end.pipe, "receiver")))
        slot = channel.slot(ticket := team.by_leader("i32", channel.take_ticket))
        if is_short:
            _store_short(team, end.src, slot, ticket)
        elif end in team.plan.bulk:
            bulk.store(team, team.base(end.src.memory), slot, end.src.nbytes)
        else:
            copies.by_threads(team, ir.Copy(ex.squeezed(end.src), _as_region(team, end, slot)))
    if not is_short:
        _publish(team, end)
    team.barrier()


def _publish(team: MemoryEmitter, end: ir.Send) -> None:
    f = team.f
    if team.plan.links.staged[end.pipe].lead and end.cores.rows == end.cores.columns == ex.ONE:
        with f.when(team.leader), network.each_core(team, end.cores) as other:
            _Channel(team, end, other).look()  # while the store is on its way, this is free
    ptx.asm(f, bulk.STORED) if end in team.plan.bulk else team.barrier()
    with f.when(team.leader):
        ptx.asm(f, "fence.acq_rel.gpu;")
        with network.each_core(team, end.cores) as other:
            channel = _Channel(team, end, other)
            channel.announce(_SENT, "relaxed", channel.ticket())


def finish(team: MemoryEmitter, end: End, statement: ir.Stmt) -> None:
    """If it has been started. A time-out blames `statement`."""
    f, pending = team.f, team.place((end, "pending"), "i1")
    if isinstance(end, ir.Send) and team.plan.links.staged[end.pipe].lead:
        return
    with f.when(f.load("i1", pending)):
        f.store(Value("i1", "0"), pending)
        with network.each_core(team, end.cores if isinstance(end, ir.Send) else end.sender) as other:
            channel = _Channel(team, end, other)
            if isinstance(end, ir.Send):
                channel.wait(statement, _BEGUN)
            elif team.plan.links.is_short(end):
                _load_short(team, end.dst, channel, statement)
            else:
                channel.wait(statement, _SENT)
                _load(team, end, channel.slot(channel.ticket()), statement)


def close(team: MemoryEmitter, ends: Sequence[End]) -> None:
    """At a program's end, an eager send that nobody has received is still a deadlock."""
    f, staged = team.f, team.plan.links.staged
    for pipe, end in {end.pipe: end for end in ends if isinstance(end, ir.Send) and staged[end.pipe].lead}.items():
        with f.loop(0, staged[pipe].receivers, 1, "i32") as key:
            count, other = (
                f.load("i32", f.offset(team.in_shared(team.plan.tables[pipe, name]), key, "i32"))
                for name in (ir.Send, "receiver")
            )
            with f.when(f.compare("ne", count, 0)):
                _Channel(team, end, other).catch_up(0)


def _as_region(team: MemoryEmitter, end: End, slot: Value) -> ir.Region:
    """A slot as threads see it."""
    block = ex.squeezed(block_of(end))
    buffer = ir.Buffer("slot", block.dtype, block.shape)
    return ex.whole(team.view(buffer, plain(buffer), slot))


def _load(team: MemoryEmitter, end: ir.Receive, slot: Value, statement: ir.Stmt) -> None:
    f = team.f
    if end not in team.plan.bulk:
        copies.by_threads(team, ir.Copy(_as_region(team, end, slot), ex.squeezed(end.dst)))
        team.barrier()
        return
    barrier = team.in_shared(team.plan.inbox(team.role))
    bulk.prepare(team)
    bulk.load(team, slot, team.base(end.dst.memory), end.dst.nbytes, barrier)
    ptx.asm(f, "@$1 mbarrier.arrive.shared.b64 _, [$0];", barrier, team.leader)
    bulk.await_inbox(team, statement)


# A short message is a 64-bit word for each element, which is stored and loaded whole: the bits, and then the ticket.


def _words(team: MemoryEmitter, block: ir.Region, slot: Value) -> Iterator[tuple[list[Index], Value, Value]]:
    """A thread's elements, their words, and whether they are its own. Past the end, it sees the last again."""
    f, count, origin = team.f, math.prod(block.shape), team.origin(block)
    for first in range(0, count, team.threads):
        number = f.intrinsic("umin", wanted := f.add(team.thread, first), count - 1)
        at = team.within(block, origin, team.unravel(number, block.shape))
        yield at, f.offset(slot, number, "i64"), f.compare("eq", number, wanted)


def _store_short(team: MemoryEmitter, block: ir.Region, slot: Value, ticket: Value) -> None:
    f = team.f
    for at, address, mine in _words(team, block, slot):
        bits = ptx.resized(f, ptx.to_bits(f, team.read(block.memory, at)[0]), "i64")
        word = f.binary("or", bits, f.binary("shl", f.convert("zext", ticket, "i64"), 32))
        ptx.asm(f, "@$2 st.relaxed.gpu.global.b64 [$0], $1;", address, word, mine)


def _load_short(team: MemoryEmitter, block: ir.Region, channel: _Channel, statement: ir.Stmt) -> None:
    f, ticket = team.f, channel.ticket()
    words = list(_words(team, block, channel.slot(ticket)))
    places = [f.variable("i32", i32(0)) for _ in words]

    def arrived() -> Value:
        loaded = [ptx.one(f, "i64", "ld.relaxed.gpu.global.b64 $0, [$1];", address) for _, address, _ in words]
        for place, word in zip(places, loaded, strict=True):
            f.store(f.convert("trunc", word, "i32"), place)
        numbers = (f.convert("trunc", f.binary("lshr", word, 32), "i32") for word in loaded)
        mine = team.both(*(f.compare("eq", number, ticket) for number in numbers)) or Value("i1", "1")
        return ptx.one(f, "i1", "vote.sync.all.pred $0, $1, -1;", mine)

    team.wait(statement, arrived, network.PATIENCE)
    for (at, _, mine), place in zip(words, places, strict=True):
        bits = ptx.resized(f, f.load("i32", place), f"i{block.dtype.bits}")
        with f.when(mine):
            team.write(block.memory, at, [ptx.from_bits(f, bits, register_type(block.dtype))])
    team.barrier()
