"""A study in words, for the terminal and the page."""

from __future__ import annotations

import os

from corelane.dataflow import ir
from corelane.dataflow.errors import NOWHERE, Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.sharding import Stacked
from corelane.dataflow.passes.capacity import Usage
from corelane.dataflow.stepping.translation import Scalars
from corelane.dataflow.timing.breakdown import BUSY, Activity
from corelane.dataflow.timing.roofline import roofline_of
from corelane.dataflow.timing.units import bytes_text, rate_text, time_text
from corelane.viewer.measured import Measurement
from corelane.viewer.study import Scene, Study
from corelane.viewer.tables import plain_text
from corelane.viewer.values import Appearance

_RESOURCES = {"compute": "the busiest core's arithmetic", "DRAM": "DRAM's bandwidth", "network": "the busiest link"}
_NOTABLE = 0.02


def place(span: Span) -> str:
    return "" if span == NOWHERE else f"{os.path.basename(span.file)}:{span.line}"


def machine(scene: Scene) -> str:
    rows, columns = scene.launch.grid
    if isinstance(scene.study, Measurement):
        return f"{rows} x {columns} cores, {scene.study.kind} on {scene.study.recording.device}"
    return f"{rows} x {columns} cores of {scene.study.mesh.hardware.title}"


def shape_text(tensor: ir.Tensor, scalars: Scalars) -> str:
    """As the author gave it, which for a placed tensor is not that of its shards."""
    sizes = (scalars.get(size.name, "?") if isinstance(size, ir.Var) else ex.constant(size) for size in tensor.shape)
    return "x".join(map(str, tensor.whole_shape if isinstance(tensor, Stacked) else sizes))


def call(study: Study) -> str:
    given = (tensor for tensor in study.kernel.tensors if not tensor.temporary)
    return ", ".join(f"{tensor.name} {shape_text(tensor, study.scalars)}" for tensor in given)


def verdict(study: Study) -> str:
    if study.verdict.error is not None:
        return type(study.verdict.error).__name__
    return "proved free of deadlocks and races" if study.verdict.status == "proved" else "not proved"


def figures(study: Study) -> list[tuple[str, str, str]]:
    """The headline figures: what each is, its value, and a remark. A faulty kernel has no speed."""
    if study.verdict.error is not None:
        return []
    if isinstance(study, Measurement):
        return study.figures()
    prediction, hardware = study.prediction, study.mesh.hardware
    roofline, cycles, (read, written) = roofline_of(prediction), prediction.cycles, prediction.dram_bytes
    resource, bound = max(prediction.bounds.items(), key=lambda entry: entry[1])
    rate = roofline.operations / cycles if cycles else 0.0
    per_second, seconds = hardware.per_second(rate), prediction.seconds
    duration = "the clock is unknown" if seconds is None else time_text(seconds)
    speed = f"{rate:,.0f} FLOP/cycle" if per_second is None else rate_text(per_second)
    share = rate / roofline.peak
    return [
        ("predicted time", f"{cycles:,.0f} {hardware.unit}", duration + ", extrapolated" * prediction.is_extrapolated),
        ("lower bound", f"{bound:,.0f} {hardware.unit}", f"set by {_RESOURCES[resource]}"),
        (
            "predicted speed",
            speed,
            f"{share:.{int(share < 0.01)}%} of these cores' peak" if share else "no arithmetic at a known rate",
        ),
        ("DRAM traffic", bytes_text(read + written), f"{bytes_text(read)} read, {bytes_text(written)} written"),
        *([_memory(study.memory)] if study.memory else []),
    ]


def _memory(usage: Usage) -> tuple[str, str, str]:
    return (
        "local memory",
        bytes_text(usage.nbytes),
        f"of {bytes_text(usage.capacity)} of {usage.space} on {usage.where}",
    )


def advice(study: Study) -> list[tuple[str, Span]]:
    if isinstance(study, Measurement):
        return study.slow_cores()
    found, tried = study.trials
    if found or not tried:
        return [(str(one), one.span) for one in found]
    return [(f"No change helped, of {tried} tried (such as deeper buffers).", NOWHERE)]


def slow_lines(study: Study) -> list[tuple[str, Span]]:
    found = () if study.verdict.error or isinstance(study, Measurement) else study.prediction.slow_lines
    return [(f"{line.share:.0%} of the time: {line.cause}. {line.remedy}", line.span) for line in found]


def appearance(found: Appearance) -> str:
    return f"`{found.event.program.name}` on core {found.event.core} {found.text}. It reaches {found.reaches}."


def notes(study: Study) -> list[str]:
    doubt = [f"Not proved free of deadlocks and races: {study.verdict.reason}."] if study.verdict.reason else []
    caveats = study.caveats() if isinstance(study, Measurement) else [*study.notes, *study.prediction.assumptions]
    return [*doubt, *study.verdict.warnings, *caveats]


def ranking(study: Study) -> list[list[str]]:
    unit = study.mesh.hardware.unit
    return [[f"{cycles:,.0f} {unit}", text] for text, cycles in sorted(study.ranking, key=lambda entry: entry[1])]


def shares(scene: Scene, cycles: dict[Activity, float]) -> list[tuple[Activity, float]]:
    """The notable activities, with their shares of the launch."""
    whole = scene.stage.schedule.cycles or 1
    return [(activity, spent / whole) for activity, spent in cycles.items() if spent / whole >= _NOTABLE]


def _rows(scene: Scene, cycles: dict[Activity, float]) -> list[str]:
    rows = [[f"    {share:4.0%}", one.text, place(one.span)] for one, share in shares(scene, cycles)]
    return [plain_text(rows)] if rows else []


def text(study: Study, qualifier: str = "") -> str:
    first = study.scenes[0] if study.scenes else None
    lines = [f"{study.kernel.name}{qualifier}{f' on {machine(first)}' if first else ''}: {verdict(study)}"]
    if study.verdict.error is not None:
        return f"{lines[0]}\n{study.verdict.error}"
    lines.append(plain_text([[f"  {name}", value, remark] for name, value, remark in figures(study)]))
    for scene in study.scenes:
        lines += [scene.title] if len(study.scenes) > 1 else []
        for program, cycles in scene.breakdown.by_program.items():
            busy = sum(spent for one, spent in cycles.items() if one.state in BUSY) / (scene.stage.schedule.cycles or 1)
            lines += [f"  `{program.name}` is busy {busy:.0%} of the time on the average core", *_rows(scene, cycles)]
        lines += ["  the critical path", *_rows(scene, scene.breakdown.critical_shares)]
        if scene.fused:
            whole = scene.stage.schedule.cycles or 1
            rows = [[f"    {one.cycles / whole:4.0%}", one.text, place(one.span)] for one in scene.fused.values()]
            lines += ["  the critical path, by stage", plain_text(rows)]
    if slow := slow_lines(study):
        lines += ["  slow lines", *(f"    {place(span)}: {words}" for words, span in slow)]
    if tried := advice(study):
        heading = "  slow cores" if isinstance(study, Measurement) else "  advice, tried in the model"
        lines += [heading, plain_text([[f"    {words}", place(span)] for words, span in tried])]
    if study.appearances:
        found = (f"    {place(one.event.statement.span)}: {appearance(one)}" for one in study.appearances)
        lines += ["  where a result stops being finite", *found]
    if study.ranking:
        lines += ["  mappings, as predicted", plain_text([[f"    {time}", words] for time, words in ranking(study)])]
    return "\n".join([*lines, *(f"  note: {note}" for note in notes(study))])
