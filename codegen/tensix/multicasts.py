"""Keeping multicasts off each other's paths, by virtual channel and else by a lock.

A multicast reserves its channel at every router that it will pass. If another holds it there, the chip can lose a flit
and hang the NoC (tt-isa-documentation, NoC/MemoryMap.md, NOC_CMD_PATH_RESERVE). `Noc.write` keeps one sender's apart.
For different senders, each NoC has two channels: one serves rows and the other columns, so those may cross.

A NoC is a torus that runs one way, so a multicast along its sender's row may pass all of that row, and nothing else.
One to any other rectangle may pass anywhere.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis import occupancy
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import Core

CHANNELS = FOR_ROWS, FOR_COLUMNS = 4, 5
_ROW, _COLUMN = 0, 1  # as the axis of the grid that a path stays at one place on


class Route(NamedTuple):
    """With `rivals`, the sender takes turns with those cores. With an `axis` too, each stands for the core at its other
    coordinate in the sender's own row or column."""

    channel: int
    rivals: tuple[Core, ...] = ()
    axis: int | None = None


def is_multicast(cores: ir.Cores | None) -> bool:
    return cores is not None and (cores.rows, cores.columns) != (ex.ONE, ex.ONE)


def _multicasts(s: ir.Stmt) -> bool:
    """An atomic add goes to each core by itself."""
    writes = isinstance(s, ir.Copy | ir.Send) or (isinstance(s, ir.Signal) and s.op == "set")
    return writes and is_multicast(getattr(s, "cores", None))


def routes(kernel: ir.Kernel, launch: ir.Launch, programs: Sequence[ir.Program]) -> dict[ir.Stmt, Route]:
    """For each multicast in the programs that share a NoC."""
    reaches: dict[ir.Stmt, occupancy.Reach] = {}
    for program in programs:
        if statements := list(filter(_multicasts, walk.statements(program.body))):
            reaches |= occupancy.reaches(kernel, launch, program, statements)
    axes = {s: _axis(reach) for s, reach in reaches.items()}
    spare = FOR_ROWS if any(axes[s] == _COLUMN and reaches[s] for s in axes) else FOR_COLUMNS
    channels = {s: {_ROW: FOR_ROWS, _COLUMN: FOR_COLUMNS, None: spare}[axis] for s, axis in axes.items()}
    result: dict[ir.Stmt, Route] = {}
    for channel in CHANNELS:
        own = [s for s in channels if channels[s] == channel]
        senders, kinds = {core for s in own for core in reaches[s]}, {axes[s] for s in own if reaches[s]}
        result |= dict.fromkeys(own, _route(channel, senders, kinds.pop() if len(kinds) == 1 else None))
    return result


def _axis(reach: occupancy.Reach) -> int | None:
    within = (all(set(box[axis]) == {core[axis]} for core, box in reach.items()) for axis in (_ROW, _COLUMN))
    return next((axis for axis, stays in enumerate(within) if stays), None)


def _route(channel: int, senders: set[Core], axis: int | None) -> Route:
    if axis is None:
        return Route(channel, tuple(sorted(senders)) if len(senders) > 1 else ())
    if len({core[axis] for core in senders}) == len(senders):
        return Route(channel)
    rivals = {(0, column) if axis == _ROW else (row, 0) for row, column in senders}
    return Route(channel, tuple(sorted(rivals)), axis)


def notes(found: Mapping[ir.Stmt, Route]) -> list[str]:
    """For the build report."""
    places = {_ROW: " of a row", _COLUMN: " of a column", None: ""}
    lines = (
        f"line {s.span.line}: several cores{places[route.axis]} may multicast at once, so they take turns"
        for s, route in found.items()
        if route.rivals
    )
    return list(dict.fromkeys(lines))
