"""Bank conflicts: pages are interleaved over the DRAM's banks, and the tiles of one step may miss most."""

from __future__ import annotations

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.machine.paging import local_layout
from corelane.polyhedral.mapping.schedule import Schedule
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.accesses import NestAccess

_CORE = ir.Var("<row>"), ir.Var("<column>")


def first_blocks(space: Space, schedule: Schedule, values: counting.Values) -> counting.Values:
    """The `values`, with each axis's index in the first round, for all the cores."""
    found = {**values, **dict(zip(_CORE, np.indices(schedule.grid).reshape(2, -1), strict=True))}
    sizes, number = space.sizes(values), ir.Var("<number>")
    for distribution in schedule.distributions:
        count = max(distribution.size(sizes), 1)
        first = distribution.number(ex.ZERO, distribution.rounds(ex.index(count), schedule.grid), schedule.grid)
        found[number] = counting.evaluate(walk.substitute(first, dict(zip(HERE, _CORE, strict=True))), found) % count
        for axis, digit in zip(distribution.axes, distribution.digits(number, space.axes), strict=True):
            found[space.axes[axis].var] = counting.evaluate(digit, found)
    return found


def crowding(access: NestAccess, blocks: counting.Values, banks: int) -> float:
    """The busiest bank's pages over the mean, in the first step, less the one that some bank must have more."""
    values = dict(blocks)
    for loop in access.loops:
        values[loop.var] = counting.evaluate(loop.start, values)
    shape = [max(int(counting.evaluate(size, values)), 1) for size in access.tensor.shape]
    layout, pages = local_layout(shape), np.zeros((1, 1), np.int64)
    for axis in layout.order(len(shape)):
        side = layout.side(axis)
        first = np.reshape(counting.evaluate(access.origin[axis], values) // side, (-1, 1, 1))
        along = pages[:, :, None] * -(-shape[axis] // side) + first + np.arange(-(-access.extents[axis] // side))
        pages = along.reshape(len(along), -1)
    distinct = np.unique(pages)
    return max(float(np.bincount(distinct % banks).max() - 1) * banks / len(distinct), 1.0)
