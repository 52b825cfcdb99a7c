"""Backward program slicing: some of a program's statements, with all that they depend on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.definitions import mutable_variables
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


def backward_slice(
    body: ir.Body,
    wanted: Callable[[ir.Stmt], Iterable[object] | None],
    inputs: Callable[[ir.Stmt], Iterable[object]] = effects.inputs,
) -> ir.Body:
    """The statements for which `wanted` gives what they need, with those that produce it, the branches and loops around
    them all, and the ways out of those loops. A statement that is kept for another's sake needs its `inputs`.
    """
    followers: dict[object, list[ir.Stmt]] = defaultdict(list)  # what has to stay if a statement or a value does
    pending: list[object] = []
    kept: set[object] = set()
    needs: dict[ir.Stmt, Iterable[object]] = {}
    mutable = mutable_variables(body)  # only such an index can be wanted outside its loop
    for s, around in walk.nested(body):
        followers[s] += [outer for outer, _ in around[-1:]]
        for result in effects.results(s) & mutable if walk.bodies(s) else effects.results(s):
            followers[result].append(s)
        if isinstance(s, ir.Break | ir.Continue):
            loops = [outer for outer, _ in around if isinstance(outer, ir.For | ir.While)]
            (followers[loops[-1]] if loops else pending).append(s)
        if (found := wanted(s)) is not None:
            needs[s] = found
            pending.append(s)
    while pending:
        if (item := pending.pop()) not in kept:
            kept.add(item)
            pending += followers[item]
            if isinstance(item, ir.Stmt):
                pending += needs[item] if item in needs else inputs(item)

    def only(inner: ir.Body) -> ir.Body:
        return tuple(walk.with_bodies(s, only) for s in inner if s in kept)

    return only(body)


def control_slice(body: ir.Body, wanted: Callable[[ir.Stmt], bool]) -> ir.Body:
    """The wanted statements, their awaits, and the scalar code that steers them. No store to memory is followed."""
    transfers = walk.find([s for s in walk.statements(body) if wanted(s)], ir.Transfer)

    def needs(s: ir.Stmt) -> list[ir.Var] | None:
        return walk.variables_read(s) if wanted(s) or (isinstance(s, ir.Await) and s.transfer in transfers) else None

    return backward_slice(body, needs, walk.variables_read)


def sliced(launch: ir.Launch, wanted: Callable[[ir.Stmt], bool]) -> ir.Launch:
    """The launch with the `control_slice` of each program. Those with nothing left are left out."""
    programs = []
    for program in launch.programs:
        if body := control_slice(program.body, wanted):
            bound = tuple(ir.Rebind(slot, ex.ZERO) for slot in walk.find(body, ir.Slot))  # their reserves are gone
            programs.append(replace(program, body=bound + body))
    return replace(launch, programs=tuple(programs))
