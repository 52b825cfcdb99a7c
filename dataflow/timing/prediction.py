"""A kernel's predicted time on a machine, with the bounds that no schedule could beat."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from corelane.dataflow import collector, ir, stepping
from corelane.dataflow.errors import CapacityError, CompileError, Error, Span
from corelane.dataflow.machine.cost import CoreCosts, Work, passes_of, total
from corelane.dataflow.machine.description import Timing
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.stepping.events import Event, Incomplete, TooManyEvents, Trace
from corelane.dataflow.stepping.translation import Scalars
from corelane.dataflow.timing.code import BackEnd, Code
from corelane.dataflow.timing.emitted import EmittedTimeline
from corelane.dataflow.timing.extrapolation import Census, Totals, counted, extrapolated, take_census
from corelane.dataflow.timing.schedule import Timeline

EVENTS = 200_000
"""How many events of a kernel are scheduled. The rest are extrapolated."""

_LEAST_PER_THREAD = 50
_NOTABLE = 0.05


@dataclass(frozen=True)
class SlowLine:
    """A line that the chip's back end puts on a slow path."""

    span: Span
    cause: str
    remedy: str
    share: float  # of the kernel's time, on the core where it takes longest


@dataclass(frozen=True)
class Stage:
    """One launch of the kernel."""

    schedule: Timeline
    totals: Totals
    census: Census | None  # if the schedule has only the first events

    @property
    def busiest_link(self) -> float:
        """The cycles for which the busiest link or port carries data, at its peak rate."""
        network = self.schedule.transfers.network
        nbytes = max((wire.nbytes * wire.slowdown for wire in network.wires.values()), default=0)
        if not nbytes or network.link_rate is None or not self.schedule.cycles:
            return 0.0
        return nbytes / network.link_rate * self.totals.cycles / self.schedule.cycles


@dataclass(frozen=True)
class Prediction:
    kernel: ir.Kernel
    mesh: Mesh
    stages: tuple[Stage, ...]
    processor: CoreCosts
    fidelity: object = None
    back_end: BackEnd | None = None  # if this is the time of its code

    @property
    def cycles(self) -> float:
        return sum(stage.totals.cycles for stage in self.stages)

    @property
    def seconds(self) -> float | None:
        hertz = self.mesh.hardware.hertz
        return None if hertz is None else self.cycles / hertz

    @property
    def is_extrapolated(self) -> bool:
        return any(stage.census is not None for stage in self.stages)

    @property
    def work(self) -> Work:
        return total([stage.totals.work for stage in self.stages])

    @property
    def dram_bytes(self) -> tuple[float, float]:
        """Read and written. Reads that a shared cache serves are not among them."""
        return sum(stage.totals.read for stage in self.stages), sum(stage.totals.written for stage in self.stages)

    @property
    def cores(self) -> int:
        return max((stage.schedule.launch.grid[0] * stage.schedule.launch.grid[1] for stage in self.stages), default=1)

    @property
    def dram_rate(self) -> float | None:
        """The bytes in a cycle of the main memory that the kernel's cores reach."""
        hardware = self.mesh.hardware
        if hardware.dram_rate is None or not hardware.private_dram:
            return hardware.dram_rate
        return hardware.dram_rate * self.cores / hardware.cores

    @property
    def bounds(self) -> dict[str, float]:
        """The cycles that each resource would need at its peak rate, if it never had to wait, and if that is known."""
        bounds = {"compute": math.fsum(stage.totals.busiest for stage in self.stages)}
        if self.dram_rate:
            bounds["DRAM"] = sum(self.dram_bytes) / self.dram_rate
        if self.mesh.hardware.link_rate:
            bounds["network"] = sum(stage.busiest_link for stage in self.stages)
        return bounds

    @property
    def slow_lines(self) -> list[SlowLine]:
        """Those that take a notable share of the time, the largest first."""
        spent: dict[tuple[Span, str, str], float] = {}
        for stage in self.stages:
            if isinstance(schedule := stage.schedule, EmittedTimeline) and schedule.cycles:
                for (statement, slow), cycles in schedule.slow.items():
                    key, scale = (statement.span, *slow), stage.totals.cycles / schedule.cycles / self.cycles
                    spent[key] = spent.get(key, 0.0) + max(cycles.values()) * scale
        lines = (SlowLine(*key, min(share, 1.0)) for key, share in spent.items() if share >= _NOTABLE)
        return sorted(lines, key=lambda line: -line.share)

    @property
    def assumptions(self) -> list[str]:
        """What the model had to make up for, and so how far to trust it."""
        hardware, notes = self.mesh.hardware, list(self.processor.assumptions)
        if self.is_extrapolated:
            share = sum(stage.schedule.cycles for stage in self.stages) / (self.cycles or 1)
            notes.append(f"The first {share:.1%} of the run was simulated, and the rest extrapolated from it.")
        if hardware.name == "generic":
            notes.append("The generic mesh is no real chip. Name one with --mesh, such as --mesh n150.")
        elif hardware.timing == Timing():
            notes.append("No latencies are known for this chip, so it runs at peak rates: a real one is slower.")
        for what, rate in (("DRAM", hardware.dram_rate), ("links", hardware.link_rate)):
            if rate is None:
                notes.append(f"The rate of its {what} is unknown, and is counted as unlimited.")
        return notes


