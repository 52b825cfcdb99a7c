"""Happens-before, in a form that can be joined: for each thread, the events that it does not know to be over.

An event is a bit, called its mark, which stands for every time that it has happened so far. Besides the threads, each
block, free slot, signal and offer on its way holds the marks that its sender was unaware of. A holder that is missing
knows nothing. Acquiring is AND, and a join is OR.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.conditions import Conditions
from corelane.dataflow.checker.symbolic.states import Place, State
from corelane.dataflow.checker.symbolic.sums import Sum, Value
from corelane.dataflow.ir.dtypes import int64
from corelane.dataflow.ir.walk import Mode
from corelane.dataflow.stepping.events import Thread

_HOLDERS_PER_EVENT = 256
_COMPARISONS_PER_EVENT = 32

Stripes: TypeAlias = tuple[tuple[int, int, int], ...]
"""Ways to bound some indices, each a period (0 if it does not repeat), a start and a width."""


def stripes(origin: Value, extent: int, conditions: Conditions) -> Stripes:
    """Of a box along one axis. Its origin may wrap."""
    low, high = conditions.bounds(origin)
    wraps = not sums.within((low, high), int64.limits)
    found = [] if wraps else [(0, low, high - low + extent)]
    multiples, offset = sums.parts(conditions.settled(origin))
    rising = sorted(multiples, key=lambda item: abs(item[1]))
    for n in range(len(rising)):
        period = math.gcd(sums.stride(Sum(tuple(rising[n:]), 0)), wraps << 64)
        low, high = conditions.bounds(sums.summed(tuple(item for item in multiples if item in rising[:n]), offset))
        if high - low + extent < period:
            found.append((period, low % period, high - low + extent))
    return tuple(found)


def are_disjoint(ours: Stripes, theirs: Stripes) -> bool:
    for period, start, width in ours:
        for other_period, other_start, other_width in theirs:
            ahead, both = other_start - start, math.gcd(period, other_period)
            if (width <= ahead % both <= both - other_width) if both else not -other_width < ahead < width:
                return True
    return False


def conflict(a: Mode, b: Mode) -> bool:
    return a != b or a == "write"


@dataclass(slots=True, eq=False)
class _Access:
    thread: Thread
    statement: ir.Stmt
    mode: Mode
    axes: Sequence[Stripes]
    mark: int
    rivals: int = 0  # the marks of other threads' accesses that must be over before it


class Knowledge:
    """The marks of one launch. Threads of different `together` never meet in a state, so nothing orders them."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.together: set[Thread] = set()
        self._marks: dict[Hashable, int] = {}
        self._accesses: dict[Hashable, _Access] = {}
        self._at: defaultdict[Place, list[_Access]] = defaultdict(list)
        self.writes: defaultdict[Place, int] = defaultdict(int)  # the marks of all that may write a place

    def mark(self, *event: Hashable) -> int:
        """The bit above it is spare, for `remember`."""
        return self._marks.setdefault(event, 1 << 2 * len(self._marks))

    def remember(self, state: State, marks: int) -> int:
        """Marks that stand for these events as they have happened so far, whatever happens later."""
        self.budget.spend(len(state.unaware) // _HOLDERS_PER_EVENT)
        state.unaware = {holder: unaware | (unaware & marks) << 1 for holder, unaware in state.unaware.items()}
        return marks << 1

    def begin(self, state: State, marks: int) -> None:
        """Nobody knows that these events are over."""
        self.budget.spend(len(state.unaware) // _HOLDERS_PER_EVENT)
        state.unaware = {holder: unaware | marks for holder, unaware in state.unaware.items()}

    def happen(self, state: State, thread: Thread, marks: int) -> None:
        """Only this thread does."""
        self.begin(state, marks)
        state.unaware[thread] &= ~marks

    def access(
        self, state: State, thread: Thread, s: ir.Stmt, place: Place, mode: Mode, axes: Sequence[Stripes]
    ) -> int:
        """Show that the accesses that conflict with this one are over, and give its mark."""
        access = self.note(thread, s, place, mode, axes)
        if unordered := state.unaware[thread] & access.rivals:
            raise _may_race(next(other for other in self._at[place] if other.mark & unordered), access)
        return access.mark

    def note(self, thread: Thread, s: ir.Stmt, place: Place, mode: Mode, axes: Sequence[Stripes]) -> _Access:
        key = thread, s, place, mode, *axes
        if (access := self._accesses.get(key)) is None:
            access = self._accesses[key] = _Access(thread, s, mode, axes, self.mark(key))
            self._find_rivals(access, place)
        return access

    def _find_rivals(self, access: _Access, place: Place) -> None:
        self.budget.spend(len(self._at[place]) // _COMPARISONS_PER_EVENT)
        for other in self._at[place]:
            if other.thread is not access.thread and conflict(other.mode, access.mode):
                if not any(map(are_disjoint, other.axes, access.axes)):
                    if other.thread not in self.together:
                        raise _may_race(other, access)
                    other.rivals |= access.mark
                    access.rivals |= other.mark
        self._at[place].append(access)
        if access.mode != "read":
            self.writes[place] |= access.mark


def _may_race(earlier: _Access, later: _Access) -> Inconclusive:
    spans = " and ".join(dict.fromkeys(str(each.statement.span) for each in (earlier, later)))
    who = " and ".join(f"`{each.thread.program.name}` on core {each.thread.core}" for each in (earlier, later))
    return Inconclusive(f"{who} may touch the same elements at {spans}")
