"""Software prefetching into the L2 cache, during a loop of products, of the tiles that later maps read directly.

Such a tile, as of a residual, has no room in shared memory. Without this, all cores would wait for main memory at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import takewhile

from corelane.codegen.cuda import ptx, transfers
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.llvm.builder import Value
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import strided
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_LINE_BYTES = 128
_ITERATIONS = 8  # the loop's last, which each fetch a part, so that its own loads are not held up


def wanted(body: ir.Body, constant: set[ir.Tensor]) -> Iterator[tuple[ir.For, list[ir.Region]]]:
    """Loops, with the tiles that each should fetch."""
    for n, s in enumerate(body):
        if isinstance(s, ir.For) and s.step == ex.ONE and any(isinstance(inner, ir.Matmul) for inner in s.body):
            after = tuple(takewhile(lambda later: not isinstance(later, ir.For | ir.While), body[n + 1 :]))
            unknown = set(walk.assigned((s, *after)))
            tiles = (tile for later in after if isinstance(later, ir.Map) for tile in _tiles(later, constant))
            yield s, [tile for tile in dict.fromkeys(tiles) if unknown.isdisjoint(walk.find(tile.origin, ir.Var))]
        for inner in walk.bodies(s):
            yield from wanted(inner, constant)


def _tiles(statement: ir.Map, constant: set[ir.Tensor]) -> Iterator[ir.Region]:
    """The boxes that its loads sweep along a tensor's rows."""
    sizes, definitions = dict(zip(statement.indices, statement.shape, strict=True)), Definitions(statement.body)
    for load in walk.find(statement.body, ir.Load):
        forms = [form for index in load.indices if (form := strided(definitions.expanded(index), sizes))]
        extents = {axis: sizes[var] for axis, form in enumerate(forms) for var in form.strides}
        unit_steps = all(list(form.strides.values()) in ([], [1]) for form in forms)
        if load.memory not in constant or len(forms) < len(load.indices) or not unit_steps:
            continue
        tile = ir.Region(load.memory, tuple(form.start for form in forms), tuple(extents.values()), tuple(extents))
        if transfers.contiguous_dimension(tile) is not None and not walk.find(tile.origin, ir.Load):
            yield tile


def fetch(team: MemoryEmitter, tile: ir.Region, iterations_left: Value) -> None:
    """One iteration's part of a tile, a line of the cache a thread."""
    f, inner, cells = team.f, transfers.contiguous_dimension(tile), _LINE_BYTES // tile.dtype.itemsize
    lines = [-(-size // cells) if d == inner else size for d, size in enumerate(tile.shape)]
    each = min(-(-math.prod(lines) // _ITERATIONS), team.threads)
    with f.when(f.compare("ule", iterations_left, _ITERATIONS)):
        line = f.add(f.mul(f.add(ptx.resized(f, iterations_left, "i32"), -1), each), team.thread)
        at = [team.sum(Index(), index, cells if d == inner else 1) for d, index in enumerate(team.unravel(line, lines))]
        cell = team.within(tile, team.origin(tile), at)
        with team.only(team.both(f.compare("ult", team.thread, each), team.inside(tile.memory, cell))):
            ptx.asm(f, "prefetch.global.L2 [$0];", team.address(tile.memory, cell))
