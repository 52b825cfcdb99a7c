"""Strip mining: reductions and scans of slices whose lengths are known only at run time.

The slice goes through a buffer of constant shape, a tile at a time, padded with the operation's identity.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from corelane.dataflow import ir
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import Scalar, as_scalar
from corelane.dataflow.frontend.tile import indices, types
from corelane.dataflow.frontend.tile.allocation import scratch
from corelane.dataflow.frontend.tile.arrays import Array, Region
from corelane.dataflow.frontend.tile.copies import disjoint
from corelane.dataflow.frontend.tile.loops import every
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.operations import identity

_TILE = 4096  # elements that are held at once

At = Sequence[ir.Expr]


def agree(a: At, b: At) -> bool:
    """Whether two shapes can be equal. Sizes that are both known only at run time are compared then."""
    if len(a) != len(b):
        return False
    for x, y in zip(a, b, strict=True):
        gap = 0 if x == y else ex.constant(indices.length(x, y))
        if gap is None and ex.constant(x) is ex.constant(y) is None:
            program().emit(ir.Check(ex.eq(x, y), "bounds", "these slices must be as long, not {} and {}", (x, y)))
        elif gap != 0:
            return False
    return True


def _long(extents: At, at: At) -> list[ir.Expr]:
    return [index for index, extent in zip(at, extents, strict=True) if extent != ex.ONE]


def _shifts(source: Region, result: Region) -> bool:
    return source.array.memory is result.array.memory and (source.array, source.dims) != (result.array, result.dims)


class _Tiles:
    """A slice, cut along `axis` and the others. One that the result may overwrite is one tile, and so is read first."""

    def __init__(self, op: str, source: Region, result: Region, axis: int) -> None:
        self.op, self.axis, self.extents = op, axis, source.extents
        self.dtype = result.dtype.stored.widened
        self.neutral = ex.const(identity(op, self.dtype), self.dtype)
        dims = [(dim, size) for dim, size in zip(source.dims, source.array.sizes, strict=True) if dim.extent]
        self.shape: list[ir.Expr] = []
        room, whole = _TILE, _shifts(source, result) and not source.array.is_global
        for dim, size in reversed(dims):
            most = ex.constant(dim.extent or size) or ex.constant(ex.cdiv(size, dim.step)) or room
            most = most if whole else min(most, room)
            self.shape.insert(0, ex.index(most))
            room = max(room // most, 1)

    def across(self, items: At) -> list[ir.Expr]:
        return [item for axis, item in enumerate(items) if axis != self.axis]

    def along(self, at: At, index: ir.Expr) -> list[ir.Expr]:
        return [*at[: self.axis], index, *at[self.axis :]]

    def buffer(self, shape: At, name: str) -> Array:
        return scratch(shape, types.dtype(self.dtype), name)

    @contextmanager
    def corners(self, extents: At, shape: At) -> Iterator[At]:
        with ExitStack() as loops:
            yield [
                ex.ZERO if n == size else loops.enter_context(Range(0, Scalar(n), Scalar(size)).iterations("tile")).expr
                for n, size in zip(extents, shape, strict=True)
            ]

    @contextmanager
    def elements(self, corner: At, extents: At, shape: At) -> Iterator[tuple[At, At, ir.Expr]]:
        """Each place in a tile, the same place in the slice, and whether the slice has it."""
        with every(shape) as at:
            place = [ex.add(first, index) for first, index in zip(corner, at, strict=True)]
            tests = (ex.lt(index, n) for index, n, size in zip(place, extents, shape, strict=True) if n != size)
            yield at, place, ex.all_of(*tests)

    @contextmanager
    def strip(self, corner: At, load: Callable[[At], object]) -> Iterator[tuple[At, Array]]:
        """Each tile along the axis in turn, with its corner."""
        tile, axis = self.buffer(self.shape, "tile"), slice(self.axis, self.axis + 1)
        with self.corners(self.extents[axis], self.shape[axis]) as (first,):
            corner = self.along(corner, first)
            with self.elements(corner, self.extents, self.shape) as (at, place, inside):
                tile.store(at, Scalar(ex.where(inside, as_scalar(load(place), self.dtype), self.neutral)))
            yield corner, tile


def _refuse_overlap(source: Region, result: Region) -> None:
    """A tensor's slice may fit no tile, so a result could overwrite what is still to be read."""
    if source.array.is_global and _shifts(source, result):
        message = f"at a run-time length, a result may not overlap its operand in `{source.array.name}`"
        program().emit(ir.Check(disjoint(source, result), "bounds", message))


def reduce(op: str, source: Region, result: Region, axis: int, clear: bool, term: Callable[[Scalar], object]) -> None:
    _refuse_overlap(source, result)
    source, result = source.pinned(result.array.memory), result.pinned(result.array.memory)
    tiles = _Tiles(op, source, result, axis)
    extents, shape = tiles.across(source.extents), tiles.across(tiles.shape)
    total = tiles.buffer(shape, "total")
    start: ir.Expr = tiles.neutral
    if op in ("fmin", "fmax"):
        nothing = ex.const(identity(op[1:], tiles.dtype), tiles.dtype)
        start = ex.where(ex.lt(0, source.extents[axis]), tiles.neutral, nothing)
    with tiles.corners(extents, shape) as corner:
        with tiles.elements(corner, extents, shape) as (at, place, inside):
            old = (
                start if clear else ex.where(inside, as_scalar(result.load(_long(extents, place)), tiles.dtype), start)
            )
            total.store(at, Scalar(old))
        with tiles.strip(corner, lambda place: term(source.load(_long(source.extents, place)))) as (_, tile):
            program().emit(ir.Reduce(op, total.whole().box(), tile.whole().box(), axis, True))
        with tiles.elements(corner, extents, shape) as (at, place, inside), program().when(inside):
            result.array.store(result.at(_long(extents, place)), Scalar(total.load(at)))


def scan(op: str, source: Region, result: Region, axis: int, reverse: bool) -> None:
    _refuse_overlap(source, result)
    source, result = source.pinned(result.array.memory), result.pinned(result.array.memory)
    tiles = _Tiles(op, source, result, axis)
    extents, shape = tiles.across(source.extents), tiles.across(tiles.shape)
    carry = tiles.buffer(shape, "carry")

    def ordered(place: At) -> list[ir.Expr]:
        index = ex.sub(ex.sub(source.extents[axis], 1), place[axis]) if reverse else place[axis]
        return _long(source.extents, tiles.along(tiles.across(place), index))

    with tiles.corners(extents, shape) as start:
        with every(shape) as row:
            carry.store(row, Scalar(tiles.neutral))
        with tiles.strip(start, lambda place: source.load(ordered(place))) as (corner, tile):
            program().emit(ir.Scan(op, tile.whole().box(), tile.whole().box(), axis))
            with tiles.elements(corner, source.extents, tiles.shape) as (at, place, inside), program().when(inside):
                value = ex.op(op, carry.load(tiles.across(at)), tile.load(at))
                result.array.store(result.at(ordered(place)), Scalar(value))
            with every(shape) as row:
                last = tile.load(tiles.along(row, ex.sub(tiles.shape[axis], 1)))
                carry.store(row, Scalar(ex.op(op, carry.load(row), last)))
