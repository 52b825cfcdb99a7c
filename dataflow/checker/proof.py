"""The checker's entry points: a verdict for a kernel without its data, or for one recorded run of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import TypeAlias

from corelane.dataflow import collector, ir, stepping
from corelane.dataflow.checker.analysis import Analysis
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Findings, Inconclusive, Subject
from corelane.dataflow.checker.independence import Independence
from corelane.dataflow.checker.semaphores import Refuted
from corelane.dataflow.checker.summary import Summary
from corelane.dataflow.checker.tensors import Aliases, Coverage, contended, layout
from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import DeadlockError, Error, ProtocolError, RaceError
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import DependsOnData, Event, Incomplete, Thread, TooManyEvents, Trace
from corelane.dataflow.stepping.loose_ends import never_awaited
from corelane.dataflow.stepping.machine import Machine, threads_of
from corelane.dataflow.stepping.translation import Scalars, Stream

_MOST_PASSES = 8
_PROGRESS_STEP = 4096
_LONG = 200_000  # events; without a budget, only a launch longer than this is summarised
_SKIPPED = "This was found while skipping loop iterations that only repeat others, which its counts leave out."

Progress: TypeAlias = Callable[[int, int], None]
"""Is told the events done in a launch, and an estimate of all of them."""


def check(
    kernel: ir.Kernel,
    scalars: Scalars | None = None,
    aliases: Aliases | None = None,
    budget: int | None = None,
    progress: Progress | None = None,
    long: int | None = None,
    symbolic: bool = True,
) -> Verdict:
    """Check every order of a kernel's events, for any contents of its tensors. `scalars` are by name.

    A launch of more than `long` events is summarised if it can be. That proves as much, but warns of less.
    Without `symbolic`, a launch that depends on data is only searched for faults.
    """
    proof = _Proof(kernel, scalars or {}, aliases or {}, budget, progress)
    prove = proof.prove if symbolic else proof.prove_without_data
    long = long if long is not None else _LONG if budget is None else budget // 4
    iterations = Independence(proof.layouts, Budget(budget))  # a budget of its own, lest either check starve the other
    with nullcontext() if budget is None else collector.paused():
        return proof.conclude(
            (partial(prove, launch, long) for launch in kernel.launches),
            (iterations.of_launch(launch, kernel.scalars, proof.scalars) for launch in kernel.launches),
        )


def check_run(trace: Trace, scalars: Scalars | None = None, aliases: Aliases | None = None) -> Verdict:
    """Check every order of the events of one run, with the branches and addresses that its data gave."""
    proof = _Proof(trace.kernel, scalars or {}, aliases or {}, None, None)

    def prove(launch: ir.Launch, events: list[Event]) -> None:
        threads = threads_of(launch)
        own: list[list[Event]] = [[] for _ in threads]
        for event in events:
            own[event.thread.number].append(event)
        proof.step(Subject(launch, threads, lambda: list(map(_again, own, threads))), len(events))

    launches = (
        partial(prove, launch, events) for launch, events in zip(trace.kernel.launches, trace.launches, strict=True)
    )
    return proof.conclude(launches, map(Independence(proof.layouts, Budget(None)).of_event, trace))


def _again(events: list[Event], thread: Thread) -> Stream:
    return (Event(e.kind, e.statement, thread, e.accesses, e.value, e.cores) for e in events)


class _Proof:
    """What the launches of one kernel have in common: the budget, the tensors, and what has been found."""

    def __init__(
        self, kernel: ir.Kernel, scalars: Scalars, aliases: Aliases, budget: int | None, progress: Progress | None
    ) -> None:
        self.kernel, self.scalars, self.budget, self.progress = kernel, scalars, Budget(budget), progress
        self.layouts = {tensor: layout(tensor, scalars, aliases) for tensor in kernel.tensors}
        self.coverage = Coverage(kernel, self.layouts)
        self.symbolic_budget = Budget(budget)  # its own, since stepping may have used up the other
        self.summarised = False
        self.wants_data = False  # whether the launch in hand has a doubt about its data
        self.complete = True  # whether every launch was followed to its end
        self.reason = ""
        self.over_budget = False
        self.warnings: list[str] = []

    def conclude(self, launches: Iterable[Callable[[], None]], maps: Iterable[str]) -> Verdict:
        """Prove each launch, and then go through the doubts about the Maps' iterations."""
        written = walk.written_tensors(*self.kernel.launches)
        flagged = tuple(tensor.name for tensor in self.kernel.tensors if tensor.overlapping and tensor in written)
        try:
            self._prove_each(launches)
            with self._within_budget():
                for doubt in maps:
                    self.reason = self.reason or doubt
        except Error as error:
            return Verdict(self.kernel.name, "faulty", error=error.with_traceback(None), overlapping=flagged)
        return Verdict(
            self.kernel.name,
            "not proved" if self.reason else "proved",
            self.reason,
            warnings=(*self.warnings, *(self.coverage.warnings() if self.complete else ())),
            overlapping=flagged,
            events=self.budget.stepped + self.symbolic_budget.stepped,
            summarised=self.summarised,
            over_budget=self.over_budget,
        )

    def _prove_each(self, launches: Iterable[Callable[[], None]]) -> None:
        with self._within_budget():
            for prove in launches:
                try:
                    prove()
                except DependsOnData as stop:
                    self.reason, self.complete = self.reason or str(stop), False
            return
        self.complete = False

    @contextmanager
    def _within_budget(self) -> Iterator[None]:
        try:
            yield
        except TooManyEvents:
            if not self.reason:
                self.reason = f"it takes more than the budget of {self.budget.total:,} events"
                self.over_budget = True

    def prove(self, launch: ir.Launch, long: int) -> None:
        """Stepping finds the faults. Where data or the budget stops it, a proof with symbols may still succeed."""
        earlier, self.reason, self.wants_data = self.reason, "", False
        try:
            try:
                self.prove_without_data(launch, long)
            except Incomplete as stop:
                self.complete = False
                if self.wants_data or isinstance(stop, DependsOnData):
                    self.reason, self.wants_data = self.reason or str(stop), True
                elif earlier or self.reason or self.doubt_with_symbols(launch, unrolling=False):
                    raise
            if self.wants_data and not earlier:
                doubt = self.doubt_with_symbols(launch, unrolling=True)
                self.reason = doubt and f"{self.reason}, and {doubt}"
        finally:
            self.reason = earlier or self.reason

    def doubt_with_symbols(self, launch: ir.Launch, unrolling: bool) -> str:
        from corelane.dataflow.checker.symbolic.attempts import Attempts

        try:
            Attempts(self.kernel, launch, self.scalars, self.layouts, self.symbolic_budget).prove(unrolling)
        except Inconclusive as doubt:
            return str(doubt)
        except TooManyEvents:
            self.over_budget = True
            return f"following that takes more than the budget of {self.budget.total:,} events"
        self.summarised = True
        return ""

    def prove_without_data(self, launch: ir.Launch, long: int) -> None:
        tensors = contended(launch, self.layouts)
        streams = partial(stepping.streams, self.kernel, scalars=self.scalars, tensors=tensors)
        cores = launch.grid[0] * launch.grid[1]
        first_core = [Thread(number, (0, 0), program) for number, program in enumerate(launch.programs)]
        estimate = cores * _count(streams(first_core), long // cores + 1)
        fault = None
        if estimate > long:
            try:
                if self.summarise(launch):
                    return
            except Error as error:  # stepping every event tells it better, if that gets so far
                fault = error
                self.budget.left = _LONG if self.budget.left is None else self.budget.left
            if self.progress is not None:
                estimate = cores * _count(streams(first_core), 5 * _LONG)
        reason = self.reason
        try:
            self.budget.spend(cores * len(launch.programs) // 2)
            threads = threads_of(launch)
            self.step(Subject(launch, threads, partial(streams, threads)), estimate)
        except DependsOnData:  # a summary does not care which way a branch goes, if both leave the rings alike
            if estimate > long or not self.summarise(launch):
                raise
            self.reason, self.wants_data = reason, False
        except TooManyEvents:
            if fault is None:
                raise
            fault.hint = f"{fault.hint}\n{_SKIPPED}".strip()
            raise fault from None

    def summarise(self, launch: ir.Launch) -> bool:
        """Whether a summary proves the launch. It raises the faults that it finds."""
        summary = Summary(self.kernel, launch, self.scalars, self.layouts, self.coverage, self.budget)
        try:
            self.warnings += summary.prove()
        except (Inconclusive, Incomplete):
            return False
        self.summarised = True
        return True

    def step(self, subject: Subject, estimate: int) -> None:
        """Analyse every event of a launch, again and again until no claim about a semaphore is refuted."""
        refuted: Refuted = set()
        for _ in range(_MOST_PASSES):
            before = len(refuted)
            with self.budget.metering(Machine(subject.launch, subject.threads, subject.streams())) as machine:
                findings = Findings(subject, machine.limit)
                try:
                    analysis = Analysis(machine, findings, self.layouts, self.coverage, refuted)
                    analysis.feed(self._reporting(machine.run(), estimate))
                    analysis.finish()
                except (DeadlockError, ProtocolError, RaceError) as error:
                    error.hint = "\n".join(filter(None, (error.hint, *never_awaited(subject.launch))))
                    raise
                finally:
                    self.reason = self.reason or findings.reason
                    self.wants_data = self.wants_data or findings.wants_data
            if len(refuted) == before:
                break
        else:
            self.reason = self.reason or "its semaphore waits can pair with too many different signals"
        self.warnings += findings.warnings.values()

    def _reporting(self, events: Iterator[Event], estimate: int) -> Iterator[Event]:
        def report(progress: Progress) -> Iterator[Event]:
            for event in events:
                if not event.index % _PROGRESS_STEP:
                    progress(event.index, max(estimate, event.index))
                yield event

        return events if self.progress is None else report(self.progress)


def _count(streams: list[Stream], most: int) -> int:
    """The events in some streams, counting no further than `most` in each."""
    count = 0
    for stream in streams:
        try:
            for _ in islice(stream, most):
                count += 1
        except (Error, Incomplete):
            continue
    return count
