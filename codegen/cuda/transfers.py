"""Choosing how each copy between a tensor and local memory is made."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from corelane.codegen.cuda.storage import BOX_LIMIT, Owner, Storage, owner
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex

Move: TypeAlias = ir.Copy | ir.SharedLoad
_MOST_BOXES, _LEAST_GATHERED_BYTES = 64, 4096
LONGEST_AXIS = (1 << 31) - (1 << 20)  # TMA's coordinates have 32 bits


@dataclass(frozen=True)
class Boxes:
    """A copy as TMA boxes. `axes` and `box` go innermost first."""

    tensor: ir.Tensor
    axes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int  # in bytes; 0 for none
    folded: int  # if not 0, the innermost axis is cut into panels, and a box takes this many as a last dimension


def ends(statement: Move) -> tuple[ir.Region, ir.Region]:
    """The tensor's and the local region of a copy that has both."""
    return (statement.src, statement.dst) if is_load(statement) else (statement.dst, statement.src)


def moves(body: ir.Body) -> Iterator[tuple[Move, ir.Region, ir.Region]]:
    for statement in walk.statements(body):
        if isinstance(statement, Move) and isinstance(ends(statement)[0].memory, ir.Tensor):
            yield statement, *ends(statement)


def is_load(statement: Move) -> bool:
    return isinstance(statement.src.memory, ir.Tensor)


def is_zero(pad: ir.Const | None) -> bool:
    return pad is None or (pad.value == 0 and math.copysign(1, pad.value) > 0)


def gathered(statement: ir.Stmt, constant: set[ir.Tensor]) -> ir.Store | None:
    """The store of a map that does nothing but fill a large block from a tensor that never changes."""
    match statement:
        case ir.Map(body=(*bindings, ir.Store(ir.Buffer() | ir.Slot(), _, ir.Load(tensor), False) as store)):
            is_alone = all(isinstance(s, ir.Assign) for s in bindings) and tensor in constant
            is_unread = walk.storage(store.memory) not in map(walk.storage, effects.read([statement]))
            if is_alone and is_unread and math.prod(statement.shape) * tensor.dtype.itemsize >= _LEAST_GATHERED_BYTES:
                return store
    return None


def contiguous_dimension(region: ir.Region) -> int | None:
    """The dimension of a tensor's region along which its elements are neighbours."""
    assert isinstance(region.memory, ir.Tensor)
    strides = region.memory.strides
    return next((d for d, axis in enumerate(region.axes) if strides[axis] == ex.ONE and region.shape[d] > 1), None)


def column_axes(launch: ir.Launch) -> dict[Owner, int]:
    """For local memories that are copied to or from tensors, the axis along which those are contiguous."""
    found: dict[Owner, int] = {}
    for program in launch.programs:
        for _, far, near in moves(program.body):
            if (d := contiguous_dimension(far)) is not None:
                found.setdefault(owner(near.memory), near.axes[d])
    return found


def boxes(statement: Move, storage: Storage, facts: Facts) -> Boxes | str:
    """The copy as TMA boxes, or why it cannot be."""
    far, near = map(ex.squeezed, ends(statement))
    tensor, itemsize = far.memory, far.dtype.itemsize
    assert isinstance(tensor, ir.Tensor)
    inner = contiguous_dimension(far)
    if inner is None or near.axes[inner] != storage.column_axis:
        return "its elements are not contiguous"
    if not storage.shared or not is_zero(statement.pad) or len(tensor.shape) > 5:
        return "it needs shared memory, zero padding and at most five dimensions"
    if why := _tensor_obstacle(tensor, far.axes[inner], facts.alignment(far.origin[far.axes[inner]]), statement):
        return why
    rows = sorted((d for d in range(len(near.axes)) if d != inner), key=lambda d: -storage.order.index(near.axes[d]))
    heights = [near.shape[d] for d in rows]
    if [storage.row_stride(near.axes[d]) for d in rows] != [math.prod(heights[:n]) for n in range(len(rows))]:
        return "its local rows have gaps"
    unit = storage.align // math.gcd(storage.align, storage.pitch)  # a box starts at a multiple of this many rows
    if heights and heights[-1] > BOX_LIMIT:
        heights[-1] = math.gcd(heights[-1], BOX_LIMIT)
    panels, uneven = divmod(near.shape[inner], storage.panel)
    pieces = math.prod(near.shape[d] for d in rows) // math.prod(heights)
    starts = [facts.alignment(near.origin[axis]) * storage.row_stride(axis) for axis in storage.order[:-1]]
    starts += [math.prod(heights)] * (pieces > 1) + [storage.rows] * (storage.columns > storage.panel)
    whole_panels = (column := near.origin[near.axes[inner]]) == ex.ZERO or facts.alignment(column) % storage.panel == 0
    if uneven or not whole_panels or storage.pitch % 16 or any(start % unit for start in starts):
        return "its local part is not aligned"
    axes = [far.axes[inner], *(far.axes[d] for d in rows)]
    axes += [axis for axis in reversed(range(len(tensor.shape))) if axis not in axes]
    box = (storage.panel, *heights, *[1] * (len(axes) - len(heights) - 1))
    width = ex.constant(tensor.shape[axes[0]]) or 1
    on_panels = width % storage.panel == 0 and facts.alignment(far.origin[axes[0]]) % storage.panel == 0
    folds = 1 < panels <= BOX_LIMIT and len(axes) < 5 and on_panels and math.prod(heights) == storage.rows
    if max(box) > BOX_LIMIT or pieces * (1 if folds else panels) > _MOST_BOXES:
        return "its sides are too long"
    assert itemsize * storage.panel == storage.pitch
    return Boxes(tensor, tuple(axes), box, storage.pitch if storage.swizzled else 0, panels if folds else 0)


