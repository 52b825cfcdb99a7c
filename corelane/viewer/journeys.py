"""Each tile's journey in words: from its tensor or its maker through each core and slot, with times."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import is_local
from corelane.dataflow.stepping.events import BoxAccess, Core, Event
from corelane.dataflow.stepping.wording import name_cores
from corelane.dataflow.timing.schedule import Timeline
from corelane.dataflow.timing.transfers import Movement
from corelane.viewer.provenance import Holding, Provenance, Tile

_TRANSFERS = ("copy", "shared_load", "send", "receive")
_VERBS = {"push": "pushes", "wait": "takes", "pop": "pops"}
_MOST_NAMED = 2  # tiles, in the description of one step
_MOST_SOURCES, _MOST_SEARCHED = 6, 300


class Step(NamedTuple):
    event: Event
    text: str  # completes "the program ..."
    start: float
    end: float
    sender: Core | None = None
    movement: Movement | None = None


class Description(NamedTuple):
    """What sets a step apart from the others of its line."""

    text: str
    sender: Core | None  # of its tile or its signal
    tile: Tile | None


def _order(step: Step) -> tuple[float, float, bool]:
    """A receipt comes after its send, though they take the same time."""
    return step.start, step.end, step.sender is not None and step.event.kind in _TRANSFERS


def _local(access: BoxAccess) -> str:
    memory = access.memory
    if isinstance(memory, ir.Slot):
        return f"slot {access.block % memory.ring.depth} of `{memory.ring.name}`"
    return f"`{memory.name}`"


def _place(access: BoxAccess, movement: Movement | None = None) -> str:
    if not isinstance(access.memory, ir.Tensor):
        return _local(access)
    if is_local(access.memory):
        return f"its owner, core {access.origin[:2]},"
    banks = sorted(end for end in (*movement.sources, *movement.targets) if isinstance(end, int)) if movement else []
    if len(banks) > 3:
        return f"{len(banks)} banks of DRAM"
    return f"DRAM bank{'s' * (len(banks) > 1)} {', '.join(map(str, banks))}" if banks else "DRAM"


def _is_part(access: BoxAccess, tile: Tile) -> bool:
    return math.prod(access.extents) < math.prod(tile.access.extents)


def _receivers(event: Event) -> set[Core]:
    is_sent = event.kind in ("copy", "send", "signal") or (event.kind == "shared_load" and event.value)
    return set(event.cores.members()) - {event.core} if is_sent and event.cores else set()


class Journeys:
    def __init__(self, schedule: Timeline, multicasts: bool) -> None:
        self.schedule, self._multicasts = schedule, multicasts
        self.provenance = Provenance(schedule.events, multicasts)

    @cached_property
    def followed(self) -> dict[Tile, None]:
        """The tiles that have a place in a tensor, or leave their program. The rest only lead from one to another."""
        found: dict[Tile, None] = {}
        for event, held in self.provenance.handled.items():
            leaves = event.kind in (*_TRANSFERS, "push")
            for tile in (*(holding.tile for holding in held), *self.provenance.made.get(event, ())):
                if leaves or tile.place is not None:
                    found[tile] = None
        return found

    def sources(self, tile: Tile) -> tuple[list[Tile], bool]:
        """The nearest followed tiles that one was made from, and whether there may be more."""
        found, queue, seen = list[Tile](), list(tile.inputs), set(tile.inputs)
        for each in queue:
            if len(found) == _MOST_SOURCES or len(seen) > _MOST_SEARCHED:
                return found, True
            if each in self.followed:
                found.append(each)
            else:
                queue += [source for source in each.inputs if source not in seen]
                seen.update(each.inputs)
        return found, False

    def _holdings(self, event: Event) -> list[Holding]:
        """What a step makes, and then what it takes."""
        made = map(Holding, self.provenance.made.get(event, ()))
        found = {holding.tile: holding for holding in (*made, *self.provenance.handled.get(event, ()))}
        return [holding for holding in found.values() if holding.tile in self.followed]

    def describe(self, event: Event) -> Description:
        held = self._holdings(event)
        tile, sender = held[0] if held else (None, None)
        if event.kind == "semaphore_wait":
            senders = {self.schedule.events[index].core for index in event.after} - {event.core}
            text = f"for {event.value}" + (f", from {name_cores(senders)}" if senders else "")
            return Description(text, senders.pop() if len(senders) == 1 else None, tile)
        names = [holding.tile.name for holding in held[:_MOST_NAMED]] + ["more"] * (len(held) > _MOST_NAMED)
        if event.kind in _TRANSFERS and len(held) == 1 and _is_part(event.accesses[0], held[0].tile):
            names = [f"part of {names[0]}"]
        words = [" and ".join(names)] if names and event.kind != "signal" else []
        if event.kind == "reserve":
            return Description(f"block {event.value}" + "".join(f", after {name}" for name in words), None, tile)
        if event.kind == "wait":
            words.insert(0, f"block {event.value}{':' * bool(words)}")
        if event.kind == "receive":
            sender = event.cores[:2] if event.cores else sender
        elif event.kind != "wait" and not (event.accesses and isinstance(event.accesses[0].memory, ir.Tensor)):
            sender = None
        words += [f"from core {sender}"] if sender not in (None, event.core) else []
        if (others := _receivers(event)) and (self._multicasts or event.kind != "shared_load"):
            words.append(f"to {name_cores(others)}")
        return Description(" ".join(words), sender, tile)

    @cached_property
    def _movements(self) -> dict[Event, list[Movement]]:
        found: defaultdict[Event, list[Movement]] = defaultdict(list)
        for movement in self.schedule.transfers.movements:
            found[movement.event].append(movement)
        return found

    @cached_property
    def _landings(self) -> dict[Event, float]:
        """When each transfer's program found it complete."""
        return {done: self.schedule.start[event.index] for event in self.schedule.events for done in event.completes}

    def _carrier(self, sender: Event | None, target: Core | None) -> Movement | None:
        """A transfer's traffic with main memory, or that which reaches a core."""
        for one in self._movements.get(sender, ()) if sender else ():
            with_dram = isinstance(one.sources[0], int) or isinstance(one.targets[0], int)
            if with_dram if target is None else not with_dram and target in one.targets:
                return one
        return None

    def _moving(self, event: Event, text: str, sender: Core | None, movement: Movement | None) -> Step:
        start, end = self.schedule.start[event.index], self._landings.get(event, self.schedule.end[event.index])
        if movement is not None:
            start, end = movement.start, min(movement.end, self.schedule.cycles)
        return Step(event, text, start, max(start, end), sender, movement)

    def _transfer(self, event: Event, sender: Core | None) -> Iterator[Step]:
        source, target, core, others = event.accesses[0], event.accesses[-1], event.core, _receivers(event)
        onward = self._carrier(event, min(others, default=core))
        if event.kind == "send":
            pipe, receivers = event.statement.pipe.name, name_cores(others or [core])
            text = f"sends it from {_local(source)} through `{pipe}` to {receivers}"
            yield self._moving(event, text, None, onward)
        elif event.kind == "receive" or (event.kind == "shared_load" and self._multicasts and not event.value):
            partner = next((each for each in event.partners if each.core == sender), None)
            text = f"receives it from core {sender} in {_local(target)}"
            yield self._moving(event, text, sender, self._carrier(partner, core))
        elif event.kind == "copy" and event.cores:
            text = f"copies it from {_local(source)} to {_local(target)} on {name_cores(event.cores.members())}"
            yield self._moving(event, text, None, onward)
        else:
            own = self._carrier(event, None) or next(iter(self._movements.get(event, ())), None)
            verb = "reads" if isinstance(source.memory, ir.Tensor) else "copies"
            verb = "writes" if isinstance(target.memory, ir.Tensor) else verb
            yield self._moving(
                event, f"{verb} it from {_place(source, own)} to {_place(target, own)}".rstrip(","), sender, own
            )
            if others and self._multicasts:
                yield self._moving(event, f"multicasts it to {name_cores(others)}", None, onward)

    def _steps(self, event: Event, holding: Holding, waiting_since: float) -> Iterator[Step]:
        start, end, (tile, sender) = self.schedule.start[event.index], self.schedule.end[event.index], holding
        if event.kind in _TRANSFERS:
            it = " part of it " if _is_part(event.accesses[0], tile) else " it "
            yield from (step._replace(text=step.text.replace(" it ", it, 1)) for step in self._transfer(event, sender))
        elif event.kind in _VERBS:
            ring = walk.ring_of(event.statement)
            verb = "waited for, and takes" if event.kind == "wait" and waiting_since < start else _VERBS[event.kind]
            yield Step(event, f"{verb} slot {event.value % ring.depth} of `{ring.name}`", start, end, sender)
        elif event.kind in ("compute", "scalar"):
            targets = dict.fromkeys(_local(access) for access in event.accesses if access.mode != "read")
            makes = tile.first is event and tile.access.mode != "read"
            text = (
                f"computes it in {_local(tile.access)}" if makes else f"uses it for {', '.join(targets) or 'a scalar'}"
            )
            yield Step(event, text, start, end, sender)

    def steps(self, events: Sequence[Event]) -> dict[Tile, list[Step]]:
        """In order of time, for the tiles that these first events handle."""
        found: defaultdict[Tile, list[Step]] = defaultdict(list)
        clocks = [0.0] * len(self.schedule.threads)
        for event in events:
            for holding in self._holdings(event):
                found[holding.tile] += self._steps(event, holding, clocks[event.thread.number])
            clocks[event.thread.number] = self.schedule.end[event.index]
        return {tile: sorted(steps, key=_order) for tile, steps in found.items() if steps}
