"""Follows blocks from their tensors through copies, slots and pipes, so that a step can name its block and sender."""

from __future__ import annotations

from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import Stacked
from corelane.dataflow.stepping.events import BoxAccess, Core, Event
from corelane.dataflow.stepping.wording import name_cores
from corelane.dataflow.timing.schedule import Timeline


class Origin(NamedTuple):
    block: str = ""  # such as `a[0:32, 64:96]`; nothing for one that was computed
    sender: Core | None = None  # the other core that it last came from


def block_name(access: BoxAccess) -> str:
    """In the author's indices, which for a placed tensor are not those of its shard."""
    tensor, origin, extents = access.memory, access.origin, access.extents
    if not access.exact:
        return f"a block of `{tensor.name}`"
    if isinstance(tensor, Stacked):
        starts = (ex.constant(tensor.sharding.bounds(axis, origin[:2])[0]) or 0 for axis in range(len(origin) - 2))
        origin, extents = tuple(start + at for start, at in zip(starts, origin[2:], strict=True)), extents[2:]
    axes = (str(at) if size == 1 else f"{at}:{at + size}" for at, size in zip(origin, extents, strict=True))
    return f"`{tensor.name}[{', '.join(axes)}]`"


def _home(access: BoxAccess, core: Core) -> object:
    memory = access.memory
    return walk.storage(memory), core, access.block % memory.ring.depth if isinstance(memory, ir.Slot) else 0


class Provenance:
    def __init__(self, schedule: Timeline) -> None:
        self._events = {event.index: event for event in schedule.events}
        self._held: dict[object, Origin] = {}
        self.origins: dict[Event, Origin] = {}  # of what a transfer moves, or a wait gets
        for event in schedule.events:
            self._follow(event)

    def _follow(self, event: Event) -> None:
        s, core = event.statement, event.core
        if event.kind == "wait":
            self.origins[event] = self._held.get((s.slot.ring, core, event.value % s.slot.ring.depth), Origin())
        elif event.kind in ("copy", "shared_load"):
            source, target = event.accesses[0], event.accesses[-1]
            origin = self._source(source, core)
            if isinstance(target.memory, ir.Tensor):
                origin = Origin(block_name(target))
            if event.kind == "shared_load" and not event.value:
                origin = origin._replace(sender=next((each.core for each in event.partners if each.value), None))
            self.origins[event] = origin
            for receiver in event.cores.members() if event.kind == "copy" and event.cores else [core]:
                self._put(target, receiver, origin if receiver == core else origin._replace(sender=core))
        elif event.kind in ("send", "receive"):
            if event.kind == "send":
                self.origins[event] = Origin(self._source(event.accesses[0], core).block)
            for partner in (each for each in event.partners if each.index < event.index):
                send, receive = (event, partner) if event.kind == "send" else (partner, event)
                self.origins[receive] = Origin(self.origins[send].block, send.core)
                self._put(receive.accesses[0], receive.core, self.origins[receive])
        else:
            for access in (each for each in event.accesses if each.mode != "read"):
                self._held.pop(_home(access, core), None)

    def _source(self, access: BoxAccess, core: Core) -> Origin:
        if isinstance(access.memory, ir.Tensor):
            return Origin(block_name(access))
        found = self._held.get(_home(access, core), Origin())
        return Origin(found.block if access.extents == access.bounds or not found.block else f"part of {found.block}")

    def _put(self, access: BoxAccess, core: Core, origin: Origin) -> None:
        self._held[_home(access, core)] = origin if access.extents == access.bounds else Origin()

    def describe(self, event: Event) -> tuple[str, Core | None]:
        """What sets this step apart from the others of its line, and the core that its block or signal comes from."""
        block, sender = self.origins.get(event, Origin())
        if event.kind == "semaphore_wait":
            senders = {self._events[index].core for index in event.after if index in self._events} - {event.core}
            text = f"for {event.value}" + (f", from {name_cores(senders)}" if senders else "")
            return text, senders.pop() if len(senders) == 1 else None
        words = [f"block {event.value}" + (":" * bool(block))] if event.kind in ("wait", "reserve") else []
        words += [block] if block else []
        words += [f"from core {sender}"] if sender not in (None, event.core) else []
        is_sent = event.kind in ("copy", "send", "signal") or (event.kind == "shared_load" and event.value)
        if is_sent and event.cores and (others := set(event.cores.members()) - {event.core}):
            words.append(f"to {name_cores(others)}")
        return " ".join(words), sender
