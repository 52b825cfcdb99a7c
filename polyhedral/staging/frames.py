"""Redundant load elimination: what a block would read twice is read once.

Two loads of the same tile become one. Loads that overlap, such as a convolution's taps, are cut from one frame:

    for tap in range(3):                        frame = x[first - 1 +: 34]
        tile = x[first + tap - 1 +: 32]   ->    for tap in range(3):
                                                    tile = frame[tap +: 32]
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import Format
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.ports import Port
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.machine.paging import FACE
from corelane.polyhedral.model.accesses import BlockProgram, NestAccess, NestLoop

_WORTHWHILE = 0.75  # the largest share of its loads' bytes that a frame may have


def _loads(block: BlockProgram, changing: Collection[ir.Tensor]) -> dict[NestAccess, ir.Copy]:
    steady = (a for a in block.accesses if a.tensor not in changing and not isinstance(a.tensor, Port))
    return {a: a.statement for a in steady if a.is_copy and isinstance(a.statement, ir.Copy) and block.is_static(a)}


def without_repeats(block: BlockProgram, changing: Collection[ir.Tensor], mesh: Mesh) -> ir.Body:
    """The body, with one buffer for all the loads of a tile that stand side by side and are only read afterwards."""
    body, same = block.launch.body, defaultdict[object, list[ir.Copy]](list)
    are_apart = len(mesh.hardware.memories) > 1  # a product's operands have a memory each
    products = [s for s in walk.statements(body) if isinstance(s, ir.Matmul) and are_apart]
    sides = {operand.memory: side for s in products for side, operand in enumerate((s.a, s.b))}
    for access, copy in _loads(block, changing).items():
        if isinstance(buffer := copy.dst.memory, ir.Buffer) and copy.dst.is_whole:
            tile = replace(copy.src, origin=access.origin)
            same[access.nest, tile, repr(copy.pad), buffer.shape, buffer.space, sides.get(buffer)].append(copy)
    merged: dict[ir.Stmt, tuple[ir.Memory, ir.Memory]] = {}
    for copies in (copies for copies in same.values() if len(copies) > 1):
        writers = Counter(memory for s in walk.statements(body) for memory in walk.writes(s))
        alone = [copy for copy in copies if writers[copy.dst.memory] == 1 and _comes_first(copy, body)]
        merged |= {copy: (copy.dst.memory, alone[0].dst.memory) for copy in alone[1:]}

    def kept(statements: ir.Body) -> ir.Body:
        return tuple(walk.with_bodies(s, kept) for s in statements if s not in merged)

    return walk.substitute(kept(body), dict(merged.values())) if merged else body


def _comes_first(copy: ir.Copy, body: ir.Body) -> bool:
    """Whether a copy's buffer is used only after it, in the same body."""
    first, *others = (s for s in body if copy.dst.memory in walk.find(s, ir.Buffer))
    if first is copy or others:
        return first is copy
    sides = [side for side in walk.bodies(first) if copy.dst.memory in walk.find(side, ir.Buffer)]
    return (
        copy.dst.memory not in walk.find(walk.head(first), ir.Buffer)
        and len(sides) == 1
        and _comes_first(copy, sides[0])
    )


@dataclass(frozen=True)
class _Sweep:
    """The tiles of one load over some constant loops. Each starts at `base + offset`."""

    copy: ir.Copy
    unit: ir.Stmt  # the outermost of those loops, or the copy
    base: tuple[ir.Expr, ...]
    offsets: tuple[ir.Expr, ...]
    bounds: tuple[tuple[int, int], ...]  # of all the tiles together, from `base`
    elements: int  # of all the tiles apart


