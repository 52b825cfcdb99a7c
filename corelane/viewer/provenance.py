"""Data provenance: follows tiles from their tensors through copies, slots, pipes and arithmetic."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import Stacked, is_local
from corelane.dataflow.stepping.events import BoxAccess, Core, Event, Point, Thread

_MOST_PIECES = 32  # that one slot or buffer is known to hold. The oldest are forgotten


@dataclass(slots=True, eq=False)
class Tile:
    """One block's values, wherever they are copied to."""

    first: Event  # which reads it from its tensor, or makes it
    access: BoxAccess  # of that event
    inputs: Sequence[Tile] = ()  # what it was made from
    place: BoxAccess | None = None  # in the tensor that it is read from or written to
    number: int = 0  # among the results of its line on its core

    @property
    def name(self) -> str:
        if self.place is not None:
            return block_name(self.place)
        return f"result {self.number} of line {self.first.statement.span.line} on core {self.first.core}"


class Holding(NamedTuple):
    tile: Tile
    sender: Core | None = None  # the other core that it last came from


def block_name(access: BoxAccess) -> str:
    """In the author's indices, which for a placed tensor are not those of its shard."""
    tensor = access.memory
    if not access.exact:
        return f"a block of `{tensor.name}`"
    origin, extents = author_origin(access), access.extents[2 * isinstance(tensor, Stacked) :]
    axes = (str(at) if size == 1 else f"{at}:{at + size}" for at, size in zip(origin, extents, strict=True))
    return f"`{tensor.name}[{', '.join(axes)}]`"


def author_origin(access: BoxAccess) -> Point:
    tensor, origin = access.memory, access.origin
    if not isinstance(tensor, Stacked):
        return origin
    return tensor.whole_index((origin[0], origin[1]), origin[2:])


def _home(access: BoxAccess, core: Core) -> object:
    memory = access.memory
    return (memory.ring, core, access.block % memory.ring.depth) if isinstance(memory, ir.Slot) else (memory, core)


def _slot(event: Event) -> object:
    ring = walk.ring_of(event.statement)
    return ring, event.core, event.value % ring.depth


@lru_cache(maxsize=256)
def _only_copies(s: ir.Stmt) -> bool:
    """Whether a Map gives each element the value of one other."""
    store = s.body[0] if isinstance(s, ir.Map) and len(s.body) == 1 else None
    return isinstance(store, ir.Store) and isinstance(store.value, ir.Load)


