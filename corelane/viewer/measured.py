"""A study whose times come from a run with time stamps, and not from the model."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from corelane.dataflow import collector
from corelane.dataflow.errors import Span
from corelane.dataflow.stepping.wording import count
from corelane.dataflow.timing.breakdown import BUSY, Breakdown
from corelane.dataflow.timing.prediction import EVENTS, Stage
from corelane.dataflow.timing.roofline import roofline_of
from corelane.dataflow.timing.units import rate_text, time_text
from corelane.runtime.driver.measurement import measure
from corelane.runtime.driver.pipeline import Invocation
from corelane.viewer.replay import MeasuredBreakdown, MeasuredTimeline
from corelane.viewer.study import Scene, Study

_SLOW, _NOTABLE = 2.0, 0.1  # a core is named if a line takes so many times the usual, and this share of the launch more
_MOST_NAMED = 3


class Clock(NamedTuple):
    """What a study's times are."""

    kind: Literal["predicted", "measured", "simulated"]
    unit: str
    hertz: float | None


class Measurement(Study):
    """It has the verdict and the prediction of the study that it stands beside."""

    def __init__(self, predicted: Study, launch: Invocation, events: int = EVENTS) -> None:
        vars(self).update({key: value for key, value in vars(predicted).items() if not hasattr(Study, key)})
        self.recording = recording = measure(launch)
        self.kind, self.unit, self.hertz = recording.kind, recording.unit, recording.hertz
        self.ranking, self.appearances, self._events = [], [], events
        is_real = self.mesh.hardware.name != "generic"
        self.beside: list[Study] = [self, predicted] if is_real or predicted.appearances else [self]  # what to show
        target = self.compiled.runs_on
        self._is_on_mesh = target.describes(self.mesh)
        if not self._is_on_mesh:  # there each core makes a shared load for itself
            self.mesh = replace(self.mesh, multicast=False)
        self.is_comparable = is_real and (self._is_on_mesh or self.mesh.hardware == target.default_mesh(None).hardware)

    @property
    def cycles(self) -> float:
        return self.recording.length

    @property
    def seconds(self) -> float | None:
        return None if self.hertz is None else self.cycles / self.hertz

    @cached_property
    def scenes(self) -> list[Scene]:
        scenes, prediction = list[Scene](), self.prediction
        with collector.paused():
            for number, stage in enumerate(prediction.stages):
                most, costs = self._events // len(prediction.stages), prediction.processor
                schedule = MeasuredTimeline(self.recording, number, self.mesh, costs, most, self._is_on_mesh)
                totals = replace(stage.totals, cycles=schedule.cycles)
                scenes.append(MeasuredScene(self, number, Stage(schedule, totals, None)))
        return scenes

    def duration(self, cycles: float) -> str:
        return time_text(cycles * 1e-9) if self.unit == "ns" else f"{cycles:,.0f} {self.unit}"

    def figures(self) -> list[tuple[str, str, str]]:
        seconds, predicted = self.seconds, self.prediction.seconds
        remark = f"on {self.recording.device}" if self.unit == "ns" or not seconds else time_text(seconds)
        found = [(f"{self.kind} time", self.duration(self.cycles), remark)]
        if self.recording.seconds:
            stamped, plain = self.recording.seconds
            found.append(("an ordinary call", time_text(plain), f"with stamps it takes {stamped / plain:.2f}x that"))
        if self.is_comparable and seconds and predicted and self.hertz:
            ratio = f"{predicted / seconds:.2f}x the {self.kind} time"
            found.append(("predicted time", self.duration(predicted * self.hertz), ratio))
        if seconds and (operations := roofline_of(self.prediction).operations):
            found.append((f"{self.kind} speed", rate_text(operations / seconds), "padding included"))
        return found

    def slow_cores(self) -> list[tuple[str, Span]]:
        """The lines at which one core works far longer than the others do, the worst first."""
        found = sorted((one for scene in self.scenes for one in self._outliers(scene)), key=lambda one: -one[0])
        return [(words, span) for _, words, span in found[:_MOST_NAMED]]

    def _outliers(self, scene: Scene) -> Iterator[tuple[float, str, Span]]:
        programs, (rows, columns) = scene.launch.programs, scene.launch.grid
        spent: defaultdict[tuple[int, Span], list[float]] = defaultdict(lambda: [0.0] * (rows * columns))
        for thread, activities in enumerate(scene.breakdown.by_thread):
            core, program = divmod(thread, len(programs))
            for activity, cycles in activities.items():
                if activity.state in BUSY:
                    spent[program, Span(activity.span.file, activity.span.line)][core] += cycles
        for (program, span), times in spent.items() if rows * columns > 1 else ():
            *others, most = sorted(times)
            usual = statistics.median(others)
            least = max(_SLOW * usual, usual + _NOTABLE * scene.stage.schedule.cycles)
            if most >= least:
                who = f"`{programs[program].name}` on core {divmod(times.index(most), columns)}"
                words = f"{who} works {self.duration(most)} at this line, and the median core {self.duration(usual)}."
                more = sum(time >= least for time in others)
                yield most - usual, words + f" It is slow on {count(more, 'other core')} too." * bool(more), span

    def caveats(self) -> list[str]:
        """How the times were taken, and what is left out."""
        logs = [log for launch in self.recording.launches for log in launch.logs]
        kept, lost = sum(len(log.marks) for log in logs), sum(int(log.lost.sum()) for log in logs)
        notes = [*self.recording.notes, f"The loads of links and DRAM are not {self.kind}."]
        if lost:
            notes.append(
                f"Only the first {kept:,} of {kept + lost:,} stamps were kept. Each program's later steps are summed "
                "by line, so totals are exact, but the rest of the timeline and of the critical path is in no order."
            )
        for scene in self.scenes:
            if isinstance(schedule := scene.stage.schedule, MeasuredTimeline) and not schedule.is_whole:
                why = "it is long, or data steers it"
                steps = f"the first {len(schedule.events):,} steps of {scene.title}"
                notes.append(f"Blocks, buffers' levels and counts are shown only for {steps}, since {why}.")
        return notes


@dataclass(frozen=True, eq=False)
class MeasuredScene(Scene):
    @cached_property
    def breakdown(self) -> Breakdown:
        return MeasuredBreakdown(self.stage.schedule)


def clock_of(study: Study) -> Clock:
    if isinstance(study, Measurement):
        return Clock(study.kind, study.unit, study.hertz)
    return Clock("predicted", study.mesh.hardware.unit, study.mesh.hardware.hertz)
