"""Cuts a program down to some of its statements and what steers them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


def sliced(launch: ir.Launch, wanted: Callable[[ir.Stmt], bool]) -> ir.Launch:
    """The launch with only the wanted statements and their awaits. Programs with none are left out."""
    programs = []
    for program in launch.programs:
        if body := sliced_body(program.body, wanted):
            bound = tuple(ir.Rebind(slot, ex.ZERO) for slot in walk.find(body, ir.Slot))  # their reserves are gone
            programs.append(replace(program, body=bound + body))
    return replace(launch, programs=tuple(programs))


def sliced_body(body: ir.Body, wanted: Callable[[ir.Stmt], bool]) -> ir.Body:
    statements = list(walk.statements(body))
    kept = set(filter(wanted, statements))
    transfers, size = set(walk.find(tuple(kept), ir.Transfer)), 0
    kept |= {s for s in statements if isinstance(s, ir.Await) and s.transfer in transfers}
    result: ir.Body = ()
    while size < len(kept):
        size, result = len(kept), _only(body, kept)
        read = set(walk.find(result, ir.Var))
        kept |= {s for s in statements if not read.isdisjoint(_own_variables(s))}
    return result


def _own_variables(s: ir.Stmt) -> list[ir.Var]:
    return [s.var] if isinstance(s, ir.For) else [] if walk.bodies(s) else walk.assigned([s])


def _only(body: ir.Body, kept: set[ir.Stmt]) -> ir.Body:
    """These statements, the branches and loops around them, and the ways out of those loops."""
    needed = (s for s in body if walk.escapes((s,)) or not kept.isdisjoint(walk.statements([s])))
    return tuple(walk.with_bodies(s, lambda inner: _only(inner, kept)) for s in needed)
