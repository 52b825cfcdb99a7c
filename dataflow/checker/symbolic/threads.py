"""One thread's view of a state: its variables, the blocks that it holds, and the checks on what it touches."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.checker.symbolic import contents, sums
from corelane.dataflow.checker.symbolic.code import Code, Relevance
from corelane.dataflow.checker.symbolic.conditions import Conditions
from corelane.dataflow.checker.symbolic.contents import Contents
from corelane.dataflow.checker.symbolic.evaluation import MOST_UNROLLED, Evaluator, rounds
from corelane.dataflow.checker.symbolic.knowledge import Knowledge, conflict, stripes
from corelane.dataflow.checker.symbolic.states import Box, Place, State
from corelane.dataflow.checker.symbolic.sums import Value
from corelane.dataflow.checker.symbolic.terms import Terms, limits
from corelane.dataflow.checker.tensors import ByteLayout
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import int64
from corelane.dataflow.ir.walk import Mode
from corelane.dataflow.stepping.events import Core, Thread
from corelane.dataflow.stepping.wording import place as name_thread


class Ring(NamedTuple):
    """The blocks that are reserved and not yet popped, from the oldest."""

    tags: tuple[int, ...] = ()
    written: tuple[bool | None, ...] = ()  # whether anything may have written each; None if it only named a remote one
    waited: int = 0
    pushed: int = 0

    def marked(self, position: int, written: bool | None) -> Ring:
        return self._replace(written=(*self.written[:position], written, *self.written[position + 1 :]))


class TensorAccess(NamedTuple):
    program: ir.Program
    statement: ir.Stmt
    place: Place
    mode: Mode
    axes: tuple[tuple[Value, int], ...]  # each an origin and an extent
    conditions: Conditions


@dataclass
class Setting:
    """What is the same in every state of one launch."""

    launch: ir.Launch
    layouts: Mapping[ir.Tensor, ByteLayout]
    relevance: Relevance
    budget: Budget
    alone: bool  # each core is followed by itself, and its shared loads wait for nobody
    folding: bool  # long loops are treated as if their counts were loaded
    any_core: bool  # one core, whose indices are symbols, stands for all
    listed: list[TensorAccess] = field(default_factory=list)  # if so, to be compared between the cores afterwards
    terms: Terms = field(default_factory=Terms)
    owners: dict[Hashable, Thread] = field(default_factory=dict)  # of the ends of rings and pipes

    def __post_init__(self) -> None:
        self.code = {program: Code(program, self.relevance) for program in self.launch.programs}
        self.knowledge = Knowledge(self.budget)
        # Rings alone keep their own blocks in order.
        self.ordered = bool(self.launch.semaphores) or any(isinstance(s, ir.Tensor) for s in self.relevance.placed)
        self.ordered = self.ordered or bool(self.relevance.remote)
        written = {self.layouts[tensor].memory for tensor in walk.written_tensors(self.launch)}
        self.unchanging = {t for t, view in self.layouts.items() if view.memory not in written}
        views = list(set(self.layouts.values()))
        tangled = {a.memory for a in views if not a.is_injective() or sum(a.memory == b.memory for b in views) > 1}
        self.boxed = {tensor for tensor, view in self.layouts.items() if view.memory not in tangled}


class ThreadView(Evaluator):
    def __init__(self, setting: Setting, state: State, thread: Thread) -> None:
        self.setting, self.state, self.thread = setting, state, thread
        self.progress, self.code = state.edit(thread.number), setting.code[thread.program]
        super().__init__(setting.terms, state.conditions, self.progress.values)

    def doubt(self, s: ir.Stmt, what: str) -> Inconclusive:
        return Inconclusive(f"{name_thread(self.thread)} may {what} at {s.span}")

    def claim(self, s: ir.Stmt, end: Hashable) -> None:
        if self.setting.owners.setdefault(end, self.thread) is not self.thread:
            raise self.doubt(s, "share its end of a buffer or pipe with another program")

    # Blocks.

    def ring(self, declared: ir.Ring, core: Core | None = None) -> Ring:
        found: Ring = self.state.discrete.get((declared, core or self.thread.core), Ring())
        return found

    def held(self, memory: ir.Local) -> Place | None:
        """None for a block that the thread does not surely hold."""
        core = self.thread.core
        if isinstance(memory, ir.Buffer):
            return Place(memory, core)
        ring, position = self.ring(memory.ring), self.values.get(memory)
        if position is None or (position := self.conditions.constant(position)) is None:
            return None
        producing = ring.pushed <= position < len(ring.tags)
        if (producing or 0 <= position < ring.waited) and self.setting.owners[
            memory.ring, core, producing
        ] is self.thread:
            return Place(memory.ring, core, ring.tags[position])
        return None

    def place(self, s: ir.Stmt, memory: ir.Memory) -> Place:
        if isinstance(memory, ir.Tensor):
            return Place(self.setting.layouts[memory].memory)
        if (found := self.held(memory)) is None:
            raise self.doubt(s, f"use a block of `{walk.storage(memory).name}` that it does not hold")
        return found

    def slot_number(self, slot: ir.Slot) -> Value:
        if slot not in self.values:
            return self.terms.symbol(int64.limits)
        return sums.add(self.values[slot], self.state.numbers[slot.ring, self.thread.core])

    # Accesses.

    def is_wanted(self, s: ir.Stmt) -> bool:
        return s in self.setting.relevance.statements

    def touch(self, s: ir.Stmt) -> None:
        self.setting.budget.spend(1)
        placed = [each for each in self.setting.relevance.accesses[s] if self.is_placed(each[0].memory)]
        if effects.synchronises(s):  # its regions outlast it
            placed = [each for each in placed if all(each[0] is not region for region, _ in walk.regions(s))]
        boxes = [self.access(s, region, mode, self.place(s, region.memory)) for region, mode in placed]
        ends = (s.src.memory, s.dst.memory) if isinstance(s, ir.Copy) and not effects.synchronises(s) else ()
        if ends and all(map(self.is_placed, ends)) and self.place(s, ends[0]) == self.place(s, ends[1]):
            if not are_apart(boxes[-2][0], boxes[-1][0], self.conditions):
                raise self.doubt(s, "copy a block onto itself")
        if marks := sum({marks for _, marks in boxes}):
            self.setting.knowledge.happen(self.state, self.thread, marks)

    def is_placed(self, memory: ir.Memory) -> bool:
        return walk.storage(memory) in self.setting.relevance.placed

    def access(self, s: ir.Stmt, region: ir.Region, mode: Mode, place: Place) -> tuple[Box, int]:
        """Check the start of an access, and give its box and its mark."""
        memory, box, marks = region.memory, Box(), 0
        origin: list[Value] = []
        if self.is_placed(memory) and (not isinstance(memory, ir.Tensor) or memory in self.setting.boxed):
            origin = list(map(self.value, region.origin))
            low = tuple(self.terms.exact(at, int64, self.conditions) for at in origin)
            box = Box(low, tuple(map(sums.add, low, region.extents)))
        if self.use(s, place, mode, box) or (isinstance(memory, ir.Tensor) and self.is_placed(memory)):
            axes = tuple(zip(origin, region.extents, strict=False))
            covered = [stripes(at, extent, self.conditions) for at, extent in axes]
            marks = self.setting.knowledge.access(self.state, self.thread, s, place, mode, covered)
            if self.setting.any_core and isinstance(memory, ir.Tensor):
                self.setting.listed.append(TensorAccess(self.thread.program, s, place, mode, axes, self.conditions))
        return box, marks

    def use(self, s: ir.Stmt, place: Place, mode: Mode, box: Box) -> bool:
        """The checks that concern this thread alone. Whether other cores may be writing the place."""
        for flight in self.progress.flights:
            if (
                flight.place == place
                and conflict(flight.mode, mode)
                and not are_apart(flight.box, box, self.conditions)
            ):
                raise self.doubt(s, f"touch what the transfer of {flight.statement.span} is still using")
        if not isinstance(place.storage, ir.Ring):
            return False
        ring = self.ring(place.storage, place.core)
        position = ring.tags.index(place.tag)
        if not ring.written[position]:
            if mode == "write":
                self.state.discrete[place.storage, place.core] = ring.marked(position, True)
            elif self.certain and not walk.bodies(s):
                raise self.doubt(s, f"read a block of `{place.storage.name}` that nothing has written")
        return position >= ring.pushed and place.storage in self.setting.relevance.remote

    # Contents.

    def is_unchanging(self, memory: ir.Memory) -> bool:
        return memory in self.setting.unchanging

    def is_valued(self, memory: ir.Memory) -> bool:
        is_plain = not isinstance(memory, ir.Tensor) and not memory.dtype.is_packed
        return is_plain and walk.storage(memory) in self.setting.relevance.valued

    def carries(self, s: ir.Stmt) -> bool:
        assigned, written = _results(s)
        carried = not isinstance(s, ir.Map) and not self.code.carried.isdisjoint(assigned)
        return carried or any(map(self.is_valued, written))

    def contents(self, place: Place) -> Contents:
        if place not in self.state.contents:
            self.state.contents[place] = contents.unknown(len(place.storage.shape), self.terms)
        return self.state.contents[place]

    def load(self, node: ir.Load, indices: Sequence[Value]) -> Value:
        memory = node.memory
        if isinstance(memory, ir.Tensor):
            if self.is_unchanging(memory):
                return contents.of_tensor(memory, node.pad, indices, ()).element((), node.dtype, self.terms)
        elif self.is_valued(memory) and (place := self.held(memory)) is not None:
            value = self.contents(place).element(indices, node.dtype, self.terms)
            if node.pad is None or self._is_inside(indices, memory.shape):
                return value
            return self.terms.applied(("padded", memory.shape, repr(node.pad)), (value, *indices), limits(node.dtype))
        return self.terms.symbol(limits(node.dtype))

    def _is_inside(self, indices: Sequence[Value], shape: Sequence[int]) -> bool:
        return all(sums.within(self.conditions.bounds(at), (0, n - 1)) for at, n in zip(indices, shape, strict=True))

    def forget_writes(self, s: ir.Stmt) -> None:
        for memory in _results(s)[1]:
            if not isinstance(memory, ir.Tensor) and (place := self.held(memory)) is not None:
                self.state.contents.pop(place, None)

    def write(self, s: ir.Stmt) -> None:
        if not any(map(self.is_valued, walk.writes(s))):
            return
        if self.certain and isinstance(s, ir.Copy):
            self.copy(s.src, self.place(s, s.src.memory), self.origin(s.src), s.dst, self.place(s, s.dst.memory), s.pad)
            return
        if self.certain and isinstance(s, ir.Store) and not isinstance(s.memory, ir.Tensor):
            at = [self.conditions.constant(self.exact(index)) for index in s.indices]
            point = tuple(index for index in at if index is not None)
            if len(point) == len(at) and self._is_inside(point, s.memory.shape):
                place, value = self.place(s, s.memory), self.value(s.value)
                self.state.contents[place] = self.contents(place).with_stored({point: value})
                return
        self.forget_writes(s)

    def map(self, s: ir.Map) -> None:
        """A block that is too large to follow by element may still be a copy of another, or all one value."""
        store, result = walk.defining_store(s), None
        if store and self.certain and self.is_valued(store.memory) and all(s.shape) and not rounds(s):
            source = store.value
            if isinstance(source, ir.Load) and not isinstance(source.memory, ir.Tensor) and len(s.body) == 1:
                if (source.indices, source.memory.shape) == (store.indices, s.shape):
                    result = self.contents(self.place(s, source.memory))
            if result is None and walk.variables(source).isdisjoint(walk.assigned([s])):
                if all(
                    self.is_unchanging(x.memory) or self._is_other(x.memory, store) for x in walk.find(source, ir.Load)
                ):
                    result = contents.uniform(self.value(source), len(s.shape))
        super().map(s)
        if store and result is not None:
            self.state.contents[self.place(s, store.memory)] = result

    def _is_other(self, memory: ir.Memory, store: ir.Store) -> bool:
        return not isinstance(memory, ir.Tensor) and walk.storage(memory) is not walk.storage(store.memory)

    def origin(self, region: ir.Region) -> tuple[Value, ...]:
        return tuple(map(self.exact, region.origin))

    def copy(
        self,
        src: ir.Region,
        source: Place,
        origin: Sequence[Value],
        dst: ir.Region,
        target: Place,
        pad: ir.Const | None = None,
        at: Sequence[Value] | None = None,
    ) -> None:
        """Change what `target` holds. `origin` is the source's, and `at` another thread's destination's."""
        result, rank = None, len(dst.origin)
        if not self.is_valued(dst.memory):
            return
        if not isinstance(src.memory, ir.Tensor):
            result = self.contents(source)
        elif self.is_unchanging(src.memory):
            pad = pad or ex.const(0, src.dtype)
            result = contents.of_tensor(src.memory, pad, [0] * len(origin), range(len(origin)))
        along = dict(zip(dst.axes, src.axes, strict=True))
        corner = [self.conditions.constant(value) for value in (self.origin(dst) if at is None else at)]
        if result is None or None in corner:
            self.state.contents.pop(target, None)
        elif (
            dst.is_whole and src.is_whole and src.memory.shape == dst.memory.shape and src.axes == dst.axes and not pad
        ):
            self.state.contents[target] = result
        elif dst.is_whole and not result.stored:
            self.state.contents[target] = result.window(origin, [along.get(axis) for axis in range(rank)])
        elif math.prod(dst.shape) <= MOST_UNROLLED:
            stored = {}
            for offsets in product(*map(range, dst.shape)):
                reads, writes = dict(zip(src.axes, offsets, strict=True)), dict(zip(dst.axes, offsets, strict=True))
                element = [sums.add(first, reads.get(axis, 0)) for axis, first in enumerate(origin)]
                point = tuple((first or 0) + writes.get(axis, 0) for axis, first in enumerate(corner))
                stored[point] = result.element(element, dst.dtype, self.terms)
            self.setting.budget.spend(len(stored) // 4)
            self.state.contents[target] = self.contents(target).with_stored(stored)
        else:
            self.state.contents.pop(target, None)


def are_apart(a: Box, b: Box, conditions: Conditions) -> bool:
    gaps = (*map(sums.sub, a.low, b.high), *map(sums.sub, b.low, a.high))
    return any(conditions.bounds(gap)[0] >= 0 for gap in gaps)


@lru_cache(maxsize=1024)
def _results(s: ir.Stmt) -> tuple[frozenset[ir.Var], frozenset[ir.Memory]]:
    return frozenset(walk.assigned([s])), frozenset(effects.written([s]))