class Provenance:
    """`handled` has what each event moves, waits for or reads, and `made` the tiles that begin with it."""

    def __init__(self, events: Iterable[Event] = (), multicasts: bool = True) -> None:
        self.handled: dict[Event, Sequence[Holding]] = {}
        self.made: defaultdict[Event, list[Tile]] = defaultdict(list)
        self._multicasts = multicasts
        self._held: defaultdict[object, dict[tuple[Point, Point], Holding]] = defaultdict(dict)
        self._in_tensors: dict[object, Tile] = {}
        self._reserved: dict[Thread, object] = {}  # the slot that each last took to fill
        self._results: Counter[object] = Counter()
        for event in events:
            self.follow(event)

    def follow(self, event: Event) -> None:
        """Events must come in an order in which they could happen."""
        match event.kind:
            case "reserve":  # it waits for the slot's last tile to go
                self._reserved[event.thread] = _slot(event)
                self.handled[event] = list(self._held.pop(_slot(event), {}).values())
            case "push" | "wait" | "pop":
                self.handled[event] = list(self._held[_slot(event)].values())
            case "semaphore_wait" | "signal":  # a handshake is about the slot that is being filled
                self.handled[event] = list(self._held[self._reserved.get(event.thread)].values())
            case "copy" | "shared_load":
                self._copy(event)
            case "send" | "receive":
                self._exchange(event)
            case "compute" | "scalar":
                self._compute(event)

    def _copy(self, event: Event) -> None:
        source, target, core = *event.accesses, event.core
        held = self.handled[event] = self._read(event, source)
        for receiver in event.cores.members() if event.kind == "copy" and event.cores else [core]:
            self._carry(
                event, source, target, receiver, [h if receiver == core else Holding(h.tile, core) for h in held]
            )
        if event.kind == "shared_load" and self._multicasts and not event.value:
            self._relay(event, next((member.core for member in event.partners if member.value), None))
        elif event.kind == "shared_load" and self._multicasts:  # those who came early did not know their sender yet
            for member in (member for member in event.partners if member.index < event.index):
                self._relay(member, core)

    def _relay(self, load: Event, sender: Core | None) -> None:
        held = self.handled[load] = [Holding(tile, sender) for tile, _ in self.handled[load]]
        self._carry(load, load.accesses[0], load.accesses[1], load.core, held)

    def _exchange(self, event: Event) -> None:
        if event.kind == "send":
            self.handled[event] = self._read(event, event.accesses[0])
        for partner in (each for each in event.partners if each.index < event.index):
            send, receive = (event, partner) if event.kind == "send" else (partner, event)
            held = self.handled[receive] = [Holding(tile, send.core) for tile, _ in self.handled[send]]
            self._carry(receive, send.accesses[0], receive.accesses[0], receive.core, held)

    def _compute(self, event: Event) -> None:
        reads = [access for access in event.accesses if access.mode != "write"]
        held = self.handled[event] = list(dict.fromkeys(h for access in reads for h in self._read(event, access)))
        for access in (each for each in event.accesses if each.mode != "read"):
            if len(reads) == 1 and _only_copies(event.statement):
                self._carry(event, reads[0], access, event.core, held)
            else:
                self._write(access, event.core, Holding(self._make(event, access, held)))

    def _make(self, event: Event, access: BoxAccess, inputs: Sequence[Holding]) -> Tile:
        self._results[line := (event.core, event.statement.span.line)] += 1
        tile = Tile(event, access, [holding.tile for holding in inputs], number=self._results[line])
        self.made[event].append(tile)
        return tile

    def _read(self, event: Event, access: BoxAccess) -> Sequence[Holding]:
        if isinstance(access.memory, ir.Tensor):
            key = access.memory, access.origin, access.extents
            if key not in self._in_tensors or not access.exact:
                self._in_tensors[key] = Tile(event, access, place=access)
                self.made[event].append(self._in_tensors[key])
            owner = (access.origin[0], access.origin[1]) if is_local(access.memory) else event.core
            return [Holding(self._in_tensors[key], None if owner == event.core else owner)]
        pieces = self._held[_home(access, event.core)]
        if access.extents == access.bounds:
            return list(dict.fromkeys(pieces.values()))
        return list(dict.fromkeys(holding for box, holding in pieces.items() if _overlap(access, *box)))

    def _carry(self, event: Event, source: BoxAccess, target: BoxAccess, core: Core, held: Sequence[Holding]) -> None:
        """One tile stays itself, unless it has a place and gets another. Several that move together become one."""
        tile = held[0].tile if len(held) == 1 else None
        if tile is None or (
            isinstance(target.memory, ir.Tensor) and (tile.place is not None or tile.access.extents != source.extents)
        ):
            sender = held[0].sender if held else None
            held = [Holding(self._make(event, source, held), sender)]
        self._write(target, core, held[0])

    def _write(self, access: BoxAccess, core: Core, holding: Holding) -> None:
        if isinstance(access.memory, ir.Tensor):
            holding.tile.place = access
            self._in_tensors[access.memory, access.origin, access.extents] = holding.tile
            return
        pieces, box = self._held[_home(access, core)], (access.origin, access.extents)
        if access.extents == access.bounds and access.exact and access.elements is None:
            pieces.clear()
        pieces.pop(box, None)
        pieces[box] = holding
        if len(pieces) > _MOST_PIECES:
            del pieces[next(iter(pieces))]


def _overlap(access: BoxAccess, origin: Point, extents: Point) -> bool:
    axes = zip(access.origin, access.extents, origin, extents, strict=True)
    return all(a < b + m and b < a + n for a, n, b, m in axes)
