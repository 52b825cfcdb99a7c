"""Panels: all the tiles that one load reads in a block, as a single box that can stay in local memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.polyhedral.model.accesses import NestAccess, NestLoop


@dataclass(frozen=True)
class Panel:
    loops: tuple[NestLoop, ...]  # those that choose the tile; the others around the load only repeat it
    source: ir.Region
    shape: tuple[int, ...]  # of its slot
    offset: tuple[ir.Expr, ...]  # of the present tile in that slot
    layer: tuple[ir.Expr, ...] = ()  # its indices along the slot's first axes, if tiles are also stacked

    def destination(self, tile: ir.Region, panel: ir.Slot) -> ir.Region:
        """Where the source goes, given where one tile would."""
        stacked = len(self.layer)
        axes = (*range(stacked), *(axis + stacked for axis in tile.axes))
        return ir.Region(panel, (ex.ZERO,) * len(self.shape), self.source.shape, axes)

    def redirected(self, statement: ir.Stmt, tile: ir.Slot, panel: ir.Slot) -> ir.Stmt:
        """The statement, reading the present tile from its place in the panel."""

        def moved(node: object) -> object:
            if isinstance(node, ir.Region) and node.memory is tile:
                origin = (*self.layer, *map(ex.add, self.offset, node.origin))
                return ir.Region(panel, origin, node.shape, tuple(axis + len(self.layer) for axis in node.axes))
            if isinstance(node, ir.Load) and node.memory is tile:
                return replace(node, memory=panel, indices=(*self.layer, *map(ex.add, self.offset, node.indices)))
            return None

        return walk.rewrite(statement, moved)


def find_panel(access: NestAccess, edges_matter: bool) -> Panel | None:
    """The panel of a load whose loops are constant, and whose tiles lie side by side or in a stack.

    If `edges_matter`, an index might leave the tile, where it must not find the next one.
    """
    copy = access.statement
    assert isinstance(copy, ir.Copy) and isinstance(copy.dst.memory, ir.Slot)
    slot = copy.dst.memory
    if len(access.loops) < len(access.nest) or not all(loop.values for loop in access.loops):
        return None
    loops = tuple(loop for loop in access.loops if loop.var in walk.variables(access.origin))
    if loops and edges_matter:
        return None
    box, shape, offset = list(copy.src.shape), list(slot.shape), list[ir.Expr]([ex.ZERO] * len(slot.shape))
    layers: dict[int, tuple[int, ir.Expr]] = {}  # by the tensor's axis: how many, and which
    for loop in loops:
        values = loop.values or range(1)
        axis, *others = (axis for axis, at in enumerate(access.origin) if loop.var in walk.variables(at))
        if not others and axis < min(copy.src.axes, default=0) and axis not in layers and _is_matrix(slot):
            if affine.distance(loop.var, access.origin[axis]) is None or values.step != 1:
                return None
            layers[axis] = len(values), ex.sub(loop.var, values.start)
            continue
        if others or axis not in copy.src.axes:
            return None
        dimension, terms = copy.src.axes.index(axis), dict(affine.linear(access.origin[axis]).terms)
        weight, local = terms.pop(loop.var, 0), copy.dst.axes[dimension]
        # An inner loop over the same axis would have to step by the whole of this one's span.
        adjacent = weight * values.step == box[dimension] and offset[local] == ex.ZERO
        if not adjacent or loop.var in walk.variables(tuple(terms)):
            return None
        box[dimension] *= len(values)
        shape[local] = box[dimension]
        offset[local] = affine.collected(ex.mul(ex.sub(loop.var, values.start), weight))
    origin = walk.substitute(access.origin, {loop.var: loop.start for loop in loops})
    counts, layer = [layers[axis][0] for axis in sorted(layers)], tuple(layers[axis][1] for axis in sorted(layers))
    source = ir.Region(copy.src.memory, origin, (*counts, *box), (*sorted(layers), *copy.src.axes))
    return Panel(loops, source, (*counts, *shape), tuple(offset), layer)


def _is_matrix(slot: ir.Slot) -> bool:
    """A chip that lays blocks out over their last two axes keeps a stack of these as it keeps each."""
    return len(slot.shape) == 2 and min(slot.shape) > 1
