"""The steps on rings, and the transfers: copies, pipes and shared loads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count

from corelane.dataflow import ir
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.conditions import Conditions
from corelane.dataflow.checker.symbolic.states import Box, Flight, Place
from corelane.dataflow.checker.symbolic.sums import Value
from corelane.dataflow.checker.symbolic.threads import Ring, ThreadView
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.walk import Mode
from corelane.dataflow.stepping.events import Core, Thread

_MOST_OFFERS = 1024  # of one thread, not yet awaited
_OUTSIDE = 1 << 64  # every index


def _unused(tags: Iterable[int]) -> int:
    used = set(tags)
    return next(tag for tag in count() if tag not in used)


# Rings.


def ring_step(view: ThreadView, s: ir.Reserve | ir.Push | ir.Wait | ir.Pop, neighbours: Sequence[Thread]) -> bool:
    """Whether it could happen. `neighbours` are the threads of its core."""
    declared, core = walk.ring_of(s), view.thread.core
    view.claim(s, (declared, core, isinstance(s, ir.Reserve | ir.Push)))
    ring = view.ring(declared)
    match s:
        case ir.Reserve() if len(ring.tags) < declared.depth:
            ring = _reserve(view, s, ring)
        case ir.Wait() if ring.waited < ring.pushed:
            view.values[s.slot] = ring.waited
            view.state.unaware[view.thread] &= view.state.unaware.pop(Place(declared, core, ring.tags[ring.waited]), -1)
            ring = ring._replace(waited=ring.waited + 1)
        case ir.Push():
            ring = _push(view, s, ring)
        case ir.Pop():
            ring = _pop(view, s, ring, neighbours)
        case _:
            return False
    view.state.discrete[declared, core] = ring
    if not ring.tags:
        del view.state.discrete[declared, core]
    return True


def _reserve(view: ThreadView, s: ir.Reserve, ring: Ring) -> Ring:
    declared, thread, unaware = s.slot.ring, view.thread, view.state.unaware
    place = Place(declared, thread.core, _unused(ring.tags))
    view.values[s.slot] = len(ring.tags)
    if view.setting.ordered:  # the free slots are a queue
        unaware[thread] &= unaware.pop((declared, thread.core, "free", 0), -1)
        for n in range(1, declared.depth - len(ring.tags)):
            if (marks := unaware.pop((declared, thread.core, "free", n), None)) is not None:
                unaware[declared, thread.core, "free", n - 1] = marks
    if declared in view.setting.relevance.remote:
        view.setting.knowledge.happen(view.state, thread, view.setting.knowledge.mark(place))
    return ring._replace(tags=(*ring.tags, place.tag), written=(*ring.written, False))


def _push(view: ThreadView, s: ir.Push, ring: Ring) -> Ring:
    thread, progress, unaware = view.thread, view.progress, view.state.unaware
    if ring.pushed == len(ring.tags):
        raise view.doubt(s, f"push `{s.ring.name}` with no block reserved")
    place = Place(s.ring, thread.core, ring.tags[ring.pushed])
    loads = [each for each in progress.flights if each.place == place and isinstance(each.statement, ir.SharedLoad)]
    _land(view, loads)
    if (
        any(flight.place == place for flight in progress.flights)
        or unaware[thread] & view.setting.knowledge.writes[place]
    ):
        raise view.doubt(s, "push a block that a transfer is still using")
    if ring.written[ring.pushed] is False and all(s.ring.shape):
        raise view.doubt(s, "push a block that nothing has written")
    if view.setting.ordered:
        unaware[place] = unaware[thread]
    return ring._replace(pushed=ring.pushed + 1)


def _pop(view: ThreadView, s: ir.Pop, ring: Ring, neighbours: Sequence[Thread]) -> Ring:
    state, key = view.state, (s.ring, view.thread.core)
    if not ring.waited:
        raise view.doubt(s, f"pop `{s.ring.name}` with no block waited for")
    place = Place(*key, ring.tags[0])
    if any(flight.place == place for flight in view.progress.flights):
        raise view.doubt(s, "pop a block that a transfer is still using")
    state.contents.pop(place, None)
    if view.setting.ordered:
        state.unaware[*key, "free", s.ring.depth - len(ring.tags)] = state.unaware[view.thread]
    if key in state.numbers:
        state.numbers[key] = sums.add(state.numbers[key], 1)
    for thread in neighbours:
        for slot in view.setting.code[thread.program].slots:
            if slot.ring is s.ring and slot in state.threads[thread.number].values:
                values = state.edit(thread.number).values
                values[slot] = sums.sub(values[slot], 1)
    return Ring(ring.tags[1:], ring.written[1:], ring.waited - 1, ring.pushed - 1)


def rebind(view: ThreadView, s: ir.Rebind) -> None:
    view.values[s.slot] = sums.sub(view.value(s.number), view.state.numbers[s.slot.ring, view.thread.core])


# Transfers.


def _start(
    view: ThreadView, s: ir.Stmt, region: ir.Region, mode: Mode, place: Place | None = None, unmet: Sequence[Core] = ()
) -> None:
    is_offer = isinstance(s, ir.Send | ir.Receive)
    if isinstance(region.memory, ir.Tensor) and not view.is_placed(region.memory) and not is_offer:
        return
    place, progress = place or view.place(s, region.memory), view.progress
    box, marks = view.access(s, region, mode, place)
    if marks:
        view.setting.knowledge.begin(view.state, marks)
    offers = (flight.tag for flight in progress.flights if isinstance(flight.statement, ir.Send | ir.Receive))
    tag = _unused(offers) if is_offer else -1
    progress.flights += (Flight(s, place, mode, tuple(unmet), tag, box, marks),)


def _land(view: ThreadView, flights: Sequence[Flight]) -> None:
    marks, ended = 0, set(map(id, flights))
    for flight in flights:
        marks |= flight.marks
    if marks:
        view.setting.knowledge.happen(view.state, view.thread, marks)
    view.progress.flights = tuple(flight for flight in view.progress.flights if id(flight) not in ended)


def local_copy(view: ThreadView, s: ir.Copy | ir.SharedLoad) -> None:
    if isinstance(s, ir.SharedLoad):
        place = view.place(s, s.dst.memory)
        if (ring := view.ring(place.storage)).tags.index(place.tag) < ring.pushed:
            raise view.doubt(s, "make a shared load into a block that it has not reserved")
    _start(view, s, s.src, "read")
    _start(view, s, s.dst, "write")
    if view.is_valued(s.dst.memory):
        view.copy(s.src, view.place(s, s.src.memory), view.origin(s.src), s.dst, view.place(s, s.dst.memory), s.pad)


def remote_copy(view: ThreadView, s: ir.Copy, cores: Sequence[Core]) -> None:
    assert isinstance(s.dst.memory, ir.Slot)
    state, declared, source = view.state, s.dst.memory.ring, view.place(s, s.src.memory)
    number, origin = view.slot_number(s.dst.memory), view.origin(s.src)
    same_box = (origin, s.src.extents) == (view.origin(s.dst), s.dst.extents)
    if (own := view.held(s.dst.memory)) is not None:
        ring = view.ring(declared)
        if not ring.written[position := ring.tags.index(own.tag)]:
            state.discrete[declared, own.core] = ring.marked(position, None)
    _start(view, s, s.src, "read")
    for core in cores:
        ring = view.ring(declared, core)
        position = _remainder(sums.sub(number, state.numbers[declared, core]), declared.depth, view.conditions)
        target = Place(declared, core, ring.tags[position] if 0 <= position < len(ring.tags) else -1)
        if same_box and target == source:
            continue  # a multicast that includes its own source changes nothing there
        if position not in range(ring.pushed, len(ring.tags)) or state.unaware[
            view.thread
        ] & view.setting.knowledge.mark(target):
            raise view.doubt(s, f"copy into a slot of `{declared.name}` that core {core} has not reserved")
        _start(view, s, s.dst, "write", target)
        view.copy(s.src, source, origin, s.dst, target)
    view.setting.budget.spend(len(cores) + len(cores) ** 2 // 256)


def _remainder(value: Value, depth: int, conditions: Conditions) -> int:
    """Or -1 if it is not known."""
    for atom, factor in sums.parts(value)[0]:
        name = atom.function[0] if atom.function else ""
        period = atom.args[1] if name == "mod" else 1 << atom.function[1].bits if name == "wrap" else None
        if isinstance(period, int) and period and not period % depth:
            value = sums.add(sums.add(value, sums.Sum(((atom, 1),), 0), -factor), atom.args[0], factor)
            return _remainder(value, depth, conditions)
    rest = conditions.constant(sums.divided(value, depth)[1])
    return -1 if rest is None else rest % depth


def offer(view: ThreadView, s: ir.Send | ir.Receive, cores: Sequence[Core]) -> list[Thread]:
    """Start a send or a receive, and give the threads whose offers it has met."""
    state, thread, sending, met = view.state, view.thread, isinstance(s, ir.Send), []
    ((region, mode),) = walk.regions(s)
    _start(view, s, region, mode, unmet=cores)
    tag = view.progress.flights[-1].tag
    if tag > _MOST_OFFERS:
        raise view.doubt(s, "start any number of transfers before it waits")
    if view.setting.ordered:
        state.unaware[thread, "offer", tag] = state.unaware[thread]
    for core in cores:
        view.claim(s, (s.pipe, sending, thread.core, core))
        partner = view.setting.owners.get((s.pipe, not sending, core, thread.core))
        for n, flight in enumerate(state.threads[partner.number].flights if partner else ()):
            if (
                thread.core in flight.unmet
                and flight.statement.pipe is s.pipe
                and type(flight.statement) is not type(s)
            ):
                assert partner is not None
                ends = (thread, len(view.progress.flights) - 1), (partner, n)
                _meet(view, *(ends if sending else ends[::-1]))
                met.append(partner)
                break
    view.setting.budget.spend(len(cores))
    return met


def _meet(view: ThreadView, sender: tuple[Thread, int], receiver: tuple[Thread, int]) -> None:
    """Each end is a thread and one of its flights."""
    state = view.state
    send, receive = (state.threads[thread.number].flights[n] for thread, n in (sender, receiver))
    src, dst = send.statement.src, receive.statement.dst
    if src.shape != dst.shape or src.dtype is not dst.dtype:
        raise view.doubt(receive.statement, "meet a transfer of another shape or type")
    for (thread, n), (partner, _), theirs in ((sender, receiver, receive), (receiver, sender, send)):
        progress = state.edit(thread.number)
        own = progress.flights[n]
        own = own._replace(unmet=tuple(core for core in own.unmet if core != partner.core))
        progress.flights = (*progress.flights[:n], own, *progress.flights[n + 1 :])
        if view.setting.ordered:
            holder = thread, "met", own.tag
            state.unaware[holder] = state.unaware.get(holder, -1) & state.unaware[partner, "offer", theirs.tag]
    if isinstance(src.memory, ir.Tensor) and not send.box.low:
        state.contents.pop(receive.place, None)
    else:
        origin, at = send.box.low or (0,) * len(src.origin), receive.box.low or (0,) * len(dst.origin)
        view.copy(src, send.place, origin, dst, receive.place, at=at)


def finish(view: ThreadView, handle: ir.Transfer | None) -> bool:
    """Wait for some transfers. Whether they could end."""
    started = (each for each in view.progress.flights if not isinstance(each.statement, ir.SharedLoad))
    flights = [flight for flight in started if flight.statement.transfer is handle]
    if any(flight.unmet for flight in flights):
        return False
    unaware, thread = view.state.unaware, view.thread
    for flight in flights:
        unaware.pop((thread, "offer", flight.tag), None)
        unaware[thread] &= unaware.pop((thread, "met", flight.tag), -1)
    _land(view, flights)
    return True


def merged(flights: Sequence[Flight], conditions: Conditions) -> tuple[Flight, ...]:
    """With one flight for all that a copy has started on one place, so that a loop of them comes round."""
    kept: dict[object, Flight] = {}
    for flight in flights:
        key = flight[:5]
        if (other := kept.get(key)) is not None:
            lows, highs = (
                zip(other.box.low, flight.box.low, strict=True),
                zip(other.box.high, flight.box.high, strict=True),
            )
            low = tuple(_outermost(a, b, -1, conditions) for a, b in lows)
            high = tuple(_outermost(a, b, 1, conditions) for a, b in highs)
            flight = flight._replace(box=Box(low, high), marks=flight.marks | other.marks)
        kept[key] = flight
    return tuple(kept.values())


def _outermost(a: Value, b: Value, direction: int, conditions: Conditions) -> Value:
    low, high = sums.stretched(conditions.bounds(sums.sub(b, a)), direction)
    return b if low >= 0 else a if high <= 0 else direction * _OUTSIDE
