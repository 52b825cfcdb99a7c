"""Sharing the cores in space: each stage gets a band of the mesh's rows, and all run at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from corelane.dataflow.errors import CapacityError
from corelane.polyhedral.fusion.handshakes import Handshake
from corelane.polyhedral.fusion.remapping import MappedStages
from corelane.polyhedral.fusion.stages import Stage
from corelane.polyhedral.fusion.streams import Stream


def banded(stages: Sequence[Stage], mapped: MappedStages, limit: float) -> list[Stage] | str:
    """The stages one below the other, or why not. None is mapped again unless that could beat the `limit` in cycles."""
    machine = mapped.machine
    rows, columns = machine.mesh.grid
    if machine.shares_by_cache or any(stage.repeat for stage in stages):
        return "that is not done on a GPU, or for a loop of launches"

    def least(stage: Stage, height: int) -> float:
        return max(stage.cycles, stage.cost.compute * math.prod(stage.grid) / (height * columns))

    heights = {stage: stage.grid[0] if mapped.has_given_grid(stage) else 1 for stage in stages}
    if sum(heights.values()) > rows:
        return f"they would need {sum(heights.values())} rows of cores, and there are {rows}"
    while sum(heights.values()) < rows and (short := [stage for stage in stages if heights[stage] < stage.grid[0]]):
        heights[max(short, key=lambda stage: (least(stage, heights[stage]), -heights[stage]))] += 1
    if max(*map(least, stages, heights.values()), sum(stage.cost.dram for stage in stages)) >= limit:
        return "they are predicted to be no quicker so"
    try:
        fitted = [s if s.grid[0] <= n else mapped.again(s, machine.mesh, (n, columns)) for s, n in heights.items()]
    except CapacityError as error:
        return error.message
    tops = accumulate((stage.grid[0] for stage in fitted), initial=0)
    return [replace(stage, top=top) for stage, top in zip(fitted, tops, strict=False)]


def pipelined(stages: Sequence[Stage], shakes: Sequence[Handshake], handshake: float) -> float:
    """Their cycles. A stage starts after the first chunks of those before it, and ends a chunk after their last."""
    starts, ends = dict[Stage, float](), dict[Stage, float]()
    for stage in stages:
        start = end = 0.0
        for each in (each for each in shakes if each.target is stage):
            share, source = min((each.lag + 1) / each.chunks, 1) if isinstance(each, Stream) else 1, each.source
            start = max(start, starts[source] + share * (ends[source] - starts[source]) + handshake)
            end = max(end, ends[source] + handshake + share * stage.cycles)
        starts[stage], ends[stage] = start, max(end, start + stage.cycles)
    return math.hypot(max(ends.values()), sum(stage.cost.dram for stage in stages) - max(s.cost.dram for s in stages))
