"""A short account of a mapping, and of why it won."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import printer
from corelane.dataflow.ir.ports import Port
from corelane.dataflow.stepping import wording
from corelane.polyhedral.mapping.costs import CostModel
from corelane.polyhedral.mapping.mapper import Mapper
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.mapping.schedule import Distribution
from corelane.polyhedral.mapping.shard_costs import ShardCostModel, cost_model
from corelane.polyhedral.mapping.spacetime import space_time_map
from corelane.polyhedral.model.prefetches import Prefetch

_STYLES = {
    "cyclic": "in turn",
    "boustrophedon": "back and forth",
    "blocked": "in runs",
    "aligned": "as their results lie",
}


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
        + " mirrored" * distribution.mirrored
        for distribution in schedule.distributions
    ]
    parts += [
        f"the same in all {('rows', 'columns')[n]}" for n in schedule.repeated if plan.space.machine.mesh.grid[n] > 1
    ]
    parts += ["in lockstep"] * any(reuse.lockstep is not None for reuse in plan.reuses.values())
    reuses = plan.reuses.values()
    is_shared = any(reuse.group(schedule) != (1, 1) for reuse in reuses)
    features = {
        f"split in {plan.space.parts}": plan.space.split,
        "frames": plan.space.prepared.slots.frames,
        "unshared": not schedule.share and not plan.space.machine.shares_by_cache,
        "nothing kept": not schedule.resident and plan.space.machine.cores > 1,
        "forwarded": schedule.forward and (is_shared or plan.space.shards),
        "halos": any(reuse.halos for reuse in reuses),
        "shifts": any(reuse.relay for reuse in reuses),
        "senders at the ends": schedule.at_ends and is_shared and not schedule.forward,
        "senders moved": schedule.senders,
    }
    grid = f"{schedule.grid[0]} x {schedule.grid[1]}" + f" from core {schedule.corner}" * (schedule.corner != (0, 0))
    return "; ".join([grid, *parts, *(name for name, present in features.items() if present)])


def _placement(plan: MappingPlan, model: CostModel) -> Iterator[str]:
    space, grid = plan.space, plan.schedule.grid
    for var, index in space.grid.blocks.items():
        if index != var and not isinstance(index, ir.Const):
            yield f"{var.name} = {printer.expression(index)}"
    for distribution in plan.schedule.distributions:
        cores, count = distribution.cores(grid), distribution.size(model.sizes)
        over = distribution.over
        where = "one after another" if over == "time" else f"over {cores} {over}, {_STYLES[distribution.style]}"
        band = f", in bands of {distribution.band}" * bool(distribution.band)
        rounds = ex.constant(distribution.rounds(ex.index(count), grid)) or 0
        yield f"{_axes(plan, distribution)}: {count:,} {where}{band}: {wording.count(rounds, 'round')}"
    for n in (n for n in plan.schedule.repeated if space.machine.mesh.grid[n] > 1):
        yield f"The {('rows', 'columns')[n]} all run the same blocks."
    if space.uneven is not None and not space.shards:
        yield f"Work varies along {space.axes[space.uneven].var.name}, so the heaviest blocks go first."
    yield str(space_time_map(space, plan.schedule, model.traffic.values))


def _reductions(plan: MappingPlan, mapper: Mapper) -> Iterator[str]:
    split = plan.space.split
    for loop, found in mapper.loops.items():
        where = f"The loop at line {loop.statement.span.line}"
        if isinstance(found, str):
            yield f"{where} cannot be split: {found}."
        elif split is None or found is not split.reduction:
            yield f"{where} could be split, and is not."
        else:
            scaled = found.rescaling.sums if found.rescaling else {}
            results = (f"{b.name} ({'rescaled ' * (b in scaled)}{op})" for b, op in found.combiners.items())
            tree = f"A tree of {wording.count(split.levels, 'level')}"
            yield f"{where} is split in {split.parts}. {tree} combines {', '.join(results)}."


def _load(plan: MappingPlan, prefetch: Prefetch, model: CostModel) -> Iterator[str]:
    reuse, ring, access = plan.reuses[prefetch], plan.rings[prefetch.ring], prefetch.access
    assert isinstance(access.node, ir.Region)
    rows, columns = reuse.group(plan.schedule)
    free = [plan.space.axes[number].var.name for number in sorted({*prefetch.fixed, *prefetch.trends})]
    facts = [f"the same tiles for every {' and '.join(free)}"] if free else []
    if rows * columns > 1:
        facts.append(f"{'forwarded through' if plan.schedule.forward else 'shared by'} {rows} x {columns} cores")
        facts += [f"core {core} reads for its group" for of, core in plan.schedule.senders if of == (rows, columns)]
    elif reuse.relay:
        facts.append(f"passed on after each step along the {plan.schedule.distributions[reuse.relay.level].over}")
    elif not plan.space.shards:
        facts.append("read by each core")
    for level, axis, stride in reuse.halos:
        over = plan.schedule.distributions[level].over
        facts.append(f"with a halo of {access.extents[axis] - stride} from a neighbour along the {over}")
    facts += ["which all load for as long as their longest loop"] * bool(reuse.lockstep)
    kept = " kept while reused" * (reuse.level is not None)
    facts.append(f"{wording.count(ring.depth, 'slot')} of {list(ring.shape)}{kept}")
    read, alone = model.traffic.read(prefetch, reuse, plan.schedule), model.traffic.unshared(prefetch)
    if isinstance(model, ShardCostModel):
        read = next(moves.total for moves, _ in model.moves(plan) if moves.access.statement is access.statement)
    saving = f" in place of {_size(alone)}" if round(alone) != round(read) else ""
    box = replace(access.node, origin=plan.space.block.accesses[access.position].origin)
    yield f"{printer.region(box)} (line {access.statement.span.line}): {_size(read)}{saving}"
    yield f"  {', '.join(facts)}"


def _busiest_link(plan: MappingPlan, model: CostModel) -> Iterator[str]:
    machine = plan.space.machine
    loads = {} if machine.shares_by_cache else model.link_loads(plan)
    if link := machine.routes.busiest(loads)[0]:
        slowdown = machine.mesh.fabric.slowdown(link)
        slow = f", at 1/{slowdown:.3g} of the usual rate" * (slowdown > 1)
        yield f"The busiest link, from router {link[1]} to {link[2]}, carries {_size(loads[link])}{slow}."


def _ranking(mapper: Mapper) -> Iterator[str]:
    yield f" {'time':>10} {'compute':>10} {'DRAM':>10} {'link':>10} {'waits':>10} {'balance':>8}  mapping"
    for place, (form, schedule) in enumerate(mapper.ranking, 1):
        cost = mapper.search(form).models[0].cost(plan := mapper.estimate(form, schedule), routed=True)
        times = (cost.cycles, cost.compute, cost.dram, cost.link, cost.waits)
        yield f"{place}{' '.join(f'{cycles:>10.3g}' for cycles in times)} {cost.balance:>8.0%}  {summary(plan)}"


def account(name: str, plan: MappingPlan, mapper: Mapper, transfers: list[str]) -> str:
    """For one launch, given the plan that it got, the mapper that chose it, and what goes between private memories."""
    space, mesh, grid = plan.space, plan.space.machine.mesh, plan.schedule.grid
    model = cost_model(space, space.scenarios[0])
    blocks = wording.count(math.prod(model.sizes) // space.parts, "block")
    cores = f"{grid[0]} x {grid[1]} cores of the {mesh.name} mesh"
    lines = [f"{name}: {blocks} on {cores}, with {_size(plan.nbytes)} each."]
    if assumed := list(space.scenarios[0].values()):
        lines.append(f"The figures take each size that is known only at launch to be {assumed[0]}.")
    in_compute = [f"{a.tensor.name} (line {a.statement.span.line}): {why}" for a, why in space.prepared.kept]
    copied = {(access.tensor, access.statement.span) for access, _ in space.prepared.kept}
    singly = [a for a in space.block.accesses if not a.is_copy and (a.tensor, a.statement.span) not in copied]
    in_compute += dict.fromkeys(f"{a.tensor.name} (line {a.statement.span.line}): {a.mode} by element" for a in singly)
    cost = model.cost(plan)
    written = model.totals(plan)[1] if isinstance(model, ShardCostModel) else model.traffic.written
    sections = {
        "Tensors": [f"`{shard.name}` is {shard.sharding}." for shard in space.shards.values()],
        "Blocks, from the outer loop in": list(_placement(plan, model)),
        "Reductions": list(_reductions(plan, mapper)),
        "Loads": [
            line
            for prefetch in space.prefetches
            if not isinstance(prefetch.access.tensor, Port)
            for line in _load(plan, prefetch, model)
        ],
        "Transfers": transfers,
        "Left to the compute program": in_compute,
        "Predicted traffic": [
            f"Main memory: {_size(cost.read)} read, {_size(written)} written.",
            *_busiest_link(plan, model),
        ],
        f"The best candidates, in predicted {mesh.hardware.unit}": list(_ranking(mapper)),
    }
    for title, section in sections.items():
        lines += ["", title, *(f"  {line}" for line in section)] if section else []
    return "\n".join(lines) + "\n"
