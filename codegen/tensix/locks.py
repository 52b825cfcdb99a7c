"""Atomics on tensors as critical sections. DRAM has no atomics, so the cores take turns, by Lamport's bakery algorithm.

map i, j:                              map i, j: addend[i, j] = y[i, j]
  atomic add out[p[i], j], y[i, j]  -> lock out
                                       for i: map j: out[p[i], j] = out[p[i], j] + addend[i, j]
                                       unlock out

Nothing in a section waits for another core or for one of the kernel's own rings, so a lock is always given back.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

from corelane.codegen.llvm.builder import Value
from corelane.codegen.tensix.noc import READS, Noc
from corelane.codegen.tensix.processor import Word
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.entry_values import Point, Storage, box_axes, points, storage_given
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.passes.tensor_routing import AliasContext

_Locks = Mapping[Hashable, tuple[tuple[ir.Semaphore, ...], ir.Semaphore]]  # by tensor: all tickets, and a program's
_CHOOSING = 1  # comes before every ticket. Zero is none
_SEEN_BYTES = 16  # of a copy of another core's ticket


@dataclass(frozen=True, slots=True, eq=False)
class Lock(ir.TargetStatement):
    """Take a ticket above all others, and wait for those below it. A program that takes part has one on each core."""

    tickets: tuple[ir.Semaphore, ...]
    own: ir.Semaphore
    what: str


@dataclass(frozen=True, slots=True, eq=False)
class Unlock(ir.TargetStatement):
    """Give the ticket up. The program's writes are complete."""

    own: ir.Semaphore


class Rival(NamedTuple):
    number: Value  # no two have the same
    core: Value
    ticket: Word  # its address there


def emit(noc: Noc, s: Lock | Unlock) -> None:
    p, own = noc.p, noc.p.memory.place(s.own)
    if isinstance(s, Unlock):
        return give_back(noc, own)
    grid = p.shared.launch.grid

    def number(tickets: ir.Semaphore, core: Sequence[ir.Expr]) -> Value:
        return p.word(ex.flattened((ex.index(s.tickets.index(tickets)), *core), (len(s.tickets), *grid)))

    def rivals() -> Iterator[tuple[Value, Rival]]:
        for tickets in s.tickets:
            with p.nest(grid) as core:
                yield (n := number(tickets, core)), Rival(n, noc.core(*core), p.memory.place(tickets))

    wait = partial(p.wait, what=f"its turn at the atomics on `{s.what}`")
    take(noc, own, number(s.own, HERE), len(s.tickets) * grid[0] * grid[1], rivals, wait)


def take(
    noc: Noc,
    own: int,
    number: Value,
    room: int,
    rivals: Callable[[], Iterator[tuple[Value, Rival]]],
    wait: Callable[[Callable[[], Value]], None],
) -> None:
    """Take the lock, with a ticket at the address `own`. `rivals` loops over them, and gives each a place below `room`.

    It uses only reads of other cores, since wolfpine does not model the value that an atomic returns.
    """
    p, f = noc.p, noc.f
    seen = p.memory.place(("tickets", own), room * _SEEN_BYTES)

    def copies() -> Iterator[tuple[Rival, Value]]:
        """With the address of our copy of each one's ticket."""
        for place, rival in rivals():
            yield rival, f.add(f.mul(place, _SEEN_BYTES), seen)

    def look() -> None:
        for rival, copy in copies():
            noc.read(rival.core, rival.ticket, copy, 4)
        noc.finish(READS)

    def is_later(rival: Rival, copy: Value) -> Value:
        """Equal tickets go by the holders' numbers, and no ticket wraps round to the greatest."""
        before = f.add(p.get("ticket"), f.convert("zext", f.compare("ult", rival.number, number), "i32"))
        later = f.compare("uge", f.add(p.peek(copy), -1), f.add(before, -1))
        with f.when(f.binary("xor", later, 1)):
            noc.read(rival.core, rival.ticket, copy, 4)
            noc.finish(READS)
        return later

    _show(noc, own, _CHOOSING)
    look()
    p.set("ticket", _CHOOSING)
    for _, copy in copies():
        p.set("ticket", f.intrinsic("umax", p.get("ticket"), p.peek(copy)))
    _show(noc, own, p.count("ticket"))
    look()
    for each in copies():
        wait(partial(is_later, *each))


def give_back(noc: Noc, own: int) -> None:
    _show(noc, own, 0)


def _show(noc: Noc, address: int, ticket: Word) -> None:
    noc.p.poke(address, ticket)
    noc.p.settle(address)