def _tensor_obstacle(tensor: ir.Tensor, inner: int, start_multiple: int, statement: Move) -> str:
    """Sizes and strides that come at launch are checked then."""
    itemsize = tensor.dtype.itemsize
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=True)):
        length, step = ex.constant(size), ex.constant(stride)
        if length is not None and not 0 < length < LONGEST_AXIS:
            return "the tensor is empty or too long"
        if axis != inner and length != 1 and step is not None and (step <= 0 or step * itemsize % 16):
            return "the tensor's pitch is not a multiple of 16 bytes"
    if start_multiple * itemsize % 16:
        return "its start is not known to be a multiple of 16 bytes"
    if not is_load(statement) and (ex.constant(tensor.shape[inner]) or 0) * itemsize % 16:
        return "the tensor's width is not a multiple of 16 bytes"
    return ""


def deferrable(program: ir.Program, constant: set[ir.Tensor]) -> set[ir.Stmt]:
    """The loads that nobody need wait for but the consumer of their slot.

    Their tensors never change, their program does not touch the ring otherwise, and no two of them fill one element.
    """
    loads = [s for s, far, near in moves(program.body) if is_load(s) and isinstance(near.memory, ir.Slot)]
    loads = [s for s in loads if s.src.memory in constant]
    spoilt: set[Owner] = set()
    for s in walk.statements(program.body):
        touched = [load.memory for load in walk.find(s, ir.Load, nested=False)]
        touched += [] if s in loads else [*walk.reads(s), *walk.writes(s)]
        touched += [s.slot] if isinstance(s, ir.Rebind | ir.Wait) else []
        spoilt.update(owner(memory) for memory in touched if isinstance(memory, ir.Slot))
    paths = dict(walk.nested(program.body))
    reserves = [s for s in paths if isinstance(s, ir.Reserve)]
    for load in loads:
        own = [s for s in reserves if s.slot is load.dst.memory]
        loops = [s for s, _ in paths[load] if isinstance(s, ir.For | ir.While)]
        if len(own) != 1 or not all(_advances(load.dst, s) for s in loops if s not in dict(paths[own[0]])):
            spoilt.add(owner(load.dst.memory))
    for a, b in itertools.combinations(loads, 2):
        exclusive = any(dict(paths[b]).get(branch, side) != side for branch, side in paths[a])
        if a.dst.memory is b.dst.memory and not exclusive and not _apart(a.dst, b.dst):
            spoilt.add(owner(a.dst.memory))
    return {load for load in loads if owner(load.dst.memory) not in spoilt}


def _advances(region: ir.Region, loop: ir.Stmt) -> bool:
    """Whether each iteration of a loop has a part of the memory to itself."""
    if not isinstance(loop, ir.For):
        return False
    step = abs(ex.constant(loop.step) or 1)
    axes = zip((affine.linear(at).terms for at in region.origin), region.extents, strict=True)
    return any(len(terms) == 1 and abs(terms.get(loop.var, 0)) * step >= extent for terms, extent in axes)


def _apart(a: ir.Region, b: ir.Region) -> bool:
    for at, extent, other, other_extent in zip(a.origin, a.extents, b.origin, b.extents, strict=True):
        start, other_start = ex.constant(at), ex.constant(other)
        if start is not None and other_start is not None and not -other_extent < other_start - start < extent:
            return True
    return False
