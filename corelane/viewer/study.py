"""Gathers what there is to show of one call of a kernel: its verdict, its timing and the advice."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import ArgumentError, DeadlockError, Error
from corelane.dataflow.ir.stages import StageId
from corelane.dataflow.passes.capacity import fullest_memory
from corelane.dataflow.passes.lists import TIDY
from corelane.dataflow.passes.manager import PassContext, run_passes
from corelane.dataflow.stepping import named_scalars, steps
from corelane.dataflow.stepping.events import DependsOnData, Incomplete, Site, TooManyEvents, Trace
from corelane.dataflow.timing.advice import Advice, advise
from corelane.dataflow.timing.breakdown import Breakdown
from corelane.dataflow.timing.prediction import EVENTS, Prediction, Stage
from corelane.runtime.driver import verdicts
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.driver.predictions import data_loop, predict
from corelane.runtime.memory.tensors import layout_of
from corelane.viewer.journeys import Journeys
from corelane.viewer.stages import FusedStage, stages_of
from corelane.viewer.values import Appearance, first_appearances

_CHECKED_EVENTS = 400_000
_SUMMARISED_FROM = 20_000
# The most that is interpreted unasked, for its values.
_FEW_EVENTS, _FEW_ELEMENTS, _FEW_OPERATIONS = 10_000, 1 << 21, 30_000_000


class Study:
    """It looks at the tensors only while it is being made, so they may change afterwards."""

    def __init__(self, launch: Invocation, events: int = EVENTS) -> None:
        self.compiled, self.kernel, self.mesh = launch.compiled, launch.compiled.kernel, launch.compiled.mesh
        self.scalars = named_scalars(self.kernel, launch.scalars)
        self.fidelity = self.compiled.settings.options.get("fidelity")
        self.notes: list[str] = []
        self.ranking: list[tuple[str, float]] = []  # mappings with their cycles, if they were asked for
        aliases = verdicts.aliases_of(self.kernel, launch)
        self._trace: Trace | None = None
        self.verdict: Verdict = check(self.kernel, self.scalars, aliases, _CHECKED_EVENTS, long=_SUMMARISED_FROM)
        try:
            self.prediction = self._predict(events)
        except DependsOnData as reason:
            run, self._trace = verdicts.checked_run(self.kernel, launch)
            self.verdict = self.verdict if run.error is None else run
            self.notes.append(f"This is one run, with the call's data, because {reason}.")
            self.prediction = self._predict(events)
        except Error as error:  # a fault beyond the checker's budget
            if isinstance(error, ArgumentError):
                raise
            self.verdict = Verdict(self.kernel.name, "faulty", error=error.with_traceback(None))
            self.prediction = self._predict(events)
        self.verdict = self.compiled.with_warnings(self.verdict)
        self.memory = fullest_memory(self.compiled.on_chip, self.mesh)
        self.appearances: list[Appearance] = []
        if self._is_small(launch) and self._follow_loops(launch, events):
            self.look_at_values(launch)

    def _follow_loops(self, launch: Invocation, events: int) -> bool:
        """Time a run instead, if data decides a loop's length. False if that run turns out to be long."""
        if self._trace is None and self.verdict.error is None and (loop := data_loop(self.kernel)):
            try:
                _, self._trace = verdicts.checked_run(self.kernel, launch, _FEW_EVENTS)
            except TooManyEvents:
                return False
            if self._trace is not None:
                self.notes.append(f"This is one run, with the call's data, because it decides the loop at {loop.span}.")
                self.prediction = self._predict(events)
        return True

    def look_at_values(self, launch: Invocation) -> None:
        """Interpret a launch on copies, to find its bad indices and where its NaNs begin, unless some are known."""
        if self.verdict.error is None and not self.appearances:
            copies = partial(verdicts.copies, self.kernel, launch.tensors, verdicts.aliases_of(self.kernel, launch))
            try:
                self.appearances += first_appearances(self.kernel, copies, named_scalars(self.kernel, launch.scalars))
            except Error as error:
                self.blame(error.with_traceback(None))

    def blame(self, error: Error) -> None:
        """Take on a fault that only running the kernel showed, such as a bad index, if its parties are the kernel's."""
        programs = {program.name for launch in self.kernel.launches for program in launch.programs}
        if self.verdict.error is None and any(site.event.program.name in programs for site in error.sites):
            self.verdict = Verdict(self.kernel.name, "faulty", error=error)
            self.notes.append(
                "The fault showed only in a run. The timeline is that of a run without it, and marks the first time "
                "that the core reaches its line."
            )

    def _is_small(self, launch: Invocation) -> bool:
        prediction = self.prediction
        events = sum(len(stage.schedule.events) for stage in prediction.stages)
        elements = sum(math.prod(layout_of(tensor).shape) for tensor in launch.tensors)
        operations = prediction.work.vector + prediction.work.matrix / 64
        is_within = events <= _FEW_EVENTS and elements <= _FEW_ELEMENTS and operations <= _FEW_OPERATIONS
        return is_within and not prediction.is_extrapolated

    def _predict(self, events: int) -> Prediction:
        timed = partial(predict, self.kernel, self.mesh, self.scalars, fidelity=self.fidelity)
        try:
            return timed(events=events, trace=self._trace, faulty=self.verdict.error is not None)
        except TooManyEvents as reason:
            message = f"`{self.kernel.name}` is too long to be timed, or never ends: {reason}"
            raise ArgumentError(message, self.kernel.span, "View it with smaller tensors.") from None

    def rank_mappings(self) -> None:
        """Time the best few ways to place a tile program on the cores. An explicit kernel has no others."""
        derivation = getattr(self.compiled.sources, "derivation", None)
        if derivation is None or self._trace is not None:
            self.notes.append("It has no mappings to rank: only a tile program with data-independent control has.")
            return
        self.ranking = []
        for number, one in enumerate(derivation.candidates(), 1):
            kernel = run_passes(one.kernel, TIDY, PassContext())
            timed = predict(kernel, one.mesh, self.scalars, fidelity=self.fidelity, events=EVENTS // 2)
            self.ranking.append((f'{one.summary}; mapping={{"candidate": {number}}}', timed.cycles))

    @cached_property
    def trials(self) -> tuple[list[Advice], int]:
        """The changes that helped, and how many were tried. A recorded run cannot be replayed with changes."""
        if self.verdict.error is not None or self._trace is not None:
            return [], 0
        return advise(self.prediction, self.scalars)

    @cached_property
    def scenes(self) -> list[Scene]:
        return [Scene(self, number, stage) for number, stage in enumerate(self.prediction.stages)]


@dataclass(frozen=True, eq=False)
class Scene:
    """One launch of a study."""

    study: Study
    number: int
    stage: Stage

    @property
    def launch(self) -> ir.Launch:
        return self.stage.schedule.launch

    @property
    def title(self) -> str:
        kernel = self.study.kernel
        return kernel.name + (f", launch {self.number + 1} of {len(kernel.launches)}" if kernel.launches[1:] else "")

    @cached_property
    def breakdown(self) -> Breakdown:
        return Breakdown(self.stage.schedule)

    @cached_property
    def fused(self) -> dict[StageId, FusedStage]:
        return stages_of(self.launch, self.breakdown.critical_path)

    @cached_property
    def journeys(self) -> Journeys:
        return Journeys(self.stage.schedule, self.study.mesh.multicast)

    @cached_property
    def sites(self) -> Sequence[Site]:
        """The parties to the fault, if it is in this launch. A target's programs are known by their names."""
        error, names = self.study.verdict.error, {program.name for program in self.launch.programs}
        return [site for site in (error.sites if error else ()) if site.event.program.name in names]

    @cached_property
    def stuck(self) -> Sequence[Site] | None:
        """The programs that block for good in the order that is shown. None if a fault cuts that order short."""
        error = self.study.verdict.error
        if error is None or (self.sites and isinstance(error, DeadlockError)):
            return self.sites
        try:
            deque(steps(self.study.kernel, self.launch, self.study.scalars, _CHECKED_EVENTS), 0)
        except DeadlockError as deadlock:
            return deadlock.sites
        except (Error, Incomplete):
            return None
        return ()

    @property
    def culprits(self) -> Sequence[Site]:
        """The parties, without the programs that are merely blocked by them."""
        error = self.study.verdict.error
        return self.sites[: error.cycle] if error and error.cycle else self.sites
