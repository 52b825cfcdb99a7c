"""Staging: element accesses that sweep a box of a tensor become copies of that box, and copies become accesses."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import is_dense, is_injective
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import Format
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import Pipelined
from corelane.polyhedral.model.accesses import BlockProgram, NestAccess, NestLoop
from corelane.polyhedral.model.dependences import Aliases
from corelane.polyhedral.staging.address_slice import AddressSlice

_FEWEST_ELEMENTS = 8  # a ring costs more than this many loads do
_LARGEST_BOX = 256 << 10
_LARGEST_SERIAL_BOX = 32 << 10


def elementwise(copy: ir.Copy, names: Names) -> ir.Stmt:
    """The Map, or the single Store, that does what a copy does."""
    src, dst = ex.squeezed(copy.src), ex.squeezed(copy.dst)
    indices = tuple(ir.Var(names.fresh("ijk"[min(d, 2)])) for d in range(len(dst.shape)))
    value = ex.load(src.memory, ex.element(src, indices), copy.pad if isinstance(src.memory, ir.Tensor) else None)
    store = ir.Store(dst.memory, ex.element(dst, indices), value, isinstance(dst.memory, ir.Tensor), span=copy.span)
    return ir.Map(indices, dst.shape, (store,), span=copy.span) if indices else store


def unstaged(body: ir.Body, copies: Collection[ir.Stmt], names: Names) -> ir.Body:
    """The body with these copies done element by element."""
    return tuple(
        elementwise(s, names)
        if isinstance(s, ir.Copy) and s in copies
        else walk.with_bodies(s, lambda inner: unstaged(inner, copies, names))
        for s in body
    )


@dataclass
class _Box:
    """The elements from `base + low` to `base + high` that accesses sweep while the statement `unit` runs."""

    unit: ir.Stmt
    base: tuple[affine.Linear, ...]
    low: list[int]
    high: list[int]
    offsets: dict[NestAccess, list[affine.Linear]] = field(default_factory=dict)  # from `base`

    @property
    def first(self) -> NestAccess:
        return next(iter(self.offsets))

    @property
    def extents(self) -> list[int]:
        return [high - low + 1 for low, high in zip(self.low, self.high, strict=True)]

    @property
    def nbytes(self) -> int:
        return self.first.tensor.dtype.nbytes(math.prod(self.extents))

    def absorb(self, other: _Box) -> bool:
        """Grow over another box of loads, as a stencil's neighbours do, if one copy is no larger than two."""
        mine, theirs = self.first, other.first
        if (self.unit, self.base, mine.tensor, _pad(mine)) != (other.unit, other.base, theirs.tensor, _pad(theirs)):
            return False
        both = replace(self, low=list(map(min, self.low, other.low)), high=list(map(max, self.high, other.high)))
        if mine.mode != "read" or theirs.mode != "read" or both.nbytes > self.nbytes + other.nbytes:
            return False
        self.low, self.high = both.low, both.high
        self.offsets |= other.offsets
        return True


def _pad(access: NestAccess) -> str:
    return repr(access.node.pad) if isinstance(access.node, ir.Load) else ""  # as text, so that NaN equals NaN


def _is_copyable(box: _Box) -> bool:
    """Only whole groups of a packed tensor can be copied, and they are padded with zeros."""
    if not isinstance(dtype := box.first.tensor.dtype, Format):
        return True
    node, numbers = box.first.node, (*box.base[-1].terms.values(), box.low[-1], box.extents[-1])
    return not any(n % dtype.group for n in numbers) and not (isinstance(node, ir.Load) and node.pad and node.pad.value)


def _sweep(access: NestAccess, unit: ir.Stmt, loops: Sequence[NestLoop]) -> _Box | None:
    """The box of an access over these loops, if it is affine in them and uses at least half of that box."""
    ranges = {loop.var: loop.values for loop in loops}
    changing = set(walk.assigned([unit] if loops else []))
    box, offsets, swept = _Box(unit, (), [], []), [], set[ir.Var]()
    for index in access.origin:
        form = affine.linear(index)
        fixed = {term: weight for term, weight in form.terms.items() if term not in ranges}
        moving = {term: weight for term, weight in form.terms.items() if isinstance(term, ir.Var) and term in ranges}
        if walk.variables(tuple(fixed)) & {*changing, ir.Var("<data>")} or walk.find(tuple(fixed), ir.Load):
            return None
        ends = [(weight * values[0], weight * values[-1]) for var, weight in moving.items() if (values := ranges[var])]
        box.base += (affine.Linear(fixed, 0),)
        box.low.append(form.offset + sum(map(min, ends)))
        box.high.append(form.offset + sum(map(max, ends)))
        offsets.append(affine.Linear(dict(moving.items()), form.offset))
        swept |= moving.keys()
    box.offsets[access] = offsets
    elements = math.prod(box.extents)
    return box if elements <= 2 * math.prod(len(ranges[var] or ()) for var in swept) else None


def _is_one_to_one(box: _Box, loops: Sequence[NestLoop]) -> bool:
    """Whether each iteration of the loops has an element of its own, and those fill the box."""
    sizes: dict[ir.Expr, int] = {loop.var: len(loop.values or ()) for loop in loops}
    axes = [[(n, sizes.pop(var, 0)) for var, n in offset.terms.items()] for offset in box.offsets[box.first]]
    fills = all(is_injective(axis) and is_dense(axis) and all(size for _, size in axis) for axis in axes)
    return fills and all(size == 1 for size in sizes.values())


