"""Adding what the dialect leaves out: waits for copies, pushes and pops, and a sender's delivery to itself."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from corelane.compat.ttl.equal_writes import is_repeatable
from corelane.compat.ttl.pipes import Route
from corelane.compat.ttl.tables import COLUMN, ROW
from corelane.compat.ttlang.releases import Held
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.groups import around
from corelane.dataflow.ir.names import Names

_STARTS = (ir.Copy, ir.Send, ir.Receive)
_Side = tuple[ir.Ring, bool] | None


def add_waits(body: ir.Body) -> ir.Body:
    """A copy that the thread never waits for is awaited at once."""
    awaited = {s.transfer for s in walk.statements(body) if isinstance(s, ir.Await)}
    return walk.rewrite(
        body, lambda s: replace(s, transfer=None) if isinstance(s, _STARTS) and s.transfer not in awaited else None
    )


def clear_accumulators(body: ir.Body, rings: Collection[ir.Ring], names: Names) -> ir.Body:
    """The first `+=` into a reserved block overwrites it. So one starts as zero, unless it is first given a value."""

    def is_given_value(slot: ir.Slot, later: ir.Body) -> bool:
        first = next((s for s in later if slot in walk.find(s, ir.Slot)), None)
        if first is None or any(slot in walk.reads(s) for s in walk.statements([first])):
            return False
        store = walk.defining_store(first)
        return store.memory is slot if store else any(r.memory is slot and r.is_whole for r, _ in walk.regions(first))

    result: list[ir.Stmt] = []
    for n, s in enumerate(body):
        result.append(walk.with_bodies(s, lambda inner: clear_accumulators(inner, rings, names)))
        if isinstance(s, ir.Reserve) and s.slot.ring in rings and not is_given_value(s.slot, body[n + 1 :]):
            at = tuple(ir.Var(names.fresh("i")) for _ in s.slot.shape)
            zero = ir.Store(s.slot, at, ex.const(0, s.slot.dtype.computed), span=s.span)
            result.append(ir.Map(at, s.slot.shape, (zero,), span=s.span))
    return tuple(result)


def without_repeats(launch: ir.Launch) -> ir.Launch:
    """Nodes that cannot tell themselves apart write equal values to the same tiles, so one of them does it for all.

    That holds if they exchange nothing, and read nothing that is written.
    """
    statements = list(walk.launch_statements(launch))
    if launch.pipes or launch.semaphores or not is_repeatable(launch):
        return launch
    used = walk.find(statements, ir.CoreIndex)
    rows, columns = (size if axis in used else 1 for size, axis in zip(launch.grid, (ROW, COLUMN), strict=True))
    return replace(launch, grid=(rows, columns))


def _side(statement: ir.Stmt) -> _Side:
    """The ring that a statement acquires from or releases to, and whether as its producer."""
    if isinstance(statement, ir.Reserve | ir.Wait):
        return statement.slot.ring, isinstance(statement, ir.Reserve)
    return (statement.ring, isinstance(statement, ir.Push)) if isinstance(statement, ir.Push | ir.Pop) else None


def _mentions(body: Sequence[ir.Stmt]) -> Counter[ir.Slot]:
    return Counter(slot for s in walk.statements(body) for slot in walk.find(s, ir.Slot, nested=False))


def _escaping(body: ir.Body, slots: Collection[ir.Slot]) -> set[_Side]:
    """The sides on which one of these slots is used outside the branch or iteration that acquired it."""
    everywhere = _mentions(body)
    passed_on = {number.slot for number in walk.find(body, ir.SlotNumber)}
    found = set()
    for inner in (body, *(inner for s in walk.statements(body) for inner in walk.bodies(s))):
        for s in inner:
            if isinstance(s, ir.Reserve | ir.Wait) and s.slot in slots:
                if s.slot in passed_on or _mentions(inner)[s.slot] < everywhere[s.slot]:
                    found.add(_side(s))
    return found


def _without_dead_names(body: ir.Body) -> ir.Body:
    """A name that a loop gives a new block before any use carries nothing, so its last block does not escape."""
    passing = {
        s: s.slot if isinstance(s, ir.Rebind) else s.var
        for s in walk.statements(body)
        if isinstance(s, ir.Rebind) or (isinstance(s, ir.Assign) and isinstance(s.value, ir.SlotNumber))
    }
    live = set(walk.find([walk.head(s) for s in walk.statements(body) if s not in passing], (ir.Slot, ir.Var)))
    while needed := [s for s, name in passing.items() if name in live]:
        live.update(walk.find(needed, (ir.Slot, ir.Var)))
        passing = {s: name for s, name in passing.items() if s not in needed}

    def kept(inner: ir.Body) -> ir.Body:
        return tuple(walk.with_bodies(s, kept) for s in inner if s not in passing)

    return kept(body) if passing else body


def add_releases(body: ir.Body, released: Collection[ir.Slot], names: Names) -> ir.Body:
    """Push or pop each block that the thread does not, after its last use."""
    body = _without_dead_names(body)
    statements = list(walk.statements(body))
    acquires = [s for s in statements if isinstance(s, ir.Reserve | ir.Wait) and s.slot not in released]
    if not acquires:
        return body
    escaping = _escaping(body, {s.slot for s in acquires})
    copies = defaultdict(set)  # the transfers that use each slot
    for start in statements:
        if isinstance(start, _STARTS) and start.transfer:
            for slot in walk.find(start, ir.Slot):
                copies[slot].add(start.transfer)

    def last_use(inner: ir.Body, at: int, slot: ir.Slot) -> int:
        last = max(n for n in range(at, len(inner)) if slot in walk.find(inner[n], ir.Slot))
        waits = (n for n in range(last, len(inner)) if copies[slot] & {*walk.find(inner[n], ir.Transfer)})
        return max(waits, default=last)

    def after_last_uses(inner: ir.Body) -> ir.Body:
        ends: dict[object, int] = {}  # slots are released in the order of their acquisition
        due: list[tuple[int, int, ir.Stmt]] = []  # where a slot is acquired, where it is last used, and its release
        for at, s in enumerate(inner):
            if isinstance(s, ir.Reserve | ir.Wait) and _side(s) not in escaping:
                end = ends[_side(s)] = max(last_use(inner, at, s.slot), ends.get(_side(s), 0))
                due += [] if s.slot in released else [(at, end, Held(s).release())]
        result: list[ir.Stmt] = []
        for at, s in enumerate(inner):
            held = [release for start, end, release in due if start < at <= end]
            result += _before_jumps((walk.with_bodies(s, after_last_uses),), held)
            result += [release for _, end, release in due if end == at]
        return tuple(result)

    body = after_last_uses(body)
    # A block that outlives its branch or iteration is left to the thread, if that releases any of the ring's blocks.
    escaping -= {_side(s) for s in statements if isinstance(s, ir.Push | ir.Pop)}
    return _at_next_acquire(body, {_side(s): Held.flagged(s, names) for s in acquires if _side(s) in escaping})


def _before_jumps(body: ir.Body, releases: Sequence[ir.Stmt]) -> ir.Body:
    """The statements, with copies of the releases before each `break` or `continue` that leaves them."""
    result: list[ir.Stmt] = []
    for s in body:
        if isinstance(s, ir.Break | ir.Continue):
            result += map(replace, releases)
        inside = releases and isinstance(s, ir.If)
        result.append(walk.with_bodies(s, lambda inner: _before_jumps(inner, releases)) if inside else s)
    return tuple(result)


def _at_next_acquire(body: ir.Body, holders: dict[_Side, Held]) -> ir.Body:
    """Release each of these sides' blocks when the side next acquires one, or the thread ends."""

    def within(inner: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in inner:
            if isinstance(s, ir.Reserve | ir.Wait) and (held := holders.get(_side(s))):
                result += [held.release(), *replace(held, acquire=s).take()]
            else:
                result.append(walk.with_bodies(s, within))
        return tuple(result)

    return (*within(body), *(held.release() for held in holders.values())) if holders else body


def skip_loopback(body: ir.Body, channel: ir.Pipe, routes: Sequence[Route]) -> ir.Body:
    """Where a sender is among its receivers and receives into the very block that it sent, leave it out."""
    looping = [route for route in routes if route.senders()[0] in route.receivers()]
    ends = [s for s in walk.statements(body) if isinstance(s, ir.Send | ir.Receive) and s.pipe is channel]
    sent, received = {s.src for s in ends if isinstance(s, ir.Send)}, {s.dst for s in ends if isinstance(s, ir.Receive)}
    if not looping or sent != received:
        return body
    pairs = [(route.senders()[0], receiver) for route in looping for receiver in route.receivers()]
    needed = [  # whether any sender has receivers above it, to its left, to its right, and below it
        any(to[0] < at[0] for at, to in pairs),
        any(to[1] < at[1] for at, to in pairs),
        any(to[1] > at[1] for at, to in pairs),
        any(to[0] > at[0] for at, to in pairs),
    ]
    always = looping == routes and all(len(route.rectangles()) == 1 for route in routes)

    def change(s: object) -> ir.Stmt | None:
        if isinstance(s, ir.Receive) and s in ends:
            here = ex.all_of(ex.eq(s.sender.row, ROW), ex.eq(s.sender.column, COLUMN))
            return ir.If(ex.op("not", here), (s,), span=s.span)
        if not isinstance(s, ir.Send) or s not in ends:
            return None
        top, left = s.cores.row, s.cores.column
        bottom, right = ex.add(top, s.cores.rows), ex.add(left, s.cores.columns)
        covers = ex.all_of(ex.le(top, ROW), ex.lt(ROW, bottom), ex.le(left, COLUMN), ex.lt(COLUMN, right))
        parts = tuple(replace(s, cores=cores) for cores, used in zip(around(s.cores), needed, strict=True) if used)
        return ir.If(ex.TRUE, parts, span=s.span) if always else ir.If(covers, parts, (s,), span=s.span)

    return walk.rewrite(body, change)
