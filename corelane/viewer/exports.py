"""A study as a still picture, and as a trace for Perfetto."""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from corelane.dataflow.ir.stages import stage_of
from corelane.dataflow.stepping.wording import name_cores
from corelane.dataflow.timing.breakdown import STATES, transfer_text
from corelane.dataflow.timing.network import End
from corelane.dataflow.timing.transfers import Movement
from corelane.viewer import diagrams, summary, svg, wiring
from corelane.viewer.chip import ChipDrawing
from corelane.viewer.measured import clock_of
from corelane.viewer.study import Scene, Study

_WIDTH, _PANEL, _PAD = 1000, 540, 20
_TRACE_VERSION = 1


def _headline(scene: Scene) -> list[tuple[str, str]]:
    """Lines of text, each with its colour."""
    error = scene.study.verdict.error
    if error is None:
        return [(" · ".join(f"{name} {value}" for name, value, _ in summary.figures(scene.study)), svg.INK)]
    parties = [
        f"{number}. `{event.program.name}` on core {event.core} {text} ({summary.place(event.statement.span)})"
        for number, (event, text, _) in enumerate(scene.culprits[:8], 1)
    ]
    texts = parties or error.message.splitlines()[:1]
    return [(line, svg.FAULT) for text in texts for line in textwrap.wrap(text, 135)]


def _legend(y: float) -> Iterator[str]:
    entries = [(words, svg.COLOURS[state]) for state, words in STATES.items()]
    entries += [("a quiet link", svg.HEAT[1]), ("the busiest link", svg.HEAT[-1]), ("multicast or send", svg.TREE)]
    for number, (words, colour) in enumerate(entries):
        x, line = _PAD + number % 6 * 160, y + number // 6 * 18
        yield svg.box(x, line - 10, 11, 11, colour, rx=2) + svg.text(words, x + 16, line, 11, "start")


def _still(scene: Scene) -> tuple[list[str], float]:
    """A scene's elements and its height."""
    chip, diagram = ChipDrawing(scene), diagrams.CoreDiagram(scene.launch)
    core = scene.culprits[0].event.core if scene.culprits else chip.cores[min(1, len(chip.cores) - 1)]
    counts = diagram.counts(wiring.uses(scene).get(core, Counter()))
    subtitle = f"on {summary.machine(scene)}: {summary.verdict(scene.study)}"
    parts = [svg.text(scene.title, _PAD, 32, 20, "start", font_weight=700)]
    lines = [(subtitle, svg.FAINT), *_headline(scene)]
    parts += (svg.text(line, _PAD, 54 + 19 * n, 13, "start", fill=colour) for n, (line, colour) in enumerate(lines))
    top = 62 + 19 * len(lines)
    programs = ", ".join(program.name for program in scene.launch.programs)
    caption = f"The chip. A core's bars are the time of {programs}"
    parts.append(svg.text(caption, _PAD, top, 12, "start", font_weight=600))
    parts.append(svg.text(f"Inside core {core}", _PAD + 580, top, 12, "start", font_weight=600))
    parts.append(chip.drawing(core, x=_PAD, y=top + 6, width=560, height=_PANEL))
    parts.append(diagram.drawing(counts, x=_PAD + 580, y=top + 12, width=380, height=_PANEL - 12))
    return [*parts, *_legend(top + _PANEL + 26)], top + _PANEL + 60


def still(studies: Sequence[Study]) -> str:
    groups, height = [], 0.0
    for scene in (scene for study in studies for scene in study.scenes):
        parts, more = _still(scene)
        groups.append(svg.element("g", *parts, transform=f"translate(0 {height:.0f})"))
        height += more
    size = {"xmlns": "http://www.w3.org/2000/svg", "width": _WIDTH, "height": round(height)}
    return svg.picture(_WIDTH, height, svg.box(0, 0, _WIDTH, height, "white"), *groups, **size) + "\n"


