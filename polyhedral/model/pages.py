"""Round figures for our code on a chip that works on pages of 32 x 32 elements, where the units' peak rates mislead.

The timing model prices that code exactly, but only once it is planned, which takes longer than a whole search.
"""

from __future__ import annotations

import math

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int64
from corelane.dataflow.ir.operations import FUNCTIONS
from corelane.dataflow.machine.paging import PAGE, TILE

# Cycles for a page.
_COPY, _STORE, _LOAD, _OPERATION, _FUNCTION, _REDUCTION = 220, 400, 400, 150, 1700, 900
_PASSED, _IN_REGISTERS = 100, 4 * PAGE  # a fill, copy or cast of a sum, or of a block so small that it may stay in Dst
_SHIFTS = 5000, 300  # a load across pages' columns, with its share of the mover's shifting; and one across their rows
REQUEST = 250  # what asking for each page by itself adds to a copy
PIPE = 500  # what a pipe's offers and counts add to a message


def cycles(statement: ir.Stmt, lanes: int) -> float | None:
    """Of vector work, for all the `lanes` of the Map that it is in. A part of a page takes half a page's time."""
    if isinstance(statement, ir.Reduce | ir.Scan):
        return _REDUCTION * max(math.prod(statement.src.shape) / PAGE, 0.5)
    if lanes == 1 or not isinstance(statement, ir.Store | ir.Assign):
        return None
    names = [op.name for op in walk.find(statement.value, ir.Op) if op.args[0].dtype is not int64]
    loads = walk.find(statement.value, ir.Load)
    if not names and (lanes <= _IN_REGISTERS or all(isinstance(x.memory, ir.Buffer) for x in loads)):
        return _PASSED * max(lanes / PAGE, 0.5)
    each = _OPERATION * len(names) + _FUNCTION * sum(name in FUNCTIONS or name == "div" for name in names)
    each += _STORE * isinstance(statement, ir.Store) + _LOAD * bool(loads) + sum(map(_shifting, loads))
    return each * max(lanes / PAGE, 0.5)


def copying(nbytes: int) -> float:
    """Of a partial result in float32, into a slot."""
    return _COPY * max(nbytes / 4 / PAGE, 0.5)


def _shifting(load: ir.Load) -> int:
    forms = (affine.linear(ex.index(index)) for index in reversed(load.indices))
    return sum(cycles for cycles, form in zip(_SHIFTS, forms, strict=False) if form.terms and form.offset % TILE)
