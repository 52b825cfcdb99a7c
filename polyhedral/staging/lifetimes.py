"""Liveness analysis gives each copy a slot: in place of its buffer where it can, and beside it elsewhere.

The result is still one serial program. A load is a Copy into a slot, which a Pop frees after its last use. A store is a
Reserve, the statement that fills the slot, and a Copy out of it. Each copy has a ring of its own for now.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names
from corelane.polyhedral.model.liveness import Uses, filling_store
from corelane.polyhedral.staging.boxes import elementwise

Liveness: TypeAlias = Callable[[ir.Buffer], bool]


@dataclass
class Slotted:
    body: ir.Body = ()
    buffers: dict[ir.Ring, ir.Buffer] = field(default_factory=dict)  # what each ring's data was in the tile program
    direct: set[ir.Ring] = field(default_factory=set)  # rings that go from the reader straight to the writer
    frames: set[ir.Ring] = field(default_factory=set)  # rings that the reader fills for itself
    cuts: list[ir.Ring] = field(default_factory=list)  # and those that it fills from them


def _reading(s: ir.Stmt, buffer: ir.Buffer, slot: ir.Slot) -> ir.Stmt:
    """The statement, reading the slot in place of the buffer. One that fills the buffer afresh still stores there."""
    if not filling_store(s, buffer):
        return walk.substitute(s, {buffer: slot})
    return walk.rewrite(s, lambda x: replace(x, memory=slot) if type(x) is ir.Load and x.memory is buffer else None)


class _Lifetimes(Uses):
    def __init__(self, names: Names, unordered: Collection[ir.Tensor], fuses: bool) -> None:
        super().__init__()
        self.names, self.unordered, self.fuses = names, set(unordered), fuses
        self.result = Slotted()
        self._outgoing: set[ir.Slot] = set()

    def live(self, rest: Sequence[ir.Stmt], beyond: Liveness) -> Liveness:
        """Which buffers hold values that `rest`, or what comes after it, may need."""
        return lambda buffer: first == "needs" if (first := self.first_use(rest, buffer)) else beyond(buffer)

    def body(self, body: ir.Body, beyond: Liveness) -> ir.Body:
        statements = list(body)
        for n, s in enumerate(body):
            after = self.live(body[n + 1 :], beyond)
            if isinstance(s, ir.If):
                inside = (lambda _: True) if walk.escapes([s]) else after
            else:
                inside = self.live([s], after)  # a loop may run again
            if isinstance(s, ir.If | ir.For | ir.While):
                statements[n] = walk.with_bodies(s, lambda inner: self.body(inner, inside))  # noqa: B023
        for place in (self._load, self._store):
            n = 0
            while n < len(statements):
                if isinstance(copy := statements[n], ir.Copy):
                    place(statements, n, copy, beyond)
                n += 1
        return tuple(statements)

    def _slot(self, local: ir.Region, shape: tuple[int, ...], copy: ir.Copy) -> ir.Slot:
        memory = local.memory
        buffer = self.result.buffers[memory.ring] if isinstance(memory, ir.Slot) else memory
        assert isinstance(buffer, ir.Buffer)
        ring = ir.Ring(buffer.name, buffer.dtype, shape, 1, buffer.space, span=copy.span)
        self.result.buffers[ring] = buffer
        return ir.Slot(buffer.name, ring, span=copy.span)

    def _beside(self, local: ir.Region, copy: ir.Copy) -> ir.Region:
        """The whole of a new slot that is shaped like a region."""
        slot = self._slot(local, local.shape or (1,), copy)
        return ex.whole(slot) if local.shape else ex.squeezed(ex.whole(slot))

    def _load(self, statements: list[ir.Stmt], at: int, copy: ir.Copy, beyond: Liveness) -> None:
        buffer = copy.dst.memory
        if not isinstance(buffer, ir.Buffer):
            return
        users = self._users(statements, at, buffer, beyond) if copy.dst.is_whole else None
        if users is None:
            region = self._beside(copy.dst, copy)
            assert isinstance(region.memory, ir.Slot)
            keep = elementwise(ir.Copy(region, copy.dst, span=copy.span), self.names)
            statements[at : at + 1] = [replace(copy, dst=region), keep, ir.Pop(region.memory.ring, span=copy.span)]
            return
        slot = self._slot(copy.dst, buffer.shape, copy)
        within = walk.find(statements[at : max([at, *users]) + 1], ir.Slot)
        if any(self.result.buffers[other.ring] is buffer for other in within):  # a ring frees its slots in order
            self.result.buffers[slot.ring] = replace(buffer)
        only = statements[users[0]] if len(users) == 1 else None
        if isinstance(only, ir.Copy) and {copy.src.memory, only.dst.memory} <= self.unordered:
            if not walk.find(only, ir.Load) and only.src.origin == ex.whole(buffer).origin:
                self.result.direct.add(slot.ring)
        for n in users:
            statements[n] = _reading(statements[n], buffer, slot)
        statements[at] = replace(copy, dst=replace(copy.dst, memory=slot))
        statements.insert(max([at, *users]) + 1, ir.Pop(slot.ring, span=copy.span))

    def _users(self, statements: list[ir.Stmt], at: int, buffer: ir.Buffer, beyond: Liveness) -> list[int] | None:
        """Where the values loaded at `at` are read, if that is only here and nothing changes them meanwhile."""
        users, end = [], len(statements)
        for n in range(at + 1, end):
            s = statements[n]
            if buffer not in self.mentions(s):
                continue
            if self.use(s, buffer) == "replaces":
                end = n
                break
            users.append(n)
            if filling_store(s, buffer):
                end = n
                break
            if buffer in effects.written([s]):
                return None
        leaves = end == len(statements) or walk.escapes(statements[at : end + 1])
        if walk.escapes(statements[at : max([at, *users]) + 1]) or (leaves and beyond(buffer)):
            return None
        return users

    def _store(self, statements: list[ir.Stmt], at: int, copy: ir.Copy, beyond: Liveness) -> None:
        source = copy.src.memory
        if not isinstance(copy.dst.memory, ir.Tensor):
            return
        if isinstance(source, ir.Slot) and (source.ring in self.result.direct or source in self._outgoing):
            return
        if isinstance(source, ir.Buffer) and copy.src.is_whole and not self.live(statements[at + 1 :], beyond)(source):
            last = next((n for n in reversed(range(at)) if source in self.mentions(statements[n])), at)
            store = filling_store(statements[last], source)
            steered = source in walk.find(copy.dst, ir.Buffer)
            if store and not steered and not any(map(self._interrupts, statements[last + 1 : at])):
                self._outgoing.add(slot := self._slot(copy.src, source.shape, copy))
                statements[at] = replace(copy, src=replace(copy.src, memory=slot))
                filled = walk.rewrite(statements[last], lambda x: replace(x, memory=slot) if x is store else None)
                before = next((n for n in reversed(range(last)) if not isinstance(statements[n], ir.Pop)), at)
                if both := self._fused(statements[before], filled, self.live(statements[last + 1 :], beyond)):
                    del statements[last]
                    last, filled = before, both
                statements[last : last + 1] = [ir.Reserve(slot, span=copy.span), filled]
                return
        region = self._beside(copy.src, copy)
        assert isinstance(region.memory, ir.Slot)
        self._outgoing.add(region.memory)
        fill = elementwise(ir.Copy(copy.src, region, span=copy.span), self.names)
        statements[at : at + 1] = [ir.Reserve(region.memory, span=copy.span), fill, replace(copy, src=region)]

    def _fused(self, update: ir.Stmt, conversion: ir.Stmt, live: Liveness) -> ir.Map | None:
        """One Map for the last update of a buffer, and the cast by which it goes into a slot."""
        made, kept = walk.defining_store(update), walk.defining_store(conversion)
        if not (self.fuses and made and kept and isinstance(update, ir.Map) and isinstance(made.memory, ir.Buffer)):
            return None
        is_cast = kept.value == ex.cast(ir.Load(made.memory, kept.indices), kept.memory.dtype)
        if not is_cast or kept.memory.shape != update.shape or live(made.memory):
            return None
        store = replace(made, memory=kept.memory, value=ex.cast(made.value, kept.memory.dtype))
        return replace(update, body=(*update.body[:-1], store))

    @staticmethod
    def _interrupts(statement: ir.Stmt) -> bool:
        """Whether a reserved slot should not be held across a statement."""
        return isinstance(statement, ir.For | ir.While) or walk.escapes([statement])


def slotted(body: ir.Body, names: Names, unordered: Collection[ir.Tensor], fuses: bool) -> Slotted:
    """`unordered` are the tensors that nothing writes, or only copies write and nothing reads.

    Where each Map is a pass over local memory, it `fuses` a result's last update with the cast that stores it.
    """
    lifetimes = _Lifetimes(names, unordered, fuses)
    lifetimes.result.body = lifetimes.body(body, lambda _: False)
    for s in walk.statements(lifetimes.result.body):
        if isinstance(s, ir.Copy) and isinstance(s.src.memory, ir.Slot) and isinstance(s.dst.memory, ir.Slot):
            lifetimes.result.frames.add(s.src.memory.ring)
            lifetimes.result.cuts.append(s.dst.memory.ring)
    return lifetimes.result