def _about(scene: Scene, movement: Movement) -> dict[str, object]:
    def named(ends: Sequence[End]) -> str:
        cores = [end for end in ends if isinstance(end, tuple)]
        return name_cores(cores) if cores else f"DRAM bank{'s' * (len(ends) > 1)} {', '.join(map(str, sorted(ends)))}"

    tile = scene.journeys.describe(movement.event).tile
    ends = {"from": named(movement.sources), "to": named(movement.targets)}
    block = {"block": tile.name.replace("`", "")} if tile else {}
    return {"bytes": movement.nbytes, **block, **ends, "line": summary.place(movement.event.statement.span)}


def _records(scene: Scene, first_process: int, offset: float, microseconds: float) -> Iterator[dict[str, Any]]:
    """A core is a process, and a program is a thread. Transfers overlap, so they are asynchronous slices."""
    schedule, (rows, columns), programs = scene.stage.schedule, scene.launch.grid, scene.launch.programs

    def stamp(cycles: float) -> float:
        return round(offset + cycles * microseconds, 3)

    def ids(thread: int) -> dict[str, int]:
        return {"pid": first_process + thread // len(programs), "tid": first_process * len(programs) + thread}

    kind = clock_of(scene.study).kind
    for core in range(rows * columns):
        name = f"{scene.title}: core {divmod(core, columns)}" + f", {kind}" * (kind != "predicted")
        yield {"ph": "M", "name": "process_name", "pid": first_process + core, "args": {"name": name}}
    for thread, intervals in enumerate(scene.breakdown.threads):
        yield {"ph": "M", "name": "thread_name", **ids(thread), "args": {"name": programs[thread % len(programs)].name}}
        for start, end, (state, text, span), _ in intervals:
            times = {"ts": stamp(start), "dur": round(stamp(end) - stamp(start), 3)}
            stage = {"stage": scene.fused[own].title} if (own := stage_of(span)) else {}
            about = {"line": summary.place(span), **stage}
            yield {"ph": "X", "name": text, "cat": state, **ids(thread), **times, "args": about}
    for number, movement in enumerate(schedule.transfers.movements):
        common = {"name": transfer_text(movement.event.statement), "cat": "transfer", "id": f"{first_process}.{number}"}
        common |= ids(movement.event.thread.number)  # type: ignore[arg-type]
        yield {"ph": "b", **common, "ts": stamp(movement.start), "args": _about(scene, movement)}
        yield {"ph": "e", **common, "ts": stamp(movement.end)}
    levels: Counter[object] = Counter()
    changes = (event for event in schedule.events if event.kind in ("push", "pop"))
    for event in sorted(changes, key=lambda event: schedule.start[event.index]):
        ring, process = event.statement.ring, ids(event.thread.number)["pid"]
        levels[ring, process] += 1 if event.kind == "push" else -1
        time = stamp(schedule.start[event.index])
        yield {"ph": "C", "name": ring.name, "pid": process, "ts": time, "args": {"blocks": levels[ring, process]}}
    for event, text, _ in scene.culprits:
        yield {"ph": "i", "name": text, "cat": "fault", **ids(event.thread.number), "ts": stamp(schedule.cycles)}


def perfetto(studies: Sequence[Study]) -> str:
    records: list[dict[str, Any]] = []
    process, offset = 1, 0.0
    for scene in (scene for study in studies for scene in study.scenes):
        microseconds = 1e6 / (clock_of(scene.study).hertz or 1e9)
        records += _records(scene, process, offset, microseconds)
        process += scene.launch.grid[0] * scene.launch.grid[1]
        offset += scene.stage.totals.cycles * microseconds
    kinds = " and ".join(dict.fromkeys(clock_of(study).kind for study in studies))
    about = {"version": _TRACE_VERSION, "times": f"{kinds}; a cycle is 1 ns where the clock is unknown"}
    about["slow_lines"] = [
        {"kernel": study.kernel.name, "line": summary.place(line.span), "share": line.share}
        | {"cause": line.cause, "remedy": line.remedy}
        for study in studies
        if clock_of(study).kind == "predicted"
        for line in study.prediction.slow_lines
    ]
    return json.dumps({"displayTimeUnit": "ns", "otherData": about, "traceEvents": records}, separators=(",", ":"))
