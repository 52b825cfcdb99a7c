"""The ways to explore a launch, from the cheapest to the most exact."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from corelane.dataflow import ir, stepping
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.checker.sharing import check_shared_loads
from corelane.dataflow.checker.summary import Summary
from corelane.dataflow.checker.symbolic.code import Relevance
from corelane.dataflow.checker.symbolic.exploration import Exploration
from corelane.dataflow.checker.symbolic.knowledge import Knowledge, stripes
from corelane.dataflow.checker.symbolic.sums import Value
from corelane.dataflow.checker.symbolic.terms import limits
from corelane.dataflow.checker.symbolic.threads import Setting
from corelane.dataflow.checker.tensors import ByteLayout, Coverage, contended
from corelane.dataflow.errors import Error
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.stepping.events import Incomplete, Thread, TooManyEvents
from corelane.dataflow.stepping.machine import threads_of
from corelane.dataflow.stepping.translation import Scalars

_MOST_STEPS = 400_000  # of one attempt, where there is no budget: an exploration need not end
_FOLDED_STEPS = 2000  # for each thread, after which folding is taken to have failed


class Attempts:
    def __init__(
        self,
        kernel: ir.Kernel,
        launch: ir.Launch,
        scalars: Scalars,
        layouts: Mapping[ir.Tensor, ByteLayout],
        budget: Budget,
    ) -> None:
        self.kernel, self.launch, self.scalars, self.layouts, self.budget = kernel, launch, scalars, layouts, budget
        self.tensors = contended(launch, layouts)
        # A verdict is kept for all values of the other scalars.
        inputs = (stepping.translated(p, kernel.scalars, False, self.tensors).inputs for p in launch.programs)
        self.steering = frozenset().union(*inputs)

    def prove(self, unrolling: bool = True) -> None:
        """Raise Inconclusive, with the doubt of the most exact attempt, unless one of them succeeds.

        With `unrolling`, the last attempt follows each iteration of the loops whose counts are known.
        """
        everything = list(walk.launch_statements(self.launch))
        if any(isinstance(s, ir.SharedLoad) and s.src.memory in self.tensors for s in everything):
            raise Inconclusive("a shared load reads what the launch writes")
        alone = not any(map(walk.communicates, everything)) and self._shared_loads_meet()
        tensors = frozenset() if self._tensors_are_apart() else self.tensors
        relevance, doubt = Relevance(self.launch, tensors), Inconclusive("its states are too many to follow")
        for folding, any_core in [(True, True)] * alone + [(True, False)] + [(False, False)] * unrolling:
            threads = len(self.launch.programs) * (1 if any_core else self.launch.grid[0] * self.launch.grid[1])
            most = min(_MOST_STEPS, _FOLDED_STEPS * max(threads, 8)) if folding else _MOST_STEPS
            budget = Budget(allowed := most if self.budget.left is None else min(most, self.budget.left))
            try:
                self._explore(Setting(self.launch, self.layouts, relevance, budget, alone, folding, any_core))
                return
            except Inconclusive as found:
                doubt = found
            except TooManyEvents:
                if allowed < most:
                    raise
            finally:
                spent = allowed - max(budget.left or 0, 0)
                self.budget.stepped += spent
                self.budget.spend(spent)
        raise doubt

    def _explore(self, setting: Setting) -> None:
        terms, threads, any_core = setting.terms, threads_of(self.launch), setting.any_core
        scalars: dict[Hashable, Value] = {
            var: terms.constant(ir.Const(self.scalars[var.name], var.dtype))
            if var.name in self.steering
            else terms.symbol(limits(var.dtype))
            for var in self.kernel.scalars
        }
        anywhere = [terms.symbol((0, size - 1)) for size in self.launch.grid]
        size = len(self.launch.programs) if setting.alone else len(threads)
        for first in range(0, size if any_core else len(threads), size):
            together: list[Thread] = [replace(each, number=n) for n, each in enumerate(threads[first : first + size])]
            inputs = [{**scalars, **dict(zip(HERE, anywhere if any_core else t.core, strict=True))} for t in together]
            Exploration(setting, together).prove(inputs)
        if setting.listed:
            self._compare_cores(setting, threads, anywhere)

    def _compare_cores(self, setting: Setting, threads: Sequence[Thread], indices: Sequence[Value]) -> None:
        """Show that no two cores touch the same elements, from the accesses of one whose indices were symbols."""
        knowledge = Knowledge(setting.budget)
        for _, on_core in groupby(threads, lambda thread: thread.core):
            knowledge.together = set(on_core)
            for thread in sorted(knowledge.together, key=lambda thread: thread.number):
                for access in (each for each in setting.listed if each.program is thread.program):
                    setting.budget.spend(1)
                    (row, column), here = thread.core, access.conditions
                    if (there := here.given(indices[0], row, row)) and (
                        there := there.given(indices[1], column, column)
                    ):
                        axes = [stripes(origin, extent, there) for origin, extent in access.axes]
                        knowledge.note(thread, access.statement, access.place, access.mode, axes)

    def _shared_loads_meet(self) -> bool:
        """Whether the cores agree on their shared loads whatever the data, in an order that holds none up for good."""
        if sum(bool(walk.find(program.body, ir.SharedLoad)) for program in self.launch.programs) > 1:
            return False
        try:
            check_shared_loads(self.launch, self.kernel.scalars, self.scalars, self.budget, in_order=True)
        except Inconclusive:
            return False
        return True

    def _tensors_are_apart(self) -> bool:
        """Whether the accesses to written tensors can be listed without data, and need no ordering."""
        if walk.find([program.body for program in self.launch.programs], ir.SlotNumber):
            return False
        coverage = Coverage(self.kernel, self.layouts)
        try:
            Summary(self.kernel, self.launch, self.scalars, self.layouts, coverage, self.budget).keep_apart(
                self.tensors
            )
        except TooManyEvents:
            raise
        except (Inconclusive, Incomplete, Error):
            return False
        return True
