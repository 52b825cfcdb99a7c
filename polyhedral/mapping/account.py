"""A short account of a mapping, and of why it won."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import printer
from corelane.dataflow.stepping import wording
from corelane.polyhedral.mapping.costs import CostModel
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.mapping.schedule import Distribution
from corelane.polyhedral.mapping.space import Prefetch

_STYLES = {"cyclic": "in turn", "boustrophedon": "back and forth", "blocked": "in runs"}


def _size(nbytes: float) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.4g} {unit}"
    return f"{nbytes:.0f} B"


def _axes(plan: MappingPlan, distribution: Distribution) -> str:
    return ", ".join(plan.space.axes[number].var.name for number in distribution.axes)


def summary(plan: MappingPlan) -> str:
    """A plan in one line."""
    schedule = plan.schedule
    parts = [
        f"{distribution.over}: {_axes(plan, distribution)}"
        + f" {distribution.style}" * (distribution.style != "cyclic")
        + f" in bands of {distribution.band}" * bool(distribution.band)
        for distribution in schedule.distributions
    ]
    parts += ["in lockstep"] * any(reuse.lockstep is not None for reuse in plan.reuses.values())
    return "; ".join([f"{schedule.grid[0]} x {schedule.grid[1]}", *parts])


def _placement(plan: MappingPlan, model: CostModel) -> Iterator[str]:
    space, grid = plan.space, plan.schedule.grid
    for var, index in space.blocks.items():
        if index != var and not isinstance(index, ir.Const):
            yield f"{var.name} = {printer.expression(index)}"
    for distribution in plan.schedule.distributions:
        cores, count = distribution.cores(grid), distribution.size(model.sizes)
        over = distribution.over
        where = "one after another" if over == "time" else f"over {cores} {over}, {_STYLES[distribution.style]}"
        band = f", in bands of {distribution.band}" * bool(distribution.band)
        yield f"{_axes(plan, distribution)}: {count:,} {where}{band}: {wording.count(-(-count // cores), 'round')}"
    if space.uneven is not None:
        yield f"Work varies along {space.axes[space.uneven].var.name}, so the heaviest blocks go first."


def _load(plan: MappingPlan, prefetch: Prefetch, model: CostModel) -> Iterator[str]:
    reuse, ring, access = plan.reuses[prefetch], plan.rings[prefetch.ring], prefetch.access
    assert isinstance(access.node, ir.Region)
    rows, columns = reuse.group(plan.schedule)
    free = [plan.space.axes[number].var.name for number in sorted({*prefetch.fixed, *prefetch.trends})]
    facts = [f"the same tiles for every {' and '.join(free)}"] if free else []
    facts.append(f"shared by {rows} x {columns} cores" if rows * columns > 1 else "read by each core")
    facts += ["which all load for as long as their longest loop"] * bool(reuse.lockstep)
    kept = " kept while reused" * (reuse.level is not None)
    facts.append(f"{wording.count(ring.depth, 'slot')} of {list(ring.shape)}{kept}")
    read, alone = model.traffic.read(prefetch, reuse, plan.schedule), model.traffic.unshared(prefetch)
    saving = f" in place of {_size(alone)}" if round(alone) != round(read) else ""
    box = replace(access.node, origin=plan.space.block.accesses[access.position].origin)
    yield f"{printer.region(box)} (line {access.statement.span.line}): {_size(read)}{saving}"
    yield f"  {', '.join(facts)}"


def _busiest_link(plan: MappingPlan, model: CostModel) -> Iterator[str]:
    mesh = plan.space.machine.mesh
    if not mesh.multicast or not (loads := model.link_loads(plan)):
        return
    (_, start, end), nbytes = max(loads.items(), key=lambda item: item[1])
    yield f"The busiest link, from router {start} to {end}, carries {_size(nbytes)}."


def _ranking(ranking: Sequence[MappingPlan], model: CostModel) -> Iterator[str]:
    yield f" {'time':>10} {'compute':>10} {'DRAM':>10} {'link':>10} {'balance':>8}  mapping"
    for place, plan in enumerate(ranking, 1):
        cost = model.cost(plan, routed=True)
        times = " ".join(f"{cycles:>10.3g}" for cycles in (cost.cycles, cost.compute, cost.dram, cost.link))
        yield f"{place}{times} {cost.balance:>8.0%}  {summary(plan)}"


def account(name: str, plan: MappingPlan, ranking: Sequence[MappingPlan]) -> str:
    """For one launch, given the plan that it got and its best plans in order."""
    space, mesh, grid = plan.space, plan.space.machine.mesh, plan.schedule.grid
    model = CostModel(space, space.scenarios[0])
    blocks = wording.count(math.prod(model.sizes), "block")
    cores = f"{grid[0]} x {grid[1]} cores of the {mesh.name} mesh"
    lines = [f"{name}: {blocks} on {cores}, with {_size(plan.nbytes)} each."]
    if assumed := list(space.scenarios[0].values()):
        lines.append(f"The figures take each size that is known only at launch to be {assumed[0]}.")
    in_compute = [f"{a.tensor.name} (line {a.statement.span.line}): {why}" for a, why in space.prepared.kept]
    copied = {(access.tensor, access.statement.span) for access, _ in space.prepared.kept}
    singly = [a for a in space.block.accesses if not a.is_copy and (a.tensor, a.statement.span) not in copied]
    in_compute += dict.fromkeys(f"{a.tensor.name} (line {a.statement.span.line}): {a.mode} by element" for a in singly)
    cost = model.cost(plan)
    sections = {
        "Blocks, from the outer loop in": list(_placement(plan, model)),
        "Loads": [line for prefetch in space.prefetches for line in _load(plan, prefetch, model)],
        "Left to the compute program": in_compute,
        "Predicted traffic": [
            f"Main memory: {_size(cost.read)} read, {_size(model.traffic.written)} written.",
            *_busiest_link(plan, model),
        ],
        f"The best candidates, in predicted {mesh.hardware.unit}": list(_ranking(ranking, model)),
    }
    for title, section in sections.items():
        lines += ["", title, *(f"  {line}" for line in section)] if section else []
    return "\n".join(lines) + "\n"
