"""Row shifts: a read whose rows are a constant way below the lanes', as `x[i + 1, j]` is.

The two tiles that hold those rows go to Dst as they lie, and the vector unit moves the rows up into the first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from corelane.codegen.tensix import isa
from corelane.codegen.tensix.columns import COLUMN_GROUPS
from corelane.codegen.tensix.layout import FACE, TILE, local_layout
from corelane.codegen.tensix.steps import Page, PageLanes
from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex

_GROUP = 4  # the rows that one register holds


class Shift(NamedTuple):
    distance: int
    lower: Page | None  # the tile below, if any row comes from it


def aligned(load: ir.Load, lanes: PageLanes, facts: Facts) -> tuple[ir.Load, int] | None:
    """The load moved up to the first row of a tile, and by how many rows."""
    assert not isinstance(load.memory, ir.Tensor)
    axis, lane = local_layout(load.memory.shape).row_axis, lanes.row
    if axis is None or lane is None or (form := affine.linear(load.indices[axis])).terms.get(lane) != 1:
        return None
    distance = form.offset % TILE
    indices = (
        *load.indices[:axis],
        replace(form, offset=form.offset - distance).expression(),
        *load.indices[axis + 1 :],
    )
    start = walk.substitute(indices[axis], {lane: ex.ZERO})
    return (replace(load, indices=indices), distance) if distance and facts.divides(TILE, start) else None


def tiles(upper: Page, distance: int, lanes: PageLanes) -> tuple[Page, Shift]:
    """A tile that the block does not have holds no row that matters, so the nearest stands in for it."""
    axis = local_layout(upper.memory.shape).row_axis
    assert axis is not None
    last = (upper.memory.shape[axis] - 1) // TILE * TILE

    def page(down: int) -> Page:
        row = ex.minimum(ex.maximum(ex.add(upper.at[axis], down), 0), last)
        return replace(upper, at=(*upper.at[:axis], row, *upper.at[axis + 1 :]))

    return page(0), Shift(distance, page(TILE) if distance + lanes.rows > TILE else None)


def shifted(distance: int, count: int, upper: int, lower: int) -> Iterator[int]:
    """Move up the first `count` rows, four at a time, from the tiles at two Dst addresses.

    Transposed, each of the eight registers holds one whole row.
    """

    def addresses(row: int) -> list[int]:
        tile, row = (upper, row) if row < TILE else (lower, row - TILE)
        return [tile + row // FACE * TILE + row % FACE + columns for columns in COLUMN_GROUPS]

    within, transpose = distance % _GROUP, isa.sfpu(isa.Opcode.SFPTRANSP)
    for row in range(0, count, _GROUP):
        first = row + distance - within
        sources = addresses(first) + (addresses(first + _GROUP) if within else [])
        yield from (isa.load(register, address) for register, address in enumerate(sources))
        if within:
            yield from (transpose, *(isa.sfpu(isa.Opcode.SFPMOV, n, n + within) for n in range(_GROUP)), transpose)
        yield from (isa.store(register, address) for register, address in enumerate(addresses(row)))