@dataclass(frozen=True)
class Frame:
    sweeps: Sequence[_Sweep]
    flit: int  # a tile's rows arrive without a detour only if they move by a multiple of these bytes

    @property
    def bounds(self) -> list[tuple[int, int]]:
        axes = zip(*(sweep.bounds for sweep in self.sweeps), strict=True)
        bounds = [(min(low for low, _ in axis), max(high for _, high in axis)) for axis in axes]
        if len(bounds) > 1 and (low := bounds[-2][0]) + 1 < (high := bounds[-2][1]):
            bounds[-2] = low - low % max(self.flit // self.sweeps[0].copy.src.dtype.nbytes(FACE), 1), high
        return bounds

    @property
    def saves(self) -> bool:
        return math.prod(self.source.shape) <= _WORTHWHILE * sum(sweep.elements for sweep in self.sweeps)

    @property
    def gathers(self) -> bool:
        """Whether it is one box for tiles that a divided counter picks, as `w[tap // 3, tap % 3]` does.

        No panel holds those, so only as a frame can they be multicast at once and kept.
        """
        divided = any(op.name in ("floordiv", "mod") for s in self.sweeps for op in walk.find(s.offsets, ir.Op))
        return divided and math.prod(self.source.shape) <= sum(sweep.elements for sweep in self.sweeps)

    @property
    def source(self) -> ir.Region:
        first, bounds = self.sweeps[0], self.bounds
        used = {axis for sweep in self.sweeps for axis in sweep.copy.src.axes}
        shape = {axis: high - low for axis, (low, high) in enumerate(bounds) if high - low > 1 or axis in used}
        origin = (affine.collected(ex.add(base, low)) for base, (low, _) in zip(first.base, bounds, strict=True))
        return ir.Region(first.copy.src.memory, tuple(origin), tuple(shape.values()), tuple(shape))


def _sweep(access: NestAccess, copy: ir.Copy, depth: int) -> _Sweep | None:
    loops = [level for level in access.nest[depth:] if isinstance(level, NestLoop) and level.values]
    ranges = {loop.var: loop.values or range(1) for loop in loops}
    if len(access.nest) != depth + len(loops) or isinstance(access.tensor.dtype, Format):
        return None
    facts = Facts({var: (min(values[0], values[-1]), max(values[0], values[-1])) for var, values in ranges.items()})
    base, offsets, bounds = [], [], []
    for index, extent in zip(access.origin, access.extents, strict=True):
        form = affine.linear(index)
        inner = {term: weight for term, weight in form.terms.items() if walk.variables(term) <= ranges.keys()}
        moving = affine.Linear(inner, form.offset)
        low, high = facts.interval(moving.expression())
        base.append(form.plus(moving, -1).expression())
        offsets.append(moving.expression())
        bounds.append((low, high + extent))
    if not walk.variables(base).isdisjoint(ranges):
        return None
    tiles = math.prod(len(ranges[var]) for var in walk.variables(offsets))
    unit = loops[0].statement if loops else copy
    return _Sweep(copy, unit, tuple(base), tuple(offsets), tuple(bounds), tiles * math.prod(access.extents))


def find_frames(
    block: BlockProgram, changing: Collection[ir.Tensor], pinned: Collection[ir.Stmt], room: int, flit: int
) -> Iterator[Frame]:
    """Each is over as many loops as it can be, and all fit in `room` bytes. `pinned` copies stay as they are."""
    loads = {access: copy for access, copy in _loads(block, changing).items() if copy not in pinned}
    for depth in range(max((len(access.nest) for access in loads), default=-1) + 1):
        alike = defaultdict[object, dict[NestAccess, _Sweep]](dict)
        for access, copy in loads.items():
            if sweep := _sweep(access, copy, depth):
                alike[access.nest[:depth], access.tensor, repr(copy.pad), sweep.base][access] = sweep
        for sweeps in alike.values():
            frame = Frame(list(sweeps.values()), flit)
            if (frame.saves or frame.gathers) and (source := frame.source).nbytes <= room:
                room -= source.nbytes
                loads = {access: copy for access, copy in loads.items() if access not in sweeps}
                yield frame


def framed(body: ir.Body, frames: Sequence[Frame], names: Names) -> ir.Body:
    before, cut = defaultdict[ir.Stmt, list[ir.Stmt]](list), dict[ir.Stmt, ir.Stmt]()
    for frame in frames:
        source, first, lows = frame.source, frame.sweeps[0], [low for low, _ in frame.bounds]
        buffer = ir.Buffer(names.fresh(f"{source.memory.name}_frame"), source.dtype, source.shape, span=first.copy.span)
        before[first.unit].append(replace(first.copy, src=source, dst=ex.whole(buffer)))
        for sweep in frame.sweeps:
            origin = tuple(affine.collected(ex.sub(sweep.offsets[axis], lows[axis])) for axis in source.axes)
            tile = ir.Region(buffer, origin, sweep.copy.src.shape, tuple(map(source.axes.index, sweep.copy.src.axes)))
            cut[sweep.copy] = replace(sweep.copy, src=tile, pad=None)

    def rewritten(statements: ir.Body) -> ir.Body:
        return tuple(new for s in statements for new in (*before[s], cut.get(s) or walk.with_bodies(s, rewritten)))

    return rewritten(body)