class _Stager:
    def __init__(self, block: BlockProgram, aliases: Aliases, names: Names, thorough: bool) -> None:
        self.block, self.aliases, self.names, self.thorough = block, aliases, names, thorough
        self.changing = aliases.changing(block)
        self.address_slice = AddressSlice(block.launch.body, self.changing)
        self.around: dict[ir.Stmt, tuple[list[ir.Stmt], list[ir.Stmt]]] = defaultdict(lambda: ([], []))
        self.elements: dict[ir.Stmt, dict[object, ir.Load]] = defaultdict(dict)

    def box(self, access: NestAccess) -> _Box | None:
        """The box over as many of the loops around an access as it can be staged for."""
        loops = access.loops
        for start, outer in enumerate(loops):
            inner, unit = loops[start:], outer.statement
            in_map = any(isinstance(loop.statement, ir.Map) for loop in loops[:start])
            if in_map or unit in self.address_slice.execute_only or not all(loop.values for loop in inner):
                continue
            if not isinstance(unit, ir.Map) and not self._is_plain_loop(access, unit):
                continue
            box = _sweep(access, unit, inner)
            limit = _LARGEST_BOX if isinstance(unit, ir.Map) else _LARGEST_SERIAL_BOX
            if box and box.nbytes <= limit and (self.thorough or math.prod(box.extents) >= _FEWEST_ELEMENTS):
                if self._is_foreseen(box) and (access.tensor not in self.changing or self._keeps_order(box, inner)):
                    return box
        in_map = any(isinstance(loop.statement, ir.Map) for loop in loops)
        alone = not in_map and not isinstance(access.statement, ir.While)
        box = _sweep(access, access.statement, []) if self.thorough and alone else None
        return box if box and self._is_foreseen(box) else None

    def _is_foreseen(self, box: _Box) -> bool:
        return _is_copyable(box) and self.address_slice.sees(tuple(term for base in box.base for term in base.terms))

    def _is_plain_loop(self, access: NestAccess, unit: ir.Stmt) -> bool:
        """Whether to load ahead of a serial loop. One over integers often searches a table, and steers other copies."""
        tiled = isinstance(unit, Pipelined) or any(isinstance(s, ir.Copy) for s in walk.statements([unit]))
        return access.tensor not in self.changing and access.tensor.dtype.is_float and not tiled

    def _keeps_order(self, box: _Box, loops: Sequence[NestLoop]) -> bool:
        """Whether an access to a tensor that changes can move to just before or just after its Map."""
        access, unit = box.first, box.unit
        if not isinstance(unit, ir.Map) or access.statement not in unit.body or walk.escapes(unit.body):
            return False
        beside = (other for other in self.block.accesses if other is not access and loops[0] in other.nest)
        others = [other for other in beside if self.aliases.meet(other.tensor, access.tensor)]
        if access.mode == "read":
            return not any(other.mode != "read" and other.position < access.position for other in others)
        alone = all(other.mode == "read" and other.position < access.position for other in others)
        return alone and _is_one_to_one(box, loops)

    def stage(self, box: _Box) -> None:
        first = box.first
        axes = tuple(axis for axis, extent in enumerate(box.extents) if extent > 1) or (len(box.extents) - 1,)
        shape = tuple(box.extents[axis] for axis in axes)
        span = first.statement.span
        buffer = ir.Buffer(self.names.fresh(f"{first.tensor.name}_tile"), first.tensor.dtype, shape, span=span)
        origin = (affine.collected(ex.add(base.expression(), low)) for base, low in zip(box.base, box.low, strict=True))
        region = ir.Region(first.tensor, tuple(origin), shape, axes)
        before, after = self.around[box.unit]
        if isinstance(first.node, ir.Load):
            before.append(ir.Copy(region, ex.whole(buffer), pad=first.node.pad, span=span))
        else:
            after.append(ir.Copy(ex.whole(buffer), region, span=span))
        for access, offsets in box.offsets.items():
            element = tuple(affine.collected(ex.sub(offsets[axis].expression(), box.low[axis])) for axis in axes)
            self.elements[access.statement][access.node] = ir.Load(buffer, element)

    def rewritten(self, body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in body:
            before, after = self.around.get(s, ((), ()))
            result += [*before, self._statement(s), *after]
        return tuple(result)

    def _statement(self, s: ir.Stmt) -> ir.Stmt:
        elements = self.elements.get(s)
        if not elements:
            return walk.with_bodies(s, self.rewritten)
        head = walk.rewrite(walk.head(s), lambda x: elements.get(x) if type(x) is ir.Load else None)
        if isinstance(head, ir.Store) and None in elements:
            return ir.Store(elements[None].memory, elements[None].indices, head.value, span=s.span)
        bodies = iter(walk.bodies(s))
        return walk.with_bodies(head, lambda _: self.rewritten(next(bodies)))


def staged(block: BlockProgram, aliases: Aliases, names: Names, room: int, thorough: bool = False) -> ir.Body:
    """The block's body with copies for the element accesses that allow it, in at most `room` more bytes.

    If `thorough`, even for single elements, since not every machine's compute program can reach main memory.
    """
    accesses = [access for access in block.accesses if not access.is_copy and access.mode != "atomic" and access.origin]
    if not accesses:
        return block.launch.body
    stager, boxes = _Stager(block, aliases, names, thorough), list[_Box]()
    for box in filter(None, map(stager.box, accesses)):
        if not any(other.absorb(box) for other in boxes):
            boxes.append(box)
    for box in boxes:
        if box.nbytes <= room:
            room -= box.nbytes
            stager.stage(box)
    return stager.rewritten(block.launch.body)
