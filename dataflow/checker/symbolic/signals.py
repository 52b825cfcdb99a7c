"""Semaphores: each wait must end, and must need every signal that it is then taken to come after.

The rules are simpler and stricter than those of `checker/semaphores.py`. For each thread that waits on a counter, a
state has the value that the thread knows it to have reached, and the signals since.

- A `set` is ordered with all other signals on its counter.
- A signal that could spoil an earlier wait comes after that wait.
- A wait comes after a signal if the others cannot satisfy it. Every later signal must come after that one too, so none
  can stand in for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.states import State
from corelane.dataflow.checker.symbolic.sums import Value
from corelane.dataflow.checker.symbolic.threads import Setting, ThreadView
from corelane.dataflow.checker.unrolling import Iterations
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import Core, Thread

LARGEST_STEP = 1 << 12  # of a counter, so that it takes 2**50 signals to wrap one
_FAR = 1 << 62
_MOST_PENDING = 16  # signals of one thread that a waiter does not know of


class _Signal(NamedTuple):
    sender: Thread
    amount: int | None  # None: it sets
    tag: int


class Signals:
    def __init__(self, setting: Setting, threads: Sequence[Thread]) -> None:
        self.knowledge, launch = setting.knowledge, setting.launch
        self.waiters: defaultdict[tuple[ir.Semaphore, Core], list[Thread]] = defaultdict(list)
        for program in launch.programs if launch.semaphores else ():
            for semaphore, where in _waiting_cores(program, launch.grid).items():
                for thread in threads:
                    if thread.program is program and (setting.any_core or where[thread.core]):
                        self.waiters[semaphore, thread.core].append(thread)
        # The order in which signals land matters to these.
        self.falling = {s.semaphore for s in walk.launch_statements(launch) if not _only_rises(s)}  # type: ignore[union-attr]
        self.marks: defaultdict[tuple[ir.Semaphore, Core, str], int] = defaultdict(int)

    def start(self, state: State) -> None:
        for (semaphore, _), waiters in self.waiters.items():
            state.numbers.update(((semaphore, waiter), semaphore.initial) for waiter in waiters)

    def _mark(self, thread: Thread, semaphore: ir.Semaphore, core: Core, kind: str) -> int:
        mark = self.knowledge.mark(thread, semaphore, core, kind)
        self.marks[semaphore, core, kind] |= mark
        return mark

    def signal(self, view: ThreadView, s: ir.Signal, value: Value, cores: Sequence[Core]) -> list[Thread]:
        """Give the threads that may be waiting for it. The value of an add is a number."""
        state, thread, semaphore = view.state, view.thread, s.semaphore
        cores = [core for core in cores if (semaphore, core) in self.waiters]
        amount = value if s.op == "add" and isinstance(value, int) else None
        if not cores or amount == 0:
            return []
        most = _FAR if amount is None else LARGEST_STEP
        if not sums.within(view.conditions.bounds(value), (-most, most)) or abs(semaphore.initial) > _FAR:
            raise view.doubt(s, f"take `{semaphore.name}` beyond 64 bits")
        kinds = ["set", "eq", *["ge"] * ((amount or -1) < 0), *["add"] * (amount is None)]
        others = (core for core in cores if self.waiters[semaphore, core] != [thread])  # it follows its own waits
        earlier = [*((core, kind) for core in cores for kind in kinds), *((core, "needed") for core in others)]
        if any(state.unaware[thread] & self.marks[semaphore, core, kind] for core, kind in earlier):
            raise view.doubt(s, f"overtake a wait or another signal on `{semaphore.name}`")
        landed = {core: self._mark(thread, semaphore, core, s.op) for core in cores}
        everywhere = sum(landed.values())
        self.knowledge.happen(state, thread, everywhere)
        view.setting.budget.spend(len(cores) // 2)
        for core in cores:
            # A multicast reaches its cores one at a time. If the counter only rises, its start is all that matters.
            elsewhere = everywhere - landed[core] if semaphore in self.falling else 0
            for waiter in self.waiters[semaphore, core]:
                pending = state.discrete.get((semaphore, waiter), ())
                own = [each.tag for each in pending if each.sender is thread]
                if len(own) >= _MOST_PENDING:
                    raise view.doubt(s, f"signal `{semaphore.name}` any number of times before it is waited on")
                signal = _Signal(thread, amount, max(own, default=-1) + 1)
                # Adds may be listed in any order, so states that differ only in that should be one.
                last_set = max((n + 1 for n, each in enumerate(pending) if each.amount is None), default=0)
                adds = sorted((*pending[last_set:], signal), key=lambda each: (each.amount is None, each.sender.number))
                state.discrete[semaphore, waiter] = (*pending[:last_set], *adds)
                state.unaware[semaphore, waiter, signal] = state.unaware[thread] | elsewhere
                if amount is None:
                    state.numbers[semaphore, waiter, signal] = value
                if waiter is thread:
                    self._catch_up(state, semaphore, waiter)
        return [waiter for core in cores for waiter in self.waiters[semaphore, core]]

    def _landing(self, semaphore: ir.Semaphore, core: Core, signal: _Signal) -> int:
        return self.knowledge.mark(signal.sender, semaphore, core, "set" if signal.amount is None else "add")

    def _catch_up(self, state: State, semaphore: ir.Semaphore, waiter: Thread, needed: Sequence[_Signal] = ()) -> None:
        """Fold into the waiter's value the signals that it knows of, and those that its wait needed."""
        key, unaware = (semaphore, waiter), state.unaware[waiter]
        pending: tuple[_Signal, ...] = state.discrete.pop(key, ())
        known = [each in needed or not unaware & self._landing(semaphore, waiter.core, each) for each in pending]
        last_set = max((n for n, each in enumerate(pending) if known[n] and each.amount is None), default=-1)
        left: list[_Signal] = []
        for n, signal in enumerate(pending):
            if n > last_set and (not known[n] or any(each.amount is None for each in left)):
                left.append(signal)
                continue
            del state.unaware[*key, signal]
            if signal.amount is None:
                state.numbers[key] = state.numbers.pop((*key, signal))
            else:
                state.numbers[key] = sums.add(state.numbers[key], signal.amount)
        if left:
            state.discrete[key] = tuple(left)

    def wait(self, view: ThreadView, s: ir.SemaphoreWait) -> bool:
        """Whether it could end."""
        state, thread, semaphore = view.state, view.thread, s.semaphore
        key, equal = (semaphore, thread), s.test == "eq"
        self._catch_up(state, semaphore, thread)
        target, pending = view.value(s.value), state.discrete.get(key, ())
        phases: list[tuple[Value, list[_Signal]]] = [(state.numbers[key], [])]  # each value, and the adds to it
        needed = []
        for signal in pending:
            if signal.amount is None:
                phases.append((state.numbers[*key, signal], []))
                needed = [signal]
            elif signal.amount < 0:
                raise view.doubt(s, f"wait on `{semaphore.name}` while another program lowers it")
            else:
                phases[-1][1].append(signal)
        # The counter is far from wrapping, so a target that is near it has not wrapped either.
        gaps = [view.conditions.bounds(sums.sub(target, value)) for value, _ in phases]
        totals = [sum(each.amount or 0 for each in adds) for _, adds in phases]
        gap = gaps[-1][0]
        if gap != gaps[-1][1] or not all(sums.within(each, (-_FAR // 2, _FAR // 2)) for each in gaps):
            raise view.doubt(s, f"wait for a value that `{semaphore.name}` never has")
        if gap > totals[-1] or (equal and gap < totals[-1]):
            return False
        if any(
            low <= total and (high >= 0 or not equal) for (low, high), total in zip(gaps[:-1], totals, strict=False)
        ):
            raise view.doubt(s, f"see an earlier value of `{semaphore.name}`")
        adds = phases[-1][1]
        for n, signal in enumerate(adds):
            if totals[-1] - sum(each.amount or 0 for each in adds[n:] if each.sender is signal.sender) < gap:
                needed.append(signal)
        self._acquire(state, thread, semaphore, needed)
        self.knowledge.happen(state, thread, self._mark(thread, semaphore, thread.core, s.test))
        self._catch_up(state, semaphore, thread, needed)
        return True

    def _acquire(self, state: State, thread: Thread, semaphore: ir.Semaphore, needed: Sequence[_Signal]) -> None:
        if needed:
            landings = sum({self._landing(semaphore, thread.core, signal) for signal in needed})
            self.marks[semaphore, thread.core, "needed"] |= self.knowledge.remember(state, landings)
            for signal in needed:
                state.unaware[thread] &= state.unaware[semaphore, thread, signal]


def _only_rises(s: ir.Stmt) -> bool:
    if isinstance(s, ir.Signal):
        return s.op == "add" and isinstance(s.value, ir.Const) and s.value.value >= 0
    return not isinstance(s, ir.SemaphoreWait) or s.test == "ge"


@lru_cache(maxsize=16)
def _waiting_cores(program: ir.Program, grid: tuple[int, int]) -> dict[ir.Semaphore, np.ndarray]:
    """For each semaphore that a program waits on, the cores on which it may, going by the branches around its waits."""
    lanes, definitions = Iterations.of_grid(grid), Definitions(program.body)
    lanes.values.update((var, None) for var in walk.find(program.body, ir.Var))
    found: dict[ir.Semaphore, np.ndarray] = {}
    for s, around in walk.nested(program.body):
        if isinstance(s, ir.SemaphoreWait):
            reached = np.ones(lanes.size, bool)
            for outer, side in around:
                if (
                    isinstance(outer, ir.If)
                    and (truth := lanes.evaluate(definitions.expanded(outer.condition))) is not None
                ):
                    reached &= truth != bool(side)
            found[s.semaphore] = found.get(s.semaphore, False) | reached.reshape(grid)
    return found
