"""Lane shuffles: a read whose columns are a fixed function of the lanes', as `codes[i, j // 2]` or `x[i, j + 3]` is.

The tiles that hold those columns go to Dst as they lie, and the vector unit moves each column to where it is wanted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeAlias

from corelane.codegen.tensix import isa, sfpu
from corelane.codegen.tensix.layout import FACE, TILE, local_layout
from corelane.codegen.tensix.sfpu import Graph, Node
from corelane.codegen.tensix.steps import PageLanes
from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex

COLUMN_GROUPS = (0, 2, FACE, FACE + 2)  # the Dst addresses that together hold a tile's first four rows
_LANES = 8  # in a row of a register, which holds every other column of a face
_MOST_WINDOWS = 4

Table: TypeAlias = tuple[int | None, ...]
"""For each column of the result, the column of a tile that it takes. None takes zero."""


class Window(NamedTuple):
    load: ir.Load  # of adjacent columns, one for each lane
    width: int  # how many of them are needed
    table: Table


def windows(load: ir.Load, lanes: PageLanes, facts: Facts) -> list[Window]:
    """Aligned pieces of rows that together hold what the lanes read. There are none if a shuffle would not help."""
    assert not isinstance(load.memory, ir.Tensor)
    axis, lane = local_layout(load.memory.shape).column_axis, lanes.column
    if not lanes.row or [a for a, index in enumerate(load.indices) if lane in walk.variables(index)] != [axis]:
        return []
    assert axis is not None
    form = affine.linear(load.indices[axis])
    fixed = affine.Linear({term: n for term, n in form.terms.items() if lane not in walk.variables(term)}, 0)
    moving, start = form.plus(fixed, -1).expression(), fixed.expression()
    found = [ex.constant(walk.substitute(moving, {lane: ex.index(column)})) for column in range(lanes.columns)]
    offsets, side = [offset for offset in found if offset is not None], min(facts.alignment(start), TILE)
    if len(offsets) < len(found) or offsets == list(range(offsets[0] - offsets[0] % max(side, FACE), offsets[-1] + 1)):
        return []
    if len(corners := sorted({offset // side * side for offset in offsets})) > _MOST_WINDOWS:
        return []
    result = []
    for corner in corners:
        table = tuple(offset - corner if 0 <= offset - corner < side else None for offset in offsets)
        indices = (*load.indices[:axis], ex.add(ex.add(start, corner), lane), *load.indices[axis + 1 :])
        width = 1 << max(column or 0 for column in table).bit_length()
        result.append(Window(replace(load, indices=indices), width, table))
    return result


def _place(column: int) -> tuple[int, int]:
    """Its Dst address among the `COLUMN_GROUPS`, and its lane."""
    return column // FACE * FACE + column % 2 * 2, column % FACE // 2


@cache
def shuffle(table: Table, base: int) -> sfpu.Routine:
    """Rearrange four rows of the tile at a Dst address, in place."""
    g = Graph()
    wanted: dict[int, list[tuple[int, int] | None]] = {}
    for column, source in enumerate(table):
        address, lane = _place(column)
        wanted.setdefault(address, [None] * _LANES)[lane] = None if source is None else _place(source)
    registers = {
        sources: _collected(g, sources, n) for n, sources in enumerate(dict.fromkeys(map(tuple, wanted.values())))
    }
    results = {base + address: registers[tuple(sources)] for address, sources in wanted.items()}
    routine = sfpu.assemble(results, {address: base + address for address in COLUMN_GROUPS}, isa.DST_TILES)
    assert routine.tiles == isa.DST_TILES, "a shuffle has no tile to spill to"
    return routine


def _collected(g: Graph, sources: Sequence[tuple[int, int] | None], number: int) -> Node:
    """By Horner's rule: a register turns one lane at a time, and picks each value up as it passes that value's lane.

    `number` keeps its masks apart from those of the other registers, which would otherwise be held until those.
    """
    total, shift = g.constant(0), g("and", g("twice_lane"), g.constant(2 * _LANES - 2))
    for distance in reversed(range(_LANES)):
        total = total if total.op == "constant" else g.rotated(total, 1)
        due = [each for lane, each in enumerate(sources) if each and (lane - each[1]) % _LANES == distance]
        for address in sorted({address for address, _ in due}):
            mask = sum(1 << 31 - 2 * lane for at, lane in due if at == address) + _LANES * number + distance
            total = g("choose", g("shift_by", shift, g.constant(mask)), g.input(address), total)
    return total
