"""What-if analysis: each change that might help is made to a copy of the IR and timed, and kept only if it does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from corelane.dataflow import ir
from corelane.dataflow.errors import Error, Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.groups import SPANS, group_of
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.passes.capacity import padding_warnings
from corelane.dataflow.passes.legality import check_capacity
from corelane.dataflow.passes.manager import MeshContext
from corelane.dataflow.passes.scopes import Storage, with_storage
from corelane.dataflow.stepping.events import Core, Incomplete
from corelane.dataflow.stepping.translation import Scalars
from corelane.dataflow.timing.breakdown import Breakdown
from corelane.dataflow.timing.extrapolation import Census
from corelane.dataflow.timing.prediction import Prediction, predict
from corelane.dataflow.timing.schedule import Timeline

_EVENTS = 200_000  # for all the trials together
_LEAST_EVENTS = 25_000  # for one
_MOST_RINGS = 4
_WORTHWHILE = 0.02


@dataclass(frozen=True)
class Advice:
    change: str
    saving: float  # the predicted share of the cycles
    span: Span

    def __str__(self) -> str:
        return f"{self.change}: {self.saving:.0%} fewer cycles"


@dataclass(frozen=True)
class _Trial:
    change: str
    span: Span
    kernel: ir.Kernel
    fidelity: object
    improves_on: tuple[str, ...] = ()  # simpler changes, which it must beat to be worth a mention
    same_events: bool = True


def advise(prediction: Prediction, scalars: Scalars) -> tuple[list[Advice], int]:
    """The changes that helped, the best first, and how many were tried."""
    trials = [trial for trial in _trials(prediction) if _fits(trial.kernel, prediction)]
    if not trials or not prediction.cycles:
        return [], 0
    censuses = [stage.census for stage in prediction.stages]
    events = max(_EVENTS // (len(trials) + 1), _LEAST_EVENTS)
    timed = partial(predict, mesh=prediction.mesh, scalars=scalars, events=events, back_end=prediction.back_end)
    baseline = prediction
    if sum(len(stage.schedule.events) for stage in prediction.stages) > events:  # compare like with like
        baseline = timed(prediction.kernel, fidelity=prediction.fidelity, censuses=censuses)
    savings: dict[str, float] = {}
    found = []
    for trial in trials:
        known: Sequence[Census | None] = [stage.census for stage in baseline.stages] if trial.same_events else ()
        try:
            cycles = timed(trial.kernel, fidelity=trial.fidelity, censuses=known).cycles
        except (Error, Incomplete):
            continue
        saving = savings[trial.change] = 1 - cycles / baseline.cycles
        if saving >= _WORTHWHILE + max(0, 0, *(savings.get(simpler, 0) for simpler in trial.improves_on)):
            found.append(Advice(trial.change, saving, trial.span))
    return sorted(found, key=lambda advice: -advice.saving), len(savings)


def _fits(kernel: ir.Kernel, prediction: Prediction) -> bool:
    try:
        check_capacity(kernel, MeshContext(prediction.mesh))
    except Error:
        return False
    return len(padding_warnings(kernel, prediction.mesh)) <= len(padding_warnings(prediction.kernel, prediction.mesh))


def _trials(prediction: Prediction) -> Iterator[_Trial]:
    kernel, passes = prediction.kernel, prediction.processor.passes
    paths = (Breakdown(stage.schedule).critical_path for stage in prediction.stages)
    waiting = sum(one.end - one.start for path in paths for one in path if one.activity.state != "compute")
    # Moving data better can save no more than the time in which the critical path does not compute.
    if waiting > 2 * _WORTHWHILE * sum(stage.schedule.cycles for stage in prediction.stages):
        yield from _movement_trials(prediction, kernel, prediction.fidelity)
    if passes > 2 and prediction.work.matrix:
        span = next(s.span for s in _statements(kernel) if isinstance(s, ir.Matmul))
        yield _Trial("fidelity=2 (less precise products)", span, kernel, 2)


def _statements(kernel: ir.Kernel) -> Iterator[ir.Stmt]:
    return (s for launch in kernel.launches for s in walk.launch_statements(launch))


def _movement_trials(prediction: Prediction, kernel: ir.Kernel, fidelity: object) -> Iterator[_Trial]:
    rings = _full_rings(prediction)
    changes = {ring: f"depth {ring.depth + 1} on `{ring.name}`" for ring in rings}
    for ring, change in changes.items():
        yield _Trial(change, ring.span, _deepened(kernel, [ring]), fidelity)
    # Rings that are filled in step hold each other back, so deepening one alone may do nothing.
    for group in _by_producer(kernel, rings):
        names = tuple(changes[ring] for ring in group)
        yield _Trial(" and ".join(names), group[0].span, _deepened(kernel, group), fidelity, names)
    if prediction.mesh.multicast and not prediction.mesh.private_dram:
        shares = {s: axis for stage in prediction.stages for s, axis in _repeated_loads(stage.schedule).items()}
        if shares:
            texts = (f"`{s.src.memory.name}` across each {('row', 'column')[axis]}" for s, axis in shares.items())
            change = f"a shared load of {' and of '.join(dict.fromkeys(texts))}"
            yield _Trial(change, next(iter(shares)).span, _shared(kernel, shares), fidelity, same_events=False)
        if load := next((s for s in _statements(kernel) if isinstance(s, ir.SharedLoad) and s.sender is None), None):
            changed = walk.with_programs(kernel, lambda _, program: walk.rewrite(program.body, _on_diagonal))
            yield _Trial("senders of shared loads on a diagonal", load.span, changed, fidelity)


def _by_producer(kernel: ir.Kernel, rings: Sequence[ir.Ring]) -> list[list[ir.Ring]]:
    """Those of the rings that one program fills, for each program that fills several."""
    programs = (program for launch in kernel.launches for program in launch.programs)
    pushed = ([push.ring for push in walk.find(program.body, ir.Push)] for program in programs)
    groups = ([ring for ring in rings if ring in own] for own in pushed)
    return [group for group in groups if len(group) > 1]


def _full_rings(prediction: Prediction) -> list[ir.Ring]:
    """The rings whose producers wait for room, or would but for another ring, the longest first."""
    stalls: defaultdict[ir.Ring, float] = defaultdict(float)
    for schedule in (stage.schedule for stage in prediction.stages):
        for events in schedule.threads:
            clock = 0.0
            for event in events:
                if event.kind == "reserve" and event.after:
                    stalls[event.statement.slot.ring] += schedule.start[event.index] - clock
                clock = schedule.end[event.index]
    return sorted(stalls, key=lambda ring: -stalls[ring])[:_MOST_RINGS]


def _deepened(kernel: ir.Kernel, rings: Sequence[ir.Ring]) -> ir.Kernel:
    deeper: dict[Storage, Storage] = {ring: replace(ring, depth=ring.depth + 1) for ring in rings}
    return replace(kernel, launches=tuple(with_storage(launch, deeper) for launch in kernel.launches))


def _repeated_loads(schedule: Timeline) -> dict[ir.Copy, int]:
    """The loads for which all cores of each row (0) or column (1) fetch the same blocks in the same order."""
    origins: defaultdict[ir.Copy, defaultdict[Core, list[object]]] = defaultdict(lambda: defaultdict(list))
    for event in schedule.events:
        if event.kind == "copy" and isinstance((s := event.statement).src.memory, ir.Tensor):
            if isinstance(s.dst.memory, ir.Slot):
                source = event.accesses[0]
                origins[s][event.core].append(source.origin if source.exact else object())
    found, grid = {}, schedule.launch.grid
    for s, by_core in origins.items():
        for axis in (0, 1):
            leaders = {core: (core[0], 0) if axis == 0 else (0, core[1]) for core in by_core}
            if grid[1 - axis] > 1 and len(by_core) == grid[0] * grid[1]:
                if all(a == b for core, first in leaders.items() for a, b in zip(by_core[core], by_core[first])):  # noqa: B905
                    found[s] = axis
    return found


def _on_diagonal(s: object) -> ir.SharedLoad | None:
    if not isinstance(s, ir.SharedLoad) or s.sender is not None:
        return None
    group = s.group
    row = ex.add(group.row, ex.mod(group.column, group.rows))
    return replace(s, sender=ir.Cores(row, ex.add(group.column, ex.mod(group.row, group.columns))))


def _shared(kernel: ir.Kernel, shares: dict[ir.Copy, int]) -> ir.Kernel:
    def change(grid: tuple[int, int], s: object) -> object:
        if not isinstance(s, ir.Copy) or s not in shares:
            return None
        group = group_of(HERE, SPANS[("row", "column")[shares[s]]], grid)
        return _on_diagonal(ir.SharedLoad(s.src, s.dst, group, s.pad, span=s.span))

    return walk.with_programs(kernel, lambda launch, program: walk.rewrite(program.body, partial(change, launch.grid)))
