"""Shows, without stepping, that the cores of each shared load agree on it and can all get to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Dependence, Leaf
from corelane.dataflow.analysis.slices import sliced
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.checker.unrolling import LANES_PER_EVENT, Array, Iterations, unroll
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.stepping.translation import Scalars

_MOST_ROUNDS = 8


def check_shared_loads(
    launch: ir.Launch, parameters: Sequence[ir.Var], scalars: Scalars, budget: Budget, in_order: bool
) -> None:
    """Raise Inconclusive unless they agree. `in_order` also asks that no cycle of groups can wait for each other."""
    programs = [program for program in launch.programs if walk.find(program.body, ir.SharedLoad)]
    unsure = tuple(program for program in programs if not _alike_by_form(program.body, launch.grid))
    if in_order and unsure and len(programs) > 1:
        raise Inconclusive("several programs make shared loads")
    for program in sliced(replace(launch, programs=unsure), lambda s: isinstance(s, ir.SharedLoad)).programs:
        _compare_all(program.body, launch.grid, parameters, scalars, budget, in_order)


def _parties(load: ir.SharedLoad) -> tuple[ir.Expr, ...]:
    group, sender = load.group, load.sender or load.group
    return group.row, group.column, group.rows, group.columns, sender.row, sender.column


def _check_parties(parties: Sequence[Array], core: Array, grid: tuple[int, int]) -> None:
    """Each group lies on the grid, and holds its caller and its sender."""
    for axis, own in enumerate(np.divmod(core, grid[1])):
        first, size, sender = parties[axis::2]
        low, high = np.minimum(own, sender), np.maximum(own, sender)
        if not ((first >= 0) & (first <= low) & (high < first + size) & (first + size <= grid[axis])).all():
            raise Inconclusive("a shared load names a wrong group")


def _alike_by_form(body: ir.Body, grid: tuple[int, int]) -> bool:
    """Whether the axes that each load's groups lie along decide neither its source nor whether it is reached.

    Then the cores of a group meet at the same statement in the same iterations, and source order is an order for them
    all.
    """
    lanes, core = Iterations.of_grid(grid), np.arange(grid[0] * grid[1])
    lanes.values.update((var, None) for var in walk.find(body, ir.Var))
    by_axes: dict[tuple[Leaf, ...], list[ir.SharedLoad]] = {}
    for load in walk.find(body, ir.SharedLoad):
        sizes = ex.constant(load.group.rows), ex.constant(load.group.columns)
        try:
            parties = list(map(lanes.numbers, _parties(load)))
            _check_parties(parties, core, grid)
        except Inconclusive:
            return False
        named = Counter(zip(*(numbers.tolist() for numbers in parties), strict=True))
        if None in sizes or any(cores != party[2] * party[3] for party, cores in named.items()):
            return False
        by_axes.setdefault(tuple(a for a, size in zip(HERE, sizes, strict=True) if size != 1), []).append(load)
    for axes, loads in by_axes.items():
        dependence = Dependence(body, axes)
        opaque = [s for s in walk.statements(body) if dependence.is_opaque(s)] if axes else []
        if axes and (
            any(dependence.on_data(*s.src.origin) for s in loads) or set(loads) & set(walk.statements(opaque))
        ):
            return False
    return True


def _compare_all(
    body: ir.Body, grid: tuple[int, int], parameters: Sequence[ir.Var], scalars: Scalars, budget: Budget, in_order: bool
) -> None:
    calls: dict[object, int] = {}
    rank = max(len(load.src.origin) for load in walk.find(body, ir.SharedLoad))

    def wanted(s: ir.Stmt, _: Dependence) -> Sequence[ir.Expr] | None:
        if not isinstance(s, ir.SharedLoad):
            if walk.find(s, ir.SharedLoad):
                raise Inconclusive("data decides whether a shared load is made")
            return None
        assert isinstance(s.dst.memory, ir.Slot)
        call = calls.setdefault((s.src.memory, s.src.extents, s.dst.memory.ring, repr(s.pad)), len(calls))
        row, column, rows, columns, sender_row, sender_column = _parties(s)
        group = ex.add(ex.mul(ex.add(ex.mul(row, grid[1]), column), grid[0] + 1), rows)
        agreed = ex.add(ex.mul(ex.add(ex.mul(sender_row, grid[1]), sender_column), 1 << 20), call)
        padding = [ex.ZERO] * (rank - len(s.src.origin))
        return (
            *_parties(s),
            ex.add(ex.mul(group, grid[1] + 1), columns),
            ex.mul(rows, columns),
            agreed,
            *s.src.origin,
            *padding,
        )

    found = unroll(body, grid, parameters, scalars, wanted, budget)
    counts = sum(np.bincount(each.core, minlength=grid[0] * grid[1]) for each in found)
    total, starts = int(np.sum(counts)), np.cumsum(counts) - counts
    if not total:
        return
    budget.spend(total // LANES_PER_EVENT)
    table = np.empty((3 + rank, total), np.int64)  # core by core, and on each in the order made
    for each in found:
        _check_parties(each.numbers[:6], each.core, grid)
        at = starts[each.core] + each.place
        for row, numbers in zip(table, each.numbers[6:], strict=True):
            row[at] = numbers
    group, size, *agreed = table
    core = np.repeat(np.arange(grid[0] * grid[1]), counts)
    meeting = _meetings(group, core)
    if (np.bincount(meeting)[meeting] != size).any():
        raise Inconclusive("a group does not make the same number of shared loads on all its cores")
    shared = np.empty(meeting.max() + 1, np.int64)
    for numbers in agreed:
        shared[meeting] = numbers
        if (shared[meeting] != numbers).any():
            raise Inconclusive("the cores of a shared load disagree")
    if in_order:
        _find_order(meeting, core, np.arange(total) - starts[core], budget)


def _meetings(group: Array, core: Array) -> Array:
    """A number for each load, which the n-th loads of a group's cores have in common."""
    order = np.argsort(group, kind="stable")
    group, core, positions = group[order], core[order], np.arange(len(order))
    new_group = np.diff(group, prepend=-1) != 0
    group_start = np.maximum.accumulate(positions * new_group)
    core_start = np.maximum.accumulate(positions * (new_group | (np.diff(core, prepend=-1) != 0)))
    meeting = np.empty_like(order)
    meeting[order] = group_start + positions - core_start
    return meeting


def _find_order(meeting: Array, core: Array, place: Array, budget: Budget) -> None:
    """Find times for the meetings that rise along every core's loads."""
    times, earliest = np.zeros(meeting.max() + 1, np.int64), place
    apart = core * (_MOST_ROUNDS + 2) * len(place)  # keeps a running maximum within each core
    for _ in range(_MOST_ROUNDS):
        np.maximum.at(times, meeting, earliest)
        own = times[meeting]
        if ((np.diff(own) > 0) | (place[1:] == 0)).all():
            return
        budget.spend(len(place) // LANES_PER_EVENT // 4)
        earliest = np.maximum.accumulate(own - place + apart) - apart + place
    raise Inconclusive("groups may wait for each other in a cycle")