def lock_atomics(kernel: ir.Kernel, context: AliasContext) -> ir.Kernel:
    """After this, only local memory has atomics. Each tensor has one lock."""
    launches, numbers, storage = [], count(), storage_given(context.aliased)
    for launch in kernel.launches:
        tickets: dict[Hashable, dict[ir.Program, ir.Semaphore]] = {}
        for program in launch.programs:
            for s in filter(_on_tensor, walk.find(program.body, ir.Atomic)):
                users = tickets.setdefault(storage(s.memory), {})
                users.setdefault(program, ir.Semaphore(f"ticket__{next(numbers)}_locked"))
        programs = list(launch.programs)
        for n, program in enumerate(programs):
            if locks := {key: (tuple(x.values()), x[program]) for key, x in tickets.items() if program in x}:
                locking = _Locking(locks, Facts.throughout(kernel, launch.grid, program.body), storage, numbers)
                programs[n] = replace(program, body=locking.body(program.body))
        added = (semaphore for users in tickets.values() for semaphore in users.values())
        launches.append(replace(launch, programs=tuple(programs), semaphores=(*launch.semaphores, *added)))
    return replace(kernel, launches=tuple(launches))


def _on_tensor(s: ir.Stmt) -> bool:
    return isinstance(s, ir.Atomic) and isinstance(s.memory, ir.Tensor)


def _updated(s: ir.Atomic, at: tuple[ir.Expr, ...], old: ir.Expr, value: ir.Expr) -> ir.Store:
    new = value if s.op == "exchange" else ex.op(s.op, old, value)
    return ir.Store(s.memory, at, new, guarded=True, span=s.span)


class _Locking:
    def __init__(self, locks: _Locks, facts: Facts, storage: Storage, numbers: Iterator[int]) -> None:
        self.locks, self.facts, self.storage, self.numbers = locks, facts, storage, numbers

    def body(self, body: ir.Body) -> ir.Body:
        return tuple(new for s in body for new in self._statement(s))

    def _statement(self, s: ir.Stmt) -> ir.Body:
        if isinstance(s, ir.Atomic) and _on_tensor(s):
            return self._element(s)
        if isinstance(s, ir.Map) and any(map(_on_tensor, walk.statements(s.body))):
            with self.facts.scope():
                self.facts.enter(s)
                return self._blocks(s) or self.body(walk.as_loops(s))
        return (walk.with_bodies(s, self.body),)

    def _name(self, stem: str) -> str:
        return f"{stem}__{next(self.numbers)}_locked"

    def _locked(self, s: ir.Atomic, section: ir.Body) -> ir.Body:
        tickets, own = self.locks[self.storage(s.memory)]
        return Lock(tickets, own, s.memory.name, span=s.span), *section, Unlock(own, span=s.span)

    def _element(self, s: ir.Atomic) -> ir.Body:
        operands = [ir.Assign(ir.Var(self._name("operand"), x.dtype), x, span=s.span) for x in (*s.indices, s.value)]
        *at, value = (each.var for each in operands)
        old = s.old or ir.Var(self._name("old"), s.memory.dtype)
        section = ir.Assign(old, ex.load(s.memory, at), span=s.span), _updated(s, tuple(at), old, value)
        return *operands, *self._locked(s, section)

    def _blocks(self, s: ir.Map) -> ir.Body:
        """The Map with its atomics put off until it has ended, or nothing if that could be noticed."""
        atomics = {each: point for each, point in points(s, self.storage) if _on_tensor(each)}
        others = [walk.head(each) for each in walk.statements(s.body) if each not in atomics]
        updated, changed = (set(map(self.storage, effects.written(x))) for x in (atomics, [s]))
        read = (load.memory for load in walk.find(s, ir.Load))
        if 0 in s.shape or not updated.isdisjoint(map(self.storage, (*read, *effects.written(others)))):
            return ()
        stores, sections = dict[ir.Stmt, ir.Stmt](), list[ir.Stmt]()
        for each, point in atomics.items():
            assert isinstance(each, ir.Atomic)
            at = point.indices_at_entry(each.indices)
            if each.old or at is None or point.reached is None:
                return ()
            if any(self.storage(load.memory) in changed for load in walk.find((at, point.reached), ir.Load)):
                return ()
            stores[each], section = self._block(each, simplify(at, self.facts), point.reached, point)
            sections += section
        return walk.rewrite(s, lambda x: stores.get(x) if isinstance(x, ir.Atomic) else None), *sections

    def _block(self, s: ir.Atomic, at: tuple[ir.Expr, ...], reached: ir.Expr, point: Point) -> tuple[ir.Store, ir.Body]:
        """What keeps an atomic's operands, and what applies them. Indices that may collide take turns."""
        own: tuple[ir.Expr, ...] = tuple(point.sizes) or (ex.ZERO,)
        kept = ir.Buffer(self._name("operands"), s.memory.dtype, tuple(point.sizes.values()) or (1,), span=s.span)
        update: ir.Stmt = _updated(s, at, ex.load(s.memory, at), ir.Load(kept, own))
        if reached != ex.TRUE:
            update = ir.If(reached, (update,), span=s.span)
        box = box_axes(at, list(point.sizes), self.facts)
        if box:
            together = tuple(var for var in point.sizes if var in box)
            update = ir.Map(together, tuple(point.sizes[var] for var in together), (update,), span=s.span)
        in_turn = walk.loop_nest([(var, n) for var, n in point.sizes.items() if var not in box], (update,), s.span)
        return ir.Store(kept, own, s.value, span=s.span), self._locked(s, in_turn)
