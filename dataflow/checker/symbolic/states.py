"""The abstract state of some cores, and the join of several: anti-unification of their values.

    n = 0, popped = 0, sent = 3
    n = 1, popped = 2, sent = 3      ->      n = k, popped = 2 * k, sent = 3, for any k >= 0

Values that differ between the states in step get one symbol between them, which is how threads go on agreeing.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from corelane.dataflow.checker.symbolic import contents, sums
from corelane.dataflow.checker.symbolic.conditions import Conditions
from corelane.dataflow.checker.symbolic.contents import Contents
from corelane.dataflow.checker.symbolic.sums import UNBOUNDED, Bounds, Sum, Value
from corelane.dataflow.checker.symbolic.terms import Terms
from corelane.dataflow.ir.walk import Mode
from corelane.dataflow.stepping.events import Core, Rectangle

FOLDED = -1  # in place of the iteration of a loop whose iterations are not told apart
_THRESHOLDS = (1 << 31) - 1, (1 << 63) - 1, math.inf  # that a growing bound is widened to


class Place(NamedTuple):
    """One block of a ring, a buffer, or the memory of some tensors."""

    storage: Any
    core: Core | None = None
    tag: int = 0  # tells the blocks that are in a ring at one time apart


class Box(NamedTuple):
    """With no axes, it is the whole memory."""

    low: tuple[Value, ...] = ()
    high: tuple[Value, ...] = ()  # just outside


class Flight(NamedTuple):
    """One end of a transfer that has not been waited for."""

    statement: Any
    place: Place
    mode: Mode
    unmet: tuple[Core, ...]  # of a send or receive: the cores whose partners have yet to start
    tag: int  # tells a thread's sends and receives apart
    box: Box
    marks: int  # see `knowledge`


@dataclass(slots=True, eq=False)
class Progress:
    """Where one thread stands. States share it, until one of them moves the thread on."""

    values: dict[Hashable, Value]  # a slot's is its block's position in the ring, counted from the oldest
    at: int = 0  # its next instruction
    iterations: tuple[int, ...] = ()  # of each For around that
    flights: tuple[Flight, ...] = ()
    group: Rectangle | None = None  # of the shared load that it waits in
    question: tuple[Value, ...] | None = None  # what it has stopped to have decided
    key: Hashable = None  # all but its values, set once it has stopped
    position: tuple[int, ...] = ()  # rises as it goes on, except from one iteration of a folded loop to the next

    def copy(self) -> Progress:
        return Progress(dict(self.values), self.at, self.iterations, self.flights, self.group)


@dataclass(slots=True, eq=False)
class State:
    threads: list[Progress]
    conditions: Conditions
    discrete: dict[Hashable, Any] = field(default_factory=dict)  # rings and semaphores; states that differ never join
    numbers: dict[Hashable, Value] = field(default_factory=dict)  # their counts
    contents: dict[Place, Contents] = field(default_factory=dict)  # what is missing is not known
    unaware: dict[Hashable, int] = field(default_factory=dict)  # see `knowledge`
    moved: set[int] = field(default_factory=set)  # the threads whose progress is its own

    def copy(self, conditions: Conditions) -> State:
        parts = self.discrete, self.numbers, self.contents, self.unaware
        return State(list(self.threads), conditions, *map(dict, parts))  # type: ignore[arg-type]

    def edit(self, thread: int) -> Progress:
        if thread not in self.moved:
            self.moved.add(thread)
            shared = self.threads[thread]
            self.threads[thread] = shared.copy()
            self.threads[thread].question = shared.question
        return self.threads[thread]

    def key(self) -> Hashable:
        return tuple([thread.key for thread in self.threads]), frozenset(self.discrete.items())

    def drop_idle_conditions(self) -> None:
        """Those on symbols that nothing holds any more."""
        values = [*self.numbers.values(), *(value for each in self.threads for value in each.values.values())]
        values += [value for each in self.contents.values() for value in (*each.origin, *each.stored.values())]
        values += [value for each in self.threads for f in each.flights for value in (*f.box.low, *f.box.high)]
        held = {symbol for value in values if isinstance(value, Sum) for symbol in sums.symbols_of(value)}
        known = self.conditions.known.items()
        self.conditions = Conditions({terms: ends for terms, ends in known if sums.symbols_of(Sum(terms, 0)) <= held})


Outline: TypeAlias = list[Hashable]
"""All of a join but its new symbols. If one more state leaves this as it was, the join covers that state already."""


def joined(states: Sequence[State], terms: Terms, widening: bool) -> tuple[State, Outline]:
    """A state that covers these, which have one key. With `widening`, a bound of the first that grows jumps ahead."""
    join = _Join(states, terms, widening)
    return join.state(), join.outline


class _Join:
    def __init__(self, states: Sequence[State], terms: Terms, widening: bool) -> None:
        self.states, self.terms, self.widening = states, terms, widening
        self.symbols: dict[tuple[Value, ...], tuple[int, Value]] = {}  # by the differences that each stands for
        self.known: dict[sums.Multiples, Bounds] = {}
        self.outline: Outline = []

    def state(self) -> State:
        first = self.states[0]
        for multiples in first.conditions.known:
            self.bound(Sum(multiples, 0), [Sum(multiples, 0)] * len(self.states))
        threads = [self.thread(n, each) for n, each in enumerate(zip(*(s.threads for s in self.states), strict=True))]
        numbers = self.values(None, [state.numbers for state in self.states])
        held = {}
        for place in first.contents:
            alternatives = [state.contents[place] for state in self.states if place in state.contents]
            if len(alternatives) < len(self.states):
                self.outline.append(place)
            elif all(each is alternatives[0] for each in alternatives):
                held[place] = alternatives[0]
            else:
                held[place] = contents.joined(alternatives, place.storage.dtype, self.terms, partial(self.value, place))
        unaware = first.unaware
        for state in self.states[1:]:
            unaware = {holder: marks | state.unaware.get(holder, -1) for holder, marks in unaware.items()}
        self.outline.append(tuple(unaware.values()))
        return State(threads, Conditions(self.known), dict(first.discrete), numbers, held, dict(unaware))

    def thread(self, number: int, alternatives: Sequence[Progress]) -> Progress:
        first = alternatives[0]
        if all(each is first for each in alternatives):
            return first
        flights = []
        for n, same in enumerate(zip(*(each.flights for each in alternatives), strict=True)):
            ends = zip(*((*flight.box.low, *flight.box.high) for flight in same), strict=True)
            both = tuple(self.value((number, n), axis, values) for axis, values in enumerate(ends))
            marks = 0
            for flight in same:
                marks |= flight.marks
            if marks != same[0].marks:
                self.outline.append((number, n, marks))
            flights.append(same[0]._replace(box=Box(both[: len(both) // 2], both[len(both) // 2 :]), marks=marks))
        values = self.values(number, [each.values for each in alternatives])
        question = first.question if first.question is None or values == first.values else ()
        return replace(first, values=values, flights=tuple(flights), question=question)

    def values(self, owner: Hashable, tables: Sequence[dict[Hashable, Value]]) -> dict[Hashable, Value]:
        found = {}
        for name in tables[0]:
            if all(name in table for table in tables):
                found[name] = self.value(owner, name, [table[name] for table in tables])
            else:
                self.outline.append((owner, name))
        return found

    def value(self, owner: Hashable, name: Hashable, values: Sequence[Value]) -> Value:
        first = values[0]
        if name == "unknown":
            self.outline.append((owner, name))
        if all(value == first for value in values):
            return first
        differences = [sums.parts(sums.sub(value, first)) for value in values]
        factors = [n for multiples, offset in differences for n in (*(n for _, n in multiples), offset) if n]
        scale = math.gcd(*factors) * (1 if factors[0] > 0 else -1)
        steps = tuple(
            sums.summed(tuple((a, n // scale) for a, n in terms), rest // scale) for terms, rest in differences
        )
        is_new = steps not in self.symbols
        if is_new:
            bounds = self.bounds(steps)
            self.symbols[steps] = len(self.symbols), self.terms.symbol(bounds)
            self.outline.append(bounds)
        number, symbol = self.symbols[steps]
        self.outline.append((owner, name, number, scale))
        result = sums.add(first, symbol, scale)
        if is_new and not self.widening and isinstance(first, Sum):
            self.bound(result, values)
        return result

    def bounds(self, values: Sequence[Value]) -> Bounds:
        """Of something that is each of the values in its state."""
        first, *others = (state.conditions.bounds(value) for state, value in zip(self.states, values, strict=True))
        low, high = min(each[0] for each in (first, *others)), max(each[1] for each in (first, *others))
        if self.widening:
            low = low if low == first[0] else next(-most for most in _THRESHOLDS if -most <= low)
            high = high if high == first[1] else next(most for most in _THRESHOLDS if high <= most)
        return low, high

    def bound(self, value: Value, values: Sequence[Value]) -> None:
        bounds = self.bounds(values)
        self.outline.append(bounds)
        if isinstance(value, Sum) and not sums.within(Conditions({}).bounds(value), bounds):
            multiples, factor = sums.primitive(value)
            self.known[multiples] = sums.common(
                self.known.get(multiples, UNBOUNDED), sums.shrunk(bounds, factor, value.offset)
            )