def _first_events(
    kernel: ir.Kernel, launch: ir.Launch, scalars: Scalars, limit: int, faulty: bool
) -> tuple[list[Event], bool]:
    """Some events, and whether the timing ends with them."""
    events: list[Event] = []
    limit = max(limit, _LEAST_PER_THREAD * launch.grid[0] * launch.grid[1] * len(launch.programs))
    try:
        # The stepper's own limit counts loop iterations too. It is there for loops that never have an event.
        for event in stepping.steps(kernel, launch, scalars, 20 * limit):
            if len(events) == limit:
                return events, faulty
            events.append(event)
    except TooManyEvents:
        return events, faulty
    except (Error, Incomplete):
        if not faulty:
            raise
    return events, True


def _timeline(launch: ir.Launch, events: list[Event], mesh: Mesh, costs: CoreCosts, code: Code | None) -> Timeline:
    return EmittedTimeline(launch, events, mesh, costs, code) if code else Timeline(launch, events, mesh, costs)


def predict(
    kernel: ir.Kernel,
    mesh: Mesh,
    scalars: Scalars | None = None,
    *,
    fidelity: object = None,
    events: int = EVENTS,
    trace: Trace | None = None,
    faulty: bool = False,
    censuses: Sequence[Census | None] = (),
    back_end: BackEnd | None = None,
) -> Prediction:
    """Time a kernel, with its scalar parameters by name. It raises what stepping raises.

    A kernel that synchronises by its data needs the `trace` of a run. `censuses` saves counting a launch again.
    One that is known to be `faulty` is timed as far as it gets. With a `back_end`, this is the time of that one's
    code; without, of code that uses the chip's units as well as they can be used.
    """
    stages, code, refusal = [], None, ""
    with collector.paused():
        try:
            code = back_end and back_end(kernel, scalars or {}, fidelity, trace is not None)
        except (CompileError, CapacityError) as error:
            back_end, refusal = None, error.message.partition("\n")[0]
        processor = CoreCosts(mesh.hardware, code.passes if code else passes_of(fidelity, mesh.hardware))
        if refusal:
            processor.assumptions[f"This times the chip and not our code for it, which refuses: {refusal}."] = None
        for number, launch in enumerate(kernel.launches):
            if trace is not None:
                found, complete = trace.launches[number], True
            else:
                found, complete = _first_events(kernel, launch, scalars or {}, events // len(kernel.launches), faulty)
            schedule = _timeline(launch, found, mesh, processor, code)
            if complete:
                stages.append(Stage(schedule, counted(schedule), None))
            else:
                census = (censuses and censuses[number]) or take_census(kernel, launch, scalars or {})
                stages.append(Stage(schedule, extrapolated(schedule, census, mesh.multicast), census))
    return Prediction(kernel, mesh, tuple(stages), processor, fidelity, back_end)
